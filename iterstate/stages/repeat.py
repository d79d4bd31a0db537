"""Several passes, each with draws of its own."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, islice
from typing import Any

import numpy as np

from .. import args
from ..engine import Change, Context, Node, Plan, Recipe, RestoreRules, Role, SavedStage, Stage
from ..engine.blocks import Block, Offsets, Positions, between, detached, gather, join, shifted
from ..engine.edges import Blocks, BlockSize
from ..engine.recipe import ENDLESS
from ..engine.stats import counts

_MAX_EMPTY_PASSES = 100  # A random upstream may be empty by chance, but not so often in a row.
_MAX_EMPTY_OLDER_PASSES = 10_000  # All that such a pass had may have been removed.
_MAX_OPEN_PASSES = 16


class Repeat(Stage):
    takes_lazy_blocks = True

    def __init__(self, upstream: Node, count: float | None) -> None:
        self.upstream: Node = upstream
        self.count = ENDLESS if count is None else count
        self.number, self.inner = 0, self.node.recipe.inputs[0]
        self.indexed_passes: dict[int, Node] = {}  # Those that `read_at` has used lately.
        self.may_have_counts = counts.may_have_counts(self.inner)
        self.saved_counts: list[Any] = []  # Of the mixes, in the passes that have ended.
        self.limit = self.limit_of_pass()

    @property
    def pass_length(self) -> Any:
        length = self.upstream.recipe.length
        is_fixed = self.inner.length is not None  # Else the next pass may have another.
        return length if is_fixed and length not in (0, ENDLESS) else None

    @property
    def keeps_older_order(self) -> bool:
        """Whether this pass has other files, and so another length, than later ones may have."""
        return self.upstream.recipe.holes is not None

    def limit_of_pass(self) -> int | None:
        """Return where the present pass is cut, if it is the fraction at the end."""
        if not self.number < self.count < self.number + 1:
            return None
        length = self.upstream.recipe.length  # It differs in a pass that keeps older files.
        return _part_of(self.inner.length if length is None else length, self.count)

    def within_limit(self, n: int) -> int:
        return n if self.limit is None else max(0, min(n, self.limit - self.upstream.position))

    def context_of(self, number: int) -> Context:
        return self.input_context(self.node.recipe, self.node.context, number)

    def go_to(self, number: int) -> None:
        self.node.close_input(self.upstream)
        self.number = number
        self.upstream = self.node.open_input(self.inner, self.context_of(number))
        self.limit = self.limit_of_pass()

    def next_pass(self, empty_passes: list[int]) -> bool:
        """Start the next pass if there is one. `empty_passes` collects those that came in a row."""
        empty_passes[:] = [] if self.upstream.position else [*empty_passes, self.number]
        limit = _MAX_EMPTY_PASSES if self.inner.may_be_random else 1
        limit = _MAX_EMPTY_OLDER_PASSES if self.keeps_older_order else limit
        if len(empty_passes) >= limit or self.number + 1 >= self.count:
            return False
        had_older_order = self.keeps_older_order
        if self.may_have_counts:
            self.saved_counts = counts.kept(self.saved_counts, self.upstream.snapshot())
        self.go_to(self.number + 1)
        if had_older_order and not self.keeps_older_order:
            empty_passes.clear()
        return True

    def read(self, n: int) -> Block:
        if self.number >= self.count:
            return []
        block = self.upstream.read(n if self.limit is None else self.within_limit(n))
        if not self.upstream.ended:
            return block
        blocks, empty_passes = [block := detached(block)], list[int]()
        while (n := n - len(blocks[-1])) and self.next_pass(empty_passes):
            blocks.append(detached(self.upstream.read(self.within_limit(n))))
        return join(blocks)

    def read_each(self) -> Iterator[Any]:
        def passes() -> Iterator[Iterator[Any]]:
            has_more, empty_passes = self.number < self.count, list[int]()
            while has_more:
                elements, limit = self.upstream.read_each(), self.limit
                yield elements if limit is None else islice(elements, self.within_limit(limit))
                has_more = self.next_pass(empty_passes)

        return chain.from_iterable(passes())

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        blocks, passed, empty_passes = list[Block](), 0, list[int]()
        length = None if self.keeps_older_order or self.may_have_counts else self.pass_length
        while self.number < self.count:
            stop = min(n, passed + (length or n) + 1)  # One more than a pass, to see its end.
            asked = self.within_limit(stop - passed)
            wanted = shifted(offsets, passed, passed + asked)
            block, count = self.upstream.read_selected(asked, wanted)
            passed += count
            blocks.append(block := block if passed == n else detached(block))
            if passed == n or (passed < stop and not self.next_pass(empty_passes)):
                break
            if length and not self.upstream.position:  # Jump over the passes that nobody wants.
                target = next(iter(between(offsets, passed, n)), n - 1)
                if jump := int(min((target - passed) // length, self.count - self.number - 1)):
                    self.go_to(self.number + jump)
                    passed += jump * length
        return join(blocks), passed

    def read_at(self, positions: Positions) -> Block:
        if self.pass_length is None:
            return self.upstream.read_at(positions)
        numbers, offsets = np.divmod(positions, self.pass_length)
        if not self.inner.may_be_random:
            return self.upstream.read_at(offsets)
        return gather(numbers, lambda n, part: self.indexed_pass(n).read_at(offsets[part]))

    def expect(self, positions: Positions) -> None:
        if self.pass_length is None:
            return self.upstream.expect(positions)
        numbers, offsets = np.divmod(positions, self.pass_length)
        if not self.inner.may_be_random:
            return self.upstream.expect(offsets)
        if len(passes := np.unique(numbers).tolist()) <= _MAX_OPEN_PASSES // 2:
            for number in passes:
                self.indexed_pass(number).expect(offsets[numbers == number])

    def blocks(self, block: BlockSize) -> Blocks:
        def of_pass(number: int) -> Blocks:
            node = self.indexed_pass(number) if self.inner.may_be_random else self.upstream
            return node.blocks(block)

        blocks = Blocks.of_passes(of_pass, passes := math.ceil(self.count))
        if passes == self.count:
            return blocks
        length = blocks.length // passes
        return blocks.head((passes - 1) * length + _part_of(length, self.count))

    def next_blocks(self, block: BlockSize, limit: int) -> Positions:
        empty_passes = list[int]()
        while self.number < self.count:
            sizes = self.upstream.next_blocks(block, limit)
            if self.limit is not None:
                ends = np.minimum(np.cumsum(sizes), self.within_limit(self.limit))
                sizes = np.trim_zeros(np.diff(ends, prepend=0), "b")
            if len(sizes):
                return sizes
            if not self.next_pass(empty_passes):
                break
        return np.empty(0, np.int64)

    def indexed_pass(self, number: int) -> Node:
        passes = self.indexed_passes
        if number not in passes:
            if len(passes) >= _MAX_OPEN_PASSES:
                passes.pop(next(iter(passes))).close()
            passes[number] = self.node.build(self.inner, self.context_of(number))
        return passes[number]

    def save(self) -> Any:
        if self.saved_counts:
            return {"pass": self.number, "counts": self.saved_counts}
        return self.number

    @classmethod
    def plan(cls, upstream: Recipe, count: float | None) -> Plan:
        count, length = None if count is None else args.amount("count", count), upstream.length
        if isinstance(count, float) and length in (None, ENDLESS):
            culprit = next(one for one in upstream.walk() if one.length in (None, ENDLESS))
            raise ValueError(
                f"repeat({count}) needs the length of a pass, and {culprit.label}, has none that "
                "is known. Repeat before that stage, give a reader indexed=True, or write "
                "repeat().take(n)"
            )
        if count == 0 or length == 0:
            length = 0
        elif isinstance(count, float):
            length = int(count) * length + _part_of(length, count)
        elif length is not None:
            length *= count or ENDLESS
        endless = length != 0 and (count is None or upstream.endless)
        comes_again = count is None or count > 1
        period = min(upstream.period, (comes_again and upstream.length) or ENDLESS)
        plan = Plan("repeat", {"count": count}, arguments=(count,), length=length, endless=endless)
        plan = plan._replace(indexed=upstream.indexed, period=period)
        return plan._replace(ignores_values=True, passes_holes=True)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: int | None) -> Context:
        return context._replace(passes=(*context.passes, key or 0))  # The key is the pass number.

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        return rules.resizing_is_safe

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        if number := saved.role.pass_number:
            self.go_to(number)
        self.saved_counts = saved.role.counts()
        super().restore_from(saved, rules)

    def close(self) -> None:
        for node in self.indexed_passes.values():
            node.close()


def _part_of(length: int, count: float) -> int:
    """Return how many elements the fraction of `count` stands for, rounded down.

    The float 2.3 is a little less than 23/10, so the nearest simple fraction takes its place.
    """
    return int(length * (Fraction(count).limit_denominator(10**9) - int(count)))


class _RepeatRole(Role, kinds=["repeat"]):
    repeats = is_stateless = reorders = True

    @property
    def keeps_all(self) -> bool:  # type: ignore[override]
        return self.pass_count >= 1

    @property
    def pass_count(self) -> float:
        return ENDLESS if self.settings["count"] is None else float(self.settings["count"])

    @property
    def pass_number(self) -> int:
        return int(self.state["pass"] if type(self.state) is dict else self.state)

    def state_at_pass(self, number: int) -> Any:
        return number

    def counts(self) -> list[Any]:
        return self.state["counts"] if type(self.state) is dict else []

    def summary(self) -> dict[str, Any]:
        return {"pass": self.pass_number}
