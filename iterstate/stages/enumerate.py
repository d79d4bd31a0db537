"""Elements with their positions."""

from collections.abc import Sequence

from ..engine.draws import Positions
from ..engine.recipe import Node
from ..engine.stage import Block, Unary


def plan(upstream: Node) -> Node:
    return Node(
        "enumerate", Enumerate, (upstream,), length=upstream.length, indexed=upstream.indexed
    )


class Enumerate(Unary):
    def produce(self, n: int) -> Block:
        return list(enumerate(self.upstream.read(n), self.position))

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        block, passed = self.upstream.pick(n, wanted)
        pairs = [(self.position + i, element) for i, element in zip(wanted, block, strict=False)]
        self.position += passed
        return pairs, passed

    def fetch(self, positions: Positions) -> Block:
        return list(zip(positions.tolist(), self.upstream.fetch(positions), strict=True))
