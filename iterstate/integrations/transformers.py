"""A transformers Trainer whose `resume_from_checkpoint` goes on at once, with no replay."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .. import args as checks
from ..api.loader import Loader
from ..api.pipeline import Pipeline
from ..engine import Recipe
from ..errors import MismatchError, need, warn
from . import _feed

_transformers = need("transformers", "transformers")
_data = need("torch", "torch").utils.data

__all__ = ["Trainer"]


class Trainer(_transformers.Trainer):  # type: ignore[misc, name-defined]
    """A `transformers.Trainer` that trains on a pipeline, and saves its position in checkpoints.

    Args:
        *args: The arguments of `transformers.Trainer`.
        train_pipeline: A function `(rank, world_size) -> Pipeline` that returns the batches of one
            data-parallel rank. They go to the model with no collator and no further sharding.
            NumPy arrays become tensors. A pipeline of unknown length needs `max_steps`.
        **kwargs: The keyword arguments of `transformers.Trainer`. `eval_dataset` may also be a
            pipeline, or a function like `train_pipeline`, which is called with `(0, 1)`.

    Raises:
        TypeError: If `train_pipeline` is not a function.
        ValueError: If `train_dataset` is given as well.

    Example:
        >>> import torch, transformers
        >>> import iterstate as its
        >>> from iterstate.integrations.transformers import Trainer
        >>> class Model(torch.nn.Linear):
        ...     def forward(self, x):
        ...         return {"loss": super().forward(x.float()).square().sum()}
        >>> def batches(rank, world_size):
        ...     return its.range(8).shard(rank, world_size).map(lambda x: {"x": x}).batch(2)
        >>> args = transformers.TrainingArguments("run", max_steps=3, use_cpu=True)
        >>> trainer = Trainer(Model(2, 1), args, train_pipeline=batches)
        >>> trainer.remove_callback(transformers.ProgressCallback)
        >>> trainer.remove_callback(transformers.PrinterCallback)
        >>> trainer.train().global_step
        3
        >>> args.max_steps = 5
        >>> trainer.train(resume_from_checkpoint=True).global_step
        5
    """

    def __init__(self, *args: Any, train_pipeline: _feed.PerRank, **kwargs: Any) -> None:
        self._train_pipeline = checks.function("train_pipeline", train_pipeline)
        super().__init__(*args, **kwargs)
        if self.train_dataset is not None:
            raise ValueError("give train_pipeline or train_dataset, not both")
        self._loader: Loader[Any] | None = None
        self._step_start: dict[int, Any] = {}  # The latest step, and the position before its reads.

    def _rank_and_size(self) -> tuple[int, int]:
        """Return the data-parallel rank and size. Ranks that split one model are neighbours."""
        per_model = self.get_tp_size() * self.get_cp_size()
        return self.args.process_index // per_model, self.args.world_size // per_model

    def _new_loader(self) -> Loader[Any]:
        pipeline = _feed.for_torch(self._train_pipeline, "train_pipeline", *self._rank_and_size())
        return Loader(pipeline)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as `transformers.Trainer.train` does. A resumed run reads no batch twice.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the latest in `output_dir`.
            *args: Passed on to `transformers.Trainer.train`.
            **kwargs: Passed on likewise.

        Returns:
            The `TrainOutput` of transformers. The class has an example.

        Raises:
            MismatchError: If the saved state does not fit the pipeline, or if the checkpoint has
                none and `ignore_data_skip` is not set.
            CorruptError: If a rank's state file is missing or damaged.
        """
        folder = resume_from_checkpoint
        if folder is True:
            folder = _transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)
        self._loader, self._step_start = self._new_loader(), {}
        if folder and not any(Path(folder).glob("iterstate-*.json")) and Path(folder).is_dir():
            text = f"{folder} has no state of the input pipeline, so the data would start again"
            if not self.args.ignore_data_skip:
                raise MismatchError(f"{text}. To accept that, set ignore_data_skip=True")
            warn(text)
        elif folder:
            _feed.load_rank_files(self._loader, Path(folder), *self._rank_and_size())
        with self._loader:
            return super().train(folder or resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        """Return this rank's training batches, which go on from one epoch into the next.

        They are not given to accelerate, which would shard them again and read ahead.
        """
        loader = self._loader or self._new_loader()
        return _feed.Batches(loader, lambda: _feed.endless(loader))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the loader that `evaluate` reads.

        Args:
            eval_dataset: A pipeline, a function like `train_pipeline`, or anything that
                transformers takes here. By default it is the trainer's `eval_dataset`.
        """
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self._pipeline_loader(self.eval_dataset[data] if isinstance(data, str) else data)
        return super().get_eval_dataloader(eval_dataset) if loader is None else loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the loader that `predict` reads.

        Args:
            test_dataset: A pipeline, a function like `train_pipeline`, or a data set.
        """
        loader = self._pipeline_loader(test_dataset)
        return super().get_test_dataloader(test_dataset) if loader is None else loader

    def _pipeline_loader(self, data: Any) -> Any:
        """Return a loader for evaluation, or None unless `data` is a pipeline or returns one.

        Every rank builds the whole pipeline and accelerate divides it, so all ranks end together.
        """
        if callable(data) and not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
            data = _feed.for_torch(data, "eval_dataset", 0, 1)
        elif not isinstance(data, Pipeline):
            return None
        elif _is_batched(data._recipe):
            data = _feed.with_tensors(data)
        else:
            collate = self._get_collator_with_removed_columns(self.data_collator, "evaluation")
            loader = _data.DataLoader(_Stream(data), self.args.eval_batch_size, collate_fn=collate)
            return self.accelerator.prepare(loader)
        return self.accelerator.prepare(_data.DataLoader(_Stream(data), batch_size=None))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return `dataloader` as it is. `train` has restored its position, so nothing is skipped.

        Args:
            dataloader: What `get_train_dataloader` returned.
            num_batches: How many batches transformers would skip. It is ignored.
        """
        return dataloader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Note the position, and read one step's batches as `transformers.Trainer` does.

        A save that comes before the step is finished stores the noted position.
        """
        if self._loader:
            self._step_start = {self.state.global_step: self._loader._snapshot()}
        return super().get_batch_samples(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Write this rank's position into the checkpoint's folder before transformers fills it.

        A callback would not do: a just-in-time save calls none, and older checkpoints are deleted
        before callbacks run.
        """
        if self._loader:
            step = self.state.global_step
            snapshot = self._step_start.get(step, self._loader._snapshot())
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            _feed.write_rank_file(folder, *self._rank_and_size(), self._loader._state_at(snapshot))
        super()._save_checkpoint(model, trial, *args, **kwargs)


def _is_batched(recipe: Recipe) -> bool:
    if recipe.kind in ("batch", "bucket"):
        return True
    return recipe.kind not in ("flat_map", "pack") and any(map(_is_batched, recipe.inputs))


class _Stream(_data.IterableDataset):  # type: ignore[misc, name-defined]
    """A pipeline as a torch data set, which accelerate can divide among the ranks."""

    def __init__(self, pipeline: Pipeline[Any]) -> None:
        self.pipeline = pipeline

    def __iter__(self) -> Iterator[Any]:
        yield from self.pipeline.iterate()
