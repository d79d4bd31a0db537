"""The training loop behind `Saver.loop`. All ranks step, save and stop together."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from .. import args
from ..engine.state import Resumable
from ..errors import MismatchError, Preempted, warn
from .items import kind_of
from .journal import Move
from .preemption import FetchInterrupted, Signals
from .writing import dry_run

if TYPE_CHECKING:
    from .saver import Saver

Accumulate: TypeAlias = int | Callable[[int], int]


class LoopOptions(TypedDict, total=False):
    """The arguments of `Saver.loop` on which the type of its result does not depend."""

    every_steps: int | None
    every_seconds: float | None
    until: int | None
    epochs: int | None
    on_epoch_end: Callable[[int], object] | None
    allow: Iterable[str]


class StepIterator:
    """What `Saver.loop` returns. It uninstalls the signal handlers when a `for` loop leaves it.

    A progress bar keeps this object alive after a `break`, but drops the generator that `iter` gave
    it. So that generator is what uninstalls them.
    """

    def __init__(self, run: Generator[tuple[int, Any], None, None], signals: Signals) -> None:
        self._run, self._signals = run, signals

    def __next__(self) -> tuple[int, Any]:
        return next(self._run)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        try:
            yield from iter(self._run.__next__, None)  # A bare generator would get closed.
        finally:
            self._signals.uninstall()

    def close(self) -> None:
        self._run.close()


@dataclass
class Loop:
    """One run of `Saver.loop`, whose arguments are the fields from `source` on."""

    saver: "Saver"
    signals: Signals
    source: Any
    every_steps: int | None
    every_seconds: float | None
    until: int | None
    epochs: int | None
    on_epoch_end: Callable[[int], object] | None
    accumulate: Accumulate | None

    def run(self, expects_steps: bool) -> Generator[tuple[int, Any], None, None]:
        """Yield the steps, make the final save, and raise Preempted if any rank got a signal."""
        self.saved_at, self.first_step = time.monotonic(), self.saver.step + 1
        self.context = self.saver._context
        self.loader: Any = self.source if kind_of(self.source) == "Loader" else None
        self.journal = self.context.journal
        self.name = self.journal.name_of(self.source)  # It is None if replay cannot read it.
        self.limits = {"until": self.until, "every_steps": self.every_steps, "epochs": self.epochs}
        self.scoring = self.context.scoring
        try:
            self.scoring.in_loop, self.scoring.is_unfinished = True, False
            self.signals.install()
            signal = yield from self.steps()
            stop_is_new = self.stopping and not self.context.stop_is_saved
            if self.saved_step != self.saver.step or stop_is_new:
                self.saver.save(self.saver.step)
            self.saver.wait()
            if self.context.ranks.rank == 0:
                self.journal.remove_note(self.context.store)
            signal = max(self.context.ranks.gather("loop ends", signal or self.signals.received))
            if signal:
                self.signals.call_previous_handler()
                raise Preempted(128 + signal)
            if expects_steps and self.saver.step < self.first_step and not self.stopping:
                warn(
                    "this loop() made no step: without a limit it ends with the first epoch, which "
                    "is over. For more epochs, call it once, on an its.Loader, with epochs="
                )
        except BaseException as error:
            self.saver._finish_writing()
            if not isinstance(error, GeneratorExit):
                self.signals.received = 0  # The exception will end the program, so drop the signal.
            raise
        finally:
            self.scoring.in_loop = False
            self.signals.uninstall()

    def seek_to_saver(self) -> None:
        """Continue from the saver's step. This runs at the start, and after a step restores."""
        # The ranks also meet here so that a slow start does not count as a stall.
        self.stopping = self.context.agree_on_stop("loop begins")
        self.saved_step = self.context.last_step  # Its checkpoint holds the present state.
        self.restore_count = self.context.restore_count
        self.elements = self.loader._rest_of_epoch() if self.loader else iter(self.source)
        if self.loader and self.context.finishing_epoch is not None:  # on_epoch_end is still due.
            self.end_epoch(self.context.finishing_epoch)

    def steps(self) -> Any:
        """Yield steps until the end or a signal. Return the signal's number, or 0."""
        saver, loader = self.saver, self.loader
        self.seek_to_saver()
        while not self.stopping and (self.until is None or saver.step < self.until):
            epoch = loader.epoch if loader else 0
            if self.epochs is not None and epoch >= self.epochs:
                break
            at_epoch_start = not (loader and loader.position)
            self.save_if_scored()
            wanted = self.elements_wanted()
            try:
                self.signals.fetching_since = time.monotonic()
                fetched, signal = self.fetch(wanted)
            finally:
                self.signals.fetching_since = None
            if signal:
                return signal
            if not fetched:
                if loader and at_epoch_start and loader.epoch != epoch:  # The epoch was empty.
                    self.journal.skip_rest_of_epoch(self.name, epoch)
                if not loader or (at_epoch_start and self.epochs is None):  # No data at all.
                    break
                self.end_epoch(epoch)
                continue
            self.journal.step = saver.step = saver.step + 1
            self.context.history.in_step.clear()
            self.context.finishing_epoch = epoch if loader and loader.epoch != epoch else None
            self.scoring.in_loop = False
            yield saver.step, fetched.pop() if self.accumulate is None else fetched
            self.scoring.in_loop = True
            self.signals.install()  # The program may have left the loop and come back.
            if self.restore_count != self.context.restore_count:
                self.seek_to_saver()
                continue
            self.undo_other_loops()
            if signal := self.after_step(epoch):
                return signal
        return 0

    def save_if_scored(self) -> None:
        """Save a step again if `score` saved it midway, or a rerun would miss the rest of it."""
        if self.scoring.is_unfinished and self.scoring.scored == self.saver.step:
            self.saver.save(self.saver.step, wait=False)
            self.saved_step = self.saver.step

    def elements_wanted(self) -> int:
        """Return the number of elements for the next step."""
        if not callable(self.accumulate):
            return self.accumulate or 1
        step = self.saver.step + 1
        return args.whole(f"accumulate({step})", self.accumulate(step), 1)

    def fetch(self, wanted: int) -> tuple[list[Any], int]:
        """Return `(elements, 0)`, with as many as every rank has, or `([], signal)`.

        The signal is 0 if the data ran out. Elements that were fetched but are not used are put
        back, also after an exception.
        """
        fetched: list[Any] = []
        # Only a pipeline can be rewound. It has a snapshot here for each count of elements.
        snapshots = [self.source._snapshot()] if isinstance(self.source, Resumable) else []
        moved = self.journal.find_moves(self.name)
        try:
            stalled = self.read(wanted, fetched, snapshots)
            status = [wanted, len(fetched), stalled, moved]
            answers = self.context.ranks.gather("loop reads", status)
            wishes, counts, signals, moves = zip(*answers, strict=True)
            if len(set(wishes)) > 1:
                raise MismatchError(f"accumulate must be the same on all ranks, not {list(wishes)}")
            signal = max(signals)
            if count := 0 if signal else min(counts):
                # A short step that all ranks share is an epoch's last, and needs no entry.
                self.keep_journal(wanted if count == max(counts) else count, moves)
        except BaseException:
            if snapshots:
                self.source._rewind(snapshots[0])
            elif fetched:
                warn(
                    f"the source has given {len(fetched)} of the next step's elements, and cannot "
                    "take them back. Call restore() before you save or go on"
                )
            raise
        if snapshots and (signal or count < len(fetched)):
            self.source._rewind(snapshots[count])
        self.journal.accept_reads(self.name)
        if not signal and not count:
            self.warn_if_uneven(tuple(not found for found in counts))
        return fetched[:count], signal

    def keep_journal(self, count: int, moves: Sequence[list[Move]]) -> None:
        """Record how the next step was read. If that is news, store it before the step is given."""
        journal, ranks = self.journal, self.context.ranks
        source = {"item": self.name, "count": count, "as_list": self.accumulate is not None}
        journal.record(self.saver.step, source | {"world_size": ranks.size}, moves)
        journal.set_limits(self.limits)
        if journal.is_due:
            update = partial(journal.update_note, self.context.store)
            journal.after_update(ranks.run_on_rank_zero("loop notes", update))

    def read(self, wanted: int, fetched: list[Any], snapshots: list[Any]) -> int:
        """Add elements and snapshots to the lists. Return the signal that cut it short, or 0."""
        try:
            try:
                self.signals.may_interrupt = bool(snapshots)
                for _ in range(wanted):
                    if snapshots and fetched:
                        snapshots.append(self.source._snapshot())
                    fetched.append(next(self.elements))
            finally:
                self.signals.may_interrupt = False
        except StopIteration:
            pass
        except FetchInterrupted:
            return self.signals.received
        return 0

    def after_step(self, epoch: int) -> int:
        """End the epoch and start a save if they are due. Return any rank's signal, or 0."""
        saver, loader = self.saver, self.loader
        if saver.step == self.first_step:  # It uses the next step, whose folder is not pruned yet.
            self.context.ranks.run_on_all("rehearse", lambda: dry_run(self.context, saver.step + 1))
        elapsed = time.monotonic() - self.saved_at
        due = self.every_seconds is not None and elapsed >= self.every_seconds
        epoch_ended = loader is not None and loader.epoch != epoch
        status = [self.signals.received, due, saver._idle(), epoch_ended, self.context.stopped]
        answers = self.context.ranks.gather("loop steps", status)
        signals, dues, idle, ended, stopped = zip(*answers, strict=True)
        if any(stopped):
            self.stopping = self.context.stopped = True
        if all(idle):
            saver._advance()
        if loader and any(ended):
            self.warn_if_uneven(ended)
            self.end_epoch(epoch)
        signal: int = max(signals)
        due = any(dues) or bool(self.every_steps and saver.step % self.every_steps == 0)
        if due and not signal and not self.stopping:  # Otherwise the final save follows.
            saver.save(saver.step, wait=False)
            self.saved_step, self.saved_at = saver.step, time.monotonic()
        return signal

    def end_epoch(self, epoch: int) -> None:
        self.scoring.epoch_has_ended = True
        self.journal.find_moves(self.name)
        is_cut_short = self.loader.epoch == epoch
        self.loader.set_epoch(epoch + 1)
        if is_cut_short:
            self.journal.skip_rest_of_epoch(self.name, epoch)
        self.context.finishing_epoch = None
        self.elements, self.saved_step = self.loader._rest_of_epoch(), None
        if self.on_epoch_end:
            self.on_epoch_end(epoch)
            self.undo_other_loops()
        # The ranks also meet here so that validation does not count as a stall.
        self.stopping = self.context.agree_on_stop("epoch ends")

    def undo_other_loops(self) -> None:
        """Put a DataLoader back where it was, if the script has evaluated on it."""
        if self.loader and (come_back := getattr(self.elements, "come_back", None)):
            come_back()

    def warn_if_uneven(self, ended: tuple[bool, ...]) -> None:
        if not all(ended):
            warn(
                f"rank {ended.index(True)} ran out of data after step {self.saver.step}, which "
                f"leaves elements of rank {ended.index(False)} unread. Give all ranks one length, "
                "as with shard(..., drop_remainder=True)"
            )
