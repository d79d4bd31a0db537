"""`state_dict` and `load_state_dict` of Iterator, Loader and Switch, and merging ranks' states."""

import base64
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, Self, cast

from .. import args
from ..errors import CorruptError, MismatchError
from ..store import codec, frames
from .restore import USE_LANES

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
                raise MismatchError(
                    f"it was saved from {saved} and is now {present}. Load it into {saved}"
                )
        if resized and not all(self._shards()):
            raise MismatchError(
                f"it was saved at world size {len(entries)}, and has no shard. {USE_LANES}, or "
                "name it in replicated= if all ranks read the same"
            )
        return self._prepare(unpack_all(entries), options)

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
            error.args = (f"the state {verdict}: {error}.",)
            raise
        commit()

    def state_dict(self) -> dict[str, str]:
        """The state after the last element delivered. It may be taken from any thread."""
        return self._state_at(self._snapshot())

    def _state_at(self, snapshot: Any) -> dict[str, str]:
        return _as_state_dict(frames.dumps(self._kind, self._saved_form(snapshot)))

    def load_state_dict(self, state: Mapping[str, str], *, allow: Iterable[str] = ()) -> None:
        """Go on from `state`. `allow` may hold "data" and "mix", to accept those changes."""
        self._load(state, allow)

    def close(self) -> None:
        """Free its threads, processes and files. It keeps its place."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def unpack_all(entries: Iterable[frames.Entry]) -> list[Any]:
    return [codec.unpack(entry.packed) for entry in entries]


def allowances(allow: Iterable[str]) -> frozenset[str]:
    return args.names("allow", allow, ("data", "mix"))


def merge_states(states: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Join the state dicts of all ranks into one that any rank, of any world size, can load."""
    if isinstance(states, Mapping):
        raise TypeError("merge_states takes a list of state dicts, one from each rank")
    documents = [document for state in states for document in _documents(state)]
    if not documents:
        raise ValueError("merge_states needs at least one state")
    return _as_state_dict(frames.dumps("merged", documents))


class Gathered:
    """An iterator or loader whose `state_dict()`, a collective, is the joined state of all ranks.

    It is for libraries that keep the state of only one rank.
    """

    def __init__(self, item: Resumable, group: Group) -> None:
        if not isinstance(item, Resumable):
            raise TypeError(f"item must be an Iterator, Loader or Switch, not {item!r}")
        self.item, self.group = item, group

    def state_dict(self) -> dict[str, str]:
        return merge_states(self.group.all_gather(self.item.state_dict()))

    def load_state_dict(self, state: Mapping[str, str], *, allow: Iterable[str] = ()) -> None:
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
