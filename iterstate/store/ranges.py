"""Reading some entries of a stored document, without fetching the frames of the others.

A table of the frames says where each one is. docs/reference/format.md describes it.
"""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from ..errors import CorruptError
from . import frames
from .frames import HEADER, Entries, Frame
from .storage import Folder

_CHECKSUM_BYTES = 8
_ROW = struct.Struct("<II8s")  # A frame's stored size, unpacked size and checksum.


class _Place(NamedTuple):
    file: str
    start: int
    end: int
    unpacked: int
    checksum: bytes


def join_ranges(ranges: Iterable[range], gap: int = 0) -> list[range]:
    """Sort ranges, and join those that are at most `gap` apart, so that they take one request."""
    joined: list[range] = []
    for one in sorted(filter(None, ranges), key=lambda one: one.start):
        if joined and one.start - joined[-1].stop <= gap:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, one.stop))
        else:
            joined.append(one)
    return joined


def table_row(frame: Frame) -> bytes:
    return _ROW.pack(*HEADER.unpack(frame.header)[-2:], frame.checksum)


def scan(store: Folder, files: dict[str, int]) -> bytes:
    """Make the table of a document that has none, from the headers of its frames.

    They are not verified here, but `read` fails unless their sizes add up to those in the index.
    """
    table = bytearray()
    for file, size in files.items():
        _check_size(store, file, size)
        header, end = store.get(file, 0, HEADER.size), 0
        while end < size:
            if len(header) != HEADER.size or not header.startswith(frames.MAGIC):
                raise CorruptError("it has bytes that iterstate did not write")
            *_, stored, unpacked = HEADER.unpack(header)
            end += HEADER.size + stored + _CHECKSUM_BYTES
            if end > size:
                raise CorruptError("it is cut short")
            joint = store.get(file, end - _CHECKSUM_BYTES, _CHECKSUM_BYTES + HEADER.size)
            table += _ROW.pack(stored, unpacked, joint[:_CHECKSUM_BYTES])
            header = joint[_CHECKSUM_BYTES:]
    return bytes(table)


def read(store: Folder, files: dict[str, int], table: bytes, only: Iterable[str]) -> Entries:
    """Like `frames.read`, for the document in `files`, whose values are their sizes."""
    places = list(_places(files, table))
    starts = list(accumulate((place.unpacked for place in places), initial=0))
    file_ends = {place.file: end for end, place in enumerate(places, 1)}
    # For each frame that is needed, where its run of such frames ends. Until the index is read,
    # every frame is needed, and is fetched alone.
    run_ends = {at: at + 1 for at in range(len(places))}

    def frames_of(span: range) -> range:
        return range(bisect_right(starts, span.start) - 1, bisect_left(starts, span.stop))

    def plan(spans: list[range]) -> None:
        nonlocal run_ends
        runs = join_ranges(map(frames_of, filter(None, spans)))
        run_ends = {at: run.stop for run in runs for at in run}

    def chunks() -> Iterator[Any]:
        at, checked = 0, set()
        while at < len(places):
            first, end = places[at], at + 1
            if at not in run_ends:
                yield range(first.unpacked)  # It has the length of the payload, and can be sliced.
            else:
                end = min(run_ends[at], file_ends[first.file])
                if first.file not in checked:
                    _check_size(store, first.file, files[first.file])
                    checked.add(first.file)
                last = places[end - 1]
                data = store.get(first.file, first.start, last.end - first.start)
                if not data.endswith(last.checksum):
                    raise CorruptError("its checksum is not the one in the manifest")
                seed = int.from_bytes(places[at - 1].checksum, "little") if at else 0
                yield from frames.payloads([data], seed)
            at = end

    return frames.assemble(chunks(), sum(files.values()), only, plan)


def _places(files: dict[str, int], table: bytes) -> Iterator[_Place]:
    rows = _ROW.iter_unpack(table[: len(table) - len(table) % _ROW.size])
    for file, size in files.items():
        end = 0
        while end < size and (row := next(rows, None)):
            start, end = end, end + HEADER.size + row[0] + _CHECKSUM_BYTES
            yield _Place(file, start, end, *row[1:])
        if end != size:
            raise CorruptError("its frames do not add up to its files")


def _check_size(store: Folder, file: str, size: int) -> None:
    if (found := store.size(file)) != size:
        raise CorruptError(f"file {file.rpartition('.')[2]} has {found} of its {size} bytes")
