"""Reading the elements of the loop's steps, so that all ranks get equally many."""

import contextlib
import logging
import math
import pickle
import time
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from ...engine.resumable import LoopSource, Resumable
from ...errors import Error, MismatchError, quoted
from ...store import generators
from ..coordinator import Coordinator
from ..records.journal import Move
from ..shutdown import FetchInterrupted, Signals
from . import rank_check

log = logging.getLogger("iterstate")

_PERCENT = 5  # How much of an epoch the other ranks may leave unread when one runs out of data.
_MOST_COUNTED = 64  # How many elements a rank counts before the ranks meet again.
_MOST_BYTES = 1 << 16  # A larger state is too costly to copy before every step.


class UnevenError(Error):
    """A rank has run out of data, or will, and the others have too much left to drop it."""


class StepReader:
    """The loop's source, as all ranks read it together.

    Attributes:
        epoch: The loop's epoch. A loader that has run out is in the next one already.
        is_last: Whether the step that was fetched last has ended the epoch on all ranks.
        was_at_start: Whether that fetch began at the start of an epoch.
        has_dropped: Whether this rank has read on past the epoch's last step.
    """

    def __init__(
        self, coordinator: Coordinator, signals: Signals, name: str, mode: str, as_list: bool
    ) -> None:
        self.ranks, self.journal = coordinator.ranks, coordinator.journal
        self.items, self.signals, self.name = coordinator.items, signals, name
        self.mode, self.as_list = mode, as_list
        self.limits: dict[str, int | None] = {}  # What bounds the loop, for the journal.
        self.source = self.items[self.name]
        self.loader: Any = self.source if self.items.kind(self.name) == "Loader" else None
        self.can_rewind = isinstance(self.source, Resumable)
        self.is_cheap_to_copy = not self.can_rewind and hasattr(self.source, "load_state_dict")
        self.state_before_fetch: bytes | None = None
        self.tracked = self.name if self.name in self.journal.items else None  # For replay.
        self.must_compare = self.ranks.size > 1 and self.name not in self.items.replicated
        self.elements: Iterator[Any] = iter(())
        self.epoch, self.wanted, self.log_level = 0, 1, logging.WARNING
        self.is_last = self.was_at_start = self.has_dropped = False

    def seek(self) -> None:
        """Go on from where the source stands, which may be after some ranks have run out."""
        if not (loader := self.loader):
            self.elements = iter(self.source)
            return
        places = self.ranks.gather("loop seeks", [loader.epoch, loader.position])
        is_awaited = any(position and epoch == loader.epoch - 1 for epoch, position in places)
        self.epoch = loader.epoch - (is_awaited and not loader.position)
        self.elements = iter(()) if self.has_ended else loader._rest_of_epoch()

    @property
    def has_ended(self) -> bool:
        """Whether this rank's loader has given the last element of the loop's epoch."""
        return bool(self.loader and self.loader.epoch != self.epoch)

    def progress(self, step: int) -> tuple[int, float | None]:
        """Return the position in the epoch, and the epoch's length if that is known."""
        if self.has_ended:
            return 0, 0
        if isinstance(self.source, LoopSource):
            return self.source._progress()
        return step * self.wanted, None

    def check_ranks(self, step: int, per_step: int | None) -> None:
        """Before the first step, raise if the ranks' sources cannot make a sound epoch."""
        rank_check.check_lanes(self.ranks, self.name, self.source)
        if self.must_compare:
            rank_check.check_pipelines(self.ranks, self.name, self.source, self.has_ended)
        if self.ranks.size > 1 and self.mode == "raise" and per_step:
            self.check_lengths(step, per_step)

    def check_lengths(self, step: int, per_step: int) -> None:
        """Raise if each rank's position and length show that too much is left before `until`."""
        places = self.ranks.gather("loop compares lengths", self.progress(step))
        steps = math.inf if (until := self.limits["until"]) is None else until - step
        ahead = [length - position for position, length in places if length is not None]
        if len(ahead) < len(places) or (least := min(ahead)) > (steps - 1) * per_step:
            return
        left = [count - least for count in ahead] if least < math.inf else [0]
        if not may_drop(left, max(position for position, _ in places) + least, per_step):
            short, long = ahead.index(least), ahead.index(max(ahead))
            finding = f"rank {short} has {least} elements to come, and rank {long} has {max(ahead)}"
            raise _uneven_error(self.name, finding)

    def fetch(self, step: int, wanted: int) -> tuple[list[Any], int]:
        """Return `(elements, 0)` for the step after `step`, or `([], signal)`.

        The signal is 0 if the data ran out. Elements that were fetched but are not used are put
        back, also after an exception.
        """
        self.wanted, fetched = wanted, list[Any]()
        # Only a pipeline can be rewound. It has a snapshot here for each count of elements.
        snapshots = [self.source._snapshot()] if self.can_rewind else []
        may_give_back = wanted > 1 or (self.ranks.size > 1 and self.mode == "raise")
        self.copy_state(is_needed=may_give_back or self.must_compare)
        moved, progress = self.journal.find_moves(self.tracked), self.progress(step)
        try:
            self.signals.fetching_since = time.monotonic()
            stalled = self.read(fetched, snapshots)
            status = [wanted, len(fetched), stalled, moved, progress[0], self.has_ended]
            answers = self.ranks.gather("loop reads", status)
            wishes, counts, signals, moves, positions, ended = zip(*answers, strict=True)
            if len(set(wishes)) > 1:
                raise MismatchError(f"accumulate must be the same on all ranks, not {list(wishes)}")
            signal = max(signals)
            count = 0 if signal else max(counts) if self.mode == "pad" else min(counts)
            if count and self.must_compare:
                rank_check.check_elements(self.ranks, self.name, self.source, fetched, self.peek)
                self.must_compare = False
            if count:
                self.keep_journal(step, count, counts, moves)
        except BaseException:
            if snapshots:
                self.source._rewind(snapshots[0])
            elif fetched:
                self.give_back()
            raise
        finally:
            self.signals.fetching_since = None
        self.is_last, self.was_at_start = all(ended) and count == max(counts), not any(positions)
        if not signal and not count and any(counts):
            return [], self.run_out(step, len(fetched), progress, snapshots[:1])
        self.items.read_too_far.discard(self.name)
        if snapshots and (signal or count < len(fetched)):
            self.rewind(snapshots[count])
        elif count < len(fetched):
            self.give_back(keep=count, rest=fetched[count:])
        self.journal.accept_reads(self.tracked)
        if not signal and not count and self.was_at_start and self.has_ended:  # An empty epoch.
            self.journal.skip_rest_of_epoch(self.tracked, self.epoch)
        return fetched[:count] + [None] * (count - len(fetched)), signal

    def read(self, fetched: list[Any], snapshots: list[Any]) -> int:
        """Add elements and snapshots to the lists. Return the signal that cut it short, or 0."""
        try:
            try:
                self.signals.may_interrupt = bool(snapshots)
                for _ in range(self.wanted):
                    if snapshots and fetched:
                        snapshots.append(self.source._snapshot())
                    fetched.append(next(self.elements))
            finally:
                self.signals.may_interrupt = False
        except StopIteration:
            if not self.can_rewind:  # Some iterators start again if they are asked for more.
                self.elements = iter(())
        except FetchInterrupted:
            return self.signals.received
        return 0

    def peek(self, count: int) -> list[Any]:
        """Return the next elements and leave them to come. Only a source of ours gives any."""
        if not self.can_rewind:
            return []
        snapshot = self.source._snapshot()
        try:
            with generators.preserved():  # What they draw is taken back with them.
                return list(islice(self.elements, count))
        finally:
            self.rewind(snapshot)

    def rewind(self, snapshot: Any) -> None:
        self.source._rewind(snapshot)
        self.journal.accept_reads(self.tracked)
        if self.loader:  # Its iterator may have given the last element, and would give no more.
            self.elements = iter(()) if self.has_ended else self.loader._rest_of_epoch()

    def copy_state(self, is_needed: bool) -> None:
        """Keep another library's source's state from before a fetch, while that is cheap."""
        self.state_before_fetch = None
        if is_needed and self.is_cheap_to_copy:
            with contextlib.suppress(Exception):  # Some have no state before their first element.
                self.state_before_fetch = pickle.dumps(self.source.state_dict())
                self.is_cheap_to_copy = len(self.state_before_fetch) <= _MOST_BYTES

    def give_back(self, keep: int = 0, rest: Sequence[Any] = ()) -> None:
        """Return the latest fetch, but for `keep` elements, to a source that is not ours.

        If it cannot take them, nothing is saved until the loop has used or dropped the `rest`.
        """
        if self.state_before_fetch is not None:
            self.source.load_state_dict(pickle.loads(self.state_before_fetch))
            self.elements = iter(self.source)
            for _ in range(keep):
                next(self.elements)
        else:
            self.elements = chain(rest, self.elements)
            self.items.read_too_far.add(self.name)

    def keep_journal(
        self, step: int, count: int, counts: Sequence[int], moves: Sequence[list[Move]]
    ) -> None:
        """Record how the next step was read. If that is news, store it before the step is given."""
        item = self.tracked if count == min(counts) else None  # A padded step is not replayed.
        # A short step that all ranks share is an epoch's last, and needs no entry.
        count = self.wanted if count == max(counts) else count
        source = {"item": item, "count": count, "as_list": self.as_list}
        self.journal.record(step, source | {"world_size": self.ranks.size}, moves)
        self.journal.set_limits(self.limits)
        self.journal.keep_note()

    def run_out(
        self, step: int, fetched: int, progress: tuple[int, float | None], before: list[Any]
    ) -> int:
        """Drop what is left where a fetch found some rank empty. Return a signal, or 0.

        `progress` is from before that fetch, as is the snapshot in `before`, if there is one.
        """
        if not fetched and progress[0]:  # It stays at its end, which may be costly to find again.
            before = []
            self.journal.accept_reads(self.tracked)
        if self.drop_remainder(step, fetched, progress if fetched else (0, 0), before):
            if before and not self.loader:
                self.rewind(before[0])
            self.items.read_too_far.discard(self.name)
            return 0
        if signal := int(max(self.ranks.gather("loop is uneven", self.signals.received))):
            return signal
        raise _uneven_error(self.name, f"a rank ran out of data after step {step}")

    def ends_epoch(self, step: int) -> bool:
        """Say whether the epoch ends with a step in which only some ranks' loaders have ended."""
        if self.mode == "pad":
            return False
        self.journal.find_moves(self.tracked)
        before = [] if self.has_ended else [self.source._snapshot()]
        return self.drop_remainder(step, 0, self.progress(step), before)

    def drop_remainder(
        self, step: int, fetched: int, progress: tuple[int, float | None], before: list[Any]
    ) -> bool:
        """Say whether what the ranks have left is dropped. If not, they go back to `before`."""
        left = None
        if self.mode == "raise":
            try:
                left = self.count_remainder(fetched, *progress)
            finally:
                if left is None and before:
                    self.rewind(before[0])
                elif left is None and fetched and not self.can_rewind:
                    self.give_back()
            if left is None:
                return False
        self.has_dropped = bool(before and self.loader)
        if self.has_dropped:
            self.journal.accept_reads(self.tracked)
        if self.ranks.rank == 0:
            what = "what the others have left"
            if left is not None:
                what = f"{left} of the others' elements"
            text = "a rank ran out of %s after step %d, so the loop drops %s"
            log.log(self.log_level, text, quoted(self.name), step, what)
            self.log_level = logging.INFO  # The same will happen in each epoch.
        return True

    def count_remainder(self, found: int, position: int, length: float | None) -> int | None:
        """Return how many elements all ranks have left, or None if too many, or after a signal.

        A rank that does not know its length reads on, but no further than it takes to decide.
        """
        left: float = found if length is None else length - position
        is_counted, asked = length is not None, self.wanted

        def count() -> list[Any]:
            nonlocal left, is_counted
            if not is_counted:
                more = sum(1 for _ in islice(self.elements, asked))
                left, is_counted = left + more, more < asked
            return [left, is_counted, position, self.signals.received]

        while True:
            answers = self.ranks.run_on_all("loop counts", count)
            counts, counted, positions, signals = zip(*answers, strict=True)
            if not may_drop(counts, max(positions), self.wanted):
                return None
            if all(counted):
                return int(sum(counts))
            if any(signals):
                return None
            asked = min(2 * asked, _MOST_COUNTED)

    def end_epoch(self, epoch: int) -> None:
        """Move the loader to the start of the epoch after this one."""
        self.journal.find_moves(self.tracked)
        is_cut_short = self.has_dropped or self.loader.epoch == epoch
        self.loader.set_epoch(epoch + 1)
        if is_cut_short:
            self.journal.skip_rest_of_epoch(self.tracked, epoch)
        self.elements, self.has_dropped = self.loader._rest_of_epoch(), False


def may_drop(left: Sequence[float], position: float, per_step: int) -> bool:
    """Say whether a remainder is small, if every rank has given `position` elements before it."""
    epoch = position * len(left) + sum(left)
    return max(left) <= per_step or (epoch < math.inf and 100 * sum(left) <= _PERCENT * epoch)


def _uneven_error(name: str, finding: str) -> UnevenError:
    return UnevenError(
        f"{finding}, so over {_PERCENT}% of the epoch of {quoted(name)} would never be read. Give "
        'loop() uneven="pad" to go on until all ranks have ended, with None as the element of '
        'those that have, or uneven="drop" to leave the rest out. Or make the ranks equally long: '
        "shard the records and not the files, shard after a dynamic_batch and not before it, or "
        "repeat() the data and give until="
    )
