"""What all file readers share: going from file to file, errors, and the state.

A format cuts a file into pages of raw records, each with a cursor from which it can be cut again.
The state is a cursor and a count of records from there. Records are parsed only when delivered.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ... import args
from ...engine import Change, Plan, RestoreRules, Role, SavedStage
from ...engine.blocks import Block, LazyBlock, Offsets, between
from ...errors import DataError, quoted
from ...workers.transport.worker import Failed
from ..changes.change import FileChange
from ..files import compression
from ..files.file import Damage, File
from ..files.file_set import FileSet
from ..files.listing import Paths, list_files
from ..files.lookups import Options
from ..files.next_files import NEXT_FILES, NextFiles
from ..files.source import DataCheck, FilePosition, FileSource

log = logging.getLogger("iterstate")

MAX_RECORD_BYTES = 256 << 20
_PAGE_BYTES = 1 << 17


@dataclass
class Bad:
    """Takes the place of a bad record in a page."""

    why: str
    may_be_good: bool = False  # Only the user can say, so on_error="skip" does not pass over it.


class Page(NamedTuple):
    cursor: Any
    records: Any  # A list, or a range of row numbers.
    places: Sequence[int]  # The line, row or offset of each record.
    clean: bool = True  # None of the records is Bad, and `parse` may take them together.
    stored: bytes = b""  # For text, the page as it is in the file.


def too_large(limit: int) -> Bad:
    return Bad(f"a record is larger than max_record_bytes={limit}")


def paged(records: Iterator[tuple[int, Any]]) -> Iterator[Page]:
    """Pages of records that each come with their offset, which serves as the cursor."""
    offsets, page = list[int](), list[Any]()
    try:
        for offset, record in records:
            offsets.append(offset)
            page.append(record)
            if (bad := type(record) is Bad) or offset - offsets[0] >= _PAGE_BYTES:
                yield Page(offsets[0], page, offsets, not bad)
                offsets, page = [], []
    except Exception:
        if page:  # The records before an error are delivered before it.
            yield Page(offsets[0], page, offsets)
        raise
    if page:
        yield Page(offsets[0], page, offsets)


def discard(stream: Any, size: int) -> bool:
    """Pass `size` bytes, and say whether they were there."""
    while size and (data := stream.read(min(size, 1 << 20))):
        size -= len(data)
    return not size


class BaseReader(FileSource):
    """What `Reader` and `IndexedReader` share. Each loads the other's state.

    A state is `((file, name, sample, cursor, before, *folder), used)`, as in `FilePosition`.
    """

    def folder_to_save(self) -> tuple[str, ...]:
        """The folder tells these files from others with their names. An interleave knows them."""
        is_known = self.node.context.opened_as and self.listing.paths == self.listing.patterns
        return () if is_known else (self.listing.folder,)

    def count_skipped(self, error: Exception, has_given: bool) -> None:
        # Under `flat_map` each file is a run of its own, and the others may be good.
        has_given |= self.listing.is_nested and not self.node.context.opened_as
        self.node.meter.count_failure(Failed(error), has_given)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        # The limit is a setting only while the reader skips, so it comes and goes with on_error.
        starts_skipping = change.present == "skip" or change.saved is None
        harmless = starts_skipping or not rules.reread_by
        return change.name in ("on_error", "max_record_bytes") and harmless

    @staticmethod
    def position_in(state: Any) -> FilePosition:
        return FilePosition._make([*state[0][:5], state[1]])

    @classmethod
    def files_read(cls, state: Any) -> tuple[int, int]:
        """Return how many files a saved `Reader` has finished, and how many it has begun."""
        at = cls.position_in(state)
        return at.file, at.file + bool(at.sample)

    def saved_position(self, saved: SavedStage) -> FilePosition | None:
        at = self.position_in(saved.state)
        return at if at.file or at.sample else None

    def saved_folder(self, state: Any) -> str | None:
        return (*state[0][5:], None)[0]

    def saved_samples(self, saved: SavedStage) -> dict[Any, str]:
        at = self.position_in(saved.state)
        return {at.name: at.sample} if at.sample else {}


class Reader(BaseReader):
    """The base of the formats, each of which writes `scan`, and `parse` if its records need it.

    A format that can be indexed also writes `locate` and `decode`. To build an index, a reader is
    made outside any pipeline, and so is given its `settings`.
    """

    kind: ClassVar[str]
    unit: ClassVar[str] = "offset"  # What the numbers in `Page.places` are.
    file: File | None = None
    next_files: NextFiles | None = None  # Only for remote files.
    pages: Iterator[Page] | None
    encoding = ""  # That of the present file, if it is text.
    has_skipped = has_parsed = False
    detect_compression = staticmethod(compression.detect)

    @classmethod
    def plan(
        cls, _: None, paths: Paths, on_error: str, limit: int, options: Options, **settings: Any
    ) -> Plan:
        settings["on_error"] = args.choice("on_error", on_error, "raise", "skip")
        limit = args.whole("max_record_bytes", limit, 1)
        if on_error == "skip":  # Only then does the limit decide which records come.
            settings["max_record_bytes"] = limit
        return FileSet(list_files(paths, options)).complete(Plan(cls.kind, settings), limit)

    def __init__(self, _: None, files: FileSet, limit: int, settings: Any = None) -> None:
        super().__init__(files)
        self.limit, self.builds_index = limit, settings is not None
        self.config = settings or self.node.recipe.settings
        self.skips = self.config["on_error"] == "skip"
        self.folder = () if self.builds_index else self.folder_to_save()
        if files.is_remote and not self.builds_index:
            self.next_files = NextFiles(files, self.node.context.seen_files, only_starts=False)
            self.next_files.places += range(len(self.listing.paths))
        self.go_to(0)

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        """The pages from a cursor on; from the start if it is None."""
        raise NotImplementedError

    def parse(self, records: list[Any]) -> list[Any]:
        """The elements for some records, quickly. If this raises, `parse_one` decides."""
        return records

    def parse_one(self, record: Any) -> Any:
        """An element, or Bad."""
        return self.parse([record])[0]

    def is_bad(self, record: Any) -> bool:
        return type(record) is Bad or type(self.parse_one(record)) is Bad

    def locate(self, file: File, page: Page, kept: Sequence[int]) -> tuple[list[int], list[bytes]]:
        """The offsets of some good records of a page, and the bytes that the file has there."""
        raise NotImplementedError

    @staticmethod
    def decode(stored: list[bytes], encoding: str) -> list[Any]:
        """The elements for bytes that `locate` gave."""
        return stored

    def go_to(self, index: int, cursor: Any = None, before: int = 0, used: int = 0) -> None:
        """Stand `used` records after a cursor, which has `before` records before it in its file."""
        self.close_file()
        self.index, self.sample, self.before, self.used = index, "", before, used
        self.set_page(Page(cursor, [], ()))

    def set_page(self, page: Page) -> None:
        self.page, self.records = page, page.records
        self.clean_records = len(page.records) if page.clean else 0
        name = self.listing.names[self.index] if self.index < len(self.listing.names) else None
        self.page_start = self.index, name, self.sample, page.cursor, self.before, *self.folder

    def finish_file(self) -> None:
        self.files.records_seen[self.index] = self.before + len(self.records)
        self.go_to(self.index + 1)

    @classmethod
    def next_record(cls, state: Any) -> tuple[int, int]:
        """Return the file in which a state stands, and how many of its records came before."""
        at = cls.position_in(state)
        return at.file, at.before + at.used

    def is_bookkeeping(self) -> bool:
        """Say whether the present file is one that a writer left beside the data."""
        return self.listing.paths[self.index] in self.listing.bookkeeping

    def prepare(self, file: File, cursor: Any = None) -> None:
        """Name what will be read of a remote file from a cursor on, and wait for nothing.

        It is also called for the files that come next, so it must not use the reader's place.
        """
        file.preload()
        file.expect_sample()
        if file.ahead and cursor is None:
            file.ahead.expect_from(0)

    def prepare_to_resume(self, file: File, cursor: Any) -> None:
        """Start to fetch a remote file at a restore, so that all open files come side by side."""
        while isinstance(cursor, tuple | list):  # The cursors of text start with their offset.
            cursor = cursor[0]
        if file.ahead and cursor is not None:
            is_packed = file.detect(file.read(0, compression.HEAD_BYTES), file.path)
            file.ahead.expect_from(0 if is_packed else cursor)
            file.ahead.prefetcher.least_allowance += cursor if is_packed else 0
            file.ahead.prefetcher.fill()

    def open(self) -> File:
        seen = self.node.context.seen_files
        own = self.next_files
        self.file = self.open_remote(own, seen) if own else self.files.open(self.index, seen)
        self.file.detect = self.detect_compression
        self.sample = self.file.sample()
        self.set_page(self.page)
        return self.file

    def open_remote(self, own: NextFiles, seen: dict[str, Any]) -> File:
        """Open the present file, unless that was done ahead, and have the next ones opened."""
        listing, location = self.listing, self.listing.locations[self.index]
        own.pass_over(self.index)
        # Under an interleave, the `files` stage knows which files come next.
        listed = seen.get(NEXT_FILES, {}).pop(location, None) if listing.is_nested else None
        if listed and (self.page.cursor is not None or not listed.files.opens_like(self.files)):
            listed = None
        if file := own.take(location) or (listed and listed.take(location)):
            if file.ahead:
                file.ahead.hand_over(own.prefetcher)
        else:
            file = self.files.open(self.index, seen, own.prefetcher)
            self.prepare(file, self.page.cursor)
        self.file = file
        for one in filter(None, (own, listed)):
            one.open_more(self.prepare)
        return file

    def advance_to_record(self) -> bool:
        """Make sure that a record is at hand, and say whether there is one."""
        while self.used >= len(self.records):
            if self.index >= len(self.listing.paths):
                return False
            if self.pages is None:
                if self.is_bookkeeping():
                    if self.next_files:
                        self.next_files.discard(self.index)
                    self.finish_file()
                    continue
                self.pages = self.scan(self.file or self.open(), self.page.cursor)
            try:
                page = next(self.pages, None)
            except Damage as damage:
                self.raise_or_log(str(damage), "the rest of the file")
                page = None
            except MemoryError as error:
                raise self.out_of_memory(len(self.records)) from error
            if page is None:
                self.finish_file()
            else:
                self.before += len(self.records)
                self.used -= len(self.records)
                self.set_page(page)
        return True

    def out_of_memory(self, index: int) -> MemoryError:
        """The error for running out of memory at a record of this page, or after its last."""
        places, path = self.page.places, quoted(self.listing.public_paths[self.index])
        end = places[-1] + (self.unit != "offset") if places else int(self.unit == "line")
        place = places[index] if index < len(places) else end
        return MemoryError(f"{path}, {self.unit} {place} or later: there is not enough memory")

    def raise_or_log(self, text: str, what: str = "this record") -> None:
        text = f"{quoted(self.listing.public_paths[self.index])}, {text}"
        if not self.skips:
            raise DataError(f'{text}. (on_error="skip" would pass over {what}.)')
        self.has_skipped = True
        log.warning("%s skipped %s: %s", self.kind, what, text)
        if not self.builds_index:
            has_given = self.has_parsed or self.node.position > 0
            self.count_skipped(self.node.annotate(DataError(text), 0), has_given)

    def elements(self, indices: Sequence[int], records: list[Any]) -> list[Any]:
        if self.page.clean:
            try:
                out = self.parse(records)
                self.has_parsed |= bool(out)
                return out
            except (ValueError, RecursionError, MemoryError):
                pass
        out = []
        for index, record in zip(indices, records, strict=True):
            try:
                element = record if type(record) is Bad else self.parse_one(record)
            except MemoryError as error:
                raise self.out_of_memory(index) from error
            if type(element) is Bad:
                text = f"{self.unit} {self.page.places[index]}: {element.why}"
                if element.may_be_good:
                    raise DataError(f"{quoted(self.listing.public_paths[self.index])}, {text}")
                self.raise_or_log(text)
            else:
                out.append(element)
                self.has_parsed = True
        return out

    def read(self, n: int) -> Block:
        start = self.used
        if start + n <= self.clean_records:  # The usual case, in as few steps as can be.
            try:
                block = self.parse(self.records[start : start + n])
                self.used += n
                return block
            except (ValueError, RecursionError, MemoryError):
                pass
        out: list[Any] = []
        while len(out) < n and self.advance_to_record():
            start, stop = self.used, min(self.used + n - len(out), len(self.records))
            out += self.elements(range(start, stop), self.records[start:stop])
            self.used = stop
        return out

    def read_available(self) -> LazyBlock | None:
        """The rest of this page."""
        page_start, used = self.page_start, self.used
        if used >= self.clean_records:
            return None
        try:
            block = self.parse(self.records[used:])
        except (ValueError, RecursionError, MemoryError):
            self.clean_records = 0  # So that the page is not parsed again for each record.
            return None
        self.used += len(block)
        return LazyBlock(block, list, save_after=lambda count: ((page_start, used + count),))

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        if self.skips:  # Only parsing tells which records count.
            return None
        out: list[Any] = []
        passed = 0
        while passed < n and self.advance_to_record():
            count, records = min(n - passed, len(self.records) - self.used), self.records
            shift = self.used - passed
            indices = [i + shift for i in between(offsets, passed, passed + count)]
            out += self.elements(indices, [records[i] for i in indices])
            self.used += count
            passed += count
        return out, passed

    def save(self) -> Any:
        return self.page_start, self.used

    def data_fingerprint(self) -> Any:
        return self.files.samples(256)

    def restore_after(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        at = self.position_in(saved.state)
        self.node.position = change.position_at_join or saved.position
        if saved.position or change.floor:
            index, is_there = change.new_file(at.file, self.node.context.passes, at.name)
            check = DataCheck(self, saved, rules)
            self.seek(index, at if is_there else None, check)

    def seek(self, index: int, at: FilePosition | None, check: DataCheck) -> None:
        if at is None:
            return self.go_to(index)
        self.go_to(index, at.cursor, at.before, at.used)
        if at.sample and self.open() and self.sample != at.sample:
            check.compare_samples([at.name], [at.sample], [self.sample])
            # The cursor means nothing in the new bytes, so count records from the start.
            check.add_to_warning(
                f"Reading goes on after its first {at.before + at.used} records, so records are "
                "lost or repeated if you removed or added any among those"
            )
            self.go_to(index, None, 0, at.before + at.used)
            self.open()
        elif self.file:
            self.prepare_to_resume(self.file, at.cursor)

    def compare_contents(self, saved: SavedStage, check: DataCheck) -> None:
        if check.has_other_contents and saved.data == self.node.recipe.data:
            check.note_shift()  # The open file has its old size, so it has not merely grown.

    def close(self) -> None:
        self.close_file()
        if self.next_files:
            self.next_files.close()

    def close_file(self) -> None:
        file, self.file, self.pages = self.file, None, None
        if file:
            file.close()


# They are listed here because a saved state needs its role before its format has been imported.
_FORMATS = "csv files jsonl lines parquet records tfrecord webdataset"


class _ReaderRole(Role, kinds=[f"read_{name}" for name in _FORMATS.split()]):
    reads_records = True

    def summary(self) -> dict[str, Any]:
        return {"file": self.state[0][1]}
