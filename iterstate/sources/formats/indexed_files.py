"""The files of an indexed reader with their indexes, and those of them that are open."""

import contextlib
import functools
import os
import resource
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from ...engine.blocks import Positions
from ...errors import StorageError, quoted
from ..files.catalog import folder_for, ids_of
from ..files.file import Damage, File
from ..files.file_set import FileSet, OpenFiles
from ..files.listing import Listing
from ..files.packs import Item, find_items
from .index import Header, Index
from .indexing import Indexing, descriptors, open_index
from .reader import Reader, log

_OPEN_REMOTE_FILES = 32
_MAX_DESCRIPTORS = 4096
_NEIGHBOURS = 512  # The indexes of so many files are looked up together.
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
        self.headers = self.find_or_build(range(len(listing.paths)))
        self.digests = [header.digest for header in self.headers]
        self.starts = [0, *accumulate(header.records for header in self.headers)]
        self.reads_ahead = (
            not self.is_remote and sum(listing.sizes) <= self.starts[-1] * _SMALL_RECORD
        )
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

    def folder(self) -> str:
        """Return the folder of the indexes. The default one depends on the process."""
        return folder_for(
            self.index_dir, (self.reader.kind, self.limit, sorted(self.config.items()))
        )

    def find_or_build(self, numbers: Sequence[int], damaged: Index | None = None) -> list[Header]:
        return Indexing(self, self.folder(), numbers, self.reader_at, damaged).run()

    def entries(self, index: int, numbers: Positions) -> Any:
        """Return the offset, size and hash of some records of a file, as rows of uint64.

        They come from the index alone, and lie inside the file. Only a record's hash, which is
        seeded with its number, shows whether its entry is sound. Any thread may call this.
        """
        return self.pool().use(
            index, OpenFile.checked, Index.table, numbers, self.listing.sizes[index]
        )

    def known_record_at(self, position: int) -> tuple[str, int | None]:
        index, path, number = self.record_at(position)
        return path, None if self.headers[index].skipped else number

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
    """An index, and its data file, which is opened when it is first needed."""

    def __init__(self, pool: "Pool", number: int) -> None:
        self.pool, self.files, self.number = pool, pool.files, number
        self.opened: File | None = None
        try:
            self.index = pool.find_index(number) or self.rebuilt(None)
        except BaseException:
            self.close()
            raise

    @property
    def file(self) -> File:
        self.opened = self.opened or self.files.open(self.number, self.pool.seen)
        return self.opened

    def rebuilt(self, damaged: Index | None) -> Index:
        for _ in range(3):
            (header,) = self.files.find_or_build([self.number], damaged)
            if not _same_records(header, self.files.headers[self.number]):
                raise self.file.changed_error(self.file.size, None)
            self.pool.items.pop(self.number, None)
            if index := self.pool.find_index(self.number):
                return index
        raise StorageError(
            f"the index of {quoted(self.file.path)} is removed or replaced as soon as it is built. "
            "Name a folder of this run's own with index_dir="
        )

    def checked(self, attempt: Callable[..., Any], *args: Any) -> Any:
        """Return `attempt(index, *args)`. If that gives None, the index is wrong and is rebuilt."""
        rebuilds = 0
        while (result := attempt(self.index, *args)) is None:
            # The first new index may be one that another process left, and may be damaged as well.
            if rebuilds == 2:
                raise self.file.changed_error(self.file.size, None)
            self.index = self.rebuilt(self.index)
            rebuilds += 1
        return result

    def fetch(self, numbers: Sequence[int], most_bytes: int = 0) -> Any:
        """Return the stored bytes of records. With `most_bytes`, stop where they span more."""
        return self.checked(Index.fetch, self.file, numbers, most_bytes)

    def close(self) -> None:
        vars(self).pop("index", None)  # That frees its descriptor.
        if self.opened:
            self.opened.close()


class Pool(OpenFiles[OpenFile]):
    """The open files of all the stages that read one file set. The last to leave closes them.

    The pools of local files share half of the descriptors that the process may have.
    """

    def __init__(self, files: IndexedFiles) -> None:
        self.files, self.users, self.seen = files, set[int](), dict[str, Any]()
        self.folder = functools.cache(files.folder)
        self.items: dict[
            int, tuple[int, Item]
        ] = {}  # The id and item of each index that was found.
        limit = _OPEN_REMOTE_FILES if files.is_remote else _MAX_DESCRIPTORS
        super().__init__(self.open_file, limit, keeps=lambda _: self.users)

    def open_file(self, number: int) -> OpenFile:
        if not self.files.is_remote:
            _make_room(self)
        return OpenFile(self, number)

    def find_index(self, number: int) -> Index | None:
        """Open the index of a file, if there is one that has the planned records."""
        for is_fresh in False, True:  # Its pack may have been merged since it was found.
            if is_fresh:
                start = number - number % _NEIGHBOURS
                numbers = range(len(self.files.headers))[start : start + _NEIGHBOURS]
                ids = ids_of(self.files.listing, zip(numbers))
                found, pairs = find_items(self.folder(), ids), zip(numbers, ids, strict=True)
                self.items |= {n: (id_, found[id_]) for n, id_ in pairs if id_ in found}
            index = (known := self.items.get(number)) and open_index(self.folder(), *known)
            if index and _same_records(index.header, self.files.headers[number]):
                return index
        return None

    def leave(self, user: int) -> None:
        self.users.discard(user)
        if not self.users:
            self.seen = {}
            self.folder.cache_clear()
            self.close()


_pools = weakref.WeakValueDictionary[int, Pool]()  # Those of local files, in this process.


def _make_room(opener: Pool) -> None:
    """Close files of the fullest pools, until a file and its index may be opened."""
    if id(opener) not in _pools:
        _pools[id(opener)] = opener
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    budget = _MAX_DESCRIPTORS if allowed < 0 else min(allowed // 2, _MAX_DESCRIPTORS)
    pools = [pool for reference in _pools.valuerefs() if (pool := reference())]
    while (count := sum(len(pool.idle) for pool in pools)) and count + len(
        descriptors
    ) + 2 > budget:
        fullest = max(pools, key=lambda pool: len(pool.idle))
        fullest.close(list(fullest.idle)[: 1 + budget // 64])


def _same_records(one: Header, other: Header) -> bool:
    """The signatures are not compared, as another machine's copy of a file has other times."""
    return one[2:] == other[2:]
