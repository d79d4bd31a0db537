"""How many elements go into one task of a map."""

import math

from ..transport.worker import CLUSTER_BYTES, MOST_ELEMENTS, Link

_TASK_SECONDS = 0.02  # Long enough to hide the cost of a task, short enough to share out evenly.
_TASK_ELEMENTS = 128
_TASKS_PER_BLOCK = 4  # For each worker.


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
