"""Where the blocks begin and end that a block shuffle permutes, and a block shard deals out.

Such a block is a run of consecutive elements, such as a Parquet row group. It has nothing to do
with what one read returns, which blocks.py is about.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, Final, Literal, TypeAlias

import numpy as np
import xxhash

from .blocks import Positions
from .draws import Permutation

ROW_GROUP: Final = "row_group"

BlockSize: TypeAlias = int | Literal["row_group"]  # What a user gives as `block`.

# Lanes permute the same blocks in the same way, and share the result while any of them uses it.
_permuted: weakref.WeakValueDictionary[Any, Blocks] = weakref.WeakValueDictionary()


class Blocks:
    """A cut of `length` elements into `count` blocks, of which none is empty.

    `starts` and `numbers` take an array of int64 or one integer, and return the same.
    """

    count: int
    length: int

    @staticmethod
    def regular(length: int, size: int) -> Blocks:
        """Return blocks of `size` elements, of which the last may be short."""
        return _Regular(length, size, length // size)

    @staticmethod
    def from_sizes(sizes: Any) -> Blocks:
        return _Listed(np.append(0, np.cumsum(sizes, dtype=np.int64)))

    @staticmethod
    def of_passes(of_pass: Callable[[int], Blocks], count: int) -> Blocks:
        """Join the blocks of `count` passes, which all have as many blocks and elements."""
        return _Passes(of_pass, count) if count and of_pass(0).count else Blocks.from_sizes([])

    def starts(self, numbers: Any) -> Any:
        """Return the position at which each block begins. The number `count` gives the length."""
        raise NotImplementedError

    def numbers(self, positions: Any) -> Any:
        """Return the block in which each position lies. The length gives `count`."""
        raise NotImplementedError

    def sizes(self, numbers: Any) -> Any:
        return self.starts(numbers + 1) - self.starts(numbers)

    def sizes_from(self, position: int, limit: int) -> Positions:
        """Return the sizes of up to `limit` blocks, of which the first is cut at `position`."""
        first = self.numbers(min(position, self.length))
        edges = self.starts(np.arange(first, min(first + limit, self.count) + 1))
        edges[0] = position
        return np.asarray(edges[1:] - edges[:-1])

    def permuted(self, order: Permutation) -> Blocks:
        """Return the blocks in the order in which `order` lists their numbers."""
        return Blocks.from_sizes(self.sizes(order[np.arange(self.count)]))

    def every(self, index: int, count: int) -> Blocks:
        """Return the blocks with the numbers `index`, `index + count` and so on."""
        return Blocks.from_sizes(self.sizes(np.arange(index, self.count, count)))

    def head(self, length: int) -> Blocks:
        """Return the blocks of the first `length` elements."""
        return _Head(self, length) if length else Blocks.from_sizes([])

    @functools.cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.starts(np.arange(self.count + 1)).tobytes())


class _Regular(Blocks):
    """Block number `short` has what remains of the length, if anything does. No list is held."""

    def __init__(self, length: int, size: int, short: int) -> None:
        self.length, self.size, self.short = length, size, short
        self.count, self.missing = -(-length // size), -length % size

    def starts(self, numbers: Any) -> Any:
        return numbers * self.size - (numbers > self.short) * self.missing

    def numbers(self, positions: Any) -> Any:
        is_after = positions >= (self.short + 1) * self.size - self.missing
        return (positions + is_after * self.missing) // self.size

    def permuted(self, order: Permutation) -> Blocks:
        return _Regular(self.length, self.size, order.index(self.short)) if self.missing else self

    def every(self, index: int, count: int) -> Blocks:
        length = len(range(index, self.count, count)) * self.size
        if self.missing and self.short % count == index:
            return _Regular(length - self.missing, self.size, self.short // count)
        return Blocks.regular(length, self.size)


class _Listed(Blocks):
    def __init__(self, edges: Positions) -> None:
        self.edges, self.count, self.length = edges, len(edges) - 1, int(edges[-1])

    def starts(self, numbers: Any) -> Any:
        return self.edges.item(numbers) if isinstance(numbers, int) else self.edges[numbers]

    def numbers(self, positions: Any) -> Any:
        found = self.edges.searchsorted(positions, side="right") - 1
        return int(found) if isinstance(positions, int) else found

    def permuted(self, order: Permutation) -> Blocks:
        if (found := _permuted.get(key := (self.digest, order.key))) is None:
            found = _permuted[key] = super().permuted(order)
        return found


class _Head(Blocks):
    def __init__(self, whole: Blocks, length: int) -> None:
        self.whole, self.length, self.count = whole, length, whole.numbers(length - 1) + 1

    def starts(self, numbers: Any) -> Any:
        found = np.minimum(self.whole.starts(numbers), self.length)
        return int(found) if isinstance(numbers, int) else found

    def numbers(self, positions: Any) -> Any:
        found = np.where(positions < self.length, self.whole.numbers(positions), self.count)
        return int(found) if isinstance(positions, int) else found


class _Passes(Blocks):
    def __init__(self, of_pass: Callable[[int], Blocks], passes: int) -> None:
        self.of_pass, self.first, self.passes = of_pass, of_pass(0), passes
        self.count, self.length = passes * self.first.count, passes * self.first.length

    def starts(self, numbers: Any) -> Any:
        passes, inside = np.divmod(np.atleast_1d(numbers), self.first.count)
        found = passes * self.first.length + self._look_up("starts", passes, inside)
        return int(found[0]) if isinstance(numbers, int) else found

    def numbers(self, positions: Any) -> Any:
        passes, inside = np.divmod(np.atleast_1d(positions), self.first.length)
        found = passes * self.first.count + self._look_up("numbers", passes, inside)
        return int(found[0]) if isinstance(positions, int) else found

    def _look_up(self, method: str, passes: Positions, inside: Positions) -> Positions:
        out, order = np.zeros_like(inside), np.argsort(passes, kind="stable")
        for part in np.split(order, np.flatnonzero(np.diff(passes[order])) + 1):
            if len(part) and (number := int(passes[part[0]])) < self.passes:
                out[part] = getattr(self.of_pass(number), method)(inside[part])
        return out
