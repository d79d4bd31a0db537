"""Several passes, each with draws of its own."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import args
from ..engine.draws import Positions
from ..engine.recipe import ENDLESS, Context, Node
from ..engine.restore import Rules, Saved
from ..engine.stage import Block, Builtin, Unary, between, scatter, shifted

_PATIENCE = 100  # A random upstream may be empty by chance. So many times in a row, it is empty.


def plan(upstream: Node, count: int | None) -> Node:
    count = args.whole_or_none("count", count)
    node = Node("repeat", Repeat, (upstream,), {"count": count}, resizable=("count",))
    if count == 0 or upstream.length == 0:
        node.length = 0
    elif upstream.length is not None:
        node.length = upstream.length * (count or ENDLESS)
    node.indexed = upstream.indexed
    if count != 1 and upstream.length:
        node.period = min(node.period, upstream.length)
    node.endless = node.length != 0 and (count is None or upstream.endless)
    return node


class Repeat(Unary):
    def upstream_context(self, context: Context, number: int = 0) -> Context:
        return context._replace(time=(*context.time, number))

    def setup(self) -> None:
        count = self.node.settings["count"]
        self.number, self.count = 0, ENDLESS if count is None else count
        self.fetching: dict[int, Builtin] = {}

    @functools.cached_property
    def span(self) -> int | None:
        """The length of a pass, if it is known and finite."""
        length = self.node.inputs[0].length
        return None if length in (0, ENDLESS) else length

    def build(self, number: int) -> Builtin:
        stage: Builtin = self.node.inputs[0].build(self.upstream_context(self.context, number))
        return stage

    def go_to(self, number: int) -> None:
        self.upstream.shutdown()
        self.number, self.upstream = number, self.build(number)

    def next_pass(self, empties: list[int]) -> bool:
        """Start the next pass if there is one. `empties` collects the run of empty passes."""
        empties[:] = [] if self.upstream.position else [*empties, self.number]
        if len(empties) >= (_PATIENCE if self.node.draws else 1) or self.number + 1 >= self.count:
            self.count = 0
            return False
        self.go_to(self.number + 1)
        return True

    def produce(self, n: int) -> Block:
        if self.number >= self.count:
            return []
        block = self.upstream.read(n)
        if len(block) == n:
            return block
        out, empties = list(block), list[int]()
        while len(out) < n and self.next_pass(empties):
            out += self.upstream.read(n - len(out))
        return out

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        blocks, passed, empties = list[Block](), 0, list[int]()
        while self.number < self.count:
            stop = min(n, passed + (self.span or n) + 1)
            block, count = self.upstream.pick(stop - passed, shifted(wanted, passed, stop))
            blocks.append(block)
            passed += count
            if passed == n or (passed < stop and not self.next_pass(empties)):
                break
            if self.span and not self.upstream.position:  # Jump over the passes that nobody wants.
                target = next(iter(between(wanted, passed, n)), n - 1)
                jump = int(min((target - passed) // self.span, self.count - self.number - 1))
                if jump:
                    self.go_to(self.number + jump)
                    passed += jump * self.span
        self.position += passed
        return blocks[0] if len(blocks) == 1 else [x for block in blocks for x in block], passed

    def fetch(self, positions: Positions) -> Block:
        if self.span is None:
            return self.upstream.fetch(positions)
        numbers, offsets = np.divmod(positions, self.span)
        if not self.node.varies:
            return self.upstream.fetch(offsets)
        return scatter(numbers, lambda number, part: self.pass_for(number).fetch(offsets[part]))

    def pass_for(self, number: int) -> Builtin:
        if number not in self.fetching:
            if len(self.fetching) >= 16:
                self.fetching.pop(next(iter(self.fetching))).shutdown()
            self.fetching[number] = self.build(number)
        return self.fetching[number]

    def sources(self) -> list[Builtin]:
        return [self.upstream, *self.fetching.values()]

    def save(self) -> Any:
        return self.number

    def resume(self, saved: Saved, rules: Rules) -> None:
        self.go_to(saved.state)
        super().resume(saved, rules)
