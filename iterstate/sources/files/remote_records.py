"""Fetching the stored bytes of records by position, in as few requests as their places allow."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ...engine.blocks import Positions
from .expected import ExpectedReads
from .file import File
from .file_set import FileSet
from .prefetcher import Prefetcher, Request, hurry

# From a file's index and the numbers of some of its records, it gives a column of their offsets,
# one of their sizes, and any others that the source needs.
Locate: TypeAlias = Callable[[int, Positions], Any]

_MIN_ELEMENT_BYTES = 4096  # For planning, a smaller record counts as this much.
_GAP = 64 << 10  # No request spans more unwanted bytes than this between two records.
_RUN = 4  # Runs of this many records are blocks, and what lies between them is another lane's.
_OPEN_FILES = 64


def element_bytes(files: FileSet, size: float | None = None) -> float:
    """Return `Plan.element_bytes` for a source that reads its remote files through this module."""
    size = size or sum(files.listing.sizes) / max(1, (files.starts or [0])[-1])
    return max(size, _MIN_ELEMENT_BYTES) if files.is_remote else 0


class RemoteRecords:
    """The records of one running source, fetched ahead as far as they have been announced."""

    def __init__(self, files: FileSet, seen: dict[str, Any], locate: Locate) -> None:
        self.files, self.seen, self.locate = files, seen, locate
        self.starts = np.asarray(files.starts, np.int64)
        self.prefetcher = Prefetcher()
        self.reads = ExpectedReads(self.prefetcher, lambda positions: _Group(self, positions))
        self.expect = self.reads.add
        self.open_files: dict[int, File] = {}
        self.groups: set[_Group] = set()

    def read(self, positions: Positions) -> list[tuple[memoryview, list[int]]]:
        """Return each record's bytes, with its file's index, its number and what `locate` gave."""
        found = self.reads.find(positions)
        if len(found) == 1:
            return found[0][0].read(found[0][1])
        out: list[Any] = [None] * len(positions)
        for group, indices, slots in found:
            for slot, record in zip(np.asarray(slots).tolist(), group.read(indices), strict=True):
                out[slot] = record
        return out

    def file(self, index: int) -> File:
        if not (file := self.open_files.get(index)):
            file = self.files.open(self.files.places[index], self.seen, self.prefetcher)
            self.open_files[index] = file
        return file

    def close_unused(self) -> None:
        if len(self.open_files) > _OPEN_FILES:
            for index in set(self.open_files).difference(*(one.in_files for one in self.groups)):
                self.open_files.pop(index).close()

    def close(self) -> None:
        self.reads.close()
        while self.open_files:
            self.open_files.popitem()[1].close()


class _Group:
    """The requests for some positions. Each is dropped when its last record has been read."""

    def __init__(self, source: RemoteRecords, positions: Positions) -> None:
        self.source = source
        ordered, first_use, places = np.unique(positions, return_index=True, return_inverse=True)
        indices = np.searchsorted(source.starts, ordered, side="right") - 1
        numbers = ordered - source.starts[indices]
        found, edges = np.unique(indices, return_index=True)
        self.in_files: list[int] = found.tolist()

        def locate(part: tuple[int, Positions]) -> Any:
            return np.column_stack(source.locate(*part)).astype(np.int64)

        parts = list(zip(self.in_files, np.split(numbers, edges[1:]), strict=True))
        columns = np.concatenate(list(map(locate, parts)))
        starts, stops = columns[:, 0], columns[:, 0] + columns[:, 1]
        is_in_order = bool(np.all(first_use[1:] > first_use[:-1]))
        is_first = _cut(indices, ordered, starts, stops, is_in_order, source.prefetcher)
        firsts, owners = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        spans = starts[firsts].tolist(), np.maximum.reduceat(stops, firsts).tolist()

        self.files = list(map(source.file, indices[firsts].tolist()))
        self.requests = list(map(Request, [file.access.read for file in self.files], *spans))
        self.views: list[memoryview | None] = [None] * len(firsts)
        self.unread: list[int] = np.bincount(owners[places]).tolist()
        # For each position: its request, its start and stop in that, and what `read` tells of it.
        inside = starts - starts[firsts][owners]
        table = [owners, inside, inside + columns[:, 1], indices, numbers, columns]
        self.table = np.column_stack(table)[places]
        for number in np.argsort(np.minimum.reduceat(first_use, firsts)).tolist():
            if (request := self.requests[number]).stop > request.start:
                source.prefetcher.add(request)
            else:  # Its records are empty.
                self.views[number] = memoryview(b"")
        source.groups.add(self)

    def read(self, indices: Any) -> list[tuple[memoryview, list[int]]]:
        rows, views, unread, out = self.table[indices].tolist(), self.views, self.unread, []
        for row in rows[1:]:
            if views[row[0]] is None:
                hurry(self.requests[row[0]])
        for number, start, stop, *details in rows:
            if (view := views[number]) is None:
                view = views[number] = memoryview(self.files[number].take(self.requests[number]))
            out.append((view[start:stop], details))
            unread[number] -= 1
            if not unread[number] and view:
                views[number] = None
                self.requests[number].drop()
        return out

    def close(self) -> None:
        for request, unread in zip(self.requests, self.unread, strict=True):
            if unread:
                request.drop()
        self.source.groups.discard(self)
        self.source.close_unused()


def _cut(
    files: Positions,
    positions: Positions,
    starts: Positions,
    stops: Positions,
    is_in_order: bool,
    prefetcher: Prefetcher,
) -> Any:
    """Return whether each of some sorted records is the first of a request.

    Neighbours share a request. So do records that lie close, if they are read in order and singly,
    as under a shard: to fetch what is between them is then far quicker than a request for each.
    """
    is_next = np.diff(positions) == 1
    joins = is_next | (is_in_order and _RUN * int(np.sum(~is_next)) > len(positions))
    gaps = starts[1:] - stops[:-1]
    joins &= (files[1:] == files[:-1]) & (gaps <= _GAP) & (starts[1:] >= starts[:-1])
    is_first = np.append(True, ~joins)
    run_starts = starts[is_first][np.cumsum(is_first) - 1]
    pieces = (starts - run_starts) // prefetcher.request_bytes()
    is_first[1:] |= pieces[1:] != pieces[:-1]
    return is_first
