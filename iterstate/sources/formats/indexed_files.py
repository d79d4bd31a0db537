"""A list of files with their indexes: finding or building those, and fetching records by number."""

import contextlib
import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from ...errors import DataError, quoted
from ...progress import progress_bar
from ...store import remote
from ..files.file import File
from ..files.listing import Listing
from .index import (
    ENTRY,
    VERSION,
    Header,
    Index,
    Signature,
    build,
    digest,
    find_gaps,
    hash_record,
    is_current,
    locked,
    open_index,
    signature_of,
)
from .reader import Reader, log

_OPEN_FILES = 32
_REMOTE_THREADS = 16
_SMALL_RECORD = 16 << 10  # The mean size up to which a thousand records may be read ahead.
# Records are fetched together if that wastes no more than this many bytes on each.
_LOCAL_GAP, _REMOTE_GAP = 2 << 10, 256 << 10


class IndexedFiles:
    """Making one builds the indexes that are missing. All the lanes of a pipeline share one.

    A pickled copy has only the headers. Its process builds an index again if it finds none, and
    checks that against the header.
    """

    def __init__(
        self,
        reader: type[Reader],
        listing: Listing,
        limit: int,
        settings: dict[str, Any],
        index_dir: str | None,
    ) -> None:
        self.reader, self.listing, self.limit = reader, listing, limit
        self.settings, self.index_dir = settings, index_dir
        self.pools: dict[int, Pool] = {}
        self.known_gaps: dict[int, list[int]] = {}
        self.headers = self.find_or_build()
        # The position of each file's first record, and then the length.
        self.starts = [0, *accumulate(header.records for header in self.headers)]
        is_local = not any(map(remote.is_url, listing.locations))
        self.reads_ahead = is_local and sum(listing.sizes) <= self.starts[-1] * _SMALL_RECORD
        paths = zip(listing.public_paths, self.headers, strict=True)
        if bad := [path for path, header in paths if header.skipped]:
            more = f" and {len(bad) - 1} more files" if len(bad) > 1 else ""
            log.warning("%s leaves out the bad records of %s%s", reader.kind, quoted(bad[0]), more)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pools": {}}

    def pool(self) -> "Pool":
        """Return this process's open files. A forked child cannot use its parent's connections."""
        return self.pools.get(os.getpid()) or self.pools.setdefault(os.getpid(), Pool(self))

    def folder(self, number: int) -> Path:
        """Return the folder of a file's index. A new version of the file takes over that folder."""
        import platformdirs

        location, settings = self.listing.public_locations[number], sorted(self.settings.items())
        if self.listing.paths[number] in self.listing.bookkeeping:
            settings.append(("bookkeeping", True))  # Its index is empty, unless the file is named.
        key = digest(VERSION, self.reader.kind, location, self.limit, settings)
        root = self.index_dir or os.path.join(platformdirs.user_cache_dir("iterstate"), "indexes")
        return Path(root, key)

    def signature(self, file: File) -> Signature:
        """Return the signature of a file, which has to be one that can be indexed."""
        signature, file.detect = signature_of(file), self.reader.detect_compression
        if kind := file.compression():
            raise DataError(
                f"{quoted(file.path)} is compressed with {kind}, so its records cannot be read by "
                "position. Unpack it, or leave out indexed=True and use shuffle(buffer=...)"
            )
        return signature

    def find_or_build(self) -> list[Header]:
        def find(number: int) -> Header | None:
            with contextlib.closing(File(self.listing, number, {})) as file:
                folder, now = self.folder(number), self.signature(file)
                return _header(open_index(folder, lambda one: is_current(one, folder, file, now)))

        numbers = range(len(self.listing.paths))
        found = _map(find, numbers, remote.is_url(self.listing.locations[0]))
        if missing := [number for number in numbers if not found[number]]:
            total = sum(self.listing.sizes[number] for number in missing)
            with progress_bar("Indexing", total) as bar:
                # At first a file that another rank is indexing is passed over, to share the work.
                for wait, number in [(wait, n) for wait in (False, True) for n in missing]:
                    if not found[number]:
                        with contextlib.closing(File(self.listing, number, {})) as file:
                            found[number] = _header(self.build(number, file, bar, wait))
        return [header for header in found if header]

    def build(
        self, number: int, file: File, bar: Any, wait: bool = True, damaged: Index | None = None
    ) -> Index | None:
        """Build an index, unless another process has. Without `wait`, None says one is at it."""
        folder, signature, start = self.folder(number), self.signature(file), bar.n

        def fits(index: Index) -> bool:
            known_bad = damaged and os.path.sameopenfile(index.file.fileno(), damaged.file.fileno())
            return not known_bad and is_current(index, folder, file, signature)

        with locked(folder, wait) as free:
            if not free:
                return None
            if not (index := open_index(folder, fits)):
                reader = self.reader(None, self.listing, self.limit, self.settings)
                reader.go_to(number)
                index = build(folder, reader, file, str(signature), bar)
        bar.update(start + file.size - bar.n)
        return index

    def gaps(self, number: int) -> list[int]:
        """Return for each bad record of a file how many good ones precede it. It reads the file."""
        if number not in self.known_gaps:
            reader = self.reader(None, self.listing, self.limit, self.settings)
            reader.go_to(number)
            with contextlib.closing(File(self.listing, number, {})) as file:
                reader.prepare(file)
                self.known_gaps[number] = find_gaps(reader, file)
        return self.known_gaps[number]


class OpenFile:
    """A data file and its index."""

    def __init__(self, files: IndexedFiles, number: int, folder: Path, seen: Any) -> None:
        self.files, self.number, self.header = files, number, files.headers[number]
        self.file = File(files.listing, number, seen)
        try:
            self.index = open_index(folder, self.fits) or self.rebuilt(None)
        except BaseException:
            self.file.close()
            raise

    def fits(self, index: Index) -> bool:
        """Whether an index has the planned records. Another machine's copy has other times."""
        return index.header[2:] == self.header[2:]

    def rebuilt(self, damaged: Index | None) -> Index:
        with progress_bar("Indexing", self.file.size) as bar:
            index = self.files.build(self.number, self.file, bar, damaged=damaged)
        assert index
        if not self.fits(index):
            index.file.close()
            raise self.file.changed_error(self.file.size, None)
        return index

    def checked(self, attempt: Callable[..., Any], *args: Any) -> Any:
        """Return `attempt(*args)`. That gives None if the index is wrong, which is then rebuilt."""
        # The first new index may be one that another process left, and may be damaged as well.
        for _ in range(2):
            if (result := attempt(*args)) is not None:
                return result
            damaged, self.index = self.index, self.rebuilt(self.index)
            damaged.file.close()
        if (result := attempt(*args)) is None:
            raise self.file.changed_error(self.file.size, None)
        return result

    def fetch(self, numbers: Sequence[int], most_bytes: int = 0) -> list[bytes] | None:
        """Return the stored bytes of records. With `most_bytes`, stop where they span more."""
        index, file, largest = self.index, self.file, self.header.largest
        first, last = min(numbers), max(numbers)
        if first == last:  # The usual case under a full shuffle, in the fewest steps.
            offset, size, expected = ENTRY.unpack(index.entries(first, first + 1))
            if size > largest or offset > file.size:
                return None
            data = file.read(offset, size)
            return [data] * len(numbers) if hash_record(data, first) == expected else None
        if (last - first) * ENTRY.size <= len(numbers) * _LOCAL_GAP:
            packed = index.entries(first, last + 1)
            entries = [ENTRY.unpack_from(packed, (n - first) * ENTRY.size) for n in numbers]
        else:
            entries = index.entries_at(numbers)
        if most_bytes:
            end = entries[0][0] + most_bytes
            del entries[max(1, sum(offset + size <= end for offset, size, _ in entries)) :]
        offsets, sizes, hashes = zip(*entries, strict=True)
        start, final = min(offsets), max(offsets)
        if max(sizes) > largest or final > file.size:
            return None
        span = final + sizes[offsets.index(final)] - start
        if span <= sum(sizes) + len(sizes) * (_REMOTE_GAP if file.remote else _LOCAL_GAP):
            data = file.read(start, span)
            stored = [data[at - start : at - start + size] for at, size, _ in entries]
        else:
            stored = file.read_each(offsets, sizes)
        return stored if tuple(map(hash_record, stored, numbers)) == hashes else None

    def digest_of_first(self, count: int) -> int | None:
        first, rest = self.index.digest(0, count), self.index.digest(count, self.header.records)
        return first if (first + rest) % 2**64 == self.header.digest else None

    def close(self) -> None:
        self.index.file.close()
        self.file.close()


class Pool:
    """The open files of all the stages that read one `IndexedFiles`. The last to leave closes them.

    A file is out of `idle` while it is in use, so threads need no lock, and never wait for each
    other's requests.
    """

    def __init__(self, files: IndexedFiles) -> None:
        self.files, self.users = files, set[int]()
        self.idle: dict[int, OpenFile] = {}  # The one that was used last is at the end.
        self.folders: dict[int, Path] = {}
        self.seen: dict[str, Any] = {}

    def use(self, number: int, method: Callable[..., Any], *args: Any) -> Any:
        """Call `fetch` or `digest_of_first` of a file's `OpenFile`."""
        if not (opened := self.idle.pop(number, None)):
            self.shrink(_OPEN_FILES - 1)
            if number not in self.folders:
                self.folders[number] = self.files.folder(number)
            opened = OpenFile(self.files, number, self.folders[number], self.seen)
        try:
            return opened.checked(method, opened, *args)
        finally:
            if not self.users or self.idle.setdefault(number, opened) is not opened:
                opened.close()

    def shrink(self, count: int) -> None:
        numbers = list(self.idle)
        for number in numbers[: max(0, len(numbers) - count)]:
            if opened := self.idle.pop(number, None):
                opened.close()

    def leave(self, user: int) -> None:
        self.users.discard(user)
        if not self.users:
            self.seen, self.folders = {}, {}
            self.shrink(0)


def _header(index: Index | None) -> Header | None:
    """Close an index, and keep its header."""
    if index:
        index.file.close()
    return index.header if index else None


def _map(fn: Callable[[int], Any], numbers: range, on_threads: bool) -> list[Any]:
    if not on_threads:
        return list(map(fn, numbers))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_REMOTE_THREADS) as threads:
        return list(threads.map(fn, numbers))
