"""Messages between a parent and one worker process, which take strict turns.

Large arrays go through an anonymous file in memory. It has no name, so a kill leaves nothing
behind, and on Linux it does not count against /dev/shm.
"""

import io
import os
import pickle
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from ...core import frameworks

_LARGE = 1 << 14


def new_memory() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("iterstate")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if frameworks.is_plain_tensor(value):  # torch's own pickling copies the whole storage.
            about, data = frameworks.tensor_parts(value, copy=False)
            return frameworks.make_tensor, (about, data)
        return super().reducer_override(value)


class Channel:
    def __init__(self, socket: int, memory: int) -> None:
        self.connection, self.memory = Connection(socket), memory

    def encode(self, value: Any) -> bytes:
        sizes: list[int] = []
        end = 0

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            nonlocal end
            data = buffer.raw()
            try:
                if len(data) < _LARGE or os.pwrite(self.memory, data, end) < len(data):
                    return True
            except OSError:  # No room: the socket is slower, but works.
                return True
            sizes.append(len(data))
            end += len(data)
            return False

        file = io.BytesIO()
        _Pickler(file, 5, buffer_callback=keep_inline).dump(value)
        return pickle.dumps(sizes) + file.getvalue()

    def decode(self, message: bytes) -> Any:
        file, buffers, start = io.BytesIO(message), [], 0
        for size in pickle.load(file):
            buffers.append(np.empty(size, np.uint8))
            start += os.preadv(self.memory, [buffers[-1].data], start)
        return pickle.load(file, buffers=buffers)

    def close(self) -> None:
        self.connection.close()
        os.close(self.memory)
