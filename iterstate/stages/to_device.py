"""Arrays moved to an accelerator."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..engine import Node, Plan, Recipe, Stage
from ..engine.blocks import Block, Offsets, Positions
from ..store import frameworks, trees

NOT_IN_A_WORKER = (
    "to_device cannot run in a worker process, whose elements are copied to the trainer's. Put it "
    "after lanes() or prefetch(executor=), and add a prefetch() after it to overlap the copy"
)


class ToDevice(Stage):
    one_to_one = True

    def __init__(self, upstream: Node, move: Callable[[Any], Any]) -> None:
        if self.node.context.in_worker_process:
            raise ValueError(NOT_IN_A_WORKER)
        self.upstream, self.move = upstream, move
        self.node.context.run.moves_to_device = True

    def moved(self, block: Block) -> Block:
        return [self.node.call(i, self.move, x) for i, x in enumerate(block, self.node.position)]

    def read(self, n: int) -> Block:
        return self.moved(self.upstream.read(n))

    @classmethod
    def plan(cls, upstream: Recipe, device: Any) -> Plan:
        move = device if callable(device) else Mover(device)
        plan = Plan("to_device", options={"device": device}, arguments=(move,))
        return plan._replace(speed_only=True, moves_to_device=True)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        block, passed = self.upstream.read_selected(n, offsets)
        return self.moved(block), passed

    def read_at(self, positions: Positions) -> Block:
        return self.moved(self.upstream.read_at(positions))


class Mover:
    """Moves the arrays of an element to one device. It is pickled as that device."""

    def __init__(self, device: Any) -> None:
        self.device, self.move_array = device, frameworks.mover(device)

    def __call__(self, element: Any) -> Any:
        return move_all(self.move_array, element)

    def __reduce__(self) -> Any:
        return Mover, (self.device,)


def move_all(move: Any, element: Any) -> Any:
    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            numeric = leaf.dtype.kind not in "OSUMm" and not leaf.dtype.names
            return move(np.asarray(leaf)) if numeric else leaf
        return move(leaf) if frameworks.is_array(leaf) else leaf

    return trees.map_leaves(move_leaf, element)
