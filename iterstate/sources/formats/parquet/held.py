"""The rows that a group holds, with a stand-in for those that could not be read."""

import contextlib
from typing import Any, NoReturn

from ....engine.blocks import Positions
from ....errors import DataError, need, quoted
from ..reader import Bad
from .file_set import ParquetFiles
from .rows import CONVERSION_ERRORS, Gathered, Indices, Rows, RowSource, Runs, as_index, make_one

_RUN_ROWS, _RUN_BYTES = 1024, 256 << 10  # Each lane holds a run, beside its window.


def run_length(files: ParquetFiles) -> int:
    """Return how many rows to make at once for a reader that takes one at a time."""
    return min(_RUN_ROWS, 1 + _RUN_BYTES // files.row_bytes)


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
        row = make_one(self.rows, index, locate(self.files, position)[0])
        if type(row) is Bad:
            raise bad_row(self.files, position, row)
        return row

    def stack(self, indices: Indices) -> dict[str, Any]:
        try:
            return self.rows.stack(indices)
        except CONVERSION_ERRORS:
            self.make(indices)  # That names the row.
            raise

    def only(self, indices: Indices) -> "GroupRows":
        """Return a copy of some rows, which does not keep the memory of the others."""
        positions = self.positions[as_index(indices)].copy()
        return GroupRows(self.rows.only(indices), self.files, positions)


class Failure:
    """Takes the place of rows that could not be read."""

    stacked_types = None

    def __init__(self, error: Exception, count: int) -> None:
        self.error, self.count = error, count

    def __len__(self) -> int:
        return self.count

    def make(self, indices: Indices) -> NoReturn:
        raise self.error

    stack = make


class Collector:
    """Collects the sources of a group, and joins batches of one kind up to about `size` bytes."""

    def __init__(self, size: int) -> None:
        self.size, self.sources = size, list[RowSource]()
        self.pending, self.pending_bytes = list[Rows](), 0

    def add(self, batches: list[Rows]) -> None:
        for rows in filter(None, batches):
            size = rows.batch.nbytes
            is_full = self.pending_bytes + size > self.size
            if self.pending and (is_full or not _are_alike(self.pending[0], rows)):
                self.finish()
            self.pending.append(rows)
            self.pending_bytes += size

    def add_other(self, source: RowSource) -> None:
        if len(source):
            self.finish().append(source)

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


def locate(files: ParquetFiles, position: int) -> tuple[str, int]:
    """Return the path of the file that a position lies in, and the row there."""
    place = files.places_of_groups.item(files.row_groups.numbers(position))
    return files.listing.public_paths[place], position - files.starts[place]


def bad_row(files: ParquetFiles, position: int, bad: Bad) -> DataError:
    path, row = locate(files, position)
    return DataError(f"{quoted(path)}, row {row}: {bad.why}")
