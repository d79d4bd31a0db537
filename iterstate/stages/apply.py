"""A user's own stage."""

import copy
from typing import Any

from ..engine.recipe import Node
from ..engine.stage import Block, Builtin, Stage, Unary
from ..store import codec, trees


def plan(upstream: Node, cls: type[Stage], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    if not (isinstance(cls, type) and issubclass(cls, Stage)):
        raise TypeError(f"apply takes a subclass of its.Stage, not {cls!r}")
    node = Node(cls.__name__, Applied, (upstream,), payload=(cls, args, kwargs), strict=True)
    node.endless = False
    node.probe = lambda: _fingerprints([*args, *sorted(kwargs.items())])
    return node.keeping()


def _fingerprints(arguments: list[Any]) -> list[str | None] | None:
    """None if an argument that is no function cannot be looked into."""
    data = [leaf for _, leaf in trees.leaves(arguments) if not callable(leaf)]
    return list(map(codec.fingerprint, arguments)) if codec.fingerprint(data) else None


class Upstream(Stage):
    """What a user's stage reads: always lists, which it may keep or change."""

    def __init__(self, stage: Builtin) -> None:
        self._stage = stage

    def read(self, n: int) -> list[Any]:
        return list(self._stage.read(n)) if n > 0 else []


class Applied(Unary):
    def setup(self) -> None:
        cls, args, kwargs = self.node.payload
        self.stage: Stage = cls(Upstream(self.upstream), *args, **kwargs)
        self.node = copy.copy(self.node)  # Only an instance can tell its settings.
        self.node.settings = {**trees.copy(self.stage.settings()), **self.node.settings}
        self.ended = False

    def produce(self, n: int) -> Block:
        if self.ended:
            return []
        block = self.call(self.position, self.stage.read, n)
        if not isinstance(block, list | tuple):
            found = type(block).__name__
            raise TypeError(f"read(n) of {self.node.label}, must return a list, not {found}")
        if len(block) > n:
            raise ValueError(f"read({n}) of {self.node.label}, returned {len(block)} elements")
        self.ended = len(block) < n
        return list(block)

    def save(self) -> Any:
        return self.stage.save()

    def restore(self, state: Any) -> None:
        self.stage.restore(trees.copy(state))

    def close(self) -> None:
        self.stage.close()
