"""What `iter(loader)` returns."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from time import perf_counter
from typing import Any, ClassVar

from ....errors import Error, warn
from ....store import generators
from . import checks, peeks
from .cursor import END, Failure
from .owned import GLOBALS
from .passes import Passes

_numbers, _NOTHING = itertools.count(), contextlib.nullcontext()
_waiting: "weakref.WeakValueDictionary[int, PassIterator]" = weakref.WeakValueDictionary()


class PassIterator(Iterator[Any]):
    """The batches of one pass. Its workers stop when it is dropped, unless they are persistent.

    It starts its pass at once, as torch's does. The first after a load that has ended a pass waits
    until it is read, as the script may only be finishing that pass's loop, and later ones wait
    with it. One that `is_for_loop` reads the rest of the epoch for a saver or trainer, and ends it
    with its last batch if it can.
    """

    now: Any = None  # The pass.
    has_ended = is_aside = is_resumed = False
    unread: ClassVar[Any] = weakref.WeakSet()  # Those made since any was read.
    is_wrapped = False  # Whether a wrapper reads ahead, and calls `give` and `end` itself.

    def __init__(self, loader: Any, is_for_loop: bool = False) -> None:
        self.loader, self.is_for_loop, self.number = loader, is_for_loop, next(_numbers)
        self.passes: Passes = loader._passes
        self.site = None if is_for_loop else checks.site_of_loop()
        self.claimed_length, self.count = loader._IterableDataset_len_called, 0
        self.made_with = PassIterator.unread
        self.made_with.add(self)
        for earlier in [it for it in _waiting.values() if it.passes is self.passes]:
            del _waiting[earlier.number]
        if not is_for_loop and (self.passes.may_be_over or _waiting):
            self.passes.undo_peek()
            self.may_be_over, self.passes.may_be_over = self.passes.may_be_over, False
            self.draws = generators.read(GLOBALS)
            _waiting[self.number] = self
        elif not is_for_loop:
            self.start(goes_on=False)

    def start(self, goes_on: bool) -> None:
        passes = self.passes
        passes.checks.before_pass(self.loader, self.site)
        self.is_aside = not goes_on and bool(self.loader._lent_to)
        self.now = passes.go_on(self.is_for_loop) if goes_on else passes.start(self.site)
        self.moves, self.has_ended = passes.moves, self.now is None
        self.is_resumed = bool(passes.trial and passes.trial.is_open)
        if self.now:
            self.now.iterator = weakref.ref(self)
        if self.is_aside:
            self.now.open()
        elif passes.checks.awaits_data:
            passes.checks.compare_data(passes)

    def start_waiting(self) -> None:
        """Before a pass draws its order, start those that `iter()` was called for with it."""
        waiting = [it for number, it in sorted(_waiting.items()) if number >= self.number]
        if waiting and waiting[0].draws != generators.read(GLOBALS):
            raise Error(
                "this DataLoader was saved where its loop usually stops, and cannot tell in time "
                "whether that loop was over. Call loader.set_epoch(loader.epoch + 1) after the loop"
            )
        for iterator in waiting:
            _waiting.pop(iterator.number).start(goes_on=False)
            iterator.passes.may_be_over = iterator.may_be_over  # This may be only a peek.

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        passes = self.passes
        if _waiting and not (self.has_ended or (self.now and self.now.position)):
            self.start_waiting()
        if self.has_ended:
            if self.is_for_loop and self.moves == passes.moves:
                passes.memory = passes.memory._replace(finishing=False)
            raise StopIteration
        if not self.now or (self.moves != passes.moves and not self.is_aside):
            passes.checks.before_following(self)
            self.start(goes_on=True)  # If the loader has been moved, it follows.
        elif self.now is not passes.current and not self.is_aside:
            passes.come_back(self.now)
        if passes._bookmark and not (self.is_for_loop or self.is_aside):
            passes.note_read()
        now, start = self.now, perf_counter()
        # A batch that raised counts only now, so that a job which ends on the error loses nothing.
        if now.uncounted and not self.is_wrapped:
            self.give(1)
        is_first = (not self.count or passes.trial) and not self.is_aside
        with peeks.noting_draws(passes) if is_first else _NOTHING:
            batch = now.read(passes.reader_state() if self.is_wrapped else None)
        passes.seconds += perf_counter() - start
        if is_first:
            passes.note_left()
            PassIterator.unread = weakref.WeakSet()
        if type(batch) is Failure:
            _raise(batch.error)
        if type(batch) is str and batch == END:
            hints = [checks.EMPTY_PASS] if passes.trial and not self.count else []
            if not self.is_wrapped:
                self.end()
            raise StopIteration(*hints)
        if not self.is_wrapped:
            self.give(1)
        if self.claimed_length is not None and now.position > self.claimed_length:
            warn(
                f"Length of IterableDataset {self.loader.dataset} was reported to be "
                f"{self.claimed_length}, but {now.position} samples have been fetched. With "
                "workers, each must read only its own part"
            )
        if self.is_for_loop and now.indices.is_at_end():
            self.end()
            passes.memory = passes.memory._replace(finishing=True)
        return batch

    def give(self, batches: int) -> None:
        """Count so many of the batches that were read as one step of the script's."""
        self.now.count(batches)
        self.count, self.passes.batches = self.count + 1, self.passes.batches + batches
        if self.count == 2:
            self.passes.settle(self.now)
            self.passes.checks.note_reader(self)

    def end(self) -> None:
        self.has_ended = True
        self.passes.checks.look_for_cycle(self)
        if self.count < 2:
            self.passes.checks.note_reader(self)
        self.passes.finish(self.now)
        for other in list(self.made_with) if self.is_resumed else ():  # As under zip, no peeks.
            if other.now and other.passes.trial:
                other.passes.settle(other.now)

    def __del__(self) -> None:
        is_last = self.now and self.now.iterator() in (None, self)
        if is_last and (self.is_aside or not self.now.is_persistent):
            self.now.close()


def _raise(error: Any) -> None:
    """Raise what a data set raised, here or in a worker. Its StopIteration must not end a loop."""
    try:
        raise error if isinstance(error, BaseException) else error.reraise()
    except StopIteration as stop:
        raise RuntimeError("the data set or collate_fn raised StopIteration") from stop
