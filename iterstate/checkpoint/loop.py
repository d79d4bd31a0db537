"""The training loop: steps, epochs, periodic saves and preemption, alike on all ranks."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from ..engine.state import Epochs, Resumable
from ..errors import Preempted, warn
from .context import Setup
from .preemption import Signals, Stalled


class Driven(Protocol):
    """What the loop needs of its Saver."""

    step: int

    def save(self, step: int, *, wait: bool = True) -> None: ...
    def wait(self) -> None: ...
    def _idle(self) -> bool: ...
    def _advance(self) -> None: ...
    def _rehearse(self) -> None: ...
    def _finish_writing(self) -> None: ...


class Steps:
    """What `Saver.loop` returns: an iterator that notices when a `for` statement leaves it.

    A progress bar keeps this object after a `break`, but drops the generator that `iter` gave it.
    """

    def __init__(self, run: Generator[tuple[int, Any], None, None], signals: Signals) -> None:
        self._run, self._signals = run, signals

    def __next__(self) -> tuple[int, Any]:
        return next(self._run)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        try:
            yield from iter(self._run.__next__, None)  # Hidden, or `yield from` would close it.
        finally:
            self._signals.release()

    def close(self) -> None:
        self._run.close()


@dataclass
class Loop:
    saver: Driven
    setup: Setup
    signals: Signals
    source: Any
    every_steps: int | None
    every_seconds: float | None
    until: int | None
    epochs: int | None
    on_epoch_end: Callable[[int], object] | None

    def run(self) -> Generator[tuple[int, Any], None, None]:
        self.saved_at, self.first = time.monotonic(), self.saver.step + 1
        self.loader = self.source if isinstance(self.source, Epochs) else None
        try:
            self.signals.hold()
            self.setup.ranks.gather("loop begins")  # A late rank must not pass for a stalled one.
            signal = yield from self.steps()
            if self.saved != self.saver.step:
                self.saver.save(self.saver.step)
            self.saver.wait()
            signal = max(self.setup.ranks.gather("loop ends", signal or self.signals.received))
            if signal:
                self.signals.call_earlier_handler()
                raise Preempted(128 + signal)
        except BaseException as error:
            self.saver._finish_writing()
            if not isinstance(error, GeneratorExit):
                self.signals.received = 0  # The exception ends the program in the signal's place.
            raise
        finally:
            self.signals.release()

    def start_from_saver(self) -> None:
        """Begin from where the saver stands: at the start, and after a restore inside a step."""
        self.saved = self.setup.base  # The step whose checkpoint holds the present state.
        self.restores = self.setup.restores
        self.elements = self.loader._rest_of_epoch() if self.loader else iter(self.source)
        if self.loader and self.setup.ending is not None:  # It was saved inside its last step.
            self.end_epoch(self.loader, self.setup.ending)

    def steps(self) -> Any:
        """Run to the end, or to a signal, whose number it returns."""
        saver, loader = self.saver, self.loader
        self.start_from_saver()
        while self.until is None or saver.step < self.until:
            epoch = loader.epoch if loader else 0
            if self.epochs is not None and epoch >= self.epochs:
                break
            fresh = not (loader and loader.position)
            try:
                self.signals.fetching_since = time.monotonic()
                block, signal = self.fetch()
            finally:
                self.signals.fetching_since = None
            if signal:
                return signal
            if not block:
                if not loader or (fresh and self.epochs is None):  # Every epoch would be empty.
                    break
                self.end_epoch(loader, epoch)
                continue
            saver.step += 1
            self.setup.ending = epoch if loader and loader.epoch != epoch else None
            yield saver.step, block.pop()
            self.signals.hold()  # Again, if the program left the loop and has come back.
            if self.restores != self.setup.restores:
                self.start_from_saver()
            elif signal := self.after_step(epoch):
                return signal
        return 0

    def fetch(self) -> tuple[list[Any], int]:
        """The next element if every rank has one, or else the signal that cut a wait short."""
        is_pipeline = isinstance(self.source, Resumable)
        snapshot = self.source._snapshot() if is_pipeline else None
        block, stalled = [], 0
        try:
            try:
                self.signals.may_interrupt = is_pipeline  # Only a pipeline can be put back.
                block.append(next(self.elements))
            finally:
                self.signals.may_interrupt = False
        except StopIteration:
            pass
        except Stalled:
            stalled = self.signals.received
        votes = self.setup.ranks.gather("loop reads", [bool(block), stalled])
        signal = max(signal for _, signal in votes)
        if not signal and all(has for has, _ in votes):
            return block, 0
        if is_pipeline and (block or signal):
            self.source._rewind(snapshot)
        if not signal and any(has for has, _ in votes):
            self.warn_uneven([not has for has, _ in votes])
        return [], signal

    def after_step(self, epoch: int) -> int:
        saver, loader = self.saver, self.loader
        if saver.step == self.first:
            saver._rehearse()
        due = (
            self.every_seconds is not None
            and time.monotonic() - self.saved_at >= self.every_seconds
        )
        own = [
            self.signals.received,
            due,
            saver._idle(),
            loader is not None and loader.epoch != epoch,
        ]
        signals, dues, idle, ended = zip(*self.setup.ranks.gather("loop steps", own), strict=True)
        if all(idle):
            saver._advance()
        if loader and any(ended):
            if not all(ended):
                self.warn_uneven(list(ended))
            self.end_epoch(loader, epoch)
        signal: int = max(signals)
        if not signal and (any(dues) or (self.every_steps and saver.step % self.every_steps == 0)):
            saver.save(saver.step, wait=False)
            self.saved, self.saved_at = saver.step, time.monotonic()
        return signal

    def end_epoch(self, loader: Epochs, epoch: int) -> None:
        loader.set_epoch(epoch + 1)
        self.setup.ending = None
        self.elements, self.saved = loader._rest_of_epoch(), None
        if self.on_epoch_end:
            self.on_epoch_end(epoch)
        self.setup.ranks.gather("epoch ends")  # A long validation must not pass for a stall.

    def warn_uneven(self, ended: list[bool]) -> None:
        warn(
            f"rank {ended.index(True)} ran out of data after step {self.saver.step}, which leaves "
            f"elements of rank {ended.index(False)} unread. Give all ranks one length, as with "
            "shard(..., drop_remainder=True)"
        )
