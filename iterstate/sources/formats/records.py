"""Records of one fixed size."""

import contextlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ... import args
from ...engine.draws import Positions
from ...engine.recipe import Node
from ...engine.restore import Rules, Saved
from ...engine.stage import Block, as_positions, between, scatter
from ...errors import ChangedFileError, DataError, quoted
from ..filesystem.file import Damage, File, samples
from ..filesystem.listing import Paths
from .reader import Page, Reader, discard

_OPEN_FILES = 32


def plan(paths: Paths, record_bytes: int, header_bytes: int, *options: Any) -> Node:
    size, header = (
        args.whole("record_bytes", record_bytes, 1),
        args.whole("header_bytes", header_bytes),
    )
    node = Records.plan(paths, *options, record_bytes=size, header_bytes=header)
    listing, limit = node.payload
    if size > limit:
        raise ValueError(f"record_bytes={size} is above max_record_bytes={limit}")
    for index in range(len(listing.paths)):
        with contextlib.closing(File(listing, index, {})) as file:
            if file.compression():
                return node
    # Unless it is to be skipped, a partial record counts, so that it is met and reported.
    skips = node.settings["on_error"] == "skip"
    counts = [
        max(0, stored - header) // size
        + (not skips and bool(stored) and (stored < header or (stored - header) % size > 0))
        for stored in listing.sizes
    ]
    starts = [0, *accumulate(counts)]
    node.stage, node.payload = PlainRecords, (listing, limit, starts)
    node.length, node.indexed = starts[-1], True
    # Under a full shuffle no file is the open one, so the state has samples of several.
    node.data["_samples"] = samples(listing, 16)
    return node


class Records(Reader):
    kind = "read_records"

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        size, header = self.node.settings["record_bytes"], self.node.settings["header_bytes"]
        stream, offset = file.stream(cursor or 0), cursor or header
        if not cursor and file.size and not discard(stream, header):
            raise Damage(f"offset 0: the file is shorter than its header of {header} bytes")
        while data := stream.read1():
            data += stream.read(-len(data) % size)
            whole = len(data) - len(data) % size
            if whole:
                records = [data[at : at + size] for at in range(0, whole, size)]
                yield Page(offset, records, range(offset, offset + whole, size))
            if whole < len(data):
                raise Damage(_partial(offset + whole, len(data) - whole, size))
            offset += whole


class PlainRecords(Records):
    """Where no file is compressed, any record can be reached directly."""

    def setup(self) -> None:
        self.fetching: dict[int, File] = {}
        super().setup()
        self.size, self.header = (self.node.settings[f"{n}_bytes"] for n in ("record", "header"))
        self.starts: list[int] = self.node.payload[2]

    def fetch(self, positions: Positions) -> Block:
        indices = np.searchsorted(self.starts, positions, side="right") - 1
        return scatter(indices, lambda index, part: self.fetch_from(index, positions[part]))

    def fetch_from(self, index: int, positions: Positions) -> list[bytes]:
        if index not in self.fetching:
            if len(self.fetching) >= _OPEN_FILES:
                self.fetching.pop(next(iter(self.fetching))).close()
            self.fetching[index] = File(self.listing, index, self.context.files)
        file, size = self.fetching[index], self.size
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

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        if n * self.size < 1 << 20:
            return super().pick(n, wanted)
        passed = max(0, min(n, self.node.length - self.position))
        wanted = between(wanted, 0, passed)
        block = self.fetch(as_positions(wanted) + self.position) if wanted else []
        self.position += passed
        index = bisect_right(self.starts, self.position) - 1
        before = self.position - self.starts[index]
        self.go_to(index, self.header + before * self.size if before else None, before)
        if before:
            self.open()
        return block, passed

    def resume(self, saved: Saved, rules: Rules) -> None:
        super().resume(saved, rules)
        older = sum(self.listing.sizes[: saved.data["files"]])
        rules.findings.shifts += saved.data["files"] > 1 and older != saved.data["bytes"]
        before, now = saved.data.get("_samples"), self.node.data["_samples"]
        if before and before != now and saved.data["files"] == self.node.data["files"]:
            names = self.listing.names[:: -(-len(self.listing.names) // 16)]
            for name, old, new in zip(names, before, now, strict=True):
                if old != new:
                    text = f"the bytes of {quoted(name)} had the digest {old} and now have {new}"
                    text = f"{rules.name(self.node)} has other data: {text}"
                    rules.tolerate("data", text, ChangedFileError)

    def shutdown(self) -> None:
        while self.fetching:
            self.fetching.popitem()[1].close()
        super().shutdown()


def _partial(offset: int, found: int, size: int) -> str:
    return (
        f"offset {offset}: the last record has {found} of {size} bytes, so the file is cut short, "
        "or record_bytes or header_bytes is wrong"
    )
