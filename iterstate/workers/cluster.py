"""The workers of a Dask cluster, which may come and go.

Dask carries the tasks and frees what they leave. Each task is pinned to one worker, because it is
cheap only where its job already lives. So it is iterstate that notices a lost worker and retries.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

import xxhash

from ..engine.context import CLOSED
from ..errors import WorkerError, warn
from . import pickling
from .worker import Outcome, RemoteWorker, Seat, Task, WorkerLost

_POLL_SECONDS = 0.25  # How often to ask the scheduler which workers it has.
_QUIET_SECONDS = 2.0  # How long a cluster may be without workers before that is warned of.


class Cluster(RemoteWorker):
    """Tracks the workers of one client, and spreads seats over them."""

    chunk_seconds, chunk_bytes = 0.25, 8 << 20  # A task costs Dask some 10 ms.

    def __init__(self, client: Any) -> None:
        self.client, self.lock = client, threading.Lock()
        self.workers: dict[str, ClusterWorker] = {}
        self.threads: frozenset[tuple[str, int]] = frozenset()  # Each worker's number of them.
        self.checked_at = -_POLL_SECONDS
        self.has_warned = False

    @contextlib.contextmanager
    def connection(self) -> Iterator[Any]:
        """Give the client, and turn its failures into one error."""
        if self.interrupted:
            raise RuntimeError(CLOSED)
        try:
            if self.client.status != "running":
                raise ConnectionError(f"the client is {self.client.status}")
            yield self.client
        except (OSError, RuntimeError, CancelledError) as error:
            raise WorkerError(
                f"the connection to the Dask scheduler was lost: {error}. The state can still be "
                "saved. Resume from it with a new client"
            ) from error

    def refresh(self) -> None:
        with self.lock:
            if time.monotonic() - self.checked_at >= _POLL_SECONDS:
                with self.connection() as client:
                    found = client.nthreads()
                self.workers = {
                    address: self.workers.get(address) or ClusterWorker(self, address, threads)
                    for address, threads in found.items()
                }
                self.threads, self.checked_at = frozenset(found.items()), time.monotonic()

    def place(self, seat: Seat) -> ClusterWorker:
        """Return the worker for `seat`, after waiting for one if the cluster has none."""
        since, demand = time.monotonic(), None
        while True:
            self.refresh()
            with self.lock:
                if self.workers:
                    self.has_warned = False
                    return self.workers[_spread(self.threads, seat.total, seat.salt)[seat.number]]
            with self.connection() as client:  # An adaptive cluster grows only if it has a task.
                demand = demand or client.submit(int, pure=False)
            if time.monotonic() - since > _QUIET_SECONDS and not self.has_warned:
                self.has_warned = True
                warn("the Dask cluster has no workers. The pipeline waits until one joins")
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        for worker in self.workers.values():
            with worker.lock:
                worker.jobs.clear()  # This drops the futures, and so Dask frees the jobs.


class ClusterSeat(RemoteWorker):
    """One of a map's `workers`, on whichever machine its seat falls to."""

    def __init__(self, cluster: Cluster, seat: Seat) -> None:
        self.cluster, self.seat = cluster, seat

    def attempt(self, job: Any, task: Task) -> Outcome:
        return self.cluster.place(self.seat).attempt(job, task)

    def interrupt(self) -> None:
        self.interrupted = self.cluster.interrupted = True

    def close(self) -> None:
        self.cluster.close()


class ClusterWorker(RemoteWorker):
    """One Dask worker."""

    def __init__(self, cluster: Cluster, address: str, threads: int) -> None:
        self.cluster, self.address, self.capacity = cluster, address, threads
        self.lock, self.has_replied = threading.Lock(), False
        # For each job, its name here and the future of its Visitor.
        self.jobs: weakref.WeakKeyDictionary[Any, tuple[str, Any]] = weakref.WeakKeyDictionary()

    def has_started(self, job: Any) -> bool:
        return job in self.jobs and self.has_replied

    def submit(self, *arguments: Any) -> Any:
        with self.cluster.connection() as client:
            key = f"iterstate-{uuid.uuid4().hex}"
            return client.submit(_CALL, _version(), *arguments, key=key, workers=[self.address])

    def attempt(self, job: Any, task: Task) -> Outcome:
        with self.lock:
            if job not in self.jobs:
                name = uuid.uuid4().hex
                self.jobs[job] = name, self.submit("Visitor", name, pickling.dumps(job))
            visitor = self.jobs[job][1]
        future = self.submit("Visitor.run", visitor, pickling.dumps_task(task))
        try:
            while (reply := self.poll(future)) is None:
                self.cluster.refresh()
                if self.address not in self.cluster.workers:
                    raise self.loss(future)
        except BaseException:
            future.release()
            self.jobs.pop(job, None)  # It may be the job that failed, and that may be mended.
            raise
        self.has_replied = True
        return pickling.load_reply(reply)

    def poll(self, future: Any) -> Any:
        """Wait a short while for a task's result, and return None if there is none yet."""
        with self.cluster.connection():
            try:
                error = future.exception(_POLL_SECONDS)
                if not error:
                    return future.result(_POLL_SECONDS)
            except TimeoutError:
                return None
        if isinstance(error, sys.modules["distributed"].KilledWorker):
            raise self.loss(future)
        cause = f"{type(error).__name__}: {error}"
        raise WorkerError(f"the Dask worker at {self.address} cannot do its work: {cause}")

    def loss(self, future: Any) -> WorkerLost:
        with self.cluster.connection() as client:
            events = [event for _, event in client.get_events(self.address)]
        deaths = [e for e in events if e.get("action") == "remove-worker" and not e.get("expected")]
        died = any(future.key in death.get("processing-tasks", ()) for death in deaths)
        return WorkerLost(f"the Dask worker at {self.address} {'died' if died else 'left'}", died)

    def ask(self, job: Any, *question: Any) -> Any:
        self.cluster.refresh()
        if self.address not in self.cluster.workers or job not in self.jobs:
            return None
        call = _version(), "answer", self.jobs[job][0], pickling.dumps_task(question)
        return self.cluster.client.run(_CALL_ASIDE, *call, workers=[self.address])[self.address]


@functools.lru_cache(64)
def _spread(threads: frozenset[tuple[str, int]], seats: int, salt: int) -> list[str]:
    """Give each seat a worker, so that the workers' shares follow their numbers of threads.

    This is rendezvous hashing with bounded loads. Few seats move when a worker comes or goes, and
    ranks that share a cluster reach one even layout without talking to each other.
    """
    total, load = sum(count for _, count in threads), Counter[str]()
    places = [""] * seats
    for extra in (0, 1):
        free = {name: seats * count // total + extra for name, count in threads}
        for seat in (seat for seat, place in enumerate(places) if not place):
            ranked = [
                (xxhash.xxh3_64_intdigest(name.encode(), salt + seat), name)
                for name, limit in free.items()
                if load[name] < limit
            ]
            if ranked:
                places[seat] = max(ranked)[1]
                load[places[seat]] += 1
    return places


def _version() -> str:
    return str(sys.modules["iterstate"].__version__)


def _entry_points() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Dask sends inner functions whole. So these also run where iterstate is absent or older."""

    def call(version: str, name: str, *arguments: Any) -> Any:
        from importlib import import_module
        from operator import attrgetter

        if (found := import_module("iterstate").__version__) != version:
            raise ImportError(f"it has iterstate {found}, and the trainer has {version}")
        return attrgetter(name)(import_module("iterstate.workers.visitor"))(*arguments)

    async def call_aside(*arguments: Any) -> Any:
        """`Client.run` calls this on the worker's event loop, which must not be held up."""
        import asyncio

        return await asyncio.to_thread(call, *arguments)

    return call, call_aside


_CALL, _CALL_ASIDE = _entry_points()
