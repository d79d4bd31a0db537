"""How much work goes to a worker at once."""

import math
import sys
from typing import Any

import numpy as np

from ..store import frameworks
from . import pickling

MOST_ELEMENTS = 4096  # In one chunk of a hosted pipeline, or in one task on a cluster.
CLUSTER_BYTES = 8 << 20  # The same in bytes, on a cluster.

_TASK_SECONDS = 0.02  # Long enough to hide the cost of a task, short enough to share out evenly.
_TASK_ELEMENTS = 128
_TASKS_PER_BLOCK = 4  # For each worker.
_WORK_PER_OVERHEAD = 8
_LEAST_BYTES_TO_TIME = 256 << 10
_SCALARS = (int, float, bool, type(None))


class Link:
    """What has been measured of the way to a cluster's workers and back."""

    overhead = math.inf  # The least time that a task has spent on the way and in the scheduler.
    seconds_per_byte = 0.0  # Of the latest large reply.

    def record(self, overhead: float, transfer_seconds: float, size: int) -> None:
        self.overhead = min(self.overhead, overhead)
        if size >= _LEAST_BYTES_TO_TIME:
            self.seconds_per_byte = transfer_seconds / size

    @property
    def task_seconds(self) -> float:
        """How long a task has to work, so that its worker spends little time waiting."""
        wanted = _WORK_PER_OVERHEAD * self.overhead if self.overhead < math.inf else 0
        return min(max(wanted, 0.25), 2.0)


class TaskSizer:
    """Chooses the number of elements in a map's tasks, from how long the earlier ones took."""

    def __init__(self) -> None:
        self.size = 1  # It starts small, so that the first element comes soon, and doubles.
        self.is_growing = True

    def update(self, count: int, seconds: float) -> None:
        """Take into account a task of `count` elements that has come back."""
        fitting = max(1, self.fitting(count / max(seconds, 1e-9)))
        self.is_growing = fitting > 2 * self.size
        self.size = min(fitting, 2 * self.size)

    def fitting(self, per_second: float) -> int:
        return min(int(_TASK_SECONDS * per_second), _TASK_ELEMENTS)

    def size_within(self, count: int, workers: int) -> int:
        """Return the size of the tasks for a block of elements that is waited for as a whole."""
        return max(1, min(count // (workers * _TASKS_PER_BLOCK), _TASK_ELEMENTS))


class ClusterTaskSizer(TaskSizer):
    """On a cluster a task costs round trips, and its elements cost their bytes."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link
        self.element_bytes = self.per_second = 0.0

    def record(self, count: int, seconds: float, size: int) -> None:
        """Note a task's work, and the bytes that it moved. Any thread may call this."""
        if count:
            # Large elements may be rare, so they are forgotten slowly.
            self.element_bytes = max(size / count, self.element_bytes / 2)
            self.per_second = count / max(seconds, 1e-9)

    def fitting(self, per_second: float) -> int:
        by_bytes = CLUSTER_BYTES / max(self.element_bytes, 1)
        return int(min(self.link.task_seconds * per_second, by_bytes, MOST_ELEMENTS))

    def size_within(self, count: int, workers: int) -> int:
        if not self.per_second:
            return super().size_within(count, workers)
        return max(1, min(math.ceil(count / workers), self.fitting(self.per_second)))

    def close(self) -> None:
        """Do nothing. An iterator calls this on all that its stages share."""


def size_of(value: Any, will_be_pickled: bool) -> int:
    """Return roughly how many bytes an element takes. It is quick enough to call for each."""
    if type(value) is np.ndarray:
        return value.nbytes
    if isinstance(value, (str, bytes, np.generic, *_SCALARS)):
        return sys.getsizeof(value)
    if isinstance(value, dict | list | tuple):
        if type(value) is list and value and type(value[0]) in _SCALARS:
            return len(value) * sys.getsizeof(value[0])
        parts = value.values() if isinstance(value, dict) else value
        return sum([size_of(part, will_be_pickled) for part in parts])
    if frameworks.is_plain_tensor(value):
        return int(value.nbytes)
    try:
        return len(pickling.dumps_data(value)) if will_be_pickled else sys.getsizeof(value)
    except Exception:  # That error comes again when the element is sent.
        return 0
