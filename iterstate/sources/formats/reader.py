"""What all file readers share: going from file to file, errors, and the state.

A format cuts a file into pages of raw records, each with a cursor from which it can be cut again.
The state is a cursor and a count of records from there. Records are parsed only when delivered.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ... import args
from ...engine.recipe import Node
from ...engine.restore import Rules, Saved, Snapshot
from ...engine.stage import Block, Builtin, between
from ...errors import ChangedFileError, DataError, quoted
from ..files import check_listing
from ..filesystem.file import Damage, File, samples
from ..filesystem.listing import Listing, Paths, list_files

log = logging.getLogger("iterstate")

MAX_RECORD_BYTES = 256 << 20
_PAGE_BYTES = 1 << 17


@dataclass
class Bad:
    """Takes the place of a bad record in a page."""

    why: str


class Page(NamedTuple):
    cursor: Any
    records: list[Any]
    places: Sequence[int]  # The line, row or offset of each record.
    clean: bool = True  # None of the records is Bad, and `parse` may take them together.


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


class Reader(Builtin):
    kind: ClassVar[str]
    unit: ClassVar[str] = "offset"
    pages: Iterator[Page] | None
    lends = True

    @classmethod
    def plan(
        cls,
        paths: Paths,
        on_error: str,
        max_record_bytes: int,
        storage_options: dict[str, Any] | None,
        **settings: Any,
    ) -> Node:
        settings["on_error"] = args.choice("on_error", on_error, "raise", "skip")
        limit = args.whole("max_record_bytes", max_record_bytes, 1)
        if on_error == "skip":  # Only then does the limit decide which records come.
            settings["max_record_bytes"] = limit
        listing = list_files(paths, storage_options)
        node = Node(cls.kind, cls, (), settings, {"paths": listing.shown}, dict(listing.identity))
        node.payload, node.probe = (listing, limit), lambda: samples(listing, 256)
        return node

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        """The pages from a cursor on; from the start if it is None."""
        raise NotImplementedError

    def parse(self, records: list[Any]) -> list[Any]:
        """The elements for some records, quickly. If this raises, `parse_one` decides."""
        return records

    def parse_one(self, record: Any) -> Any:
        """An element, or Bad."""
        return self.parse([record])[0]

    def setup(self) -> None:
        self.listing: Listing = self.node.payload[0]
        self.limit: int = self.node.payload[1]
        self.skips = self.node.settings["on_error"] == "skip"
        self.file: File | None = None
        # The folder tells which files a pattern matched, if it matches others at a restore.
        self.folder = () if self.listing.paths == self.listing.patterns else (self.listing.folder,)
        self.go_to(0)

    def go_to(self, index: int, cursor: Any = None, before: int = 0, used: int = 0) -> None:
        """Stand `used` records after a cursor, which has `before` records before it in its file."""
        self.close()
        self.index, self.sample, self.before, self.used = index, "", before, used
        self.show(Page(cursor, [], ()))

    def show(self, page: Page) -> None:
        self.page, self.records = page, page.records
        self.quick = len(page.records) if page.clean else 0
        name = self.listing.names[self.index] if self.index < len(self.listing.names) else None
        self.origin = (self.index, name, self.sample, page.cursor, self.before, *self.folder)

    def prepare(self, file: File) -> None:
        """Set up a file that has just been opened."""
        file.preload()

    def open(self) -> File:
        self.file = File(self.listing, self.index, self.context.files)
        self.prepare(self.file)
        self.sample = self.file.sample()
        self.show(self.page)
        return self.file

    def turn_page(self) -> bool:
        """Make sure that a record is at hand, and say whether there is one."""
        while self.used >= len(self.records):
            if self.index >= len(self.listing.paths):
                return False
            if self.pages is None:
                self.pages = self.scan(self.file or self.open(), self.page.cursor)
            try:
                page = next(self.pages, None)
            except Damage as damage:
                self.complain(str(damage), "the rest of the file")
                page = None
            except MemoryError as error:
                raise self.out_of_memory(len(self.records)) from error
            if page is None:
                self.go_to(self.index + 1)
            else:
                self.before += len(self.records)
                self.used -= len(self.records)
                self.show(page)
        return True

    def out_of_memory(self, index: int) -> MemoryError:
        """The error for running out of memory at a record of this page, or after its last."""
        places, path = self.page.places, quoted(self.listing.public_paths[self.index])
        if index < len(places):
            place = places[index]
        elif places:
            place = places[-1] + (self.unit != "offset")
        else:
            place = int(self.unit == "line")
        return MemoryError(f"{path}, {self.unit} {place} or later: there is not enough memory")

    def complain(self, text: str, what: str) -> None:
        text = f"{quoted(self.listing.public_paths[self.index])}, {text}"
        if not self.skips:
            raise DataError(f'{text}. (on_error="skip" would pass over {what}.)')
        log.warning("%s skipped %s: %s", self.kind, what, text)

    def elements(self, indices: Sequence[int], records: list[Any]) -> list[Any]:
        if self.page.clean:
            try:
                return self.parse(records)
            except (ValueError, RecursionError, MemoryError):
                pass
        out = []
        for index, record in zip(indices, records, strict=True):
            try:
                element = record if type(record) is Bad else self.parse_one(record)
            except MemoryError as error:
                raise self.out_of_memory(index) from error
            if type(element) is Bad:
                self.complain(
                    f"{self.unit} {self.page.places[index]}: {element.why}", "this record"
                )
            else:
                out.append(element)
        return out

    def read(self, n: int) -> Block:
        start = self.used
        if start + n <= self.quick:  # The usual case, in as few steps as can be.
            try:
                block = self.parse(self.records[start : start + n])
            except (ValueError, RecursionError, MemoryError):
                pass
            else:
                self.used += n
                self.position += n
                return block
        return super().read(n)

    def lend(self) -> tuple[list[Any], Callable[[int], Snapshot]] | None:
        node, origin, position, used = self.node, self.origin, self.position, self.used
        try:
            block = self.parse(self.records[used : self.quick])
        except (ValueError, RecursionError, MemoryError):
            self.quick = 0  # So that the rest of this page is not parsed again for each record.
            return None
        self.used += len(block)
        self.position += len(block)
        return block, lambda count: (node, position + count, (origin, used + count))

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n and self.turn_page():
            start, stop = self.used, min(self.used + n - len(out), len(self.records))
            out += self.elements(range(start, stop), self.records[start:stop])
            self.used = stop
        return out

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        if self.skips:  # Only parsing tells which records count.
            return super().pick(n, wanted)
        out: list[Any] = []
        passed = 0
        while passed < n and self.turn_page():
            count, records = min(n - passed, len(self.records) - self.used), self.records
            shift = self.used - passed
            indices = [i + shift for i in between(wanted, passed, passed + count)]
            out += self.elements(indices, [records[i] for i in indices])
            self.used += count
            passed += count
        self.position += passed
        return out, passed

    def save(self) -> Any:
        return self.origin, self.used

    def snapshot(self) -> Any:
        return self.node, self.position, (self.origin, self.used)

    def resume(self, saved: Saved, rules: Rules) -> None:
        (index, name, sample, cursor, before, *folder), used = saved.state
        listing = check_listing(self.node, self.listing, saved, (*folder, None)[0], rules)
        if not index and not sample:  # It had not begun.
            return
        if name is not None and listing.names[index : index + 1] != [name]:
            index = listing.place_of(name)
            if name not in listing.names:
                self.go_to(index)
                return
        self.go_to(index, cursor, before, used)
        if sample and self.open() and self.sample != sample:
            name = self.listing.names[index]
            text = f"the bytes of {quoted(name)} had the digest {sample} and now have {self.sample}"
            rules.tolerate(
                "data", f"{rules.name(self.node)} has other data: {text}", ChangedFileError
            )
            # The cursor means nothing in the new bytes, so count records from the start.
            self.go_to(index, None, 0, before + used)
            self.open()

    def close(self) -> None:
        file, self.file = self.file, None
        self.pages = None
        if file:
            file.close()
