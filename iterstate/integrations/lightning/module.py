"""A Lightning DataModule that resumes exactly from a checkpoint at any step."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from ... import args
from ...api.loader import Loader
from ...api.pipeline import Pipeline
from ...engine.state import allowances
from ...errors import MismatchError, need
from .._feed import (
    Batches,
    PerRank,
    endless,
    for_torch,
    for_trainer,
    refusal,
    side_pass,
    with_tensors,
)
from ..torch import Group
from . import shared

_lightning, _torch = need("lightning.pytorch", "lightning"), need("torch", "torch")


class DataModule(_lightning.LightningDataModule):  # type: ignore[misc, name-defined]
    """Feeds Lightning from a pipeline, and saves its position in Lightning's checkpoints.

    Each checkpoint holds every rank's position after the last finished step, and every rank's
    global random generators. NumPy arrays in a pipeline's batches become tensors.

    Args:
        train: A function `(rank, world_size) -> Pipeline` that returns the batches of one
            data-parallel rank. Give all ranks the same number of batches, or DDP hangs.
        val: The validation data, if any: a pipeline, a torch loader, a list of batches, or a list
            or dict of pipelines and loaders. It may also be a function `(rank, world_size)` that
            returns this rank's part of one of these.
        allow: The changes to accept in a checkpoint's pipeline, with a warning: "data" for changed
            input data, "mix" for changed sources or weights of a mix, and "stages" for stages that
            were added, removed or resized.

    Raises:
        TypeError: If `train` is not a function, or at validation if `val` is none of the above.
        ValueError: If `allow` has an unknown name.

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
        self._feed: _PipelineBatches | None = None
        self._state: dict[str, Any] | None = None
        if val is not None:  # Lightning validates if the method is overridden.
            self.val_dataloader = functools.partial(self._for_validation, val, sharded=False)

    @functools.cached_property
    def _group(self) -> Group:
        """All ranks of the job. It is made on first use, when Lightning has started them."""
        return Group()

    def _data_parallel(self) -> Any:
        return shared.data_parallel(self.trainer, self._group)

    def train_dataloader(self) -> Any:
        """Return this rank's training batches, from the restored position if there is one.

        Lightning calls this in `fit`.

        Raises:
            MismatchError: If the checkpoint that is being resumed has no state of this module, or
                one that does not fit the pipeline.
        """
        group, shard, state = self._group, self._data_parallel(), self._state
        if self._feed is None:
            if state is None and self.trainer.ckpt_path and self.trainer.global_step:
                raise MismatchError(
                    "the checkpoint has no state of this DataModule, so the data would start "
                    "again. To accept that, load only the weights, with load_from_checkpoint"
                )
            pipeline = for_torch(self._train, "train", shard.rank, shard.world_size)
            feed = _PipelineBatches(pipeline, self.trainer)
            if state is not None:
                try:
                    feed.loader._load(state["pipelines"], self._allow, shard)
                except MismatchError as error:
                    raise refusal(for_trainer(error, "DataModule"), error.comparison) from None
                self._reset_batch_index(feed)
                feed.generators = shared.saved_generators(state, group)
            self._feed, self._state = feed, None
        return self._feed

    def _reset_batch_index(self, feed: "_PipelineBatches") -> None:
        """Reset Lightning's batch index if the checkpoint was saved after an epoch's last step.

        Lightning does that itself only if it knows the number of batches.
        """
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        if feed.sized or feed.loader.position or not progress.current.processed:
            return
        if progress.total.completed < progress.total.processed:
            progress.current.reset()
            progress.current.completed = -1  # It is about to count that step as completed.
            progress.is_last_batch = True
        elif not progress.is_last_batch:  # The data ended before limit_train_batches.
            progress.current.reset()

    def _validation_pass(self, val: Any) -> Iterator[Any]:
        """Yield the validation batches from their start.

        The generators' state is kept for the next training step. What validation draws must not
        affect training, because a resumed run may not validate at this step.
        """
        if self._feed and self.trainer.state.fn == "fit":
            self._feed.generators = self._feed.generators or shared.encode_generators()
        if isinstance(val, Loader):  # set_epoch rewinds only if the epoch changes.
            val.set_epoch(1)
            val.set_epoch(0)
        yield from val.iterate() if isinstance(val, Pipeline) else val

    def _for_validation(self, val: Any, sharded: bool) -> Any:
        if callable(val) and not isinstance(val, Iterable):
            shard = self._data_parallel()
            return self._for_validation(val(shard.rank, shard.world_size), sharded=True)
        if isinstance(val, dict):
            return {name: self._for_validation(part, sharded) for name, part in val.items()}
        if isinstance(val, list | tuple) and val and all(map(_is_loader, val)):
            return [self._for_validation(part, sharded) for part in val]
        if isinstance(val, Pipeline):
            val = with_tensors(val)
        elif not isinstance(val, Iterable) or isinstance(val, Iterator | str):
            raise TypeError(
                "val must be a pipeline, a loader or a list of batches, or a function that "
                f"returns one, not a {type(val).__name__}"
            )
        elif not sharded:  # Lightning adds its DistributedSampler only to a loader that it can see.
            stage = _lightning.trainer.states.RunningStage.VALIDATING
            val = self.trainer._data_connector._prepare_dataloader(val, shuffle=False, mode=stage)
        return Batches(val, functools.partial(self._validation_pass, val))

    def state_dict(self) -> dict[str, Any]:
        """Return the positions and the generator states of all ranks, for a checkpoint.

        Every rank must call this at the same time, as Lightning does when it saves.
        """
        if self._feed is None:
            return self._state or {}
        generators = self._feed.generators or shared.encode_generators()
        return self._feed.gather(self.trainer, self._group, generators)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a saved state, which the next call of `train_dataloader` checks and resumes from.

        Args:
            state_dict: What `state_dict` returned.
        """
        self._feed, self._state = None, state_dict

    def teardown(self, stage: str) -> None:
        """Close the pipeline's workers and files after `fit`. A later `fit` goes on from there.

        Args:
            stage: What Lightning has just finished, such as "fit" or "validate".
        """
        if self._feed and stage == "fit":
            self._feed.rewind_to_trained()
            self._feed.loader.close()


def _is_loader(value: Any) -> bool:
    return callable(value) or isinstance(value, Pipeline | Loader | _torch.utils.data.DataLoader)


class _PipelineBatches(shared.TrainingBatches):
    """A pipeline's batches. Each of Lightning's epochs starts where the one before stopped."""

    def __init__(self, pipeline: Pipeline[Any], trainer: Any) -> None:
        super().__init__(Loader(pipeline), trainer)
        self.loop = trainer.fit_loop
        self.sized = isinstance(pipeline._recipe.length, int)
        self.generators: bytes | None = None  # The state that the next step must begin with.

    def rewind_to_trained(self) -> None:
        """Move the loader back over any batch that was read and not trained on."""
        if (snapshot := self.trained_snapshot()) is not self.loader._snapshot():
            self.loader._rewind(snapshot)
        self.snapshots.clear()

    def restore_generators(self) -> None:
        shared.set_generators(self.generators)
        self.generators = None

    def one_epoch(self) -> Iterator[Any]:
        def either() -> Iterator[Any]:
            combined = self.loop._combined_loader
            is_in_use = (
                combined is not None
                and self in combined.flattened
                and combined._iterator is not None
            )
            if is_in_use and batches not in combined._iterator.iterators:  # A hook is reading.
                yield from side_pass(self.loader)
            else:
                yield from self.for_training()

        batches = either()
        return batches

    def for_training(self) -> Iterator[Any]:
        self.rewind_to_trained()
        self.restore_generators()
        for batch in self.recorded(endless(self.loader) if self.sized else iter(self.loader)):
            yield batch
            self.restore_generators()
