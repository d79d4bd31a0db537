"""What each `iter(loader)` means, and which pass is the loader's place.

Each `iter()` starts a pass, as under torch. The first after a load goes on from the loaded place
instead, and is on trial: if it turns out to be a peek, the next `iter()` undoes it.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ....engine.resumable import Bookmark, LoopSource
from ....errors import need, warn
from ....store import generators
from . import saved
from .checks import UNFINISHED_PASS, Checks, sample_of_data
from .owned import GLOBALS, Owned, copy_of
from .readers import MapReader
from .reading import Memory, Pass, Progress
from .sampled import SampledOrder
from .saved import Place

torch = need("torch", "torch")
# For each of the latest calls that began a pass: the loader's Passes, its count of bookmarks, and
# the states before and after of the global generators that the call drew from.
_calls: deque[tuple[Any, Any, dict[str, Any], dict[str, Any]]] = deque(maxlen=32)


class _Restored(int):
    """A sampler's restored `epoch`, by which any later call of its `set_epoch` shows."""

    def __deepcopy__(self, memo: Any) -> int:
        return int(self)


class Passes(LoopSource):
    """A loader's state, which its iterators move."""

    _kind = "Loader"
    _saved_form, _prepare = saved.stored, saved.prepare  # type: ignore[assignment]
    current: Pass | None = None  # The pass that is under way.
    workers: Any = None  # Persistent ones between two passes, and the data set as they saw it.
    dataset_marks: Any = None
    moves = 0  # How often it was put in another place. Its iterators then go on from there.
    bookmarks = 0  # How many have been set.
    is_placed = False  # Whether it was ever saved, loaded or given an epoch.
    is_resuming = False  # Whether the next `iter()` goes on from a loaded place.
    trial: Place | None = None  # That place, once a pass has begun from it.
    usual_end: int | None = None  # The position at which the saved run left its passes.
    peeks_due = 0  # How many peeks that run began with, and this one has yet to make.
    may_be_over = False  # Whether the load has ended a pass whose loop the script may enter again.
    is_renumbered = False  # Whether the next pass is to have the number of the present one.
    lag = 0  # How many epochs the script's count is behind, as Fabric's is after a restore.

    def __init__(self, loader: Any, order: Any) -> None:
        self.loader = weakref.proxy(loader)  # So that dropping the loader stops its workers.
        self.seed, self.epoch, self.memory, self.progress = loader.seed, 0, Memory(), Progress({})
        self.notes, self.checks, self.batches, self.seconds = dict[str, Any](), Checks(), 0, 0.0
        self.use(order or SampledOrder(loader))
        self.checks.first_data = self.checks.left_data = sample_of_data(self)
        self._set_bookmark()

    def use(self, order: Any) -> None:
        self.order, self.is_seeded = order, type(order) is not SampledOrder
        self.reader = None if order.is_stream else MapReader(self.loader, self.is_seeded)
        self.identity, self.num_workers = saved.identity_of(self), self.loader.num_workers
        if self.reader:
            self.reader.open()
        self.note_left()

    def start(self, site: Any) -> Pass | None:
        """Return the pass of a new `iter()`, or None if it is to be empty."""
        if self.loader._lent_to:  # Inside a saver's loop, no other pass counts.
            return self.new_pass()
        self.checks.undone = self.trial and self.current
        self.undo_peek()
        self.note_read()
        if self.is_resuming and not self.follow_sampler():
            self.memory = self.memory._replace(finishing=False)
            return None
        self.trial = self._snapshot() if self.is_resuming else None
        if not (self.trial and (now := self.current)):
            self.checks.note_outer(self.current)
            self.leave()
            now = self.begin()
        elif now.is_dropped:
            warn(UNFINISHED_PASS.format(now.epoch))
        now.site = site
        self.note_left()
        return now

    def go_on(self, is_for_loop: bool) -> Pass:
        """Return the present pass, or else the next."""
        self.undo_peek()
        found = zip(self.mark_epochs(int), self.order.owned.epochs(), strict=True)
        told = [epoch if was_set and self.is_resuming else None for was_set, epoch in found]
        now = self.current or self.begin()
        if not is_for_loop:  # An endless pass goes on in the epoch that the script has set.
            now.indices = now.indices.caught_up()
            self.order.owned.set_epochs(told)
        self.confirm(now)
        return now

    def new_pass(self) -> Pass:
        loader, memory = self.loader, self.memory
        has_changed = loader._index_sampler is not getattr(self.order, "sampler", None)
        if not self.is_seeded and (has_changed or loader.num_workers != self.num_workers):
            self.use(SampledOrder(loader))  # A subclass may have replaced the sampler.
        if self.reader and self.reader.collate is not loader.collate_fn:
            self.use(self.order)
        if self.seed is not None and not memory.fixed_seeds:
            script_seed = (loader.generator or torch).initial_seed()
            memory = memory._replace(fixed_seeds=(self.seed, script_seed)[: 1 + bool(script_seed)])
        kept = memory.base_seed if loader.persistent_workers else None
        indices, base_seed = self.order.begin(loader, kept)
        age = 0 if kept is None else memory.seed_age + 1
        return Pass(self, indices, memory._replace(base_seed=base_seed, seed_age=age))

    def begin(self) -> Pass:
        if self.lag and not self.is_seeded:
            self.tell_epoch(self.epoch)
        follows = self.epoch in self.order.owned.epochs()
        self.memory = self.memory._replace(follows=follows, finishing=False)
        self.checks.compare_data(self)
        if self.loader.persistent_workers:  # They start again, as by a resume, to see any change.
            parts = Owned(self.loader.dataset)
            held = [id(x) for part in parts.own.values() for x in vars(part).values()]
            marks = parts.marks(of_all=True), parts.epochs(), held, self.loader.num_workers
            self.workers, self.dataset_marks = marks == self.dataset_marks and self.workers, marks
        with self.noting_draws():
            now = self.current = self.new_pass()
            now.workers, self.memory = self.workers, now.memory
            now.progress = self.progress if now.is_persistent else now.progress
            self.workers, self.is_renumbered = None, False
            now.open()
        return now

    def memory_after(self, now: Pass | None) -> Memory:
        """Return the memory as it will be once this pass is left unfinished."""
        memory = self.memory
        if now and now.counts:
            return memory._replace(left=memory.left + 1, left_at=now.position, peeks=0)
        first_peeks = memory.first_peeks + bool(now and not self.epoch)
        return memory._replace(peeks=memory.peeks + bool(now), first_peeks=first_peeks)

    def leave(self, is_finished: bool = False) -> None:
        """End the present pass. A peek does not count as an epoch."""
        if not (now := self.current):
            return
        now.indices = now.indices.caught_up(digest=None)
        self.progress, self.memory = now.leave(), self.memory_after(now)
        if is_finished or now.is_for_loop or self.is_renumbered:
            self.memory = self.memory._replace(left=0, left_at=0)
        if now.is_persistent:
            self.workers, now.workers, now.answers = now.workers, None, None
        # The ranks of a group keep one order, also if only one of them has peeked.
        is_shared = getattr(self.order, "world_size", 1) > 1 and self.memory.peeks <= 2
        if not self.is_renumbered and (now.counts or not is_shared):
            self.order.go_to(now.epoch, after=now.indices)
        self.epoch = now.epoch + (now.counts and not self.is_renumbered)
        self.current, self.checks.left_data = None, sample_of_data(self)

    def finish(self, now: Pass) -> None:
        if now is self.current:
            self.confirm(now)
            self.is_renumbered = False
            self.leave(is_finished=True)
            self.note_left()
            self._note_end()
        now.close()

    def confirm(self, now: Pass) -> None:
        """The pass is more than a peek."""
        if now is self.current:
            now.memory = self.memory = self.checks.note_pass(now.site, self.memory)
            now.counts, self.trial, self.is_resuming, self.may_be_over = True, None, False, False

    def return_to(self, now: Pass) -> None:
        """A pass goes on after others, which ran inside it."""
        self.checks.note_return(now, self.current)
        self.current, self.epoch, self.memory = now, now.epoch, now.memory

    def where(self) -> tuple[int, int]:
        """Return the epoch and the position, without a peek."""
        now = self.current
        if now and now.is_dropped and (self.trial or not now.counts):
            return self.trial[:2] if self.trial else (now.epoch, 0)
        return self.epoch, now.position if now else 0

    def set_epoch(self, epoch: int) -> None:
        self.undo_peek()
        now, is_move = self.current, not epoch == self.epoch == self.bookmark_epoch
        if now and now.epoch == epoch and now.counts:
            self.is_renumbered = not self.is_resuming
        else:
            self.is_renumbered = bool(now and epoch != now.epoch + 1)
            self.leave()
            self.order.go_to(epoch)
            self.epoch, self.moves = epoch, self.moves + bool(now)
        self.memory = self.memory._replace(told=epoch, finishing=False, has_two_loops=False)
        self.checks.reader = None
        self.is_placed, self.checks.site = True, None
        self.tell_epoch(epoch)
        if is_move:
            self._set_bookmark()

    def tell_epoch(self, epoch: int, sampler_too: bool = True) -> None:
        parts = self.order.owned.with_epochs() * sampler_too
        parts += self.reader.owned.with_epochs() if self.reader else []
        for part in {id(part): part for part in parts}.values():
            part.set_epoch(epoch)

    def follow_script(self, epoch: int) -> None:
        """Handle `loader.sampler.set_epoch` for our own order."""
        self.undo_peek()
        if self.is_resuming and epoch <= self.epoch:
            self.lag = self.epoch - epoch
        else:
            self.set_epoch(epoch + self.lag)

    def follow_sampler(self) -> bool:
        """Act on the epoch that a sampler was told since a load. Return False for an empty pass."""
        owned, memory, epochs = self.order.owned, self.memory, self.order.owned.epochs()
        found = zip(self.mark_epochs(int), self.loaded_epochs, epochs, strict=False)
        told = [(before or 0, now) for was_set, before, now in found if was_set or now != before]
        if self.current and any(now > before for before, now in told):
            self.leave()
            owned.set_epochs(epochs)
        elif told and memory.follows:
            self.lag = self.lag or max(self.epoch - memory.finishing - told[0][1], 0)
            return not (memory.finishing and told[0][1] == self.epoch - 1)
        return True

    def mark_epochs(self, kind: type[int]) -> list[bool]:
        """Give the samplers' epochs this type. Return which of them were plain numbers."""
        attributes = [vars(part) for part in self.order.owned.with_epochs()]
        were_plain = [type(one.get("epoch")) is int for one in attributes]
        for one in attributes:
            one |= {"epoch": kind(one["epoch"])} if isinstance(one.get("epoch"), int) else {}
        return were_plain

    def undo_peek(self) -> None:
        """Go back to the loaded place, unless the pass on trial has made its loop's last step."""
        now = self.current
        if self.trial and now and now.position == self.usual_end and self.peeks_due <= 0:
            self.confirm(now)
        if self.is_resuming:
            _undo_draws(lambda p: p.trial and (p is self or p._snapshot().is_dropped))
        if self.trial:
            self.go_back(self.trial._replace(is_dropped=False))
            self.peeks_due -= 1

    @contextlib.contextmanager
    def noting_draws(self) -> Iterator[None]:
        """Record what a call that begins a pass draws, in case that pass is only a peek."""
        before = generators.read(GLOBALS)
        yield
        if after := {k: now for k, now in generators.read(GLOBALS).items() if now != before[k]}:
            _calls.append((weakref.ref(self), self.bookmarks, {k: before[k] for k in after}, after))

    def note_left(self) -> None:
        """Record how a pass leaves the sampler or stream, to tell the script's changes later."""
        owned = self.order.owned
        self.as_left = owned.marks(), owned.epochs(), owned.read(owned.used - GLOBALS.keys())

    def go_back(self, place: Place) -> None:
        """Undo the passes since `place`, and keep what the script has set after them."""
        owned, (marks, epochs, draws) = self.order.owned, self.as_left
        changed = {key for key, mark in owned.marks().items() if marks.get(key, mark) != mark}
        values = {k: copy_of(v) for k, v in owned.attributes().items() if k in changed}
        told = [None if a == b else a for a, b in zip(owned.epochs(), epochs, strict=False)]
        own = {name: state for name, state in place.draws.items() if name not in GLOBALS}
        own |= {name: state for name, state in owned.read(draws).items() if state != draws[name]}
        self.move_to(place._replace(draws=own))
        self.loaded_epochs = owned.epochs()
        self.mark_epochs(_Restored if self.is_resuming else int)
        owned.assign(values)
        owned.set_epochs(told)

    def move_to(self, place: Place) -> None:
        self.close()
        self.epoch, self.memory, self.progress = place.epoch, place.memory, place.progress
        self.current = self.trial = self.checks.site = self.checks.outer = None
        self.notes, self.moves, self.is_renumbered = place.notes, self.moves + 1, False
        if place.is_open:
            now = self.current = Pass(self, self.order.resume_later(place.order), place.memory)
            now.position, now.counts = place.position, True
            now.progress, now.is_dropped = place.progress, place.is_dropped
        else:
            self.order.load_between_passes(place.order)
        self.order.owned.used |= place.draws.keys()
        self.order.owned.write(place.draws)
        if self.reader and place.reader:
            self.reader.open(place.reader)

    def load(self, place: Place) -> None:
        """Go to a saved place. If the saved run would not have read on in that pass, end it."""
        # The passes that this process has made before its first load were not for training.
        own, memory = Memory() if self.is_placed else self.memory_after(self.current), place.memory
        self.move_to(place)
        if memory.told == place.epoch:
            self.tell_epoch(place.epoch, sampler_too=False)
        only_peeks = place.is_dropped and place.position == 1 and memory.peeks > own.peeks + 1
        self.usual_end = 1 if only_peeks else memory.left_at if memory.left > own.left else None
        is_at_end = place.is_open and self.usual_end == place.position
        if is_at_end or (place.is_dropped and self.usual_end is not None):
            self.leave()
        self.may_be_over = is_at_end and not place.is_dropped
        self.loaded_epochs = self.order.owned.epochs()
        self.mark_epochs(_Restored)
        self.is_resuming, self.is_placed, self.lag = True, True, 0
        self.peeks_due, self.batches, self.seconds = memory.first_peeks - own.peeks, 0, 0.0
        self.checks.note_load(memory)
        self._set_bookmark(is_restored=True)

    def close(self) -> None:
        for part in filter(None, (self.current, self.workers)):
            part.close()
        self.workers = None

    def _note_save(self) -> None:
        if self.trial and self.peeks_due > 0 and self.current and self.current.is_dropped:
            self.undo_peek()
        if self.current and (self.trial or not self.is_resuming):
            self.confirm(self.current)
        self.checks.before_save(self)
        self.is_placed = True

    def _snapshot(self) -> Place:
        owned, now = self.order.owned, self.current
        order = now.indices.state() if now else self.order.state_between_passes()
        reader = now.uncounted[0][2] if now and now.uncounted else None
        rest = (now or self).progress, reader or self.reader_state(), self.memory
        where = self.epoch, now.position if now else 0, bool(now), bool(now and now.is_dropped)
        return Place(*where, order, *rest, owned.read(owned.used), self.notes)

    def reader_state(self) -> Any:
        return self.reader.state() if self.reader and not self.loader.num_workers else None

    def _rewind(self, snapshot: Place) -> None:
        _undo_draws(lambda passes: passes is self and not snapshot.is_open)
        self.move_to(snapshot)

    def _shards(self) -> Any:
        split = self.identity.get("split")
        return self.order.next_pass._shards() if self.is_seeded else [(split,) if split else ()]

    def _set_bookmark(self, is_restored: bool = False) -> None:
        """Its snapshot is taken at the first read, as most bookmarks are never needed."""
        self._bookmark = Bookmark(None, is_restored and self.where()[1] > 0)
        self.bookmark_epoch, self.bookmarks = self.epoch, self.bookmarks + 1

    def note_read(self) -> None:
        if self._bookmark and self._bookmark.snapshot is None:
            self._bookmark.snapshot = self._snapshot(), self.is_resuming

    def _passed_bookmark(self) -> Bookmark | None:
        return self._bookmark if self._bookmark and self._bookmark.snapshot else None

    def _can_go_back(self) -> bool:
        return self.is_seeded or not self.order.keeps_iterator()

    def _go_back(self, bookmark: Bookmark) -> None:
        _undo_draws(lambda p: p is self or (p.trial and p._snapshot().is_dropped))
        place, self.is_resuming = bookmark.snapshot
        self.go_back(place)


def _undo_draws(is_undone: Callable[[Any], Any]) -> None:
    """Undo what peeks have drawn from the global generators, where nothing else has drawn since.

    It goes back through calls since their loaders' bookmarks, while `is_undone` holds for those.
    """
    while _calls and (passes := _calls[-1][0]()) and is_undone(passes):
        _, count, before, after = _calls[-1]
        if count != passes.bookmarks or generators.read({k: GLOBALS[k] for k in after}) != after:
            return
        generators.write(GLOBALS, before)
        _calls.pop()
