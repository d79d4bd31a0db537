"""Steps a `ReduceLROnPlateau` once for each time that an unbroken run steps it.

Lightning steps one after the checkpoints of that step are saved, and not at all at the end of an
epoch that was resumed. It does not save the monitored metric either.
"""

from collections.abc import Callable
from typing import Any

from ...errors import need, quoted, warn
from . import shared

_torch = need("torch", "torch")


class Plateaus:
    """Notes which validation and scheduler steps are due, and makes up for them after a restore."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.loop = trainer, trainer.fit_loop.epoch_loop
        # The count of batches at the latest "validation", and "step" and "epoch" of the schedulers.
        self.done: dict[str, int] = {}

    def count(self) -> int:
        return int(self.loop.batch_progress.total.processed)

    def end_validation(self, original: Callable[[], None]) -> None:
        self.done["validation"] = self.count()
        original()

    def update(
        self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool
    ) -> None:
        if update_plateau_schedulers:
            if self.done.get(interval) == self.count():
                return
            self.done[interval] = self.count()
        original(interval, update_plateau_schedulers)

    def monitors(self) -> set[str]:
        configs = self.trainer.lr_scheduler_configs
        return {config.monitor for config in configs if config.reduce_on_plateau} - {None}

    def state_dict(self, in_step: bool, is_open: bool) -> dict[str, Any]:
        """Return what is due. `is_open` says that the hooks at the epoch's end have not begun."""
        kind, loop = _torch.optim.lr_scheduler.ReduceLROnPlateau, self.loop
        configs = self.trainer.lr_scheduler_configs
        if not any(c.reduce_on_plateau or isinstance(c.scheduler, kind) for c in configs):
            return {}
        applies = {
            "validation": loop._should_check_val_fx(self.trainer.fit_loop._data_fetcher),
            "step": True,
            "epoch": loop._num_ready_batches_reached(),
        }
        between = not in_step and loop.batch_progress.current.processed
        due = [k for k in applies if between and applies[k] and self.done.get(k) != self.count()]
        metrics, module = self.trainer.callback_metrics, self.trainer.lightning_module
        # Lightning does not save the running sums of what training logs for the whole epoch.
        sums = [result.meta for result in loop._results.values() if result.meta.on_epoch]
        names = {name for meta in sums for name in (meta.name, meta.forked_name(False))}
        return {
            "due": due,
            "metrics": {name: metrics[name] for name in self.monitors() & metrics.keys()},
            "partial": sorted(self.monitors() & names) if is_open else [],
            "manual": is_open and "epoch" in due and not module.automatic_optimization,
        }

    def catch_up(self, saved: dict[str, Any], epoch: int) -> None:
        """Do what was due after the checkpoint, and take it out of `saved`."""
        trainer, due = self.trainer, saved["due"]
        trainer.callback_metrics.update(saved["metrics"])
        self.done = {name: self.count() for name in ("validation", "step", "epoch")}
        with shared.in_epoch(trainer, epoch):
            if "validation" in due:
                trainer.validating, self.loop.val_loop.restarting = True, False
                self.loop.val_loop.run()
                trainer.training = True
            missing = self.monitors() - trainer.callback_metrics.keys() if "epoch" in due else ()
            for interval in (name for name in due if name != "validation" and not missing):
                del self.done[interval]
                self.loop.update_lr_schedulers(interval, update_plateau_schedulers=True)
        saved["due"] = []
        for name in sorted({*saved["partial"], *missing}):
            warn(
                f"ReduceLROnPlateau monitors {quoted(name)}, which Lightning does not save during "
                "an epoch, so the learning rate may differ from an unbroken run's. Monitor a "
                "validation metric, or save at the ends of epochs"
            )
        if saved["manual"]:
            warn(
                "on_train_epoch_end is not called for the saved epoch, so a ReduceLROnPlateau "
                "that you step there may miss a step. Save at the ends of epochs"
            )
