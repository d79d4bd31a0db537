"""The first elements."""

from collections.abc import Sequence

from .. import args
from ..engine.draws import Positions
from ..engine.recipe import Node
from ..engine.stage import Block, Unary, between


def plan(upstream: Node, n: int) -> Node:
    n = args.whole("n", n)
    node = Node("take", Take, (upstream,), {"n": n}, indexed=upstream.indexed, resizable=("n",))
    node.length = None if upstream.length is None else min(n, upstream.length)
    node.endless = False
    return node


class Take(Unary):
    def limited(self, n: int) -> int:
        return max(0, min(n, int(self.node.settings["n"]) - self.position))

    def produce(self, n: int) -> Block:
        n = self.limited(n)
        return self.upstream.read(n) if n else []

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        n = self.limited(n)
        block, passed = self.upstream.pick(n, between(wanted, 0, n))
        self.position += passed
        return block, passed

    def fetch(self, positions: Positions) -> Block:
        return self.upstream.fetch(positions)
