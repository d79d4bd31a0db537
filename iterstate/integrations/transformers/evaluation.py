"""Evaluating and predicting on pipelines."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ...api.pipeline import Pipeline
from ...engine import Recipe
from ...errors import need
from .. import _feed
from .packing import divisible_by_rows

_data = need("torch", "torch").utils.data

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class EvaluatesPipelines(_Base):  # type: ignore[misc]
    """A mixin for trainers, which lets them take a pipeline wherever they take evaluation data."""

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
        batches = _Stream(data.map(divisible_by_rows))
        return self.accelerator.prepare(_data.DataLoader(batches, batch_size=None))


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
