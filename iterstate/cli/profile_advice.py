"""The change that would most help the slowest stage of a profile."""

import os
from typing import NamedTuple

from ..engine.roles import role_of
from ..engine.stats.table import Details
from .profile_probe import Behavior

_WAITING_THREADS = 8
_LEAST_SECONDS_FOR_WORKERS = 50e-6  # A quicker element costs more to hand over than to compute.
_CHEAPER = "Make it cheaper, cache() its results if there are several epochs, or get more cores."


class Slowest(NamedTuple):
    kind: str
    details: Details
    seconds_each: float
    behavior: Behavior | None
    lanes: Details | None  # Those that it is in.
    feeds_full_shuffle: bool


def cores() -> int:
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return found or 1


def advice_for(stage: Slowest) -> str:
    is_quick = stage.seconds_each < _LEAST_SECONDS_FOR_WORKERS
    role = role_of(stage.kind, {})
    if role.prefetches or role.has_lanes or role.caches:
        return "Its time goes into handing elements over. Give it fewer: batch before it."
    if is_quick and stage.details.workers:
        return "Its function is too quick to gain from workers. Remove them, or batch before it."
    if stage.behavior is None:
        return (
            "It ran too briefly, or only in its workers, to tell whether it holds the GIL. "
            "Give it more elements or more --seconds."
        )
    if role.transforms:
        in_lane_workers = stage.lanes is not None and stage.lanes.workers > 0
        can_use_threads = stage.behavior == "waits" and not stage.details.needs_processes
        if not is_quick and (stage.details.workers or can_use_threads or not in_lane_workers):
            return _for_map(stage)
    return _for_lanes(stage)


def _for_map(stage: Slowest) -> str:
    details, waits = stage.details, stage.behavior == "waits"

    def call(workers: int, executor: str) -> str:
        return f"{stage.kind}(fn, {_arguments(workers, executor)})"

    if not details.workers:
        workers = _WAITING_THREADS if waits else max(cores(), 2)
        if stage.behavior == "holds the GIL" or details.needs_processes:
            text = f"Run it in processes: {call(workers, 'process')}."
        else:
            text = f"Run it on threads: {call(workers, 'thread')}."
        return text + " Move it after the full shuffle first." * stage.feeds_full_shuffle
    if stage.behavior == "holds the GIL" and _on_threads(details):
        return f"Its threads take turns, so use processes: {call(max(cores(), 2), 'process')}."
    workers = _more_workers(details, waits)
    return f"Give it more workers: {call(workers, details.executor)}." if workers else _full()


def _for_lanes(stage: Slowest) -> str:
    lanes, waits = stage.lanes, stage.behavior == "waits"
    needs_processes = stage.behavior == "holds the GIL" or stage.details.needs_processes
    executor, where = ("process", "in processes") if needs_processes else ("thread", "on threads")
    workers = _WAITING_THREADS if waits else max(cores(), 2)
    if lanes is None:
        return (
            f"Split the pipeline into lanes, and run those {where}: "
            f"lanes(make_lane, {workers}, {_arguments(workers, executor)}). Give lane i its own "
            f"part of the data, as with .shard(i, {workers}). That changes the order."
        )
    if not lanes.workers or (needs_processes and _on_threads(lanes)):
        text = f"Run the lanes {where}"
    elif workers := _more_workers(lanes, waits):
        text, executor = "Give the lanes more workers", lanes.executor
    else:
        return _full()
    text += f": lanes(..., {_arguments(workers, executor)})."
    if workers > lanes.inputs:
        text += f" That takes {workers} lanes on each rank, and more lanes change the order."
    return text


def _more_workers(details: Details, waits: bool) -> int:
    """Return a better number of workers, or 0 if they fill this machine already."""
    if waits or details.executor == "Client":  # A Dask cluster has cores of its own.
        return 2 * details.workers
    return cores() if details.workers < cores() else 0


def _full() -> str:
    return f"It has a worker for each of the {cores()} cores already. {_CHEAPER}"


def _on_threads(details: Details) -> bool:
    return details.executor in ("thread", "ThreadPoolExecutor")


def _arguments(workers: int, executor: str) -> str:
    shown = {"thread": "", "process": ', executor="process"'}.get(executor, ", executor=...")
    return f"workers={workers}{shown}"
