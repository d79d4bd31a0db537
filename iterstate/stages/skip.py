"""All but the first elements."""

from collections.abc import Sequence

from .. import args
from ..engine.draws import Positions
from ..engine.recipe import Node
from ..engine.stage import Block, Unary


def plan(upstream: Node, n: int) -> Node:
    n = args.whole("n", n)
    length = None if upstream.length is None else max(0, upstream.length - n)
    return Node("skip", Skip, (upstream,), {"n": n}, length=length, indexed=upstream.indexed)


class Skip(Unary):
    def catch_up(self) -> None:
        behind = self.node.settings["n"] - self.upstream.position
        if behind > 0:
            self.upstream.pick(behind)

    def produce(self, n: int) -> Block:
        self.catch_up()
        return self.upstream.read(n)

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        self.catch_up()
        block, passed = self.upstream.pick(n, wanted)
        self.position += passed
        return block, passed

    def fetch(self, positions: Positions) -> Block:
        return self.upstream.fetch(positions + self.node.settings["n"])
