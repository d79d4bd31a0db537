"""A map that carries a value from one element to the next."""

from collections.abc import Callable
from typing import Any

from .. import args
from ..engine.recipe import Node
from ..engine.stage import Block, Unary
from ..store import codec, trees


def plan(upstream: Node, fn: Callable[[Any, Any], Any], initial: Any) -> Node:
    node = Node("scan", Scan, (upstream,), options={"fn": args.function("fn", fn)})
    node.payload, node.length = trees.copy(initial), upstream.length
    node.probe = lambda: codec.fingerprint(node.payload)
    return node.keeping()


class Scan(Unary):
    def setup(self) -> None:
        self.carry = self.node.payload
        self.shared = True  # Whether the recipe or a snapshot holds the carry too.

    def produce(self, n: int) -> Block:
        out = []
        for position, element in enumerate(self.upstream.read(n), self.position):
            if self.shared:  # The function may change it in place.
                self.carry, self.shared = trees.copy(self.carry), False
            self.carry, output = self.call(position, self.step, self.carry, element)
            out.append(trees.copy(output))
        return out

    def step(self, carry: Any, element: Any) -> tuple[Any, Any]:
        pair = self.node.options["fn"](carry, element)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"scan's fn must return (carry, output), not {type(pair).__name__}")
        return pair[0], pair[1]

    def save(self) -> Any:
        self.shared = True
        return {"carry": self.carry}

    def restore(self, state: Any) -> None:
        self.carry = state["carry"]
