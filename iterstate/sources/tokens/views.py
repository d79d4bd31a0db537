"""The arrays in a file, through a memory map or through ranged reads."""

import contextlib
import mmap
import os
import struct
import weakref
from typing import Any

import numpy as np

from ...errors import MissingFileError, quoted
from ..files.access import Stamp
from ..files.file import File
from .layouts import Column, Layout

# Each map holds a descriptor, so all the stages of a process share a few. A file that gets none is
# opened for each read, which in a full shuffle is quicker than to map the files in turn.
MAX_MAPS = 64
_maps = weakref.WeakValueDictionary[Any, mmap.mmap]()

_PAGE_BYTES = 8192
_MAX_PAGES = 32
_NEAR_BYTES = 1 << 16


def view_of(file: File) -> "MappedView | RangedView":
    key = file.location, file.stamp
    memory = None if file.remote else _maps.get(key)
    if memory is None and not file.remote and len(_maps) < MAX_MAPS:
        # An empty file cannot be mapped, nor can any on some file systems. If the cause is that
        # the file has changed, the first ranged read reports it.
        with contextlib.suppress(OSError, ValueError), open(file.location, "rb", 0) as opened:
            memory = _maps[key] = mmap.mmap(opened.fileno(), file.size, access=mmap.ACCESS_READ)
    return RangedView(file) if memory is None else MappedView(file, memory)


class MappedView:
    """The map ends when the last array that refers to it is freed, so none may be handed out."""

    def __init__(self, file: File, memory: mmap.mmap) -> None:
        self.file, self.memory = file, memory
        file.close()

    def check(self) -> None:
        """Raise if the file has changed. To touch a page that was cut off would be a SIGBUS."""
        try:
            status = os.stat(self.file.location)
        except FileNotFoundError:
            raise MissingFileError(f"{quoted(self.file.path)} is gone") from None
        if (stamp := (status.st_size, status.st_mtime_ns)) != self.file.stamp:
            self.file.check(Stamp(*stamp))

    def tokens(self, layout: Layout) -> Any:
        return np.frombuffer(self.memory, layout.dtype, layout.tokens, layout.header_bytes)

    def column(self, column: Column) -> Any:
        stop = column.offset + column.length * struct.calcsize(column.code)
        memory: Any = memoryview(self.memory)
        return memory[column.offset : stop].cast(column.code)


class RangedView:
    def __init__(self, file: File) -> None:
        self.file = file

    def check(self) -> None:
        """There is nothing to do, because `File` checks each read."""

    def tokens(self, layout: Layout) -> Any:
        return _RangedTokens(self.file, layout)

    def column(self, column: Column) -> Any:
        return _RangedColumn(self.file, column)


class _RangedTokens:
    """Can be sliced as an array. Once the slices go forward in small steps, it reads ahead."""

    def __init__(self, file: File, layout: Layout) -> None:
        self.file, self.dtype, self.header_bytes = file, layout.dtype, layout.header_bytes
        self.start = self.stop = self.steps_forward = 0

    def __getitem__(self, span: slice) -> Any:
        start = self.header_bytes + span.start * self.dtype.itemsize
        stop = self.header_bytes + span.stop * self.dtype.itemsize
        is_near = self.start <= start <= self.stop + _NEAR_BYTES
        self.steps_forward = self.steps_forward + 1 if is_near else 0
        self.start, self.stop, data = start, stop, b""
        while (at := start + len(data)) < stop:
            data += self.file.read(at, stop - at, ahead=self.steps_forward > 2)
        return np.frombuffer(data, self.dtype)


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
