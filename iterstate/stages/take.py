"""The first elements."""

from .. import args
from ..engine import Change, Node, Plan, Recipe, RestoreRules, Stage
from ..engine.blocks import Block, Offsets, Positions, between
from ..engine.recipe import ENDLESS
from . import split_checks


class Take(Stage):
    """Its whole state is its position, which its Node saves."""

    takes_lazy_blocks = True

    def __init__(self, upstream: Node, limit: int) -> None:
        self.upstream: Node = upstream
        self.limit, self.is_checked = limit, False

    def check(self) -> None:
        if not self.is_checked:
            split_checks.check_halves(self.node, self.limit)
            self.is_checked = True

    def read(self, n: int) -> Block:
        self.check()
        return self.upstream.read(min(n, self.limit - self.node.position))

    @classmethod
    def plan(cls, upstream: Recipe, n: int) -> Plan:
        n = args.whole("n", n)
        split_checks.note_built("take", upstream, n)
        available = ENDLESS if upstream.endless else upstream.length
        length = None if available is None else min(n, available)
        plan = Plan("take", {"n": n}, arguments=(n,), length=length, endless=False)
        return plan._replace(indexed=upstream.indexed, ignores_values=True, passes_holes=True)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        self.check()
        n = min(n, self.limit - self.node.position)
        return self.upstream.read_selected(n, between(offsets, 0, n))

    def read_at(self, positions: Positions) -> Block:
        self.check()
        return self.upstream.read_at(positions)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        return rules.resizing_is_safe
