"""One save: capture the items, write each rank's part, then commit the manifest on rank 0.

In a background save, a thread does the storage work, but the ranks communicate only on the caller's
thread. A single rank needs no communication, so its thread also commits.
"""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...errors import CorruptError, Error, MismatchError, quoted
from ...store import frames
from .. import disposable, shutdown
from ..coordinator import SaverContext
from ..items.external import Destination, FileItem, PendingFiles
from ..task import Task
from .catalog import Catalog, new_folder_name, read_manifest, storage_errors
from .manifest import Manifest, decode, file_checksum, write_part

log = logging.getLogger("iterstate")

_EXIT_SECONDS = 20.0  # How long rank 0 waits at the program's end for the other ranks' parts.


class Save:
    """One save in progress.

    The constructor captures the items. Then `advance` is called until it returns True. Ctrl-C may
    interrupt `advance` anywhere.
    """

    def __init__(
        self, context: SaverContext, step: int, background: bool, score: float | None = None
    ) -> None:
        self.score, scoring = score, context.scoring
        self.keeps_score = scoring.in_loop and scoring.scored == step
        self.context, self.step, self.background = context, step, background
        self.locations, self.pending_files = context.locations(), dict[str, PendingFiles]()
        self.may_be_published, self.finishing_epoch = False, context.finishing_epoch
        self.before_save, context.catalog = context.catalog, None
        self.pid, self.exit_error, self.stopped = os.getpid(), "", context.stopped
        answers = context.ranks.run_on_all(f"save({step})", self.begin)
        self.folder = answers[0][0]
        if len({names for _, names, *_ in answers}) > 1:
            raise MismatchError("the ranks' savers differ in their items, or in replicated=")
        self.history = context.history.settle([changes for _, _, changes, _ in answers])
        self.journal = context.journal.settle(step, [moves for *_, moves in answers])
        # A restore passes over a save from the middle of a step, so that replaces no other.
        self.is_in_mid_step = bool(self.journal.get("unfinished"))
        self.stands_for = [] if self.is_in_mid_step else list(context.put_off)
        self.start_file_items()
        alone = context.ranks.size == 1
        work = (lambda: self.commit([self.write()])) if alone else self.write
        self.writer = Task(work, background)
        self.committer = self.writer if alone else None

    @property
    def task(self) -> Task:
        """The work that is under way: first the writing, and then the commit."""
        return self.committer or self.writer

    def begin(self) -> tuple[str, str, dict[str, list[str]], list[Any]]:
        """Capture the items. Return a folder's name, and their locations, changes and moves."""
        context = self.context
        if context.partly_loaded:
            raise Error(
                "a restore was interrupted, so the items may be from different steps. Nothing was "
                "saved. Call restore() again."
            )
        if context.read_too_far:
            raise Error(
                f"{quoted(min(context.read_too_far))} has given elements that no step has used, "
                "and cannot take them back, so a checkpoint would lose them. Nothing was saved. "
                "Call restore(), or run the program again."
            )
        if context.unconfirmed_commit:
            self.confirm(*context.unconfirmed_commit)
        check_file_items(context)
        self.parts = context.capture(copy=self.background)
        if context.ranks.rank == 0 and (context.last_step is None or context.just_restored):
            self.before_save = Catalog(context.store)  # Otherwise `write` lists it later.
            if (steps := self.before_save.steps) and not context.just_restored:
                raise Error(
                    f"{quoted(context.store.root)} already holds checkpoints, up to step "
                    f"{steps[-1]}. Call restore() first, or save into another folder."
                )
        folder = new_folder_name(self.step)
        # The folder is marked before anyone writes into it. A lone writer leaves that to `write`.
        self.is_started = context.ranks.size > 1 or bool(file_items(context))
        if self.is_started and context.ranks.rank == 0:
            with self.storage_errors():
                disposable.start(context.store, folder)
        news = context.history.own_changes(), context.journal.moves_at_save(self.step)
        return folder, repr(self.locations), *news

    def confirm(self, step: int, folder: str) -> None:
        """Find out if an interrupted commit succeeded, so it is not mistaken for another job's."""
        context = self.context
        with self.storage_errors(), contextlib.suppress(CorruptError):
            data = read_manifest(context.store, step)
            if data and decode(data, step).folder == folder:
                if self.step < step:
                    raise earlier_step_error(self.step, step)
                context.last_step = step
        context.unconfirmed_commit = None

    def storage_errors(self) -> Any:
        return storage_errors(self.context.store, f"save step {self.step}")

    def start_file_items(self) -> None:
        """Give each item that writes its own files a folder, and let it capture its state."""
        store, ranks = self.context.store, self.context.ranks
        for name, item in file_items(self.context).items():
            folder = f"{self.folder}/{self.locations[name]}"
            with naming_item(name):
                ranks.run_on_rank_zero("make a folder", partial(self.make_folder, folder))
                where = Destination(store, folder, ranks)
                self.pending_files[name] = item._start_save(where, self.background)

    def make_folder(self, folder: str) -> None:
        with self.storage_errors():
            self.context.store.make(folder)

    def write(self) -> list[Any]:
        """Write this rank's parts and its share of the other items' files, and describe them."""
        store, ranks = self.context.store, self.context.ranks
        own_files, reports = list[str](), {}
        for name, pending in self.pending_files.items():
            with naming_item(name), self.storage_errors():
                files, reports[name] = pending.write()
            own_files += files
        parts, self.parts = self.parts, {}
        with self.storage_errors():
            if ranks.rank == 0:
                self.before_save = self.before_save or Catalog(store)
            if self.is_started:
                store.make(self.folder)
            else:
                disposable.start(store, self.folder)
        # Encoding holds the GIL, so it comes after storage calls, during which `save` can return.
        entries = {part: {name: get() for name, get in own.items()} for part, own in parts.items()}
        with self.storage_errors():
            records = {part: write_part(store, self.folder, part, entries[part]) for part in parts}
            external = self.record_files(own_files)
        return [records, external, reports]

    def record_files(self, paths: list[str]) -> dict[str, list[Any]]:
        """Flush files that items wrote to the disk, and return their sizes and checksums."""
        store, external, unsynced = self.context.store, {}, {self.folder}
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
                paths = self.context.store.sizes(f"{self.folder}/{self.locations[name]}")
                rest = [path for path in paths if path.partition("/")[2] not in external]
                external |= self.record_files(rest)
        return external

    def commit(self, written: list[Any]) -> None:
        """Publish the manifest and prune. `written` holds each rank's result of `write`."""
        context, before_save = self.context, self.before_save
        assert before_save
        records = {name: part for own, _, _ in written for name, part in own.items()}
        parts = {name: record[:2] for name, record in records.items()}
        tables = {name: record[2] for name, record in records.items() if record[2]}
        external = self.finish_file_items(written)
        header = self.step, self.folder, time.time(), len(written)
        manifest = Manifest(*header, self.locations, parts, external, self.finishing_epoch)
        manifest = manifest._replace(stopped=self.stopped, history=self.history)
        manifest = manifest._replace(tables=tables, journal=self.journal)
        with self.storage_errors():
            catalog = Catalog(context.store, before_save)
            replaced = catalog.digest(self.step) if self.step == context.last_step else None
            catalog.stand_in(self.step, self.stands_for, context.keep_every)
            context.scoring.before_commit(catalog, manifest, self.score, self.keeps_score)
            self.may_be_published, context.unconfirmed_commit = True, (self.step, self.folder)
            catalog.publish(manifest, context.last_step, context.just_restored, before_save)
        self.record_commit()
        try:
            disposable.unmark(context.store, self.folder)
            catalog = Catalog(context.store, catalog)
            if replaced:
                context.scoring.after_replacing(catalog, manifest, replaced)
            best = context.scoring.unprotected_best(catalog)
            keep = None if self.is_in_mid_step else context.keep
            pruned = catalog.prune(self.step, keep, context.keep_every, before_save)
            context.scoring.note_pruned(catalog, best, pruned)
            context.catalog = catalog
        except OSError as error:
            log.warning("step %d is saved, but pruning has to wait: %s", self.step, error)
        shutdown.unfinished.discard(self)

    def record_commit(self) -> None:
        self.context.last_step = self.step
        self.context.just_restored = False
        self.context.scoring.note_commit(self.step)
        self.context.unconfirmed_commit = None

    def advance(self) -> bool:
        """Wait with all ranks for the writing or the commit. Return True once committed."""
        ranks = self.context.ranks
        try:
            results = ranks.run_on_all(f"finish save({self.step})", self.task.result)
        except Exception:
            if not self.may_be_published and self.task.done and (ranks.size > 1 or self.task.error):
                self.clean_up()
            raise
        if self.committer:
            self.record_commit()
            self.context.put_off[:] = [s for s in self.context.put_off if s not in self.stands_for]
            return True
        work = (lambda: self.commit(results)) if ranks.rank == 0 else lambda: None
        self.committer = Task(work, self.background and ranks.rank == 0)
        self.committer.start()
        return False

    def clean_up(self) -> None:
        """Remove the files of a failed save at once, because the disk may be full."""
        try:
            if self.context.ranks.rank == 0:
                disposable.remove(self.context.store, self.folder)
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
        rank = self.context.ranks.rank
        if rank and not self.task.error:
            try:
                if not self.committer:
                    store, data = self.context.store, frames.dumps("receipt", self.writer.value)
                    store.publish(self.receipt(rank), data, via=self.folder, replace=True)
                shutdown.unfinished.discard(self)
            except OSError as error:
                self.exit_error = str(error)

    def finish_committing(self) -> None:
        """At exit, on rank 0, wait for the other ranks' receipts and commit."""
        ranks, deadline = self.context.ranks, time.monotonic() + _EXIT_SECONDS
        if ranks.rank or self.committer or self.writer.error:
            return
        written = [self.writer.value]
        try:
            while len(written) < ranks.size:
                try:
                    data = self.context.store.get(self.receipt(len(written)))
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
        return f"step {self.step} was not saved in {quoted(self.context.store.root)}: {why}"


def file_items(context: SaverContext) -> dict[str, FileItem]:
    return {name: item for name, item in context.items.items() if isinstance(item, FileItem)}


def check_file_items(context: SaverContext) -> None:
    for name, item in file_items(context).items():
        with naming_item(name):
            item._check_savable(context.store, context.ranks)


@contextlib.contextmanager
def naming_item(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"while saving the item {quoted(name)}")
        raise


def earlier_step_error(step: int, present: int) -> ValueError:
    return ValueError(
        f"step {step} is before step {present}, where this saver stands. "
        "To go back, restore(step) first"
    )


def dry_run(context: SaverContext, step: int) -> None:
    """Encode all items, and write and remove one small file, to fail now if a save would."""
    check_file_items(context)
    for part in context.capture(copy=False).values():
        for encode in part.values():
            encode()
    store, folder = context.store, new_folder_name(step)
    try:
        with storage_errors(store, "save"):
            store.make(folder)
            store.publish(f"{folder}/trial.draft", b"trial", via=folder, replace=False)
    finally:
        with contextlib.suppress(OSError):  # A later save clears it.
            store.remove_folder(folder)
