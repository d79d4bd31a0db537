"""Running a reader in torch's own worker processes."""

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
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import need, warn
from ...workers.pickling import Portable, dumps_data

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")
_Base: Any = _data.DataLoader
_BaseIterator: Any = _data.dataloader._MultiProcessingDataLoaderIter


class WorkerDied(Exception):
    """A worker process has ended, and its batches must be made again."""


class _Answers(_BaseIterator):  # type: ignore[misc]
    """torch's iterator, which raises for a dead worker only while it waits for a batch.

    torch's SIGCHLD handler would raise anywhere in the script, so it is told of the workers only
    during that wait.
    """

    _worker_pids_set: bool

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        torch._C._remove_worker_pids(id(self))
        self._worker_pids_set = False

    def _try_get_data(self, timeout: float = 0.2) -> Any:
        try:
            torch._C._set_worker_pids(id(self), tuple(worker.pid for worker in self._workers))
            try:
                return super()._try_get_data(timeout)
            finally:
                torch._C._remove_worker_pids(id(self))
        except (RuntimeError, OSError, EOFError) as error:
            ends = multiprocessing.connection.wait([one.sentinel for one in self._workers], 1)
            if not ends:
                raise
            dead = next(one for one in self._workers if one.sentinel in ends)
            dead.join()
            for worker in self._workers:  # They may wait for a lock that the dead one holds.
                worker.kill()
            raise WorkerDied(f"the last with exit code {dead.exitcode}") from error


class Workers(_Base):  # type: ignore[misc]
    """A torch loader whose indices are tasks. Task `i` goes to worker `i % num_workers`."""

    def __init__(self, loader: Any, reader: Any, base_seed: int, pins: bool) -> None:
        context = loader.multiprocessing_context
        default = (
            multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
        )
        is_map_style = not isinstance(loader.dataset, _data.IterableDataset)
        # Such workers do not import the script, so it needs no guard and may use lambdas.
        self.by_value = context is None and default != "fork" and is_map_style
        served = _Served(reader, base_seed, loader.worker_init_fn, self.by_value)
        super().__init__(
            Portable(served) if self.by_value else served,
            batch_size=None,
            sampler=_Tasks(),
            num_workers=loader.num_workers,
            collate_fn=_unchanged,
            pin_memory=pins,
            timeout=loader.timeout,
            worker_init_fn=_start_worker,
            multiprocessing_context="spawn" if self.by_value else context,
            generator=torch.Generator(),  # The base seed has been drawn already.
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=True,
        )

    def run(self, tasks: Iterator[Any]) -> Any:
        """Drop the earlier tasks, and return an iterator over the answers to these."""
        self.sampler.tasks = tasks
        return iter(self)

    def _get_iterator(self) -> Any:
        main = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__") if self.by_value else main
        try:
            return _Answers(self)
        finally:
            sys.modules["__main__"] = main

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        if self._iterator is not None:
            self._iterator._shutdown_workers()

    def check_worker_number_rationality(self) -> None:
        """Do not warn of more workers than cores."""


def can_pin() -> bool:
    kind = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else ""
    if kind == "mps":
        warn("pin_memory=True has no effect: torch cannot pin memory for MPS")
    return kind not in ("", "mps")


class _Tasks:
    tasks: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.tasks


class _Served:
    """A reader in the shape of a data set. The task None passes the turn to the next worker."""

    def __init__(self, reader: Any, base_seed: int, init: Any, by_value: bool) -> None:
        self.reader, self.base_seed, self.init = reader, base_seed, init
        self.parent, self.by_value = os.getpid(), by_value

    def __getitem__(self, task: Any) -> Any:
        if task is None:
            return None
        opening, work = task
        if opening:
            self.reader.open(*opening)
        try:
            answer = self.reader.read(work)
        except StopIteration as error:
            raise RuntimeError("the data set or collate_fn raised StopIteration") from error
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
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
    threading.Thread(target=_end_with_parent, args=(served.parent,), daemon=True).start()
    if served.init:
        served.init(number)


def _end_with_parent(trainer: int) -> None:
    """End this worker when the trainer dies or tells it to, even in the middle of a batch.

    A scheduler signals the whole process group. The workers outlive that, so that the trainer can
    finish its step and save.
    """
    parent, process = os.getppid(), multiprocessing.parent_process()
    while os.getppid() == parent and process and process.is_alive():
        if sys.platform != "linux":
            time.sleep(0.5)
        elif (sent := signal.sigtimedwait([signal.SIGTERM], 0.5)) and sent.si_pid == trainer:
            break
    os._exit(0)
