"""The training loop behind `Saver.loop`. All ranks step, save and stop together."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..engine.state import Resumable
from ..errors import Preempted, warn
from .items import kind_of
from .preemption import FetchInterrupted, Signals
from .writing import dry_run

if TYPE_CHECKING:
    from .saver import Saver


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

    def run(self, expects_steps: bool) -> Generator[tuple[int, Any], None, None]:
        """Yield the steps, make the final save, and raise Preempted if any rank got a signal."""
        self.saved_at, self.first_step = time.monotonic(), self.saver.step + 1
        self.context = self.saver._context
        self.loader: Any = self.source if kind_of(self.source) == "Loader" else None
        try:
            self.signals.install()
            self.context.ranks.gather("loop begins")  # So a slow start does not count as a stall.
            signal = yield from self.steps()
            if self.saved_step != self.saver.step:
                self.saver.save(self.saver.step)
            self.saver.wait()
            signal = max(self.context.ranks.gather("loop ends", signal or self.signals.received))
            if signal:
                self.signals.call_previous_handler()
                raise Preempted(128 + signal)
            if expects_steps and self.saver.step < self.first_step:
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
            self.signals.uninstall()

    def seek_to_saver(self) -> None:
        """Continue from the saver's step. This runs at the start, and after a step restores."""
        self.saved_step = self.context.last_step  # Its checkpoint holds the present state.
        self.restore_count = self.context.restore_count
        self.elements = self.loader._rest_of_epoch() if self.loader else iter(self.source)
        if self.loader and self.context.finishing_epoch is not None:  # on_epoch_end is still due.
            self.end_epoch(self.context.finishing_epoch)

    def steps(self) -> Any:
        """Yield steps until the end or a signal. Return the signal's number, or 0."""
        saver, loader = self.saver, self.loader
        self.seek_to_saver()
        while self.until is None or saver.step < self.until:
            epoch = loader.epoch if loader else 0
            if self.epochs is not None and epoch >= self.epochs:
                break
            at_epoch_start = not (loader and loader.position)
            try:
                self.signals.fetching_since = time.monotonic()
                fetched, signal = self.fetch()
            finally:
                self.signals.fetching_since = None
            if signal:
                return signal
            if not fetched:
                if not loader or (at_epoch_start and self.epochs is None):  # No data at all.
                    break
                self.end_epoch(epoch)
                continue
            saver.step += 1
            self.context.finishing_epoch = epoch if loader and loader.epoch != epoch else None
            yield saver.step, fetched.pop()
            self.signals.install()  # The program may have left the loop and come back.
            if self.restore_count != self.context.restore_count:
                self.seek_to_saver()
            elif signal := self.after_step(epoch):
                return signal
        return 0

    def fetch(self) -> tuple[list[Any], int]:
        """Return `([element], 0)` if every rank has a next element, and otherwise `([], signal)`.

        The signal is 0 if the data ran out. An element that was fetched but is not used is put
        back.
        """
        is_pipeline = isinstance(self.source, Resumable)
        snapshot = self.source._snapshot() if is_pipeline else None
        fetched, stalled = [], 0
        try:
            try:
                self.signals.may_interrupt = is_pipeline  # Only a pipeline can be rewound.
                fetched.append(next(self.elements))
            finally:
                self.signals.may_interrupt = False
        except StopIteration:
            pass
        except FetchInterrupted:
            stalled = self.signals.received
        answers = self.context.ranks.gather("loop reads", [not fetched, stalled])
        ended, signals = zip(*answers, strict=True)
        if not (signal := max(signals)) and not any(ended):
            return fetched, 0
        if is_pipeline and (fetched or signal):
            self.source._rewind(snapshot)
        if not signal:
            self.warn_if_uneven(ended)
        return [], signal

    def after_step(self, epoch: int) -> int:
        """End the epoch and start a save if they are due. Return any rank's signal, or 0."""
        saver, loader = self.saver, self.loader
        if saver.step == self.first_step:  # It uses the next step, whose folder is not pruned yet.
            self.context.ranks.run_on_all("rehearse", lambda: dry_run(self.context, saver.step + 1))
        elapsed = time.monotonic() - self.saved_at
        due = self.every_seconds is not None and elapsed >= self.every_seconds
        epoch_ended = loader is not None and loader.epoch != epoch
        status = [self.signals.received, due, saver._idle(), epoch_ended]
        answers = self.context.ranks.gather("loop steps", status)
        signals, dues, idle, ended = zip(*answers, strict=True)
        if all(idle):
            saver._advance()
        if loader and any(ended):
            self.warn_if_uneven(ended)
            self.end_epoch(epoch)
        signal: int = max(signals)
        if not signal and (any(dues) or (self.every_steps and saver.step % self.every_steps == 0)):
            saver.save(saver.step, wait=False)
            self.saved_step, self.saved_at = saver.step, time.monotonic()
        return signal

    def end_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch + 1)
        self.context.finishing_epoch = None
        self.elements, self.saved_step = self.loader._rest_of_epoch(), None
        if self.on_epoch_end:
            self.on_epoch_end(epoch)
        self.context.ranks.gather("epoch ends")  # So validation does not count as a stall.

    def warn_if_uneven(self, ended: tuple[bool, ...]) -> None:
        if not all(ended):
            warn(
                f"rank {ended.index(True)} ran out of data after step {self.saver.step}, which "
                f"leaves elements of rank {ended.index(False)} unread. Give all ranks one length, "
                "as with shard(..., drop_remainder=True)"
            )
