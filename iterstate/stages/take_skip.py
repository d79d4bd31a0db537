"""The first elements, or all but those."""

import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from .. import args
from ..engine import Change, Node, Plan, Recipe, RestoreRules, Role, SavedStage, Stage
from ..engine.blocks import Block, Offsets, Positions, between
from ..engine.recipe import ENDLESS
from ..engine.stage import GeneratorStage
from ..errors import MismatchError
from . import split_checks
from .measure import Measure


class _Cut(Stage):
    """Cuts its input at `count`. Its whole state is its position, which its Node saves."""

    takes_lazy_blocks = True

    def __init__(self, upstream: Node, count: int) -> None:
        self.upstream: Node = upstream
        self.count, self.is_checked = count, False

    def check(self) -> None:
        if not self.is_checked:
            split_checks.check_halves(self.node, self.count)
            self.is_checked = True


class Take(_Cut):
    def read(self, n: int) -> Block:
        self.check()
        return self.upstream.read(min(n, self.count - self.node.position))

    @classmethod
    def plan(cls, upstream: Recipe, n: int) -> Plan:
        n, available = args.whole("n", n), ENDLESS if upstream.endless else upstream.length
        length = None if available is None else min(n, available)
        return _plan("take", upstream, n, length=length, endless=False)

    def read_each(self) -> Iterator[Any]:
        self.check()
        left = max(0, self.count - self.node.position)
        return islice(self.upstream.read_each(), min(left, sys.maxsize))

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        self.check()
        n = min(n, self.count - self.node.position)
        return self.upstream.read_selected(n, between(offsets, 0, n))

    def read_at(self, positions: Positions) -> Block:
        self.check()
        return self.upstream.read_at(positions)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        return _accept_limit(self.node.recipe, change, rules)


class SizedTake(GeneratorStage):
    """Gives elements until their sizes add up to `limit`. Its state is their sum so far."""

    def __init__(self, upstream: Node, limit: float, size: Callable[[Any], Any]) -> None:
        self.upstream: Node = upstream
        self.limit, self.measure = limit, Measure("size", size)
        self.total: float = 0

    def generate(self) -> Iterator[Any]:
        limit, measure = self.limit, self.measure.__call__
        for element in self.upstream.read_each() if self.total < limit else ():
            try:
                self.total += measure(element)
            except Exception as error:
                raise self.node.annotate(error, self.upstream.position - 1)
            yield element
            if self.total >= limit:
                return

    def save(self) -> float:
        return self.total

    def restore(self, state: float) -> None:
        self.total = state

    @classmethod
    def plan(cls, upstream: Recipe, n: float, size: Callable[[Any], Any]) -> Plan:
        n, options = args.amount("n", n), {"size": args.function("size", size)}
        return Plan("take", {"n": n, "_sized": True}, options, arguments=(n, size), endless=False)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        return _accept_limit(self.node.recipe, change, rules)


def _accept_limit(recipe: Recipe, change: Change, rules: RestoreRules) -> bool:
    if change.name == "_sized":
        raise MismatchError(
            f"{rules.name(recipe)} was saved {'with' if change.saved else 'without'} a size, so "
            "it has counted something else. Put that back as it was to resume"
        )
    return rules.resizing_is_safe


class Skip(_Cut):
    def skip(self) -> None:
        self.check()
        if not self.node.position:  # Later, removing a file may lower the upstream's position.
            self.upstream.read_selected(self.count - self.upstream.position)

    def read(self, n: int) -> Block:
        self.skip()
        return self.upstream.read(n)

    @classmethod
    def plan(cls, upstream: Recipe, n: int) -> Plan:
        n = args.whole("n", n)
        if n and (shuffle := _reshuffled_by_default(upstream)):
            raise ValueError(
                f"skip({n}) follows {shuffle.label}, which has a new order in each epoch. So it "
                "would leave out other elements each time, and a split that is made with take and "
                "skip would leak. To hold data out, call split([0.9, 0.1]) before the shuffle. To "
                "skip the same elements each time, give that shuffle reshuffle=False, and to skip "
                "others, reshuffle=True"
            )
        length = None if upstream.length is None else max(0, upstream.length - n)
        return _plan("skip", upstream, n, length=length)

    def read_each(self) -> Iterator[Any]:
        self.skip()
        return self.upstream.read_each()

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        self.skip()
        return self.upstream.read_selected(n, offsets)

    def read_at(self, positions: Positions) -> Block:
        self.check()
        return self.upstream.read_at(positions + self.count)

    def expect(self, positions: Positions) -> None:
        self.upstream.expect(positions + self.count)

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        if self.count:
            split_checks.check_size(self.node.recipe, saved, rules)
        super().restore_from(saved, rules)


def _plan(kind: str, upstream: Recipe, n: int, **more: Any) -> Plan:
    split_checks.note_built(kind, upstream, n)
    plan = Plan(kind, {"n": n}, arguments=(n,), indexed=upstream.indexed, **more)
    return plan._replace(ignores_values=True, passes_holes=True)


def _reshuffled_by_default(recipe: Recipe) -> Recipe | None:
    """Return a shuffle upstream that has no `reshuffle`, and no repeat or cache after it."""
    if recipe.plan.options.get("_reshuffle", True) is None:
        return recipe
    inputs = () if recipe.role.repeats or recipe.role.caches else recipe.inputs
    return next(filter(None, map(_reshuffled_by_default, inputs)), None)


class _CutRole(Role, kinds=["take"]):
    is_stateless = cuts = True


class _SkipRole(_CutRole, kinds=["skip"]):
    skips_start = True


class _SizedTakeRole(_CutRole, kinds=["take"]):
    setting = "_sized"
    selects_by_value = True
