"""The files of an indexed reader: finding or building their indexes, and keeping them open."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from ...errors import quoted
from ...progress import progress_bar
from ...store import remote
from ..files.file import Damage, File
from ..files.file_set import FileSet, OpenFiles
from ..files.listing import Listing
from .index import Header, Index, build, folder_for, locked, open_index, signature_of
from .reader import Reader, log

_SMALL_RECORD = 16 << 10  # The mean size up to which a thousand records may be read ahead.


class IndexedFiles(FileSet):
    """Files with their indexes. Making one builds those that are missing, and all lanes share it.

    A pickled copy has only the headers. Its process builds an index again if it finds none, and
    checks that against the header.
    """

    starts: list[int]
    digests: list[int]

    def __init__(
        self, reader: type[Reader], listing: Listing, limit: int, config: Any, index_dir: str | None
    ) -> None:
        super().__init__(listing)
        self.reader, self.limit, self.config, self.index_dir = reader, limit, config, index_dir
        self.pools: dict[int, Pool] = {}
        self.known_gaps: dict[int, list[int]] = {}
        self.headers = self.find_or_build()
        self.digests = [header.digest for header in self.headers]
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

    def open(self, place: int, seen: Any = None, prefetcher: Any = None) -> File:
        file = super().open(place, seen, prefetcher)
        file.detect = self.reader.detect_compression
        return file

    def reader_at(self, number: int) -> Reader:
        """Return a reader outside any pipeline, which stands at the start of a file."""
        reader = self.reader(None, self, self.limit, self.config)
        reader.go_to(number)
        return reader

    def folder(self, number: int) -> Path:
        """Return the folder of a file's index. A new version of the file takes over that folder."""
        location, settings = self.listing.public_locations[number], sorted(self.config.items())
        if self.listing.paths[number] in self.listing.bookkeeping:
            settings.append(("bookkeeping", True))  # Its index is empty, unless the file is named.
        return folder_for(self.index_dir, self.reader.kind, location, self.limit, settings)

    def find_or_build(self) -> list[Header]:
        def find(number: int) -> Header | None:
            with self.open(number) as file:
                folder, now = self.folder(number), signature_of(file)
                return _header(open_index(folder, lambda one: one.is_current(file, now)))

        numbers = range(len(self.listing.paths))
        found = remote.look_up_each(find, numbers, remote.is_url(self.listing.locations[0]))
        if missing := [number for number in numbers if not found[number]]:
            total = sum(self.listing.sizes[number] for number in missing)
            with progress_bar("Indexing", total) as bar:
                # At first a file that another rank is indexing is passed over, to share the work.
                for wait, number in [(wait, n) for wait in (False, True) for n in missing]:
                    if not found[number]:
                        with self.open(number) as file:
                            found[number] = _header(self.build(number, file, bar, wait))
        return [header for header in found if header]

    def build(
        self, number: int, file: File, bar: Any, wait: bool = True, damaged: Index | None = None
    ) -> Index | None:
        """Build an index, unless another process has. Without `wait`, None says one is at it."""
        folder, signature, start = self.folder(number), signature_of(file), bar.n

        def fits(index: Index) -> bool:
            known_bad = damaged and os.path.sameopenfile(index.file.fileno(), damaged.file.fileno())
            return not known_bad and index.is_current(file, signature)

        with locked(folder, wait) as free:
            if not free:
                return None
            if not (index := open_index(folder, fits)):
                index = build(folder, self.reader_at(number), file, signature, bar)
        bar.update(start + file.size - bar.n)
        return index

    def gaps(self, number: int) -> list[int]:
        """Return for each bad record of a file how many good ones precede it. It reads the file."""
        if number not in self.known_gaps:
            reader, gaps = self.reader_at(number), list[int]()
            with self.open(number) as file, contextlib.suppress(Damage):  # No record follows that.
                reader.prepare(file)
                records = (record for page in reader.scan(file, None) for record in page.records)
                for place, record in enumerate(records):
                    if reader.is_bad(record):
                        gaps.append(place - len(gaps))
            self.known_gaps[number] = gaps
        return self.known_gaps[number]


class OpenFile:
    """A data file and its index."""

    def __init__(self, files: IndexedFiles, number: int, folder: Path, seen: Any) -> None:
        self.files, self.number, self.header = files, number, files.headers[number]
        self.file = files.open(number, seen)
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
        """Return `attempt(index, *args)`. If that gives None, the index is wrong and is rebuilt."""
        rebuilds = 0
        while (result := attempt(self.index, *args)) is None:
            # The first new index may be one that another process left, and may be damaged as well.
            if rebuilds == 2:
                raise self.file.changed_error(self.file.size, None)
            damaged, self.index = self.index, self.rebuilt(self.index)
            damaged.file.close()
            rebuilds += 1
        return result

    def fetch(self, numbers: Sequence[int], most_bytes: int = 0) -> Any:
        """Return the stored bytes of records. With `most_bytes`, stop where they span more."""
        return self.checked(Index.fetch, self.file, numbers, most_bytes)

    def close(self) -> None:
        self.index.file.close()
        self.file.close()


class Pool(OpenFiles[OpenFile]):
    """The open files of all the stages that read one file set. The last to leave closes them."""

    def __init__(self, files: IndexedFiles) -> None:
        self.users, self.seen = set[int](), dict[str, Any]()
        self.folder = functools.cache(files.folder)
        super().__init__(
            lambda number: OpenFile(files, number, self.folder(number), self.seen),
            keeps=lambda _: self.users,
        )

    def leave(self, user: int) -> None:
        self.users.discard(user)
        if not self.users:
            self.seen = {}
            self.folder.cache_clear()
            self.close()


def _header(index: Index | None) -> Header | None:
    """Close an index, and keep its header."""
    if index:
        index.file.close()
    return index.header if index else None
