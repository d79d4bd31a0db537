"""One save, from the capture of the items to the commit.

Storage work runs on a thread; the ranks talk only on the caller's. A single rank has nobody to talk
to, so its thread goes all the way.
"""

import contextlib
import logging
import os
import time
from typing import Any

from ..errors import CorruptError, Error, MismatchError, quoted
from ..store import codec, frames
from . import shutdown
from .catalog import Catalog, explained, new_folder, read_manifest
from .context import Setup
from .items import External
from .manifest import Manifest, decode, digest, write_part
from .task import Task

log = logging.getLogger("iterstate")

_EXIT_SECONDS = 20.0  # How long rank 0 waits at the program's end for the other ranks' parts.


class Save:
    """Making one captures the items. `advance` does the rest, and may be interrupted anywhere."""

    def __init__(self, setup: Setup, step: int, background: bool) -> None:
        self.setup, self.step, self.background = setup, step, background
        self.homes, self.files = setup.homes(), dict[str, int]()
        self.maybe_published, self.ending = False, setup.ending
        self.earlier, setup.catalog = setup.catalog, None
        self.pid, self.exit_error = os.getpid(), ""
        answers = setup.ranks.agree(f"save({step})", self.begin)
        self.folder = answers[0][0]
        if len({names for _, names in answers}) > 1:
            raise MismatchError("the ranks' savers differ in their items, or in replicated=")
        if any(isinstance(item, External) for item in setup.items.values()):
            setup.ranks.lead("make folders", self.make_external)
            setup.ranks.agree("save external items", self.save_external)
            self.files = setup.ranks.lead("list external items", self.list_external)
        alone = setup.ranks.size == 1
        self.writer = Task(
            (lambda: self.commit([self.write()])) if alone else self.write, background
        )
        self.committer = self.writer if alone else None

    @property
    def task(self) -> Task:
        return self.committer or self.writer

    def begin(self) -> tuple[str, str]:
        setup = self.setup
        if setup.loading:
            raise Error(
                "a restore was interrupted, so the items may be from different steps. Nothing was "
                "saved. Call restore() again."
            )
        if setup.unconfirmed:
            self.confirm(*setup.unconfirmed)
        self.parts = setup.capture(copy=self.background)
        if setup.ranks.rank == 0 and (setup.base is None or setup.restored):
            self.earlier = Catalog(setup.store)  # Else the listing can wait for the thread.
            if self.earlier.steps and not setup.restored:
                raise Error(
                    f"{quoted(setup.store.root)} already holds checkpoints, up to step "
                    f"{self.earlier.steps[-1]}. Call restore() first, or save into another folder."
                )
        return new_folder(self.step), repr(self.homes)

    def confirm(self, step: int, folder: str) -> None:
        """Check if an interrupted commit took place, so as not to take it for another job's."""
        setup = self.setup
        with self.explained(), contextlib.suppress(CorruptError):
            data = read_manifest(setup.store, step)
            if data and decode(data, step).folder == folder:
                if self.step < step:
                    raise going_back(self.step, step)
                setup.base = step
        setup.unconfirmed = None

    def externals(self) -> list[tuple[External, str]]:
        items = self.setup.items.items()
        return [(i, f"{self.folder}/{self.homes[n]}") for n, i in items if isinstance(i, External)]

    def explained(self) -> Any:
        return explained(self.setup.store, f"save step {self.step}")

    def make_external(self) -> None:
        with self.explained():
            for _, folder in self.externals():
                self.setup.store.make(folder)

    def save_external(self) -> None:
        for item, folder in self.externals():
            item.save(self.setup.store.locate(folder))

    def list_external(self) -> dict[str, int]:
        with self.explained():
            return dict(sorted(self.setup.store.sizes(self.folder).items()))

    def write(self) -> list[Any]:
        """Write this rank's parts, and take the checksums of its share of the external files."""
        store, ranks = self.setup.store, self.setup.ranks
        parts, self.parts = self.parts, {}
        with self.explained():
            if ranks.rank == 0:
                self.earlier = self.earlier or Catalog(store)
            store.make(self.folder)
        # Encoding holds the GIL. Storage calls come first, so that the caller gets away before it.
        entries = {part: {name: get() for name, get in got.items()} for part, got in parts.items()}
        with self.explained():
            records = {part: write_part(store, self.folder, part, entries[part]) for part in parts}
            external, unsettled = {}, {self.folder}
            for path, size in list(self.files.items())[ranks.rank :: ranks.size]:
                external[path.partition("/")[2]] = [size, digest(store, path, size)]
                unsettled |= {path.rsplit("/", up)[0] for up in range(path.count("/"))}
            for path in unsettled:
                store.settle(path)
        return [records, external]

    def commit(self, written: list[Any]) -> None:
        setup, earlier = self.setup, self.earlier
        assert earlier
        parts = {name: part for records, _ in written for name, part in records.items()}
        external = {name: file for _, files in written for name, file in files.items()}
        manifest = Manifest(
            self.step,
            self.folder,
            time.time(),
            len(written),
            self.homes,
            parts,
            external,
            self.ending,
        )
        with self.explained():
            catalog = Catalog(setup.store, earlier)
            self.maybe_published, setup.unconfirmed = True, (self.step, self.folder)
            catalog.publish(manifest, setup.base, setup.restored, earlier)
        self.note_committed()
        try:
            catalog = Catalog(setup.store, catalog)
            catalog.prune(self.step, setup.keep, setup.keep_every, earlier)
            setup.catalog = catalog
        except OSError as error:
            log.warning("step %d is saved, but pruning has to wait: %s", self.step, error)
        shutdown.unfinished.discard(self)

    def note_committed(self) -> None:
        self.setup.base = self.step
        self.setup.restored = False
        self.setup.unconfirmed = None

    def advance(self) -> bool:
        """Wait, with all ranks, for the writing or for the commit. True if the save is complete."""
        ranks = self.setup.ranks
        try:
            results = ranks.agree(f"finish save({self.step})", self.task.result)
        except Exception:
            if not self.maybe_published and self.task.done and (ranks.size > 1 or self.task.error):
                self.clean_up()
            raise
        if self.committer:
            self.note_committed()
            return True
        work = (lambda: self.commit(results)) if ranks.rank == 0 else lambda: None
        self.committer = Task(work, self.background and ranks.rank == 0)
        self.committer.start()
        return False

    def clean_up(self) -> None:
        """Give the space of a failed save back at once: the disk may be full."""
        try:
            if self.setup.ranks.rank == 0:
                self.setup.store.remove_folder(self.folder)
        except OSError as error:
            log.warning("a later save will clear what this one left: %s", error)

    # At the program's end the ranks' group may be gone. So each rank leaves its result in the
    # checkpoint's folder, as a receipt, and rank 0 commits when it has them all.

    def receipt(self, rank: int) -> str:
        return f"{self.folder}/receipt-{rank}"

    def finish_writing(self) -> None:
        self.task.join()
        rank = self.setup.ranks.rank
        if rank and not self.task.error:
            try:
                if not self.committer:
                    data = frames.dumps("receipt", self.writer.value)
                    self.setup.store.publish(
                        self.receipt(rank), data, via=self.folder, replace=True
                    )
                shutdown.unfinished.discard(self)
            except OSError as error:
                self.exit_error = str(error)

    def finish_committing(self) -> None:
        ranks, deadline = self.setup.ranks, time.monotonic() + _EXIT_SECONDS
        if ranks.rank or self.committer or self.writer.error:
            return
        written = [self.writer.value]
        try:
            while len(written) < ranks.size:
                try:
                    data = self.setup.store.get(self.receipt(len(written)))
                    written.append(codec.unpack(frames.entry_of(data).packed))
                except FileNotFoundError:
                    if time.monotonic() > deadline:
                        raise Error(f"rank {len(written)} did not finish. Call wait() on all ranks")
                    time.sleep(0.1)
            self.commit(written)
        except (Error, OSError) as error:
            self.exit_error = str(error)

    def why_lost(self) -> str:
        why = self.task.error or self.exit_error or "the program ended first"
        return f"step {self.step} was not saved in {quoted(self.setup.store.root)}: {why}"


def going_back(step: int, present: int) -> ValueError:
    return ValueError(
        f"step {step} is before step {present}, where this saver stands. "
        "To go back, restore(step) first"
    )


def try_writing(setup: Setup, step: int) -> None:
    """Do what a save does to the store, with one small file, and remove that again."""
    store, folder = setup.store, new_folder(step)
    try:
        with explained(store, "save"):
            store.make(folder)
            store.publish(f"{folder}/trial", b"trial", via=folder, replace=False)
    finally:
        with contextlib.suppress(OSError):  # A later save clears it.
            store.remove_folder(folder)
