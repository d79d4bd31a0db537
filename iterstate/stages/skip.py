"""All but the first elements."""

from .. import args
from ..engine import Node, Plan, Recipe, Stage
from ..engine.blocks import Block, Offsets, Positions
from ..engine.tracers import Selected


class Skip(Stage):
    tracer = Selected
    takes_lazy_blocks = True

    @classmethod
    def plan(cls, upstream: Recipe, n: int) -> Plan:
        n = args.whole("n", n)
        length = None if upstream.length is None else max(0, upstream.length - n)
        plan = Plan("skip", {"n": n}, arguments=(n,), length=length, indexed=upstream.indexed)
        return plan._replace(ignores_values=True, passes_holes=True)

    def __init__(self, upstream: Node, count: int) -> None:
        self.upstream: Node = upstream
        self.count = count

    def skip(self) -> None:
        if not self.node.position:  # Later, removing a file may lower the upstream's position.
            self.upstream.read_selected(self.count - self.upstream.position)

    def read(self, n: int) -> Block:
        self.skip()
        return self.upstream.read(n)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        self.skip()
        return self.upstream.read_selected(n, offsets)

    def read_at(self, positions: Positions) -> Block:
        return self.upstream.read_at(positions + self.count)
