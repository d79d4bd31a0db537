"""A map that carries a value from one element to the next."""

from collections.abc import Callable
from typing import Any

from .. import args
from ..engine import Edit, Node, Plan, Recipe, Stage
from ..engine.blocks import Block
from ..store import codec, trees


class Scan(Stage):
    one_to_one = True

    def __init__(self, upstream: Node, fn: Callable[[Any, Any], Any], initial: Any) -> None:
        self.upstream, self.fn, self.carry = upstream, fn, initial
        self.shared = True  # Whether the recipe or a snapshot holds the carry too.

    def read(self, n: int) -> Block:
        out = []
        for position, element in enumerate(self.upstream.read(n), self.node.position):
            if self.shared:  # The function may change it in place.
                self.carry, self.shared = trees.copy(self.carry), False
            self.carry, output = self.node.call(position, self.step, element)
            out.append(trees.copy(output))
        return out

    def step(self, element: Any) -> Any:
        pair = self.fn(self.carry, element)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"scan's fn must return (carry, output), not {type(pair).__name__}")
        return pair

    def save(self) -> Any:
        self.shared = True
        return {"carry": self.carry}

    def restore(self, state: Any) -> None:
        self.carry = state["carry"]

    @classmethod
    def plan(cls, upstream: Recipe, fn: Callable[[Any, Any], Any], initial: Any) -> Plan:
        options, arguments = {"fn": args.function("fn", fn)}, (fn, trees.copy(initial))
        return Plan("scan", options=options, arguments=arguments, keeps_elements=True)

    def count_held(self, edit: Edit) -> int:
        return 0

    def data_fingerprint(self) -> Any:
        return codec.fingerprint(self.node.recipe.args[1])  # The initial carry.
