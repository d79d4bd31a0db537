"""The Saver."""

import logging
import numbers
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from ..core import args
from ..core.errors import CorruptError, warn
from ..core.state import Epochs, Gathered, Group, allowances
from ..core.storage import open_store
from . import items as kinds
from .catalog import Catalog
from .loop import Loop
from .ranks import Ranks
from .reading import Restore
from .writing import Save, Setup

T = TypeVar("T")
log = logging.getLogger("iterstate")


class Saver:
    """Saves named items, such as iterators, a model and an optimizer, in one atomic checkpoint.

    It keeps the newest `keep` checkpoints (all, for None), and those whose step is a multiple of
    `keep_every`. With a `group`, all its ranks make the same calls.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        items: Mapping[str, Any],
        *,
        keep: int | None = 3,
        keep_every: int | None = None,
        group: Group | None = None,
        replicated: Iterable[str] = (),
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(items, Mapping):
            raise TypeError('items must be a dict by name, as in {"train": iterator}')
        replicated = args.names("replicated", replicated, items)
        self._setup = Setup(
            open_store(directory, storage_options),
            {name: kinds.checked(name, item, name in replicated) for name, item in items.items()},
            replicated,
            Ranks(group),
            args.whole_or_none("keep", keep, 1),
            args.whole_or_none("keep_every", keep_every, 1),
        )
        self._pending: Save | None = None
        self.step = 0
        """The step that was last restored, saved or given out by `loop`."""

    def save(self, step: int, *, wait: bool = True) -> None:
        """Save all items. With `wait=False`, return once they are captured.

        A failure in the background is raised by the next `save`, `wait` or `close`.
        """
        step = args.whole("step", step)
        self.wait()
        if step < self.step:
            raise ValueError(
                f"step {step} is before step {self.step}, where this saver stands. "
                "To go back, restore(step) first"
            )
        self._pending = Save(self._setup, step, background=not wait)
        if wait:
            self.wait()
        self.step = step

    def wait(self) -> None:
        """Wait until a background save is committed."""
        while self._pending:
            self._advance()

    def close(self) -> None:
        """Wait for a background save."""
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or self._setup.ranks.size == 1:  # Else the other ranks may not come.
            self.close()

    def steps(self) -> list[int]:
        """The steps of the complete checkpoints, ascending."""
        return Catalog(self._setup.store).steps

    def restore(
        self,
        step: int | None = None,
        *,
        only: Iterable[str] | None = None,
        allow: Iterable[str] = (),
    ) -> int | None:
        """Restore `step`, or the newest checkpoint that is whole. None if none was ever saved."""
        step = args.whole_or_none("step", step)
        restore = self._restorer(only, allow)
        self.wait()
        found = restore.newest() if step is None else restore.exactly(step)
        self._setup.base, self._setup.restored = found, True
        self._setup.restores += 1
        self.step = self.step if found is None else found
        return found

    def follow(
        self, *, only: Iterable[str] | None = None, timeout: float | None = None
    ) -> Iterator[int]:
        """Restore each new checkpoint and yield its step, until `timeout` seconds bring none."""
        return self._follow(self._restorer(only, ()), _seconds("timeout", timeout))

    def loop(
        self,
        source: Iterable[T],
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        until: int | None = None,
        epochs: int | None = None,
        on_epoch_end: Callable[[int], object] | None = None,
    ) -> Iterator[tuple[int, T]]:
        """Restore if nobody has, then yield `(step, element)`, saving now and then and at the end.

        On SIGTERM or SIGUSR1 it lets the body finish, saves, and raises `Preempted`.
        """
        item = source.item if isinstance(source, Gathered) else source
        if not any(item is other for other in self._setup.items.values()):
            raise ValueError("source must be one of the saver's items, or its place is not saved")
        if not isinstance(item, Epochs) and (epochs is not None or on_epoch_end is not None):
            raise ValueError("epochs and on_epoch_end need an its.Loader as the source")
        if isinstance(item, Epochs) and until is None and epochs is None:
            epochs = 1
        loop = Loop(
            self,
            self._setup,
            item,
            args.whole_or_none("every_steps", every_steps, 1),
            _seconds("every_seconds", every_seconds),
            args.whole_or_none("until", until),
            args.whole_or_none("epochs", epochs),
            on_epoch_end and args.function("on_epoch_end", on_epoch_end),
        )
        self.wait()
        if self._setup.base is None and not self._setup.restored:
            self.restore()
        return loop.run()

    def _restorer(self, only: Iterable[str] | None, allow: Iterable[str]) -> Restore:
        names = None if only is None else args.names("only", only, self._setup.items)
        return Restore(self._setup, names, allowances(allow))

    def _follow(self, restore: Restore, timeout: float | None) -> Iterator[int]:
        listed, given, since = None, None, time.monotonic()
        while True:
            steps = restore.steps()
            if steps and steps[-1] != listed:
                found, listed = None, steps[-1]
                try:
                    found = restore.newest()
                except CorruptError as error:
                    warn(f"waiting for the next checkpoint, as {error}")
                if found is not None and found != given:
                    given = self.step = found
                    listed = max(listed, found)
                    yield found
                    since = time.monotonic()
                    continue
            waited = self._setup.ranks.lead("follow", lambda: time.monotonic() - since)  # noqa: B023
            if timeout is not None and waited >= timeout:
                return
            pause = min(0.02 + waited / 10, 5.0)
            time.sleep(pause if timeout is None else min(pause, timeout - waited))

    def _idle(self) -> bool:
        return self._pending is None or self._pending.task.done()

    def _advance(self) -> None:
        try:
            if self._pending and self._pending.advance():
                self._pending = None
        except Exception:
            self._pending = None
            raise

    def _rehearse(self) -> None:
        """Encode all items and throw that away, to find one that cannot be stored."""

        def encode() -> None:
            for part in self._setup.capture(copy=False).values():
                for get in part.values():
                    get()

        self._setup.ranks.agree("rehearse", encode)

    def _leave(self) -> None:
        """Let a save that is under way get as far as it can without the other ranks."""
        if self._pending and self._pending.task.thread:
            self._pending.task.thread.join()
            if not self._pending.committing:
                log.warning("step %d is saved only when all ranks call wait()", self._pending.step)


def _seconds(name: str, value: float | None) -> float | None:
    if value is not None and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if value is not None and not value >= 0:
        raise ValueError(f"{name} must be at least 0, not {value}")
    return value
