"""The Saver."""

import contextlib
import numbers
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from .. import args
from ..engine.state import Epochs, Gathered, Group, allowances
from ..errors import CorruptError, quoted, warn
from ..store.storage import open_store
from . import items as kinds
from . import shutdown
from .catalog import Catalog
from .context import Setup
from .loop import Loop, Steps
from .preemption import Signals
from .ranks import Ranks
from .reading import Restore
from .writing import Save, going_back, try_writing

T = TypeVar("T")

# For each item, the folder and step at which some saver last saved or restored it.
_last_seen: "weakref.WeakKeyDictionary[Any, tuple[str, int]]" = weakref.WeakKeyDictionary()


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
        self._lock = threading.RLock()  # One save or restore at a time, from whichever thread.
        self._signals: Signals | None = None
        self.step = 0
        """The step that was last restored, saved or given out by `loop`."""

    def save(self, step: int, *, wait: bool = True) -> None:
        """Save all items. With `wait=False`, return once they are captured.

        A failure in the background is raised by the next `save`, `wait` or `close`. If the program
        ends before any of those, its exit code is 1.
        """
        step = args.whole("step", step)
        with self._lock:
            self.wait()
            if step < (present := max(self.step, self._setup.base or 0)):
                raise going_back(step, present)
            save = Save(self._setup, step, background=not wait and shutdown.watch())
            if save.background:
                self.step = step
                self._pending = save
                shutdown.unfinished.add(save)
                save.task.start()
            else:  # It reads the live items, so after an interrupt it must never be continued.
                while not save.advance():
                    pass
                self.step = step
            self._remember(self._setup.items)

    def wait(self) -> None:
        """Wait until a background save is committed."""
        with self._lock:
            while self._pending:
                self._advance()

    def close(self) -> None:
        """Wait for a background save, and stop holding signals for a loop that was left."""
        self.wait()
        if self._signals:
            self._signals.release()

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
        with self._lock:
            self.wait()
            found = restore.newest() if step is None else restore.exactly(step)
            setup = self._setup
            setup.restored, setup.base, setup.unconfirmed = True, found, None
            setup.restores += 1
            if found is not None:
                self.step = found
                self._remember(restore.names)
            setup.loading = False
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

        On SIGTERM or SIGUSR1 it lets the step finish, saves, and raises `Preempted`.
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
            signals := Signals(self._finish_writing),
            item,
            args.whole_or_none("every_steps", every_steps, 1),
            _seconds("every_seconds", every_seconds),
            args.whole_or_none("until", until),
            args.whole_or_none("epochs", epochs),
            on_epoch_end and args.function("on_epoch_end", on_epoch_end),
        )
        self.wait()
        if self._setup.loading or (self._setup.base is None and not self._setup.restored):
            self.restore()
        if self._setup.base is None and not self.step:
            self._warn_if_branching(item)
        self._signals = signals
        return Steps(loop.run(), signals)

    def _remember(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(TypeError):  # Not everything can be a weak key.
                _last_seen[self._setup.items[name]] = self._setup.store.root, self.step

    def _warn_if_branching(self, source: Any) -> None:
        with contextlib.suppress(TypeError, KeyError):
            root, step = _last_seen[source]
            if step:
                warn(
                    f"the source stands at step {step} of {quoted(root)}, but this saver has no "
                    "checkpoint, so its steps count from 1 while the data goes on. To branch from "
                    f"there, call save({step}) on this saver before loop()"
                )

    def _restorer(self, only: Iterable[str] | None, allow: Iterable[str]) -> Restore:
        names = None if only is None else args.names("only", only, self._setup.items)
        return Restore(self._setup, names, allowances(allow))

    def _follow(self, restore: Restore, timeout: float | None) -> Iterator[int]:
        # Manifests are compared, and not steps, as a step may be saved again.
        seen, since = None, time.monotonic()
        while True:
            steps = restore.steps()
            newest = (steps[-1], restore.manifest_bytes(steps[-1])) if steps else None
            if newest and newest != seen and newest[1] not in (None, restore.loaded):
                found, seen, given = None, newest, restore.loaded
                try:
                    found = restore.newest()
                except CorruptError as error:
                    warn(f"waiting for the next checkpoint, as {error}")
                if found is not None:
                    self.step, self._setup.loading = found, False
                if found is not None and restore.loaded != given:
                    yield found
                    since = time.monotonic()
                    continue
            waited = self._setup.ranks.lead("follow", lambda: time.monotonic() - since)  # noqa: B023
            if timeout is not None and waited >= timeout:
                return
            pause = min(0.02 + waited / 10, 5.0)
            time.sleep(pause if timeout is None else min(pause, timeout - waited))

    def _idle(self) -> bool:
        return self._pending is None or self._pending.task.done

    def _advance(self) -> None:
        with self._lock:
            if not (save := self._pending):
                return
            try:
                if save.pid != os.getpid() or save.advance():  # After a fork it is the parent's.
                    self._forget(save)
            except BaseException as error:
                # An exception from a signal handler says nothing of the save, which goes on.
                agreed = self._setup.ranks.size > 1 and isinstance(error, Exception)
                if save.task.done and (agreed or error is save.task.error):
                    self._forget(save)
                raise

    def _forget(self, save: Save) -> None:
        shutdown.unfinished.discard(save)
        self._pending = None

    def _rehearse(self) -> None:
        """Encode all items and write one small file, to fail now if a later save would."""

        def rehearse() -> None:
            for part in self._setup.capture(copy=False).values():
                for get in part.values():
                    get()
            try_writing(self._setup, self.step + 1)  # No save up to this step prunes that.

        self._setup.ranks.agree("rehearse", rehearse)

    def _finish_writing(self) -> None:
        """Let a save that is under way get as far as it can without the other ranks."""
        if (save := self._pending) and save.pid == os.getpid():
            save.task.join()


def _seconds(name: str, value: float | None) -> float | None:
    if value is not None and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if value is not None and not value >= 0:
        raise ValueError(f"{name} must be at least 0, not {value}")
    return value
