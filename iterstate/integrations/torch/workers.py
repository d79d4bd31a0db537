"""Running a reader in torch's own worker processes."""

import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import need, warn

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")
_Base: Any = _data.DataLoader


class Workers(_Base):  # type: ignore[misc]
    """A torch loader whose indices are tasks. Task `i` goes to worker `i % num_workers`."""

    def __init__(self, loader: Any, reader: Any, base_seed: int, pins: bool) -> None:
        super().__init__(
            _Served(reader, base_seed, loader.worker_init_fn),
            batch_size=None,
            sampler=_Tasks(),
            num_workers=loader.num_workers,
            collate_fn=_unchanged,
            pin_memory=pins,
            timeout=loader.timeout,
            worker_init_fn=_start_worker,
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator(),  # The base seed has been drawn already.
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=True,
        )

    def run(self, tasks: Iterator[Any]) -> Any:
        """Drop the earlier tasks, and return an iterator over the answers to these."""
        self.sampler.tasks = tasks
        return iter(self)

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

    def __init__(self, reader: Any, base_seed: int, init: Any) -> None:
        self.reader, self.base_seed, self.init = reader, base_seed, init
        self.parent = os.getpid()

    def __getitem__(self, task: Any) -> Any:
        if task is None:
            return None
        opening, work = task
        if opening:
            self.reader.open(*opening)
        try:
            return self.reader.read(work)
        except StopIteration as error:
            raise RuntimeError("the data set or collate_fn raised StopIteration") from error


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
