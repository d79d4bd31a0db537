"""Cutting one local token file into windows or documents. Each element is a copy.

A view gives the arrays in a file, through a memory map or through ranged reads.
"""

import contextlib
import mmap
import os
import struct
import weakref
from typing import Any

import numpy as np

from ...engine.blocks import Positions
from ...errors import DataError, MissingFileError, quoted
from ..files.access.base import Stamp
from ..files.file import File
from .layouts import Column, Layout

# Each map holds a descriptor, so all the stages of a process share a few. A file that gets none is
# opened for each read, which in a full shuffle is quicker than to map the files in turn.
MAX_MAPS = 64
_maps = weakref.WeakValueDictionary[Any, mmap.mmap]()

_PAGE_BYTES = 8192
_MAX_PAGES = 32


class View:
    """The arrays in one file. `memory` is its map, or None if it is read by ranges.

    The map ends when the last array that refers to it is freed, so none may be handed out.
    """

    def __init__(self, file: File) -> None:
        key = file.location, file.stamp
        memory = _maps.get(key)
        if memory is None and len(_maps) < MAX_MAPS:
            # An empty file cannot be mapped, nor can any on some file systems. If the cause is that
            # the file has changed, the first ranged read reports it.
            with contextlib.suppress(OSError, ValueError), open(file.location, "rb", 0) as opened:
                memory = _maps[key] = mmap.mmap(opened.fileno(), file.size, access=mmap.ACCESS_READ)
        self.file, self.memory = file, memory
        if memory is not None:
            file.close()

    def check(self) -> None:
        """Raise if the file has changed. To touch a page that was cut off would be a SIGBUS."""
        if self.memory is None:  # `File` checks each ranged read.
            return
        try:
            status = os.stat(self.file.location)
        except FileNotFoundError:
            raise MissingFileError(f"{quoted(self.file.path)} is gone") from None
        if (stamp := (status.st_size, status.st_mtime_ns)) != self.file.stamp:
            self.file.check(Stamp(*stamp))

    def tokens(self, layout: Layout) -> Any:
        if self.memory is None:
            return _RangedTokens(self.file, layout)
        return np.frombuffer(self.memory, layout.dtype, layout.tokens, layout.header_bytes)

    def column(self, column: Column) -> Any:
        if self.memory is None:
            return _RangedColumn(self.file, column)
        stop = column.offset + column.length * struct.calcsize(column.code)
        memory: Any = memoryview(self.memory)
        return memory[column.offset : stop].cast(column.code)


class Elements:
    """One open token file. `views` has that of the tokens, and then that of any index it needs."""

    def __init__(self, views: list[View], layout: Layout) -> None:
        self.views, self.layout, self.tokens = views, layout, views[0].tokens(layout)
        self.is_ranged = any(view.memory is None for view in views)

    def read(self, numbers: list[int]) -> list[Any]:
        """Return the elements with these numbers, which count from the start of the file."""
        raise NotImplementedError

    def read_many(self, numbers: Positions) -> list[Any]:
        """Do as `read` does, in a way that may take longer to start."""
        return self.read(numbers.tolist())

    def close(self) -> None:
        for view in self.views:
            view.file.close()

    def damaged(self, number: int) -> DataError:
        data, index = (quoted(view.file.path) for view in self.views)
        return DataError(f"{index} is damaged: its entry for document {number} does not fit {data}")


class Windows(Elements):
    def __init__(self, views: list[View], layout: Layout, length: int, stride: int) -> None:
        super().__init__(views, layout)
        self.length, self.stride = length, stride
        self.rows: Any = None

    def read(self, numbers: list[int]) -> list[Any]:
        self.views[0].check()
        tokens, length, stride = self.tokens, self.length, self.stride
        return [tokens[number * stride : number * stride + length].copy() for number in numbers]

    def stack(self, numbers: Positions) -> Any:
        """Return windows as the rows of one array. The file must be mapped."""
        if self.rows is None:
            every_window = np.lib.stride_tricks.sliding_window_view(self.tokens, self.length)
            self.rows = every_window[:: self.stride]
        self.views[0].check()
        return np.ascontiguousarray(self.rows[numbers])


class DatatroveDocuments(Elements):
    def __init__(self, views: list[View], layout: Layout) -> None:
        super().__init__(views, layout)
        self.ends = views[1].column(layout.columns[0])

    def read(self, numbers: list[int]) -> list[Any]:
        for view in self.views:
            view.check()
        tokens, ends, total, out = self.tokens, self.ends, self.layout.tokens, []
        for number in numbers:
            start, stop = ends[number - 1] if number else 0, ends[number]
            if not 0 <= start <= stop <= total:
                raise self.damaged(number)
            out.append(tokens[start:stop].copy())
        return out


class MegatronDocuments(Elements):
    """A document is a run of sequences. Each has a length in tokens, and a pointer in bytes."""

    def __init__(self, views: list[View], layout: Layout) -> None:
        super().__init__(views, layout)
        self.columns = tuple(map(views[1].column, layout.columns))
        self.sizes = layout.columns[0].length, layout.dtype.itemsize, views[0].file.size
        self.arrays = None if self.is_ranged else tuple(map(np.asarray, self.columns))

    def read_many(self, numbers: Positions) -> list[Any]:
        """Look up all the documents at once if each is one sequence, as is usual."""
        if self.arrays is None:
            return self.read(numbers.tolist())
        for view in self.views:
            view.check()
        (lengths, pointers, documents), (sequences, width, size) = self.arrays, self.sizes
        first, end = documents[numbers], documents[numbers + 1]
        if not ((end - first == 1) & (first >= 0) & (first < sequences)).all():
            return self.read(numbers.tolist())
        start = pointers[first]
        stop = np.where(end < sequences, pointers[end % sequences], size)
        fits = (stop - start == lengths[first] * np.int64(width)) & (start % width == 0)
        if not (fits & (start >= 0) & (start <= stop) & (stop <= size)).all():
            return self.read(numbers.tolist())  # It names the document.
        tokens, spans = self.tokens, ((start // width).tolist(), (stop // width).tolist())
        return [tokens[start:stop].copy() for start, stop in zip(*spans, strict=True)]

    def read(self, numbers: list[int]) -> list[Any]:
        for view in self.views:
            view.check()
        tokens, out = self.tokens, []
        (lengths, pointers, documents), (sequences, width, size) = self.columns, self.sizes
        for number in numbers:
            first, end = documents[number], documents[number + 1]
            if not 0 <= first <= end <= sequences:
                raise self.damaged(number)
            start = pointers[first] if first < sequences else size
            stop = pointers[end] if end < sequences else size
            if end - first == 1:
                length = lengths[first]
            else:
                length = sum(map(lengths.__getitem__, range(first, end)))
            if stop - start != length * width or not 0 <= start <= stop <= size or start % width:
                raise self.damaged(number)
            start //= width
            out.append(tokens[start : start + length].copy())
        return out


class _RangedTokens:
    """Can be sliced as an array."""

    def __init__(self, file: File, layout: Layout) -> None:
        self.file, self.dtype, self.header_bytes = file, layout.dtype, layout.header_bytes

    def __getitem__(self, span: slice) -> Any:
        start, size = (n * self.dtype.itemsize for n in (span.start, span.stop - span.start))
        return np.frombuffer(self.file.read(self.header_bytes + start, size), self.dtype)


class _RangedColumn:
    """Can be indexed as an array. It keeps the pages that it has read last."""

    def __init__(self, file: File, column: Column) -> None:
        self.file, self.column, self.width = file, column, struct.calcsize(column.code)
        self.pages: dict[int, Any] = {}

    def __getitem__(self, index: int) -> Any:
        start = index * self.width // _PAGE_BYTES * _PAGE_BYTES
        if start not in self.pages:
            if len(self.pages) >= _MAX_PAGES:
                del self.pages[next(iter(self.pages))]
            size = min(_PAGE_BYTES, self.column.length * self.width - start)
            page: Any = memoryview(self.file.read(self.column.offset + start, size))
            self.pages[start] = page.cast(self.column.code)
        return self.pages[start][index - start // self.width]
