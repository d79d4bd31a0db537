"""Records of one fixed size."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np

from ... import args
from ...engine import Plan, RestoreRules, SavedStage
from ...engine.blocks import Block, Offsets, Positions
from ...engine.stage import IndexedSource
from ...errors import DataError, quoted
from ..changes.change import FileChange
from ..files.access.base import Stamp
from ..files.catalog import check_index_dir, inspect_each, kept_samples
from ..files.file import Damage, File
from ..files.file_set import FileSet, OpenFiles, spaced
from ..files.listing import Listing, Paths, once_for_all_lanes
from ..files.remote_records import RemoteRecords, element_bytes
from ..files.source import DataCheck
from .reader import Page, Reader, discard


class Records(Reader):
    kind = "read_records"

    @classmethod
    def plan(  # type: ignore[override]
        cls, _: None, index_dir: Any, paths: Paths, *options: Any, **sizes: int
    ) -> Plan:
        index_dir = check_index_dir(index_dir)
        size = args.whole("record_bytes", sizes["record_bytes"], 1)
        header = args.whole("header_bytes", sizes["header_bytes"])
        plan = super().plan(None, paths, *options, record_bytes=size, header_bytes=header)
        files, limit = plan.arguments or ()
        listing = files.listing
        if size > limit:
            raise ValueError(f"record_bytes={size} is above max_record_bytes={limit}")
        key = cls.kind, listing, index_dir
        if not (found := once_for_all_lanes(key, None, lambda: _inspect(listing, index_dir))):
            return plan
        # Unless it is to be skipped, a partial record counts, so that it is met and reported.
        starts, skips = [0], plan.settings["on_error"] == "skip"
        for path, stored in zip(listing.paths, listing.sizes, strict=True):
            stored *= path not in listing.bookkeeping
            whole, rest = divmod(stored - header, size) if stored >= header else (0, stored)
            starts.append(starts[-1] + whole + bool(rest and not skips))
        # Under a full shuffle no file is the open one, so the state has samples of several.
        files, plan = FileSet(listing, starts), plan._replace(stage=IndexedRecords)
        samples, files.inspected = found
        if files.is_remote:
            plan = plan._replace(
                stage=RemoteIndexedRecords, element_bytes=element_bytes(files, size)
            )
        return files.complete(plan, limit, data={"_samples": samples})

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        size, header = self.config["record_bytes"], self.config["header_bytes"]
        stream, offset = file.stream(cursor or 0), cursor or header
        if not cursor and file.size and not discard(stream, header):
            raise Damage(f"offset 0: the file is shorter than its header of {header} bytes")
        while data := stream.read1():
            data += stream.read(-len(data) % size)
            if whole := len(data) - len(data) % size:
                records = [data[at : at + size] for at in range(0, whole, size)]
                yield Page(offset, records, range(offset, offset + whole, size))
            if whole < len(data):
                raise Damage(_partial(offset + whole, len(data) - whole, size))
            offset += whole


class IndexedRecords(Records):
    """Where no file is compressed, any record can be reached directly."""

    def __init__(self, _: None, files: FileSet, limit: int) -> None:
        self.starts, seen = files.starts or (), self.node.context.seen_files
        self.open_files = OpenFiles(lambda index: files.open(index, seen))
        super().__init__(None, files, limit)
        self.size, self.header = self.config["record_bytes"], self.config["header_bytes"]

    def read_at(self, positions: Positions) -> Block:
        return self.files.read_at(positions.tolist(), self.read_from)

    def read_from(self, index: int, numbers: list[int]) -> list[bytes]:
        offsets = [self.header + number * self.size for number in numbers]
        records = self.open_files.use(index, File.read_ranges, offsets, [self.size] * len(offsets))
        return list(map(self.whole, records, repeat(index), offsets))

    def whole(self, record: bytes, index: int, offset: int) -> bytes:
        if len(record) < self.size:
            path = quoted(self.listing.public_paths[index])
            raise DataError(f"{path}, {_partial(offset, len(record), self.size)}")
        return record

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        if n * self.size < 1 << 20:  # Reading through so few is quicker than seeking.
            return super().read_selected(n, offsets)
        block, passed = IndexedSource.read_selected(self, n, offsets)  # type: ignore[arg-type]
        position = self.node.position + passed
        index = bisect_right(self.starts, position) - 1
        before = position - self.starts[index]
        self.go_to(index, self.header + before * self.size if before else None, before)
        if before:
            self.open()
        return block, passed

    def saved_samples(self, saved: SavedStage) -> dict[Any, str]:
        indices = spaced(range(saved.data["files"]))
        return dict(zip(indices, saved.data.get("_samples", ()), strict=False))

    def restore_after(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        super().restore_after(change, saved, rules)
        self.node.position = self.starts[self.index] + self.before + self.used

    def compare_contents(self, saved: SavedStage, check: DataCheck) -> None:
        super().compare_contents(saved, check)
        data, before = self.node.recipe.data, saved.data.get("_samples", [])
        if saved.data["files"] > 1 and check.is_resized():
            check.note_shift()
        if saved.data["files"] == data["files"]:
            check.compare_samples(self.listing.names, before, data["_samples"])

    def close(self) -> None:
        self.open_files.close()
        super().close()


class RemoteIndexedRecords(IndexedRecords, IndexedSource):
    """Where a file is remote, a shard or a shuffle fetches only the records that it selects."""

    def __init__(self, _: None, files: FileSet, limit: int) -> None:
        super().__init__(None, files, limit)
        self.remote = RemoteRecords(files, self.node.context.seen_files, self.spans)
        self.sampled = -1, ""  # The last file whose sample was taken for a state, and that sample.

    def spans(self, index: int, numbers: Positions) -> tuple[Positions, Positions]:
        offsets = self.header + numbers * self.size
        return offsets, np.clip(self.listing.sizes[index] - offsets, 0, self.size)

    def read_at(self, positions: Positions) -> Block:
        found = self.remote.read(positions)
        return [self.whole(bytes(view), index, offset) for view, (index, _, offset, _) in found]

    def expect(self, positions: Positions) -> None:
        self.remote.expect(positions)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        block, passed = IndexedSource.read_selected(self, n, offsets)
        if position := self.node.position + passed:
            index = bisect_left(self.starts, position) - 1  # The file of the last record.
            before = position - self.starts[index]
            if self.sampled[0] != index:
                self.sampled = index, self.files.sample(index)
            self.go_to(index, self.header + before * self.size, before)
            self.sample = self.sampled[1]
            self.set_page(self.page)
        return block, passed

    def prepare_to_resume(self, file: File, cursor: Any) -> None:
        """It is not known yet whether the records will be read in order."""

    def close(self) -> None:
        self.remote.close()
        super().close()


def _inspect(listing: Listing, index_dir: str | None) -> tuple[list[str], dict[int, Stamp]] | None:
    """Return the samples and stamps of the files, or None if one of them is compressed."""
    files = FileSet(listing)

    def compression(place: int) -> str | None:
        with files.open(place) as file:
            return file.compression()

    for places in range(1), range(1, len(listing.paths)):  # The first file often settles it.
        if any(inspect_each(files, index_dir, ("compression",), compression, places)):
            return None
    return kept_samples(files, index_dir), files.inspected


def _partial(offset: int, found: int, size: int) -> str:
    causes = "the file is cut short, or record_bytes or header_bytes is wrong"
    return f"offset {offset}: the last record has {found} of {size} bytes, so {causes}"
