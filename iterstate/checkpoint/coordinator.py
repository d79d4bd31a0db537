"""The coordinator, which owns a saver's step and its pending save, and tells the listeners."""

import os
import threading
import time
from collections.abc import Iterator, Set

from ..errors import CorruptError, quoted, warn
from ..store.storage import Folder
from .folder.read import Restore
from .folder.write import Save, Writer, check_not_before, unfinished
from .items.collection import Items
from .items.optimizers import Optimizers
from .items.pipeline import warn_of_unsaved_loaders
from .listener import Listener, Phase, Restored, SaveRequest
from .records.history import History
from .records.journal import Journal
from .shutdown import finish_saves_at_exit


class Coordinator:
    """Runs one saver's saves and restores, for the `Saver`, its loop and its scores.

    Attributes:
        lock: It allows one save or restore at a time, from whichever thread. The caller of
            `save` or `restore` holds it, and has called `wait`.
        step: The step that was last restored, saved or given by the loop.
        phase: Which code of a loop is running, or None outside a loop.
        finishing_epoch: It is set from an epoch's last step until its `on_epoch_end`.
        stopped: Whether `Saver.stop` was called, in this run or before the restored save.
        stop_is_saved: Whether the checkpoint that was last saved or restored says so too.
        saved_mid_step: Whether the latest save was made in the middle of a step.
        step_to_save_again: A step that may have gone on since its save, as after a score.
        found_only_step_zero: Whether the latest restore looked for the newest step, and found 0.
    """

    def __init__(self, writer: Writer, items: Items) -> None:
        self.writer, self.store, self.ranks, self.items = writer, writer.store, writer.ranks, items
        self.optimizers = Optimizers(items)
        self.history = History(items, self.ranks.size)
        self.journal = Journal(items, self.store, self.ranks)
        self.listeners: list[Listener] = [self.history, self.journal]
        self.lock = threading.RLock()
        self.step = self.restore_count = 0
        self.phase: Phase = None
        self.finishing_epoch: int | None = None
        self.step_to_save_again: int | None = None
        self.stopped = self.stop_is_saved = self.saved_mid_step = self.found_only_step_zero = False
        self.warnings: list[str] = []  # What a commit has found, for `give_warnings`.
        self._pending: Save | None = None

    @property
    def in_step(self) -> bool:
        """Whether the program is in a step of the loop, or in its `on_epoch_end`."""
        return self.phase in ("step", "on_epoch_end")

    @property
    def saved_step(self) -> int | None:
        """The step of this folder that was last saved or restored, or is being saved."""
        return self._pending.step if self._pending else self.writer.last_step

    @property
    def is_idle(self) -> bool:
        """Whether `advance` would not have to wait for this rank."""
        return self._pending is None or self._pending.task.done

    def begin_step(self, finishing_epoch: int | None) -> None:
        self.step, self.finishing_epoch = self.step + 1, finishing_epoch
        for listener in self.listeners:
            listener.begin_step(self.step)

    def agree_on_stop(self, topic: str) -> bool:
        """Return whether any rank has stopped. If so, all now have."""
        if stopped := any(self.ranks.gather(topic, self.stopped)):
            self.stopped = True
        return stopped

    def save(self, step: int, wait: bool, score: float | None) -> None:
        check_not_before(step, max(self.step, self.writer.last_step or 0))
        background = not wait and finish_saves_at_exit()
        stopped = self.agree_on_stop(f"save({step})")
        self.saved_mid_step = score is not None and step != self.writer.last_step and self.in_step
        place = self.phase, self.saved_mid_step, self.finishing_epoch, self.stopped
        request = SaveRequest(step, background, score, *place)
        save = Save(self.writer, self.items, self.listeners, request)
        if background:
            self.step, self._pending = step, save
            unfinished.add(save)
            save.task.start()
        else:  # The items are not copied, so an interrupted save must not be continued.
            while not save.advance():
                pass
            self.step = step
        self.stop_is_saved = stopped
        self.step_to_save_again = None if score is None else step
        self.optimizers.look()
        for listener in self.listeners:
            listener.after_save(request)
        warn_of_unsaved_loaders(self.items.made_at)
        self.give_warnings()

    def wait(self) -> None:
        with self.lock:
            while self._pending:
                self.advance()
            self.give_warnings()

    def give_warnings(self) -> None:
        """Warn of what a commit has found, now that the caller's thread is here."""
        while self.warnings:
            warn(self.warnings.pop(0))

    def advance(self) -> None:
        """Wait for the current phase of the background save, and start its next phase."""
        with self.lock:
            if not (save := self._pending):
                return
            try:
                if save.pid != os.getpid() or save.advance():  # A forked child just drops it.
                    self._forget(save)
            except BaseException as error:
                # Keep the save if the exception came from a signal handler, and not from the save.
                raised_on_all = self.ranks.size > 1 and isinstance(error, Exception)
                if save.task.done and (raised_on_all or error is save.task.error):
                    self._forget(save)
                raise

    def finish_writing(self) -> None:
        """Let a save that is under way get as far as it can without the other ranks."""
        if (save := self._pending) and save.pid == os.getpid():
            save.task.join()

    def restore(
        self, step: int | None, only: Set[str] | None, allow: frozenset[str], source: Folder | None
    ) -> int | None:
        self.writer.buffers.free()  # A restore needs room for a copy of its own.
        choosers = self.listeners if step is None else ()
        restore = Restore(self.store, self.ranks, self.items, only, allow, choosers=choosers)
        if source is None:
            restore.run(step)
        elif self._keeps_step_zero(source):
            return 0
        else:
            restore = restore.run_from(source, step)
        found = restore.restored.manifest.step if restore.restored else None
        self.writer.go_on_from(None if restore.is_branch else found, is_restored=True)
        self.restore_count += 1
        self.found_only_step_zero = step is None and source is None and found == 0
        if restored := restore.restored:
            self._take_over(restored, only)
            self.stop_is_saved, self.saved_mid_step = self.stopped, False
            for listener in self.listeners:
                listener.after_restore(restored)
            self.items.is_partly_loaded = False
        return found

    def follow(self, only: Set[str] | None, timeout: float | None) -> Iterator[int]:
        """Restore each new checkpoint and yield its step, until none has come for `timeout`."""
        restore = Restore(self.store, self.ranks, self.items, only)
        # A step may be saved again, so this compares manifests and not step numbers.
        seen, since = None, time.monotonic()
        while True:
            steps = restore.steps()
            newest = (steps[-1], restore.manifest_bytes(steps[-1])) if steps else None
            if newest and newest != seen and newest[1] not in (None, restore.loaded):
                found, seen, previous = None, newest, restore.loaded
                try:
                    found = restore.restore_newest()
                except CorruptError as error:
                    warn(f"waiting for the next checkpoint, as {error}")
                if found is not None and restore.restored:
                    self._take_over(restore.restored, only)
                    self.items.is_partly_loaded = False
                    if restore.loaded != previous:
                        yield found
                        since = time.monotonic()
                        continue
            waited = self.ranks.gather("follow", time.monotonic() - since)[0]
            if timeout is not None and waited >= timeout:
                return
            pause = min(0.02 + waited / 10, 5.0)
            time.sleep(pause if timeout is None else min(pause, timeout - waited))

    def _take_over(self, restored: Restored, only: Set[str] | None) -> None:
        """Take over what a checkpoint says of its run. A branch does not inherit a stop."""
        manifest = restored.manifest
        self.step, self.step_to_save_again, self.writer.put_off = manifest.step, None, []
        self.finishing_epoch = manifest.ending if only is None else None
        self.stopped = bool(manifest.stopped) and not restored.is_branch
        for listener in self.listeners:
            listener.after_load(restored)

    def _keeps_step_zero(self, source: Folder) -> bool:
        """Say whether this is `restore() or restore(source=...)`, and the first call returned 0.

        The run has a checkpoint of its own then, and goes on from it as it would from any other.
        """
        if self.step or not (self.writer.just_restored and self.found_only_step_zero):
            return False
        self.found_only_step_zero = False
        if not any(event.get("source") == source.root for event in self.history.events):
            warn(
                "the run goes on from its own checkpoint 0, which restore() has just loaded, and "
                f"not from {quoted(source.root)}. To start from there, use a new folder or leave "
                "out that call"
            )
        return True

    def _forget(self, save: Save) -> None:
        unfinished.discard(save)
        self._pending = None
