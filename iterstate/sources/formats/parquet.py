"""Parquet, through pyarrow. A batch stays in columns until its rows are needed."""

import contextlib
import functools
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from ...engine import Change, Plan, RestoreRules
from ...engine.blocks import Block, LazyBlock, Offsets, between, scaled
from ...errors import DataError, Error, need, printable, quoted
from ..files.file import Damage, File, RawStream
from ..files.listing import listed_among
from .reader import Bad, Page, Reader, too_large

_PAGE_BYTES = 4 << 20
# A call of pyarrow pays only for this many rows. Fewer are made together with their neighbours.
_MANY_ROWS = 16
_NOT_PARQUET = "the file is damaged, or is not Parquet"
# The column chunks of a remote file are fetched for about this many bytes of row groups at a time,
# and those with only a small gap between them in one request. A huge row group is streamed.
_WINDOW_BYTES, _GAP_BYTES, _HUGE_BYTES = 32 << 20, 8 << 10, 256 << 20
# Failures of this machine, which pyarrow's C++ libraries report with the classes of bad data.
_NO_MEMORY = re.compile(r"bad_alloc|out of memory|not enough memory|alloc\w* .*failed", re.I)
_NO_SUPPORT = re.compile(r"support for codec .* not built|failed to launch worker thread", re.I)
# The Arrow types that `stack` takes, with their dtype and the one that `batch` gives their values.
_NUMBERS = {
    **{name: (name, "int64") for name in ("int8", "int16", "int32", "int64")},
    **{name: (name, "int64") for name in ("uint8", "uint16", "uint32")},
    "float": ("float32", "float64"),
    "double": ("float64", "float64"),
}
_TEXTS = ("string", "large_string", "binary", "large_binary")


def check_columns(columns: Sequence[str] | None) -> list[str] | None:
    need("pyarrow.parquet", "parquet")
    if columns is None:
        return None
    if isinstance(columns, str) or not all(isinstance(name, str) for name in columns):
        raise TypeError(f"columns must be a list of names, not {columns!r}")
    if not columns or len(set(columns)) < len(columns):
        raise ValueError(f"columns must have at least one name, and none twice: {columns!r}")
    return list(columns)


class Parquet(Reader):
    """The cursor is a row group, and a row in it. A page's records are indices into `rows`."""

    kind, unit = "read_parquet", "row"
    rows: "Rows"
    step = 1  # A shard downstream wants only every so many rows.

    @classmethod
    def plan(cls, *arguments: Any, **settings: Any) -> Plan:
        plan = super().plan(*arguments, **settings)
        listing = plan.inventory.listing
        if not listed_among(listing.patterns):  # Otherwise `files` has others to give.
            listing.require_data(listing.outside_table)
        return plan

    def is_bookkeeping(self) -> bool:
        return self.listing.paths[self.index] in self.listing.outside_table

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name != "columns":
            return super().accept_change(change, rules)
        # Whether a row is bad depends on its columns, so skipping may count in another way.
        effects = {"other_keys": True, "effect_on_held": "will keep the old columns"}
        rules.accept_edit(self.node.recipe, change, shifts=self.skips, **effects)
        return True

    def prepare(self, file: File, cursor: Any = None) -> None:
        if self.config["columns"] is None:
            file.preload()
        file.expect_sample()

    def prepare_to_resume(self, file: File, cursor: Any) -> None:
        """The cursor is no offset, and only the footer tells which bytes come next."""

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        arrow = need("pyarrow", "parquet")
        where = "offset 0"
        if not file.size:
            return
        with _seekable(file) as source:
            try:
                for page in self.groups(source, file, *(cursor or (0, 0))):
                    yield page
                    where = f"row {page.places[-1] + 1}"
            except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
                if isinstance(error, Error | PermissionError) or getattr(error, "errno", None):
                    raise  # The storage has failed, and not the file.
                if isinstance(error, MemoryError) or _NO_SUPPORT.search(str(error)):
                    raise
                if _NO_MEMORY.search(str(error)):
                    raise MemoryError(str(error)) from error
                raise Damage(f"{where}: {_NOT_PARQUET} ({printable(str(error))})") from None

    def groups(self, source: Any, file: File, first: int, skipped: int) -> Iterator[Page]:
        parquet, buffer = need("pyarrow.parquet", "parquet"), (16 if file.remote else 1) << 20
        table = parquet.ParquetFile(
            source, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True
        )
        metadata = table.metadata
        columns, constants = self.choose_columns(table, file.path)
        row = sum(metadata.row_group(group).num_rows for group in range(first))
        window_end = first
        for group in range(first, metadata.num_row_groups):
            if group == window_end and file.remote and isinstance(source, _ExactStream):
                window_end, chunks = _next_window(metadata, group, columns)
                file.expect(chunks, _GAP_BYTES)
            info, at = metadata.row_group(group), 0
            size = max(1, min(1024, _PAGE_BYTES * info.num_rows // max(1, info.total_byte_size)))
            for batch in table.iter_batches(size, [group], columns, use_threads=False):
                start = max(0, skipped - at) if group == first else 0
                if start < len(batch):
                    self.rows = Rows(batch.slice(start), constants, self.config["columns"])
                    numbers = range(row + at + start, row + at + len(batch))
                    clean = self.rows.batch.nbytes <= self.limit
                    yield Page((group, at + start), range(len(numbers)), numbers, clean)
                at += len(batch)
            if at != info.num_rows:
                raise ValueError(f"row group {group} has {at} of its {info.num_rows} rows")
            row += at

    def choose_columns(self, table: Any, path: str) -> tuple[list[str] | None, dict[str, Any]]:
        """The columns to read from the file, and the values of those that its folders name."""
        columns, names = self.config["columns"], table.schema_arrow.names
        if columns is None:
            return None, {}
        paths = table.reader.column_paths
        fields = {".".join(parts[: n + 1]) for parts in paths for n in range(len(parts))}
        absent = [name for name in columns if name not in fields]
        partitions = _partitions(self.listing.public_locations[self.index]) if absent else {}
        if missing := [name for name in absent if name not in partitions]:
            parents = {name.split(".")[0] for name in missing}
            nested = [".".join(parts) for parts in paths if parts[0] in parents]
            present = [*names, *nested, *partitions]
            raise DataError(f"{quoted(path)} has no column {missing}, only {present}")
        constants = {name: partitions[name] for name in absent}
        return [name for name in columns if name in fields], constants

    def read(self, n: int) -> Block:
        if n >= _MANY_ROWS and (block := self.in_columns(n, range(n))) is not None:
            return block
        start = self.used
        ahead = self.rows.ahead if start + n <= self.clean_records else range(0)
        if start in ahead and ahead.step == 1:
            self.used += n  # The rows are made already, as they are for most small reads.
            return self.rows.made[start - ahead.start : self.used - ahead.start]
        return super().read(n)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        if len(offsets) >= _MANY_ROWS and (block := self.in_columns(n, offsets)) is not None:
            return block, n
        self.step = offsets.step if isinstance(offsets, range) else 1
        return super().read_selected(n, offsets)

    def in_columns(self, n: int, offsets: Offsets) -> LazyBlock | None:
        """Pass `n` rows of this page, and return those at `offsets` for `batch` to stack."""
        if LazyBlock not in self.node.block_types or not self.advance_to_record():
            return None
        rows, start = self.rows, self.used
        if start + n > self.clean_records or not rows.can_be_stacked:
            return None
        self.used += n
        return LazyBlock(scaled(between(offsets, 0, n), 1, start), rows.make, rows.stack)

    def parse(self, records: Sequence[int]) -> list[Any]:
        try:
            return self.rows.get(records, self.step)
        except (ValueError, OverflowError, NotImplementedError) as error:
            self.set_page(self.page._replace(clean=False))  # From here on, go row by row.
            raise ValueError from error

    def parse_one(self, record: int) -> Any:
        if self.rows.batch.slice(record, 1).nbytes > self.limit:
            return too_large(self.limit)
        try:
            return self.rows.make(range(record, record + 1))[0]
        except (UnicodeDecodeError, OverflowError) as error:
            return Bad(f"a value is invalid ({error})")
        except (ValueError, NotImplementedError) as error:  # Such as an unknown time zone.
            path = quoted(self.listing.public_paths[self.index])
            raise DataError(f"{path} has values that cannot be converted: {error}")


def _partitions(location: str) -> dict[str, Any]:
    """The values that Hive-style folders, such as `label=0/`, give to the files below them."""
    values: dict[str, Any] = {}
    for folder in location.split("/")[:-1]:
        name, equals, text = map(unquote, folder.partition("="))
        # Each value is typed by itself, so that it does not depend on which files are listed.
        if equals and re.fullmatch(r"0|-?[1-9][0-9]*", text):
            values[name] = int(text)
        elif equals:
            values[name] = None if text == "__HIVE_DEFAULT_PARTITION__" else text
    return values


def _next_window(metadata: Any, group: int, columns: list[str] | None) -> tuple[int, list[range]]:
    """The end of the window of row groups that starts at `group`, and the bytes that it needs."""
    prefixes = ("",) if columns is None else tuple(f"{name}." for name in columns)
    chunks, total = [], 0
    while group < metadata.num_row_groups and total < _WINDOW_BYTES:
        info, group = metadata.row_group(group), group + 1
        for chunk in map(info.column, range(info.num_columns)):
            if f"{chunk.path_in_schema}.".startswith(prefixes):
                start = min(chunk.dictionary_page_offset or 1 << 63, chunk.data_page_offset)
                total += chunk.total_compressed_size
                if total < _HUGE_BYTES:
                    chunks.append(range(start, start + chunk.total_compressed_size))
    return group, chunks


@contextlib.contextmanager
def _seekable(file: File) -> Iterator[Any]:
    if not file.compression():
        yield _ExactStream(file)
        return
    if file.stream().read(4) not in (b"PAR1", b"PARE"):  # Do not fill the disk to find that out.
        raise Damage(f"offset 0: {_NOT_PARQUET} (it does not start as one)")
    with tempfile.TemporaryFile() as copy:  # Parquet is read from its end, so it is unpacked first.
        copy.writelines(file.chunks())
        yield copy


class _ExactStream(RawStream):
    """A plain file, of which only the bytes that pyarrow asks for are read."""

    def read(self, size: int = -1) -> bytes:
        data = self.file.read(self.offset, self.file.size if size < 0 else size)
        self.offset += len(data)
        return data


class Rows:
    """Makes the dicts of `to_pylist`, but only for the rows that are asked for.

    `constants` are added to each row, whose keys then follow `order`.
    """

    def __init__(self, batch: Any, constants: dict[str, Any], order: list[str] | None) -> None:
        self.batch, self.constants, self.order = batch, constants, order or []
        self.ahead, self.made = range(0), list[Any]()  # Rows that were made early, to the end.

    def get(self, indices: Sequence[int], step: int) -> list[Any]:
        """Return rows that come after all earlier ones. Every `step`-th row may be wanted next."""
        if not indices:
            return []
        first, ahead = indices[0], self.ahead
        if first not in ahead:
            if len(indices) >= _MANY_ROWS:
                return self.make(indices)
            ahead = range(first, len(self.batch), step)
            self.ahead, self.made = ahead, self.make(ahead)
        if len(indices) == 1:
            return [self.made[ahead.index(first)]]
        if ahead.step == 1 and type(indices) is range:
            return self.made[first - ahead.start : indices.stop - ahead.start : indices.step]
        if all(map(ahead.__contains__, indices)):
            return [self.made[ahead.index(index)] for index in indices]
        return self.make(indices)

    def make(self, indices: Sequence[int]) -> list[Any]:
        rows: list[Any] = self.select(indices).to_pylist()
        if not self.constants:
            return rows
        rows = [row | self.constants for row in rows]
        return [{name: row[name] for name in self.order if name in row} | row for row in rows]

    def select(self, indices: Sequence[int]) -> Any:
        if not indices or indices[-1] - indices[0] == len(indices) - 1:
            return self.batch.slice(indices[0] if indices else 0, len(indices))
        arrow = need("pyarrow", "parquet")
        buffers = [None, arrow.py_buffer(np.array(indices, np.int64))]  # `array` imports pandas.
        try:
            return self.batch.take(arrow.Array.from_buffers(arrow.int64(), len(indices), buffers))
        except NotImplementedError:  # Some types, such as string_view, can only be sliced.
            return arrow.Table.from_batches([self.batch.slice(index, 1) for index in indices])

    @functools.cached_property
    def can_be_stacked(self) -> bool:
        """Whether all values are plain numbers or valid text, so that `stack` cannot fail."""
        columns = self.batch.columns
        if self.constants or any(column.null_count for column in columns):
            return False
        if not all(str(column.type) in (*_NUMBERS, *_TEXTS, "bool") for column in columns):
            return False
        try:
            self.batch.validate(full=True)
        except ValueError:
            return False
        return True

    def stack(self, indices: Sequence[int]) -> dict[str, Any]:
        """Return what `batch` would make of these rows."""
        columns = map(_stacked, self.select(indices).columns)
        return dict(zip(self.batch.schema.names, columns, strict=True))


def _stacked(column: Any) -> Any:
    if (kind := str(column.type)) in _NUMBERS:
        stored, stacked = _NUMBERS[kind]
        start, stop = column.offset, column.offset + len(column)
        return np.frombuffer(column.buffers()[1], stored, stop)[start:].astype(stacked)
    return np.array(column.to_pylist()) if kind == "bool" else column.to_pylist()
