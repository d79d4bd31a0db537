"""`Saver.replay` and `Saver.origins`: reading one of the loop's steps again, beside the run."""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, Self, TypeVar

from .. import args
from ..checkpoint.coordinator import Coordinator
from ..checkpoint.folder.catalog import Catalog, storage_errors
from ..checkpoint.folder.manifest import REPLICATED, Manifest, rank_part, read_part
from ..checkpoint.records.journal import Move, iterator_of
from ..engine.resumable import RestoreOptions, unpack_all
from ..engine.saved import unflatten
from ..errors import CorruptError, MismatchError, quoted
from ..store import codec, generators
from .cursor import Cursor, Diverged
from .replan import as_saved
from .route import ReplayError, Route, Timeline
from .tracing import TracingIterator

T = TypeVar("T")

_RETRIES = 2  # After a refusal, if a save may have been its cause.
_CHECK_SECONDS = 2.0  # How long it may read on after the step, to compare with a later checkpoint.


def run(
    saver: Coordinator, step: int, name: str, rank: int | None, ask: Callable[["Replay"], T]
) -> T:
    """Return what `ask` finds out about a step. Start again if a job has pruned meanwhile."""
    step, rank = args.whole("step", step, 1), args.whole_or_none("rank", rank)
    if not isinstance(name, str):
        raise TypeError(f"item must be the name of one of the saver's items, not {name!r}")
    args.names("item", [name], saver.items)
    unreadable, retries = set[str](), _RETRIES
    before = generators.capture(cuda=False)
    try:
        while True:
            steps = Catalog(saver.store).steps
            try:
                with Replay(saver, step, name, rank, unreadable) as replay:
                    return ask(replay)
            except _Unreadable as error:
                unreadable.add(error.args[0])
            except ReplayError:
                if not retries or Catalog(saver.store).steps == steps:
                    raise
                retries -= 1
    finally:
        # Undo what the pipeline's functions draw, unless that would undo the trainer's draws too.
        if threading.current_thread() is threading.main_thread():
            generators.put_back(before)


class _Unreadable(Exception):
    """The checkpoint in this data folder is damaged, or was pruned."""


class Replay:
    """One attempt to read a step again. It finds the route, and the pipeline that the step had.

    Attributes:
        bases: The checkpoints before the route's own, newest first.
        route: The shortest way to the step.
        onward: The moves from the step to the next checkpoint, if that has the same pipeline.
        witness: A checkpoint that was saved from the step's pipeline. The caller's pipeline must
            load it unchanged, which shows that the two are the same.
    """

    def __init__(
        self, saver: Coordinator, step: int, name: str, rank: int | None, unreadable: set[str]
    ) -> None:
        item = saver.items[name]
        if (iterator := iterator_of(item)) is None:
            raise ReplayError(
                f"only an Iterator or an its.Loader can be replayed, and {quoted(name)} is a "
                f"{type(item).__name__}. Restore a checkpoint into a copy of it, and read on."
            )
        self.store, self.name = saver.store, name
        self.recipe, self.has_epochs = iterator._recipe, iterator is not item
        self.cursors: list[Cursor] = []
        with storage_errors(self.store, f"replay step {step}"):
            saved = -1 if saver.writer.last_step is None else saver.writer.last_step
            self.timeline = timeline = Timeline(self.store, step, name, saver.journal, saved)
            self.bases = (base for base in timeline.bases() if base.folder not in unreadable)
            base = next(self.bases, None)
        self.world_size, self.count = timeline.entry["world_size"], timeline.entry["count"]
        self.rank = self.own_rank(saver) if rank is None else rank
        if self.rank >= self.world_size:
            raise timeline.refusal(
                f"it had no rank {self.rank}, as its world size was {self.world_size}"
            )
        is_other_rank = saver.ranks.size > 1 and self.rank != saver.ranks.rank
        if is_other_rank and not self.recipe.shards and name not in saver.items.replicated:
            raise timeline.refusal(
                f"the pipeline has no shard or lanes, so it does not show how rank {self.rank}'s "
                "differs. Ask on that rank"
            )
        self.route = self.first_route(base)
        self.onward: list[Move] | None = None
        if timeline.later and timeline.later.folder not in unreadable:
            self.onward = timeline.onward(timeline.later.step, self.rank)
        self.witness = base if self.route.keeps_pipeline else None
        self.witness = self.witness or (None if self.onward is None else timeline.later)
        made_it_itself = timeline.is_own and self.rank == saver.ranks.rank
        if not self.witness and not (made_it_itself and timeline.is_unchanged_since(self.rank)):
            raise timeline.refusal(
                "the run was started, changed or resized before it, and no checkpoint shows the "
                "pipeline that it then had"
            )
        if self.witness:
            saved_tree = unflatten(self.states(self.witness, self.rank)[0]["stages"])
            self.recipe = as_saved(self.recipe, saved_tree)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        for cursor in self.cursors:
            cursor.close()
        if isinstance(error, Diverged):
            raise self.timeline.refusal(
                f"the pipeline does not do what it did in the run, as {error}. Its functions and "
                "data must be the same, and give the same each time"
            ) from None

    def own_rank(self, saver: Coordinator) -> int:
        """Return the saver's rank or, in a lone process, the one that the pipeline is built for."""
        if saver.ranks.size > 1:
            return saver.ranks.rank
        index, count = self.recipe.shards[-1] if self.recipe.shards else (0, 1)
        if self.world_size == 1 or count == 1:
            return 0
        if count != self.world_size:
            raise self.timeline.refusal(f"it had {self.world_size} ranks. Say which, with rank=")
        return index

    def first_route(self, base: Manifest | None) -> Route:
        try:
            return self.timeline.route(base, self.rank)
        except ReplayError:
            if base:
                raise
        raise self.timeline.refusal(
            f"no intact checkpoint before it is left, of the steps {self.timeline.steps[:9]}. Keep "
            "more, with keep= or keep_every="
        )

    def states(self, manifest: Manifest, rank: int | None = None) -> list[Any]:
        """Return the item's saved state on one rank, or on all."""
        ranks = range(manifest.world_size) if rank is None else [rank]
        is_shared = manifest.items.get(self.name) == REPLICATED
        parts = [REPLICATED] if is_shared else list(map(rank_part, ranks))
        try:
            with storage_errors(self.store, f"read step {manifest.step}"):
                found = [read_part(self.store, manifest, part, [self.name]) for part in parts]
            entries = [part[self.name] for part in found]
        except (CorruptError, KeyError):
            raise _Unreadable(manifest.folder) from None
        if entries[0].kind != (kind := "Loader" if self.has_epochs else "Iterator"):
            raise MismatchError(f"{quoted(self.name)} was saved as {entries[0].kind}, not {kind}.")
        return unpack_all(entries)

    def load(
        self, manifest: Manifest | None, allow: list[str] | None = None, traces: bool = False
    ) -> Cursor:
        """Return a cursor at a checkpoint. Without `allow`, refuse even the least difference."""
        self.cursors.append(cursor := Cursor(self.recipe, self.has_epochs, traces))
        if manifest is None:
            return cursor
        resized = allow is not None and manifest.world_size != self.world_size
        states, changes = self.states(manifest, None if resized else self.rank), list[str]()
        options = RestoreOptions(frozenset(allow or ()), partial(self.states, manifest), changes)
        try:
            commit = cursor.iterator._prepare(states, options)
            with warnings.catch_warnings(action="ignore"):  # The run has given them, or we raise.
                commit()
            if changes and allow is None:
                raise MismatchError(changes[0])
        except MismatchError as error:
            why = error.finding or error.args[0]
            error.args = (
                f"step {self.timeline.step} of {quoted(self.name)} cannot be replayed with this "
                f"pipeline, which does not fit checkpoint {manifest.step}: {why}. Build it as rank "
                f"{self.rank} of {self.world_size} had it at that step.",
            )
            raise
        return cursor

    def follow(self, route: Route, traces: bool = False) -> Cursor:
        """Return a cursor that stands just before the step."""
        moves, allow = route.moves, None
        if moves and moves[0][0] == "restore":
            (_, allow), *moves = moves
        cursor = self.load(route.base, allow, traces)
        for move in moves:
            cursor.make(move)
        return cursor

    def element(self) -> Any:
        """Return what the loop gave."""
        start, before = time.monotonic(), _generators()
        elements, cursor = self.read()
        if (after := _generators()) != before or time.monotonic() < start + _CHECK_SECONDS:
            is_same = codec.fingerprint(self.read()[0]) == codec.fingerprint(elements)
            if not is_same or before != after != _generators():
                raise Diverged("a function draws at random, or gives other results each time")
        self.check(cursor)
        return elements if self.timeline.entry["as_list"] else elements[0]

    def origins(self) -> list[dict[str, Any]]:
        """Return the records of the step. What no start can explain stays unknown.

        The step is traced from ever earlier starts, until its records come into view.
        """
        elements, cursor = self.read()
        outline, place = cursor.outline(), cursor.place
        digests = list(map(codec.fingerprint, elements))
        from_start = Route(None, [["seek", place[0], place[1] - len(elements)]], True)
        routes = chain(self.longer_routes(), [] if cursor.is_altered else [from_start])
        self.check(cursor)
        records = None
        for route in routes:
            try:
                tracing = self.follow(route, traces=True)
                found, origins, are_partial = zip(*tracing.take(self.count, _traced), strict=True)
                # Elements that cannot be stored, or that hold random draws, are known by the state.
                is_alike = None not in digests and list(found) == digests
                if tracing.place != place or not (is_alike or tracing.outline() == outline):
                    raise Diverged("it gives another element when it is traced")
            except (MismatchError, Diverged):  # The run had other stages or functions back then.
                if records is None:
                    raise
                continue
            tracing.close()
            records = list(chain.from_iterable(origins))
            if not any(are_partial):
                break
        return records or []

    def longer_routes(self) -> Iterator[Route]:
        """Yield the nearest route, and then ever longer ones.

        It goes back twice as far each time, so that all tries together cost a few times the last.
        """
        yield self.route
        stride = 1
        while bases := list(islice(self.bases, stride)):
            for base in reversed(bases):
                with contextlib.suppress(ReplayError):
                    if (route := self.timeline.route(base, self.rank)).base:
                        break
            else:
                return
            yield route
            stride *= 2

    def read(self) -> tuple[list[Any], Cursor]:
        """Return the elements of the step, and a cursor that stands after them."""
        if self.witness and not self.route.keeps_pipeline:
            self.load(self.witness).close()
        cursor = self.follow(self.route)
        elements = cursor.take(self.count)
        if (epochs := self.timeline.epochs) is not None and cursor.place[0] >= epochs:
            raise self.timeline.refusal("the run's last epoch ends before it")
        return elements, cursor

    def check(self, cursor: Cursor) -> None:
        """Read on to the next checkpoint, if that is quick, and compare with it."""
        later, deadline = self.timeline.later, time.monotonic() + _CHECK_SECONDS
        if not later or self.onward is None or any(m[0] in ("lost", "seek") for m in self.onward):
            return
        for move in chain.from_iterable(map(_in_pieces, self.onward)):
            if time.monotonic() > deadline:
                return
            cursor.make(move)
        if not cursor.agrees_with(self.load(later)):
            raise Diverged(f"it does not arrive at the state of checkpoint {later.step}")


def _traced(iterator: TracingIterator[Any], element: Any) -> tuple[str | None, list[Any], bool]:
    """Return what tracing has found out about one element."""
    return codec.fingerprint(element), iterator.origins, iterator.needs_earlier_start


def _in_pieces(move: Move) -> Iterator[Move]:
    """Divide steps into runs that double in length, so that the time can be checked."""
    if move[0] != "steps":
        yield move
        return
    _, left, count = move
    size = 4
    while left > 0:
        yield ["steps", min(size, left), count]
        left, size = left - size, size * 2


def _generators() -> str | None:
    """Return a digest of the global generators, unless the trainer may be drawing from them."""
    is_main = threading.current_thread() is threading.main_thread()
    return codec.fingerprint(generators.capture(cuda=False)) if is_main else None
