"""What a run has counted and Lightning does not save: torchmetrics, and the values of `self.log`.

`ReduceLROnPlateau`, `EarlyStopping` and `ModelCheckpoint` act on these.
"""

from typing import Any

from ...checkpoint.items import metrics
from .shared import Method, lightning, torch

_result = lightning.trainer.connectors.logger_connector.result
_OPTIONS = "fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute"
_SUMS = "value", "cumulated_batch_size"


def state_of(trainer: Any) -> dict[str, Any]:
    """Return this rank's state. Its tensors are not copies."""
    loop = trainer.fit_loop.epoch_loop
    validated = [result for _, result in loop.val_loop._results.valid_items()]
    return {
        "counts": metrics.counts_of(trainer.lightning_module),
        "latest": {name: value.detach() for name, value in trainer.callback_metrics.items()},
        "sums": {k: _sum_of(r) for k, r in loop._results.valid_items() if r.meta.on_epoch},
        # Lightning resets these only after the hooks that end validation.
        "to_reset": [r.meta.metric_attribute for r in validated if not r.is_tensor],
    }


def _sum_of(result: Any) -> dict[str, Any]:
    meta, names = result.meta, _SUMS if result.is_tensor else ()
    return {
        "options": {name: getattr(meta, name) for name in _OPTIONS},
        "reduce": meta.reduce_fx.__name__,
        "sync": [meta.sync.should, meta.sync.rank_zero_only],
        "values": {name: vars(result)[name].detach() for name in names if name in vars(result)},
    }


def load(trainer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Load a result of `state_of`, and return the running sums that it has added, by their keys."""
    module = trainer.lightning_module
    metrics.load_counts(module, state["counts"])
    parts = dict(module.named_modules())
    for name in state["to_reset"]:
        if name in parts:
            parts[name].reset()
    trainer.callback_metrics.update(state["latest"])
    added = {}
    for key, saved in state["sums"].items():
        meta = _result._Metadata(**saved["options"], reduce_fx=saved["reduce"])
        meta.sync = _result._Sync(trainer.strategy.reduce, *saved["sync"])
        values = {name: value.to(module.device) for name, value in saved["values"].items()}
        if values or meta.metric_attribute in parts:
            added[key] = result = _result._ResultMetric(meta, is_tensor=bool(values))
            vars(result).update(values or {"value": parts[meta.metric_attribute]}, _update_count=1)
    trainer.fit_loop.epoch_loop._results.update(added)
    if added:  # Lightning would drop the sums at the first batch of this run.
        trainer._logger_connector._first_loop_iter = False
    return added


def log_onto(
    results: Any, added: dict[str, Any], log: Method, fx: str, name: str, *a: Any, **k: Any
) -> None:
    """Log a value, and add it to the restored sum of that name.

    Lightning refuses a name that is logged with other options than before. The script may have
    been edited since the checkpoint, so its first call makes the entry anew.
    """
    key = f"{fx}.{name}"
    if (old := added.pop(key, None)) is None:
        log(fx, name, *a, **k)
        return
    del results[key]
    log(fx, name, *a, **k)
    new = results[key]
    goes_on = old.is_tensor and new.is_tensor and new.meta.on_epoch and not old.has_reset
    if goes_on and new.meta.reduce_fx is old.meta.reduce_fx:
        is_extreme = new.meta.is_max_reduction or new.meta.is_min_reduction
        join = new.meta.reduce_fx if is_extreme else torch.add
        for part in vars(new).keys() & _SUMS:
            vars(new)[part] = join(vars(old)[part].to(new.value.device), vars(new)[part])
