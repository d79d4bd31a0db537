"""Messages between a parent and one worker process, which take strict turns.

Large arrays go through an anonymous file in memory. It has no name, so a kill leaves nothing
behind, and on Linux it does not count against /dev/shm.
"""

import io
import mmap
import os
import pickle
import sys
import tempfile
from collections import defaultdict
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from .pickling import DataPickler

_LARGE = 1 << 14
_SIZES = range(1 << 17, 1 << 22)
_MOST_IDLE_BYTES = 128 << 20  # Of blocks of one size. Lanes free theirs all at the same step.
_MOST_WATCHED = 256
_IDLE = next(map(sys.getrefcount, [np.empty(0)]))  # The count for a block that only a list holds.


def new_memory() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("iterstate")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    def __init__(self, socket: int, memory: int) -> None:
        self.connection, self.memory = Connection(socket), memory
        self.window, self.recycler = np.empty(0, np.uint8), Recycler()

    def map_memory(self, size: int) -> None:
        """Map `size` bytes. Copying through a map is several times as fast as read and write."""
        if size > len(self.window):
            self.window = np.frombuffer(mmap.mmap(self.memory, size), np.uint8)

    def put(self, data: memoryview, start: int) -> bool:
        """False if there is no room. Growth is by a write: it fails where a map would crash."""
        if start + len(data) <= len(self.window):
            self.window[start : start + len(data)] = np.frombuffer(data, np.uint8)
            return True
        try:
            return os.pwrite(self.memory, data, start) == len(data)
        except OSError:
            return False

    def encode(self, value: Any) -> bytes:
        sizes, end = list[int](), 0

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            nonlocal end
            data = buffer.raw()
            if len(data) < _LARGE or not self.put(data, end):  # The socket is slower, but works.
                return True
            sizes.append(len(data))
            end += len(data)
            return False

        file = io.BytesIO()
        DataPickler(file, 5, buffer_callback=keep_inline).dump(value)
        self.map_memory(end)
        return pickle.dumps(sizes) + file.getvalue()

    def decode(self, message: bytes) -> Any:
        file, buffers, start = io.BytesIO(message), [], 0
        sizes = pickle.load(file)
        self.map_memory(sum(sizes))
        for size in sizes:
            buffers.append(self.recycler.copy(self.window[start : start + size]))
            start += size
        return pickle.load(file, buffers=buffers)

    def close(self) -> None:
        self.connection.close()
        self.window, self.recycler = self.window[:0].copy(), Recycler()
        os.close(self.memory)


class Recycler:
    """Memory for incoming arrays, used again once nothing refers to it.

    The allocator gives large blocks back to the kernel, and touching new pages costs several times
    as much as the copy that fills them.
    """

    def __init__(self) -> None:
        self.blocks: defaultdict[int, list[Any]] = defaultdict(list)

    def copy(self, data: Any) -> Any:
        """Return a copy of an array of bytes. Every view of it refers to its block."""
        if (size := len(data)) not in _SIZES:
            return data.copy()
        capacity = 1 << (size - 1).bit_length()
        blocks = self.blocks[capacity]
        idle = [i for i, count in enumerate(list(map(sys.getrefcount, blocks))) if count == _IDLE]
        found = [blocks.pop(i) for i in reversed(idle)] or [np.empty(capacity, np.uint8)]
        blocks += found[: _MOST_IDLE_BYTES // capacity]
        del blocks[:-_MOST_WATCHED]
        found[0][:size] = data
        return found[0][:size]
