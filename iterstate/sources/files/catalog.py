"""Inspecting the files of a source concurrently."""

import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from ...errors import quoted
from ...store import remote, storage
from .file_set import FileSet

T = TypeVar("T")


def check_index_dir(index_dir: Any) -> str | None:
    if index_dir is None:
        return None
    if not isinstance(index_dir, str | os.PathLike):
        raise TypeError(f"index_dir must be a path, not {type(index_dir).__name__}")
    if remote.is_url(path := os.fsdecode(index_dir)):
        raise ValueError(f"index_dir must be a folder on a disk: {quoted(remote.redact(path))}")
    return os.path.abspath(os.path.expanduser(storage.local_path(path)))


def inspect_each(
    files: FileSet,
    index_dir: str | None,
    key: tuple[Any, ...],
    describe: Callable[[int], T],
    places: Iterable[int] | None = None,
) -> list[T]:
    """Return `describe(place)` for some entries of the listing, by default for all.

    `index_dir` has been through `check_index_dir`. `key` names the kind of result, and all that it
    depends on besides the file. Results are given as msgpack gives them back, so a tuple is a list.
    """
    listing = files.listing
    places = range(len(listing.paths)) if places is None else list(places)
    on_threads = remote.allows_threads([listing.locations[place] for place in places])
    packed = remote.look_up_each(
        lambda at: msgspec.msgpack.encode(describe(at)), places, on_threads
    )
    return list(map(msgspec.msgpack.decode, packed))
