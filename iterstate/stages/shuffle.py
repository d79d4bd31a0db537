"""A full shuffle of an indexed pipeline."""

import sys
from typing import Any

import numpy as np

from .. import args
from ..engine import Context, Edit, Node, Plan, Recipe, RestoreRules, Role, SavedStage
from ..engine.blocks import Block, LazyBlock, Positions
from ..engine.draws import Permutation, make_key
from ..engine.recipe import ENDLESS
from ..engine.stage import IndexedSource
from ..errors import DataError, MismatchError
from . import indexing

_WINDOW = 1 << 14  # Permuting this many positions costs little more than permuting a few.
# These bound the elements that are made at once for an iterator that takes blocks.
_BLOCK_SIZE, _BLOCK_BYTES = 1024, 1 << 20


class Shuffle(IndexedSource):
    """Output `i` is the input at a keyed permutation of `i`, so no order is ever stored.

    The upstream stays at its start, and is only read by position.
    """

    takes_lazy_blocks = True
    one_to_one = True

    def __init__(self, upstream: Node, seed: int, reshuffle: bool) -> None:
        self.upstream: Node = upstream
        self.seed, self.reshuffle, self.length = seed, reshuffle, self.node.recipe.length
        # The order is made of spans that are each shuffled apart. There is one, unless the data
        # grew during this pass: then the new elements follow the old.
        self.span_ends: tuple[int, ...] = (self.length,)
        self.permutations: list[Permutation] = []
        self.start, self.stop, self.window = 0, 0, np.empty(0, np.int64)  # A part of the order.
        self.last_read = 0
        self.is_lazy = False  # Whether the last block from the upstream was.
        self.block_size = 8 if upstream.has_available and not upstream.inputs else 0

    def read(self, n: int) -> Block:
        start = self.node.position
        if self.forecast:
            self.forecast.update(start)
        if start < self.start or start + n > self.stop:
            if start >= self.length:
                return []
            self.move_window(start, start + n)
        block = self.upstream.read_at(self.window[start - self.start : start + n - self.start])
        self.is_lazy = type(block) is LazyBlock
        return block

    def save(self) -> Any:
        return self.span_ends

    def restore(self, state: Any) -> None:
        self.span_ends = state or self.span_ends

    def permuted(self, positions: Positions) -> Positions:
        """Return the upstream's position for each of the output's."""
        starts = (0, *self.span_ends[:-1])
        if not self.permutations:
            key = self.node.random_key(self.seed, per_epoch=self.reshuffle)
            spans = zip(starts, self.span_ends, strict=True)
            self.permutations = [Permutation(make_key(key, at), end - at) for at, end in spans]
        if len(starts) == 1:
            return self.permutations[0][positions]
        out = np.empty_like(positions)
        for start, permutation in zip(starts, self.permutations, strict=True):
            inside = (positions >= start) & (positions < start + permutation.length)
            out[inside] = permutation[positions[inside] - start] + start
        return out

    def move_window(self, start: int, stop: int) -> None:
        stop = min(max(stop, start + _WINDOW), self.length)
        self.start, self.stop, self.window = start, stop, self.permuted(np.arange(start, stop))

    @classmethod
    def plan(cls, upstream: Recipe, seed: int, reshuffle: bool | None) -> Plan:
        cls.check_input(upstream, "full shuffle")
        return cls.plan_order(seed, reshuffle)

    @staticmethod
    def check_input(upstream: Recipe, what: str) -> None:
        if not upstream.indexed:
            culprit = indexing.first_unindexed(upstream)
            other = indexing.advice(culprit, "shuffle")
            raise ValueError(
                f"a {what} fetches elements by position, which {culprit.label}, does not "
                f"allow. Give a buffer, as in shuffle(buffer=10_000), or {other}"
            )
        if upstream.length == ENDLESS:
            raise ValueError(f"an endless pipeline has no {what}. Shuffle before the repeat")
        if upstream.length >= 2**63:
            raise ValueError(f"a {what} takes fewer than 2**63 elements: {upstream.length}")

    @staticmethod
    def plan_order(seed: int, reshuffle: bool | None, **more: Any) -> Plan:
        varies, options = reshuffle is None or bool(reshuffle), {"_reshuffle": reshuffle}
        settings = {"seed": args.whole("seed", seed, None), "reshuffle": varies, **more}
        plan = Plan("shuffle", settings, options, arguments=tuple(settings.values()))
        return plan._replace(random=True, varies_by_epoch=varies or None, passes_holes=True)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        return context._replace(aligned=True)

    def read_available(self) -> LazyBlock | None:
        """Make several elements at once, if they come from a source whose reads are lazy."""
        if not self.block_size or not self.is_lazy or not (block := self.read(self.block_size)):
            return None
        try:
            elements = list(block)
        except (DataError, OSError):  # `read` raises it again, at the element that it belongs to.
            self.block_size = 0
            return None
        size = sum(map(sys.getsizeof, sample := elements[:8])) // len(sample)
        self.block_size = min(_BLOCK_SIZE, 1 + _BLOCK_BYTES // size)
        state = self.span_ends, *self.save_upstream()
        return LazyBlock(elements, list, save_after=lambda _: state)

    def read_at(self, positions: Positions) -> Block:
        few = positions.tolist() if len(positions) <= 8 else None
        first, last = (min(few), max(few)) if few else (int(positions.min()), int(positions.max()))
        step, self.last_read = first - self.last_read, last
        if first < self.start or last >= self.stop:
            # A window pays only for a reader that moves forward, and not for another shuffle.
            if last - first >= _WINDOW or not 0 <= step < _WINDOW // 256:
                return self.upstream.read_at(self.permuted(positions))
            self.move_window(first, last + 1)
        return self.upstream.read_at(self.window[positions - self.start])

    def expect(self, positions: Positions) -> None:
        self.upstream.expect(self.permuted(positions))

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        if saved.position and (edit.shifts or edit.rekeys):
            raise MismatchError(
                f"{edit.text}. That would give {rules.name(self.node.recipe)} another order part "
                "of the way through. Put it back to resume, and make the change after the shuffle"
            )

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        recipe, spans, now = self.node.recipe, _span_ends(saved.state), self.length
        outcome, before = self.upstream.load(saved.inputs[0], rules.upstream_of(recipe)), spans[-1]
        reorders = any(one.role.reorders for one in recipe.inputs[0].walk(every_lane=True))
        shifted = now < before or (now > before and reorders) or outcome.shifted_sources
        if saved.position and shifted:
            raise MismatchError(
                f"{rules.name(recipe)} was part of the way through {before} elements, which are "
                f"not the first of its present {now}, so the rest of its order is lost. Put the "
                "data back to resume, with any new data last. To change the old data, finish this "
                "epoch first, or start a new one without restoring this pipeline"
            )
        if saved.position:
            self.restore((*spans, now) if now > before else spans)


def _span_ends(state: Any) -> tuple[int, ...]:
    """The state is a dict in a pass from which files were removed."""
    return state["spans"] if isinstance(state, dict) else state  # type: ignore[no-any-return]


class ShuffleRole(Role, kinds=["shuffle"]):
    shuffles = is_sampler = is_stateless = keeps_all = reorders = True

    @property
    def order_length(self) -> int:
        return _span_ends(self.state)[-1]
