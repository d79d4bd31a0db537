"""Where documents lie in a token file, looked up in its index for many at once."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ...engine.blocks import Positions
from .layouts import Column, Layout

PAGE_BYTES = 4096
# Gives the pages of an index that have these sorted numbers, joined. The last is filled with zeros.
ReadPages: TypeAlias = Callable[[list[int]], bytes]

_AT_ONCE = 2048  # Each entry may need a page of its own, so this bounds the memory.


def document_spans(
    read_pages: ReadPages, layout: Layout, numbers: Positions
) -> tuple[Positions, Positions, Any]:
    """Return the offsets and sizes in bytes of some documents, and whether each entry is sound."""
    look_up = _datatrove if len(layout.columns) == 1 else _megatron
    parts = [
        look_up(read_pages, layout, numbers[at : at + _AT_ONCE])
        for at in range(0, len(numbers), _AT_ONCE)
    ]
    starts, stops, is_sound = map(np.concatenate, zip(*parts, strict=True))
    return starts, stops - starts, is_sound


def _datatrove(read_pages: ReadPages, layout: Layout, numbers: Positions) -> tuple[Any, Any, Any]:
    start, stop = _take(read_pages, layout.columns[0], np.stack([numbers - 1, numbers]), 0)
    is_sound = (start >= 0) & (start <= stop) & (stop <= layout.tokens)
    return start * layout.dtype.itemsize, stop * layout.dtype.itemsize, is_sound


def _megatron(read_pages: ReadPages, layout: Layout, numbers: Positions) -> tuple[Any, Any, Any]:
    """A document is a run of sequences. Each has a length in tokens, and a pointer in bytes."""
    (lengths, pointers, documents), width = layout.columns, layout.dtype.itemsize
    size = layout.tokens * width
    first, end = bounds = _take(read_pages, documents, np.stack([numbers, numbers + 1]), 0)
    start, stop = _take(read_pages, pointers, bounds, size)
    is_sound = (first >= 0) & (first <= end) & (end <= lengths.length)
    is_sound &= (start >= 0) & (start <= stop) & (stop <= size) & (start % width == 0)
    counts = np.where(is_sound, end - first, 0)
    ends = np.cumsum(counts)
    sequences = np.repeat(end - ends, counts) + np.arange(ends[-1])
    totals = np.concatenate([[0], np.cumsum(_take(read_pages, lengths, sequences, 0))])
    return start, stop, is_sound & (stop - start == (totals[ends] - totals[ends - counts]) * width)


def _take(read_pages: ReadPages, column: Column, indices: Any, outside: int) -> Any:
    """Return entries of a column as int64, with `outside` where an index is not in it."""
    dtype, out = np.dtype(f"<{column.code}"), np.full(indices.shape, outside, np.int64)
    is_inside = (indices >= 0) & (indices < column.length)
    if len(offsets := column.offset + indices[is_inside] * dtype.itemsize):
        # An entry may end on the next page, which then follows its first page in `data` too.
        first_pages = offsets // PAGE_BYTES
        pages = np.union1d(first_pages, (offsets + dtype.itemsize - 1) // PAGE_BYTES)
        data = np.frombuffer(read_pages(pages.tolist()), np.uint8)
        at = np.searchsorted(pages, first_pages) * PAGE_BYTES + offsets % PAGE_BYTES
        out[is_inside] = data[at[:, None] + np.arange(dtype.itemsize)].view(dtype)[:, 0]
    return out
