"""A callback that makes Lightning resume exactly, given a training loader of ours."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...api.loader import Loader
from ...engine.state import allowances
from ...errors import MismatchError, need, warn
from ...store import generators
from .._feed import for_trainer, generators_kept, refusal, side_pass
from ..torch import Group
from . import shared
from .plateau import Plateaus

_lightning = need("lightning.pytorch", "lightning")


class Resume(_lightning.Callback):  # type: ignore[misc, name-defined]
    """Makes `fit(ckpt_path=...)` go on exactly as the saved run would have.

    The training loader must be one `iterstate.integrations.torch.DataLoader` or `its.Loader`. It
    may come from a `LightningDataModule`, from the model, or from the call of `fit`. Each
    checkpoint then holds every rank's position after the last finished step, and every rank's
    global random generators. What validation draws from those does not affect training.

    Args:
        strict: Whether to refuse a checkpoint that was saved without this callback, or that does
            not fit. If False, such a checkpoint gives a warning, and its epoch starts again with
            the saved weights, optimizer and step. A checkpoint that fits still resumes exactly.
        allow: The changes to accept in the loader, with a warning: "data" for changed input data,
            "mix" for changed sources or weights of a mix, and "stages" for stages that were added,
            removed or resized. A known number of batches may change only between epochs.

    Raises:
        TypeError: In `fit`, if the training loader is not one of these, or if there are several.
        MismatchError: In `fit`, if `strict` is set and the checkpoint was saved without this
            callback, or does not fit the loader or the gradient accumulation.
        ValueError: If `allow` has an unknown name.

    Example:
        >>> import lightning, torch
        >>> from iterstate.integrations.lightning import Resume
        >>> from iterstate.integrations.torch import DataLoader
        >>> class Model(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(2, 1)
        ...     def training_step(self, batch):
        ...         print(batch.tolist())
        ...         return self.layer(batch.float()).sum()
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters())
        >>> def fit(steps, checkpoint=None):
        ...     trainer = lightning.Trainer(
        ...         max_steps=steps, callbacks=[Resume()], barebones=True, devices=1
        ...     )
        ...     trainer.fit(Model(), DataLoader(range(8), 2), ckpt_path=checkpoint)
        ...     trainer.save_checkpoint("last.ckpt")
        >>> fit(2)
        [0, 1]
        [2, 3]
        >>> fit(3, "last.ckpt")
        [4, 5]
    """

    def __init__(self, *, strict: bool = True, allow: Iterable[str] = ()) -> None:
        self._strict, self._allow = strict, allowances(allow)
        self._fit: _Fit | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Take part in the loops of `fit`."""
        if stage == "fit":
            self._fit = _Fit(trainer, self._strict, self._allow)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Leave the trainer as it was, and stop the loader's workers."""
        if self._fit:
            self._fit.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Do as `teardown` does, which Lightning does not call after an error."""
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        """Return the state of all ranks. They must all call this, as Lightning does to save."""
        return self._fit.state_dict() if self._fit else {}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Keep the saved state until the first batch is due, and mend Lightning's counters."""
        if self._fit:
            self._fit.saved = checkpoint["callbacks"].get(self.state_key)
            if self._fit.saved:
                _mend_progress(checkpoint["loops"]["fit_loop"], self._fit.saved)


class _EpochBatches(shared.TrainingBatches):
    """Stands in for the user's loader. Only the pass that an epoch trains on moves that loader.

    Lightning also iterates over a loader as it sets it up, before the state or the epoch is set.
    Those passes are empty. Any other pass is a hook's, and reads from a copy.
    """

    def __init__(self, loader: Loader[Any], trainer: Any) -> None:
        super().__init__(loader, trainer)
        self.is_due = False  # Whether the next pass is the real one.
        self.is_empty = True  # Whether Lightning is setting it up.
        self.ends_at: int | None = None  # The count of batches at which the loader ran out.
        # The generators' state before each of the last reads, by the count of earlier batches.
        self.before_reads: deque[tuple[int, dict[str, Any]]] = deque(maxlen=2)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def state_dict(self) -> dict[str, Any]:
        """Return a key that explains the error if the checkpoint is loaded without the callback."""
        return {"saved by the Resume callback, which is needed to load it": None}

    def one_epoch(self) -> Iterator[Any]:
        is_due, self.is_due = self.is_due, False
        if is_due:
            return self.recorded(self.read())
        return iter(()) if self.is_empty else side_pass(self.loader)

    def read(self) -> Iterator[Any]:
        count, self.ends_at = self.progress.total.processed, None
        self.before_reads.append((count, generators.capture()))
        for batch in self.loader._rest_of_epoch():
            yield batch
            count += 1
            self.before_reads.append((count, generators.capture()))
        self.ends_at = count

    def encoded_generators(self, held: dict[str, Any] | None, in_step: bool) -> list[bytes]:
        """Return the generators' state to go on with, and the one to read the next batch with.

        They differ if Lightning has read that batch ahead, before the last step.
        """
        going_on = self.before_reads[-1][1] if in_step else held
        reading = dict(self.before_reads).get(self.progress.total.processed, going_on)
        return [shared.encode_generators(state) for state in (going_on, reading)]


class _Fit:
    """One call of `fit`. It wraps methods of the trainer, where Lightning has no hook."""

    def __init__(self, trainer: Any, strict: bool, allow: frozenset[str]) -> None:
        self.strict, self.allow, self.plateaus = strict, allow, Plateaus(trainer)
        self.trainer, self.group, self.loop = trainer, Group(), trainer.fit_loop
        self.batches: _EpochBatches | None = None
        self.saved: dict[str, Any] | None = None  # A state that the loader has yet to be given.
        self.saved_loader: Loader[Any] | None = None  # The loader that this state belongs to.
        self.epoch: int | None = None  # The latest epoch whose batches have begun.
        self.before_validation: dict[str, Any] | None = None
        self.for_read_ahead: bytes | None = None  # The generators' state for the first read.
        self.before_load: bytes | None = None  # Their state when the loader was asked for.
        self.starts_again = False  # Whether the checkpoint does not fit, and that is accepted.
        self.saved_before_end = False  # Whether the latest checkpoint leaves out the epoch's end.
        self.undo = contextlib.ExitStack()
        self.wrap(trainer.strategy, "process_dataloader", self.process_dataloader)
        self.wrap(self.loop, "on_run_start", self.start_training)
        self.wrap(self.loop.epoch_loop, "on_run_start", self.start_epoch)
        self.wrap(self.loop.epoch_loop.val_loop, "run", self.validate)
        self.wrap(self.loop, "setup_data", self.setup_data)
        self.wrap(self.loop, "on_advance_end", self.end_epoch)
        self.wrap(self.loop.epoch_loop, "update_lr_schedulers", self.plateaus.update)
        self.wrap(self.loop.epoch_loop.val_loop, "_on_evaluation_end", self.plateaus.end_validation)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
        self.undo.callback(vars(owner).pop, name, None)

    def close(self) -> None:
        self.undo.close()
        if self.batches is not None:
            self.batches.loader.close()

    def setup_data(self, original: Callable[[], None]) -> None:
        """Let Lightning ask for the loader. After a restore, it asks as the saved run last did."""
        before, saved = self.batches, self.saved
        with contextlib.ExitStack() as stack:
            if saved and before is None:
                stack.enter_context(shared.in_epoch(self.trainer, saved["loaded_in"]))
                if len(saved["generators"]) == self.group.world_size:
                    stack.enter_context(generators_kept())
                    shared.set_generators(saved["generators"][self.group.rank][2])
            state = generators.capture()
            original()
        if self.batches is not None and self.batches is not before:
            self.before_load, self.batches.is_empty = shared.encode_generators(state), False

    def does_not_fit(self, problem: str, comparison: str = "") -> None:
        """Refuse the checkpoint, or warn that its epoch starts again."""
        size = self.group.world_size
        if self.saved and (before := len(self.saved["generators"])) != size:
            problem = f"the world size was {before} and is now {size}, and {problem}"
        if self.strict:
            raise refusal(
                f"{problem}. Resume(strict=False) accepts this: it keeps the weights, the "
                "optimizer and the step, and starts an unfinished epoch again",
                comparison,
            ) from None
        warn(f"{problem}. This run is not exact, and starts an unfinished epoch again")
        self.starts_again = True

    def check(self, saved: dict[str, Any]) -> None:
        """Compare what must not change during an epoch."""
        trainer, kind = self.trainer, _lightning.callbacks.GradientAccumulationScheduler
        if any(isinstance(callback, kind) for callback in trainer.callbacks):
            trainer.accumulate_grad_batches = saved["accumulate"]  # It acts as an epoch starts.
        if saved["length"] != (length := self.length()):
            self.does_not_fit(
                f"the checkpoint was saved in an epoch of {saved['length']} batches, which now has "
                f"{length}. Resume with the same data, batch size and world size"
            )
        elif saved["accumulate"] != trainer.accumulate_grad_batches:
            self.does_not_fit(
                f"the checkpoint's epoch has accumulate_grad_batches={saved['accumulate']}, which "
                f"is now {trainer.accumulate_grad_batches}. Set it back until that epoch has ended"
            )

    def process_dataloader(self, original: Callable[[Any], Any], loader: Any) -> Any:
        """Adopt the training loader, which Lightning has just sharded."""
        trainer = self.trainer
        is_for_training = not (trainer.validating or trainer.sanity_checking)
        if not is_for_training or isinstance(loader, shared.TrainingBatches):  # From a DataModule.
            return original(loader)
        if not isinstance(loader, Loader):
            raise TypeError(
                f"Resume cannot save the training loader, which is a {type(loader).__module__}."
                f"{type(loader).__name__}. Make it with iterstate.integrations.torch.DataLoader"
            )
        if self.batches is not None and self.batches.loader is not loader:
            self.batches.loader.close()
        self.batches = _EpochBatches(loader, trainer)
        return original(self.batches)

    def start_training(self, original: Callable[[], None]) -> None:
        """Run the `on_train_start` hooks, and then restore all but the loader's position."""
        trainer, saved = self.trainer, self.saved
        if len(self.loop._combined_loader.flattened) > 1:
            raise TypeError(
                "Resume takes one training loader. Join several into one its.Loader, with its.zip"
            )
        if self.batches is not None and trainer.ckpt_path and trainer.global_step and not saved:
            self.does_not_fit("the checkpoint was saved without Resume, so it has no data position")
        original()
        if not saved or self.batches is None:
            return
        if saved["accumulated"]:
            warn(_lost_gradients(saved["accumulated"]))
        if not saved["finished"]:
            self.check(saved)
        if _starts_next_epoch(saved):
            self.loop.epoch_loop.restarting = False
        self.loop._last_train_dl_reload_epoch = saved["loaded_in"]
        for callback in trainer.checkpoint_callbacks:
            # It would save this step again after the next batch, inside gradient accumulation.
            callback._last_global_step_saved = trainer.global_step
        self.saved_loader = self.batches.loader
        if both := shared.saved_generators(saved, self.group):
            shared.set_generators(both[0])
            self.for_read_ahead = None if saved["finished"] else both[1]
        if saved["plateaus"]:
            self.plateaus.catch_up(saved["plateaus"], saved["epoch"])

    def start_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Put the loader at its position, after the hooks that start an epoch, and begin a pass."""
        if self.batches is None:
            return original(fetcher)
        self.batches.is_empty = True
        original(fetcher)
        self.batches.is_empty = False
        loader, saved, epoch = self.batches.loader, self.saved, self.trainer.current_epoch
        # A reload may have replaced the loader that was saved.
        if saved and loader is self.saved_loader and not self.starts_again:
            with generators.borrowed() as seed:
                seed(0)  # The loader restores generators that stay the same after it is loaded.
                shard = shared.data_parallel(self.trainer, self.group)
                try:
                    loader._load(saved["pipelines"], self.allow, shard)
                except MismatchError as error:
                    self.does_not_fit(for_trainer(error, "Resume"), error.comparison)
        if self.starts_again and not self.loop.epoch_loop._num_ready_batches_reached():
            self.batches.progress.reset_on_run()
            saved = self.for_read_ahead = None
        self.saved, self.epoch, self.starts_again = None, epoch, False
        if not saved or saved["epoch"] != epoch:
            if loader.position:  # Something has read from it. set_epoch rewinds only on a change.
                loader.set_epoch(epoch + 1)
            loader.set_epoch(epoch)
        elif saved["finished"] or loader.epoch != epoch:  # Only the hooks at its end are left.
            return
        self.batches.is_due, for_read_ahead, self.for_read_ahead = True, self.for_read_ahead, None
        with generators_kept() if for_read_ahead else contextlib.nullcontext():
            shared.set_generators(for_read_ahead)
            iter(fetcher)  # If the length is unknown, this reads a batch.
        fetcher.fetched += self.batches.progress.current.ready

    def end_epoch(self, original: Callable[[], None]) -> None:
        """Run the hooks that end an epoch, and warn if a resumed run would miss their draws."""
        self.loop._restarting = False  # Or else Lightning leaves out a ReduceLROnPlateau's step.
        before = generators.capture()
        original()
        if self.saved_before_end and generators.drawn_since(before):
            warn(
                "on_train_epoch_end drew from the global generators after the latest checkpoint. A "
                "run that resumes from it leaves that hook out, and is not exact. Give the hook a "
                "generator of its own, or also save at the ends of epochs"
            )
        self.saved_before_end = False

    def validate(self, original: Callable[[], Any]) -> Any:
        """Validate, and put the generators back. A resumed run may not validate at this step."""
        self.before_validation = before = generators.capture()
        result = original()
        generators.put_back(before)
        self.before_validation = None
        return result

    def length(self) -> int | None:
        """Return the loader's number of batches in an epoch, if that is known."""
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(self.batches or ())
        return None

    def state_dict(self) -> dict[str, Any]:
        if self.saved or self.batches is None or self.epoch is None:
            return self.saved or {}
        trainer, progress = self.trainer, self.batches.progress
        trained = progress.current.processed
        in_step = progress.current.ready > trained
        # The last test is for a stream that ends before limit_train_batches.
        finished = not in_step and (
            progress.is_last_batch
            or trained >= trainer.num_training_batches
            or self.batches.ends_at == progress.total.processed
        )
        epochs = self.loop.epoch_progress.total
        is_open = epochs.processed < epochs.started
        self.saved_before_end = finished and is_open and self.before_validation is None
        accumulated = 0 if finished else trained % trainer.accumulate_grad_batches
        if accumulated:
            warn(_lost_gradients(accumulated))
        both = self.batches.encoded_generators(self.before_validation, in_step)
        return self.batches.gather(trainer, self.group, [*both, self.before_load]) | {
            "epoch": self.epoch,
            "finished": finished,
            "validating": self.before_validation is not None,
            "accumulated": accumulated,
            "accumulate": trainer.accumulate_grad_batches,
            "plateaus": self.plateaus.state_dict(in_step, is_open),
            "length": self.length(),
            "loaded_in": self.loop._last_train_dl_reload_epoch,
        }


def _starts_next_epoch(saved: dict[str, Any]) -> bool:
    return bool(saved["finished"] and not saved["validating"])


def _mend_progress(loop: dict[str, Any], saved: dict[str, Any]) -> None:
    """Set a checkpoint's counters to the start of the next epoch, or to a point between two steps.

    From other counters, Lightning may skip the hooks that start an epoch, cut an epoch short, or
    count it twice. It also counts an epoch as done if `max_steps` ended it early.
    """
    begun, advance = saved["epoch"] + 1, _starts_next_epoch(saved)
    done = begun if advance else saved["epoch"]
    for counts in loop["epoch_progress"].values():
        counts.update(ready=begun, started=begun, processed=done, completed=done)
    batches = loop["epoch_loop.batch_progress"]
    if batches["total"]["completed"] < batches["total"]["processed"] and not saved["accumulated"]:
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1  # The loggers' step.
    for counts in batches["total"], batches["current"]:
        counts.update(dict.fromkeys(counts, counts["processed"]))
    batches["is_last_batch"] = saved["finished"] and not advance


def _lost_gradients(batches: int) -> str:
    return (
        f"this checkpoint falls inside gradient accumulation, after {batches} of a step's batches. "
        "Lightning does not save their gradients, so a run that resumes from it is not exact. Save "
        "with every_n_train_steps, or make val_check_interval a multiple of accumulate_grad_batches"
    )
