"""JAX's processes as ranks, sharded trees in a saver, and iterators inside Orbax checkpoints."""

from collections.abc import Awaitable, Iterable
from typing import Any

import numpy as np

from ...engine.resumable import Resumable, allowances, merge_states
from ...errors import need
from ...store import frames
from ..common import read_rank_files, write_rank_file
from .sharded import Sharded

jax = need("jax", "jax")

__all__ = ["Checkpointable", "Group", "Sharded"]


class Group:
    """The processes of a JAX job, as the ranks that save and restore together.

    Make it after `jax.distributed.initialize()`, and pass it to a `Saver` as `group`. In a job of
    one process it is a group of one.

    Attributes:
        rank: The index of this process, from 0.
        world_size: The number of processes.

    Example:
        >>> import iterstate as its
        >>> from iterstate.integrations.jax import Group
        >>> group = Group()
        >>> list(its.range(4).shard(group.rank, group.world_size))
        [0, 1, 2, 3]
    """

    def __init__(self) -> None:
        self.rank: int = jax.process_index()
        self.world_size: int = jax.process_count()

    def all_gather(self, value: Any) -> list[Any]:
        """Exchange a value with all processes. Each of them must call this, or the others wait.

        Args:
            value: This process's value. It may be anything that a checkpoint can hold.

        Returns:
            The values of all processes, in the order of their ranks.

        Example:
            >>> from iterstate.integrations.jax import Group
            >>> Group().all_gather({"step": 3})
            [{'step': 3}]
        """
        if self.world_size == 1:
            return [value]
        gather = need("jax.experimental.multihost_utils", "jax").process_allgather
        data = frames.dumps("value", value)
        sizes = gather(np.int32(len(data))).tolist()
        # JAX compiles the exchange for each new shape, so the length is padded to a power of two.
        rows = gather(np.frombuffer(data.ljust(1 << max(sizes).bit_length(), b"\0"), np.uint8))
        return [frames.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


class Checkpointable:
    """Lets `orbax.checkpoint.v1` save and load the position of an input pipeline.

    Each process writes its own state into the checkpoint. Loading moves `item` itself.

    Args:
        item: The `Iterator`, `Loader` or `Switch` whose position is saved.
        allow: The changes to accept at a restore, with a warning: "data" for changed input data,
            "mix" for changed sources or weights of a mix, "stages" for added, removed or resized
            stages, and "functions" for edited functions that give the same results.

    Raises:
        TypeError: If `item` is none of these. For a pipeline, pass `iter(pipeline)`.
        ValueError: If `allow` has an unknown name.

    Example:
        >>> import pathlib
        >>> import iterstate as its
        >>> from iterstate.integrations.jax import Checkpointable
        >>> from orbax.checkpoint import v1 as ocp
        >>> numbers, path = iter(its.range(5)), pathlib.Path("step-1").absolute()
        >>> next(numbers)
        0
        >>> ocp.save_checkpointables(path, {"data": Checkpointable(numbers)})
        >>> resumed = iter(its.range(5))
        >>> _ = ocp.load_checkpointables(path, {"data": Checkpointable(resumed)})
        >>> list(resumed)
        [1, 2, 3, 4]
    """

    def __init__(self, item: Resumable, *, allow: Iterable[str] = ()) -> None:
        if not isinstance(item, Resumable):
            raise TypeError(f"item must be an Iterator, Loader or Switch, not {item!r}")
        self.item, self._allow = item, allowances(allow)

    async def save(self, directory: Any) -> Awaitable[None]:
        """Take the position at once, so that training may go on while Orbax writes it.

        Orbax calls this in `save_checkpointables`, as the example of the class shows.

        Args:
            directory: The folder for this item, which Orbax may still be creating.

        Returns:
            The work of writing the state, which Orbax runs in the background.
        """
        snapshot, group = self.item._snapshot(), Group()

        async def write() -> None:
            folder = await directory.await_creation()
            write_rank_file(folder, group.rank, group.world_size, self.item._state_at(snapshot))

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Move the item to the saved position.

        Orbax calls this in `load_checkpointables`, as the example of the class shows.

        Args:
            directory: The folder that `save` wrote to.

        Returns:
            The work of reading the state, which Orbax runs. The errors come from there.

        Raises:
            MismatchError: If the folder has no state, or the state does not fit the pipeline.
            CorruptError: If a rank's file is missing or damaged.
        """

        async def read() -> None:
            group = Group()
            states, resized = read_rank_files(directory, group.rank, group.world_size)
            self.item._load(merge_states(states), self._allow, resized=resized)

        return read()
