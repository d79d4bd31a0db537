"""The first elements."""

from .. import args
from ..engine import Change, Node, Plan, Recipe, RestoreRules, Stage
from ..engine.blocks import Block, Offsets, Positions, between
from ..engine.recipe import ENDLESS
from ..engine.tracers import Selected


class Take(Stage):
    """Its whole state is its position, which its Node saves."""

    tracer = Selected
    takes_lazy_blocks = True

    @classmethod
    def plan(cls, upstream: Recipe, n: int) -> Plan:
        n = args.whole("n", n)
        available = ENDLESS if upstream.endless else upstream.length
        length = None if available is None else min(n, available)
        plan = Plan("take", {"n": n}, arguments=(n,), length=length, endless=False)
        return plan._replace(indexed=upstream.indexed, ignores_values=True, passes_holes=True)

    def __init__(self, upstream: Node, limit: int) -> None:
        self.upstream: Node = upstream
        self.limit = limit

    def read(self, n: int) -> Block:
        return self.upstream.read(min(n, self.limit - self.node.position))

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        n = min(n, self.limit - self.node.position)
        return self.upstream.read_selected(n, between(offsets, 0, n))

    def read_at(self, positions: Positions) -> Block:
        return self.upstream.read_at(positions)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        return rules.resizing_is_safe
