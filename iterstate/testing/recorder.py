"""Records what every stage of a pipeline gives, in order to find the first that goes wrong."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from ..api.pipeline import Pipeline
from ..engine import Context, Node, Plan, Recipe, RestoreRules, SavedStage, Stage
from ..engine.blocks import Block, Offsets, Positions, scaled
from ..store import frameworks, trees
from ..store.codec import digest

END = "the end"  # It stands in for a digest at the position after the last element.
Make: TypeAlias = Callable[[], Pipeline[Any]]
Results: TypeAlias = Iterator[tuple[int, Any]]  # The position and the digest of each element.
Output: TypeAlias = tuple[str, int, str]  # The name of a stage, a position and a digest.


class Recorder:
    """Records outputs as they come, so those of a stage come after those of its upstream."""

    def __init__(self, make: Make) -> None:
        self.outputs: dict[tuple[Any, ...], Output] = {}
        self.aliased: list[Output] = []  # Elements that a user's stage both kept and handed out.
        self.failed: Output | None = None  # Where the first exception was raised.
        # For the name of each of the user's stages, the lanes, passes or inputs that it ran in.
        self.users_stages: dict[str, list[tuple[Recipe, Context]]] = {}
        node_class = type("RecordedNode", (_RecordedNode,), {"recorder": self})
        self.make: Make = lambda: make().apply(_Recorded, node_class)


def is_users(recipe: Recipe) -> bool:
    return not (recipe.plan.kind and recipe.stage.__module__.startswith("iterstate."))


def digests_of(block: Iterable[Any], asked: int = 0) -> list[str]:
    """The digest of each element, and then END if there are fewer than were asked for."""
    digests = list(map(digest, block))
    return digests + [END] * (len(digests) < asked)


def first_failure(results: Results, expected: list[str]) -> str | None:
    """Say in words where `results` first depart from `expected`, if they do."""
    try:
        for position, found in results:
            if found != expected[position]:
                return f"{'ends early' if found == END else 'differs'} at position {position}"
    except Exception as error:
        summary = str(error).partition("\n\n")[0]  # A refusal goes on with a table.
        return f"raises {type(error).__name__}: {summary}"
    return None


class _Recorded(Stage):
    """Replaces its upstream with one that is made of recording nodes."""

    @classmethod
    def plan(cls, upstream: Recipe, _: type[Node]) -> Plan:
        return Plan("recorder", length=upstream.length, speed_only=True)

    def __init__(self, upstream: Node, node_class: type[Node]) -> None:
        self.node.close_input(upstream)
        self.node.inputs.append(node_class(self.node.recipe.inputs[0], self.node.context))

    def read(self, n: int) -> Block:
        return self.node.inputs[0].read(n)


class _RecordedNode(Node):
    read_each = Node.read_singly
    recorder: Recorder

    def __init__(self, recipe: Recipe, context: Context, *others: Any) -> None:
        super().__init__(recipe, context, *others)
        self.name = recipe.label + ", inside an interleave" * bool(context.opened_as)
        if is_users(recipe):
            self.recorder.users_stages.setdefault(self.name, []).append((recipe, context))

    def record(self, positions: Iterable[int], digests: list[str]) -> None:
        place = self.context.path, self.context.passes, self.context.opened_as, self.recipe.depth
        for position, found in zip(positions, digests, strict=False):
            self.recorder.outputs.setdefault((*place, position), (self.name, position, found))

    def watched(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except Exception:
            self.recorder.failed = self.recorder.failed or (self.name, self.position, "")
            raise

    def read(self, n: int) -> Block:
        start, block = self.position, list(self.watched(super().read, n))
        self.record(range(start, start + n), digests_of(block, n))
        if is_users(self.recipe) and start < 64:
            state = state() if callable(state := self.snapshot()[2]) else state
            if set(_mutable_ids(state)) & set(_mutable_ids(tuple(block))):
                self.recorder.aliased.append((self.name, start, ""))
        return block

    def read_selected(self, n: int, offsets: Offsets = ()) -> tuple[Block, int]:
        start, (block, passed) = self.position, self.watched(super().read_selected, n, offsets)
        self.record(scaled(offsets, 1, start), digests_of(block))
        return block, passed

    def read_at(self, positions: Positions) -> Block:
        block: Block = self.watched(super().read_at, positions)
        self.record(positions.tolist(), digests_of(block))
        return block

    def snapshot(self) -> Any:
        return self.watched(super().snapshot)

    def load(self, saved: SavedStage, rules: RestoreRules | None = None) -> Any:
        return self.watched(super().load, saved, rules)


def _mutable_ids(value: Any) -> Iterator[int]:
    is_mutable_array = frameworks.is_array(value) and not frameworks.is_jax(value)
    if is_mutable_array or isinstance(value, dict | list | set | bytearray):
        yield id(value)
    for part in (trees.branches(value) or {}).values():
        yield from _mutable_ids(part)
