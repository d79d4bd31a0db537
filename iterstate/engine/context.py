"""What a running stage knows of the iterator that it belongs to, and of its place in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from ..errors import warn
from .blocks import Block
from .edges import BlockSize
from .history import NO_HISTORY, History
from .recipe import Recipe
from .saved import Snapshot

CLOSED = "the iterator was closed while it was being read"


class Run:
    """What all the stages of one iterator share, through its epochs and lanes."""

    def __init__(self) -> None:
        self.resources: dict[Any, Any] = {}  # Whatever has threads, each with a `close` method.
        self.warned: set[str] = set()
        self.watches: dict[Any, Any] = {}  # A `Watch` for each function that the stages call.
        self.looks_ahead = False  # Whether a Loader reads on to find the end of the epoch.
        self.closed = False
        self.moves_to_device = False  # Whether its elements may hold tensors on a GPU.
        self.has_connections = False  # Whether a source reads from a remote store.
        self.has_remote_state = False  # Whether closing may lose what a `RemoteSnapshot` fetches.

    def resource(self, key: Any, make: Callable[[], Any]) -> Any:
        """The resource for `key`. `make` must start nothing, as its result may be thrown away."""
        resource = self.resources.get(key) or self.resources.setdefault(key, make())
        if self.closed:  # A prefetch thread may outlive its iterator by one element.
            raise RuntimeError(CLOSED)
        return resource

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warn(message)

    def close(self) -> None:
        """Stop all threads, which wakes any stage that waits for one. It may be called again."""
        self.closed = True
        for resource in list(self.resources.values()):
            resource.close()
        self.resources.clear()


class Context(NamedTuple):
    """Where a stage stands. Each stage hands a context to its inputs, changed as it needs."""

    run: Run
    seen_files: dict[str, Any]  # The size and version of each file when it was first seen.
    skipped_failures: frozenset[tuple[int, int]]  # The (stage, position) pairs that `skip` passed.

    # These three go into random keys, so their form is frozen.
    passes: tuple[int, ...]  # The epoch, then the pass number of each repeat downstream.
    opened_as: tuple[Any, ...] = ()  # For each interleave downstream, which of its inputs this is.
    lane: tuple[int, ...] = ()  # A shard empties it, so that all lanes divide the same order.

    # The count of each `lanes` downstream, the nearest last. Unlike `lane`, a shard keeps it.
    lane_counts: tuple[int, ...] = ()
    opened_for: tuple[Any, ...] = ()  # The elements for which those inputs were opened.
    # For each stage downstream that has several inputs, which one this is. Inputs with a string
    # run side by side and have their own workers. Inputs with a number share theirs.
    path: tuple[str | int, ...] = ()
    aligned: bool = False  # Whether a stage downstream pairs or deals out elements by position.
    in_background: bool = False  # Whether a thread of iterstate's own runs the stage.
    in_worker_process: bool = False  # Whether the stage's elements are pickled for the trainer.
    random_stage: str = ""  # The label of a random stage downstream, with no shard between.
    is_reread: bool = False  # Whether a stage downstream reads the past again after a restore.
    is_split: bool = False  # Whether a split downstream assigns the elements by their values.
    wants_items: bool = False  # See `Plan.make_elements`.
    takes_unparsed: bool = False  # See unparsed.py, and `Role.passes_unparsed`.
    is_inline: bool = False  # See `Plan.inline_stage`.
    # `(block, period)`, if a shard downstream reads only one in `period` of `Stage.blocks(block)`.
    dealt: tuple[BlockSize, int] | None = None

    # These serve the passes that keep an older order of a source's files. See history.py.
    history: History = NO_HISTORY
    branch: tuple[Any, ...] = ()  # Like `path`, without lanes and the inputs of an interleave.
    samplers: int = 0  # How many shards and full shuffles are downstream.
    finds_holes: bool = False  # Whether the reader only asks which elements are holes.

    @classmethod
    def at_start(cls, epoch: int, **fields: Any) -> Context:
        """Return the context for a last stage that belongs to no iterator."""
        return cls(Run(), {}, frozenset(), (epoch,), **fields)

    def within(self, key: str | int) -> Context:
        return self._replace(path=(*self.path, key))


class RunningStage(Protocol):
    """A `Node`, as the parts of the engine that it calls see it."""

    recipe: Recipe
    context: Context
    stage: Any
    position: int
    cached_snapshot: Snapshot | None

    @property
    def inputs(self) -> Sequence[RunningStage]: ...
    def walk(self) -> Iterator[RunningStage]: ...
    def read(self, n: int) -> Block: ...
    def read_selected(self, n: int) -> tuple[Block, int]: ...
    def move(self, by: int, made: int = ..., unread: Iterator[Any] = ...) -> None: ...
    def load(self, saved: Any, rules: Any = ...) -> Any: ...
    def inline_copy(self) -> RunningStage: ...
    def close(self) -> None: ...
