"""One save, from the capture of the items to the commit.

Storage work runs on a thread; the ranks talk only on the caller's. A single rank has nobody to talk
to, so its thread goes all the way.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..core.errors import Error, MismatchError, quoted
from ..core.frames import Entry
from ..core.storage import Folder
from . import items as kinds
from .catalog import Catalog, explained, new_folder
from .items import External
from .manifest import REPLICATED, Manifest, digest, rank_part, write_part
from .ranks import Ranks

log = logging.getLogger("iterstate")


@dataclass
class Setup:
    """What a Saver was given, and what it knows of the folder."""

    store: Folder
    items: dict[str, Any]
    replicated: frozenset[str]
    ranks: Ranks
    keep: int | None
    keep_every: int | None
    base: int | None = None  # The step that was last restored or saved.
    restored: bool = False  # There was a restore, and no save since.
    restores: int = 0
    ending: int | None = None  # The epoch whose last body is running, or whose end was restored.

    def homes(self) -> dict[str, str]:
        return {
            name: f"external-{number}"
            if isinstance(item, External)
            else REPLICATED
            if name in self.replicated
            else "rank"
            for number, (name, item) in enumerate(self.items.items())
        }

    def capture(self, copy: bool) -> dict[str, dict[str, Callable[[], Entry]]]:
        """The items that this rank writes, by part."""
        own = rank_part(self.ranks.rank)
        parts: dict[str, dict[str, Callable[[], Entry]]] = {own: {}}
        for name, home in self.homes().items():
            if home == "rank" or (home == REPLICATED and self.ranks.rank == 0):
                captured = kinds.capture(name, self.items[name], copy)
                parts.setdefault(own if home == "rank" else home, {})[name] = captured
        return parts


class Task:
    """Work that runs now, or on a thread that the program waits for at its exit."""

    def __init__(self, work: Callable[[], Any], background: bool) -> None:
        self.value: Any = None
        self.error: Exception | None = None
        self.thread = None
        if background:
            self.thread = threading.Thread(
                target=self.run, args=[work], name="iterstate-save", daemon=False
            )
            self.thread.start()
        else:
            self.run(work)

    def run(self, work: Callable[[], Any]) -> None:
        try:
            self.value = work()
        except Exception as error:
            self.error = error
            if self.thread:  # The program may end without asking.
                log.error("a background save failed: %s", error)

    def done(self) -> bool:
        return not (self.thread and self.thread.is_alive())

    def result(self) -> Any:
        if self.thread:
            self.thread.join()
        if self.error:
            raise self.error
        return self.value


class Save:
    def __init__(self, setup: Setup, step: int, background: bool) -> None:
        self.setup, self.step, self.background = setup, step, background
        self.homes, self.files = setup.homes(), dict[str, int]()
        self.maybe_published, self.ending = False, setup.ending
        self.earlier: Catalog | None = None
        answers = setup.ranks.agree(f"save({step})", self.begin)
        self.folder = answers[0][0]
        if len({names for _, names in answers}) > 1:
            raise MismatchError("the ranks' savers differ in their items, or in replicated=")
        if any(isinstance(item, External) for item in setup.items.values()):
            setup.ranks.lead("make folders", self.make_external)
            setup.ranks.agree("save external items", self.save_external)
            self.files = setup.ranks.lead("list external items", self.list_external)
        self.committing = setup.ranks.size == 1
        work = (lambda: self.commit([self.write()])) if self.committing else self.write
        self.task = Task(work, background)

    def begin(self) -> tuple[str, str]:
        setup = self.setup
        self.parts = setup.capture(copy=self.background)
        if setup.ranks.rank == 0 and (setup.base is None or setup.restored):
            self.earlier = Catalog(setup.store)  # Else the listing can wait for the thread.
            if self.earlier.steps and not setup.restored:
                raise Error(
                    f"{quoted(setup.store.root)} already holds checkpoints, up to step "
                    f"{self.earlier.steps[-1]}. Call restore() first, or save into another folder."
                )
        return new_folder(self.step), repr(self.homes)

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
            try:
                catalog, self.maybe_published = Catalog(setup.store), True
                catalog.publish(manifest, setup.base, setup.restored, earlier)
            except (OSError, KeyboardInterrupt):
                setup.restored = True  # It may be there all the same, and must not block a retry.
                raise
        setup.base, setup.restored = self.step, False
        try:
            Catalog(setup.store).prune(self.step, setup.keep, setup.keep_every, earlier)
        except OSError as error:
            log.warning("step %d is saved, but pruning has to wait: %s", self.step, error)

    def advance(self) -> bool:
        """Wait, with all ranks, for the present stretch of work. True if the save is complete."""
        setup, ranks = self.setup, self.setup.ranks
        try:
            results = ranks.agree(f"finish save({self.step})", self.task.result)
        except Exception:
            if not self.maybe_published and self.task.done():
                self.clean_up()
            raise
        if self.committing:
            setup.base, setup.restored = self.step, False
            return True
        self.committing = True
        work = (lambda: self.commit(results)) if ranks.rank == 0 else lambda: None
        self.task = Task(work, self.background and ranks.rank == 0)
        return False

    def clean_up(self) -> None:
        """Give the space of a failed save back at once: the disk may be full."""
        try:
            if self.setup.ranks.rank == 0:
                self.setup.store.remove_folder(self.folder)
        except OSError as error:
            log.warning("a later save will clear what this one left: %s", error)
