"""What the stages that read ahead share: reading ahead for one shard only."""

import sys

from ..engine import Node
from ..engine.blocks import Block, Offsets

NOT_OURS = object()  # Takes the place of an element of another shard. No reader ever selects it.


class ShardReader:
    """Reads an upstream one element at a time, and makes only those that a shard will select.

    A shard selects with a range of offsets, whose step it keeps from then on. So its first call of
    `read_selected` tells a stage which of the elements ahead are worth computing.
    """

    def __init__(self, upstream: Node, offsets: range) -> None:
        self.upstream = upstream
        self.selected = range(upstream.position + offsets[0], sys.maxsize, offsets.step)

    @staticmethod
    def fits(offsets: Offsets) -> bool:
        return isinstance(offsets, range) and bool(offsets) and offsets.step > 1

    def read(self, _: int) -> Block:
        return self.upstream.read_if_selected(self.selected, NOT_OURS)
