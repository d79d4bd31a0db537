"""Packed batches as transformers' models need them, and a warning for those that are not."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import need, warn

_torch = need("torch", "torch")

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_IGNORED = -100  # The label that the models' losses leave out.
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


def causal_lm_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a batch of packed rows into the arguments of a causal language model.

    The model then keeps the documents of a row apart, if it builds its attention mask from
    `position_ids`, as Llama and most others do. docs/packing-and-mixing.md has the exceptions.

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
    labels = _longs(batch.get("labels", tokens)).masked_fill(starts | (segments == 0), _IGNORED)
    for name in _LOSS_MASKS:
        if name in batch:
            labels = labels.masked_fill(_longs(batch[name]) == 0, _IGNORED)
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
    """A mixin for trainers, which warns if the documents of a row would attend to each other."""

    def _model_takes(self, name: str) -> bool:
        model: Any = getattr(self.model, "_orig_mod", self.model)  # Inside a compiled model.
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # And PEFT.
        return name in inspect.signature(model.forward).parameters

    def _prepare_inputs(self, inputs: Any) -> Any:
        if _has(inputs, _MARK):
            inputs = {name: value for name, value in inputs.items() if name != _MARK}
            inputs |= _separating_arguments(inputs["position_ids"])
        if _has(inputs, *_ADDED_BY_PACK) and not self._model_takes("segment_ids"):
            _warn_of_packed_rows()
        elif _has(inputs, *_OF_THE_WHOLE_BATCH) and not self._model_takes("position_ids"):
            warn(
                f"{type(self.model).__name__} takes no position_ids, so the documents of a packed "
                "row may attend to each other. Use padded batches with this model"
            )
        return super()._prepare_inputs(inputs)

    def _remove_unused_columns(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        kept = super()._remove_unused_columns(dataset, *args, **kwargs)
        if set(_ADDED_BY_PACK) <= set(dataset.column_names) - set(kept.column_names):
            _warn_of_packed_rows()
        return kept

    def _get_collator_with_removed_columns(self, collator: Any, *args: Any, **kwargs: Any) -> Any:
        collate = super()._get_collator_with_removed_columns(collator, *args, **kwargs)
        if collate is collator or self._model_takes("segment_ids"):
            return collate
        return _WarnsOfPackedRows(collate)


class _WarnsOfPackedRows:
    """Wraps a collator that would remove the keys by which a packed batch is known."""

    def __init__(self, collate: Any) -> None:
        self.collate = collate

    def __call__(self, rows: list[Any]) -> Any:
        if rows and _has(rows[0], *_ADDED_BY_PACK):
            _warn_of_packed_rows()
        return self.collate(rows)


def _warn_of_packed_rows() -> None:
    warn(
        "the model gets packed rows and does not read their segment_ids, so the documents of a row "
        "attend to each other. Give the trainer a pipeline that ends with "
        ".batch(...).map(causal_lm_inputs), from iterstate.integrations.transformers"
    )
