"""Finds out whether the documents of a packed row affect each other, by trying the model."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import need
from ...store import generators

_torch = need("torch", "torch")
IGNORED = -100  # The label that the models' losses leave out.
_COMPARED = 8  # A document's first tokens are those that an earlier one affects most.


def second_document(batch: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the row and column at which a document that counts follows another, if any does."""
    if "segment_ids" in batch:
        segments = batch["segment_ids"].long()
        starts = (segments.diff(prepend=segments[:, :1]) != 0) & (segments != 0)
    else:
        starts = batch["position_ids"] == 0
        starts[:, 0] = False
    if has_labels(batch):  # Padding has none.
        starts &= (batch["labels"] != IGNORED).flip(1).cumsum(1).flip(1) > 0
    found = starts.nonzero().tolist()
    return (found[0][0], found[0][1]) if found else None


def has_labels(batch: Mapping[str, Any]) -> bool:
    return "labels" in batch and batch["labels"].shape == batch["input_ids"].shape


def leaks(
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
        place: A result of `second_document`.
        tolerance: A result of `tolerance_for`.
    """
    row, start = place or (0, 0)
    tokens, masked = batch["input_ids"], dict(batch)
    if place and has_labels(batch):
        masked["labels"] = _torch.full_like(batch["labels"], IGNORED)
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


def tolerance_for(model: Any, is_mixed_precision: bool) -> float:
    """Return how much earlier tokens may change a result, as a share of what its own tokens do.

    Most models compute each token alike whatever the others are. One with experts or quantized
    activations rounds differently.
    """
    names = " ".join(type(module).__name__ for module in model.modules())
    if not re.search("expert|moe|fp8|float8|bit|quant", names, re.IGNORECASE):
        return 1e-5
    is_half = is_mixed_precision or any(weight.itemsize < 4 for weight in model.parameters())
    return 3e-2 if is_half else 1e-3
