"""One pass over a loader: it sends its order's tasks to the readers, and delivers the batches."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ....errors import WorkerError, need
from .cursor import END
from .readers import MapReader, Stream
from .workers import WorkerDied, Workers, can_pin

_data = need("torch.utils.data", "torch")
_MOST_DEATHS = 3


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
        return Progress(
            states, opened | {turn}, ended | {turn} if is_end else ended, (turn + 1) % count
        )


class Pass:
    """After an interrupt or a worker's death it stands where it stood, and opens again there.

    A batch that is read joins `uncounted`, with the workers' progress and the count of answers by
    then. It is part of the position only once `count` has been called.
    """

    iterator: Callable[[], Any] = staticmethod(lambda: None)  # A weak reference to what reads it.
    site: Any = None  # Where in the script it began. Only checks read it.
    counts = False  # Whether it is more than a peek.
    is_for_loop = False  # Whether a saver or a trainer reads it.
    was_dropped: bool | None = None  # What a state says of it, until it has an iterator again.
    workers: Workers | None = None
    answers: Any = None

    def __init__(self, passes: Any, indices: Any, memory: Memory, position: int = 0) -> None:
        self.loader, self.reader, self.epoch = passes.loader, passes.reader, passes.epoch
        self.indices, self.memory, self.position = indices, memory, position
        self.progress, self.num_workers = Progress({}), self.loader.num_workers
        self.uncounted: deque[tuple[Progress, int, Any]] = deque()
        self.is_persistent, self.is_seeded = self.loader.persistent_workers, passes.is_seeded

    @property
    def is_dropped(self) -> bool:
        """Whether the script has let go of its iterator, as after a `break`."""
        is_gone = not self.is_for_loop and self.iterator() is None
        return is_gone if self.was_dropped is None else self.was_dropped

    def open(self) -> None:
        if self.workers and self.workers.pid != os.getpid():
            self.close()
        if self.answers is not None:
            return
        self.indices.wake()
        loader, tasks = self.loader, self.indices.tasks(self.memory, self.epoch)
        states, opened, _, turn = self.progress
        first = self.position % (self.num_workers or 1) if self.reader else turn
        # The counts of answers, and of the tasks that may be sent, are from here on.
        self.ahead, self.limit = self.progress._replace(turn=first), [math.inf]
        self.answered = self.counted = 0
        self.uncounted.clear()
        if not self.num_workers:
            self.answers = _read_here(self.reader, tasks, loader.pin_memory and can_pin())
            return
        if not self.workers:
            reader = MapReader(loader, self.is_seeded) if self.reader else Stream(loader)
            self.workers = Workers(loader, reader, self.memory.base_seed or 0)
        openings = [(states.get(n), n not in opened) for n in range(self.num_workers)]
        tasks = _addressed(tasks, first, openings, self.limit)
        self.answers = filter(None, self.workers.run(tasks))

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
                if not isinstance(cause := error, WorkerDied):
                    raise
        raise WorkerError(
            f"workers died {_MOST_DEATHS} times at or just after batch {self.position} of epoch "
            f"{self.epoch}, {cause}. With num_workers=0 you can debug the data set"
        )

    def count(self, most: int) -> None:
        for _ in range(min(most, len(self.uncounted))):
            self.progress, answered, _ = self.uncounted.popleft()
            for _ in range(answered - self.counted):
                self.indices.advance()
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
