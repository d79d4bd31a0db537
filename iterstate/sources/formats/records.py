"""Records of one fixed size."""

import contextlib
import functools
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import args
from ...engine import Plan, RestoreRules, SavedStage
from ...engine.blocks import Block, Offsets, Positions, gather
from ...engine.stage import IndexedSource
from ...errors import DataError, quoted
from ..changes.change import FileChange
from ..changes.inventory import with_inventory
from ..files.file import Damage, File, samples, spaced
from ..files.listing import Listing, Paths
from ..files.paths import SAMPLED_FILES, check_bytes
from .reader import Page, Reader, discard

_OPEN_FILES = 32


class Records(Reader):
    kind = "read_records"

    @classmethod
    def plan(cls, _: None, paths: Paths, *options: Any, **sizes: int) -> Plan:  # type: ignore[override]
        size = args.whole("record_bytes", sizes["record_bytes"], 1)
        header = args.whole("header_bytes", sizes["header_bytes"])
        plan = super().plan(None, paths, *options, record_bytes=size, header_bytes=header)
        listing, limit = plan.arguments or ()
        if size > limit:
            raise ValueError(f"record_bytes={size} is above max_record_bytes={limit}")
        for index in range(len(listing.paths)):
            with contextlib.closing(File(listing, index, {})) as file:
                if file.compression():
                    return plan
        # Unless it is to be skipped, a partial record counts, so that it is met and reported.
        starts, skips = [0], plan.settings["on_error"] == "skip"
        for path, stored in zip(listing.paths, listing.sizes, strict=True):
            stored *= path not in listing.bookkeeping
            whole, rest = divmod(stored - header, size) if stored >= header else (0, stored)
            starts.append(starts[-1] + whole + bool(rest and not skips))
        # Under a full shuffle no file is the open one, so the state has samples of several.
        data = {**plan.data, "_samples": samples(listing, SAMPLED_FILES)}
        plan = plan._replace(stage=IndexedRecords, arguments=(listing, limit, starts))
        plan = plan._replace(data=data, length=starts[-1], indexed=True)
        return with_inventory(plan, listing, starts)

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

    def __init__(self, _: None, listing: Listing, limit: int, starts: list[int]) -> None:
        self.starts = starts  # The position of each file's first record.
        self.open_files: dict[int, File] = {}
        super().__init__(None, listing, limit)
        self.size, self.header = self.config["record_bytes"], self.config["header_bytes"]

    @functools.cached_property
    def start_array(self) -> Positions:
        return np.array(self.starts)

    def read_at(self, positions: Positions) -> Block:
        indices = np.searchsorted(self.start_array, positions, side="right") - 1
        return gather(indices, lambda index, part: self.read_from(index, positions[part]))

    def read_from(self, index: int, positions: Positions) -> list[bytes]:
        if index not in self.open_files:
            if len(self.open_files) >= _OPEN_FILES:
                self.open_files.pop(next(iter(self.open_files))).close()
            self.open_files[index] = File(self.listing, index, self.node.context.seen_files)
        file, size = self.open_files[index], self.size
        offsets = (self.header + (positions - self.starts[index]) * size).tolist()
        start, span = min(offsets), max(offsets) + size - min(offsets)
        if file.remote and span <= 1.2 * size * len(offsets):  # Neighbours share one request.
            data = file.read(start, span)
            records = [data[offset - start : offset - start + size] for offset in offsets]
        else:
            records = [file.read(offset, size) for offset in offsets]
        for offset, record in zip(offsets, records, strict=True):
            if len(record) < size:
                raise DataError(f"{quoted(file.path)}, {_partial(offset, len(record), size)}")
        return records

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
        indices = spaced(range(saved.data["files"]), SAMPLED_FILES)
        return dict(zip(indices, saved.data.get("_samples", ()), strict=False))

    def go_on(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        super().go_on(change, saved, rules)
        self.node.position = self.starts[self.index] + self.before + self.used

    def restore_place(self, saved: SavedStage, rules: RestoreRules) -> None:
        super().restore_place(saved, rules)
        older = sum(self.listing.sizes[: saved.data["files"]])
        rules.report.shifted_sources += saved.data["files"] > 1 and older != saved.data["bytes"]
        recipe, before = self.node.recipe, saved.data.get("_samples", [])
        if saved.data["files"] == recipe.data["files"]:
            check_bytes(recipe, self.listing.names, before, recipe.data["_samples"], rules)

    def close(self) -> None:
        while self.open_files:
            self.open_files.popitem()[1].close()
        super().close()


def _partial(offset: int, found: int, size: int) -> str:
    causes = "the file is cut short, or record_bytes or header_bytes is wrong"
    return f"offset {offset}: the last record has {found} of {size} bytes, so {causes}"
