"""One save: capture the items, write each rank's part, then commit the manifest on rank 0.

In a background save, a thread does the storage work, but the ranks communicate only on the caller's
thread. A single rank needs no communication, so its thread also commits.
"""

import _thread
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...errors import Error, MismatchError, quoted
from ...store import frames
from ...store.buffers import Buffers
from ...store.frames import Entry
from ...store.storage import Folder
from ..items.collection import Items
from ..items.external import Destination, FileHandler, PendingFiles, naming_item
from ..listener import Listener, SaveRequest
from ..ranks import Ranks
from .catalog import DISPOSABLE, Catalog, intact_manifest, scratch_folder, storage_errors
from .manifest import Manifest, file_checksum, new_folder_name, write_part

log = logging.getLogger("iterstate")

_EXIT_SECONDS = 20.0  # How long rank 0 waits at the program's end for the other ranks' parts.

# Background saves that are not committed, and whose failure no call has raised.
unfinished: set["Save"] = set()


class Task:
    """Runs `work` once: on a thread if `background`, and otherwise inside `start`.

    A KeyboardInterrupt inside `Thread.start` or `Thread.join` leaves the thread's own flags wrong,
    so only `done` says whether the work is over. Any method may be called again after one.
    """

    def __init__(self, work: Callable[[], Any], background: bool) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self.done = False
        self._work, self._background, self._started = work, background, False
        self._thread: threading.Thread | None = None
        self._claim, self._running = threading.Lock(), threading.Lock()
        self._running.acquire()

    def start(self) -> None:
        if self._started or self.done:
            return
        if self._background:
            try:
                _thread.start_new_thread(self._launch, ())  # Ctrl-C cannot split this call.
            except RuntimeError:  # No thread can be started, so do the work here.
                self._launch()
        else:
            try:
                self.value = self._work()
            except Exception as error:
                self.error = error
            self._finish()
        self._started = True

    def join(self) -> None:
        self.start()
        while not self.done:
            self._running.acquire(timeout=0.1)
        if self._thread:
            self._thread.join()

    def result(self) -> Any:
        self.join()
        if self.error:
            raise self.error
        return self.value

    def _launch(self) -> None:
        """Start the worker thread, unless an earlier, interrupted `start` has done so."""
        if self._claim.acquire(blocking=False):
            try:
                self._thread = threading.Thread(None, self._run, "iterstate-save", daemon=False)
                self._thread.start()
            except RuntimeError:
                self._thread = None
                self._run()

    def _run(self) -> None:
        try:
            self.value = self._work()
        except BaseException as error:
            self.error = error
            log.error("a background save failed: %s", error)  # It may be hours until it is raised.
        finally:
            self._finish()
            self._running.release()

    def _finish(self) -> None:
        """Let go of the work. It refers to our owner, and that cycle would keep the items alive."""
        self.done, self._work = True, lambda: None


@dataclass
class Writer:
    """A saver's own folder: which checkpoints it keeps, and what one save leaves for the next."""

    store: Folder
    ranks: Ranks
    keep: int | None
    keep_every: int | None
    last_step: int | None = None  # The step of this folder that was last restored or saved.
    just_restored: bool = False  # There was a restore, and there has been no save since.
    unconfirmed_commit: tuple[int, str] | None = None  # The step and folder, if interrupted.
    put_off: list[int] = field(default_factory=list)  # The due steps that the next save stands for.
    catalog: Catalog | None = None  # The last listing of the previous save, if that succeeded.
    buffers: Buffers = field(default_factory=Buffers)

    def go_on_from(self, step: int | None, is_restored: bool) -> None:
        self.last_step, self.just_restored, self.unconfirmed_commit = step, is_restored, None

    def capture(self, items: Items, copy: bool) -> dict[str, dict[str, Callable[[], Entry]]]:
        """Only a background save starts to keep buffers. Any other may use those that are there."""
        buffers = self.buffers if copy or not self.buffers.is_empty else None
        self.buffers.collect()
        return items.capture(self.store, self.ranks, copy, buffers)

    def dry_run(self, items: Items, step: int) -> None:
        """Encode all items, and write and remove one small file, to fail now if a save would."""
        for part in self.capture(items, copy=False).values():
            for encode in part.values():
                encode()
        with storage_errors(self.store, "save"), scratch_folder(self.store, step) as folder:
            self.store.publish(f"{folder}/trial.draft", b"trial", via=folder, replace=False)


class Save:
    """One save in progress.

    The constructor captures the items. Then `advance` is called until it returns True. Ctrl-C may
    interrupt `advance` anywhere.
    """

    def __init__(
        self, writer: Writer, items: Items, listeners: Sequence[Listener], request: SaveRequest
    ) -> None:
        self.writer, self.items, self.listeners, self.request = writer, items, listeners, request
        self.store, self.ranks, self.step = writer.store, writer.ranks, request.step
        self.file_items = items.values_of(FileHandler)
        self.pending_files: dict[str, PendingFiles] = {}
        self.before_save, writer.catalog = writer.catalog, None
        self.pid, self.exit_error, self.may_be_published = os.getpid(), "", False
        answers = self.ranks.run_on_all(f"save({self.step})", self.begin)
        folders, locations, *reports = zip(*answers, strict=True)
        if len(set(locations)) > 1:
            raise MismatchError("the ranks' savers differ in their items, or in replicated=")
        self.folder, self.fields = folders[0], dict[str, Any]()
        for listener, of_ranks in zip(listeners, reports, strict=True):
            self.fields |= listener.manifest_fields(request, list(of_ranks))
        # A restore passes over a save from the middle of a step, so that replaces no other.
        self.stands_for = [] if request.is_mid_step else list(writer.put_off)
        self.start_file_items()
        if request.background:
            writer.buffers.drop_spare()
        alone = self.ranks.size == 1
        work = (lambda: self.commit([self.write()])) if alone else self.write
        self.writing = Task(work, request.background)
        self.committing = self.writing if alone else None

    @property
    def task(self) -> Task:
        """The work that is under way: first the writing, and then the commit."""
        return self.committing or self.writing

    def begin(self) -> list[Any]:
        """Capture the items. Return a folder's name, their locations and the listeners' reports."""
        writer = self.writer
        self.items.check_consistent()
        if writer.unconfirmed_commit:
            self.confirm(*writer.unconfirmed_commit)
        self.parts = writer.capture(self.items, copy=self.request.background)
        if self.ranks.rank == 0 and (writer.last_step is None or writer.just_restored):
            self.before_save = Catalog(self.store)  # Otherwise `write` lists it later.
            if (steps := self.before_save.steps) and not writer.just_restored:
                raise Error(
                    f"{quoted(self.store.root)} already holds checkpoints, up to step "
                    f"{steps[-1]}. Call restore() first, or save into another folder."
                )
        folder = new_folder_name(self.step)
        # The folder is marked before anyone writes into it. A lone writer leaves that to `write`.
        self.is_started = self.ranks.size > 1 or bool(self.file_items)
        if self.is_started and self.ranks.rank == 0:
            with self.storage_errors():
                self.store.make(folder)
                self.store.put(f"{folder}/{DISPOSABLE}", [])
        reports = [listener.report(self.request) for listener in self.listeners]
        return [folder, repr(self.items.locations), *reports]

    def confirm(self, step: int, folder: str) -> None:
        """Find out if an interrupted commit succeeded, so it is not mistaken for another job's."""
        with self.storage_errors():
            manifest = intact_manifest(self.store, step)
        if manifest and manifest.folder == folder:
            check_not_before(self.step, step)
            self.writer.last_step = step
        self.writer.unconfirmed_commit = None

    def storage_errors(self) -> Any:
        return storage_errors(self.store, f"save step {self.step}")

    def start_file_items(self) -> None:
        """Give each item that writes its own files a folder, and let it capture its state."""
        for name, item in self.file_items.items():
            folder = f"{self.folder}/{self.items.locations[name]}"
            with naming_item(name):
                make = self.storage_errors()(self.store.make)
                self.ranks.run_on_rank_zero("make a folder", partial(make, folder))
                where = Destination(self.store, folder, self.ranks)
                background, buffers = self.request.background, self.writer.buffers
                self.pending_files[name] = item._start_save(where, background, buffers)

    def write(self) -> list[Any]:
        """Write this rank's parts and its share of the other items' files, and describe them."""
        store, own_files, reports = self.store, list[str](), {}
        for name, pending in self.pending_files.items():
            with naming_item(name), self.storage_errors():
                files, reports[name] = pending.write()
            own_files += files
        parts, self.parts = self.parts, {}
        with self.storage_errors():
            if self.ranks.rank == 0:
                self.before_save = self.before_save or Catalog(store)
            store.make(self.folder)
            if not self.is_started:
                store.put(f"{self.folder}/{DISPOSABLE}", [])
        # Encoding holds the GIL, so it comes after storage calls, during which `save` can return.
        entries = {part: {name: get() for name, get in own.items()} for part, own in parts.items()}
        with self.storage_errors():
            records = {part: write_part(store, self.folder, part, entries[part]) for part in parts}
            external = self.record_files(own_files)
        return [records, external, reports]

    def record_files(self, paths: list[str]) -> dict[str, list[Any]]:
        """Flush files that items wrote to the disk, and return their sizes and checksums."""
        store, external, unsynced = self.store, {}, {self.folder}
        for path in paths:
            size = store.size(path)
            external[path.partition("/")[2]] = [size, file_checksum(store, path, size)]
            unsynced |= {path.rsplit("/", up)[0] for up in range(path.count("/"))}
        for path in unsynced:
            store.sync(path)
        return external

    def finish_file_items(self, written: list[Any]) -> dict[str, list[Any]]:
        """Let the items complete their folders, and return the record of all files in them."""
        external = {name: file for _, files, _ in written for name, file in files.items()}
        for name, pending in self.pending_files.items():
            with naming_item(name), self.storage_errors():
                pending.finish([reports[name] for _, _, reports in written])
                paths = self.store.sizes(f"{self.folder}/{self.items.locations[name]}")
                rest = [path for path in paths if path.partition("/")[2] not in external]
                external |= self.record_files(rest)
        return external

    def commit(self, written: list[Any]) -> None:
        """Publish the manifest and prune. `written` holds each rank's result of `write`."""
        writer, request, before_save = self.writer, self.request, self.before_save
        assert before_save
        records = {name: part for own, _, _ in written for name, part in own.items()}
        manifest = Manifest(
            step=self.step,
            folder=self.folder,
            external=self.finish_file_items(written),
            time=time.time(),
            world_size=len(written),
            items=self.items.locations,
            parts={name: record[:2] for name, record in records.items()},
            tables={name: record[2] for name, record in records.items() if record[2]},
            ending=request.finishing_epoch,
            stopped=request.stopped,
            **self.fields,
        )
        with self.storage_errors():
            catalog = Catalog(self.store, before_save)
            catalog.stand_in(self.step, self.stands_for, writer.keep_every)
            replaces = self.step == writer.last_step
            for listener in self.listeners:
                listener.before_publishing(request, catalog, manifest, replaces)
            self.may_be_published, writer.unconfirmed_commit = True, (self.step, self.folder)
            catalog.publish(manifest, writer.last_step, writer.just_restored, before_save)
        self.record_commit()
        try:
            self.store.remove(f"{self.folder}/{DISPOSABLE}")
            self.prune(Catalog(self.store, catalog), manifest, before_save)
        except OSError as error:
            log.warning("step %d is saved, but pruning has to wait: %s", self.step, error)
        unfinished.discard(self)

    def prune(self, catalog: Catalog, manifest: Manifest, before_save: Catalog) -> None:
        keep = None if self.request.is_mid_step else self.writer.keep
        steps = catalog.expired(self.step, keep, self.writer.keep_every)
        with contextlib.ExitStack() as stack:
            for listener in self.listeners:
                steps = stack.enter_context(listener.pruning(catalog, manifest, steps))
            given_up = catalog.remove_manifests(steps)
        catalog.remove_unused(self.step, steps, given_up, before_save)
        self.writer.catalog = catalog

    def record_commit(self) -> None:
        self.writer.go_on_from(self.step, is_restored=False)
        for listener in self.listeners:
            listener.after_publishing(self.step)

    def advance(self) -> bool:
        """Wait with all ranks for the writing or the commit. Return True once committed."""
        ranks = self.ranks
        try:
            results = ranks.run_on_all(f"finish save({self.step})", self.task.result)
        except Exception:
            if not self.may_be_published and self.task.done and (ranks.size > 1 or self.task.error):
                self.clean_up()
            raise
        if self.committing:
            self.record_commit()
            self.writer.put_off = [s for s in self.writer.put_off if s not in self.stands_for]
            return True
        work = partial(self.commit, results) if ranks.rank == 0 else lambda: None
        self.committing = Task(work, self.request.background and ranks.rank == 0)
        self.committing.start()
        return False

    def clean_up(self) -> None:
        """Remove the files of a failed save at once, because the disk may be full."""
        try:
            if self.ranks.rank == 0:
                self.store.remove_folder(self.folder, last=DISPOSABLE)
        except OSError as error:
            log.warning("a later save will clear what this one left: %s", error)

    def receipt(self, rank: int) -> str:
        """Return the name of the file in which a rank reports to rank 0 when the program exits.

        By then the process group may be destroyed, so the ranks communicate through the folder.
        """
        return f"{self.folder}/receipt-{rank}"

    def finish_writing(self) -> None:
        """At exit, finish writing this rank's part and leave a receipt for rank 0."""
        self.task.join()
        rank = self.ranks.rank
        if rank and not self.task.error:
            try:
                if not self.committing:
                    store, data = self.store, frames.dumps("receipt", self.writing.value)
                    store.publish(self.receipt(rank), data, via=self.folder, replace=True)
                unfinished.discard(self)
            except OSError as error:
                self.exit_error = str(error)

    def finish_committing(self) -> None:
        """At exit, on rank 0, wait for the other ranks' receipts and commit."""
        ranks, deadline = self.ranks, time.monotonic() + _EXIT_SECONDS
        if ranks.rank or self.committing or self.writing.error:
            return
        written = [self.writing.value]
        try:
            while len(written) < ranks.size:
                try:
                    data = self.store.get(self.receipt(len(written)))
                    written.append(frames.loads(data))
                except FileNotFoundError:
                    if time.monotonic() > deadline:
                        raise Error(f"rank {len(written)} did not finish. Call wait() on all ranks")
                    time.sleep(0.1)
            self.commit(written)
        except (Error, OSError) as error:
            self.exit_error = str(error)

    def failure_message(self) -> str:
        why = self.task.error or self.exit_error or "the program ended first"
        return f"step {self.step} was not saved in {quoted(self.store.root)}: {why}"


def check_not_before(step: int, present: int) -> None:
    if step < present:
        raise ValueError(
            f"step {step} is before step {present}, where this saver stands. "
            "To go back, restore(step) first"
        )
