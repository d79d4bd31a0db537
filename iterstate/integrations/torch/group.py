"""The ranks of a torch.distributed job."""

import contextlib
import os
from typing import Any

from ...errors import need

torch = need("torch", "torch")


class Group:
    """The ranks of a torch.distributed job, which shard the data and save checkpoints together.

    Pass it as `group` to a `Saver` or a `DataLoader`. All ranks must make it at the same point in
    the program. Without torch.distributed it is a group of one. The ranks wait for each other for
    as long as the `timeout` of `init_process_group` says.

    Args:
        process_group: The process group whose ranks to use. By default it is the whole job.

    Attributes:
        rank: This process's rank in the group, from 0.
        world_size: The number of ranks in the group.

    Raises:
        RuntimeError: If `WORLD_SIZE` is above 1 and `init_process_group` has not been called.

    Example:
        >>> import iterstate as its
        >>> from iterstate.integrations.torch import Group
        >>> group = Group()
        >>> list(its.range(4).shard(group.rank, group.world_size))
        [0, 1, 2, 3]
    """

    def __init__(self, process_group: Any = None) -> None:
        dist = torch.distributed
        self.rank, self.world_size, self._group = 0, 1, process_group
        if dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank(process_group)
            self.world_size = dist.get_world_size(process_group)
            lacks_gloo = process_group is None and "gloo" not in dist.get_backend()
            if lacks_gloo and dist.is_gloo_available():
                # Saver.loop gathers at every step. Over NCCL, that would wait for the GPU.
                self._group = dist.new_group(backend="gloo", timeout=_timeout_of_the_job())
        elif int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise RuntimeError("call torch.distributed.init_process_group() before making a Group")

    def all_gather(self, value: Any) -> list[Any]:
        """Exchange a value with all ranks. Each of them must call this, or the others wait.

        Args:
            value: This rank's value, which must be picklable.

        Returns:
            The values of all ranks, in the order of the ranks.

        Example:
            >>> from iterstate.integrations.torch import Group
            >>> Group().all_gather({"step": 3})
            [{'step': 3}]
        """
        values = [value] * self.world_size
        if self.world_size > 1:
            torch.distributed.all_gather_object(values, value, self._group)
        return values


def _timeout_of_the_job() -> Any:
    """Return the job's timeout, or None for gloo's default. torch has no public way to ask."""
    c10d, world = torch.distributed.distributed_c10d, torch.distributed.group.WORLD
    for device in world._device_types:
        with contextlib.suppress(AttributeError):
            timeout = world._get_backend(device).options._timeout
            # NCCL's default is too short for ranks that wait while one of them restores.
            return None if timeout == c10d.default_pg_nccl_timeout else timeout
    # This backend does not tell. The job's store has the timeout too, unless it is the user's own.
    return max(c10d._get_default_store().timeout, c10d.default_pg_timeout)
