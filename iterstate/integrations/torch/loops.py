"""The loops over a DataLoader. It has one position, but not every loop is training.

A peek is a loop that gave one batch and was not saved. It is undone when the next loop begins. A
script that trains on `next(iter(loader))` is told from one that peeks by where its loops begin:
they come from the same line again and again.
"""

import gc
import itertools
import sys
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

from ...errors import warn
from .bookmarks import note_read
from .unsharded import warn_if_lightning_saves_one_rank, warn_if_unsharded

NOTHING: Any = object()

_ended: "weakref.WeakSet[Loop]" = weakref.WeakSet()  # Loops that have given their last batch.


class Loop(Iterator[Any]):
    """What `iter(loader)` returns. Nothing happens before the first batch is asked for."""

    def __init__(self, loader: Any, rest_of_epoch: bool) -> None:
        self.loader, self.rest_of_epoch = loader, rest_of_epoch
        self.loops: Loops = loader._epochs.loops
        self.entered = self.started = self.ended = False
        self.displaced: Any = None  # Where the loader stood when another loop took it over.
        if rest_of_epoch:
            self.enter()

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def enter(self) -> None:
        if not self.entered:
            self.entered = True
            self.loops.enter(self)

    def come_back(self) -> None:
        """Undo the loops that ran inside this one."""
        if self.displaced:
            self.loops.come_back(self)

    def __next__(self) -> Any:
        loader, loops, epochs = self.loader, self.loops, self.loader._epochs
        if self.displaced:
            self.come_back()
        if epochs.bookmark and not (epochs.bookmark.snapshot or self.ended or self.rest_of_epoch):
            note_read(loader, epochs.bookmark)
        if self.ended:
            if loops.current() is self and not epochs.restored:
                epochs.finishing = False
            return self.stop()
        if starts := not self.started or epochs.restored:
            self.start()
        batch = NOTHING if self.ended else epochs.next(loader)
        if batch is NOTHING:
            return self.stop()
        loops.count += 1
        if starts and loops.before:
            epochs.watch_peek(loops.before)
        if epochs.finishing:
            self.ended = True
            _ended.add(self)
        return batch

    def start(self) -> None:
        loader, epochs = self.loader, self.loader._epochs
        if loader._may_be_unsharded:  # Not in __init__: the process group may start later.
            loader._may_be_unsharded = False
            warn_if_unsharded()
        if not epochs.has_started:
            warn_if_lightning_saves_one_rank(loader)
        self.enter()
        if epochs.restored and not self.rest_of_epoch:
            self.loops.warn_if_cycled(self)
        self.ended = not epochs.start_loop(self.rest_of_epoch or self.started)
        self.started = True

    def stop(self) -> Any:
        if self.loops.current() is self and (self in _ended or not self.ended):
            self.loops.passes |= {self.loops.site}
            self.loops.forget_peek()
        _ended.discard(self)
        if (bookmark := self.loader._epochs.bookmark) and bookmark.snapshot:
            bookmark.saw_end = True
        self.ended = True
        raise StopIteration


class Loops:
    """What a loader knows of its latest loop.

    Attributes:
        site: The call stack at which that loop began. It is empty for a saver's or trainer's loop.
        count: How many batches it has given.
        before: Where the loader stood before it, as long as it may be a peek.
        peeks: The sites of the peeks since the last longer loop.
        passes: The sites of the loops that ran to their end since the last save or `set_epoch`.
        saved_after_break: Whether the loader was saved after that loop was left mid-epoch.
    """

    def __init__(self, epochs: Any) -> None:
        self.epochs: Any = weakref.proxy(epochs)
        self.current: Any = lambda: None
        self.site: Any = None
        self.before: Any = None
        self.peeks, self.passes = frozenset[Any](), frozenset[Any]()
        self.count = self.saves = 0
        self.saved_after_break = self.is_cycle_checked = False

    def peeked(self) -> Any:
        """Return where the loader stood before the latest loop, if that was a peek and is gone."""
        return self.before if self.count == 1 and not self.current() else None

    def undo_peek(self) -> None:
        if before := self.peeked():
            self.forget_peek()
            self.epochs.go_back(before)

    def forget_peek(self) -> None:
        if self.before:
            self.before = None
            self.epochs.stop_watching()

    def enter(self, loop: Loop) -> None:
        """Make `loop` the one that moves the loader."""
        epochs, outer = self.epochs, self.current()
        stack = () if loop.rest_of_epoch else traceback.walk_stack(sys._getframe())
        site = tuple((frame.f_code.co_filename, line) for frame, line in stack)
        if outer and (not outer.ended or outer in _ended) and not loop.rest_of_epoch:
            outer.displaced = epochs.place(), self.site, self.passes, self.saves
        self.peeks = self.peeks | {self.site} if self.count == 1 else frozenset()
        if site not in self.peeks:
            self.current = lambda: None  # It is a peek even if the script has kept its iterator.
            self.undo_peek()
        self.forget_peek()
        if self.saved_after_break and not loop.rest_of_epoch:
            warn(
                "this DataLoader was saved after a loop was left mid-epoch. This run skips the "
                "rest of that epoch, but a resumed run would read it. Call "
                "loader.set_epoch(loader.epoch + 1) before you save"
            )
        self.current, self.site, self.count = weakref.ref(loop), site, 0
        self.saved_after_break = False
        if not loop.rest_of_epoch and site not in self.peeks:
            self.before = epochs.place()

    def come_back(self, loop: Loop) -> None:
        place, site, passes, saves = loop.displaced
        if place.is_under_way and not loop.loader._seeded:
            raise RuntimeError(
                "another loop over this DataLoader has begun, and its sampler or stream has only "
                "one position. Make a second DataLoader for that loop"
            )
        if saves != self.saves:
            warn(
                "this DataLoader was saved after a loop inside another, so the checkpoint has the "
                "inner loop's position. Make a second DataLoader for that loop"
            )
        if inner := self.current():
            inner.displaced = self.epochs.place(), self.site, self.passes, self.saves
        self.forget_peek()
        self.epochs.go_back(place)
        self.current, self.site, self.passes, loop.displaced = weakref.ref(loop), site, passes, None

    def reset(self) -> None:
        """The script has set the position, so the earlier loops no longer matter."""
        self.passes, self.saved_after_break = frozenset(), False

    def note_save(self) -> None:
        """Get ready for a save, and warn if a run that resumes from it would go astray."""
        epochs, loop = self.epochs, self.current()
        self.forget_peek()
        passes, self.passes = self.passes, frozenset()
        self.saves += 1
        if passes - {self.site}:
            warn(
                "two different loops have used this DataLoader, and each pass counts as an epoch, "
                f"so it stands in epoch {epochs.order.epoch}. If a pass was for evaluation or "
                "statistics, use a second DataLoader for it, or call loader.set_epoch after it"
            )
        if loop and not loop.rest_of_epoch:
            if not self.is_cycle_checked:
                self.warn_if_cycled(loop)
            if loop.started and not loop.ended and _ends_with_another(loop):
                epochs.end_epoch(loop.loader, epochs.order.epoch)
                epochs.finishing = loop.ended = True
                _ended.add(loop)
        is_left = not loop and self.site and not epochs.restored
        self.saved_after_break = bool(is_left and epochs.order.position)

    def warn_if_cycled(self, loop: Loop) -> None:
        self.is_cycle_checked = True
        if any(type(holder) is itertools.cycle for holder in gc.get_referrers(loop)):
            warn(
                "itertools.cycle repeats batches from its own memory, which is not saved, so a "
                "resumed run gets others. Write `while True: yield from loader` instead"
            )


def _ends_with_another(loop: Loop) -> bool:
    """Say whether a `zip` joins `loop` to one that has given its last batch."""
    zips = [value for value in gc.get_objects() if type(value) is zip] if _ended else []
    members = ({*map(id, one.__reduce__()[1])} for one in zips)
    return any(id(loop) in ids and not ids.isdisjoint(map(id, _ended)) for ids in members)
