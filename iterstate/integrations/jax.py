"""JAX's processes as ranks, and iterators inside Orbax checkpoints."""

from collections.abc import Awaitable
from typing import Any

import numpy as np

from ..engine.state import Resumable
from ..errors import need
from ..store import codec, frames
from ._feed import load_rank_files, write_rank_file

jax = need("jax", "jax")

__all__ = ["Checkpointable", "Group"]


class Group:
    """The processes of a JAX job. Make it after `jax.distributed.initialize()`."""

    def __init__(self) -> None:
        self.rank: int = jax.process_index()
        self.world_size: int = jax.process_count()

    def all_gather(self, value: Any) -> list[Any]:
        if self.world_size == 1:
            return [value]
        gather = need("jax.experimental.multihost_utils", "jax").process_allgather
        data = frames.dumps("value", value)
        sizes = gather(np.int32(len(data))).tolist()
        # Padded to a power of two, since each new shape is compiled.
        rows = gather(np.frombuffer(data.ljust(1 << max(sizes).bit_length(), b"\0"), np.uint8))
        documents = (row[:size].tobytes() for row, size in zip(rows, sizes, strict=True))
        return [codec.unpack(frames.entry_of(document).packed) for document in documents]


class Checkpointable:
    """An iterator, loader or switch as one of the checkpointables of `orbax.checkpoint.v1`."""

    def __init__(self, item: Resumable) -> None:
        if not isinstance(item, Resumable):
            raise TypeError(f"item must be an Iterator, Loader or Switch, not {item!r}")
        self.item = item

    async def save(self, directory: Any) -> Awaitable[None]:
        # The position is taken at once, because Orbax runs `write` in the background.
        snapshot, group = self.item._snapshot(), Group()

        async def write() -> None:
            folder = await directory.await_creation()
            write_rank_file(folder, group.rank, group.world_size, self.item._state_at(snapshot))

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        async def read() -> None:
            group = Group()
            load_rank_files(self.item, directory, group.rank, group.world_size)

        return read()
