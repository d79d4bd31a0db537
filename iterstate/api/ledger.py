"""The Ledger, which keeps the elements whose work has begun and has not ended."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

from ..engine.iterator import InlineIterator, Iterator
from ..engine.recipe import Recipe
from ..engine.resumable import LoopSource, RestoreOptions, Resumable
from ..engine.saved import SavedStage, to_saved, unflatten
from ..errors import MismatchError, warn
from ..replay.replan import as_saved
from ..store import trees

T = TypeVar("T")
_MOST_ROUNDS = 16  # Ranks that do not meet by then never will, as when their batches are offset.


class _Cursor(NamedTuple):
    next_ticket: int
    before_read: Any = None  # The source's snapshot, while an element is being read from it.


class _Snapshot(NamedTuple):
    next_ticket: int
    source: Any
    open: dict[int, Any]
    due: frozenset[int]


class Ledger(LoopSource, Generic[T]):
    """Hands out elements under tickets, for work that ends out of order.

    It yields `(ticket, element)`. A ticket stays open until `done` settles it. The state holds the
    open ones with their elements, and a restore delivers those first, under their old tickets. All
    methods may be called from any thread.

    It stops when the data has ended and no ticket is due to be delivered again, even if some are
    open. After a later `retry`, it has an element again.

    Args:
        iterator: An Iterator or Switch. Save the ledger in its place.

    Raises:
        TypeError: If `iterator` is anything else.

    Example:
        >>> import iterstate as its
        >>> ledger = its.Ledger(iter(its.from_sequence(["a", "b", "c"])))
        >>> next(ledger), next(ledger)
        ((0, 'a'), (1, 'b'))
        >>> ledger.done(1)
        >>> resumed = its.Ledger(iter(its.from_sequence(["a", "b", "c"])))
        >>> resumed.load_state_dict(ledger.state_dict())
        >>> list(resumed)
        [(0, 'a'), (2, 'c')]
    """

    _kind = "Ledger"

    def __init__(self, iterator: Any) -> None:
        if not isinstance(iterator, Resumable) or not hasattr(iterator, "__next__"):
            raise TypeError(
                f"a Ledger takes iter(pipeline) or a Switch, not a {type(iterator).__name__}. "
                "For several epochs, give it iter(pipeline.repeat(epochs))"
            )
        self._wrapped: Any = iterator
        # Each rank takes every `count`-th number, so that a ticket can move to another rank.
        self._index, self._count = next((own[-1] for own in iterator._shards() if own), (0, 1))
        self._cursor = _Cursor(self._index)
        self._open: dict[int, T] = {}  # Nobody else refers to these elements.
        self._due: dict[int, None] = {}  # The open tickets that are to be delivered, in order.
        self._lock = threading.RLock()  # It is never held while the source is read.
        self._read_lock = threading.RLock()
        self._set_bookmark()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, T]:
        if found := self._next_due():
            return found
        with self._read_lock:
            try:
                return self._next_due() or self._read()
            except StopIteration:
                if found := self._next_due():  # It was retried during the read.
                    return found
                self._note_end()
                raise

    def _next_due(self) -> tuple[int, T] | None:
        with self._lock:
            for ticket in self._due:
                element = trees.copy(self._open[ticket])
                del self._due[ticket]
                return ticket, element
        return None

    def _read(self) -> tuple[int, T]:
        source, ticket = self._wrapped, self._cursor.next_ticket
        before = source._snapshot()
        try:
            self._cursor = _Cursor(ticket, before)
            element = next(source)
            self._open[ticket] = trees.copy(element)
            self._cursor = _Cursor(ticket + self._count)
            return ticket, element
        except BaseException:  # Ctrl-C may come after the source has moved.
            self._cursor = _Cursor(ticket, before)
            self._open.pop(ticket, None)
            if source._has_moved_since(before):
                source._rewind(before)
            self._cursor = _Cursor(ticket)
            raise

    def done(self, ticket: int) -> None:
        """Settle a ticket, so that its element is never delivered again.

        Args:
            ticket: An open ticket.

        Raises:
            ValueError: If the ticket is unknown, or settled already.

        Example:
            >>> import iterstate as its
            >>> ledger = its.Ledger(iter(its.range(3)))
            >>> ticket, _ = next(ledger)
            >>> ledger.done(ticket)
            >>> ledger.pending
            []
        """
        with self._lock:
            self._check(ticket)
            self._due.pop(ticket, None)
            del self._open[ticket]

    def retry(self, ticket: int) -> None:
        """Have a ticket's element delivered once more, as it first was, before any new one.

        Args:
            ticket: An open ticket. It stays open.

        Raises:
            ValueError: If the ticket is unknown, or settled already.

        Example:
            >>> import iterstate as its
            >>> ledger = its.Ledger(iter(its.range(10, 13)))
            >>> ticket, _ = next(ledger)
            >>> ledger.retry(ticket)
            >>> next(ledger)
            (0, 10)
        """
        with self._lock:
            self._check(ticket)
            self._due[int(ticket)] = None

    @property
    def pending(self) -> list[int]:
        """The open tickets in ascending order, with those that are due to be delivered again.

        Example:
            >>> import iterstate as its
            >>> ledger = its.Ledger(iter(its.range(3)))
            >>> _ = list(ledger), ledger.done(1)
            >>> ledger.pending
            [0, 2]
        """
        return sorted(self._snapshot().open)

    def close(self) -> None:
        self._wrapped.close()

    def __repr__(self) -> str:
        return f"<Ledger with {len(self._open)} open tickets of {self._wrapped!r}>"

    def _check(self, ticket: int) -> None:
        if isinstance(ticket, tuple):
            raise TypeError("give the ticket alone, not the pair (ticket, element)")
        if ticket not in self._open or ticket >= self._cursor.next_ticket:
            raise ValueError(
                f"ticket {ticket!r} is not open: it is settled already, or was never given here"
            )

    def _snapshot(self) -> _Snapshot:
        """This takes no lock, so it tries again if a read has begun or ended meanwhile."""
        while True:
            cursor = self._cursor
            source = cursor.before_read or self._wrapped._snapshot()
            held, due = self._open.copy(), frozenset(self._due.copy())
            if self._cursor is cursor:
                held.pop(cursor.next_ticket, None)
                return _Snapshot(cursor.next_ticket, source, held, due)

    def _has_moved_since(self, snapshot: _Snapshot) -> bool:
        now = self._snapshot()
        return now.next_ticket != snapshot.next_ticket or bool(
            snapshot.due & now.open.keys() - now.due
        )

    def _rewind(self, snapshot: _Snapshot) -> None:
        """Deliver again what has been delivered since. Settled tickets stay settled."""
        with self._lock:
            since = [t for t in self.pending if t in snapshot.due or t >= snapshot.next_ticket]
            self._due = dict.fromkeys(since) | self._due

    def _saved_form(self, snapshot: _Snapshot) -> Any:
        source = {"kind": self._wrapped._kind, "source": self._wrapped._saved_form(snapshot.source)}
        tickets = {"next_ticket": snapshot.next_ticket, "open": snapshot.open}
        return source | tickets | {"rank": [self._index, self._count]}

    def _shards(self) -> list[tuple[tuple[int, int], ...]]:
        return self._wrapped._shards()  # type: ignore[no-any-return]

    def _progress(self) -> tuple[int, float | None]:
        return self._wrapped._progress()[0], None  # A retry adds an element.

    def _pipelines(self) -> list[tuple[Recipe, int | None]]:
        return self._wrapped._pipelines()  # type: ignore[no-any-return]

    def _prepare(self, states: list[Any], options: RestoreOptions) -> Callable[[], None]:
        if (kind := states[0]["kind"]) != self._wrapped._kind:
            raise MismatchError(f"it was saved around the kind {kind}. Put that kind back")
        own = [state for state in states if state["rank"] == [self._index, self._count]]
        if len({(s["next_ticket"], *sorted(s["open"])) for s in own}) > 1:
            raise MismatchError("several ranks' ledgers fit, and they differ. Load this rank's own")
        if not own and isinstance(self._wrapped, Iterator):
            with contextlib.suppress(MismatchError):  # The load below explains that better.
                states = _caught_up(states, self._wrapped._recipe)
        next_ticket, held = self._tickets_from(own, states)
        all_states = options.all_states
        inner = options._replace(changes=[] if options.changes is None else options.changes)
        inner = inner._replace(all_states=all_states and (lambda: _sources(all_states())))
        load = self._wrapped._prepare(_sources(own[:1] or states), inner)

        def commit() -> None:
            with self._read_lock, self._lock:
                try:
                    load()
                finally:  # The state is loaded even if a warning about it is raised as an error.
                    self._open, self._due = held, dict.fromkeys(sorted(held))
                    self._cursor = _Cursor(next_ticket)
                    self._set_bookmark(is_restored=True)
            if held and inner.changes:
                warn(f"the elements of {len(held)} open tickets are from before that change")

        return commit

    def _tickets_from(self, own: list[Any], states: list[Any]) -> tuple[int, dict[int, T]]:
        """Take this rank's own tickets, or deal out all ranks' open ones at another world size."""
        if own:
            return own[0]["next_ticket"], dict(own[0]["open"])
        held = {ticket: x for state in states for ticket, x in state["open"].items()}
        ours = sorted(held)[self._index :: self._count]
        return max(s["next_ticket"] for s in states) + self._index, {t: held[t] for t in ours}


def _caught_up(states: list[Any], recipe: Recipe) -> list[Any]:
    """Return the ranks' states as they would be at one place, with no more tickets settled.

    A pipeline takes a new world size only if all ranks stood at one place, and those that work
    asynchronously seldom do. A rank that passes over a removed element may overtake the others.
    """
    for _ in range(_MOST_ROUNDS):
        places = [_place(s["source"]["position"], unflatten(s["source"]["stages"])) for s in states]
        later = [
            state if place == max(places) else _read_on(state, recipe, max(places))
            for state, place in zip(states, places, strict=True)
        ]
        if all(a["next_ticket"] == b["next_ticket"] for a, b in zip(states, later, strict=True)):
            break
        states = later
    return states


def _read_on(state: Any, recipe: Recipe, place: int) -> Any:
    source, (_, world_size) = state["source"], state["rank"]
    tickets, ticket = dict(state["open"]), state["next_ticket"]
    with InlineIterator[Any](as_saved(recipe, unflatten(source["stages"]))) as iterator:
        iterator._prepare([source], RestoreOptions(frozenset(), is_own=False))()
        for tickets[ticket] in iterator:
            ticket += world_size
            if _place(iterator.position, to_saved(iterator._snapshot()[2])) >= place:
                break
        source = iterator._saved_form(iterator._snapshot())
    return state | {"source": source, "open": tickets, "next_ticket": ticket}


def _place(position: int, stage: SavedStage) -> int:
    """Return how far a rank has come: in the stream that a shard deals out, or else in its own.

    The two differ for good once the ranks have passed over unequally many removed elements.
    """
    while len(stage.inputs) == 1 and not stage.role.has_lanes:
        if stage.role.is_shard:
            return 0 if stage.role.has_blocks else stage.inputs[0].position  # Any place will do.
        (stage,) = stage.inputs
    return position


def _sources(states: list[Any]) -> list[Any]:
    return [state["source"] for state in states]
