"""The files of an indexed Parquet reader: what their footers say, and keeping those at hand."""

import contextlib
import os
import threading
import uuid
import weakref
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....errors import DataError, quoted
from ...files.catalog import folder_for, ids_of, inspect_each
from ...files.file import Damage, File
from ...files.file_set import FileSet
from ...files.listing import Listing
from . import footer
from .numpy_format import NumpyFormat, types_of
from .table import ByteSource, Table, as_damage

_VERSION = 1  # Of `Summary`.
_FOOTER_BYTES = (
    8 << 20
)  # A process keeps so much of footers parsed. They then take several times it.
_SMALL_TABLE = 128 << 20  # Up to this decoded size, a table that is read here and there is kept.
_ROW_OVERHEAD = 16  # The bytes of a row's position, and of its place in a group.


class Summary(NamedTuple):
    """What is stored of one file in `index_dir`, besides a copy of its footer if it is remote."""

    digest: str  # The `footer.digest`.
    row_counts: list[int]  # Of each row group, also of the empty ones.
    decoded_bytes: int  # An estimate, for the chosen columns.
    types: dict[str, str] | None = None  # The `types_of` those, under format="numpy".


class Recent:
    """The values that were used last, up to `limit` bytes but at least one. It is thread-safe."""

    def __init__(self, limit: int) -> None:
        self.limit, self.total, self.lock = limit, 0, threading.Lock()
        self.entries: dict[int, tuple[Any, int]] = {}

    def get(self, key: int) -> Any:
        with self.lock:
            if entry := self.entries.pop(key, None):
                self.entries[key] = entry
        return entry and entry[0]

    def put(self, key: int, value: Any, size: int) -> None:
        with self.lock:
            self.total += size - self.entries.pop(key, (None, 0))[1]
            self.entries[key] = value, size
            while self.total > self.limit and len(self.entries) > 1:
                self.total -= self.entries.pop(next(iter(self.entries)))[1]


class Shared:
    """What the stages of one process keep of a file set, for as long as any of them runs."""

    def __init__(self, is_small: bool) -> None:
        self.footers = Recent(_FOOTER_BYTES)  # By the file's place.
        self.row_groups = Recent(2 * _SMALL_TABLE * is_small)  # Decoded, by their number.


class ParquetFiles(FileSet):
    """Parquet files with their row groups, which are numbered across files, without empty ones."""

    starts: list[int]
    digests: list[int]

    def __init__(self, listing: Listing, settings: dict[str, Any], index_dir: str | None) -> None:
        super().__init__(listing)
        self.columns, self.index_dir = (columns := settings["columns"]), index_dir
        is_numpy = "format" in settings
        self.numpy = NumpyFormat(listing, settings.get("fill_null")) if is_numpy else None
        self.in_use = weakref.WeakValueDictionary[int, Shared]()  # By the process's id.
        places = [n for n, path in enumerate(listing.paths) if path not in listing.outside_table]
        places = [place for place in places if listing.sizes[place]]
        key = "read_parquet", _VERSION, columns and tuple(columns), *["numpy"] * is_numpy
        found = inspect_each(self, index_dir, key, self.describe, places)
        self.summaries = [Summary(footer.digest(b""), [], 0)] * len(listing.paths)
        for place, summary in zip(places, found, strict=True):
            self.summaries[place] = Summary(*summary)

        counts = [np.array(summary.row_counts, np.int64) for summary in self.summaries]
        self.block_sizes = [one[one > 0] for one in counts]
        self.numbers_in_file = np.concatenate(list(map(np.flatnonzero, counts)))
        self.places_of_groups = np.repeat(np.arange(len(counts)), list(map(len, self.block_sizes)))
        self.starts = [0, *accumulate(int(one.sum()) for one in counts)]
        self.digests = [int(one.digest[len(footer.DIGEST_PREFIX) :], 16) for one in self.summaries]
        decoded_bytes = sum(summary.decoded_bytes for summary in self.summaries)
        self.row_bytes = decoded_bytes // max(1, self.starts[-1]) + _ROW_OVERHEAD
        self.is_small = decoded_bytes <= _SMALL_TABLE
        if self.numpy:
            self.check_types(self.numpy, places)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"in_use": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, in_use=weakref.WeakValueDictionary())

    def shared(self) -> Shared:
        return self.in_use.setdefault(os.getpid(), Shared(self.is_small))

    def check_types(self, numpy: NumpyFormat, places: list[int]) -> None:
        for place in places:
            summary = self.summaries[place]
            if any(summary.row_counts):
                numpy.check_types(place, summary.types or {})
            self.summaries[place] = summary._replace(types=None)  # They would only take memory.
        if numpy.first and numpy.fill_null is not None:  # A bad one is refused now.
            with self.open(place := numpy.first[0]) as file:
                self.table(file, place, self.metadata(file, place, self.shared()))

    def describe(self, place: int) -> Summary:
        with self.open(place) as file:
            ending = footer.read_ending(file)
            # A look at the start of a remote file costs a request, so it needs a reason.
            if not (file.remote and ending.endswith(b"PAR1")) and (kind := file.compression()):
                raise DataError(
                    f"{quoted(file.path)} is compressed with {kind}, so its rows cannot be read by "
                    "position. Unpack it, or leave out indexed=True and use shuffle(buffer=...)"
                )
            try:
                with as_damage("offset 0"):
                    metadata = footer.parse(ending)
                    table = self.plain_table(file, place, metadata)  # It has to have the columns.
                    types = types_of(table) if self.numpy else None
                    sizes = _sizes(metadata, self.columns)
            except Damage as damage:
                raise DataError(f"{quoted(file.path)}, {damage}") from None
            self.store(file, place, ending)
            return Summary(footer.digest(ending), *sizes, types)

    def table(self, file: File, place: int, metadata: Any) -> Table:
        table = self.plain_table(file, place, metadata)
        if self.numpy:
            self.numpy.apply_to(table)
        return table

    def plain_table(self, file: File, place: int, metadata: Any) -> Table:
        return Table(ByteSource(file.view, file.size), metadata, self.columns, self.listing, place)

    def metadata(self, file: File, place: int, shared: Shared) -> Any:
        """Return a file's parsed footer: from memory, from `index_dir`, or else from the file."""
        if (metadata := shared.footers.get(place)) is None:
            ending = b""
            if file.remote:
                with contextlib.suppress(OSError):
                    ending = self.copy_of(place).read_bytes()
            if footer.digest(ending) != (known := self.summaries[place].digest):
                if footer.digest(ending := footer.read_ending(file)) != known:
                    raise file.changed_error(file.size, None)
                self.store(file, place, ending)
            shared.footers.put(place, metadata := footer.parse(ending), len(ending))
        return metadata

    def copy_of(self, place: int) -> Path:
        """Return the path for a remote file's footer. A new version of the file takes it over."""
        (number,) = ids_of(self.listing, [[place]])
        return Path(folder_for(self.index_dir, ("Parquet footers",)), f"{number:016x}")

    def store(self, file: File, place: int, ending: bytes) -> None:
        if not file.remote:
            return
        path = self.copy_of(place)
        temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
        with contextlib.suppress(OSError):  # The copy only saves a request.
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                temporary.write_bytes(ending)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)


def _sizes(metadata: Any, columns: list[str] | None) -> tuple[list[int], int]:
    """Return the rows of each row group, and about how many bytes the columns take in memory."""
    leaves, counts, total = footer.leaves_of(metadata, columns), [], 0
    for info in map(metadata.row_group, range(metadata.num_row_groups)):
        if not 0 <= info.num_rows < 1 << 48:
            raise ValueError(f"a row group has {info.num_rows} rows")
        stored = info.total_byte_size
        if columns is not None:
            stored = sum(info.column(leaf).total_uncompressed_size for leaf in leaves)
        counts.append(info.num_rows)
        total += max(stored, 4 * len(leaves) * info.num_rows)  # An encoding may take far less.
    return counts, total
