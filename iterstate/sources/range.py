"""Python ints."""

from .. import args
from ..engine.draws import Positions
from ..engine.recipe import Node
from ..engine.stage import Block, Indexed


def plan(start: int, stop: int | None, step: int) -> Node:
    start, stop = (0, start) if stop is None else (start, stop)
    given = {"start": start, "stop": stop, "step": step}
    data = {name: args.whole(name, value, None) for name, value in given.items()}
    if not step:
        raise ValueError("step must not be 0")
    numbers = range(*data.values())
    length = max(0, -((numbers.start - numbers.stop) // numbers.step))  # len() ends at 2**63.
    return Node("range", Range, data=data, payload=numbers, length=length, indexed=True)


class Range(Indexed):
    def produce(self, n: int) -> Block:
        position = self.position
        if n == 1 and position < self.node.length:  # Slicing a range is slow.
            return [self.node.payload[position]]
        return list(self.node.payload[position : position + n])

    def fetch(self, positions: Positions) -> Block:
        start, step = self.node.payload.start, self.node.payload.step
        return [start + step * position for position in positions.tolist()]
