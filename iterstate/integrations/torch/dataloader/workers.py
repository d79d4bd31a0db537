"""Running a reader in torch's own worker processes."""

import functools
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
from collections.abc import Iterator
from typing import Any

import numpy as np

from ....errors import need, warn
from ....workers.transport.pickling import Portable, dumps_data
from .cursor import Failure
from .readers import Stream

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")
_Base: Any = _data.DataLoader
_BaseIterator: Any = _data.dataloader._MultiProcessingDataLoaderIter
_SIGNALS = signal.SIGTERM, signal.SIGUSR1


class WorkerDied(Exception):
    """A worker process has ended, and its batches must be made again."""


class _Answers(_BaseIterator):  # type: ignore[misc]
    """torch's iterator, which raises for a dead worker only while it waits for a batch.

    torch's SIGCHLD handler would raise anywhere in the script, so it is told of the workers only
    during that wait.
    """

    _worker_pids_set: bool

    def __init__(self, loader: Any) -> None:
        try:
            super().__init__(loader)
        finally:
            if getattr(self, "_worker_pids_set", False):
                torch._C._remove_worker_pids(id(self))
            # Had torch been told that they persist, some versions would hold them until the exit.
            self._worker_pids_set, self._persistent_workers = False, True
            for worker in getattr(self, "_workers", ()):  # They ignore SIGTERM.
                popen = worker._popen
                popen.terminate = functools.partial(type(popen).kill, weakref.proxy(popen))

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
            raise WorkerDied(f"the last with exit code {dead.exitcode}") from error


class Workers:
    """torch's workers, whose indices are tasks. Task `i` goes to worker `i % num_workers`."""

    def __init__(self, loader: Any, reader: Any, base_seed: int) -> None:
        context = loader.multiprocessing_context
        default = (
            multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
        )
        # Such workers do not import the script, so it needs no guard and may use lambdas.
        self.by_value = context is None and default != "fork" and not isinstance(reader, Stream)
        served = _Served(reader, base_seed, loader.worker_init_fn, self.by_value)
        self.loader = _TaskLoader(
            Portable(served) if self.by_value else served,
            batch_size=None,
            sampler=(),
            num_workers=loader.num_workers,
            collate_fn=_unchanged,
            pin_memory=loader.pin_memory and can_pin(),
            timeout=loader.timeout,
            worker_init_fn=_start_worker,
            multiprocessing_context="spawn" if self.by_value else context,
            generator=torch.Generator(),  # The base seed has been drawn already.
            prefetch_factor=loader.prefetch_factor,
        )
        self.answers: Any = None
        self.pid = os.getpid()

    def run(self, tasks: Iterator[Any]) -> Any:
        """Drop the earlier tasks, and return an iterator over the answers to these."""
        self.loader.tasks = tasks
        if self.answers is not None:
            self.answers._index_sampler = tasks
            self.answers._reset(self.loader)
            return self.answers
        main = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__") if self.by_value else main
        try:
            self.answers = _Answers(self.loader)
        finally:
            sys.modules["__main__"] = main
        self.close = weakref.finalize(self, _stop, self.answers, self.pid)  # type: ignore[method-assign]
        return self.answers

    def close(self) -> None:
        """Stop the workers. That also happens when this object is dropped, and at the exit."""


def _stop(answers: Any, pid: int) -> None:
    if pid == os.getpid():
        answers._shutdown_workers()
    else:  # After a fork they are the parent's.
        answers._shutdown = True


class _TaskLoader(_Base):  # type: ignore[misc]
    check_worker_number_rationality = staticmethod(lambda: None)
    _index_sampler = property(lambda self: self.tasks)


def can_pin() -> bool:
    kind = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else ""
    if kind == "mps":
        warn("pin_memory=True has no effect: torch cannot pin memory for MPS")
    return kind not in ("", "mps")


class _Served:
    """A reader in the shape of a data set. The task None passes the turn to the next worker."""

    def __init__(self, reader: Any, base_seed: int, init: Any, by_value: bool) -> None:
        self.reader, self.base_seed, self.init = reader, base_seed, init
        self.by_value, self.is_new = by_value, True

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
        answer = batch, state and pickle.dumps(state)  # Tensors in it then need no descriptors.
        return _ByValue(dumps_data(answer)) if self.by_value else answer


class _ByValue:
    """An answer that may hold objects of the script's classes, which the worker cannot import."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    def __reduce__(self) -> Any:
        return pickle.loads, (self.pickled,)


def _unchanged(value: Any) -> Any:
    return value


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
