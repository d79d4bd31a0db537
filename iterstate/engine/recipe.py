"""A pipeline as data, and the context in which its stages run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import warn
from .draws import Key, make_key

ENDLESS = math.inf
CLOSED = "the iterator was closed while it was being read"


@dataclass(eq=False)
class Node:
    """One stage of a recipe: what to build, and what is known of it before it runs.

    Only the function that plans a node changes it.
    """

    kind: str
    stage: Callable[[Node, Context], Any]
    inputs: tuple[Node, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # Stored, and compared at a restore.
    options: dict[str, Any] = field(default_factory=dict)  # Only shown: functions, speed.
    data: dict[str, Any] = field(default_factory=dict)  # A source's identity, compared likewise.
    payload: Any = None  # Whatever else the stage needs.
    length: Any = None  # An int, ENDLESS, or None where it is unknown.
    indexed: bool = False
    probe: Callable[[], Any] | None = None  # A closer look at a source's data, for a cache.
    # Elements that hold a secret, such as signed URLs, and what a state stores in their place.
    redacted: dict[str, str] = field(default_factory=dict)

    # What a restore may do
    transparent: bool = False  # It leaves no trace in the state.
    strict: bool = False  # Its settings are a user's, so none of them has a special meaning.
    resizable: tuple[str, ...] = ()  # The settings that may change at the end of a pipeline.
    passive: bool = False  # It does not mind a resized stage upstream.
    reshards: bool = False  # It does not mind a new world size upstream.
    regroup: Callable[..., Any] | None = None  # Turns all ranks' states into this rank's.
    share: tuple[int, int] | None = None  # Its elements are one for one those of this shard.

    def __post_init__(self) -> None:
        inputs = self.inputs
        self.number: int = 1 + max((node.number for node in inputs), default=0)
        # How many random stages there are up to here, and which shards the data went through.
        self.draws: int = max((node.draws for node in inputs), default=0)
        self.cuts: tuple[tuple[int, int], ...] = tuple(c for node in inputs for c in node.cuts)
        # Whether anything up to here differs by epoch, reads ahead, or moves data to a device.
        self.varies: bool = any(node.varies for node in inputs)
        self.ahead: bool = any(node.ahead for node in inputs)
        self.moved: bool = any(node.moved for node in inputs)
        # Whether it never ends unless it is empty. That may be known where the length is not.
        self.endless: bool = any(node.endless for node in inputs)
        self.draws_itself = False
        # How many elements this shard gives before a repeat brings the same ones again.
        self.period: float = inputs[0].period if len(inputs) == 1 else math.inf
        # Whether a function up to here needs the global generators, and so the caller's thread.
        self.foreground: bool = any(node.foreground for node in inputs)

    def random(self, varies: bool = True) -> Node:
        """Mark a stage that draws."""
        self.draws += 1
        self.varies |= varies
        self.draws_itself = self.kind != "interleave"
        return self

    def keeping(self) -> Node:
        """Mark a stage that stores elements, and so cares where they are."""
        if self.moved:
            self.settings["after_to_device"] = True
        return self

    def build(self, context: Context) -> Any:
        if self.draws_itself:
            context = context._replace(drawn_by=self.label)
        return self.stage(self, context)

    def walk(self) -> Iterator[Node]:
        for node in self.inputs:
            yield from node.walk()
        yield self

    @property
    def label(self) -> str:
        return f"stage {self.number}, {self.kind}"

    def __repr__(self) -> str:
        shown = {**self.data, **self.settings, **self.options}
        words = [f"{name}={_brief(value)}" for name, value in shown.items() if name[0] != "_"]
        if len(self.inputs) == 1:
            return f"{self.inputs[0]!r}.{self.kind}({', '.join(words)})"
        return f"{self.kind}({', '.join([*map(repr, self.inputs), *words])})"


def _brief(value: Any) -> str:
    text = getattr(value, "__name__", None) or repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


class Recipe:
    """What the stages know of a Pipeline."""

    _node: Node


def node_of(pipeline: Any, what: str) -> Node:
    if not isinstance(pipeline, Recipe):
        raise TypeError(f"{what} must be a Pipeline, not {type(pipeline).__name__}")
    return pipeline._node


class Run:
    """What all the stages of one iterator share, through its epochs and lanes."""

    def __init__(self) -> None:
        self.pools: dict[Any, Any] = {}  # Whatever has threads: worker pools and prefetch stages.
        self.warned: set[str] = set()
        self.closed = False

    def pool(self, key: Any, make: Callable[[], Any]) -> Any:
        """The pool for `key`. `make` must start nothing, as its result may be thrown away."""
        pool = self.pools.get(key) or self.pools.setdefault(key, make())
        if self.closed:  # A prefetch thread may outlive its iterator by one element.
            raise RuntimeError(CLOSED)
        return pool

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warn(message)

    def close(self) -> None:
        """Stop all threads, which wakes any stage that waits for one. It may be called again."""
        self.closed = True
        for pool in list(self.pools.values()):
            pool.close()
        self.pools.clear()


class Context(NamedTuple):
    """Where in the run a stage stands."""

    run: Run
    files: dict[str, Any]  # The size and stamp of each file when it was first seen.
    excused: frozenset[tuple[int, int]]  # The failures in maps that `skip` got past.
    time: tuple[int, ...]  # The epoch, then the pass of each repeat downstream.
    place: tuple[Any, ...] = ()  # The input of each interleave downstream.
    given: tuple[Any, ...] = ()  # The element of each of those inputs.
    lane: tuple[int, ...] = ()  # Emptied upstream of a shard, where all lanes draw alike.
    aligned: bool = False  # Whether a stage downstream pairs or deals out elements by position.
    background: bool = False  # Whether a prefetch thread runs it.
    # Which input it is in, of each stage downstream that has several. Inputs that are named by a
    # string run side by side and have their own workers; those with a number share theirs.
    path: tuple[str | int, ...] = ()
    drawn_by: str = ""  # A random stage downstream, with no shard between.

    def within(self, step: str | int) -> Context:
        return self._replace(path=(*self.path, step))

    def key(self, node: Node, seed: int, reshuffle: bool = True, *, shared: bool = False) -> Key:
        """The key of a stage's draws. With `shared`, all shards of the last cut get the same."""
        time = self.time if reshuffle else ()
        while time and not time[-1]:  # So a first pass is the same with and without a repeat.
            time = time[:-1]
        cuts = sorted(set(node.cuts[:-1] if shared else node.cuts))
        return make_key(seed, node.draws, time, self.place, self.lane, tuple(cuts))
