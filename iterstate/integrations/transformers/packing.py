"""Packed batches as transformers' models need them, and a refusal of those that would leak."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...errors import need
from ...store import generators
from ..common import need_supported

need_supported("transformers")  # The package imports this module first.
_torch = need("torch", "torch")
_Base: Any = object  # The mixins' real base is the trainer's class, which `resumable` adds.

_ADDED_BY_PACK = ("segment_ids", "positions")
_LOSS_MASKS = ("completion_mask", "assistant_masks")  # As TRL names them.
_OF_THE_WHOLE_BATCH = "use_cache", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
_MARK = "iterstate_packed"  # It stands in for those while accelerate divides a batch by rows.
_ON_PURPOSE = 'If they are meant to, give the model only "input_ids" and "labels"'
_UNREAD = (
    "the model gets packed rows and does not read their segment_ids, so the documents of a row "
    "would attend to each other. Give the trainer a pipeline that ends with "
    f".batch(...).map(causal_lm_inputs), from iterstate.integrations.transformers. {_ON_PURPOSE}"
)
_IGNORED = -100  # The label that the models' losses leave out.
_COMPARED = 8  # A document's first tokens are those that an earlier one affects most.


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
        if not self._on_any_rank(bool(place := _second_document(inputs))):
            return
        model: Any = self.model
        tolerance = _tolerance_for(model, self.args.bf16 or self.args.fp16)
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
            is_leaking = _leaks(run, inputs, place, tolerance)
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


# Finding out whether the documents of a packed row affect each other, by trying the model


def _second_document(batch: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the row and column at which a document that counts follows another, if any does."""
    if "segment_ids" in batch:
        segments = batch["segment_ids"].long()
        starts = (segments.diff(prepend=segments[:, :1]) != 0) & (segments != 0)
    else:
        starts = batch["position_ids"] == 0
        starts[:, 0] = False
    if _has_labels(batch):  # Padding has none.
        starts &= (batch["labels"] != _IGNORED).flip(1).cumsum(1).flip(1) > 0
    found = starts.nonzero().tolist()
    return (found[0][0], found[0][1]) if found else None


def _has_labels(batch: Mapping[str, Any]) -> bool:
    return "labels" in batch and batch["labels"].shape == batch["input_ids"].shape


def _leaks(
    run: Callable[[dict[str, Any]], tuple[Any, Any]],
    batch: Mapping[str, Any],
    place: tuple[int, int] | None,
    tolerance: float,
) -> bool:
    """Return whether the results for the document at `place` change with the tokens before it.

    Args:
        run: Returns a batch's loss and logits, either of which may be None. It is called equally
            often with no `place`, because the ranks of a sharded model must all call it.
        batch: The model's arguments.
        place: A result of `_second_document`.
        tolerance: A result of `_tolerance_for`.
    """
    row, start = place or (0, 0)
    tokens, masked = batch["input_ids"], dict(batch)
    if place and _has_labels(batch):
        masked["labels"] = _torch.full_like(batch["labels"], _IGNORED)
        masked["labels"][row, start + 1 :] = batch["labels"][row, start + 1 :]

    def result(inputs: Mapping[str, Any], changed: slice = slice(0)) -> tuple[Any, bool]:
        others = tokens.clone()
        others[row, changed] = (tokens[row, changed].long() - 1).abs().to(tokens.dtype)
        with generators.preserved(), _torch.no_grad():
            loss, logits = run({**inputs, "input_ids": others})
        if _torch.is_tensor(logits) and logits.shape[:2] == tokens.shape:
            return logits[row, start : start + _COMPARED].to(_torch.float32, copy=True), True
        return _torch.zeros(()) if loss is None else loss.float(), False

    plain, is_by_token = result(masked)
    earlier, own = (result(masked, part)[0] for part in (slice(start), slice(start, None)))
    if not is_by_token and _torch.equal(plain, result(batch)[0]):
        return False  # The loss does not follow the labels, so it tells nothing of one document.
    leak, scale = ((other - plain).nan_to_num(0, 0, 0).abs().mean() for other in (earlier, own))
    return bool(place and leak > tolerance * scale)


def _tolerance_for(model: Any, is_mixed_precision: bool) -> float:
    """Return how much earlier tokens may change a result, as a share of what its own tokens do.

    Most models compute each token alike whatever the others are. One with experts or quantized
    activations rounds differently.
    """
    names = " ".join(type(module).__name__ for module in model.modules())
    if not re.search("expert|moe|fp8|float8|bit|quant", names, re.IGNORECASE):
        return 1e-5
    is_half = is_mixed_precision or any(weight.itemsize < 4 for weight in model.parameters())
    return 3e-2 if is_half else 1e-3
