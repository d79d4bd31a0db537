"""What an Iterator, a Loader and a Switch have in common, and all that the saver knows of them."""

import base64
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, cast

from .. import args
from ..errors import CorruptError, MismatchError
from ..store import codec, frames
from .recipe import Recipe
from .restore.rules import USE_LANES

Action = Callable[[], None]

_KEY = "iterstate"


class Group(Protocol):
    """The ranks of one job."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def all_gather(self, value: Any) -> list[Any]: ...


class RestoreOptions(NamedTuple):
    """The arguments of a restore other than the state itself."""

    allow: frozenset[str] = frozenset()
    # Gives the states of all ranks, where only this rank's is being loaded. Few checks need them.
    all_states: Callable[[], list[Any]] | None = None
    changes: list[str] | None = None  # Loading adds a sentence for each difference that it accepts.
    is_own: bool = True  # Whether this rank saved the state, at this world size.


class Resumable:
    """The base of Iterator, Loader and Switch, and all that the saver knows of them."""

    _kind: ClassVar[str]

    def _snapshot(self) -> Any:
        """Return the present position as an immutable value, without locking or encoding."""
        raise NotImplementedError

    def _saved_form(self, snapshot: Any) -> Any:
        """Convert a snapshot to values that the codec can store."""
        raise NotImplementedError

    def _rewind(self, snapshot: Any) -> None:
        """Go back to a snapshot."""
        raise NotImplementedError

    def _prepare(self, states: list[Any], options: RestoreOptions) -> Callable[[], None]:
        """Check the state of one rank, or of all, and return a function that loads it."""
        raise NotImplementedError

    def _shards(self) -> list[tuple[tuple[int, int], ...]]:
        """For each of its pipelines, the (index, count) of every shard in it."""
        raise NotImplementedError

    def _note_save(self) -> None:
        """Get ready for a snapshot that is to be stored. Raise if it would not resume exactly."""

    def _has_moved_since(self, snapshot: Any) -> bool:
        """Return whether the epoch or the position differs from that of an earlier snapshot."""
        return bool(snapshot[:2] != self._snapshot()[:2])

    def _prepare_entries(
        self, entries: list[frames.Entry], options: RestoreOptions, resized: bool = False
    ) -> Callable[[], None]:
        """Like `_prepare`, for encoded states. `resized` says that the world size has changed."""
        for entry in entries:
            if entry.kind != self._kind:
                saved, present = _with_article(entry.kind), _with_article(self._kind)
                text = f"it was saved from {saved} and is now {present}"
                raise MismatchError(f"{text}. Load it into {saved}")
        if resized and not all(self._shards()):
            raise MismatchError(
                f"it was saved at world size {len(entries)}, and has no shard. {USE_LANES}, or "
                "name it in replicated= if all ranks read the same"
            )
        options = options._replace(is_own=options.is_own and not resized)
        # Another rank's tensors come to this rank's device.
        return self._prepare(unpack_all(entries, options.is_own or "local"), options)

    def _load(
        self, state: Any, allow: Iterable[str], group: Group | None = None, resized: bool = False
    ) -> None:
        """Load a state dict. With a `group` of the saved size, take only this rank's part of it."""
        allowed = allowances(allow)
        try:
            entries = list(map(frames.entry_of, _documents(state)))
            options = RestoreOptions(allowed, partial(unpack_all, entries))
            resized |= group is not None and len(entries) != group.world_size
            if group is not None and not resized:
                entries = [entries[group.rank]]
            commit = self._prepare_entries(entries, options, resized)
        except (MismatchError, CorruptError) as error:
            verdict = "is damaged" if isinstance(error, CorruptError) else "does not fit"
            error.args = (f"the state {verdict}: {error.args[0]}.",)
            raise
        commit()

    def state_dict(self) -> dict[str, str]:
        """Capture the position just after the last element that was delivered.

        Elements that were read ahead do not count. It may be called from any thread.

        Returns:
            A dict of one string, which survives JSON and `torch.load(weights_only=True)`.

        Raises:
            UnstorableError: If a stage holds a value that cannot be stored, as a shuffle buffer
                may.

        Example:
            >>> import iterstate as its
            >>> import json
            >>> state = iter(its.range(5)).state_dict()
            >>> json.loads(json.dumps(state)) == state
            True
        """
        self._note_save()
        return self._state_at(self._snapshot())

    def _state_at(self, snapshot: Any) -> dict[str, str]:
        return _as_state_dict(frames.dumps(self._kind, self._saved_form(snapshot)))

    def load_state_dict(self, state: Mapping[str, str], *, allow: Iterable[str] = ()) -> None:
        """Go on from a saved state. If the state is refused, nothing changes.

        Args:
            state: A result of `state_dict` or of `merge_states`.
            allow: The changes to accept, with a warning: "data" for changed input data, "mix"
                for changed sources or weights of a mix, "stages" for added, removed or resized
                stages, and "functions" for edited functions that give the same results.

        Raises:
            MismatchError: If the state is from other stages, settings or data.
            CorruptError: If the state is damaged.
            ValueError: If `allow` has an unknown name.

        Example:
            >>> import iterstate as its
            >>> first, second = iter(its.range(4)), iter(its.range(4))
            >>> next(first)
            0
            >>> second.load_state_dict(first.state_dict())
            >>> list(second)
            [1, 2, 3]
        """
        self._load(state, allow)

    def close(self) -> None:
        """Stop the threads and worker processes, and close the files.

        The position is kept, and reading on starts them again.

        Example:
            >>> import iterstate as its
            >>> numbers = iter(its.range(3).prefetch(2))
            >>> next(numbers)
            0
            >>> numbers.close()
            >>> list(numbers)
            [1, 2]
        """
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass
class Bookmark:
    """Where a source was last put on purpose. `Saver.loop` takes back what was read since.

    Attributes:
        is_resumed: Whether that is a restored place in the middle of an epoch.
        saw_end: Whether a pass has run to its end since.
    """

    snapshot: Any
    is_resumed: bool = False
    saw_end: bool = False
    made_at: float = field(default_factory=time.monotonic)


class LoopSource(Resumable):
    """A `Resumable` that sets its bookmark when it is made, loaded or moved explicitly."""

    _bookmark: Bookmark | None = None  # There is none while a loop reads it.
    _lent_to: Literal["step", "on_epoch_end"] | None = None  # Where a loop over it has got to.

    def _set_bookmark(self, is_restored: bool = False) -> None:
        self._bookmark = Bookmark(self._snapshot(), is_restored and self._progress()[0] > 0)

    def _clear_bookmark(self) -> None:
        self._bookmark = None

    def _note_end(self) -> None:
        if self._bookmark:
            self._bookmark.saw_end = True

    def _passed_bookmark(self) -> Bookmark | None:
        """Return the bookmark, if elements have been read since it was set."""
        bookmark = self._bookmark
        return bookmark if bookmark and self._has_moved_since(bookmark.snapshot) else None

    def _can_go_back(self) -> bool:
        return True

    def _go_back(self, bookmark: Bookmark) -> None:
        self._rewind(bookmark.snapshot)

    def _progress(self) -> tuple[int, float | None]:
        """Return the position in the present epoch, and that epoch's length if it is certain."""
        raise NotImplementedError

    def _pipelines(self) -> list[tuple[Recipe, int | None]]:
        """Return its pipelines, each with its epoch if it is the one that is being read."""
        raise NotImplementedError


def unpack_all(entries: Iterable[frames.Entry], place: bool | str = True) -> list[Any]:
    """Decode states. `place` is as for `frameworks.make_tensor`."""
    return [codec.unpack(entry.packed, place=lambda make: make(place)) for entry in entries]


def allowances(allow: Iterable[str]) -> frozenset[str]:
    return args.names("allow", allow, ("data", "functions", "mix", "stages"))


def merge_states(states: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Join the states of all ranks into one that any rank can load.

    If the pipeline is divided by `shard` or `lanes`, it can be loaded at another world size.

    Args:
        states: The `state_dict()` of every rank, in the order of the ranks.

    Returns:
        A state for `load_state_dict`.

    Raises:
        TypeError: If `states` is a single state, or holds something that is not a dict.
        ValueError: If `states` is empty.
        MismatchError: If a dict is not a state of iterstate's.
        CorruptError: If a state is damaged.

    Example:
        >>> import iterstate as its
        >>> ranks = [iter(its.range(6).shard(rank, 2)) for rank in range(2)]
        >>> [next(rank) for rank in ranks]
        [0, 1]
        >>> alone = iter(its.range(6).shard(0, 1))
        >>> alone.load_state_dict(its.merge_states([rank.state_dict() for rank in ranks]))
        >>> list(alone)
        [2, 3, 4, 5]
    """
    if isinstance(states, Mapping):
        raise TypeError("merge_states takes a list of state dicts, one from each rank")
    documents = [document for state in states for document in _documents(state)]
    if not documents:
        raise ValueError("merge_states needs at least one state")
    return _as_state_dict(frames.dumps("merged", documents))


class Gathered:
    """Wraps an iterator or loader so that its state holds the states of all ranks.

    Use it with libraries that keep only one rank's state, such as torch.distributed.checkpoint and
    accelerate. A `Saver` does not need it. Iterating over it iterates over `item`.

    Args:
        item: This rank's Iterator, Loader or Switch.
        group: The ranks, as an object with `rank`, `world_size` and `all_gather(value)`, such as
            `iterstate.integrations.torch.Group()`.

    Raises:
        TypeError: If `item` is not an Iterator, Loader or Switch.

    Example:
        >>> import iterstate as its
        >>> from types import SimpleNamespace
        >>> group = SimpleNamespace(rank=0, world_size=1, all_gather=lambda value: [value])
        >>> list(its.Gathered(its.Loader(its.range(3)), group))
        [0, 1, 2]
    """

    def __init__(self, item: Resumable, group: Group) -> None:
        if not isinstance(item, Resumable):
            raise TypeError(f"item must be an Iterator, Loader or Switch, not {item!r}")
        self.item, self.group = item, group

    def state_dict(self) -> dict[str, str]:
        """Gather and merge the states of all ranks. Every rank must call it, or the others wait.

        Returns:
            The same merged state on every rank.

        Raises:
            UnstorableError: If a stage holds a value that cannot be stored.

        Example:
            >>> import iterstate as its
            >>> from types import SimpleNamespace
            >>> group = SimpleNamespace(rank=0, world_size=1, all_gather=lambda value: [value])
            >>> list(its.Gathered(iter(its.range(3)), group).state_dict())
            ['iterstate']
        """
        return merge_states(self.group.all_gather(self.item.state_dict()))

    def load_state_dict(self, state: Mapping[str, str], *, allow: Iterable[str] = ()) -> None:
        """Load this rank's part of a merged state, which may be from another world size.

        Args:
            state: A result of `state_dict`.
            allow: The changes to accept, with a warning: "data" for changed input data, "mix"
                for changed sources or weights of a mix, "stages" for added, removed or resized
                stages, and "functions" for edited functions that give the same results.

        Raises:
            MismatchError: If the state does not fit the pipeline or the world size.
            CorruptError: If the state is damaged.

        Example:
            >>> import iterstate as its
            >>> from types import SimpleNamespace
            >>> group = SimpleNamespace(rank=0, world_size=1, all_gather=lambda value: [value])
            >>> data = its.Gathered(iter(its.range(3)), group)
            >>> state, _ = data.state_dict(), list(data)
            >>> data.load_state_dict(state)
            >>> list(data)
            [0, 1, 2]
        """
        shards = max((count for found in self.item._shards() for _, count in found), default=1)
        if len(_documents(state)) != self.group.world_size < shards:
            raise MismatchError(
                f"a group of {self.group.world_size} cannot read all {shards} shards. "
                "Load on all ranks"
            )
        self.item._load(state, allow, self.group)

    def __iter__(self) -> Any:
        return iter(cast(Iterable[Any], self.item))


def _with_article(kind: str) -> str:
    return f"{'an' if kind[:1] in 'aeiouAEIOU' else 'a'} {kind}"


def _as_state_dict(document: bytes) -> dict[str, str]:
    return {_KEY: base64.b64encode(document).decode()}


def _documents(state: Any) -> list[bytes]:
    """Decode a state dict into the framed bytes of each rank that it holds."""
    if not isinstance(state, Mapping):
        raise TypeError(f"a state is the dict from state_dict(), not {type(state).__name__}")
    if list(state) != [_KEY] or not isinstance(text := state[_KEY], str):
        raise MismatchError(f"it has the keys {list(state)}, so it is not iterstate's")
    try:
        document = base64.b64decode(text, validate=True)
    except ValueError as error:
        raise CorruptError(f"its text does not decode: {error}") from error
    if base64.b64encode(document[-(len(document) % 3 or 3) :]).decode() != text[-4:]:
        raise CorruptError("its last characters are wrong")  # base64 ignores some of their bits.
    entry = frames.entry_of(document)
    return codec.unpack(entry.packed) if entry.kind == "merged" else [document]
