"""The workers of a Dask cluster, which may come and go.

Dask carries the tasks and frees what they leave. Each task is pinned to one worker, because it is
cheap only where its job already lives. So it is iterstate that notices a lost worker and retries.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
import threading
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from typing import Any

import xxhash

from ...engine.context import CLOSED
from ...errors import WorkerError, warn
from . import pickling
from .worker import CLUSTER_BYTES, LargeAnswer, Link, Outcome, RemoteWorker, Seat, Task, WorkerLost

_POLL_SECONDS = 0.25  # How often to ask the scheduler which workers it has.
_STALE_SECONDS = 2.0  # An older list of workers is not used while a new one is on its way.
_QUIET_SECONDS = 2.0  # How long a cluster may be without workers before that is warned of.
_PIECE_BYTES = 4 << 20  # Dask warns of a task whose arguments are much larger.

_links: weakref.WeakKeyDictionary[Any, Link] = weakref.WeakKeyDictionary()


def link_of(client: Any) -> Link:
    return _links.setdefault(client, Link())


class Cluster(RemoteWorker):
    """Tracks the workers of one client, and spreads seats over them."""

    chunk_bytes, chunk_growth = CLUSTER_BYTES, 64
    link: Link

    def __init__(self, client: Any) -> None:
        self.client, self.link, self.lock = client, link_of(client), threading.Lock()
        self.running: dict[str, ClusterWorker] = {}
        # A paused worker stays in here while one of its chunks is in use. After that nothing refers
        # to its jobs, and so Dask frees the memory that they hold.
        self.known: weakref.WeakValueDictionary[str, ClusterWorker] = weakref.WeakValueDictionary()
        self.threads: frozenset[tuple[str, int]] = frozenset()  # Each running worker's number.
        self.listing: futures.Future[Any] | None = None  # The request for a new list of them.
        self.asked_at = self.listed_at = -_STALE_SECONDS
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
        except (OSError, RuntimeError, futures.CancelledError) as error:
            raise WorkerError(
                f"the connection to the Dask scheduler was lost: {error}. The state can still be "
                "saved. Resume from it with a new client"
            ) from error

    def begin(self, call: Callable[[], Coroutine[Any, Any, Any]]) -> futures.Future[Any]:
        """Start a call on the client's event loop.

        It is never cancelled, and has no timeout of Dask's. That would throw away what has arrived
        so far, along with any other results that the client fetches in the same request.
        """
        with self.connection() as client:
            return asyncio.run_coroutine_threadsafe(call(), client.loop.asyncio_loop)

    def wait(self, pending: futures.Future[Any], check: Callable[[], None] = lambda: None) -> Any:
        """Return a call's result, however long it takes. Meanwhile, `check` may raise."""
        while not futures.wait([pending], _POLL_SECONDS).done:
            with self.connection():
                pass
            check()
        with self.connection():
            return pending.result()

    def request(self, name: str, **arguments: Any) -> futures.Future[Any]:
        """Send a request to the scheduler."""
        return self.begin(lambda: getattr(self.client.scheduler, name)(**arguments))

    def refresh(self) -> None:
        """Keep the list of workers recent. While it is in steady use, this never waits."""
        with self.lock:
            while True:
                now = time.monotonic()
                if not self.listing and now - self.asked_at >= _POLL_SECONDS:
                    self.listing, self.asked_at = self.request("ncores_running"), now
                is_stale = now - self.listed_at >= _STALE_SECONDS
                if not self.listing or not (is_stale or self.listing.done()):
                    return
                listing, self.listing = self.listing, None
                self.listed_at = self.asked_at if listing.done() else now
                self.use(self.wait(listing))
                if self.listed_at == now:
                    return

    def use(self, threads: dict[str, int]) -> None:
        self.running = {
            address: self.known.get(address) or ClusterWorker(self, address, count)
            for address, count in threads.items()
        }
        self.known.update(self.running)
        self.threads = frozenset(threads.items())

    def has(self, address: str) -> bool:
        """Return whether a worker is there, even if it is paused."""
        self.refresh()
        return address in self.running or bool(self.wait(self.request("ncores", workers=[address])))

    def place(self, seat: Seat) -> ClusterWorker:
        """Return the worker for `seat`, after waiting for one if none is running."""
        since, demand = time.monotonic(), None
        while True:
            self.refresh()
            with self.lock:
                if self.running:
                    self.has_warned = False
                    return self.running[_spread(self.threads, seat.total, seat.salt)[seat.number]]
            with self.connection() as client:  # An adaptive cluster grows only if it has a task.
                demand = demand or client.submit(int, pure=False)
            self.warn_of_waiting(since)
            time.sleep(_POLL_SECONDS)

    def warn_of_waiting(self, since: float) -> None:
        if time.monotonic() - since <= _QUIET_SECONDS or self.has_warned:
            return
        self.has_warned = True
        if self.wait(self.request("ncores")):
            warn(
                "the Dask cluster has no workers that are not paused, as one is at 80% of its "
                "memory limit. The pipeline waits until one goes on or joins"
            )
        else:
            warn("the Dask cluster has no workers. The pipeline waits until one joins")

    def close(self) -> None:
        for worker in list(self.known.values()):
            with worker.lock:
                worker.jobs.clear()  # This drops the futures, and so Dask frees the jobs.


class ClusterSeat(RemoteWorker):
    """One of a map's `workers`, on whichever machine its seat falls to.

    `record` is given each task's number of elements, its seconds of work and the bytes it moved.
    """

    def __init__(self, cluster: Cluster, seat: Seat, record: Callable[..., None]) -> None:
        self.cluster, self.seat, self.record = cluster, seat, record

    def attempt(self, job: Any, task: Task) -> Outcome:
        outcome, size = self.cluster.place(self.seat).exchange(job, task)
        self.record(len(task[0]), outcome[1], size)
        return outcome

    def interrupt(self) -> None:
        self.interrupted = self.cluster.interrupted = True

    def close(self) -> None:
        self.cluster.close()


class ClusterWorker(RemoteWorker):
    """One Dask worker."""

    def __init__(self, cluster: Cluster, address: str, threads: int) -> None:
        self.cluster, self.address, self.capacity = cluster, address, threads
        self.lock, self.has_replied = threading.Lock(), False
        # For each job, its name here and the future of its RemoteJob.
        self.jobs: weakref.WeakKeyDictionary[Any, tuple[str, Any]] = weakref.WeakKeyDictionary()

    def has_started(self, job: Any) -> bool:
        return job in self.jobs and self.has_replied

    def submit(self, name: str, subject: Any, data: bytes) -> Any:
        """Have this worker call `name(subject, data)`. Large data goes ahead of it in pieces."""
        with self.cluster.connection() as client:

            def pinned(*call: Any) -> Any:
                key = f"iterstate-{uuid.uuid4().hex}"
                return client.submit(*call, key=key, workers=[self.address])

            starts = range(_PIECE_BYTES, len(data), _PIECE_BYTES)
            rest = [pinned(bytes, data[start : start + _PIECE_BYTES]) for start in starts]
            return pinned(_CALL, _version(), name, subject, data[:_PIECE_BYTES], *rest)

    def attempt(self, job: Any, task: Task) -> Outcome:
        return self.exchange(job, task)[0]

    def exchange(self, job: Any, task: Task) -> tuple[Outcome, int]:
        """Run a task. Return its outcome, and the bytes of the task or the reply, if more."""
        with self.lock:
            if job not in self.jobs:
                name = uuid.uuid4().hex
                code = pickling.dumps(job, self.module_values)
                self.jobs[job] = name, self.submit("RemoteJob", name, code)
            remote = self.jobs[job][1]
        data, start = pickling.dumps_task(task), time.monotonic()
        future = self.submit("RemoteJob.run", remote, data)
        try:
            pending = self.cluster.begin(functools.partial(_receive, future))
            check = functools.partial(self.check, future, start)
            error, reply, transfer_seconds = self.cluster.wait(pending, check)
            if error:
                self.jobs.pop(job, None)  # It may be the job that failed, and that may be mended.
                raise self.failure(future, error)
        finally:
            future.release()
        self.has_replied, seconds = True, time.monotonic() - start
        outcome = pickling.load_reply(reply)
        self.cluster.link.record(seconds - outcome[1], transfer_seconds, len(reply))
        return outcome, max(len(data), len(reply))

    def check(self, future: Any, since: float) -> None:
        """Raise if a task will not end here. A paused worker ends those that it has begun."""
        cluster = self.cluster
        self.check_present(future)
        if self.address in cluster.running or future.done():
            return
        if not cluster.running:
            cluster.warn_of_waiting(since)
        elif not self.is_at_work(future) and not future.done():
            raise WorkerLost(f"the Dask worker at {self.address} was paused", died=False)

    def check_present(self, future: Any = None) -> None:
        """Raise if the worker is gone. `future` stands for a task that may have killed it."""
        if not self.cluster.has(self.address):
            left = WorkerLost(f"the Dask worker at {self.address} left", died=False)
            raise left if future is None else self.loss(future)

    def is_at_work(self, future: Any) -> bool:
        pending = self.cluster.begin(functools.partial(_is_executing, future))
        return bool(self.cluster.wait(pending, functools.partial(self.check_present, future)))

    def failure(self, future: Any, error: BaseException) -> WorkerError:
        if isinstance(error, sys.modules["distributed"].KilledWorker):
            return self.loss(future)
        cause = f"{type(error).__name__}: {error}"
        return WorkerError(f"the Dask worker at {self.address} cannot do its work: {cause}")

    def loss(self, future: Any) -> WorkerLost:
        with self.lock:
            self.jobs.clear()
        with self.cluster.connection() as client:
            events = [event for _, event in client.get_events(self.address)]
        deaths = [e for e in events if e.get("action") == "remove-worker" and not e.get("expected")]
        died = any(future.key in death.get("processing-tasks", ()) for death in deaths)
        return WorkerLost(f"the Dask worker at {self.address} {'died' if died else 'left'}", died)

    def ask(self, job: Any, *question: Any) -> Any:
        if job not in self.jobs:
            return None
        name = self.jobs[job][0]
        answer = self.call_aside("answer_or_keep", name, pickling.dumps_task(question))
        if isinstance(answer, int):
            return LargeAnswer(answer, functools.partial(self.call_aside, "take_kept", name))
        return answer

    def call_aside(self, *call: Any) -> Any:
        """Call a function of remote_job.py beside the worker's tasks, without their queue."""

        async def run() -> Any:
            client, workers = self.cluster.client, [self.address]
            return (await client.run(_CALL_ASIDE, _version(), *call, workers=workers))[self.address]

        self.check_present()
        return self.cluster.wait(self.cluster.begin(run), self.check_present)


async def _receive(future: Any) -> tuple[BaseException | None, bytes, float]:
    """Wait for a task's error, or for its result and the seconds that this took to arrive."""
    error = await future.exception()
    start = time.monotonic()
    try:
        return error, b"" if error else await future.result(), time.monotonic() - start
    except Exception:
        if future.status != "error":
            raise
        return await future.exception(), b"", 0.0  # The result was lost, and made again in vain.


async def _is_executing(future: Any) -> bool:
    try:
        return bool(await future.client.call_stack(keys=[future.key]))
    except (KeyError, OSError):  # The task has yet to reach the scheduler, or its worker is gone.
        return False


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
        return attrgetter(name)(import_module("iterstate.workers.transport.remote_job"))(*arguments)

    async def call_aside(*arguments: Any) -> Any:
        """`Client.run` calls this on the worker's event loop, which must not be held up."""
        import asyncio

        return await asyncio.to_thread(call, *arguments)

    return call, call_aside


_CALL, _CALL_ASIDE = _entry_points()
