"""Fetching and decoding the row groups that some positions lie in, and holding just their rows."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from ....engine.blocks import Positions
from ....errors import DataError, need, quoted
from ...files.file import Damage, File
from ...files.prefetcher import Prefetcher
from ..reader import Bad, too_large
from . import footer
from .file_set import ParquetFiles
from .rows import CONVERSION_ERRORS, Gathered, Indices, Rows, RowSource, Runs, make_one
from .table import WHOLE_BYTES, Table, as_damage

_BATCH_ROWS = 1 << 16
_RUN_ROWS, _RUN_BYTES = 1024, 2 << 20
# Batches are joined up to these sizes. Scattered rows are quicker to take from few large batches.
_JOINED_BYTES, _JOINED_IF_SCATTERED = 1 << 20, 16 << 20
_MOST_ROWS = 0.8  # A group that needs this much of its row groups keeps them whole.


def run_length(files: ParquetFiles) -> int:
    """Return how many rows to make at once for a reader that takes one at a time."""
    return min(_RUN_ROWS, 1 + _RUN_BYTES // files.row_bytes)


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
        self.numbers, self.offsets = _distinct(edges.numbers(positions))
        self.firsts, self.sizes = edges.starts(self.numbers), edges.sizes(self.numbers)
        self.is_sparse = len(positions) < _MOST_ROWS * self.sizes.sum()
        # Other groups will need the rest of these row groups, and should not decode them again.
        self.keeps_decoded = self.is_sparse and (self.files.is_small or len(self.numbers) == 1)
        self.open_files: dict[int, File] = {}
        self.chunks: dict[int, list[range]] = {}  # Those that are expected, by their row group.
        self.table: tuple[int, Table] | None = None  # That of the file that is being decoded.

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
        for place, in_file in by_file.items():
            with contextlib.suppress(Exception):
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
    def rows(self) -> "GroupRows":
        """The rows in the order of the positions. A failure stands in for those that it affects."""
        if self.is_sparse:
            wanted, order = np.unique(self.positions, return_inverse=True)
        else:
            shifts = np.cumsum(self.sizes) - self.sizes - self.firsts
            wanted, order = None, self.positions + shifts[self.offsets]
        is_scattered = self.is_sparse or bool((order[1:] < order[:-1]).any())
        held = _Held(_JOINED_IF_SCATTERED if is_scattered else _JOINED_BYTES)
        spans = zip(self.numbers.tolist(), self.firsts.tolist(), self.sizes.tolist(), strict=True)
        try:
            for number, first, size in spans:
                self.hold(number, range(first, first + size), wanted, held)
        finally:
            self.close()
        return GroupRows(Gathered(held.finish(), order), self.files, self.positions)

    def hold(self, number: int, span: range, wanted: Positions | None, held: "_Held") -> None:
        """Add the rows of a row group, which has the positions `span`: all, or the `wanted`."""
        at, limit = span.start, self.owner.limit

        def between(start: int, stop: int) -> Any:
            if wanted is None:
                return range(start, stop)
            return wanted[wanted.searchsorted(start) : wanted.searchsorted(stop)]

        try:
            for rows in self.batches(number, span.start):
                start = 0
                for bad in (*rows.oversized(limit, 0, len(rows)), len(rows)):
                    if len(good := between(at + start, at + bad)) == bad - start:
                        held.add([rows.with_batch(rows.batch.slice(start, bad - start))])
                    elif len(good):
                        held.add(rows.only(good - at))
                    if bad < len(rows) and len(between(at + bad, at + bad + 1)):
                        held.add_failure(_bad_row(self.files, at + bad, too_large(limit)), 1)
                    start = bad + 1
                at += len(rows)
        except Damage as damage:
            error = DataError(f"{quoted(_locate(self.files, span.start)[0])}, {damage}")
            held.add_failure(error, len(between(at, span.stop)))
        except (DataError, OSError) as error:
            held.add_failure(error, len(between(at, span.stop)))
        except MemoryError as error:
            path, row = _locate(self.files, span.start)
            text = f"{quoted(path)}, row {row} or later: there is not enough memory"
            raise MemoryError(text) from error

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


class GroupRows:
    """The rows of a group. An error is raised only for the rows that are asked for."""

    def __init__(self, rows: Gathered, files: ParquetFiles, positions: Positions) -> None:
        self.rows, self.files, self.positions = rows, files, positions
        self.runs, self.given = Runs(rows, run_length(files)), 0

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def stacked_types(self) -> Any:
        return self.rows.stacked_types

    def make(self, indices: Indices) -> list[Any]:
        try:
            # A row that was made early is given only once, as its reader may change it.
            if type(indices) is range and indices.step == 1 and indices.start >= self.given:
                self.given = indices.stop
                return self.runs.get(indices)
            return self.rows.make(indices)
        except (*CONVERSION_ERRORS, DataError, OSError):
            self.runs.most = 1  # The error may belong to a later row.
        return list(map(self.make_one, indices))

    def make_one(self, index: int) -> Any:
        position = self.positions.item(index)
        row = make_one(self.rows, index, _locate(self.files, position)[0])
        if type(row) is Bad:
            raise _bad_row(self.files, position, row)
        return row

    def stack(self, indices: Indices) -> dict[str, Any]:
        try:
            return self.rows.stack(indices)
        except UnicodeDecodeError:
            self.make(indices)  # That names the row.
            raise


class _Failure:
    """Takes the place of rows that could not be read."""

    stacked_types = None

    def __init__(self, error: Exception, count: int) -> None:
        self.error, self.count = error, count

    def __len__(self) -> int:
        return self.count

    def make(self, indices: Indices) -> NoReturn:
        raise self.error

    stack = make


class _Held:
    """Collects the sources of a group, and joins batches of one kind up to about `size` bytes."""

    def __init__(self, size: int) -> None:
        self.size, self.sources = size, list[RowSource]()
        self.pending, self.pending_bytes = list[Rows](), 0

    def add(self, batches: list[Rows]) -> None:
        for rows in filter(None, batches):
            if self.pending and not _are_alike(self.pending[0], rows):
                self.finish()
            self.pending.append(rows)
            self.pending_bytes += rows.batch.nbytes
            if self.pending_bytes >= self.size:
                self.finish()

    def add_failure(self, error: Exception, count: int) -> None:
        if count:
            self.finish().append(_Failure(error, count))

    def finish(self) -> list[RowSource]:
        pending, self.pending, self.pending_bytes = self.pending, [], 0
        if len(pending) > 1 and pending[0].batch.num_columns:
            table = need("pyarrow", "parquet").Table.from_batches([one.batch for one in pending])
            with contextlib.suppress(ValueError, NotImplementedError):  # Dictionaries may clash.
                pending = list(map(pending[0].with_batch, table.combine_chunks().to_batches()))
        self.sources += pending
        return self.sources


def _are_alike(first: Rows, second: Rows) -> bool:
    return first.constants == second.constants and first.batch.schema == second.batch.schema


def _distinct(numbers: Positions) -> tuple[Positions, Positions]:
    """Do as `np.unique` with `return_inverse`, without sorting."""
    lowest = numbers.min()
    is_present = np.bincount(numbers - lowest) > 0
    return np.flatnonzero(is_present) + lowest, (np.cumsum(is_present) - 1)[numbers - lowest]


def _locate(files: ParquetFiles, position: int) -> tuple[str, int]:
    """Return the path of the file that a position lies in, and the row there."""
    place = files.places_of_groups.item(files.row_groups.numbers(position))
    return files.listing.public_paths[place], position - files.starts[place]


def _bad_row(files: ParquetFiles, position: int, bad: Bad) -> DataError:
    path, row = _locate(files, position)
    return DataError(f"{quoted(path)}, row {row}: {bad.why}")
