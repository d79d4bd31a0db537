"""Warnings for jobs of several ranks: they all get the same data, or all get rank 0's state."""

import gc
import sys
from typing import Any

from ...errors import warn


def warn_if_unsharded() -> None:
    """Warn in a job of several ranks, unless a trainer says that they hold parts of one model."""
    dist = sys.modules["torch"].distributed
    world_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if world_size > 1 and (replicas := _replicas() or world_size) > 1:
        warn(
            f"all {replicas} ranks would get the same batches from this DataLoader. Pass a "
            "DistributedSampler or group=iterstate.integrations.torch.Group() to give each rank "
            "its own part. If the data set is this rank's own, or every rank reads all of it, pass "
            "group=False"
        )


def warn_if_lightning_saves_one_rank(loader: Any) -> None:
    """Warn if Lightning trains on `loader` on several ranks. `Resume` would have wrapped it."""
    dist = sys.modules["torch"].distributed
    if not (dist.is_available() and dist.is_initialized()):
        return
    for trainer in _instances("Trainer", "lightning.pytorch", "pytorch_lightning"):
        combined = trainer.fit_loop._combined_loader
        loaders = () if combined is None else combined.flattened
        has_checkpoints = trainer.ckpt_path or trainer.checkpoint_callbacks
        if trainer.world_size > 1 and has_checkpoints and any(part is loader for part in loaders):
            warn(
                "Lightning saves only rank 0's state of this DataLoader, and no random generators, "
                "so a resumed run will not be exact. Add the callback "
                "iterstate.integrations.lightning.Resume()"
            )


def _replicas() -> Any:
    """Return the number of data-parallel ranks of the trainer that runs this job, if any."""
    for trainer in _instances("Trainer", "lightning.pytorch", "pytorch_lightning"):
        if trainer.state.status == "running" and (split := trainer.distributed_sampler_kwargs):
            return split["num_replicas"]
    for fabric in _instances("Fabric", "lightning.fabric", "lightning_fabric"):
        if fabric._launched and fabric.world_size > 1:
            return fabric.strategy.distributed_sampler_kwargs["num_replicas"]
    accelerate = sys.modules.get("accelerate.state")
    if accelerate and (state := accelerate.AcceleratorState._shared_state).get("num_processes"):
        layout = state.get("parallelism_config")
        return state["num_processes"] // (layout.tp_size * layout.cp_size if layout else 1)
    return None


def _instances(name: str, *modules: str) -> list[Any]:
    """Find the live objects of a class. Lightning and Fabric keep no record of the current one."""
    kinds = tuple(getattr(sys.modules[module], name) for module in modules if module in sys.modules)
    return [value for value in gc.get_objects() if issubclass(type(value), kinds)] if kinds else []
