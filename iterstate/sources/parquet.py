"""Parquet, through pyarrow."""

import contextlib
import io
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.errors import DataError, need, quoted
from .file import Damage, File
from .reader import Page, Reader, too_large

_PAGE_BYTES = 4 << 20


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
    """The cursor is a row group, and a row in it."""

    kind, unit = "read_parquet", "row"

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        arrow = need("pyarrow", "parquet")
        where = "offset 0"
        if not file.size:
            return
        with _seekable(file) as source:
            try:
                for page in self.groups(source, file.path, *(cursor or (0, 0))):
                    yield page
                    where = f"row {page.places[-1] + 1}"
            except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
                if error is getattr(source, "failure", None):  # The storage, not the file.
                    raise
                raise Damage(f"{where}: the file is damaged, or is not Parquet ({error})") from None

    def groups(self, source: Any, path: str, first: int, skipped: int) -> Iterator[Page]:
        table = need("pyarrow.parquet", "parquet").ParquetFile(
            source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        columns, present = self.node.settings["columns"], table.schema_arrow.names
        if missing := [
            name
            for name in columns or ()
            if name.split(".")[0] not in present and name not in present
        ]:
            raise DataError(f"{quoted(path)} has no column {missing}, only {present}")
        row = sum(table.metadata.row_group(group).num_rows for group in range(first))
        for group in range(first, table.num_row_groups):
            about, at = table.metadata.row_group(group), 0
            size = max(1, min(1024, _PAGE_BYTES * about.num_rows // max(1, about.total_byte_size)))
            for batch in table.iter_batches(size, [group], columns, use_threads=False):
                start = max(0, skipped - at) if group == first else 0
                if start < len(batch):
                    rows, clean = self.rows(batch.slice(start))
                    numbers = range(row + at + start, row + at + len(batch))
                    yield Page((group, at + start), rows, numbers, clean)
                at += len(batch)
            if at != about.num_rows:
                raise ValueError(f"row group {group} has {at} of its {about.num_rows} rows")
            row += at

    def rows(self, batch: Any) -> tuple[list[Any], bool]:
        if batch.nbytes > self.limit:
            ones = [batch.slice(i, 1) for i in range(len(batch))]
            return [
                too_large(self.limit) if r.nbytes > self.limit else r.to_pylist()[0] for r in ones
            ], False
        return batch.to_pylist(), True


@contextlib.contextmanager
def _seekable(file: File) -> Iterator[Any]:
    if not file.compression():
        yield _Seekable(file)
        return
    with tempfile.TemporaryFile() as copy:  # Parquet is read from its end, so it is unpacked first.
        copy.writelines(file.chunks())
        yield copy


class _Seekable(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.file, self.offset = file, 0
        self.failure: OSError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.offset = max(0, offset + (0, self.offset, self.file.size)[whence])
        return self.offset

    def read(self, size: int = -1) -> bytes:
        try:
            data = self.file.read(self.offset, self.file.size if size < 0 else size)
        except OSError as error:
            self.failure = error
            raise
        self.offset += len(data)
        return data
