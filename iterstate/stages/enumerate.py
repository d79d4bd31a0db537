"""Elements with their positions."""

from ..engine import Plan, Recipe, Stage
from ..engine.blocks import Block, Offsets, Positions, scaled
from ..engine.tracers import Mapped


class Enumerate(Stage):
    tracer = Mapped
    one_to_one = True

    @classmethod
    def plan(cls, upstream: Recipe) -> Plan:
        return Plan("enumerate")

    def read(self, n: int) -> Block:
        return list(enumerate(self.upstream.read(n), self.node.position))

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        block, passed = self.upstream.read_selected(n, offsets)
        return list(zip(scaled(offsets, 1, self.node.position), block, strict=False)), passed

    def read_at(self, positions: Positions) -> Block:
        return list(zip(positions.tolist(), self.upstream.read_at(positions), strict=True))
