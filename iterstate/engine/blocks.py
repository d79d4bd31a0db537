"""Blocks of elements, and the arithmetic of offsets into them.

A block is what one read returns: a list, or a LazyBlock.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Positions: TypeAlias = NDArray[np.int64]
Block: TypeAlias = Sequence[Any]
Offsets: TypeAlias = Sequence[int]  # They ascend, and count from where the stage stands.

Make: TypeAlias = Callable[[Any], Iterable[Any]]


class LazyBlock(Sequence[Any]):
    """Elements that are made only when they are needed, from cheap items that stand for them.

    The items may be row numbers, unparsed lines, or the inputs of a function. A stage gets a lazy
    block as it is only if it sets `takes_lazy_blocks`. Any other gets a list.

    Args:
        items: One item for each element.
        make: Turns some of the items into new elements.
        stack: Turns the items into one batch without making each element. `batch` uses it.
        save_after: For `Stage.read_available`. From a count of elements, it gives a tuple of the
            stage's state after that many, and then its upstream's snapshot, if it has an upstream.

    Example:
        >>> from iterstate.engine import LazyBlock
        >>> block = LazyBlock(["1", "2", "oops"], lambda lines: map(int, lines))
        >>> len(block), list(block[:2])
        (3, [1, 2])
    """

    __slots__ = ("items", "make", "save_after", "stack")

    def __init__(self, items: Any, make: Make, stack: Any = None, save_after: Any = None) -> None:
        self.items, self.make, self.stack, self.save_after = items, make, stack, save_after

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.make(self.items))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyBlock(self.items[index], self.make, self.stack)
        index = range(len(self))[index]
        return next(iter(self.make(self.items[index : index + 1])))


class Pattern(NamedTuple):
    """Offsets without end: `width` in a row from `start`, and again after each `period`."""

    start: int
    width: int
    period: int

    def has(self, offset: int) -> bool:
        return (offset - self.start) % self.period < self.width

    def shifted(self, by: int) -> "Pattern":
        return self._replace(start=self.start + by)


class Patterned(list[int]):
    """Offsets within a pattern that later ones will probably keep to, as a range's step says."""

    def __init__(self, offsets: Iterable[int], pattern: Pattern) -> None:
        super().__init__(offsets)
        self.pattern = pattern


def pattern_of(offsets: Offsets) -> Pattern | None:
    if isinstance(offsets, range) and offsets.step > 1:
        return Pattern(offsets.start, 1, offsets.step)
    return offsets.pattern if isinstance(offsets, Patterned) else None


def between(offsets: Offsets, start: int, stop: int) -> Offsets:
    part = offsets[bisect_left(offsets, start) : bisect_left(offsets, stop)]
    return Patterned(part, offsets.pattern) if type(offsets) is Patterned else part


def grouped(offsets: Offsets, size: int) -> Offsets:
    """The offsets of the elements in the groups of `size` that are at `offsets`."""
    members = [offset for i in offsets for offset in range(i * size, (i + 1) * size)]
    pattern = pattern_of(offsets)
    return Patterned(members, Pattern(*(x * size for x in pattern))) if pattern else members


def scaled(offsets: Offsets, factor: int, shift: int) -> Offsets:
    """Each offset times `factor`, plus `shift`. A range stays a range."""
    if isinstance(offsets, range):
        start, stop = offsets.start * factor + shift, offsets.stop * factor + shift
        return range(start, stop, offsets.step * factor)
    moved = [offset * factor + shift for offset in offsets]
    if type(offsets) is not Patterned:
        return moved
    start, width, period = offsets.pattern
    pattern = Pattern(start * factor + shift, (width - 1) * factor + 1, period * factor)
    return Patterned(moved, pattern)


def shifted(offsets: Offsets, start: int, stop: int) -> Offsets:
    """The offsets from `start` to `stop`, counted from `start`."""
    return scaled(between(offsets, start, stop), 1, -start)


def as_positions(offsets: Offsets) -> Positions:
    if isinstance(offsets, range):
        return np.arange(offsets.start, offsets.stop, offsets.step, dtype=np.int64)
    return np.array(offsets, np.int64)


def gather(groups: Positions, read_group: Callable[[int, Any], Block]) -> Block:
    """Collect elements from several places. `read_group(group, indices)` reads from one of them."""
    found = np.unique(groups).tolist()
    if len(found) == 1:
        return read_group(found[0], slice(None))
    out: list[Any] = [None] * len(groups)
    for group in found:
        indices = np.flatnonzero(groups == group)
        for index, element in zip(indices.tolist(), read_group(group, indices), strict=True):
            out[index] = element
    return out
