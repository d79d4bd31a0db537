"""The training loop: steps, epochs, periodic saves and preemption, alike on all ranks."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from ..core.errors import Preempted, warn
from ..core.state import Epochs, Resumable
from .preemption import Notice, Stalled
from .writing import Setup


class Driven(Protocol):
    """What the loop needs of its Saver."""

    step: int

    def save(self, step: int, *, wait: bool = True) -> None: ...
    def wait(self) -> None: ...
    def _idle(self) -> bool: ...
    def _advance(self) -> None: ...
    def _rehearse(self) -> None: ...
    def _leave(self) -> None: ...


@dataclass
class Loop:
    saver: Driven
    setup: Setup
    source: Any
    every_steps: int | None
    every_seconds: float | None
    until: int | None
    epochs: int | None
    on_epoch_end: Callable[[int], object] | None

    def run(self) -> Iterator[tuple[int, Any]]:
        self.saved_at, self.first = time.monotonic(), self.saver.step + 1
        self.loader = self.source if isinstance(self.source, Epochs) else None
        with Notice() as self.notice:
            try:
                signal = yield from self.steps()
                if self.saved != self.saver.step:
                    self.saver.save(self.saver.step)
                self.saver.wait()
                signal = max(self.setup.ranks.gather("loop ends", signal or self.notice.signal))
            except BaseException:
                self.saver._leave()
                raise
            if signal:
                self.notice.pass_on()
                raise Preempted(128 + signal)

    def take_up(self) -> None:
        """Begin from where the saver stands: at the start, and after a restore in a body."""
        self.saved = self.setup.base  # The step whose checkpoint holds the present state.
        self.restores = self.setup.restores
        self.elements = self.loader._rest() if self.loader else iter(self.source)
        if self.loader and self.setup.ending is not None:  # It was saved inside that last body.
            self.end_epoch(self.loader, self.setup.ending)

    def steps(self) -> Any:
        """Run to the end, or to a signal, whose number it returns."""
        saver, loader = self.saver, self.loader
        self.take_up()
        while self.until is None or saver.step < self.until:
            epoch = loader.epoch if loader else 0
            if self.epochs is not None and epoch >= self.epochs:
                break
            fresh = not (loader and loader.position)
            block, signal = self.fetch()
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
            if self.restores != self.setup.restores:
                self.take_up()
            elif signal := self.after_body(epoch):
                return signal
        return 0

    def fetch(self) -> tuple[list[Any], int]:
        """The next element if every rank has one, or else the signal that cut a wait short."""
        ours = isinstance(self.source, Resumable)
        mark = self.source._mark() if ours else None
        block, stalled = [], 0
        try:
            try:
                self.notice.waiting_since = time.monotonic() if ours else None
                block.append(next(self.elements))
            finally:
                self.notice.waiting_since = None
        except StopIteration:
            pass
        except Stalled:
            stalled = self.notice.signal
        votes = self.setup.ranks.gather("loop reads", [bool(block), stalled])
        signal = max(signal for _, signal in votes)
        if not signal and all(has for has, _ in votes):
            return block, 0
        if ours and (block or signal):
            self.source._rewind(mark)
        if not signal and any(has for has, _ in votes):
            self.warn_uneven([not has for has, _ in votes])
        return [], signal

    def after_body(self, epoch: int) -> int:
        saver, loader = self.saver, self.loader
        if saver.step == self.first:
            saver._rehearse()
        due = (
            self.every_seconds is not None
            and time.monotonic() - self.saved_at >= self.every_seconds
        )
        own = [self.notice.signal, due, saver._idle(), loader is not None and loader.epoch != epoch]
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
        self.elements, self.saved = loader._rest(), None
        if self.on_epoch_end:
            self.on_epoch_end(epoch)

    def warn_uneven(self, ended: list[bool]) -> None:
        warn(
            f"rank {ended.index(True)} ran out of data after step {self.saver.step}, which leaves "
            f"elements of rank {ended.index(False)} unread. Give all ranks one length, as with "
            "shard(..., drop_remainder=True)"
        )
