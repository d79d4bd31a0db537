"""One open Parquet file: which of its columns are read, and decoding its row groups."""

import contextlib
import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from ....errors import DataError, Error, need, printable, quoted
from ...files.file import Damage
from ...files.listing import Listing
from .rows import Rows

NOT_PARQUET = "the file is damaged, or is not Parquet"
WHOLE_BYTES = 32 << 20  # The column chunks of a larger row group are read a part at a time.
_BATCH_BYTES, _BUFFER_BYTES = 4 << 20, 1 << 20
# Failures of this machine, which pyarrow's C++ libraries report with the classes of bad data.
_NO_MEMORY = re.compile(r"bad_alloc|out of memory|not enough memory|alloc\w* .*failed", re.I)
_NO_SUPPORT = re.compile(r"support for codec .* not built|failed to launch worker thread", re.I)


def check_columns(columns: Sequence[str] | None) -> list[str] | None:
    need("pyarrow.parquet", "parquet")
    if columns is None:
        return None
    if isinstance(columns, str) or not all(isinstance(name, str) for name in columns):
        raise TypeError(f"columns must be a list of names, not {columns!r}")
    if not columns or len(set(columns)) < len(columns):
        raise ValueError(f"columns must have at least one name, and none twice: {columns!r}")
    return list(columns)


@contextlib.contextmanager
def as_damage(where: str) -> Iterator[None]:
    """Turn those of pyarrow's errors that are the file's fault into `Damage`."""
    try:
        yield
    except (need("pyarrow", "parquet").ArrowException, OSError, ValueError, OverflowError) as error:
        if isinstance(error, Error | PermissionError) or getattr(error, "errno", None):
            raise  # The storage has failed, and not the file.
        if isinstance(error, MemoryError) or _NO_SUPPORT.search(str(error)):
            raise
        if _NO_MEMORY.search(str(error)):
            raise MemoryError(str(error)) from error
        raise Damage(f"{where}: {NOT_PARQUET} ({printable(str(error))})") from None


class ByteSource:
    """A file object for pyarrow, which gets just the bytes that it asks for, without a copy."""

    closed = False

    def __init__(self, view: Callable[[int, int], Any], size: int) -> None:
        self.view, self.size, self.offset = view, size, 0

    def read(self, size: int = -1) -> Any:
        data = self.view(self.offset, self.size if size < 0 else size)
        self.offset += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.offset = offset + (0, self.offset, self.size)[whence]
        return self.offset

    def tell(self) -> int:
        return self.offset

    def close(self) -> None:
        """Leave the file open for its owner."""


class Table:
    """The chosen columns of an entry of the listing, whose bytes `source` gives.

    Without `metadata`, the footer is read from the source.
    """

    def __init__(
        self, source: Any, metadata: Any, columns: list[str] | None, listing: Listing, place: int
    ) -> None:
        self.source, self.metadata, self.order = source, metadata, columns
        self.readers: dict[int, Any] = {}
        reader = self.reader(0)
        self.metadata, self.columns, self.constants = reader.metadata, columns, dict[str, Any]()
        if columns is not None:
            self.constants = _folder_values(reader, columns, listing, place)
            self.columns = [name for name in columns if name not in self.constants]
        self.to_rows: Callable[[Any], Rows]  # `NumpyFormat` replaces it.
        self.to_rows = functools.partial(Rows, constants=self.constants, order=columns)

    @functools.cached_property
    def schema(self) -> Any:
        """That of the batches."""
        return self.reader(0).read_row_groups([], self.columns, use_threads=False).schema

    def reader(self, buffer_size: int) -> Any:
        if buffer_size not in self.readers:
            self.readers[buffer_size] = need("pyarrow.parquet", "parquet").ParquetFile(
                self.source,
                metadata=self.metadata,
                buffer_size=buffer_size,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        return self.readers[buffer_size]

    def decode(
        self, group: int, first_row: int, most_rows: int, is_fetched: bool
    ) -> Iterator[Rows]:
        """Yield a row group in batches. `first_row` is its place in the file, for errors.

        `is_fetched` says that its column chunks are in memory anyway. Those, and small ones, are
        read in one piece, which saves a copy.
        """
        info, at = self.metadata.row_group(group), 0
        size = max(1, min(most_rows, _BATCH_BYTES * info.num_rows // max(1, info.total_byte_size)))
        with as_damage(f"row {first_row}"):
            is_whole = is_fetched or info.total_byte_size <= _BATCH_BYTES
            reader = self.reader(0 if is_whole else _BUFFER_BYTES)
            batches = reader.iter_batches(size, [group], self.columns, use_threads=False)
        while True:
            with as_damage(f"row {first_row + at}"):
                batch = next(batches, None)
                if at != info.num_rows if batch is None else at + len(batch) > info.num_rows:
                    raise ValueError(f"row group {group} does not have its {info.num_rows} rows")
            if batch is None:
                return
            at += len(batch)
            yield self.to_rows(batch)


def _folder_values(reader: Any, columns: list[str], listing: Listing, place: int) -> dict[str, Any]:
    """Return the values of those columns that the file lacks, which its folders have to name."""
    paths = reader.reader.column_paths
    fields = {".".join(parts[: n + 1]) for parts in paths for n in range(len(parts))}
    absent = [name for name in columns if name not in fields]
    folders = partitions(listing.public_locations[place]) if absent else {}
    if missing := [name for name in absent if name not in folders]:
        parents = {name.split(".")[0] for name in missing}
        nested = [".".join(parts) for parts in paths if parts[0] in parents]
        present = [*reader.schema_arrow.names, *nested, *folders]
        path = quoted(listing.public_paths[place])
        raise DataError(f"{path} has no column {missing}, only {present}")
    return {name: folders[name] for name in absent}


def partitions(location: str) -> dict[str, Any]:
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
