"""How a map lets the holes of removed elements through."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from ..engine.history import Hole
from ..workers.pool.job import Job


def passing_holes(job: Job) -> Job:
    """Return a job that gives a hole for a hole, and never shows one to the user's function."""
    return dataclasses.replace(job, fn=partial(_on_list if job.batch_size else _on_one, job.fn))


def _on_one(fn: Callable[..., Any], element: Any, *rng: Any) -> Any:
    return element if type(element) is Hole else fn(element, *rng)


def _on_list(fn: Callable[..., Any], block: list[Any]) -> Any:
    elements = [element for element in block if type(element) is not Hole]
    if len(elements) == len(block):
        return fn(block)
    results = list(fn(elements)) if elements else []
    if len(results) != len(elements):
        return None  # The job reports that.
    remaining = iter(results)
    return [element if type(element) is Hole else next(remaining) for element in block]
