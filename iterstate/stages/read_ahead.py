"""What the stages that read ahead share: reading ahead for one shard only."""

from ..engine import Node
from ..engine.blocks import Block, Offsets

NOT_OURS = object()  # Takes the place of an element of another shard. No reader ever selects it.


class ShardReader:
    """Reads an upstream one element at a time, and makes only those that a shard will select.

    A shard selects with a range of offsets, whose step it keeps from then on. So its first call of
    `read_selected` tells a stage which of the elements ahead are worth computing.
    """

    def __init__(self, upstream: Node, offsets: range) -> None:
        self.upstream, self.step = upstream, offsets.step
        self.first = upstream.position + offsets[0]

    @staticmethod
    def fits(offsets: Offsets) -> bool:
        return isinstance(offsets, range) and bool(offsets) and offsets.step > 1

    def read(self, _: int) -> Block:
        if (self.upstream.position - self.first) % self.step:
            return [NOT_OURS] * self.upstream.read_selected(1)[1]
        return self.upstream.read_selected(1, range(0, 1, self.step))[0]
