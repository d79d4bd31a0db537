"""Messages between a parent and one worker process, which take strict turns.

Large arrays go through an anonymous file in memory. It has no name, so a kill leaves nothing
behind, and on Linux it does not count against /dev/shm.
"""

import io
import mmap
import os
import pickle
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from .pickling import DataPickler
from .recycling import Recycler

_LARGE = 1 << 14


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
