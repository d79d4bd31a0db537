"""Threads, processes and executors that run tasks. A worker keeps no state between two tasks."""

from typing import Any

from ..engine.context import Context
from .pool import CallersThread, Pool, ThreadWorker, UsersExecutor


def pool_for(context: Context, workers: int, executor: Any, depth: int) -> Any:
    """The pool for the stage at `depth`. All its lanes, passes and epochs get the same one."""
    if not workers:
        return CallersThread()
    if not isinstance(executor, str):
        return UsersExecutor(executor)
    from .process import ProcessWorker

    kind = ThreadWorker if executor == "thread" else ProcessWorker
    branch = tuple(key for key in context.path if isinstance(key, str))
    return context.run.resource((executor, workers, depth, branch), lambda: Pool(kind, workers))
