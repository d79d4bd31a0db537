"""Counter-based randomness: draw `i` is a function of a key and `i`, so there is no state to save.

Everything here is integer or IEEE arithmetic, and is frozen: a seed keeps its order for ever.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .blocks import Positions

Key: TypeAlias = tuple[int, int]

_SORT_UP_TO = 4096  # A Feistel network is measurably uneven on very few elements.
_TABLES_UP_TO = 1 << 28  # The hashes are looked up, which changes only the speed.
_ROUNDS = 6
_BLOCK = 512
_STEP, _M1, _M2 = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def make_key(*path: object) -> Key:
    """Hash a path of ints, strings and tuples of them."""
    import hashlib  # It loads OpenSSL, which `import iterstate` need not wait for.

    digest = hashlib.blake2b(ascii(path).encode(), digest_size=16).digest()
    return int.from_bytes(digest[:8], "little"), int.from_bytes(digest[8:], "little")


def _scramble(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, in place."""
    z ^= z >> np.uint64(30)
    z *= _M1
    z ^= z >> np.uint64(27)
    z *= _M2
    z ^= z >> np.uint64(31)
    return z


def words(key: Key, counters: Any) -> NDArray[np.uint64]:
    """One 64-bit word for each counter. Different counters give different words."""
    first = _scramble(np.asarray(counters, np.uint64) * _STEP + np.uint64(key[0]))
    return _scramble(first ^ np.uint64(key[1]))


def uniform(key: Key, start: int, stop: int) -> NDArray[np.float64]:
    """Draws `start` to `stop`, in [0, 1)."""
    return (words(key, np.arange(start, stop)) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def below(key: Key, start: int, stop: int, size: int) -> Positions:
    """Draws `start` to `stop`, in `range(size)`."""
    return (uniform(key, start, stop) * size).astype(np.int64)


class Draws:
    """`uniform`, or `below` if there is a size, as tuples, and computed a block at a time."""

    def __init__(self, key: Key, size: int | None = None) -> None:
        self.key, self.size = key, size
        # Snapshots keep these, and the garbage collector stops tracking a tuple of numbers.
        self.block: tuple[int, tuple[Any, ...]] = (0, ())

    def take(self, start: int, count: int) -> tuple[Any, ...]:
        first, values = self.block
        if start < first or start + count > first + len(values):
            stop = start + max(count, min(max(start, _BLOCK // 8), 8 * _BLOCK))
            key, size = self.key, self.size
            drawn = uniform(key, start, stop) if size is None else below(key, start, stop, size)
            first, values = self.block = start, tuple(drawn.tolist())
        return values[start - first : start - first + count]


class Permutation:
    """A shuffled `range(length)` that is looked up by position, in bounded memory.

    A short one sorts hashed keys. A long one lays the positions out in a near square, and a Feistel
    network moves each one in turn by a hash of its column and by a hash of its row.
    """

    def __init__(self, key: Key, length: int) -> None:
        self.key, self.length = key, length
        self.sorted = np.argsort(words(key, np.arange(length))) if length <= _SORT_UP_TO else None
        self.bits = length.bit_length() // 2
        self.sides = (-(-length >> self.bits), 1 << self.bits)  # How many rows, and columns.
        self.tables: list[Positions] = []
        if _SORT_UP_TO < length <= _TABLES_UP_TO:
            turns = range(_ROUNDS)
            self.tables = [self._shift(t, np.arange(self.sides[1 - t % 2])) for t in turns]

    def __getitem__(self, positions: Positions) -> Positions:
        if self.sorted is not None:
            return np.asarray(self.sorted[positions], np.int64)
        if len(positions) <= 8 and self.tables:  # NumPy's overhead would be most of the time.
            return np.array(list(map(self._look_up, positions.tolist())), np.int64)
        values = self._encrypt(positions)
        outside = np.flatnonzero(values >= self.length)
        while len(outside):  # The last row is not full: walk on until back in range.
            values[outside] = again = self._encrypt(values[outside])
            outside = outside[again >= self.length]
        return values

    def index(self, value: int) -> int:
        """Return the position at which `value` is found."""
        if self.sorted is not None:
            return int(np.flatnonzero(self.sorted == value)[0])
        rows, columns = np.array([value >> self.bits]), np.array([value & self.sides[1] - 1])
        while True:
            for turn in reversed(range(0, _ROUNDS, 2)):
                columns ^= self._shift(turn + 1, rows)
                rows = (rows - self._shift(turn, columns)) % self.sides[0]
            if (position := int(rows[0]) << self.bits | int(columns[0])) < self.length:
                return position

    def _look_up(self, value: int) -> int:
        """What `_encrypt`, and the walk back into range, do to one position."""
        a, b, c, d, e, f = self.tables
        height, bits = self.sides[0], self.bits
        row, column = value >> bits, value & self.sides[1] - 1
        while True:
            column ^= b.item(row := (row + a.item(column)) % height)
            column ^= d.item(row := (row + c.item(column)) % height)
            column ^= f.item(row := (row + e.item(column)) % height)
            if (value := row << bits | column) < self.length:
                return value

    def _shift(self, turn: int, values: Positions) -> Positions:
        if self.tables:
            return self.tables[turn].take(values)
        hashed = words(self.key, values * _ROUNDS + turn) % np.uint64(self.sides[turn % 2])
        return hashed.astype(np.int64)

    def _encrypt(self, values: Positions) -> Positions:
        rows, columns = values >> self.bits, values & self.sides[1] - 1
        unsigned, height = rows.view(np.uint64), np.uint64(self.sides[0])
        for turn in range(0, _ROUNDS, 2):
            rows += self._shift(turn, columns)
            np.minimum(unsigned, unsigned - height, out=unsigned)  # Modulo, without a division.
            columns ^= self._shift(turn + 1, rows)
        return rows << self.bits | columns


def generator(key: Key, counter: int) -> "np.random.Generator":
    """A NumPy Generator for one counter."""
    entropy = np.array([key[0], key[1], counter], "<u8").view("<u4")
    return np.random.Generator(np.random.PCG64(entropy))
