"""The training loop behind `Saver.loop`. All ranks step, save and stop together."""

import logging
import sys
import time
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

from ... import args
from ...errors import Error, Preempted, warn
from ..folder.write import dry_run
from ..items.collection import kind_of
from ..loop_settings import LoopSettings
from ..signals import Signals
from .accumulation import Accumulation
from .reader import Feed
from .uneven import UnevenError

if TYPE_CHECKING:
    from ..saver import Saver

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
        is_inside: Whether the program is in the loop, and has not left it as by a `break`.
        in_step: Whether the program is in the body of its `for` statement.
        may_save: It is False if a signal has ended the loop between two steps of the optimizer.
    """

    def __init__(self, saver: "Saver", settings: LoopSettings) -> None:
        self.saver, self.settings, self.context = saver, settings, saver._context
        self.scoring, self.bookmarks = self.context.scoring, saver._bookmarks
        self.signals = Signals(self.context.store, saver._finish_writing)
        self.accumulation = Accumulation(self.context, self.bookmarks.optimizers, self.signals)
        limits = {name: getattr(settings, name) for name in ("until", "every_steps", "epochs")}
        how = settings.uneven, settings.accumulate is not None, limits
        self.feed = Feed(self.context, self.signals, settings.name, *how)
        self.saved_step: int | None = None
        self.is_inside = self.in_step = False
        self.may_save = True

    def run(self) -> Generator[tuple[int, Any], None, None]:
        """Yield the steps, make the final save, and raise Preempted if any rank got a signal."""
        self.bookmarks.take_back(self.settings.name)  # The script may have looked since the call.
        self.saved_at, self.first_step = time.monotonic(), self.saver.step + 1
        try:
            self.scoring.is_unfinished = False
            self.enter()
            try:
                signal = yield from self.steps()
            except UnevenError as error:
                is_lossy = self.context.ranks.gather("loop fails", bool(self.context.read_too_far))
                if self.saver.step >= self.first_step and not any(is_lossy):
                    self.finish()
                    error.add_note(f"Step {self.saver.step} is saved, and a rerun goes on there.")
                raise
            self.finish()
            signal = max(self.context.ranks.gather("loop ends", signal or self.signals.received))
            if signal:
                self.signals.call_previous_handler()
                raise Preempted(128 + signal)
            self.check_epochs()
        except BaseException as error:
            self.saver._finish_writing()
            if not isinstance(error, GeneratorExit):
                self.signals.received = 0  # The exception will end the program, so drop the signal.
            raise
        finally:
            self.leave()

    def check_epochs(self) -> None:
        """Raise if a script calls the loop once for each epoch, and so trains for only one."""
        settings, finished = self.settings, self.saver._finished_sources
        if settings.until is not None or settings.epochs == 0 or self.stopping:
            return
        if (settings.name, settings.epochs) in finished and self.saver.step < self.first_step:
            text = (
                "this loop() made no step: it ends when the whole run has had its epochs, one by "
                "default, and it has. For more, call it once, on an its.Loader, with epochs="
            )
            if kind_of(self.feed.source) in ("Iterator", "Loader"):
                raise Error(text)
            warn(text)  # The rerun of a finished job may have selected another pipeline, say.
        finished.add((settings.name, settings.epochs))

    def finish(self) -> None:
        """Make the final save, and wait for it."""
        stop_is_new = self.stopping and not self.context.stop_is_saved
        if not self.may_save:
            self.accumulation.report_no_save()
        elif self.saved_step != self.saver.step or stop_is_new:
            self.saver.save(self.saver.step)
        self.saver.wait()
        if self.may_save and self.context.ranks.rank == 0:
            self.context.journal.remove_note(self.context.store)

    def enter(self) -> None:
        """Take over from the program, which may also have left the loop and come back."""
        self.is_inside = self.scoring.in_loop = True
        self.in_step = self.scoring.in_step = False
        self.bookmarks.lend(self.settings.name, None)
        self.bookmarks.broken_step = None
        self.signals.install()

    def leave(self) -> None:
        """Hand the source and the signals back to the program."""
        was_inside, self.is_inside = self.is_inside, False
        try:
            if was_inside and not sys.is_finalizing():
                self.scoring.in_loop = self.scoring.in_step = False
                self.bookmarks.lend(self.settings.name, None)
                self.bookmarks.set(self.context.items)
        finally:
            self.signals.uninstall()
        if was_inside and self.in_step:
            self.warn_if_unsaved()

    def warn_if_unsaved(self) -> None:
        """Tell a program that has left a step, where it may have meant to end the training."""
        step, settings, context = self.saver.step, self.settings, self.context
        pending = self.saver._pending
        is_saved = step == (pending.step if pending else context.last_step)
        is_scored = is_saved and context.journal.is_unfinished
        if not is_saved:
            self.bookmarks.note_left(step)
        if is_saved and not is_scored and context.stopped == context.stop_is_saved:
            return
        text = (
            f"the loop was left in step {step} by a break or an exception, so it makes no final "
            "save, and a rerun goes back to an earlier checkpoint. To end the loop with a save, "
            "let it reach its limit, or call saver.stop() in place of the break"
        )
        if step == settings.until or context.stopped:
            warn(text)
        else:
            ends_run = self.feed.is_last and self.feed.epoch + 1 == settings.epochs
            log.log(logging.WARNING if ends_run or is_scored else logging.INFO, "%s", text)

    def seek_to_saver(self) -> None:
        """Continue from the saver's step. This runs at the start, and after a step restores."""
        # The ranks also meet here so that a slow start does not count as a stall.
        self.stopping = self.context.agree_on_stop("loop begins")
        self.saved_step, self.restore_count = self.context.last_step, self.context.restore_count
        self.accumulation.waits_since = self.accumulation.step_began = None
        self.feed.seek()
        if self.feed.loader and self.context.finishing_epoch is not None:
            self.end_epoch(self.context.finishing_epoch)  # on_epoch_end is still due.

    def is_over(self) -> bool:
        """Say whether the loop has been stopped, or has reached a limit."""
        until, epochs = self.settings.until, self.settings.epochs
        is_done = epochs is not None and self.feed.epoch >= epochs
        return self.stopping or is_done or (until is not None and self.saver.step >= until)

    def steps(self) -> Generator[tuple[int, Any], None, int]:
        """Yield steps until the end or a signal. Return the signal's number, or 0."""
        saver, feed, accumulate = self.saver, self.feed, self.settings.accumulate
        self.seek_to_saver()
        if not self.is_over():
            feed.check_ranks(saver.step, None if callable(accumulate) else accumulate or 1)
        while not self.is_over():
            self.save_if_scored()
            fetched, signal = feed.fetch(saver.step, self.elements_wanted())
            if signal:
                self.may_save = not self.accumulation.is_under_way()
                return signal
            if not fetched:
                if not feed.loader or (feed.was_at_start and self.settings.epochs is None):
                    break  # There is no more data, or none at all.
                self.end_epoch(feed.epoch)
                continue
            self.begin_step()
            yield saver.step, fetched.pop() if accumulate is None else fetched
            self.enter()
            if self.restore_count != self.context.restore_count:
                self.seek_to_saver()
                continue
            if signal := self.after_step():
                return signal
        return 0

    def begin_step(self) -> None:
        context, feed = self.context, self.feed
        context.journal.step = self.saver.step = self.saver.step + 1
        context.history.in_step.clear()
        context.finishing_epoch = feed.epoch if feed.is_last else None
        self.bookmarks.clear(self.settings.name)
        self.bookmarks.lend(self.settings.name, "step")
        self.accumulation.begin_step()
        self.in_step = self.scoring.in_step = True
        self.scoring.in_loop = False

    def save_if_scored(self) -> None:
        """Save a step again if `score` saved it midway, so that a rerun can go on from it."""
        is_scored = self.scoring.is_unfinished and self.scoring.scored == self.saver.step
        if is_scored and not self.accumulation.is_under_way():
            self.saver.save(self.saver.step, wait=False)
            self.saved_step = self.saver.step

    def elements_wanted(self) -> int:
        """Return the number of elements for the next step."""
        accumulate, step = self.settings.accumulate, self.saver.step + 1
        if not callable(accumulate):
            return accumulate or 1
        return args.whole(f"accumulate({step})", accumulate(step), 1)

    def after_step(self) -> int:
        """End the epoch and start a save if they are due. Return a signal to end on, or 0."""
        saver, feed, settings = self.saver, self.feed, self.settings
        if saver.step == self.first_step:  # It uses the next step, whose folder is not pruned yet.
            self.context.ranks.run_on_all("rehearse", lambda: dry_run(self.context, saver.step + 1))
        elapsed = time.monotonic() - self.saved_at
        due = settings.every_seconds is not None and elapsed >= settings.every_seconds
        status = [self.signals.received, due, saver._idle(), feed.has_ended, self.context.stopped]
        answers = self.context.ranks.gather("loop steps", status)
        signals, dues, idle, ended, stopped = zip(*answers, strict=True)
        if any(stopped):
            self.stopping = self.context.stopped = True
        if all(idle):
            saver._advance()
        if all(ended) or (any(ended) and feed.ends_epoch(saver.step)):
            self.end_epoch(feed.epoch)
        due = any(dues) and self.accumulation.waits_since is None
        due = due or bool(settings.every_steps and saver.step % settings.every_steps == 0)
        return self.save_if_due(due, max(signals))

    def save_if_due(self, is_due: bool, signal: int) -> int:
        """Start a save, or put it off. Return the signal if the loop is to end on it now."""
        step, accumulation = self.saver.step, self.accumulation
        if self.stopping or not (is_due or signal or accumulation.waits_since is not None):
            return signal
        if not accumulation.is_under_way():
            if not signal:  # Otherwise the final save follows.
                self.saver.save(step, wait=False)
                self.saved_step, self.saved_at = step, time.monotonic()
                accumulation.waits_since = None
            return signal
        accumulation.put_off(step, is_due)
        self.feed.limits = self.feed.limits | {"every_steps": None}  # It bounds the run no more.
        if self.is_over():
            return signal
        if signal and (accumulation.is_overdue(step) or not accumulation.has_time_for_a_step()):
            self.may_save = False
            return signal
        if accumulation.is_overdue(step):
            raise accumulation.overdue_error()
        return 0

    def end_epoch(self, epoch: int) -> None:
        self.feed.end_epoch(epoch)
        self.context.finishing_epoch = self.saved_step = None
        if on_epoch_end := self.settings.on_epoch_end:
            self.scoring.in_step = True
            self.bookmarks.lend(self.settings.name, "on_epoch_end")
            on_epoch_end(epoch)
            self.bookmarks.lend(self.settings.name, None)
            self.scoring.in_step = False
        self.feed.epoch = self.feed.loader.epoch
        # The ranks also meet here so that validation does not count as a stall.
        self.stopping = self.context.agree_on_stop("epoch ends")
