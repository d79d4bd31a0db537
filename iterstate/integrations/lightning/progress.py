"""Sets Lightning's counters in a checkpoint, so that it goes on from exactly the saved moment."""

from typing import Any


def mend(loop: dict[str, Any], saved: dict[str, Any]) -> None:
    """Set the counters to the start of the next epoch, or to a point between two steps.

    From other counters, Lightning may skip the hooks that start or end an epoch, cut an epoch
    short, or count it twice. It also counts an epoch as done if `max_steps` ended it early.

    Args:
        loop: The state of Lightning's fit loop.
        saved: Our state, to which this adds what earlier formats lack.
    """
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if "due" not in saved:
        _complete(saved, epochs["total"], batches)
    if saved["epoch"] < 0:
        return
    begun = saved["epoch"] + 1
    done = begun if saved["closed"] else saved["epoch"]
    for counts in epochs.values():
        counts.update(ready=begun, started=begun, processed=done, completed=done)
    for counts in batches["total"], batches["current"]:
        counts.update(dict.fromkeys(counts, counts["processed"]))
    batches["is_last_batch"] &= saved["finished"] and not saved["closed"]


def _complete(saved: dict[str, Any], epochs: dict[str, int], batches: dict[str, Any]) -> None:
    """Work out from Lightning's counters what was still due, which formats 1 and 2 do not say."""
    total, plateaus = batches["total"], saved.get("plateaus") or {"due": ()}
    is_ending, in_step = (
        epochs["processed"] == epochs["started"],
        total["ready"] > total["processed"],
    )
    saved.setdefault("epoch", epochs["started"] - 1)
    saved.setdefault("finished", is_ending or (batches["is_last_batch"] and not in_step))
    due = "schedulers" if saved.get("validating") else None
    if total["completed"] < total["processed"] or "validation" in plateaus["due"]:
        due = "validation"
    saved["due"] = due
    saved["closed"] = saved["finished"] and is_ending and "epoch" not in plateaus["due"]
    saved["ended"] = None if saved["finished"] and is_ending else []
