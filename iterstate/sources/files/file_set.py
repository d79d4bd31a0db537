"""The files of one source: what a state records of them, and the one way to open them."""

import functools
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from ...engine import Plan
from ...engine.blocks import Positions
from ...engine.edges import ROW_GROUP, Blocks
from ...store import remote
from .access.base import Stamp
from .file import File
from .identity import CHECK_BYTES, SavedFiles, file_check, joined_sizes, key_of
from .listing import Listing
from .prefetcher import Prefetcher

SAMPLED_FILES = 16  # Of so many files a state has a sample, where no one file is the open one.


class FileSet:
    """The files of a source as they are now. It is the source's `Plan.inventory`.

    `starts` has the position of each file's first element and then the length, if the source is
    indexed. `digests` are of the files' contents. `places` says which entries of the listing have
    elements, where the others are only their companions. `block_sizes` has for each file the sizes
    of its row groups, without empty ones, if it has any such thing. A subclass that has to read the
    files to learn these sets them afterwards.
    """

    def __init__(self, listing: Listing, starts: Sequence[int] | None = None) -> None:
        self.listing, self.starts = listing, starts
        self.digests: list[int] | None = None
        self.block_sizes: list[Positions] | None = None
        self.places: Sequence[int] = range(len(listing.names))
        # The stamps that entries had when the catalog inspected them, and the machine that did.
        self.inspected: dict[int, Stamp] = {}
        self.machine = os.uname().nodename
        self.records_seen: dict[int, int] = {}  # In each file that a reader has read to its end.

    def complete(self, plan: Plan, *arguments: Any, data: dict[str, Any] | None = None) -> Plan:
        """Add these files to a source's plan, whose settings have to be final. Call it only once.

        The stage gets this file set and then `arguments`. `data` is what identifies the data
        besides the names and sizes.
        """
        summary, options = self.listing.identity.summary, {"paths": self.listing.shown}
        self.data, self.settings = summary | data if data else summary, plan.settings
        if self.starts is not None:
            plan = plan._replace(length=self.starts[-1], indexed=True)
        if self.block_sizes is not None:
            plan = plan._replace(block=ROW_GROUP)
        return plan._replace(
            options={**options, **plan.options},
            data=self.data,
            arguments=(self, *arguments),
            inventory=self,
        )

    # Naming records

    def record_at(self, position: int) -> tuple[int, str, int]:
        """Return the index and path of the file that has a position, and the number in it."""
        assert self.starts is not None
        index = bisect_right(self.starts, position) - 1
        return index, self.listing.public_paths[self.places[index]], position - self.starts[index]

    def known_record_at(self, position: int) -> tuple[str, int | None]:
        """Return the path, and the record's number if that is known without reading."""
        return self.record_at(position)[1:]

    def record_near(self, index: int, number: int, offset: int) -> tuple[str, int] | None:
        """Return the path and number of a record that was read, `offset` from a reader's place."""
        number, paths = number + offset, self.listing.public_paths
        while offset >= 0 and index in self.records_seen and number >= self.records_seen[index]:
            index, number = index + 1, number - self.records_seen[index]
        return (paths[index], number) if number >= 0 and index < len(paths) else None

    # Reading

    @functools.cached_property
    def is_remote(self) -> bool:
        return any(map(remote.is_url, self.listing.locations))

    def open(
        self, place: int, seen: dict[str, Any] | None = None, prefetcher: Prefetcher | None = None
    ) -> File:
        """Open an entry of the listing. A running stage gives its `Context.seen_files`."""
        file = File(self.listing, place, {} if seen is None else seen, prefetcher)
        stamp = self.inspected.get(place)
        # Another machine may have its own copy of a local file, with other times.
        if stamp and stamp.version and (file.remote or self.machine == os.uname().nodename):
            try:
                file.check(stamp)
            except BaseException:
                file.close()
                raise
        return file

    def opens_like(self, other: "FileSet") -> bool:
        """Say whether a file that one set has opened can serve the other."""
        ours, theirs = self.listing, other.listing
        return (ours.options, ours.cache) == (theirs.options, theirs.cache)

    def sample(self, place: int, size: int | None = None) -> str:
        """Return the `File.sample` of an entry of the listing."""
        with self.open(place) as file:
            return file.sample(size)

    def samples(self, count: int = SAMPLED_FILES) -> list[str]:
        """Return the samples of up to `count` evenly spaced files."""
        return list(map(self.sample, spaced(range(len(self.listing.paths)), count)))

    def read_at(
        self, positions: list[int], read_from: Callable[[int, list[int]], list[Any]]
    ) -> list[Any]:
        """Return elements by position. `read_from(index, numbers)` gives those of one file."""
        starts = self.starts or ()
        if len(starts) == 2 and positions:
            return read_from(0, positions)
        slots_by_file = defaultdict[int, list[int]](list)
        for slot, position in enumerate(positions):
            slots_by_file[bisect_right(starts, position) - 1].append(slot)
        out: list[Any] = [None] * len(positions)
        for index, slots in slots_by_file.items():
            numbers = [positions[slot] - starts[index] for slot in slots]
            for slot, element in zip(slots, read_from(index, numbers), strict=True):
                out[slot] = element
        return out

    @functools.cached_property
    def row_groups(self) -> Blocks:
        return Blocks.from_sizes(joined_sizes(self.block_sizes or ()))

    # The inventory

    @property
    def has_counts(self) -> bool:
        return isinstance(self.starts, list)  # `files` has a range, as each file is one element.

    @property
    def is_stored(self) -> bool:
        return self.has_counts or len(self.places) > 1  # Otherwise the summary says all there is.

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.data, self.settings)

    @property
    def counts(self) -> Positions:
        """How many elements each file has. Where that is unknown, a file counts as one."""
        return np.diff(self.starts or range(len(self.places) + 1))

    def checks(self, width: int) -> list[int]:
        sizes, digests = self.listing.sizes, self.digests or [0] * len(self.places)
        pairs = zip(self.places, digests, strict=True)
        return [file_check(sizes[place], digest, width) for place, digest in pairs]

    def names_below(self, folder: str) -> list[str | None]:
        paths = map(self.listing.public_locations.__getitem__, self.places)
        return [path[len(folder) :] if path.startswith(folder) else None for path in paths]

    @functools.cached_property
    def encoded(self) -> bytes:
        names, checks = [self.listing.names[at] for at in self.places], self.checks(CHECK_BYTES)
        counts = self.counts if self.has_counts else None
        saved = SavedFiles(self.listing.folder, names, 0, checks, CHECK_BYTES, counts)
        return saved._replace(block_sizes=self.block_sizes).encode()


class Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=Closable)


class OpenFiles(Generic[T]):
    """Keeps the files of a set open for reads by position, up to `limit` of those used last.

    `open` gets a file's index, and returns a `File` or something that holds one. `keeps` may say
    that it is to be closed after one use. A file is out of `idle` while it is in use, so threads
    need no lock, and never wait for each other's requests.
    """

    def __init__(
        self, open: Callable[[int], T], limit: int = 32, keeps: Callable[[T], Any] = lambda _: True
    ) -> None:
        self.open, self.limit, self.keeps = open, limit, keeps
        self.idle: dict[int, T] = {}  # The one that was used last is at the end.

    def use(self, index: int, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(file, *args)` for the file at `index`."""
        if not (file := self.idle.pop(index, None)):
            if (excess := len(self.idle) + 1 - self.limit) > 0:
                self.close(list(self.idle)[:excess])
            file = self.open(index)
        try:
            return function(file, *args)
        finally:
            if not self.keeps(file) or self.idle.setdefault(index, file) is not file:
                file.close()

    def close(self, indices: list[int] | None = None) -> None:
        """Close some of the idle files, or all. They are opened again if they are used."""
        for index in list(self.idle) if indices is None else indices:
            if file := self.idle.pop(index, None):
                file.close()


def spaced(items: Sequence[Any], count: int = SAMPLED_FILES) -> Sequence[Any]:
    """Return up to `count` evenly spaced items."""
    return items[:: -(-len(items) // count)]
