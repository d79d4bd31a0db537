"""Recording what every stage of a pipeline gives, to find the first that goes wrong."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..api.pipeline import Pipeline
from ..engine import Node, Plan, Recipe, RestoreRules, SavedStage, Stage
from ..engine.blocks import Block, Offsets, Positions, scaled
from ..store import frameworks, trees
from .digest import digest

END = "the end"


class Output(NamedTuple):
    stage: str
    position: int
    digest: str


class Tap:
    """Records each stage's outputs as they come, so an upstream's come before its reader's."""

    def __init__(self, single_reads: bool = False) -> None:
        self.single_reads = single_reads  # Whether to turn each read(n) into n reads of one.
        self.outputs: dict[tuple[Any, ...], Output] = {}
        self.aliased: list[Output] = []  # Elements that a user's stage both kept and handed out.
        self.failed: Output | None = None  # Where the first exception was raised.

    def on(self, make: Callable[[], Pipeline[Any]]) -> Callable[[], Pipeline[Any]]:
        node_class = type("TappedNode", (_TappedNode,), {"tap": self})
        return lambda: make().apply(_Tapped, node_class)

    def first_difference(self, expected: dict[tuple[Any, ...], Output]) -> Output | None:
        outputs = list(self.outputs.items())
        return next((x for key, x in outputs if expected.get(key, x) != x), self.failed)


def is_users(recipe: Recipe) -> bool:
    return not recipe.stage.__module__.startswith("iterstate.")


class _Tapped(Stage):
    """Replaces its upstream with one that is made of recording nodes."""

    @classmethod
    def plan(cls, upstream: Recipe, _: type[Node]) -> Plan:
        return Plan("tap", length=upstream.length, speed_only=True)

    def __init__(self, upstream: Node, node_class: type[Node]) -> None:
        self.node.close_input(upstream)
        self.upstream = node_class(self.node.recipe.inputs[0], self.node.context)
        self.node.inputs.append(self.upstream)

    def read(self, n: int) -> Block:
        return self.upstream.read(n)  # type: ignore[no-any-return]

    def read_selected(self, n: int, offsets: Offsets) -> Any:
        return self.upstream.read_selected(n, offsets)


class _TappedNode(Node):
    tap: Tap

    def output(self, position: int, value: str = "") -> Output:
        inside = ", inside an interleave" * bool(self.context.opened_as)
        return Output(self.recipe.label + inside, position, value)

    def record(self, positions: Iterable[int], digests: Iterable[str]) -> None:
        place = self.context.path, self.context.passes, self.context.opened_as, self.recipe.depth
        for position, value in zip(positions, digests, strict=False):
            self.tap.outputs.setdefault((*place, position), self.output(position, value))

    def watched(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except Exception:
            self.tap.failed = self.tap.failed or self.output(self.position)
            raise

    def read(self, n: int) -> Block:
        if self.tap.single_reads and n > 1:
            out: list[Any] = []
            while len(out) < n and (one := self.read(1)):
                out += one
            return out
        start, block = self.position, list(self.watched(super().read, n))
        self.record(range(start, start + n), [*map(digest, block), END])
        if is_users(self.recipe) and start < 64 and _shares(self.snapshot()[2], block):
            self.tap.aliased.append(self.output(start))
        return block

    def read_selected(self, n: int, offsets: Offsets = ()) -> tuple[Block, int]:
        start = self.position
        block, passed = self.watched(super().read_selected, n, offsets)
        self.record(scaled(offsets, 1, start), map(digest, block))
        return block, passed

    def read_at(self, positions: Positions) -> Block:
        block: Block = self.watched(super().read_at, positions)
        self.record(positions.tolist(), map(digest, block))
        return block

    def snapshot(self) -> Any:
        return self.watched(super().snapshot)

    def load(self, saved: SavedStage, rules: RestoreRules) -> None:
        self.watched(super().load, saved, rules)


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
