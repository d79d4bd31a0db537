"""One pass over a loader: it sends its order's tasks to the readers, and delivers the batches.

The readers run in this process, or in torch's own worker processes.
"""

import atexit
import functools
import math
import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import signal
import sys
import threading
import time
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ....errors import WorkerError, need, warn
from ....workers.transport.pickling import Call, Portable, dumps_data
from .readers import MapReader, StreamReader
from .sampled import END, Failure

_MOST_DEATHS = 3
torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")
_SIGNALS = signal.SIGTERM, signal.SIGUSR1
_running: "weakref.WeakSet[Workers]" = weakref.WeakSet()
atexit.register(lambda: list(map(Workers.close, _running)))


class Memory(NamedTuple):
    """What a loader keeps from pass to pass. A peek is an unfinished pass of at most one batch."""

    base_seed: int | None = None  # torch draws it for a pass, or with persistent workers once.
    seed_age: int = 0  # How many passes have begun since.
    fixed_seeds: tuple[int, ...] = ()  # With `seed=`, these seed the transforms in its place.
    left: int = 0  # How many passes in a row were left unfinished, other than peeks.
    left_at: int = 0  # The position at which the last of those was left.
    peeks: int = 0  # How many peeks have come in a row.
    first_peeks: int = 0  # How many came in the first epoch.
    told: int | None = None  # What the loader's `set_epoch` was last given.
    follows: bool = False  # Whether the sampler has been told the loader's own epoch.
    finishing: bool = False  # Whether a trainer has read a pass's end, and is in its last step.
    # Only checks read the rest.
    has_two_loops: bool = False  # Whether passes come from two lines.
    began_elsewhere: bool = False  # Whether the first pass was read by another loop than the next.
    has_changed_data: bool = False  # Whether the script has changed the data between two passes.


class Progress(NamedTuple):
    """Where the workers stand. Each one's state is pickled, and is missing if it has none."""

    states: dict[int, bytes]
    opened: frozenset[int] = frozenset()  # The workers whose state is from this pass.
    ended: frozenset[int] = frozenset()
    turn: int = 0  # The worker that gives the next answer.

    def after(self, state: bytes | None, is_end: bool, count: int) -> "Progress":
        states, opened, ended, turn = self
        states = states | {turn: state} if state else states
        ended = ended | {turn} if is_end else ended
        return Progress(states, opened | {turn}, ended, (turn + 1) % count)


class Pass:
    """After an interrupt or a worker's death it stands where it stood, and opens again there.

    A batch that is read joins `uncounted`, with the workers' progress and the count of answers by
    then. It is part of the position only once `count` has been called.
    """

    iterator: Callable[[], Any] = staticmethod(lambda: None)  # A weak reference to what reads it.
    site: Any = None  # Where in the script it began. Only checks read it.
    counts = False  # Whether it is more than a peek.
    is_for_loop = False  # Whether a saver or a trainer reads it.
    is_dropped = True  # Whether the script holds no iterator of it, as after a `break`.
    workers: "Workers | None" = None
    answers: Any = None

    def __init__(self, passes: Any, indices: Any, memory: Memory) -> None:
        self.loader, self.reader, self.epoch = passes.loader, passes.reader, passes.epoch
        self.indices, self.memory, self.position = indices, memory, 0
        self.progress, self.num_workers = Progress({}), self.loader.num_workers
        self.uncounted: deque[tuple[Progress, int, Any]] = deque()
        self.is_persistent, self.is_seeded = self.loader.persistent_workers, passes.is_seeded

    def open(self) -> None:
        if self.workers and self.workers.pid != os.getpid():
            self.close()
        if self.answers is not None:
            return
        self.indices = self.indices.caught_up()
        loader, tasks = self.loader, self.indices.tasks(self.memory, self.epoch)
        states, opened, _, turn = self.progress
        first = self.position % (self.num_workers or 1) if self.reader else turn
        # The counts of answers, and of the tasks that may be sent, are from here on.
        self.ahead, self.limit = self.progress._replace(turn=first), [math.inf]
        self.answered = self.counted = 0
        self.uncounted.clear()
        if not self.num_workers:
            self.answers = _read_here(self.reader, tasks, loader.pin_memory and _can_pin())
            return
        openings = [(states.get(n), n not in opened) for n in range(self.num_workers)]
        tasks = _addressed(tasks, first, openings, self.limit)
        if self.workers:
            self.workers.restart(tasks)
        else:
            reader = MapReader(loader, self.is_seeded) if self.reader else StreamReader(loader)
            self.workers = Workers(loader, reader, self.memory.base_seed or 0, tasks)
        self.answers = filter(None, self.workers)

    def read(self, reader_state: Any = None) -> Any:
        """Return the next batch, a Failure or END. `reader_state` is kept until that is counted."""
        given = len(self.uncounted)  # If the pass has to open again, those are read once more.
        for _ in range(_MOST_DEATHS):
            try:
                self.open()
                for batch, state in self.answers:
                    is_end, self.answered = type(batch) is str and batch == END, self.answered + 1
                    if self.num_workers:
                        self.ahead = self.ahead.after(state, is_end, self.num_workers)
                    if is_end and len(self.ahead.ended) == self.num_workers:
                        break
                    if not is_end:
                        self.uncounted.append((self.ahead, self.answered, reader_state))
                        if len(self.uncounted) > given:
                            return batch
                return END
            except BaseException as error:
                self.close()
                if not isinstance(cause := error, ChildProcessError):
                    raise
        raise WorkerError(
            f"workers died {_MOST_DEATHS} times at or just after batch {self.position} of epoch "
            f"{self.epoch}, {cause}. With num_workers=0 you can debug the data set"
        )

    def count(self, most: int) -> None:
        for _ in range(min(most, len(self.uncounted))):
            self.progress, answered, _ = self.uncounted.popleft()
            for _ in range(answered - self.counted):
                self.indices.deliver()
            self.position, self.counted = self.position + 1, answered

    def leave(self) -> Progress:
        """Return where persistent workers stand, once they have done what they were asked for."""
        has_state = not self.reader or self.progress.states or self.reader.state()
        if not (self.is_persistent and has_state):
            return Progress({})
        self.open()
        self.limit[0] = self.answered + window_of(self.loader)
        for _, state in self.answers if len(self.ahead.ended) < self.num_workers else ():
            self.ahead = self.ahead.after(state, False, self.num_workers)
        return Progress(self.ahead.states)

    def close(self) -> None:
        workers, self.workers, self.answers = self.workers, None, None
        if workers:
            workers.close()


def window_of(loader: Any) -> int:
    """Return how many batches the workers are asked for in advance."""
    return int(loader.num_workers * (loader.prefetch_factor or 2))


def _read_here(reader: MapReader | None, tasks: Iterator[Any], pins: bool) -> Iterator[Any]:
    for task in tasks:
        batch = reader.read(task) if reader else task
        yield _data._utils.pin_memory.pin_memory(batch) if pins else batch, None


def _addressed(tasks: Any, first: int, openings: list[Any], limit: list[float]) -> Iterator[Any]:
    """Give each task to the worker that an unbroken run gives it to, and open that worker first."""
    yield from [None] * first
    for number, task in enumerate(tasks):
        yield openings[(first + number) % len(openings)] if number < len(openings) else None, task
        if number + 1 >= limit[0]:
            return


class _TaskLoader(_data.DataLoader):  # type: ignore[misc, name-defined]
    check_worker_number_rationality = staticmethod(lambda: None)


class Workers(_data.dataloader._MultiProcessingDataLoaderIter):  # type: ignore[misc, name-defined]
    """torch's iterator, whose indices are tasks. Task `i` goes to worker `i % num_workers`.

    It raises for a dead worker only while it waits for a batch. torch's SIGCHLD handler would
    raise anywhere in the script, so it is told of the workers only during that wait.
    """

    _shutdown, _worker_pids_set = True, False  # Until torch starts the workers.

    def __init__(self, loader: Any, reader: Any, base_seed: int, tasks: Iterator[Any]) -> None:
        self.pid, context = os.getpid(), loader.multiprocessing_context
        start = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
        # Such workers do not import the script, so it needs no guard and may use lambdas.
        by_value = context is None and start != "fork" and isinstance(reader, MapReader)
        served = _Served(reader, base_seed, loader.worker_init_fn)
        self.loader = _TaskLoader(
            Portable(served) if by_value else served,
            batch_size=None,
            sampler=tasks,
            num_workers=loader.num_workers,
            collate_fn=functools.partial(_for_sending, by_value),
            pin_memory=loader.pin_memory and _can_pin(),
            timeout=loader.timeout,
            worker_init_fn=_start_worker,
            multiprocessing_context="spawn" if by_value else context,
            generator=torch.Generator(),  # The base seed has been drawn already.
            prefetch_factor=loader.prefetch_factor,
        )
        main = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__") if by_value else main
        try:
            super().__init__(self.loader)
        finally:
            sys.modules["__main__"] = main
            if self._worker_pids_set:
                torch._C._remove_worker_pids(id(self))
            # Had torch been told that they persist, some versions would hold them until the exit.
            self._worker_pids_set, self._persistent_workers = False, True
            for worker in getattr(self, "_workers", ()):  # They ignore SIGTERM.
                popen = worker._popen
                popen.terminate = functools.partial(type(popen).kill, weakref.proxy(popen))
        _running.add(self)

    def __bool__(self) -> bool:
        return True

    def restart(self, tasks: Iterator[Any]) -> None:
        """Drop the earlier tasks, and answer these."""
        self._index_sampler = tasks
        self._reset(self.loader)

    def close(self) -> None:
        """Stop the workers. That also happens when this object is dropped, and at the exit."""
        if self.pid == os.getpid():  # After a fork they are the parent's.
            self._shutdown_workers()

    __del__ = close

    def _try_get_data(self, timeout: float = 0.2) -> Any:
        torch._C._set_worker_pids(id(self), tuple(worker.pid for worker in self._workers))
        try:
            return super()._try_get_data(timeout)
        finally:
            torch._C._remove_worker_pids(id(self))

    def _get_data(self) -> Any:
        try:
            return super()._get_data()
        except (RuntimeError, OSError, EOFError) as error:
            ends = multiprocessing.connection.wait([one.sentinel for one in self._workers], 1)
            if not ends:
                raise
            dead = next(one for one in self._workers if one.sentinel in ends)
            dead.join()
            for worker in self._workers:  # They may wait for a lock that the dead one holds.
                worker.kill()
            raise ChildProcessError(f"the last with exit code {dead.exitcode}") from error


def _can_pin() -> bool:
    kind = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else ""
    if kind == "mps":
        warn("pin_memory=True has no effect: torch cannot pin memory for MPS")
    return kind not in ("", "mps")


class _Served:
    """A reader in the shape of a data set. The task None passes the turn to the next worker."""

    def __init__(self, reader: Any, base_seed: int, init: Any) -> None:
        self.reader, self.base_seed, self.init, self.is_new = reader, base_seed, init, True

    def __getitem__(self, task: Any) -> Any:
        if task is None:
            return None
        opening, work = task
        if opening:
            saved, is_new_pass = opening  # A worker that has stayed is where its state says.
            self.reader.open(pickle.loads(saved) if saved and self.is_new else None, is_new_pass)
            self.is_new = False
        batch, state = self.reader.read(work), self.reader.state()
        if type(batch) is Failure:
            where = f"in DataLoader worker process {_data.get_worker_info().id}"
            error = type(batch.error), batch.error, batch.error.__traceback__
            batch = Failure(torch._utils.ExceptionWrapper(error, where))
        return batch, state and pickle.dumps(state)  # Tensors in it then need no descriptors.


def _for_sending(by_value: bool, answer: Any) -> Any:
    """It may hold objects of the script's classes, which torch's pickling could not name here."""
    return Call(pickle.loads, dumps_data(answer)) if by_value else answer


def _start_worker(number: int) -> None:
    """Give the worker the seeds and the `get_worker_info()` that it would have under torch."""
    module, info = _data._utils.worker, _data.get_worker_info()
    served, seed = info.dataset, info.dataset.base_seed + number
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(module._generate_state(served.base_seed, number))
    module._worker_info = type(info)(
        id=number, num_workers=info.num_workers, seed=seed, dataset=served.reader.dataset
    )
    # A scheduler signals the whole process group. The workers outlive that, so that the trainer
    # can finish its step and save. A program that they start inherits no handler.
    for sent in _SIGNALS:
        signal.signal(sent, lambda *_: None)
        signal.siginterrupt(sent, False)
    os.register_at_fork(after_in_child=lambda: [signal.signal(s, signal.SIG_DFL) for s in _SIGNALS])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if served.init:
        served.init(number)


def _end_with_parent() -> None:
    """End this worker when the trainer dies, even in the middle of a batch."""
    parent, process = os.getppid(), multiprocessing.parent_process()
    while os.getppid() == parent and process and process.is_alive():
        time.sleep(0.5)
    os._exit(0)
