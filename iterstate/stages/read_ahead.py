"""What the stages that read ahead share: making only the elements that a shard will select."""

from typing import Any

from ..engine import Node, SavedStage, Stage
from ..engine.blocks import Block, Offsets, Pattern

NOT_OURS = object()  # Takes the place of an element that was not made. No reader ever gets it.


class ShardReader:
    """Reads an upstream one element at a time, and makes only those that fit a pattern.

    A shard keeps to the pattern of its first `read_selected`, so that call tells a stage which of
    the elements ahead are worth computing. Another reader may not keep to it. So each request is
    checked, and a stage that `lacks` an element goes back with `reopened` and makes them all.
    """

    def __init__(self, node: Node, upstream: Node, pattern: Pattern) -> None:
        self.node, self.upstream = node, upstream
        self.selected = pattern.shifted(upstream.position)
        self.own_pattern = pattern.shifted(node.position)
        self.checked_until = node.position

    def check(self, n: int, offsets: Offsets) -> None:
        """Take note of a `read_selected`, which the engine then serves from `read`."""
        start = self.node.position
        if all(self.own_pattern.has(start + offset) for offset in offsets):
            self.checked_until = start + n

    def lacks(self, n: int) -> bool:
        """Return whether a `read` of `n` elements might hand on one that was not made."""
        return self.node.position + n > self.checked_until

    def read(self, _: int) -> Block:
        return self.upstream.read_if_selected(self.selected, NOT_OURS)


def reopened(node: Node, saved: SavedStage) -> Node:
    """Return a new upstream for a stage that has closed its own. It stands at `saved`."""
    recipe = node.recipe
    upstream = node.open_input(
        recipe.inputs[0], recipe.stage.input_context(recipe, node.context, None)
    )
    with node.meter.stats.paused():
        upstream.load(saved)
    return upstream


class Direct(Stage):
    """The `Plan.inline_stage` of a stage that does nothing but read ahead."""

    one_to_one = True

    def __init__(self, upstream: Node, *_: Any) -> None:
        self.upstream: Node = upstream

    def read(self, n: int) -> Block:
        return self.upstream.read(n)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        return self.upstream.read_selected(n, offsets)
