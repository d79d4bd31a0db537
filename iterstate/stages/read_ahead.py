"""What the stages that read ahead share: making only the elements that a shard will select."""

from typing import Any

from ..engine import Node, Plan, Recipe, Snapshot, Stage
from ..engine.blocks import Block, Offsets, Pattern, pattern_of
from ..engine.saved import to_saved

NOT_OURS = object()  # Takes the place of an element that was not made. No reader ever gets it.


class ShardReader:
    """Reads an upstream one element at a time, and makes only those that fit a pattern.

    A shard keeps to the pattern of its first `read_selected`, so that call tells a stage which of
    the elements ahead are worth computing. Another reader may not keep to it. So each request is
    checked, and a stage that `lacks` an element goes back with `rewind` and makes them all.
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


class ReadAhead(Stage):
    """A base for the stages whose upstream runs ahead of them, from their first `read` on.

    A subclass's `read` has to `rewind` first if its `shard` lacks an element.
    """

    upstream: Node
    shard: ShardReader | None = None
    last_snapshot: Snapshot = ()  # The upstream's, after the last element that was used.

    def reset(self) -> None:
        """Forget all that has been read ahead."""
        raise NotImplementedError

    def may_select(self) -> bool:
        """Return whether it can still be chosen which elements the upstream makes."""
        return not self.last_snapshot

    def read_directly(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        """Serve a `read_selected` that is not a shard's without reading ahead, or return None."""
        raise NotImplementedError

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        """Before the first read, a shard's first request says which elements have to be made.

        After that, None makes the engine select from `read`.
        """
        if self.may_select():
            if not (offsets and (pattern := pattern_of(offsets))):
                return self.read_directly(n, offsets)
            self.shard = ShardReader(self.node, self.upstream, pattern)
        if self.shard:
            self.shard.check(n, offsets)
        return None

    def save_upstream(self) -> list[Snapshot]:
        return [self.last_snapshot or self.upstream.snapshot()]

    def rewind(self) -> None:
        """Drop what was read ahead, and open a new upstream after the last element used."""
        node, saved = self.node, to_saved(self.save_upstream()[0])
        self.close()
        if node.inputs:  # A thread or a worker may have taken it over.
            node.close_input(self.upstream)
        context = self.input_context(node.recipe, node.context, None)
        self.upstream = node.open_input(node.recipe.inputs[0], context)
        with node.meter.stats.paused():
            self.upstream.load(saved)
        self.shard, self.last_snapshot = None, ()
        self.reset()


class Direct(Stage):
    """The `Plan.inline_stage` of a stage that does nothing but read ahead."""

    one_to_one = True

    def __init__(self, upstream: Node, *_: Any) -> None:
        self.upstream: Node = upstream

    def read(self, n: int) -> Block:
        return self.upstream.read(n)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        return self.upstream.read_selected(n, offsets)


def plan_prefetch(upstream: Recipe, options: dict[str, Any], **more: Any) -> Plan:
    """Return the plan of a stage that does nothing but read ahead."""
    more |= {"make_elements": upstream.plan.make_elements, "inline_stage": Direct}
    return Plan("prefetch", {}, options, speed_only=True, reads_ahead=True, **more)
