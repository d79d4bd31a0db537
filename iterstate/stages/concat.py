"""One pipeline after another."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ..engine.draws import Positions
from ..engine.recipe import Node
from ..engine.stage import Block, Listed, scatter, shifted


def plan(inputs: tuple[Node, ...]) -> Node:
    node = Node("concat", Concat, inputs, {"inputs": len(inputs)})
    lengths = [upstream.length for upstream in inputs]
    node.length = None if None in lengths else sum(lengths)
    node.indexed = all(upstream.indexed for upstream in inputs)
    return node


class Concat(Listed):
    current = 0

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        while self.current < len(self.inputs):
            block = self.use(self.current).read(n - len(out))
            if len(block) == n:
                return block
            out += block
            if len(out) == n:
                break
            self.current += 1
        return out

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        out, passed = list[Any](), 0
        while passed < n and self.current < len(self.inputs):
            block, count = self.use(self.current).pick(n - passed, shifted(wanted, passed, n))
            out += block
            passed += count
            self.current += passed < n
        self.position += passed
        return out, passed

    def fetch(self, positions: Positions) -> Block:
        ends = accumulate(upstream.length for upstream in self.node.inputs[:-1])
        starts = np.array([0, *(end for end in ends if end < 2**63)])
        keys = np.searchsorted(starts, positions, side="right") - 1
        offsets = positions - starts[keys]
        return scatter(keys, lambda key, part: self.inputs[key].fetch(offsets[part]))

    def save(self) -> Any:
        return self.current

    def restore(self, state: Any) -> None:
        self.current = state
