"""Listening to every stage of a pipeline, to find the first that goes wrong."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..api.pipeline import Pipeline
from ..engine.recipe import Context, Node, node_of
from ..stages.apply import Applied
from ..store import frameworks, trees
from .digest import digest

_END = "the end"


class Heard(NamedTuple):
    stage: str
    position: int
    digest: str


class Tap:
    """Records what each stage delivers, in order of time. An upstream comes before its reader."""

    def __init__(self, singly: bool = False) -> None:
        self.singly = singly  # Whether to turn each read(n) into n reads of one.
        self.heard: dict[tuple[Any, ...], Heard] = {}
        self.aliased: list[Heard] = []  # Elements that a user's stage both kept and handed out.
        self.failed: Heard | None = None

    def on(self, make: Callable[[], Pipeline[Any]]) -> Callable[[], Pipeline[Any]]:
        return lambda: Pipeline(self.node(node_of(make(), "what make_pipeline returns"), ()))

    def first_difference(self, expected: dict[tuple[Any, ...], Heard]) -> Heard | None:
        heard = list(self.heard.items())
        return next((x for key, x in heard if expected.get(key, x) != x), self.failed)

    def node(self, node: Node, path: tuple[Any, ...]) -> Node:
        twin = copy.copy(node)
        twin.inputs = tuple(self.node(part, (*path, i)) for i, part in enumerate(node.inputs))
        twin.stage = lambda node_, context: self.listen(node.stage(node_, context), context, path)
        if node.kind == "lanes":
            twin.payload = lambda lane: self.node(node.payload(lane), (*path, "lane", lane))
        if node.kind == "interleave":
            fn = node.options["fn"]
            inner = lambda x: Pipeline[Any](self.node(node_of(fn(x), "fn's result"), (*path, "in")))  # noqa: E731
            twin.options = node.options | {"fn": inner}
        return twin

    def listen(self, stage: Any, context: Context, path: tuple[Any, ...]) -> Any:
        name = stage.node.label + (", inside an interleave" if "in" in path else "")

        def watched(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any) -> Any:
                try:
                    return method(*args)
                except Exception:
                    self.failed = self.failed or Heard(name, stage.position, "")
                    raise

            return call

        read, pick, fetch = map(watched, (stage.read, stage.pick, stage.fetch))
        stage.load, stage.snapshot = watched(stage.load), watched(stage.snapshot)

        def note(positions: Iterable[int], digests: Iterable[str]) -> None:
            for position, value in zip(positions, digests, strict=False):
                key = (path, context.time, context.place, position)
                if key not in self.heard:
                    self.heard[key] = Heard(name, position, value)

        def tapped_read(n: int) -> Any:
            if self.singly and n > 1:
                out: list[Any] = []
                while len(out) < n and (block := tapped_read(1)):
                    out += block
                return out
            start = stage.position
            block = list(read(n))
            note(range(start, start + n), [*map(digest, block), _END])
            if isinstance(stage, Applied) and start < 64 and _shares(stage.save(), block):
                self.aliased.append(Heard(name, start, ""))
            return block

        def tapped_pick(n: int, wanted: Any = ()) -> Any:
            start = stage.position
            block, passed = pick(n, wanted)
            note((start + offset for offset in wanted), map(digest, block))
            return block, passed

        def tapped_fetch(positions: Any) -> Any:
            block = fetch(positions)
            note(positions.tolist(), map(digest, block))
            return block

        stage.read, stage.pick, stage.fetch = tapped_read, tapped_pick, tapped_fetch
        return stage


def _shares(state: Any, block: list[Any]) -> bool:
    state = state() if callable(state) else state
    return not set(_mutable(state)).isdisjoint(i for element in block for i in _mutable(element))


def _mutable(value: Any) -> Iterator[int]:
    if isinstance(value, dict | list | set | bytearray) or (
        frameworks.is_array(value) and not frameworks.is_jax(value)
    ):
        yield id(value)
    for part in (trees.branches(value) or {}).values():
        yield from _mutable(part)
