"""Packed batches as transformers' models need them, and a refusal of those that would leak."""

import copy
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import need
from .._versions import need_supported
from . import leaks
from .leaks import IGNORED

need_supported("transformers")  # The package imports this module first.
_torch = need("torch", "torch")

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_ADDED_BY_PACK = ("segment_ids", "positions")
_LOSS_MASKS = ("completion_mask", "assistant_masks")  # As TRL names them.
_OF_THE_WHOLE_BATCH = (
    "use_cache",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
)
_MARK = "iterstate_packed"  # It stands in for those while accelerate divides a batch by rows.
_ON_PURPOSE = 'If they are meant to, give the model only "input_ids" and "labels"'
_UNREAD = (
    "the model gets packed rows and does not read their segment_ids, so the documents of a row "
    "would attend to each other. Give the trainer a pipeline that ends with "
    f".batch(...).map(causal_lm_inputs), from iterstate.integrations.transformers. {_ON_PURPOSE}"
)


def causal_lm_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a batch of packed rows into the arguments of a causal language model.

    The model then keeps the documents of a row apart, if it builds its attention mask from
    `position_ids`, as Llama and most others do. Our Trainer refuses a model that does not.

    Args:
        batch: An element of `pack(...).batch(...)`, with arrays or tensors. The tokens are under
            "input_ids" or "tokens". If it has "labels", those are used in place of the tokens, so a
            prompt that is masked with -100 stays masked. Labels are not shifted: the model does so.
            A "completion_mask" or "assistant_masks" sets the labels to -100 wherever it is 0.

    Returns:
        A dict with the int64 tensors "input_ids", "position_ids" and "labels". Labels are -100 at
        padding and at each document's first token. It also has `use_cache=False`, without which
        the documents would attend to each other, and their bounds for FlashAttention. For the same
        reason an "attention_mask" is left out. So are the two masks above. Other keys are kept.

    Raises:
        ValueError: If `batch` is not a batch of packed rows, or has no tokens.

    Example:
        >>> import iterstate as its
        >>> from iterstate.integrations.transformers import causal_lm_inputs
        >>> batches = its.from_sequence([[5, 6, 7], [8, 9]]).pack(6).batch(1)
        >>> (inputs,) = batches.map(causal_lm_inputs)
        >>> inputs["position_ids"].tolist(), inputs["labels"].tolist()
        ([[0, 1, 2, 0, 1, 0]], [[-100, 6, 7, -100, 9, -100]])
    """
    if not isinstance(batch, Mapping) or "segment_ids" not in batch:
        found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else type(batch).__name__
        raise ValueError(
            f'causal_lm_inputs needs the "segment_ids" that pack adds, but got {found}'
        )
    key = "input_ids" if "input_ids" in batch else "tokens"
    if key not in batch:
        raise ValueError(f'the batch has no "input_ids" or "tokens", only {list(batch)}')
    tokens, segments = _longs(batch[key]), _longs(batch["segment_ids"])
    if segments.ndim != 2:
        raise ValueError(
            f"causal_lm_inputs needs a batch of rows, but got the shape {tuple(segments.shape)}. "
            "Put it directly after pack(...).batch(...)"
        )
    starts = segments.diff(prepend=segments[:, :1] - 1) != 0  # A row's padding is one more segment.
    steps = _torch.arange(segments.shape[1], device=segments.device)
    positions = steps - (steps * starts).cummax(1).values
    labels = _longs(batch.get("labels", tokens)).masked_fill(starts | (segments == 0), IGNORED)
    for name in _LOSS_MASKS:
        if name in batch:
            labels = labels.masked_fill(_longs(batch[name]) == 0, IGNORED)
    inputs = {"input_ids": tokens, "position_ids": positions, "labels": labels}
    used = {key, "attention_mask", *_ADDED_BY_PACK, *_LOSS_MASKS, *inputs}
    others = {name: _tensor(value) for name, value in batch.items() if name not in used}
    return inputs | others | _separating_arguments(positions)


def _separating_arguments(positions: Any) -> dict[str, Any]:
    """FlashAttention finds the documents from their positions only in a batch of one row."""
    starts = (positions.flatten() == 0).nonzero().flatten()
    bounds = _torch.cat([starts, starts.new_tensor([positions.numel()])]).int()
    longest = positions.shape[1]  # An upper bound that never changes, so nothing is recompiled.
    return dict(zip(_OF_THE_WHOLE_BATCH, (False, bounds, bounds, longest, longest), strict=True))


def _tensor(value: Any) -> Any:
    return _torch.tensor(value) if isinstance(value, np.ndarray) else value


def _longs(value: Any) -> Any:
    return value.long() if _torch.is_tensor(value) else _torch.from_numpy(np.array(value, np.int64))


def divisible_by_rows(batch: Any) -> Any:
    """Return a batch that accelerate can join and cut. `KnowsPackedBatches` undoes this."""
    if not _has(batch, "position_ids", *_OF_THE_WHOLE_BATCH):
        return batch
    rows = {name: value for name, value in batch.items() if name not in _OF_THE_WHOLE_BATCH}
    return rows | {_MARK: _torch.ones(len(batch["position_ids"]))}


def _has(batch: Any, *keys: str) -> bool:
    return isinstance(batch, Mapping) and all(key in batch for key in keys)


class KnowsPackedBatches(_Base):  # type: ignore[misc]
    """A mixin for trainers, which refuses rows whose documents would attend to each other."""

    _train_pipeline: Any
    _tried: Any = None  # The keys of the packed batches whose documents the model keeps apart.

    def _model_takes(self, name: str) -> bool:
        model: Any = getattr(self.model, "_orig_mod", self.model)  # Inside a compiled model.
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # And PEFT.
        return name in inspect.signature(model.forward).parameters

    def _prepare_inputs(self, inputs: Any) -> Any:
        if _has(inputs, _MARK):
            inputs = {name: value for name, value in inputs.items() if name != _MARK}
            inputs |= _separating_arguments(inputs["position_ids"])
        inputs = super()._prepare_inputs(inputs)
        if self._is_packed(inputs) and self._tried != (id(self.model), set(inputs)):
            self._try_model(inputs)
        return inputs

    def _is_packed(self, inputs: Any) -> bool:
        if _has(inputs, "input_ids", "segment_ids", "positions"):
            return not self._model_takes("segment_ids")
        is_ours = self._train_pipeline or _has(inputs, *_OF_THE_WHOLE_BATCH)
        if not (is_ours and _has(inputs, "input_ids", "position_ids")):
            return False
        tokens, positions = inputs["input_ids"], inputs["position_ids"]
        return bool(tokens.ndim == 2 and tokens.shape == positions.shape)

    def _try_model(self, inputs: Any) -> None:
        """Raise if the documents of a row affect each other. Every rank must call this."""
        if not self._on_any_rank(bool(place := leaks.second_document(inputs))):
            return
        model: Any = self.model
        tolerance = leaks.tolerance_for(model, self.args.bf16 or self.args.fp16)
        has_loss = model.training or "labels" in inputs

        def run(batch: dict[str, Any]) -> tuple[Any, Any]:
            with self.compute_loss_context_manager():  # A subclass may make its own mask there.
                found = (
                    self.compute_loss(model, batch, True) if has_loss else (None, model(**batch))
                )
            loss, outputs = found if isinstance(found, tuple) else (found, None)
            return loss, outputs.get("logits") if isinstance(outputs, Mapping) else outputs

        modes = {module: module.training for module in model.modules()}
        # TRL's trainers note their metrics whenever they compute a loss.
        noted = {key: copy.deepcopy(vars(self)[key]) for key in vars(self).keys() & {"_metrics"}}
        model.eval()
        try:
            is_leaking = leaks.leaks(run, inputs, place, tolerance)
        finally:
            self.__dict__.update(noted)
            for module, mode in modes.items():
                module.training = mode
        if self._on_any_rank(is_leaking):
            raise _refusal(inputs, type(model).__name__)
        self._tried = id(model), set(inputs)

    def _on_any_rank(self, is_so: bool) -> bool:
        return bool(self.accelerator.reduce(_torch.tensor(+is_so, device=self.args.device), "sum"))

    def _remove_unused_columns(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        kept = super()._remove_unused_columns(dataset, *args, **kwargs)
        if set(_ADDED_BY_PACK) <= set(dataset.column_names or ()) - set(kept.column_names or ()):
            raise ValueError(_UNREAD)
        return kept

    def _get_collator_with_removed_columns(self, collator: Any, *args: Any, **kwargs: Any) -> Any:
        collate = super()._get_collator_with_removed_columns(collator, *args, **kwargs)
        if collate is collator or self._model_takes("segment_ids"):
            return collate
        return _RefusesPackedRows(collate)


class _RefusesPackedRows:
    """Wraps a collator that would remove the keys by which a packed batch is known."""

    def __init__(self, collate: Any) -> None:
        self.collate = collate

    def __call__(self, rows: list[Any]) -> Any:
        if rows and _has(rows[0], *_ADDED_BY_PACK):
            raise ValueError(_UNREAD)
        return self.collate(rows)


def _refusal(inputs: Any, model: str) -> ValueError:
    if "segment_ids" in inputs:
        return ValueError(_UNREAD)
    advice = "Use padded batches with this model, from batch(pad=) or bucket"
    if "attention_mask" in inputs:
        advice = "Leave out the attention_mask: given one, a model does not look for documents"
    return ValueError(
        f"{model} lets the documents of a packed row attend to each other: its results for one "
        f"changed with the tokens of the one before. {advice}. {_ON_PURPOSE}"
    )
