"""The training loop behind `Saver.loop`. All ranks step, save and stop together."""

import logging
import sys
import time
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

from ... import args
from ...engine.resumable import LoopSource
from ...errors import Error, Preempted, warn
from ..coordinator import Coordinator
from ..listener import Phase
from ..signals import Signals
from .accumulation import Accumulation
from .bookmarks import Bookmarks
from .reader import StepReader
from .settings import LoopSettings
from .uneven import UnevenError

log = logging.getLogger("iterstate")


class StepIterator:
    """What `Saver.loop` returns. It tells the loop when a `for` statement leaves it.

    A progress bar keeps this object alive after a `break`, but drops the generator that `iter` gave
    it. So that generator is what tells the loop.
    """

    def __init__(self, loop: "Loop") -> None:
        self._loop, self._run = loop, loop.run()

    def __next__(self) -> tuple[int, Any]:
        return next(self._run)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        try:
            yield from iter(self._run.__next__, None)  # A bare generator would get closed.
        finally:
            self._loop.leave()

    def close(self) -> None:
        self._run.close()


class Loop:
    """One run of `Saver.loop`.

    Attributes:
        saved_step: The step whose checkpoint holds the present state, if the loop knows of one.
        phase: Which code runs, or None if the program has left the loop, as by a `break`.
        may_save: It is False if a signal has ended the loop between two steps of the optimizer.
    """

    def __init__(
        self, coordinator: Coordinator, bookmarks: Bookmarks, settings: LoopSettings
    ) -> None:
        self.coordinator, self.ranks, self.items = coordinator, coordinator.ranks, coordinator.items
        self.bookmarks, self.settings = bookmarks, settings
        self.signals = Signals(coordinator.store, coordinator.finish_writing)
        self.accumulation = Accumulation(coordinator, self.signals)
        self.reader = StepReader(coordinator, self.signals, settings)
        self.saved_step: int | None = None
        self.phase: Phase = None
        self.may_save = True

    @property
    def step(self) -> int:
        return self.coordinator.step

    def run(self) -> Generator[tuple[int, Any], None, None]:
        """Yield the steps, make the final save, and raise Preempted if any rank got a signal."""
        self.bookmarks.rewind(self.settings.name)  # The script may have looked since the call.
        self.saved_at, self.first_step = time.monotonic(), self.step + 1
        try:
            self.coordinator.step_to_save_again = None
            self.enter()
            try:
                signal = yield from self.steps()
            except UnevenError as error:
                is_lossy = self.ranks.gather("loop fails", bool(self.items.read_too_far))
                if self.step >= self.first_step and not any(is_lossy):
                    self.finish()
                    error.add_note(f"Step {self.step} is saved, and a rerun goes on there.")
                raise
            self.finish()
            signal = max(self.ranks.gather("loop ends", signal or self.signals.received))
            if signal:
                self.signals.call_previous_handler()
                raise Preempted(128 + signal)
            self.check_epochs()
        except BaseException as error:
            self.coordinator.finish_writing()
            if not isinstance(error, GeneratorExit):
                self.signals.received = 0  # The exception will end the program, so drop the signal.
            raise
        finally:
            self.leave()

    def check_epochs(self) -> None:
        """Raise if a script calls the loop once for each epoch, and so trains for only one."""
        settings, finished = self.settings, self.bookmarks.finished
        if settings.until is not None or settings.epochs == 0 or self.stopping:
            return
        if (settings.name, settings.epochs) in finished and self.step < self.first_step:
            text = (
                "this loop() made no step: it ends when the whole run has had its epochs, one by "
                "default, and it has. For more, call it once, on an its.Loader, with epochs="
            )
            if self.items.kind(settings.name) in ("Iterator", "Loader"):
                raise Error(text)
            warn(text)  # The rerun of a finished job may have selected another pipeline, say.
        finished.add((settings.name, settings.epochs))

    def finish(self) -> None:
        """Make the final save, and wait for it."""
        stop_is_new = self.stopping and not self.coordinator.stop_is_saved
        if not self.may_save:
            self.accumulation.report_no_save()
        elif self.saved_step != self.step or stop_is_new:
            self.coordinator.save(self.step)
        self.coordinator.wait()
        if self.may_save and self.ranks.rank == 0:
            self.coordinator.journal.remove_note()

    def set_phase(self, phase: Phase) -> None:
        """Say which code runs. The source is told too, as the script may read from it."""
        self.phase = self.coordinator.phase = phase
        if isinstance(source := self.reader.source, LoopSource):
            source._lent_to = None if phase == "loop" else phase

    def enter(self) -> None:
        """Take over from the program, which may also have left the loop and come back."""
        self.set_phase("loop")
        self.bookmarks.broken_step = None
        self.signals.install()

    def leave(self) -> None:
        """Hand the source and the signals back to the program."""
        phase, self.phase = self.phase, None
        try:
            if phase and not sys.is_finalizing():
                self.set_phase(None)
                self.bookmarks.set(self.items)
        finally:
            self.signals.uninstall()
        if phase == "step":
            self.warn_if_unsaved()

    def warn_if_unsaved(self) -> None:
        """Tell a program that has left a step, where it may have meant to end the training."""
        step, settings, coordinator = self.step, self.settings, self.coordinator
        is_saved = step == coordinator.saved_step
        is_scored = is_saved and coordinator.saved_mid_step
        if not is_saved and coordinator.optimizers.is_step_owed:  # Otherwise it may be complete.
            self.bookmarks.broken_step = step
        if is_saved and not is_scored and coordinator.stopped == coordinator.stop_is_saved:
            return
        text = (
            f"the loop was left in step {step} by a break or an exception, so it makes no final "
            "save, and a rerun goes back to an earlier checkpoint. To end the loop with a save, "
            "let it reach its limit, or call saver.stop() in place of the break"
        )
        if step == settings.until or coordinator.stopped:
            warn(text)
        else:
            ends_run = self.reader.is_last and self.reader.epoch + 1 == settings.epochs
            log.log(logging.WARNING if ends_run or is_scored else logging.INFO, "%s", text)

    def seek(self) -> None:
        """Continue from the saver's step. This runs at the start, and after a step restores."""
        # The ranks also meet here so that a slow start does not count as a stall.
        self.stopping = self.coordinator.agree_on_stop("loop begins")
        self.saved_step = self.coordinator.writer.last_step
        self.restore_count = self.coordinator.restore_count
        self.accumulation.waits_since = self.accumulation.step_began = None
        self.reader.seek()
        if self.reader.loader and self.coordinator.finishing_epoch is not None:
            self.end_epoch(self.coordinator.finishing_epoch)  # on_epoch_end is still due.

    def is_over(self) -> bool:
        """Say whether the loop has been stopped, or has reached a limit."""
        until, epochs = self.settings.until, self.settings.epochs
        is_done = epochs is not None and self.reader.epoch >= epochs
        return self.stopping or is_done or (until is not None and self.step >= until)

    def steps(self) -> Generator[tuple[int, Any], None, int]:
        """Yield steps until the end or a signal. Return the signal's number, or 0."""
        reader, accumulate = self.reader, self.settings.accumulate
        self.seek()
        if not self.is_over():
            reader.check_ranks(self.step, None if callable(accumulate) else accumulate or 1)
        while not self.is_over():
            self.save_if_scored()
            fetched, signal = reader.fetch(self.step, self.elements_wanted())
            if signal:
                self.may_save = not self.accumulation.is_under_way()
                return signal
            if not fetched:
                if not reader.loader or (reader.was_at_start and self.settings.epochs is None):
                    break  # There is no more data, or none at all.
                self.end_epoch(reader.epoch)
                continue
            self.begin_step()
            yield self.step, fetched.pop() if accumulate is None else fetched
            self.enter()
            if self.restore_count != self.coordinator.restore_count:
                self.seek()
                continue
            if signal := self.after_step():
                return signal
        return 0

    def begin_step(self) -> None:
        self.coordinator.begin_step(self.reader.epoch if self.reader.is_last else None)
        self.bookmarks.clear(self.settings.name)
        self.accumulation.begin_step()
        self.set_phase("step")

    def save_if_scored(self) -> None:
        """Save a step again if `score` saved it midway, so that a rerun can go on from it."""
        step = self.coordinator.step_to_save_again
        if step is not None and step == self.step and not self.accumulation.is_under_way():
            self.coordinator.save(step, wait=False)
            self.saved_step = step

    def elements_wanted(self) -> int:
        """Return the number of elements for the next step."""
        accumulate, step = self.settings.accumulate, self.step + 1
        if not callable(accumulate):
            return accumulate or 1
        return args.whole(f"accumulate({step})", accumulate(step), 1)

    def after_step(self) -> int:
        """End the epoch and start a save if they are due. Return a signal to end on, or 0."""
        coordinator, reader, settings = self.coordinator, self.reader, self.settings
        if self.step == self.first_step:  # It uses the next step, whose folder is not pruned yet.
            dry_run = partial(coordinator.writer.dry_run, self.items, self.step + 1)
            self.ranks.run_on_all("rehearse", dry_run)
        elapsed = time.monotonic() - self.saved_at
        due = settings.every_seconds is not None and elapsed >= settings.every_seconds
        status = [self.signals.received, due, coordinator.is_idle, reader.has_ended]
        answers = self.ranks.gather("loop steps", [*status, coordinator.stopped])
        signals, dues, idle, ended, stopped = zip(*answers, strict=True)
        if any(stopped):
            self.stopping = self.coordinator.stopped = True
        if all(idle):
            coordinator.advance()
        if all(ended) or (any(ended) and reader.ends_epoch(self.step)):
            self.end_epoch(reader.epoch)
        due = any(dues) and self.accumulation.waits_since is None
        due = due or bool(settings.every_steps and self.step % settings.every_steps == 0)
        return self.save_if_due(due, max(signals))

    def save_if_due(self, is_due: bool, signal: int) -> int:
        """Start a save, or put it off. Return the signal if the loop is to end on it now."""
        step, accumulation = self.step, self.accumulation
        if self.stopping or not (is_due or signal or accumulation.waits_since is not None):
            return signal
        if not accumulation.is_under_way():
            if not signal:  # Otherwise the final save follows.
                self.coordinator.save(step, wait=False)
                self.saved_step, self.saved_at = step, time.monotonic()
                accumulation.waits_since = None
            return signal
        accumulation.put_off(step, is_due)
        self.reader.limits = self.reader.limits | {
            "every_steps": None
        }  # It bounds the run no more.
        if self.is_over():
            return signal
        if signal and (accumulation.is_overdue(step) or not accumulation.has_time_for_a_step()):
            self.may_save = False
            return signal
        if accumulation.is_overdue(step):
            raise accumulation.overdue_error()
        return 0

    def end_epoch(self, epoch: int) -> None:
        self.reader.end_epoch(epoch)
        self.coordinator.finishing_epoch = self.saved_step = None
        if on_epoch_end := self.settings.on_epoch_end:
            self.set_phase("on_epoch_end")
            on_epoch_end(epoch)
            self.set_phase("loop")
        self.reader.epoch = self.reader.loader.epoch
        # The ranks also meet here so that validation does not count as a stall.
        self.stopping = self.coordinator.agree_on_stop("epoch ends")
