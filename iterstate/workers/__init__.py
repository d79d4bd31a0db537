"""Threads, processes and executors that run tasks. A worker keeps no state between two tasks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..engine import Context
from .pool import ExecutorTask, Pool, ThreadWorker, run_now


def submitter(context: Context, workers: int, executor: Any, depth: int) -> Callable[..., Any]:
    """The function that submits the tasks of the stage at `depth`.

    All lanes, passes and epochs of that stage share one pool.
    """
    if not workers or not isinstance(executor, str):
        return partial(ExecutorTask, executor) if workers else run_now
    from .process import ProcessWorker

    kind = ThreadWorker if executor == "thread" else ProcessWorker
    key = executor, workers, depth, tuple(step for step in context.path if isinstance(step, str))
    pool: Pool = context.run.resource(key, lambda: Pool(kind, workers))
    return pool.submit
