"""When a stage that skips failures has to raise one after all.

A stage that fails on everything has a bug, and not bad data. Lanes, passes and the inputs of an
interleave each run their own copy of it, so the copies are judged together, by their stats.
"""

from __future__ import annotations

import traceback
from typing import Any

from ..node import Node
from .table import Failure, Path, Stats

MOST_FAILURES = 1000


def count_failure(node: Node, failed: Any, has_given: bool) -> None:
    """Count a skipped element. `has_given` is whether this copy of the stage has given any."""
    row, context = node.meter.row, node.context
    row.skipped += 1
    row.has_given |= has_given
    if row.has_given:
        return
    if row.failure is None:
        error = failed.error
        # Its frames lead to the iterator, which could then never be freed.
        if error.__traceback__:
            error.add_note("".join(traceback.format_exception(error)).rstrip())
        error.__traceback__ = error.__cause__ = error.__context__ = None
        error.add_note(
            'on_error="skip" does not skip this, the first failure, because the stage has '
            "failed on every element so far. Check its function or its files"
        )
        has_copies = any(context.passes[1:]) or context.opened_as or context.lane_counts
        row.failure = Failure(failed, not has_copies)
    # A later pass may run in a process that has not seen the first. If it can end, wait for that.
    if row.skipped >= MOST_FAILURES and (node.recipe.endless or not any(context.passes)):
        raise_if_fruitless(node.meter.stats, node.meter.path, exactly=True)


def raise_if_fruitless(stats: Stats, below: Path = (), exactly: bool = False) -> None:
    """Raise the first failure of a stage at or before `below` that has never given an element."""
    for path, row in stats.rows.copy().items():
        if row.failure and not row.has_given and below == (path if exactly else path[: len(below)]):
            row.has_given = stats.figures()[path].elements > 0
            if not row.has_given and (row.failure.is_only_copy or not stats.began_midway):
                raise row.failure.failed.error.with_traceback(None)


def end_epoch(stats: Stats) -> None:
    raise_if_fruitless(stats)
    stats.began_midway = False
    for row in stats.rows.copy().values():
        row.failure = None
