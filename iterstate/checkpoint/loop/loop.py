"""The training loop behind `Saver.loop`. All ranks step, save and stop together."""

import logging
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypedDict

from ... import args
from ...engine.resumable import LoopSource
from ...errors import Error, Preempted, warn
from ..coordinator import Coordinator
from ..listener import Phase
from ..shutdown import Signals
from .bookmarks import Bookmarks
from .reader import StepReader, UnevenError

log = logging.getLogger("iterstate")

_MOST_STEPS = 64  # How many steps a save waits for an optimizer that accumulates gradients.
_SECONDS_AFTER_SIGNAL = 15.0  # This leaves half of a launcher's usual 30 seconds for the save.
_ADVICE = "Give loop() accumulate=, so that each of its steps is one step of the optimizer"

Accumulate: TypeAlias = int | Callable[[int], int]


class LoopOptions(TypedDict, total=False):
    """The arguments of `Saver.loop` on which the type of its result does not depend."""

    every_steps: int | None
    every_seconds: float | None
    until: int | None
    epochs: int | None
    on_epoch_end: Callable[[int], object] | None
    allow: Iterable[str]
    uneven: str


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


@dataclass
class Loop:
    """One run of `Saver.loop`, with its arguments. Making it checks them, and changes nothing.

    No checkpoint holds gradients. So while a script accumulates them, a save waits for the
    optimizer's next step, alike on all ranks.

    Attributes:
        save: The public `Saver.save`, so that a subclass that overrides it sees every save.
        name: That of the source among the items.
        saved_step: The step whose checkpoint holds the present state, if the loop knows of one.
        phase: Which code runs, or None if the program has left the loop, as by a `break`.
        may_save: It is False if a signal has ended the loop between two steps of the optimizer.
        waits_since: The step at which the save that is still owed fell due.
        step_began: When the present step was given, or None before the first.
    """

    coordinator: Coordinator
    bookmarks: Bookmarks
    save: Callable[..., None]
    name: str
    every_steps: int | None
    every_seconds: float | None
    until: int | None
    epochs: int | None
    on_epoch_end: Callable[[int], object] | None
    accumulate: Accumulate | None
    uneven: str
    saved_step: int | None = None
    phase: Phase = None
    may_save: bool = True
    waits_since: int | None = None
    step_began: float | None = None

    def __post_init__(self) -> None:
        coordinator, as_list = self.coordinator, self.accumulate is not None
        self.ranks, self.items = coordinator.ranks, coordinator.items
        self.check_arguments(is_loader=self.items.kind(self.name) == "Loader")
        self.signals = Signals(coordinator.store, coordinator.finish_writing)
        self.reader = StepReader(coordinator, self.signals, self.name, self.uneven, as_list)
        self.reader.limits = {key: getattr(self, key) for key in ("until", "every_steps", "epochs")}

    def check_arguments(self, is_loader: bool) -> None:
        """Fill in the defaults, or raise if an argument is not valid."""
        if not is_loader and (self.epochs is not None or self.on_epoch_end is not None):
            raise ValueError("epochs and on_epoch_end need an its.Loader as the source")
        if not isinstance(self.uneven, str) or self.uneven not in ("raise", "drop", "pad"):
            raise ValueError(f'uneven must be "raise", "drop" or "pad", not {self.uneven!r}')
        if not callable(self.accumulate):
            self.accumulate = args.whole_or_none("accumulate", self.accumulate, 1)
        self.every_steps = args.whole_or_none("every_steps", self.every_steps, 1)
        self.every_seconds = args.seconds("every_seconds", self.every_seconds)
        self.until = args.whole_or_none("until", self.until)
        self.epochs = args.whole_or_none("epochs", self.epochs)
        if is_loader and self.until is None and self.epochs is None:
            self.epochs = 1
        if self.on_epoch_end:
            args.function("on_epoch_end", self.on_epoch_end)

    @property
    def step(self) -> int:
        return self.coordinator.step

    def run(self) -> Generator[tuple[int, Any], None, None]:
        """Yield the steps, make the final save, and raise Preempted if any rank got a signal."""
        self.bookmarks.rewind(self.name)  # The script may have looked since the call.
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
        if self.until is not None or self.epochs == 0 or self.stopping:
            return
        if (self.name, self.epochs) in self.bookmarks.finished and self.step < self.first_step:
            text = (
                "this loop() made no step: it ends when the whole run has had its epochs, one by "
                "default, and it has. For more, call it once, on an its.Loader, with epochs="
            )
            if self.items.kind(self.name) in ("Iterator", "Loader"):
                raise Error(text)
            warn(text)  # The rerun of a finished job may have selected another pipeline, say.
        self.bookmarks.finished.add((self.name, self.epochs))

    def finish(self) -> None:
        """Make the final save, and wait for it."""
        stop_is_new = self.stopping and not self.coordinator.stop_is_saved
        if not self.may_save:
            log.error(
                "the optimizer did not step in time after the signal, and a checkpoint would lose "
                f"its gradients. Exiting without a new checkpoint. {_ADVICE}"
            )
        elif self.saved_step != self.step or stop_is_new:
            self.save(self.step)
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
        step, coordinator = self.step, self.coordinator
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
        if step == self.until or coordinator.stopped:
            warn(text)
        else:
            ends_run = self.reader.is_last and self.reader.epoch + 1 == self.epochs
            log.log(logging.WARNING if ends_run or is_scored else logging.INFO, "%s", text)

    def seek(self) -> None:
        """Continue from the saver's step. This runs at the start, and after a step restores."""
        # The ranks also meet here so that a slow start does not count as a stall.
        self.stopping = self.coordinator.agree_on_stop("loop begins")
        self.saved_step = self.coordinator.writer.last_step
        self.restore_count = self.coordinator.restore_count
        self.waits_since = self.step_began = None
        self.reader.seek()
        if self.reader.loader and self.coordinator.finishing_epoch is not None:
            self.end_epoch(self.coordinator.finishing_epoch)  # on_epoch_end is still due.

    def is_over(self) -> bool:
        """Say whether the loop has been stopped, or has reached a limit."""
        is_done = self.epochs is not None and self.reader.epoch >= self.epochs
        return self.stopping or is_done or (self.until is not None and self.step >= self.until)

    def steps(self) -> Generator[tuple[int, Any], None, int]:
        """Yield steps until the end or a signal. Return the signal's number, or 0."""
        reader, accumulate = self.reader, self.accumulate
        self.seek()
        if not self.is_over():
            reader.check_ranks(self.step, None if callable(accumulate) else accumulate or 1)
        while not self.is_over():
            self.save_if_scored()
            fetched, signal = reader.fetch(self.step, self.elements_wanted())
            if signal:
                self.may_save = not self.is_accumulating()
                return signal
            if not fetched:
                if not reader.loader or (reader.was_at_start and self.epochs is None):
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
        self.bookmarks.clear(self.name)
        self.step_began = time.monotonic()
        self.coordinator.optimizers.begin_step()
        self.set_phase("step")

    def save_if_scored(self) -> None:
        """Save a step again if `score` saved it midway, so that a rerun can go on from it."""
        step = self.coordinator.step_to_save_again
        if step is not None and step == self.step and not self.is_accumulating():
            self.save(step, wait=False)
            self.saved_step = step

    def elements_wanted(self) -> int:
        """Return the number of elements for the next step."""
        accumulate, step = self.accumulate, self.step + 1
        if not callable(accumulate):
            return accumulate or 1
        return args.whole(f"accumulate({step})", accumulate(step), 1)

    def after_step(self) -> int:
        """End the epoch and start a save if they are due. Return a signal to end on, or 0."""
        coordinator, reader = self.coordinator, self.reader
        if self.step == self.first_step:  # It uses the next step, whose folder is not pruned yet.
            dry_run = partial(coordinator.writer.dry_run, self.items, self.step + 1)
            self.ranks.run_on_all("rehearse", dry_run)
        elapsed = time.monotonic() - self.saved_at
        due = self.every_seconds is not None and elapsed >= self.every_seconds
        status = [self.signals.received, due, coordinator.is_idle, reader.has_ended]
        answers = self.ranks.gather("loop steps", [*status, coordinator.stopped])
        signals, dues, idle, ended, stopped = zip(*answers, strict=True)
        if any(stopped):
            self.stopping = self.coordinator.stopped = True
        if all(idle):
            coordinator.advance()
        if all(ended) or (any(ended) and reader.ends_epoch(self.step)):
            self.end_epoch(reader.epoch)
        due = any(dues) and self.waits_since is None
        due = due or bool(self.every_steps and self.step % self.every_steps == 0)
        return self.save_if_due(due, max(signals))

    def save_if_due(self, is_due: bool, signal: int) -> int:
        """Start a save, or put it off. Return the signal if the loop is to end on it now."""
        if self.stopping or not (is_due or signal or self.waits_since is not None):
            return signal
        if self.is_accumulating():
            return self.put_off_save(is_due, signal)
        if not signal:  # Otherwise the final save follows.
            self.save(self.step, wait=False)
            self.saved_step, self.saved_at = self.step, time.monotonic()
            self.waits_since = None
        return signal

    def is_accumulating(self) -> bool:
        """Say whether a save would now lose gradients on any rank."""
        own = self.step_began is not None and self.coordinator.optimizers.are_accumulating()
        return any(self.ranks.gather("loop accumulates", own))

    def put_off_save(self, is_due: bool, signal: int) -> int:
        if is_due:
            self.coordinator.writer.put_off.append(self.step)
        if self.waits_since is None:
            self.waits_since = self.step
        self.reader.limits["every_steps"] = None  # It bounds the run no more.
        if self.is_over():
            return signal
        is_overdue = self.step - self.waits_since >= _MOST_STEPS
        if signal and (is_overdue or not self.has_time_for_a_step()):
            self.may_save = False
            return signal
        if is_overdue:
            raise Error(
                f"the save of step {self.waits_since} has waited for {_MOST_STEPS} steps, in which "
                "an optimizer held gradients and none stepped. A checkpoint would lose them. "
                f"{_ADVICE}. If the script updates the weights itself, call zero_grad() after that"
            )
        return 0

    def has_time_for_a_step(self) -> bool:
        """After a signal, say whether a step as long as the last would end in time."""
        now, signals = time.monotonic(), self.signals
        ends_at = now + (now - (self.step_began or now))
        is_late = bool(signals.received) and ends_at > signals.received_at + _SECONDS_AFTER_SIGNAL
        return not any(self.ranks.gather("loop is late", is_late))

    def end_epoch(self, epoch: int) -> None:
        self.reader.end_epoch(epoch)
        self.coordinator.finishing_epoch = self.saved_step = None
        if self.on_epoch_end:
            self.set_phase("on_epoch_end")
            self.on_epoch_end(epoch)
            self.set_phase("loop")
        self.reader.epoch = self.reader.loader.epoch
        # The ranks also meet here so that validation does not count as a stall.
        self.stopping = self.coordinator.agree_on_stop("epoch ends")
