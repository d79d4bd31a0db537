"""The running part of a DataLoader: it sends its order's tasks to readers, and holds the state."""

import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from ... import args
from ...engine.bookmark import Bookmark
from ...engine.state import RestoreOptions, Resumable
from ...errors import MismatchError, WorkerError
from ...store import trees
from .fetch import Fetch
from .loops import NOTHING, Loops
from .parts import describe_code
from .readers import END, MapReader, StreamReader
from .sampler_order import SamplerOrder
from .seed_advice import note_random_pass
from .seeded_order import SeededOrder
from .stream_order import StreamOrder
from .workers import WorkerDied, Workers

_MAX_DEATHS = 3


class Progress(NamedTuple):
    """Where the readers stand. A reader that has no entry has given nothing yet."""

    states: dict[int, bytes]
    opened: frozenset[int] = frozenset()  # The readers whose state is from this epoch.
    ended: frozenset[int] = frozenset()
    turn: int = 0  # The reader that gives the next batch of a stream.


@dataclass
class Place:
    """Where a loader stood before a loop that may have to be undone."""

    snapshot: Any
    is_under_way: bool
    flags: dict[str, bool]
    restored: Any  # What the order keeps from a restore until its first loop.
    draws: tuple[Any, ...] = ()  # The global generators before and after a peek.


class Epochs(Resumable):
    """Delivers the batches of one epoch after another.

    Attributes:
        finishing: Whether an epoch's last batch is delivered, and its loop has not ended yet.
        restored: Whether nothing was read since a restore.
        is_epoch_unset: Whether a wrapper has yet to learn the epoch that was restored.
        is_placed: Whether the loader was ever saved, restored or given an epoch.
        held: The snapshot that counts as the state while a wrapper has read further.
        notes: What that wrapper adds to the state. It is replaced, and never changed, once taken.
    """

    _kind = "Loader"

    def __init__(self, order: Any, num_workers: int, window: int, pins: bool) -> None:
        self.order, self.num_workers, self.window, self.pins = order, num_workers, window, pins
        self.is_stream = type(order) is StreamOrder
        self.progress = Progress({})
        self.finishing = self.restored = self.skips_loop = False
        self.lag, self.loops = 0, Loops(self)
        self.is_epoch_unset = self.has_started = self.is_placed = False
        self.was_random = self.is_pass_noted = False
        self.held: Any = None
        self.notes: dict[str, Any] = {}
        self.answers: Any = None
        self.reader: Any = None  # The reader in this process, if there are no workers.
        self.workers: Workers | None = None
        self.pid = os.getpid()
        self.set_bookmark()
        self.batches, self.seconds = 0, 0.0  # Since the start or the last restore.

    def inspect(self, loader: Any) -> None:
        """Find what makes map-style data depend on its workers."""
        parts = [] if self.is_stream else [loader.dataset, loader.collate_fn]
        self.asks_for_worker, self.has_epochs = describe_code(parts)

    def set_bookmark(self, is_restored: bool = False) -> None:
        """Make this the place to which `Saver.loop` takes the loader back."""
        self.bookmark: Bookmark | None = Bookmark(None, is_restored and self.order.position > 0)
        self.bookmark_epoch = self.order.epoch

    def shown(self) -> Any:
        """Return the snapshot whose epoch and position the script sees, or None for the order's."""
        return place.snapshot if (place := self.loops.peeked()) else self.held

    def place(self) -> Place:
        names = "finishing", "restored", "skips_loop", "is_epoch_unset"
        flags, order = {name: getattr(self, name) for name in names}, self.order
        restored = getattr(order, "restored", None)
        if restored or order.is_under_way or isinstance(order, SeededOrder):
            draws = (order.parts.read_globals(),) if restored else ()
            return Place(self._snapshot(), order.is_under_way, flags, restored, draws)
        return Place((order.epoch, 0), False, flags, None)

    def watch_peek(self, place: Place) -> None:
        """After the first batch since a restore, note what it takes to be restored again."""
        if place.restored:
            place.draws = place.draws[0], self.order.parts.read_globals()
            self.order.listen(True)

    def stop_watching(self) -> None:
        if not isinstance(self.order, SeededOrder) and not self.restored:
            self.order.listen(False)

    def go_back(self, place: Place) -> None:
        order = self.order
        if isinstance(order, SeededOrder):
            self._rewind(place.snapshot)
        elif place.restored or place.is_under_way:
            epochs_set, now = order.epochs_set(), order.parts.read_globals()
            self._rewind(place.snapshot)
            order.set_epochs(epochs_set)
            if place.restored:
                before, after = place.draws[0], place.draws[-1]
                order.parts.write({name: before[name] for name in now if now[name] == after[name]})
                order.restored = place.restored
                order.listen(True)
        else:  # The sampler or stream stays as the loop and the script left it, as under torch.
            self.leave_epoch()
            self.held, self.notes = None, {}
            order.set_epoch(place.snapshot[0])
        vars(self).update(place.flags)

    def note_save(self) -> None:
        self.is_placed = True
        self.loops.note_save()

    def state_dict(self) -> dict[str, str]:
        self.note_save()
        return super().state_dict()

    def set_epoch(self, epoch: int) -> None:
        self.loops.undo_peek()
        if args.whole("epoch", epoch) != self.order.epoch or not self.order.position:
            self.loops.reset()
        self.is_placed = True
        is_move = not epoch == self.order.epoch == self.bookmark_epoch
        if epoch != self.order.epoch:
            self.loops.forget_peek()
            self.leave_epoch()
            self.held = None
            self.order.set_epoch(int(epoch))
        self.order.tell_epoch(int(epoch))
        self.finishing = self.skips_loop = False
        if is_move:
            self.set_bookmark()

    def follow_script(self, epoch: int) -> None:
        """Handle `sampler.set_epoch`. After a restore, Fabric counts the epochs from 0 again."""
        self.loops.undo_peek()
        saved = self.order.epoch - self.finishing
        if self.restored and args.whole("epoch", epoch) <= saved:
            self.lag, self.skips_loop = saved - epoch, self.finishing
        else:
            self.set_epoch(epoch + self.lag)

    def start_loop(self, rest_of_epoch: bool) -> bool:
        """Choose the epoch of a new loop. Return False if the loop is to be empty."""
        order, self.has_started, self.is_pass_noted = self.order, True, False
        plan = "go on" if rest_of_epoch else "next epoch"
        if self.restored:
            plan = order.resume(self.finishing)
        is_empty = (plan == "nothing" or self.skips_loop) and not rest_of_epoch
        self.finishing = self.restored = self.skips_loop = False
        self.held = None
        if plan == "next epoch" and order.is_under_way:
            self.leave_epoch()
            order.set_epoch(order.epoch + bool(order.position))
        return not is_empty

    def next(self, loader: Any) -> Any:
        """Return the next batch, or NOTHING at the end. After an error it stands where it stood."""
        for _ in range(_MAX_DEATHS):
            start = perf_counter()
            try:
                batch = self.try_next(loader)
                self.batches += batch is not NOTHING
                return batch
            except WorkerDied as error:
                cause = error
            finally:
                self.seconds += perf_counter() - start
        raise WorkerError(
            f"workers died {_MAX_DEATHS} times at or just after batch {self.order.position} of "
            f"epoch {self.order.epoch}, {cause}. With num_workers=0 you can debug the data set"
        )

    def try_next(self, loader: Any) -> Any:
        order, epoch = self.order, self.order.epoch
        try:
            if self.answers is None or self.pid != os.getpid():
                self.start(loader)
            for batch, state, has_drawn in self.answers:
                if not self.is_pass_noted and (has_drawn or getattr(order, "shuffles", False)):
                    note_random_pass(loader, not self.was_random)
                    self.is_pass_noted = self.was_random = True
                if state is not None and not self.note(batch, state):
                    if len(self.progress.ended) == max(self.num_workers, 1):
                        break
                    continue
                if order.advance():
                    self.end_epoch(loader, epoch)
                    self.finishing = True
                return batch
        except BaseException:
            self.close()
            raise
        self.end_epoch(loader, epoch)
        return NOTHING

    def note(self, batch: Any, state: bytes) -> bool:
        """Keep a reader's state, and say whether it came with a batch."""
        states, opened, ended, turn = self.progress
        is_end = type(batch) is str and batch == END
        ended = ended | {turn} if is_end else ended
        following = (turn + 1) % max(self.num_workers, 1)
        self.progress = Progress(states | {turn: state}, opened | {turn}, ended, following)
        if self.reader and self.is_stream:
            self.order.left.update(self.reader.left)
        return not is_end

    def end_epoch(self, loader: Any, epoch: int) -> None:
        self.leave_epoch()
        self.order.finish(epoch)
        if self.workers and not loader.persistent_workers:
            self.close()

    def leave_epoch(self) -> None:
        self.answers, self.progress = None, Progress(self.progress.states)

    def start(self, loader: Any) -> None:
        if self.pid != os.getpid():  # After a fork, the workers are the parent's.
            _inherited.append((self.workers, self.answers))
            self.workers, self.pid = None, os.getpid()
        # Workers that stayed would miss the data set's set_epoch, which a resumed run's would not.
        if self.workers and (self.has_epochs or not loader.persistent_workers):
            self.close()
        if loader.num_workers and not loader.persistent_workers and not self.order.is_under_way:
            self.progress = Progress({})
        self.num_workers, self.window = loader.num_workers, window_of(loader)
        self.order.begin(loader)
        if not self.num_workers:
            self.reader = self.reader or self.new_reader(loader)
            self.reader.open(self.progress.states.get(0), 0 not in self.progress.opened)
            self.answers = _read_here(self.reader, self.order.tasks(), self.pins)
            return
        if not self.workers:
            self.workers = Workers(loader, self.new_reader(loader), self.order.base_seed, self.pins)
        self.answers = filter(None, self.workers.run(self.tasks_for_workers()))

    def new_reader(self, loader: Any) -> Any:
        if self.is_stream:
            return StreamReader(loader, None if self.num_workers else self.order.parts)
        is_seeded = isinstance(self.order, SeededOrder)
        return MapReader(
            Fetch(loader.dataset, loader.collate_fn, loader._auto_collation, is_seeded)
        )

    def tasks_for_workers(self) -> Iterator[Any]:
        """Give each task to the worker that an unbroken run gives it to."""
        states, opened, _, turn = self.progress
        first = turn if self.is_stream else self.order.position % self.num_workers
        return _addressed(self.order.tasks(), first, self.num_workers, states, opened)

    def close(self) -> None:
        workers, self.workers, self.answers, self.reader = self.workers, None, None, None
        if workers and self.pid == os.getpid():
            workers.close()

    def _snapshot(self) -> Any:
        if held := self.held:
            return *held[:-1], self.notes
        order = self.order
        return (
            order.epoch,
            order.position,
            order.snapshot(),
            self.progress,
            self.finishing,
            self.notes,
        )

    def _rewind(self, snapshot: Any) -> None:
        self.close()
        self.order.rewind(snapshot[2])
        self.progress, self.finishing, self.notes = snapshot[3:]
        self.held = None

    def _saved_form(self, snapshot: Any) -> Any:
        _, _, order, (states, opened, ended, turn), finishing, notes = snapshot
        readers = {"states": {number: pickle.loads(state) for number, state in states.items()}}
        where = {"opened": sorted(opened), "ended": sorted(ended), "turn": turn}
        saved = self.order.saved_form(order) | ({"finishing": True} if finishing else {})
        saved |= {"notes": notes} if notes else {}
        if isinstance(self.order, SeededOrder) and not states and not self.asks_for_worker:
            return saved
        workers = {"num_workers": self.num_workers, "window": self.window}
        return saved | {"readers": readers | where | workers}

    def _shards(self) -> Any:
        return self.order.shards()

    def _prepare(self, states: list[Any], options: RestoreOptions) -> Callable[[], None]:
        try:
            state, load = self.order.prepare(states, options)
        finally:
            if isinstance(self.order, SamplerOrder):  # Checking may have run the sampler.
                self.close()
        progress = Progress({})
        if readers := state.get("readers"):
            self.check_workers(state, readers)
            saved = {number: pickle.dumps(state) for number, state in readers["states"].items()}
            sets = frozenset(readers["opened"]), frozenset(readers["ended"])
            progress = Progress(saved, *sets, readers["turn"])

        def commit() -> None:
            self.close()
            self.loops.forget_peek()
            self.loops.reset()
            self.is_placed = True
            if loop := self.loops.current():
                loop.displaced = None
            self.progress, self.finishing = progress, state.get("finishing", False)
            self.restored, self.skips_loop, self.lag = True, False, 0
            self.is_epoch_unset, self.held, self.notes = True, None, state.get("notes", {})
            self.batches, self.seconds = 0, 0.0
            try:
                load()
            finally:
                self.set_bookmark(is_restored=True)

        return commit

    def check_workers(self, state: Any, readers: Any) -> None:
        before, why = readers["num_workers"], ""
        if self.is_stream or readers["states"]:
            why = "each worker has its own copy of the data set, with its own state"
        elif self.asks_for_worker:
            why = "the data set or collate_fn calls get_worker_info()"
        elif state.get("draws_late"):
            why = "its sampler draws from a global generator as the workers read ahead"
            if before == self.num_workers and readers["window"] != self.window:
                factor = readers["window"] // before
                raise MismatchError(f"{why}. Set prefetch_factor={factor}, as it was")
        if why and before != self.num_workers:
            text = f"it was saved with num_workers={before} and now has {self.num_workers}"
            raise MismatchError(f"{text}, and {why}. Set num_workers={before}")


def window_of(loader: Any) -> int:
    """Return how many batches the workers are asked for in advance."""
    return int(loader.num_workers * (loader.prefetch_factor or 2))


def _read_here(reader: Any, tasks: Iterator[Any], pins: bool) -> Iterator[Any]:
    for task in tasks:
        answer = reader.read(task)
        yield (trees.map_leaves(_pinned, answer[0]), *answer[1:]) if pins else answer


def _addressed(
    tasks: Iterator[Any], first: int, count: int, states: Any, opened: Any
) -> Iterator[Any]:
    yield from [None] * first
    for number, task in enumerate(tasks):
        worker = (first + number) % count
        yield (states.get(worker), worker not in opened) if number < count else None, task


def _pinned(value: Any) -> Any:
    return value.pin_memory() if hasattr(value, "pin_memory") else value


_inherited: list[Any] = []  # A forked child must not even free these: that stops the workers.
