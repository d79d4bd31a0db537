"""A Lightning DataModule that resumes exactly from a checkpoint at any step."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ... import args
from ...api.loader import Loader
from ...api.pipeline import Pipeline
from ...engine.resumable import allowances
from ...errors import MismatchError
from .. import common
from ..common import Batches, PerRank
from ..torch import Group
from . import shared
from .fit import Fit
from .shared import lightning, torch


class DataModule(lightning.LightningDataModule):  # type: ignore[misc]
    """Feeds Lightning from a pipeline, and saves its position in Lightning's checkpoints.

    Each checkpoint holds every rank's position after the last finished batch, and all else that
    `Resume` would add. NumPy arrays in a pipeline's batches become tensors.

    Args:
        train: A function `(rank, world_size) -> Pipeline` that returns the batches of one
            data-parallel rank. Give all ranks the same number of batches, or DDP hangs.
        val: The validation data, if any: a pipeline, a torch loader, a list of batches, or a list
            or dict of pipelines and loaders. It may also be a function `(rank, world_size)` that
            returns this rank's part of one of these.
        allow: The changes to accept in a checkpoint's pipeline, with a warning: "data" for changed
            input data, "mix" for changed sources or weights of a mix, "stages" for stages that
            were added, removed or resized, and "functions" to vouch that edited functions give the
            same results.

    Raises:
        TypeError: If `train` is not a function, or at validation if `val` is none of the above.
        ValueError: If `allow` has an unknown name. In `fit`, if the ranks' pipelines have known
            lengths that differ, or if a sharded strategy would be saved inside accumulation.

    Example:
        >>> import lightning, torch
        >>> import iterstate as its
        >>> from iterstate.integrations.lightning import DataModule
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
        ...     data = DataModule(lambda rank, size: its.range(8).shard(rank, size).batch(2))
        ...     trainer = lightning.Trainer(max_steps=steps, barebones=True, devices=1)
        ...     trainer.fit(Model(), datamodule=data, ckpt_path=checkpoint)
        ...     trainer.save_checkpoint("last.ckpt")
        >>> fit(2)
        [0, 1]
        [2, 3]
        >>> fit(3, "last.ckpt")
        [4, 5]
    """

    def __init__(self, train: PerRank, val: Any = None, *, allow: Iterable[str] = ()) -> None:
        super().__init__()
        self._train = args.function("train", train)
        self._allow = allowances(allow)
        self._loader: Loader[Any] | None = None
        self._fit: Fit | None = None  # The latest call of `fit`.
        self._state: dict[str, Any] | None = None
        if val is not None:  # Lightning validates if the method is overridden.
            self.val_dataloader = functools.partial(self._for_validation, val, sharded=False)

    @functools.cached_property
    def _group(self) -> Group:
        """All ranks of the job. It is made on first use, when Lightning has started them."""
        return Group()

    def train_dataloader(self) -> Any:
        """Return this rank's training batches, from the restored position if there is one.

        Lightning calls this in `fit`.

        Raises:
            MismatchError: If the checkpoint that is being resumed has a state that does not fit
                the pipeline.
        """
        if self._loader is None:
            shard = shared.data_parallel(self.trainer, self._group)
            loader = Loader(common.for_torch(self._train, "train", shard.rank, shard.world_size))
            if self._state is not None:
                try:
                    loader._load(self._state["pipelines"], self._allow, shard)
                except MismatchError as error:
                    text = common.for_trainer(error, "DataModule")
                    raise common.refusal(text, error.comparison) from None
            self._loader = loader
        if self.trainer.state.status != "running" or self.trainer.state.fn != "fit":
            return Batches(self._loader, functools.partial(common.extra_pass, self._loader))
        fit = self._fit = Fit.of(self.trainer)
        if fit.batches is None or fit.batches.loader is not self._loader:
            fit.batches = _PipelineBatches(self._loader, self.trainer)
            fit.saved, self._state = self._state, None
            fit.wrap(fit.loop, "on_run_start", functools.partial(self._start_training, fit))
        fit.batches.is_empty |= fit.loop._should_reload_train_dl > 0
        return fit.batches

    def _start_training(self, fit: Fit, original: Callable[[], None]) -> None:
        trainer = self.trainer
        if not fit.saved and fit.epoch is None and trainer.ckpt_path and trainer.global_step:
            raise MismatchError(
                "the checkpoint has no state of this DataModule, so the data would start "
                "again. To accept that, load only the weights, with load_from_checkpoint"
            )
        counts = fit.group.all_gather(trainer.num_training_batches)
        stops_before = 0 <= trainer.max_steps * trainer.accumulate_grad_batches < min(counts)
        if len(set(counts)) > 1 and not stops_before:
            raise ValueError(
                f"the ranks have {counts} batches in an epoch, so some would wait for ever for the "
                "others. Use shard(rank, world_size, drop_remainder=True), or limit_train_batches"
            )
        original()

    def _validation_pass(self, val: Any) -> Iterator[Any]:
        """Yield the validation batches from their start."""
        if isinstance(val, Loader):  # set_epoch rewinds only if the epoch changes.
            val.set_epoch(1)
            val.set_epoch(0)
        yield from val.iterate() if isinstance(val, Pipeline) else val

    def _for_validation(self, val: Any, sharded: bool) -> Any:
        if callable(val) and not isinstance(val, Iterable):
            shard = shared.data_parallel(self.trainer, self._group)
            return self._for_validation(val(shard.rank, shard.world_size), sharded=True)
        if isinstance(val, dict):
            return {name: self._for_validation(part, sharded) for name, part in val.items()}
        if isinstance(val, list | tuple) and val and all(map(_is_loader, val)):
            return [self._for_validation(part, sharded) for part in val]
        if isinstance(val, Pipeline):
            val = common.with_tensors(val)
        elif not isinstance(val, Iterable) or isinstance(val, Iterator | str):
            raise TypeError(
                "val must be a pipeline, a loader or a list of batches, or a function that "
                f"returns one, not a {type(val).__name__}"
            )
        elif not sharded:  # Lightning adds its DistributedSampler only to a loader that it can see.
            stage = lightning.trainer.states.RunningStage.VALIDATING
            val = self.trainer._data_connector._prepare_dataloader(val, shuffle=False, mode=stage)
        return Batches(val, functools.partial(self._validation_pass, val))

    def state_dict(self) -> dict[str, Any]:
        """Return the positions and the other states of all ranks, for a checkpoint.

        Every rank must call this at the same time, as Lightning does when it saves.
        """
        return self._state or (self._fit.state_dict() if self._fit else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a saved state, which the next call of `train_dataloader` checks and resumes from.

        Args:
            state_dict: What `state_dict` returned.
        """
        self._loader, self._state, trainer = None, dict(state_dict), self.trainer
        if trainer and trainer.state.status == "running" and trainer.state.fn == "fit":
            Fit.of(trainer).saved = self._state  # Lightning's counters are loaded next.


def _is_loader(value: Any) -> bool:
    return callable(value) or isinstance(value, Pipeline | Loader | torch.utils.data.DataLoader)


class _PipelineBatches(shared.TrainingBatches):
    """A pipeline's batches. Each of Lightning's epochs starts where the one before stopped."""

    def begin_epoch(self, epoch: int) -> None:
        self.rewind_to_trained()

    def rest_of_epoch(self) -> Iterator[Any]:
        return common.endless(self.loader) if self.is_sized() else iter(self.loader)

    def is_sized(self) -> bool:
        return isinstance(self.loader._pipeline._recipe.length, int)

    def has_left(self, epoch: int) -> bool:
        """A stream that ends before `limit_train_batches` also ends Lightning's epoch."""
        return bool(
            self.progress.current.processed and not (self.is_sized() or self.loader.position)
        )

    def rewind_to_trained(self) -> None:
        """Move the loader back over any batch that was read and not trained on."""
        if (snapshot := self.trained_snapshot()) is not self.loader._snapshot():
            self.loader._rewind(snapshot)
        self.snapshots.clear()

    def close(self) -> None:
        """Close the pipeline's workers and files. A later `fit` goes on from here."""
        self.rewind_to_trained()
        super().close()
