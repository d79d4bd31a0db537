"""Rows that are held in columns, and making dicts or a batch of just those that are asked for."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol, TypeAlias

import numpy as np

from ....engine.blocks import LazyBlock, Positions, as_indices, as_positions, split
from ....engine.stacked import concatenated
from ....errors import DataError, quoted
from ..reader import Bad
from .columns import Column, arrow_indices, column_of

Indices: TypeAlias = Any  # A range, a list or an array of int64.

# A call of pyarrow pays only for this many rows. Fewer are made together with their neighbours.
MANY_ROWS = 16
CONVERSION_ERRORS = ValueError, OverflowError, NotImplementedError


class BadValueError(ValueError):
    """A row has a value that the format cannot give. The text says which."""


class RowSource(Protocol):
    """Rows that can be reached by their indices."""

    def __len__(self) -> int: ...

    @property
    def stacked_types(self) -> Any:
        """The names and types of the columns if `stack` takes them, and otherwise None."""

    def make(self, indices: Indices) -> list[Any]:
        """Return new dicts."""

    def stack(self, indices: Indices) -> dict[str, Any]:
        """Return these rows as a batch, for `LazyBlock.stack`."""


class Rows:
    """The rows of a record batch. `constants` are added to each, whose keys then follow `order`."""

    def __init__(self, batch: Any, constants: dict[str, Any], order: list[str] | None) -> None:
        self.batch, self.constants, self.order = batch, constants, order or []

    def __len__(self) -> int:
        return len(self.batch)

    def with_batch(self, batch: Any) -> "Rows":
        return Rows(batch, self.constants, self.order)

    @functools.cached_property
    def columns(self) -> dict[str, Column]:
        return dict(zip(self.batch.schema.names, map(column_of, self.batch.columns), strict=True))

    def make(self, indices: Indices) -> list[Any]:
        chosen = as_index(indices)
        values = {name: column.values(chosen) for name, column in self.columns.items()}
        if self.constants:
            values |= {name: [value] * len(indices) for name, value in self.constants.items()}
            values = {name: values[name] for name in self.order if name in values} | values
        if not values:
            return [{} for _ in indices]
        return _dict_maker(len(values))(*values, zip(*values.values(), strict=True))

    @functools.cached_property
    def stacked_types(self) -> Any:
        types = [(name, column.kind) for name, column in self.columns.items()]
        return types if not self.constants and all(kind for _, kind in types) else None

    @functools.cached_property
    def can_be_stacked(self) -> bool:
        """Whether all values are plain numbers or valid text, so that `stack` cannot fail."""
        return bool(self.stacked_types) and self.is_valid()

    def is_valid(self) -> bool:
        try:
            return not self.batch.validate(full=True)
        except ValueError:
            return False

    def stack(self, indices: Indices) -> dict[str, Any]:
        chosen = as_index(indices)
        return {name: column.stacked(chosen) for name, column in self.columns.items()}

    def fits(self, limit: int) -> bool:
        """Say whether all rows together take at most `limit` bytes. The first test is quicker."""
        return bool(self.batch.get_total_buffer_size() <= limit or self.batch.nbytes <= limit)

    def oversized(self, limit: int, start: int, stop: int) -> Iterator[int]:
        """Yield the indices from `start` to `stop` of the rows that are larger than `limit`."""
        if start < stop and self.batch.slice(start, stop - start).nbytes > limit:
            if (middle := (start + stop) // 2) == start:
                yield start
            else:
                yield from self.oversized(limit, start, middle)
                yield from self.oversized(limit, middle, stop)

    def only(self, indices: Positions) -> list["Rows"]:
        """Return a copy of some rows, which does not keep the memory of the others."""
        try:
            return [self.with_batch(self.batch.take(arrow_indices(indices)))]
        except NotImplementedError:
            return [self.with_batch(self.batch.slice(index, 1)) for index in indices.tolist()]


class Gathered:
    """The rows of several sources. `order` has the index of each among all of theirs, end to end.

    Each read takes its rows straight from the sources, so a shuffled order costs no second copy.
    """

    def __init__(self, sources: Sequence[RowSource], order: Positions) -> None:
        self.sources, self.order = sources, order
        self.starts = np.array([0, *accumulate(map(len, sources))])

    def __len__(self) -> int:
        return len(self.order)

    @functools.cached_property
    def stacked_types(self) -> Any:
        types = self.sources[0].stacked_types
        return types if types and all(one.stacked_types == types for one in self.sources) else None

    def make(self, indices: Indices) -> list[Any]:
        parts, places = self.split(indices)
        return concatenated([source.make(part) for source, part in parts], places)  # type: ignore[no-any-return]

    def stack(self, indices: Indices) -> dict[str, Any]:
        parts, places = self.split(indices)
        return concatenated([source.stack(part) for source, part in parts], places)  # type: ignore[no-any-return]

    def only(self, indices: Indices) -> "Gathered":
        """Return a copy of some rows, which does not keep the memory of the others."""
        (parts, places), sources = self.split(indices), list[RowSource]()
        for source, part in parts:
            sources += source.only(part) if isinstance(source, Rows) else [only(source, part)]
        return Gathered(sources, np.arange(len(indices)) if places is None else places)

    def split(self, indices: Indices) -> tuple[list[tuple[RowSource, Positions]], Positions | None]:
        """Return the rows that each source gives, and where among those each index is found."""
        rows = self.order[as_index(indices)]
        if len(self.sources) == 1 or not len(rows):
            return [(self.sources[0], rows)], None
        parts, places = split(self.starts, rows)
        return [(self.sources[number], part) for number, part in parts], places


def only(rows: RowSource, indices: Positions) -> RowSource:
    """Return some rows, as a copy if their source holds any memory."""
    if isinstance(rows, Rows):
        return Gathered(rows.only(indices), np.arange(len(indices)))
    copy = getattr(rows, "only", None)
    return copy(indices) if copy else Gathered([rows], indices)


def lazy_block(rows: RowSource, indices: Indices) -> LazyBlock:
    """Return some rows in a block that `batch` can cut from the columns."""

    def detach(some: Indices) -> LazyBlock:
        if 2 * len(some) >= len(rows):
            return lazy_block(rows, some)
        return lazy_block(only(rows, as_indices(some)), range(len(some)))

    return LazyBlock(indices, rows.make, rows.stack if rows.stacked_types else None, None, detach)


class Runs:
    """Makes rows up to `most` at a time, for a reader that asks for a few, each after the last."""

    def __init__(self, rows: RowSource, most: int) -> None:
        self.rows, self.most = rows, most
        self.ahead, self.made = range(0), list[Any]()  # Rows that were made early.

    def get(self, indices: Sequence[int], step: int = 1) -> list[Any]:
        """Return some rows. Every `step`-th row may be wanted next."""
        if not indices:
            return []
        first, ahead = indices[0], self.ahead
        if first not in ahead:
            if len(indices) >= min(MANY_ROWS, self.most):
                return self.rows.make(indices)
            ahead = range(first, len(self.rows), step)[: self.most]
            self.ahead, self.made = ahead, self.rows.make(ahead)
        if len(indices) == 1:
            return [self.made[ahead.index(first)]]
        if ahead.step == 1 and type(indices) is range:
            rows = self.made[first - ahead.start : indices.stop - ahead.start : indices.step]
            return rows if len(rows) == len(indices) else rows + self.get(indices[len(rows) :])
        if all(map(ahead.__contains__, indices)):
            return [self.made[ahead.index(index)] for index in indices]
        return self.rows.make(indices)


def make_one(rows: RowSource, index: int, path: str) -> Any:
    """Return a row of the file at `path`, or a `Bad` that says what is wrong with it."""
    try:
        return rows.make(range(index, index + 1))[0]
    except BadValueError as error:
        return Bad(str(error))
    except (UnicodeDecodeError, OverflowError) as error:
        return Bad(f"a value is invalid ({error})")
    except (ValueError, NotImplementedError) as error:  # Such as an unknown time zone.
        raise DataError(f"{quoted(path)} has values that cannot be converted: {error}")


def as_index(indices: Indices) -> Any:
    """Return an index for NumPy, which is a slice if the rows are consecutive."""
    if type(indices) is range and indices.step == 1:
        return slice(indices.start, indices.start + len(indices))
    chosen = indices if type(indices) is np.ndarray else as_positions(indices)
    if not (count := len(chosen)):
        return slice(0, 0)
    first = chosen.item(0)
    if chosen.item(-1) - first == count - 1 and (count < 3 or (np.diff(chosen) == 1).all()):
        return slice(first, first + count)
    return chosen


@functools.lru_cache(64)
def _dict_maker(count: int) -> Callable[..., list[Any]]:
    """Return a function that takes `count` keys and then tuples of values, and gives dicts.

    A dict display is two or three times as quick as `dict(zip(keys, values))`.
    """
    keys, values = (", ".join(f"{letter}{n}" for n in range(count)) for letter in "kv")
    items = ", ".join(f"k{n}: v{n}" for n in range(count))
    return eval(f"lambda {keys}, rows: [{{{items}}} for {values}, in rows]")  # type: ignore[no-any-return]
