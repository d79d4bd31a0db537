"""The gradients of a half-accumulated step, which Lightning does not save."""

from typing import Any

from ...errors import warn
from ..torch import Group
from .shared import lightning, torch

_MOST_BYTES = 2**30  # Beyond this in all, the ranks' gradients are stored as their mean.
ADVICE = (
    "Save with every_n_train_steps, or make val_check_interval a multiple of "
    "accumulate_grad_batches"
)


def can_be_stored(trainer: Any) -> bool:
    """Return whether each rank has whole gradients. FSDP and DeepSpeed keep them in parts."""
    strategy, kinds = trainer.strategy, lightning.strategies
    is_whole = isinstance(strategy, kinds.SingleDeviceStrategy | kinds.DDPStrategy)
    return is_whole and not strategy.handles_gradient_accumulation


def gather(module: Any, optimizers: list[Any], group: Group) -> list[dict[str, Any]]:
    """Return each rank's gradients for these optimizers, by name. Every rank must call this."""
    ids = {id(p) for each in optimizers for part in each.param_groups for p in part["params"]}
    weights = {name: p for name, p in module.named_parameters() if id(p) in ids}
    sizes = (p.nbytes for p in weights.values() if p.requires_grad)
    if group.world_size == 1 or group.world_size * sum(sizes) <= _MOST_BYTES:
        own = {name: p.grad for name, p in weights.items() if p.grad is not None}
        return group.all_gather({name: g.detach().to("cpu", copy=True) for name, g in own.items()})
    names = group.all_gather([name for name, p in weights.items() if p.grad is not None])
    return [{name: _mean(module, weights[name]) for name in sorted(set().union(*names))}]


def _mean(module: Any, weight: Any) -> Any:
    own = torch.zeros_like(weight) if weight.grad is None else weight.grad.detach().clone()
    return module.trainer.strategy.reduce(own, reduce_op="mean").cpu()


def load(module: Any, saved: list[dict[str, Any]], group: Group) -> None:
    """Give this rank its gradients, or else the mean of all, which leads to the same step."""
    parts = [saved[group.rank]] if len(saved) == group.world_size else saved
    for name, weight in module.named_parameters():
        if weight.requires_grad and (found := [part[name] for part in parts if name in part]):
            weight.grad = (sum(found[1:], found[0]) / len(parts)).to(weight)


def warn_of_loss(batches: int) -> None:
    warn(
        f"this checkpoint falls inside gradient accumulation, after {batches} of a step's batches, "
        f"and does not hold their gradients, so a run that resumes from it is not exact. {ADVICE}"
    )
