"""Evaluating and predicting on pipelines."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...api.pipeline import Pipeline
from ...engine import Recipe
from ...errors import need
from .. import common
from .packing import KnowsPackedBatches, divisible_by_rows

_data = need("torch", "torch").utils.data
_utils = need("transformers.trainer_pt_utils", "transformers")


class EvaluatesPipelines(KnowsPackedBatches):
    """A mixin for trainers, which lets them take a pipeline wherever they take evaluation data."""

    _reads_pipeline = False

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

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluate as the base class does, with each row of a pipeline's batches counting once."""
        reads_pipeline = isinstance(getattr(dataloader, "dataset", None), _Stream)
        with common.replaced(self, "_reads_pipeline", reads_pipeline):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the base class's loss, logits and labels for one batch."""
        rows = self._reads_pipeline and _utils.find_batch_size(inputs)
        results = super().prediction_step(model, inputs, *args, **kwargs)
        if rows and results[0] is not None:
            gather: Any = self.gather_function  # type: ignore[has-type]

            def gather_loss(_: Any) -> Any:
                """The loop gathers this first, and takes a batch to have `eval_batch_size` rows."""
                self.gather_function = gather
                return gather(results[0].repeat(rows))

            self.gather_function = gather_loss
        return results

    def _pipeline_loader(self, data: Any) -> Any:
        """Return a loader for evaluation, or None unless `data` is a pipeline or returns one.

        Every rank builds the whole pipeline and accelerate divides it, so all ranks end together.
        """
        if callable(data) and not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
            data = common.for_torch(data, "eval_dataset", 0, 1)
        elif not isinstance(data, Pipeline):
            return None
        elif _is_batched(data._recipe):
            data = common.with_tensors(data)
        else:
            collate = self._get_collator_with_removed_columns(self.data_collator, "evaluation")
            loader = _data.DataLoader(_Stream(data), self.args.eval_batch_size, collate_fn=collate)
            return self.accelerator.prepare(loader)
        batches = _Stream(data.map(divisible_by_rows), self.accelerator.num_processes > 1)
        return self.accelerator.prepare(_data.DataLoader(batches, batch_size=None))


def _is_batched(recipe: Recipe) -> bool:
    own = recipe.role.gives_batches
    return any(map(_is_batched, recipe.inputs)) if own is None else own


class _Stream(_data.IterableDataset):  # type: ignore[misc, name-defined]
    """A pipeline as a torch data set, which accelerate can divide among the ranks."""

    def __init__(self, pipeline: Pipeline[Any], needs_equal_batches: bool = False) -> None:
        self.pipeline, self.needs_equal_batches = pipeline, needs_equal_batches

    def __iter__(self) -> Iterator[Any]:
        sizes: set[int] = set()
        for element in self.pipeline.iterate():
            if len(sizes) > 1:
                raise ValueError(
                    f"the evaluation batches have {sorted(sizes)} rows, and accelerate would lose "
                    "some as it divides them among the ranks. Give all but the last equally many"
                )
            if self.needs_equal_batches:
                sizes.add(_utils.find_batch_size(element))
            yield element
