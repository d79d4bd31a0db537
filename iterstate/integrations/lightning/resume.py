"""A callback that makes Lightning resume exactly, given a training loader of ours."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from ...api.loader import Loader
from ...engine.resumable import allowances
from ...errors import MismatchError, warn
from ...store import generators
from ..common import for_trainer, refusal, replaced
from . import shared
from .fit import Fit


class Resume(shared.lightning.Callback):  # type: ignore[misc]
    """Makes `fit(ckpt_path=...)` go on exactly as the saved run would have.

    The training loader must be one `iterstate.integrations.torch.DataLoader` or `its.Loader`. It
    may come from a `LightningDataModule`, from the model, or from the call of `fit`. Each
    checkpoint then holds every rank's position after the last finished batch, and its global
    random generators, metrics and half-accumulated gradients. What validation, `on_train_batch_end`
    and `on_train_epoch_end` draw from those generators does not affect training.

    Args:
        strict: Whether to refuse a checkpoint that was saved without this callback, or that does
            not fit. If False, such a checkpoint gives a warning, and its epoch starts again with
            the saved weights, optimizer and step. A checkpoint that fits still resumes exactly.
        allow: The changes to accept in the loader, with a warning: "data" for changed input data,
            "mix" for changed sources or weights of a mix, "stages" for stages that were added,
            removed or resized, and "functions" to vouch that edited functions give the same
            results. A known number of batches may change only between epochs.

    Raises:
        TypeError: In `fit`, if the training loader is not one of these, or if there are several.
        MismatchError: In `fit`, if `strict` is set and the checkpoint was saved without this
            callback, or does not fit the loader or the gradient accumulation.
        ValueError: If `allow` has an unknown name. In `fit`, if a sharded strategy would be saved
            inside gradient accumulation.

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

    def state_dict(self) -> dict[str, Any]:
        """Return the state of all ranks. They must all call this, as Lightning does to save."""
        return self._fit.own_state() if self._fit else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a saved state until the first batch is due."""
        if self._fit and self._fit.trainer.state.fn == "fit":
            self._fit.saved = self._fit.loaded = dict(state_dict)


class _EpochBatches(shared.TrainingBatches):
    """The user's loader, whose epochs are Lightning's."""

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def state_dict(self) -> dict[str, Any]:
        """Return a key that explains the error if the checkpoint is loaded without the callback."""
        return {"saved by the Resume callback, which is needed to load it": None}

    def begin_epoch(self, epoch: int) -> None:
        if self.loader.position:  # Something has read from it. set_epoch rewinds only on a change.
            self.loader.set_epoch(epoch + 1)
        self.loader.set_epoch(epoch)

    def has_left(self, epoch: int) -> bool:
        return self.loader.epoch != epoch


class _Fit(Fit):
    """A call of `fit` that adopts the user's loader. A `DataModule` brings its own instead."""

    def __init__(self, trainer: Any, strict: bool, allow: frozenset[str]) -> None:
        super().__init__(trainer)
        self.strict, self.allow = strict, allow
        self.loaded: dict[str, Any] | None = None  # The callback's state in the checkpoint.
        self.saved_loader: Loader[Any] | None = None  # The loader that this state belongs to.
        self.starts_again = False  # Whether the checkpoint does not fit, and that is accepted.
        self.wrap(trainer.strategy, "process_dataloader", self.process_dataloader)
        self.wrap(self.loop, "setup_data", self.setup_data)

    def setup_data(self, original: Callable[[], None]) -> None:
        """Let Lightning ask for the loader. After a restore, it asks as the saved run last did."""
        before, saved = self.batches, self.loaded
        with contextlib.ExitStack() as stack:
            if saved and before is None:
                counts = self.loop.epoch_progress.current  # Set `trainer.current_epoch` back.
                stack.enter_context(replaced(counts, "processed", saved["loaded_in"]))
                stack.enter_context(replaced(counts, "completed", saved["loaded_in"]))
                stack.enter_context(shared.drawing_from(self.saved_generators(saved)[2]))
            state = generators.capture()
            original()
        if self.batches is not None and self.batches is not before:
            self.before_load, self.batches.is_empty = shared.encode(state), False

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
        trainer = self.trainer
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
            self.batches.close()
        self.batches = _EpochBatches(loader, trainer)
        return original(self.batches)

    def start_training(self, original: Callable[[], None]) -> None:
        trainer, saved = self.trainer, self.saved
        if len(self.loop._combined_loader.flattened) > 1:
            raise TypeError(
                "Resume takes one training loader. Join several into one its.Loader, with its.zip"
            )
        if not isinstance(self.batches, _EpochBatches):
            return super().start_training(original)
        if trainer.ckpt_path and trainer.global_step and not saved:
            self.does_not_fit("the checkpoint was saved without Resume, so it has no data position")
        super().start_training(original)
        if saved:
            if not saved["finished"]:
                self.check(saved)
            self.loop._last_train_dl_reload_epoch = saved["loaded_in"]
            self.saved_loader = self.batches.loader

    def load_position(self) -> None:
        if not isinstance(batches := self.batches, _EpochBatches):
            return
        # A reload may have replaced the loader that was saved.
        if self.saved and batches.loader is self.saved_loader and not self.starts_again:
            with generators.borrowed() as seed:
                seed(0)  # The loader restores generators that stay the same after it is loaded.
                shard = shared.data_parallel(self.trainer, self.group)
                try:
                    batches.loader._load(self.saved["pipelines"], self.allow, shard)
                except MismatchError as error:
                    self.does_not_fit(for_trainer(error, "Resume"), error.comparison)
        if self.starts_again and not self.steps._num_ready_batches_reached():
            batches.progress.reset_on_run()
            self.trainer.lightning_module.zero_grad()
            self.steps._results.reset()
            self.saved = None
        self.starts_again = False

    def length(self) -> int | None:
        """Return the loader's number of batches in an epoch, if that is known."""
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(self.batches or ())
        return None

    def own_state(self) -> dict[str, Any]:
        """Return the callback's state. It has none beside a `DataModule`, which holds it all."""
        if not isinstance(self.batches, _EpochBatches | None):
            return {}
        if self.saved or self.epoch is None:
            return self.saved or {}
        return self.state_dict() | {
            "length": self.length(),
            "loaded_in": self.loop._last_train_dl_reload_epoch,
        }
