"""Reading some entries of a stored document, without fetching the frames of the others.

A table of the frames says where each one is. docs/format.md describes it.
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
    needed: set[int] | None = None  # Until the index is read, every frame is.

    def plan(spans: list[range]) -> None:
        nonlocal needed
        needed = set()
        for span in filter(None, spans):
            first = bisect_right(starts, span.start) - 1
            needed.update(range(first, bisect_left(starts, span.stop)))

    def chunks() -> Iterator[Any]:
        at, checked = 0, set()
        while at < len(places):
            first, end = places[at], at + 1
            if needed is not None and at not in needed:
                yield range(first.unpacked)  # It has the length of the payload, and can be sliced.
            else:
                while needed and end in needed and end < len(places) and places[end].start:
                    end += 1  # Neighbours in one file take one request.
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
