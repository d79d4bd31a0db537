"""Several elements, or none, for each one."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from .. import args
from ..engine.recipe import Node
from ..engine.stage import Block, Unary
from ..errors import MismatchError, UnstorableError
from ..store import trees
from .collate import unstack


def plan(upstream: Node, fn: Callable[[Any], Iterable[Any]]) -> Node:
    options = {"fn": args.function("fn", fn)}
    return Node("flat_map", FlatMap, (upstream,), options=options, payload=fn).keeping()


def plan_unbatch(upstream: Node) -> Node:
    return Node("unbatch", FlatMap, (upstream,), payload=unstack).keeping()


class FlatMap(Unary):
    """Stores the element that is being expanded. A restore expands it again."""

    def setup(self) -> None:
        self.held: list[Any] = []  # That element, if there is one.
        self.used = 0
        self.outputs: Iterator[Any] | None = None

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n:
            if not self.held:
                self.held, self.used = list(self.upstream.read(1)), 0
                if not self.held:
                    break
            out += self.call(self.upstream.position - 1, self.expand, n - len(out))
            if len(out) < n:
                self.held, self.outputs = [], None
        return out

    def expand(self, n: int) -> list[Any]:
        if self.outputs is None:
            if self.used and any(isinstance(leaf, Iterator) for _, leaf in trees.leaves(self.held)):
                raise UnstorableError(
                    "the element that was being expanded holds an iterator, which cannot be read "
                    "again. Make the iterator inside flat_map's function"
                )
            self.outputs = iter(self.node.payload(trees.copy(self.held[0])))
            found = sum(1 for _ in islice(self.outputs, self.used))
            if found < self.used:
                raise MismatchError(
                    f"{self.node.label}, had given {self.used} outputs for one element, and its "
                    f"function now gives {found}. The function must be deterministic"
                )
        block = [trees.copy(output) for output in islice(self.outputs, n)]
        self.used += len(block)
        return block

    def save(self) -> Any:
        return {"held": self.held, "used": self.used}

    def restore(self, state: Any) -> None:
        self.held, self.used = state["held"], state["used"]

    def close(self) -> None:
        self.outputs = None
