"""A transformers Trainer whose `resume_from_checkpoint` goes on at once, with no replay."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .. import args as checks
from ..api.loader import Loader
from ..api.pipeline import Pipeline
from ..engine.recipe import Node
from ..errors import MismatchError, need, warn
from ._feed import PerRank, endless, for_torch, load_rank_files, with_tensors, write_rank_file

_transformers = need("transformers", "transformers")
_Base: Any = _transformers.Trainer
_data = need("torch", "torch").utils.data
_IterableDataset: Any = _data.IterableDataset

__all__ = ["Trainer"]


class Trainer(_Base):  # type: ignore[misc]
    """`train_pipeline` is a function `(rank, world_size) -> Pipeline` of the model's inputs.

    Its batches go to the model as they are, with no collator and no further sharding. It gets
    the data-parallel rank and size. `eval_dataset` may be a pipeline too, or such a function.
    """

    def __init__(self, *args: Any, train_pipeline: PerRank, **kwargs: Any) -> None:
        self._make = checks.function("train_pipeline", train_pipeline)
        super().__init__(*args, **kwargs)
        if self.train_dataset is not None:
            raise ValueError("give train_pipeline or train_dataset, not both")
        self._loader: Loader[Any] | None = None
        self._before: tuple[int, Any] | None = None  # A step, and the snapshot before the next one.

    def _ranks(self) -> tuple[int, int]:
        """The data-parallel rank and size. The ranks that split one model are neighbours."""
        per_model = self.get_tp_size() * self.get_cp_size()
        return self.args.process_index // per_model, self.args.world_size // per_model

    def _new_loader(self) -> Loader[Any]:
        return Loader(for_torch(self._make, "train_pipeline", *self._ranks()))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = _transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)
        self._loader, self._before = self._new_loader(), None
        if folder and not any(Path(folder).glob("iterstate-*.json")) and Path(folder).is_dir():
            text = f"{folder} has no state of the input pipeline, so the data would start again"
            if not self.args.ignore_data_skip:
                raise MismatchError(f"{text}. To accept that, set ignore_data_skip=True")
            warn(text)
        elif folder:
            load_rank_files(self._loader, Path(folder), *self._ranks())
        with self._loader:
            return super().train(folder or resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        # accelerate must not prepare it: that would shard it again, and read ahead.
        return _Batches(self._loader or self._new_loader())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self._pipeline_loader(self.eval_dataset[data] if isinstance(data, str) else data)
        return super().get_eval_dataloader(eval_dataset) if loader is None else loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loader = self._pipeline_loader(test_dataset)
        return super().get_test_dataloader(test_dataset) if loader is None else loader

    def _pipeline_loader(self, data: Any) -> Any:
        """A loader for evaluation, or None if `data` is not a pipeline or a function for one.

        accelerate deals the whole pipeline out to the ranks, and so keeps them in step to its end.
        """
        if callable(data) and not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
            data = for_torch(data, "eval_dataset", 0, 1)
        elif not isinstance(data, Pipeline):
            return None
        elif _is_batched(data._node):
            data = with_tensors(data)
        else:
            collate = self._get_collator_with_removed_columns(self.data_collator, "evaluation")
            loader = _data.DataLoader(_Stream(data), self.args.eval_batch_size, collate_fn=collate)
            return self.accelerator.prepare(loader)
        return self.accelerator.prepare(_data.DataLoader(_Stream(data), batch_size=None))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._loader:
            self._before = self.state.global_step, self._loader._snapshot()
        return super().get_batch_samples(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        # Not in a callback: a just-in-time save calls none, and older checkpoints are deleted
        # before they run. Such a save may also come when the next step's batches have been read.
        if self._loader:
            step = self.state.global_step
            snapshot = (
                self._before[1]
                if self._before and self._before[0] == step
                else self._loader._snapshot()
            )
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            write_rank_file(folder, *self._ranks(), self._loader._state_at(snapshot))
        super()._save_checkpoint(model, trial, *args, **kwargs)


def _is_batched(node: Node) -> bool:
    if node.kind in ("batch", "bucket"):
        return True
    return node.kind not in ("flat_map", "pack") and any(map(_is_batched, node.inputs))


class _Stream(_IterableDataset):  # type: ignore[misc]
    def __init__(self, pipeline: Pipeline[Any]) -> None:
        self.pipeline = pipeline

    def __iter__(self) -> Iterator[Any]:
        yield from self.pipeline.iterate()


class _Batches:
    def __init__(self, loader: Loader[Any]) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return endless(self.loader)
