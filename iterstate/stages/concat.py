"""One pipeline after another."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from ..engine import Context, Plan, Recipe, RestoreRules, Role, SavedStage, Stage
from ..engine.blocks import Block, Offsets, Positions, detached, gather, join, shifted


class Concat(Stage):
    takes_lazy_blocks = True
    current = 0  # The index of the input that is being read.

    def read(self, n: int) -> Block:
        blocks, missing = list[Block](), n
        while missing and self.current < len(self.upstream):
            block: Block = self.upstream[self.current].read(missing)
            if len(block) == n:
                return block
            missing -= len(block)
            blocks.append(block := detached(block) if missing else block)
            self.current += missing > 0
        return join(blocks)

    def read_each(self) -> Iterator[Any]:
        for node in self.upstream[self.current :]:
            yield from node.read_each()
            self.current += 1

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        blocks, passed = list[Block](), 0
        while passed < n and self.current < len(self.upstream):
            node = self.upstream[self.current]
            block, count = node.read_selected(n - passed, shifted(offsets, passed, n))
            passed += count
            blocks.append(block := detached(block) if passed < n else block)
            self.current += passed < n
        return join(blocks), passed

    def read_at(self, positions: Positions) -> Block:
        keys, offsets = self.locate(positions)
        return gather(keys, lambda key, part: self.upstream[key].read_at(offsets[part]))

    def expect(self, positions: Positions) -> None:
        keys, offsets = self.locate(positions)
        for key in np.unique(keys).tolist():
            self.upstream[key].expect(offsets[keys == key])

    def locate(self, positions: Positions) -> tuple[Positions, Positions]:
        """Return the input that has each position, and the position in that input."""
        ends = accumulate(node.recipe.length for node in self.upstream[:-1])
        starts = np.array([0, *(end for end in ends if end < 2**63)])
        keys = np.searchsorted(starts, positions, side="right") - 1
        return keys, positions - starts[keys]

    def save(self) -> Any:
        return self.current

    @classmethod
    def plan(cls, upstream: list[Recipe]) -> Plan:
        lengths = [recipe.length for recipe in upstream]
        length = None if None in lengths else sum(lengths)
        plan = Plan("concat", length=length, indexed=all(recipe.indexed for recipe in upstream))
        return plan._replace(ignores_values=True, passes_holes=True)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: int) -> Context:
        return context.within(key)  # One input runs at a time, so they share their workers.

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        self.current = saved.state
        for key, (node, state) in enumerate(zip(self.upstream, saved.inputs, strict=True)):
            node.load(state, rules.within(f"input {key} of {self.node.recipe.label}"))
            if key < self.current:  # Checking its state may have opened a file.
                node.finish()


class _ConcatRole(Role, kinds=["concat"]):
    concatenates = is_stateless = keeps_all = reorders = True

    def has_finished(self, index: int) -> bool:
        return bool(index < self.state)
