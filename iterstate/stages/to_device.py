"""Arrays moved to an accelerator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..engine.draws import Positions
from ..engine.recipe import Node
from ..engine.stage import Block, Transparent
from ..store import frameworks, trees


def plan(upstream: Node, device: Any) -> Node:
    move = device if callable(device) else partial(move_all, frameworks.mover(device))
    node = Node("to_device", ToDevice, (upstream,), options={"device": device}, payload=move)
    node.length, node.indexed, node.share = upstream.length, upstream.indexed, upstream.share
    node.transparent = node.moved = True
    return node


def move_all(move: Any, element: Any) -> Any:
    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            return (
                leaf if leaf.dtype.kind in "OSUMm" or leaf.dtype.names else move(np.asarray(leaf))
            )
        return move(leaf) if frameworks.is_array(leaf) else leaf

    return trees.map_leaves(move_leaf, element)


class ToDevice(Transparent):
    def moved(self, block: Block) -> Block:
        move = self.node.payload
        return [self.call(i, move, element) for i, element in enumerate(block, self.position)]

    def produce(self, n: int) -> Block:
        return self.moved(self.upstream.read(n))

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        block, passed = self.upstream.pick(n, wanted)
        block = self.moved(block)
        self.position += passed
        return block, passed

    def fetch(self, positions: Positions) -> Block:
        return self.moved(self.upstream.fetch(positions))
