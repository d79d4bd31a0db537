"""Blocks of elements, and the arithmetic of offsets into them.

A block is what one read returns: a list, or a LazyBlock.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .stacked import concatenated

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
        stack: Turns the items into one batch without making each element. `batch` uses it,
            and makes the elements after all if it returns None.
        save_after: For `Stage.read_available`. From a count of elements, it gives a tuple of the
            stage's state after that many, and then its upstream's snapshot, if it has an upstream.
        detach: Turns some of the items into a lazy block that stays valid as its source reads on,
            and keeps little else in memory. Only such blocks stay lazy when they are joined.

    Example:
        >>> from iterstate.engine import LazyBlock
        >>> block = LazyBlock(["1", "2", "oops"], lambda lines: map(int, lines))
        >>> len(block), list(block[:2])
        (3, [1, 2])
    """

    __slots__ = ("detach", "items", "make", "save_after", "stack")

    def __init__(
        self, items: Any, make: Make, stack: Any = None, save_after: Any = None, detach: Any = None
    ) -> None:
        self.items, self.make, self.stack, self.save_after = items, make, stack, save_after
        self.detach = detach

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.make(self.items))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyBlock(self.items[index], self.make, self.stack, None, self.detach)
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


def as_indices(items: Any) -> Positions:
    """The items of a lazy block as an array, where they are whole numbers."""
    return items if type(items) is np.ndarray else as_positions(items)


def detached(block: Block) -> Block:
    """The block in a form that may be kept for `join` while its source reads on."""
    if type(block) is LazyBlock and block.stack and block.detach and len(block):
        return block.detach(block.items)  # type: ignore[no-any-return]
    return block if type(block) is list else list(block)


def join(blocks: Sequence[Block], order: Positions | None = None) -> Block:
    """Return one block of several, which is lazy if they all are and can be stacked.

    All but the last have to be `detached` before the next is read. With `order`, the result has
    the elements at those indices among all.
    """
    blocks = [block for block in blocks if len(block)]
    if len(blocks) == 1 and order is None:
        return blocks[0]
    lazy = [one for one in blocks if type(one) is LazyBlock and one.stack and one.detach]
    if not lazy or len(lazy) < len(blocks):
        return _in_order(list(chain.from_iterable(blocks)), order)
    joined = _Joined(lazy)
    return joined.block(range(joined.starts[-1]) if order is None else order)


def gather(groups: Positions, read_group: Callable[[int, Any], Block]) -> Block:
    """Collect elements from several places. `read_group(group, indices)` reads from one of them."""
    found = np.unique(groups).tolist()
    if len(found) == 1:
        return read_group(found[0], slice(None))
    order, blocks, start = np.empty(len(groups), np.int64), list[Block](), 0
    for group in found:
        indices = np.flatnonzero(groups == group)
        order[indices] = np.arange(start, start := start + len(indices))
        blocks.append(detached(read_group(group, indices)))
    return join(blocks, order)


def split(starts: Positions, indices: Positions) -> tuple[list[tuple[int, Positions]], Any]:
    """Sort indices into the parts that begin at `starts`.

    Returns:
        The number of each part that has some, with the indices counted from its start. Then the
        order that puts those back as they were given, or None if they are so already.
    """
    numbers, order = starts.searchsorted(indices, "right") - 1, None
    indices = indices - starts[numbers]
    if (numbers[1:] < numbers[:-1]).any():
        small = numbers.astype(np.min_scalar_type(len(starts)))  # NumPy sorts these by radix.
        by_part, order = np.argsort(small, kind="stable"), np.empty_like(indices)
        numbers, indices = numbers[by_part], indices[by_part]
        order[by_part] = np.arange(len(indices))
    edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(indices)]
    return [(numbers.item(a), indices[a:b]) for a, b in pairwise(edges) if a < b], order


class _Joined:
    """Lazy blocks end to end. Its items are indices among all their elements."""

    def __init__(self, blocks: list[LazyBlock]) -> None:
        self.blocks, self.starts = blocks, [0, *accumulate(map(len, blocks))]

    def block(self, items: Any) -> LazyBlock:
        return LazyBlock(items, self.make, self.stack, None, self.detach)

    def parts(self, items: Any) -> tuple[list[LazyBlock], Positions | None]:
        if type(items) is range and items == range(self.starts[-1]):
            return self.blocks, None
        found, order = split(np.array(self.starts), as_indices(items))
        return [_chosen(self.blocks[number], indices) for number, indices in found], order

    def make(self, items: Any) -> list[Any]:
        parts, order = self.parts(items)
        return _in_order(list(chain.from_iterable(parts)), order)

    def stack(self, items: Any) -> Any:
        parts, order = self.parts(items)
        return concatenated([part.stack(part.items) for part in parts], order)

    def detach(self, items: Any) -> Block:
        parts, order = self.parts(items)
        return join(list(map(detached, parts)), order)


def _chosen(block: LazyBlock, indices: Positions) -> LazyBlock:
    items = block.items
    if type(items) is range:
        items = indices * items.step + items.start
    else:
        items = items[indices] if type(items) is np.ndarray else _in_order(items, indices)
    return LazyBlock(items, block.make, block.stack, None, block.detach)


def _in_order(elements: list[Any], order: Positions | None) -> list[Any]:
    return elements if order is None else list(map(elements.__getitem__, order.tolist()))
