"""Tuples of one element from each pipeline."""

from collections.abc import Sequence

from ..engine.draws import Positions
from ..engine.recipe import Node
from ..engine.stage import Block, Listed, between


def plan(inputs: tuple[Node, ...]) -> Node:
    node = Node("zip", Zip, inputs, {"inputs": len(inputs)})
    lengths = [upstream.length for upstream in inputs]
    node.length = None if None in lengths else min(lengths)
    node.indexed = all(upstream.indexed for upstream in inputs)
    node.endless = all(upstream.endless for upstream in inputs)
    return node


class Zip(Listed):
    aligns = True

    def within_length(self, n: int) -> int:
        """Elements beyond the shortest input are not computed, where that is known."""
        for key, upstream in enumerate(self.node.inputs):
            if upstream.length is not None:
                n = min(n, upstream.length - self.inputs[key].position)
        return max(n, 0)

    def produce(self, n: int) -> Block:
        blocks, n = [], self.within_length(n)
        for key in self.inputs:
            blocks.append(self.use(key).read(n) if n else [])
            n = len(blocks[-1])
        return list(zip(*blocks, strict=False))

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        blocks, n = [], self.within_length(n)
        for key in self.inputs:
            block, n = self.use(key).pick(n, between(wanted, 0, n))
            blocks.append(block)
        self.position += n
        return list(zip(*blocks, strict=False)), n

    def fetch(self, positions: Positions) -> Block:
        return list(zip(*(stage.fetch(positions) for stage in self.inputs.values()), strict=True))
