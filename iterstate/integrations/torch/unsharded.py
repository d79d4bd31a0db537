"""The check that a loader without a group does not give every rank the same batches."""

import gc
import sys
from typing import Any

from ...errors import warn

_USE_A_GROUP = "Pass group=iterstate.integrations.torch.Group() to give each rank its own part"
_OPT_OUT = "If the data set is this rank's own, or every rank reads all of it, pass group=False"


def check_unsharded() -> None:
    """Refuse under a trainer that would have sharded torch's loader, and warn in plain torch."""
    dist = sys.modules["torch"].distributed
    world_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if world_size == 1:
        return
    trainer, replicas = _running_trainer() or (None, world_size)
    if replicas == 1:  # The ranks hold parts of one model, and need the same batches.
        return
    problem = f"all {replicas} ranks would get the same batches from this DataLoader"
    if trainer is None:
        warn(f"{problem}. {_USE_A_GROUP}. {_OPT_OUT}")
        return
    advice = _USE_A_GROUP
    if trainer == "Lightning":
        advice += ", or use iterstate.integrations.lightning.DataModule, which also resumes them"
    raise ValueError(f"{problem}, because {trainer} shards only torch's. {advice}. {_OPT_OUT}")


def _running_trainer() -> tuple[str | None, int] | None:
    """Return the name of the trainer that runs this job, and its number of data-parallel ranks.

    The name is None if the trainer would not have sharded torch's loader either.
    """
    for trainer in _instances("Trainer", "lightning.pytorch", "pytorch_lightning"):
        if trainer.state.status == "running" and (split := trainer.distributed_sampler_kwargs):
            # Validation on all of the data is slow but right, so it only gets the warning.
            shards = trainer.training and trainer._accelerator_connector.use_distributed_sampler
            return "Lightning" if shards else None, split["num_replicas"]
    for fabric in _instances("Fabric", "lightning.fabric", "lightning_fabric"):
        if fabric._launched and fabric.world_size > 1:
            return "Fabric", fabric.strategy.distributed_sampler_kwargs["num_replicas"]
    accelerate = sys.modules.get("accelerate.state")
    if accelerate and (state := accelerate.AcceleratorState._shared_state).get("num_processes"):
        layout = state.get("parallelism_config")
        per_model = layout.tp_size * layout.cp_size if layout else 1
        if state["num_processes"] > 1:
            return "accelerate (and so transformers)", state["num_processes"] // per_model
    return None


def _instances(name: str, *modules: str) -> list[Any]:
    """Find the live objects of a class. Lightning and Fabric keep no record of the current one."""
    kinds = tuple(getattr(sys.modules[module], name) for module in modules if module in sys.modules)
    return [value for value in gc.get_objects() if issubclass(type(value), kinds)] if kinds else []
