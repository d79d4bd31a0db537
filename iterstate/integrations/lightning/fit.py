"""One call of `fit`: what a checkpoint holds beside Lightning's state, and going on from it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

from ...engine.resumable import merge_states
from ...errors import warn
from ...store import frames, generators
from ..torch import Group
from . import format_2, gradients, logged, shared
from .hooks import Hooks, Requeue, Wrappers
from .shared import Method, torch


class Fit(Wrappers):
    """Takes part in the trainer's loops until the trainer is torn down.

    A resumed run first does what was due between its checkpoint and the next batch: validation,
    the steps of `ReduceLROnPlateau`, and the hooks that end an epoch.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.trainer, self.group, self.hooks = trainer, Group(), Hooks(trainer)
        self.loop, self.steps = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.batches: shared.TrainingBatches | None = None
        self.saved: dict[str, Any] | None = None  # A state that the run has yet to go on from.
        self.epoch: int | None = None  # The latest epoch whose batches have begun.
        self.due: str | None = None  # What comes next after a step: "validation" or "schedulers".
        self.stepped: list[Any] = []  # The optimizers that stepped in the latest batch.
        self.after_backward = False  # Whether the present batch has added to the gradients.
        self.before_validation: bytes | None = None  # The metrics, while validation counts.
        self.before_load: bytes | None = None  # The generators, when the loader was asked for.
        self.requeue = Requeue(trainer)
        self.after_step = contextlib.ExitStack()
        vars(trainer)["_iterstate_fit"] = self
        self.undo.callback(vars(trainer).pop, "_iterstate_fit", None)
        self.undo.callback(self.hooks.undo.close)
        self.wrap(trainer, "_teardown", self.close)
        self.wrap(trainer.strategy, "backward", self.backward)
        self.wrap(trainer.strategy, "optimizer_step", self.optimizer_step)
        self.wrap(trainer._logger_connector, "on_batch_end", self.end_batch)
        self.wrap(self.loop, "load_state_dict", self.load_counters)
        self.wrap(self.loop, "on_run_start", self.start_training)
        self.wrap(self.loop, "on_advance_end", self.end_epoch)
        self.wrap(self.steps, "on_run_start", self.start_epoch)
        self.wrap(self.steps, "advance", self.train_on_batch)
        self.wrap(self.steps, "_save_loggers_on_train_batch_end", self.end_what_was_due)
        self.wrap(self.steps.batch_progress, "increment_processed", self.count_batch)
        self.wrap(self.steps.val_loop, "run", self.validate)
        self.wrap(self.steps.val_loop, "_on_evaluation_end", self.end_validation)

    @classmethod
    def of(cls, trainer: Any) -> Self:
        """Return the one that this call of `fit` has already, or else a new one."""
        return vars(trainer).get("_iterstate_fit") or cls(trainer)

    def close(self, teardown: Callable[[], None]) -> None:
        self.undo.close()
        try:
            teardown()
        finally:
            if self.batches is not None:
                self.batches.close()

    # Going on from a checkpoint

    def load_counters(self, original: Method, state: dict[str, Any]) -> None:
        if self.saved:
            _mend_counters(state, self.saved)
        original(state)

    def start_training(self, original: Callable[[], None]) -> None:
        """Run the `on_train_start` hooks, and then restore all but the loader's position."""
        trainer, saved = self.trainer, self.saved
        if self.batches is None:
            return original()
        self.check_accumulation()
        self.batches.is_empty = False
        self.hooks.attach()
        self.requeue.attach()
        original()
        if not saved:
            return
        if len(saved["generators"]) == self.group.world_size:
            if encoded := self.saved_generators(saved)[0]:
                generators.put_back(frames.loads(encoded))
            self.load_metrics(saved)
        else:
            warn("the world size has changed, so the generators and metrics are left as they are")
        if saved.get("gradients"):
            gradients.load(trainer.lightning_module, saved["gradients"], self.group)
        elif saved.get("accumulated") and "gradients" not in saved:
            gradients.warn_of_loss(saved["accumulated"])
        schedule = shared.lightning.callbacks.GradientAccumulationScheduler
        if "accumulate" in saved and any(isinstance(each, schedule) for each in trainer.callbacks):
            trainer.accumulate_grad_batches = saved["accumulate"]  # It acts as an epoch starts.
        if saved.get("closed"):
            self.steps.restarting = False
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "_every_n_train_steps", 0):
                # It would save this step again after the next batch, inside gradient accumulation.
                callback._last_global_step_saved = trainer.global_step

    def saved_generators(self, saved: dict[str, Any]) -> list[bytes | None]:
        """Return the states for training, for the first read, and for making the loader."""
        if len(saved["generators"]) != self.group.world_size:
            return [None] * 3
        own = saved["generators"][self.group.rank]
        return own if isinstance(own, list) else format_2.generator_states(own)

    def load_metrics(self, saved: dict[str, Any]) -> None:
        if "metrics" not in saved:
            self.trainer.callback_metrics.update(format_2.latest_metrics(saved))
        elif sums := logged.load(self.trainer, frames.loads(saved["metrics"][self.group.rank])):
            log = functools.partial(logged.log_onto, self.steps._results, sums)
            self.wrap(self.steps._results, "log", torch.compiler.disable(log))

    def load_position(self) -> None:
        """Give the loader its saved position, if that has not been done yet."""

    def start_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Begin a pass, after the hooks that start an epoch, and do what a checkpoint left due."""
        if (batches := self.batches) is None:
            return original(fetcher)
        batches.is_empty = True
        original(fetcher)
        batches.is_empty = False
        self.load_position()
        epoch = self.epoch = self.trainer.current_epoch
        saved, self.saved = self.saved, None
        if not saved or saved.get("epoch") != epoch or not self.loop.restarted_mid_epoch:
            batches.begin_epoch(epoch)
            return self.begin_pass(batches, fetcher, None)
        self.steps.restarting = False  # Lightning would leave out validation and schedulers.
        if saved["finished"] or batches.has_left(epoch):
            batches.ends_at, self.hooks.makes_up = batches.progress.total.processed, True
            self.hooks.ended = self.hooks.names() if saved["ended"] is None else saved["ended"]
        else:
            self.begin_pass(batches, fetcher, self.saved_generators(saved)[1])
        if due := saved["due"]:
            self.due, self.steps._skip_next_val = due, due != "validation"
            self.steps.on_advance_end(fetcher)

    def begin_pass(
        self, batches: shared.TrainingBatches, fetcher: Any, for_read_ahead: bytes | None
    ) -> None:
        batches.is_due = True
        with shared.drawing_from(for_read_ahead):
            iter(fetcher)  # If the length is unknown, this reads a batch.
        fetcher.fetched += batches.progress.current.ready

    # Following the run

    def train_on_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        self.stepped = []
        with self.after_step:
            original(fetcher)
        if self.can_save():
            self.requeue.between_steps()

    def backward(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self.after_backward = True
        return original(*args, **kwargs)

    def optimizer_step(self, original: Method, optimizer: Any, *a: Any, **k: Any) -> Any:
        self.stepped.append(optimizer)
        return original(optimizer, *a, **k)

    def count_batch(self, original: Callable[[], None]) -> None:
        original()
        self.due, self.after_backward = "validation", False
        self.after_step.enter_context(self.hooks.isolating_draws("on_train_batch_end"))

    def end_batch(self, original: Callable[[], None]) -> None:
        if not self.trainer.training:
            return original()
        if not self.can_save():  # A save that is due by the clock then comes with the step.
            self.hooks.postponed.clear()
        self.hooks.run_postponed("on_train_batch_end")
        original()

    def validate(self, original: Callable[[], Any]) -> Any:
        if self.trainer.sanity_checking:
            return original()
        self.before_validation = self.encoded_metrics()
        with self.hooks.isolating_draws(), self.requeue.at_once(self.can_save()):
            return original()

    def end_validation(self, original: Callable[[], None]) -> None:
        self.due, self.before_validation = self.due and "schedulers", None
        original()
        self.hooks.run_postponed("on_validation_end")

    def end_what_was_due(self, original: Callable[[], None]) -> None:
        self.due = self.before_validation = None
        original()

    def end_epoch(self, original: Callable[[], None]) -> None:
        self.due, self.loop._restarting = None, False  # Or else a ReduceLROnPlateau misses a step.
        self.hooks.end_epoch(original)

    # Saving

    def accumulated(self) -> int:
        """Return how many batches of an unfinished optimizer step have been trained on."""
        trained = self.steps.batch_progress.current.processed
        return 0 if self.is_finished() else int(trained % self.trainer.accumulate_grad_batches)

    def is_finished(self) -> bool:
        """Return whether the epoch's last batch has been trained on."""
        counts = self.steps.batch_progress
        return counts.current.ready == counts.current.processed and bool(
            counts.is_last_batch
            or counts.current.processed >= self.trainer.num_training_batches
            # A stream may end before limit_train_batches.
            or (self.batches is not None and self.batches.ends_at == counts.total.processed)
        )

    def can_save(self) -> bool:
        return gradients.can_be_stored(self.trainer) or not self.accumulated()

    def check_accumulation(self) -> None:
        """Refuse a run whose checkpoints after validation would lack gradients."""
        trainer, every = self.trainer, self.trainer.val_check_batch
        count, saves = trainer.accumulate_grad_batches, trainer.checkpoint_callbacks
        if gradients.can_be_stored(trainer) or count == 1 or not trainer.enable_validation:
            return
        by_clock = every is None
        if (by_clock or (every < trainer.num_training_batches and every % count)) and any(
            getattr(callback, "_every_n_epochs", 1) for callback in saves
        ):
            raise ValueError(
                "a checkpoint after validation would fall inside gradient accumulation, and "
                f"{type(trainer.strategy).__name__} keeps gradients in a form that cannot be "
                f"saved. {gradients.ADVICE}"
            )

    def encoded_metrics(self) -> bytes:
        return shared.encode(logged.state_of(self.trainer), "metrics")

    def pending_gradients(self, accumulated: int) -> dict[str, Any]:
        """Return the gradients that no optimizer has used yet, or nothing if they are lost."""
        module, optimizers = self.trainer.lightning_module, self.trainer.optimizers
        if module.automatic_optimization:
            if not accumulated:
                return {"gradients": []}
        else:
            optimizers = [each for each in optimizers if each not in self.stepped]
        is_spoiled = any(self.group.all_gather(self.after_backward))
        if is_spoiled or not gradients.can_be_stored(self.trainer):
            if accumulated:
                gradients.warn_of_loss(accumulated)
            return {}
        return {"gradients": gradients.gather(module, optimizers, self.group)}

    def state_dict(self) -> dict[str, Any]:
        """Return the state of all ranks. Every rank must call this."""
        if self.saved or (batches := self.batches) is None:
            return self.saved or {}
        counts, epochs = batches.progress.current, self.loop.epoch_progress.total
        present, in_step = self.hooks.held or generators.capture(), counts.ready > counts.processed
        own = (
            shared.data_parallel(self.trainer, self.group).rank,
            batches.loader._state_at(batches.trained_snapshot()),
            [*batches.generator_states(present, in_step), self.before_load],
            self.before_validation or self.encoded_metrics(),
        )
        shards, states, all_generators, metrics = zip(*self.group.all_gather(own), strict=True)
        finished, accumulated = self.is_finished(), self.accumulated()
        epoch = epochs.completed - 1 if self.epoch is None else self.epoch
        return self.pending_gradients(accumulated) | {
            "pipelines": merge_states(states[shards.index(shard)] for shard in sorted(set(shards))),
            "generators": list(all_generators),
            "metrics": list(metrics),
            "epoch": epoch,
            "finished": finished,
            "closed": finished and epochs.completed > epoch,
            "due": self.due,
            "ended": self.hooks.begun(),
            "accumulated": accumulated,
            "accumulate": self.trainer.accumulate_grad_batches,
        }


def _mend_counters(loop: dict[str, Any], saved: dict[str, Any]) -> None:
    """Set Lightning's counters to the start of the next epoch, or to a point between two steps.

    From other counters, Lightning may skip the hooks that start or end an epoch, cut an epoch
    short, or count it twice. It also counts an epoch as done if `max_steps` ended it early.

    Args:
        loop: The state of Lightning's fit loop.
        saved: Our state, to which this adds what earlier formats lack.
    """
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if "due" not in saved:
        format_2.add_what_was_due(saved, epochs["total"], batches)
    if saved["epoch"] < 0:
        return
    begun = saved["epoch"] + 1
    done = begun if saved["closed"] else saved["epoch"]
    for counts in epochs.values():
        counts.update(ready=begun, started=begun, processed=done, completed=done)
    for counts in batches["total"], batches["current"]:
        counts.update(dict.fromkeys(counts, counts["processed"]))
    batches["is_last_batch"] &= saved["finished"] and not saved["closed"]
