"""The integers that stand for records.

An id is `record << SHIFT | piece << 2 | flags`. `record` is an address, of which each file gets
more as it is read. `piece` tells apart the elements that share one reading of a record, as the
outputs of a `flat_map` do. A negative id is a tag: it names a source of a mix, or an `Unknown`.

An origin is an id, or a list or tuple of origins.
"""

import contextlib
from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ...engine.blocks import Positions
from ...engine.stage import Origin

LATER_PASS, DRAWN = 1, 2  # The flags, for what a `repeat` or a `sample` brings again on purpose.
FLAGS, PIECE_SHIFT, SHIFT = 3, 2, 10
UNNUMBERED = 255  # A piece that cannot be told from others. It shows only that its record came.
PIECE = UNNUMBERED << PIECE_SHIFT
MOST_RECORDS = 1 << 63 - SHIFT

Ids: TypeAlias = "array[int]"


def flatten(origin: Origin, into: Ids) -> Ids:
    """Append all ids of an origin."""
    if type(origin) is int:
        into.append(origin)
        return into
    if type(origin) is array:
        into += origin
        return into
    if type(origin) is list and origin and type(origin[0]) is int:
        with contextlib.suppress(TypeError):  # It appends all or nothing.
            into.fromlist(origin)
            return into
    for part in origin:
        if type(part) is int:
            into.append(part)
        else:
            flatten(part, into)
    return into


def ids_of(origin: Origin) -> Ids:
    return flatten(origin, array("q"))


class RecordSet:
    """A file, or a source in memory. Its addresses lie in extents, which are added on demand."""

    __slots__ = ("addresses", "bounds", "index", "is_file", "name", "numbering", "path", "size")

    def __init__(self, numbering: "Numbering", name: str, path: str | None) -> None:
        self.numbering, self.name, self.path, self.is_file = numbering, name, path, bool(path)
        self.index = len(numbering.sets)
        self.size: int | None = None  # How many records it has, once that is known.
        self.bounds = [0]  # The first number of each extent, and then the end of the last.
        self.addresses: list[int] = []  # The first address of each extent.

    def set_size(self, size: int) -> None:
        self.size = max(size, self.size or 0)

    def reserve(self, stop: int) -> None:
        """Give addresses to the records before `stop`, and to some more if it keeps growing."""
        if stop > (start := self.bounds[-1]):
            self.bounds.append(stop := max(stop, start + start // 8))
            self.addresses.append(self.numbering.add_extent(self, start, stop - start))

    def runs(self, start: int, stop: int, marks: int = 0) -> Iterator[range]:
        """Yield the ids of the records from `start` to `stop`. `marks` are their lowest bits."""
        self.reserve(stop)
        while start < stop:
            extent = bisect_right(self.bounds, start) - 1
            count = min(stop, self.bounds[extent + 1]) - start
            first = self.addresses[extent] + start - self.bounds[extent]
            yield range(first << SHIFT | marks, first + count << SHIFT | marks, 1 << SHIFT)
            start += count


class Numbering:
    """All the record sets and tags of one audit."""

    def __init__(self) -> None:
        self.sets: list[RecordSet] = []
        self.by_key: dict[Hashable, RecordSet] = {}
        self.size = 0  # How many addresses have been given out.
        # For each extent: its first address, its record set, and its first number there.
        self.starts, self.owners, self.firsts = array("q"), array("q"), array("q")
        self.tags: dict[Any, int] = {}

    def record_set(self, key: Hashable, name: str, path: str | None = None) -> RecordSet:
        if key not in self.by_key:
            self.by_key[key] = RecordSet(self, name, path)
            self.sets.append(self.by_key[key])
        return self.by_key[key]

    def add_extent(self, owner: RecordSet, first: int, count: int) -> int:
        self.starts.append(address := self.size)
        self.owners.append(owner.index)
        self.firsts.append(first)
        self.size += count
        return address

    def tag(self, meaning: Hashable) -> int:
        return self.tags.setdefault(meaning, -1 - len(self.tags))

    def locate(self, records: Positions) -> tuple[Positions, Positions]:
        """Return the index of the record set of each address, and the record's number in it."""
        starts = np.array(self.starts)
        extents = starts.searchsorted(records, "right") - 1
        numbers = records - starts[extents] + np.array(self.firsts)[extents]
        return np.array(self.owners)[extents], numbers

    def count_by_set(self, parts: Iterator[Positions]) -> Positions:
        """Count addresses, which come in ascending parts, for each record set."""
        edges, counts = np.array([*self.starts, self.size]), np.zeros(len(self.starts), np.int64)
        for part in parts:
            counts += np.diff(part.searchsorted(edges))
        totals = np.zeros(len(self.sets), np.int64)
        np.add.at(totals, np.array(self.owners), counts)
        return totals
