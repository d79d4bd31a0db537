"""Elements with their positions."""

from collections.abc import Iterator
from typing import Any

from ..engine import Plan, Recipe, Role, Stage
from ..engine.blocks import Block, Offsets, Positions, scaled


class Enumerate(Stage):
    one_to_one = True

    def read(self, n: int) -> Block:
        return list(enumerate(self.upstream.read(n), self.node.position))

    @classmethod
    def plan(cls, upstream: Recipe) -> Plan:
        return Plan("enumerate")

    def read_each(self) -> Iterator[Any]:
        return enumerate(self.upstream.read_each(), self.node.position)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        block, passed = self.upstream.read_selected(n, offsets)
        return list(zip(scaled(offsets, 1, self.node.position), block, strict=False)), passed

    def read_at(self, positions: Positions) -> Block:
        return list(zip(positions.tolist(), self.upstream.read_at(positions), strict=True))


class _EnumerateRole(Role, kinds=["enumerate"]):
    is_stateless = keeps_positions = True
