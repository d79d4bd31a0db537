"""Threads, processes, executors and clusters that run a map's function or a whole pipeline.

This module checks the `workers` and `executor` arguments, and makes what they ask for. `pool/` runs
a map's function and `hosting/` a whole pipeline. Both send their tasks through `transport/`.
"""

import os
import sys
from collections.abc import Callable
from concurrent import futures  # It loads ThreadPoolExecutor only when that is named.
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import args
from ..engine import Context
from .pool import Pool, run_now
from .pool.sizing import ClusterTaskSizer, TaskSizer
from .transport.worker import Seat, Worker

if TYPE_CHECKING:
    from .hosting.remote_pipeline import Dispatcher

MOST_AT_ONCE = 1 << 16  # The most workers of one stage, and the most lanes of one rank.


def is_dask_client(executor: Any) -> bool:
    return "distributed" in sys.modules and isinstance(executor, sys.modules["distributed"].Client)


def runs_on_threads(executor: Any) -> bool:
    """Return whether the executor's workers are threads of this process."""
    return bool(executor == "thread") or isinstance(executor, futures.ThreadPoolExecutor)


def count_workers(workers: int, executor: Any, default: int) -> int:
    """Check both arguments. An executor object is used even if `workers` is 0: `default` holds."""
    workers = args.whole("workers", workers)
    if workers > MOST_AT_ONCE:
        raise ValueError(f"workers must be at most {MOST_AT_ONCE:,}, not {workers}")
    if is_dask_client(executor) and executor.asynchronous:
        raise ValueError("executor must be a Dask client that was made with asynchronous=False")
    if is_dask_client(executor) or isinstance(executor, futures.Executor):
        return workers or default
    args.choice("executor", executor, "thread", "process")
    return workers


def random_salt() -> int:
    return int.from_bytes(os.urandom(7))


def submitter(context: Context, workers: int, executor: Any, depth: int) -> Callable[..., Any]:
    """Return the function that submits the tasks of the map at `depth`.

    All lanes, passes and epochs of that stage share one pool.
    """
    if not workers:
        return run_now
    if isinstance(executor, futures.Executor):
        from .transport.executor import ExecutorTask

        return partial(ExecutorTask, executor)

    def make_pool() -> Pool:
        if not is_dask_client(executor):
            return Pool([_make_worker(executor) for _ in range(workers)])
        from .transport.cluster import Cluster, ClusterSeat

        cluster, salt = Cluster(executor), random_salt()
        sizer: Any = task_sizer(context, workers, executor, depth)
        seats = [Seat(number, workers, salt) for number in range(workers)]
        return Pool([ClusterSeat(cluster, seat, sizer.record) for seat in seats])

    pool: Pool = context.run.resource(("map", *_key(context, workers, executor, depth)), make_pool)
    if executor == "thread":
        return pool.submit
    from .transport.pickling import as_of_this_epoch

    return lambda job, task: pool.submit(as_of_this_epoch(job, context), task)


def task_sizer(context: Context, workers: int, executor: Any, depth: int) -> TaskSizer:
    """Return what sizes the tasks of that map. On a cluster, it is shared as the pool is."""
    if not workers or not is_dask_client(executor):
        return TaskSizer()
    from .transport.cluster import link_of

    key = "sizer", *_key(context, workers, executor, depth)
    found: TaskSizer = context.run.resource(key, lambda: ClusterTaskSizer(link_of(executor)))
    return found


def dispatcher_for(
    context: Context, workers: int, executor: Any, depth: int, number: int
) -> "Dispatcher":
    """Return the dispatcher for the pipeline that has `number` among those hosted at `depth`.

    A thread or process has a dispatcher of its own. An executor or a cluster has one for all.
    """
    from .hosting.remote_pipeline import Dispatcher

    which, size = (number % workers, 1) if isinstance(executor, str) else (0, workers)
    key = which, *_key(context, workers, executor, depth)
    found: Dispatcher = context.run.resource(key, lambda: Dispatcher(_make_worker(executor), size))
    return found


def _key(context: Context, workers: int, executor: Any, depth: int) -> tuple[Any, ...]:
    return executor, workers, depth, tuple(step for step in context.path if isinstance(step, str))


def _make_worker(executor: Any) -> Worker:
    """The modules are imported only here, to keep `import iterstate` quick."""
    if executor == "thread":
        return Worker()
    if executor == "process":
        from .transport.process import ProcessWorker

        return ProcessWorker()
    from .transport.cluster import Cluster
    from .transport.executor import ExecutorWorker

    return Cluster(executor) if is_dask_client(executor) else ExecutorWorker(executor)
