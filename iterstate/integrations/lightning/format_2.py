"""Opening the states that formats 1 and 2 stored in Lightning's checkpoints."""

from typing import Any


def add_what_was_due(
    saved: dict[str, Any], epochs: dict[str, int], batches: dict[str, Any]
) -> None:
    """Work out from Lightning's counters what was still due, which formats 1 and 2 do not say."""
    total, plateaus = batches["total"], saved.get("plateaus") or {"due": ()}
    is_ending = epochs["processed"] == epochs["started"]
    in_step = total["ready"] > total["processed"]
    saved.setdefault("epoch", epochs["started"] - 1)
    saved.setdefault("finished", is_ending or (batches["is_last_batch"] and not in_step))
    due = "schedulers" if saved.get("validating") else None
    if total["completed"] < total["processed"] or "validation" in plateaus["due"]:
        due = "validation"
    saved["due"] = due
    saved["closed"] = saved["finished"] and is_ending and "epoch" not in plateaus["due"]
    saved["ended"] = None if saved["finished"] and is_ending else []


def generator_states(own: bytes) -> list[bytes | None]:
    """A DataModule stored only the state that training goes on with."""
    return [own, None, None]


def latest_metrics(saved: dict[str, Any]) -> Any:
    """Only the metrics that a ReduceLROnPlateau acts on were stored."""
    return (saved.get("plateaus") or {}).get("metrics", {})
