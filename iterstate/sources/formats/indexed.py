"""A reader with `indexed=True`: finding or building its indexes, and fetching records by number."""

import contextlib
import functools
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import xxhash

from ...engine import Change, Plan, RestoreRules, SavedStage
from ...engine.blocks import Block, LazyBlock, Offsets, Positions, between
from ...errors import DataError, MismatchError, quoted
from ...progress import progress_bar
from ...store import remote, storage
from ..files.file import Damage, File
from ..files.file_set import FileSet, OpenFiles, spaced
from ..files.listing import Listing, once_for_all_lanes
from ..files.source import DataCheck
from .index import Header, Index, build, folder_for, locked, open_index, signature_of
from .reader import BaseReader, Reader, log

# Reading in order fetches records ahead, up to this many bytes of the file and this many records.
_LOCAL_BYTES, _REMOTE_BYTES, _MOST_AHEAD = 128 << 10, 4 << 20, 8192
_SMALL_RECORD = 16 << 10  # The mean size up to which a thousand records may be read ahead.


class IndexedReader(BaseReader):
    """Reads the records of any format that has `locate` and `decode` by their numbers."""

    files: "IndexedFiles"

    @classmethod
    def plan(cls, _: None, reader: type[Reader], index_dir: Any, *given: Any, **named: Any) -> Plan:
        index_dir = _check_folder(index_dir)
        plan = reader.plan(None, *given, **named)
        (unindexed, limit), settings = plan.arguments or (), plan.settings
        plan = plan._replace(options={**plan.options, "indexed": True})
        if settings["on_error"] == "skip":  # `Reader` counts bad records, and an index does not.
            plan = plan._replace(settings={**settings, "indexed": True})

        def with_indexes() -> Plan:
            files = IndexedFiles(reader, unindexed.listing, limit, dict(settings), index_dir)
            data = {"records": files.starts[-1], "_digest_of_records": _digest(files.digests)}
            data["_digest_of_counts"] = _digest(files.starts[:-1])
            data["_file_digests"] = [f"{one:016x}" for one in spaced(files.digests)]
            return files.complete(plan, data=data)

        key = reader, unindexed.listing, limit, index_dir, *settings.items()
        return once_for_all_lanes(key, None, with_indexes)

    def __init__(self, _: None, files: "IndexedFiles") -> None:
        super().__init__(files)
        self.starts, self.names, self.decode = files.starts, self.listing.names, files.reader.decode
        self.folder = self.folder_to_save()
        # Records that were fetched ahead: their positions, their bytes, and their file's encoding.
        self.ahead, self.stored, self.encoding = range(0), list[bytes](), ""
        self.pool = files.pool()
        self.pool.users.add(id(self))
        if not self.starts[-1] and any(header.skipped for header in files.headers):
            path = quoted(self.listing.public_paths[0])
            text = f'{path} has no good record. Read it without on_error="skip" to see why'
            self.count_skipped(DataError(text), has_given=False)

    def read_at(self, positions: Positions) -> Block:
        if self.files.reads_ahead:  # A full shuffle takes many elements at once from lazy blocks.
            return LazyBlock(positions.tolist(), self.elements_at)
        return self.elements_at(positions.tolist())

    def elements_at(self, positions: list[int]) -> list[Any]:
        return self.files.read_at(positions, self.read_from)

    def read_from(self, index: int, numbers: list[int]) -> list[Any]:
        stored = self.pool.use(index, OpenFile.fetch, numbers)
        return self.decode(stored, self.files.headers[index].encoding)

    def read(self, n: int) -> Block:
        return self.in_order(range(at := self.node.position, min(at + n, self.starts[-1])))

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        at = self.node.position
        passed = max(0, min(n, self.starts[-1] - at))
        wanted = between(offsets, 0, passed)
        if isinstance(wanted, range):
            return self.in_order(range(at + wanted.start, at + wanted.stop, wanted.step)), passed
        return self.elements_at([at + offset for offset in wanted]), passed

    def read_available(self) -> LazyBlock | None:
        at = self.node.position
        if self.ahead.step != 1 or at not in self.ahead:
            return None
        block = self.in_order(range(at, self.ahead.stop))
        return LazyBlock(block, list, save_after=lambda count: (self.state_at(at + count),))

    def in_order(self, positions: range) -> list[Any]:
        out: list[Any] = []
        while positions:
            if positions.step != self.ahead.step or positions.start not in self.ahead:
                self.fetch_ahead(positions.start, positions.step)
            first = self.ahead.index(positions.start)
            stored = self.stored[first : first + len(positions)]
            out += self.decode(stored, self.encoding)
            positions = positions[len(stored) :]
        return out

    def fetch_ahead(self, position: int, step: int) -> None:
        """Fetch the record at `position`, and those that follow it at every `step` in its file."""
        number, listing = bisect_right(self.starts, position) - 1, self.files.listing
        header, first = self.files.headers[number], position - self.starts[number]
        size = _REMOTE_BYTES if remote.is_url(listing.locations[number]) else _LOCAL_BYTES
        stop = min(header.records, first + 1 + header.records * size // listing.sizes[number])
        stored = self.pool.use(number, OpenFile.fetch, range(first, stop, step)[:_MOST_AHEAD], size)
        self.ahead = range(position, position + len(stored) * step, step)
        self.stored, self.encoding = stored, header.encoding

    def state_at(self, position: int) -> Any:
        number = max(0, bisect_left(self.starts, position) - 1)  # The file of the last record.
        sample = self.files.headers[number].sample if position else ""
        place = number, self.names[number], sample, None, 0, *self.folder
        return place, position - self.starts[number]

    def save(self) -> Any:
        return self.state_at(self.node.position)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        # If such a change gives other records, `restore_from` finds that.
        return change.name == "indexed" or super().accept_change(change, rules)

    def compare_contents(self, saved: SavedStage, check: DataCheck) -> None:
        if "records" in saved.data:  # It was saved with an index.
            return self.compare_records(saved.data, check)
        if skipped := [n for n, header in enumerate(self.files.headers) if header.skipped]:
            raise MismatchError(
                f"{check.source_name} was saved without indexed=True, and an index leaves out the "
                f"bad records of {quoted(check.identity.names[skipped[0]])}, so it counts in "
                "another way. Leave indexed out to resume"
            )
        at = self.position_in(saved.state)
        index, is_there = check.identity.find(at.file, at.name)
        if at.sample and is_there:
            check.compare_samples([at.name], [at.sample], [self.files.headers[index].sample])

    def compare_records(self, saved: dict[str, Any], check: DataCheck) -> None:
        """Compare all records with the saved ones, and report whether those have moved."""
        data = self.node.recipe.data
        if saved["_digest_of_records"] == data["_digest_of_records"]:
            return
        if not check.has_other_listing:
            check.compare_samples(self.names, saved["_file_digests"], data["_file_digests"])
            if not check.has_other_contents:
                check.accept("its files hold other records")
        if not self.kept_old_records(saved):  # A mended record cannot be told from a moved one.
            check.note_shift()
            check.add_to_warning("If records have moved, some may be lost or repeated")

    def kept_old_records(self, saved: dict[str, Any]) -> bool:
        """Whether the old files have the same records, apart from more at the end of the last."""
        last, headers = saved["files"] - 1, self.files.headers
        if last >= len(headers) or _digest(self.starts[: last + 1]) != saved["_digest_of_counts"]:
            return False
        count = saved["records"] - self.starts[last]
        if count > headers[last].records:
            return False
        digests = self.files.digests[: last + 1]
        if count < headers[last].records:
            digests[last] = self.pool.use(last, OpenFile.checked, Index.digest_of_first, count)
        return bool(_digest(digests) == saved["_digest_of_records"])

    def close(self) -> None:
        self.ahead, self.stored = range(0), []
        self.pool.leave(id(self))


def _check_folder(index_dir: Any) -> str | None:
    if index_dir is None:
        return None
    if not isinstance(index_dir, str | os.PathLike):
        raise TypeError(f"index_dir must be a path, not {type(index_dir).__name__}")
    if remote.is_url(path := os.fsdecode(index_dir)):
        raise ValueError(f"index_dir must be a folder on a disk: {quoted(remote.redact(path))}")
    return os.path.abspath(os.path.expanduser(storage.local_path(path)))


def _digest(numbers: list[int]) -> Any:
    return xxhash.xxh3_64_digest(repr(numbers).encode())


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

    def open(self, place: int, seen: dict[str, Any] | None = None) -> File:
        file = super().open(place, seen)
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
