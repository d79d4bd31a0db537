"""Fetching and decoding the row groups that some positions lie in, and holding just their rows."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ....engine.blocks import Positions, as_positions
from ....engine.edges import Blocks
from ....errors import DataError, quoted
from ...files.file import Damage, File
from ...files.prefetcher import Prefetcher
from ..reader import too_large
from . import footer
from .file_set import ParquetFiles
from .held import Collector, Failure, GroupRows, bad_row, locate
from .rows import Gathered, Indices, Rows
from .table import WHOLE_BYTES, Table, as_damage

_BATCH_ROWS = 1 << 16
# Batches are joined up to these sizes. Scattered rows are quicker to take from few large batches,
# which is worth a copy only if the rows are narrow.
_JOINED_BYTES, _JOINED_IF_SCATTERED, _NARROW_ROW = 1 << 20, 16 << 20, 1 << 10
_POSITIONS_PER_CELL = 32
_MOST_ROWS = 0.8  # A group that needs this much of its row groups keeps them whole.


class Groups:
    """Makes the groups of one stage. `limit` is `max_record_bytes`."""

    def __init__(
        self, files: ParquetFiles, limit: int, seen: dict[str, Any], prefetcher: Prefetcher
    ) -> None:
        self.files, self.limit, self.seen, self.prefetcher = files, limit, seen, prefetcher
        self.shared = files.shared()
        self.kept: set[int] = set()  # The row groups that earlier groups will leave decoded.

    def make(self, positions: Positions) -> "Group":
        group = Group(self, positions)
        try:
            group.expect([number for number in group.numbers.tolist() if number not in self.kept])
        except BaseException:
            group.close()
            raise
        if not self.files.is_small:
            self.kept.clear()
        if group.keeps_decoded:
            self.kept.update(group.numbers.tolist())
        return group


class Group:
    """Some positions, whose column chunks are on their way until `rows` is first used."""

    def __init__(self, owner: Groups, positions: Positions) -> None:
        self.owner, self.files, self.positions = owner, owner.files, positions
        edges = self.files.row_groups
        self.numbers, self.offsets = _row_groups_of(edges, positions)
        self.firsts, self.sizes = edges.starts(self.numbers), edges.sizes(self.numbers)
        self.is_sparse = len(positions) < _MOST_ROWS * self.sizes.sum()
        # Other groups will need the rest of these row groups, and should not decode them again.
        self.keeps_decoded = self.is_sparse and (self.files.is_small or len(self.numbers) == 1)
        self.open_files: dict[int, File] = {}
        self.chunks: dict[int, list[range]] = {}  # Those that are expected, by their row group.
        self.table: tuple[int, Table] | None = None  # That of the file that is being decoded.
        self.has_store_failed = False

    def file(self, place: int) -> File:
        if place not in self.open_files:
            self.open_files[place] = self.files.open(place, self.owner.seen, self.owner.prefetcher)
        return self.open_files[place]

    def expect(self, numbers: list[int]) -> None:
        """Queue the column chunks of some row groups. An error is met again in decoding them."""
        files, by_file = self.files, dict[int, list[int]]()
        for number in numbers if files.is_remote else ():
            if number not in self.owner.shared.row_groups.entries:
                by_file.setdefault(files.places_of_groups.item(number), []).append(number)
        with contextlib.suppress(Exception):
            for place, in_file in by_file.items():
                file, small = self.file(place), list[range]()
                metadata = files.metadata(file, place, self.owner.shared)
                leaves = footer.leaves_of(metadata, files.columns)
                for number in in_file:
                    chunks = footer.chunks_of(metadata, files.numbers_in_file.item(number), leaves)
                    self.chunks[number] = chunks = footer.clipped(chunks, file.size)
                    if sum(map(len, chunks)) < _JOINED_BYTES:  # Neighbours then share a request.
                        small += chunks
                        continue
                    for ranges in small, *footer.in_rounds(chunks):
                        file.expect(ranges, footer.GAP_BYTES)
                    small = []
                file.expect(small, footer.GAP_BYTES)

    @functools.cached_property
    def rows(self) -> GroupRows:
        """The rows in the order of the positions. A failure stands in for those that it affects."""
        if self.is_sparse:
            wanted, order = np.unique(self.positions, return_inverse=True)
        else:
            shifts = np.cumsum(self.sizes) - self.sizes - self.firsts
            wanted, order = None, self.positions + shifts.take(self.offsets)
        is_narrow = self.files.row_bytes < _NARROW_ROW
        is_scattered = is_narrow and bool((order[1:] < order[:-1]).any())
        held = Collector(_JOINED_IF_SCATTERED if is_scattered else _JOINED_BYTES)
        spans = map(range, self.firsts.tolist(), (self.firsts + self.sizes).tolist())
        with contextlib.closing(self):
            for number, span in zip(self.numbers.tolist(), spans, strict=True):
                if not self.has_store_failed:
                    self.hold(number, span, wanted, held)
                else:  # Each would wait for all its retries, before any error is raised.
                    positions = as_positions(_among(wanted, span.start, span.stop))
                    held.add_other(_Deferred(self.owner, positions))
        return GroupRows(Gathered(held.finish(), order), self.files, self.positions)

    def last_rows(self, start: int) -> GroupRows:
        """Return the rows from an index on, and let go of the others."""
        rows = self.rows.only(range(start, len(self.positions)))
        del self.rows
        return rows

    def hold(self, number: int, span: range, wanted: Positions | None, held: Collector) -> None:
        """Add the rows of a row group, which has the positions `span`: all, or the `wanted`."""
        at, limit = span.start, self.owner.limit
        between = functools.partial(_among, wanted)
        try:
            for rows in self.batches(number, span.start):
                start = 0
                for bad in (*rows.oversized(limit, 0, len(rows)), len(rows)):
                    if len(good := between(at + start, at + bad)) == bad - start:
                        held.add([rows.with_batch(rows.batch.slice(start, bad - start))])
                    elif len(good):
                        held.add(rows.only(good - at))
                    if bad < len(rows) and len(between(at + bad, at + bad + 1)):
                        error = bad_row(self.files, at + bad, too_large(limit))
                        held.add_other(Failure(error, 1))
                    start = bad + 1
                at += len(rows)
        except Damage as damage:
            error = DataError(f"{quoted(locate(self.files, span.start)[0])}, {damage}")
            held.add_other(Failure(error, len(between(at, span.stop))))
        except (DataError, OSError) as failure:
            self.has_store_failed = isinstance(failure, OSError)
            held.add_other(Failure(failure, len(between(at, span.stop))))
        except MemoryError as cause:
            path, row = locate(self.files, span.start)
            text = f"{quoted(path)}, row {row} or later: there is not enough memory"
            raise MemoryError(text) from cause

    def batches(self, number: int, position: int) -> Iterator[Rows]:
        """Yield the decoded batches of a row group, which starts at `position`."""
        recent, kept = self.owner.shared.row_groups, []
        if found := recent.get(number):
            yield from found
            return
        for rows in self.decode(number, position):
            if self.keeps_decoded:
                kept.append(rows)
            yield rows
        if kept:
            recent.put(number, kept, sum(rows.batch.nbytes for rows in kept))

    def decode(self, number: int, position: int) -> Iterator[Rows]:
        files, shared = self.files, self.owner.shared
        place = files.places_of_groups.item(number)
        for earlier in [one for one in self.open_files if one < place]:
            self.open_files.pop(earlier).close()
        if number not in self.chunks:
            self.expect([number])
        file, chunks = self.file(place), self.chunks.get(number, [])
        file.forget(min((chunk.start for chunk in chunks), default=0))
        if whole := file.remote and sum(map(len, chunks)) <= WHOLE_BYTES:
            file.hurry(chunks)
        if not self.table or self.table[0] != place:
            with as_damage("offset 0"):
                self.table = place, files.table(file, place, files.metadata(file, place, shared))
        in_file, first_row = files.numbers_in_file.item(number), position - files.starts[place]
        return self.table[1].decode(in_file, first_row, _BATCH_ROWS, whole)

    def close(self) -> None:
        self.table = None
        while self.open_files:
            self.open_files.popitem()[1].close()


class _Deferred:
    """Takes the place of rows that are fetched only when one of them is asked for."""

    stacked_types = None

    def __init__(self, owner: Groups, positions: Positions) -> None:
        self.group = Group(owner, positions)

    def __len__(self) -> int:
        return len(self.group.positions)

    def make(self, indices: Indices) -> list[Any]:
        return self.group.rows.make(indices)

    def stack(self, indices: Indices) -> dict[str, Any]:
        return self.group.rows.stack(indices)


def _among(wanted: Positions | None, start: int, stop: int) -> Any:
    """Return the positions from `start` to `stop`: all, or those of the ascending `wanted`."""
    if wanted is None:
        return range(start, stop)
    return wanted[wanted.searchsorted(start) : wanted.searchsorted(stop)]


def _row_groups_of(edges: Blocks, positions: Positions) -> tuple[Positions, Positions]:
    """Return the row groups that positions lie in, and which of those each position lies in.

    A search for each position would cost a tenth of all the reading. So their span is cut into
    cells, and only those are searched for whose cell has an edge in it.
    """
    low, high = int(positions.min()), int(positions.max())
    bits = ((high - low) * _POSITIONS_PER_CELL // len(positions)).bit_length()
    starts, cells = np.arange(low, high + 1, 1 << bits), (positions - low) >> bits
    table = edges.numbers(starts)
    table[table != edges.numbers(np.minimum(starts + (1 << bits) - 1, high))] = -1
    numbers = table.take(cells)
    mixed = np.flatnonzero(numbers < 0)
    numbers[mixed] = edges.numbers(positions[mixed])
    return _distinct(numbers)


def _distinct(numbers: Positions) -> tuple[Positions, Positions]:
    """Do as `np.unique` with `return_inverse`, without sorting. It overwrites `numbers`."""
    numbers -= (lowest := numbers.min())
    is_present = np.bincount(numbers) > 0
    return np.flatnonzero(is_present) + lowest, (np.cumsum(is_present) - 1).take(numbers)
