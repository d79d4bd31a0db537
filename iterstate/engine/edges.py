"""Where the blocks begin and end that a block shuffle permutes, and a block shard deals out.

Such a block is a run of consecutive elements, such as a Parquet row group. It has nothing to do
with what one read returns, which blocks.py is about.
"""

from __future__ import annotations

from typing import Any, Final, Literal, TypeAlias

import numpy as np

from .blocks import Positions

ROW_GROUP: Final = "row_group"

BlockSize: TypeAlias = int | Literal["row_group"]  # What a user gives as `block`.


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

    def starts(self, numbers: Any) -> Any:
        """Return the position at which each block begins. The number `count` gives the length."""
        raise NotImplementedError

    def numbers(self, positions: Any) -> Any:
        """Return the block in which each position lies. The length gives `count`."""
        raise NotImplementedError

    def sizes(self, numbers: Any) -> Any:
        return self.starts(numbers + 1) - self.starts(numbers)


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


class _Listed(Blocks):
    def __init__(self, edges: Positions) -> None:
        self.edges, self.count, self.length = edges, len(edges) - 1, int(edges[-1])

    def starts(self, numbers: Any) -> Any:
        return self.edges.item(numbers) if isinstance(numbers, int) else self.edges[numbers]

    def numbers(self, positions: Any) -> Any:
        found = self.edges.searchsorted(positions, side="right") - 1
        return int(found) if isinstance(positions, int) else found
