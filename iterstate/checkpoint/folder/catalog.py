"""Listing the checkpoints in a folder, committing a new one, and pruning old ones.

A checkpoint exists once its manifest does. Its data is in a folder whose name no other save uses.

A data folder without a manifest was left by a killed save, or its manifest has yet to be copied. To
tell which, a save puts an empty file named "disposable" into its folder before any data, and
removes it after the commit. Pruning puts it back first, and deletes only folders that have it.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Self

from ...errors import CorruptError, Error, StorageError, quoted
from ...store.storage import Folder
from .manifest import FOLDER, Manifest, decode, new_folder_name

_MANIFEST = re.compile(r"([0-9]{12}|[1-9][0-9]{12,})\.manifest")
_STAND_IN = re.compile(r"([0-9]{12,})\.for-([0-9]+)")
_SET_ASIDE = ".set-aside"
DISPOSABLE = "disposable"


def manifest_name(step: int) -> str:
    return f"{step:012}.manifest"


def _step_of(name: str) -> int:
    return int(re.split(r"[-.]", name)[0])


def read_manifest(store: Folder, step: int) -> bytes | None:
    """Return a step's manifest: None if it does not exist, and empty if it is a broken link."""
    name = manifest_name(step)
    for _ in range(2):  # The step may be saved again between the failed read and the listing.
        with contextlib.suppress(FileNotFoundError):
            return store.get(name)
        if name not in store.names():
            return None
    return b""


def intact_manifest(store: Folder, step: int) -> Manifest | None:
    """Return a step's manifest, or None if it is gone or damaged."""
    with contextlib.suppress(CorruptError, FileNotFoundError):
        return decode(store.get(manifest_name(step)), step)
    return None


@contextlib.contextmanager
def storage_errors(store: Folder, doing: str) -> Iterator[None]:
    """Turn an OSError into a StorageError that says what we were `doing`, and where."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        failure = StorageError(f"could not {doing} in {quoted(store.root)}: {error}")
        failure.errno = error.errno
        raise failure from error


@contextlib.contextmanager
def scratch_folder(store: Folder, step: int) -> Iterator[str]:
    """Lend an empty folder for drafts. Only a save of `step` or later prunes it."""
    folder = new_folder_name(step)
    try:
        store.make(folder)
        yield folder
    finally:
        with contextlib.suppress(OSError):  # A later save clears it.
            store.remove_folder(folder)


class Catalog:
    """One listing of the checkpoint folder.

    Given the `previous` listing, it parses only the names that changed, so that a save does not get
    slower as checkpoints pile up.

    Attributes:
        steps: The steps that have a checkpoint, in ascending order. `manifests` is their set.
        abandoned: The other steps that have a manifest. See `find_abandoned`.
        folders: The data folders of each step, including those that failed saves left behind.
        set_aside: The data folders of checkpoints that were abandoned by restoring an earlier step.
        stand_ins: The names of the files that say for which due step a late save stands.
        others: The names that mean nothing to the catalog, such as those of scores.
    """

    def __init__(self, store: Folder, previous: Self | None = None) -> None:
        self.store = store
        with storage_errors(store, "list the checkpoints"):
            self.names: set[str] = set(store.names())
        self.manifests: set[int] = previous.manifests | previous.abandoned if previous else set()
        self.set_aside: set[str] = set(previous.set_aside) if previous else set()
        self.folders: dict[int, frozenset[str]] = dict(previous.folders) if previous else {}
        self.stand_ins: set[str] = set(previous.stand_ins) if previous else set()
        self.others: set[str] = set(previous.others) if previous else set()
        self._read: dict[int, Manifest | None] = {}
        added_or_removed = self.names ^ previous.names if previous else self.names
        for name in added_or_removed:
            if found := _MANIFEST.fullmatch(name):
                self.manifests ^= {int(found[1])}
            elif name.endswith(_SET_ASIDE):
                self.set_aside ^= {name.removesuffix(_SET_ASIDE)}
            elif found := FOLDER.fullmatch(name):
                step = int(found[1])
                if folders := self.folders.pop(step, frozenset()) ^ {name}:
                    self.folders[step] = folders
            elif _STAND_IN.fullmatch(name):
                self.stand_ins ^= {name}
            else:
                self.others ^= {name}
        same_branches = previous and previous.set_aside == self.set_aside
        self._current: set[int] = previous._current if previous and same_branches else set()
        with storage_errors(store, "list the checkpoints"):
            self.abandoned: set[int] = self.find_abandoned()
        self.manifests -= self.abandoned
        self.steps = sorted(self.manifests)

    def both_listed_and_set_aside(self) -> dict[int, Manifest]:
        """Return the manifests that are also there as a set-aside file, by step."""
        steps = {int(found[1]) for name in self.set_aside if (found := FOLDER.fullmatch(name))}
        both = {}
        for step in (steps & self.manifests) - self._current:
            if (manifest := self.manifest(step)) and manifest.folder in self.set_aside:
                both[step] = manifest
            elif manifest:
                self._current.add(step)  # Later listings need not read it again.
        return both

    def find_abandoned(self) -> set[int]:
        """Return the steps whose manifests belong to a branch that the run has left.

        A copy of the folder that was updated without deletions has such manifests. They count
        unless a checkpoint was committed after them, as a save may be killed before its commit.
        """
        if not (both := self.both_listed_and_set_aside()):
            return set()
        others = filter(None, map(self.manifest, self.manifests - both.keys()))
        latest = max(others, key=lambda manifest: manifest.time, default=None)
        if latest is None or all(manifest.time > latest.time for manifest in both.values()):
            return set()
        older = {step for step, manifest in both.items() if manifest.time <= latest.time}
        return older | {step for step in self.manifests - both.keys() if step > latest.step}

    def awaiting_manifests(self) -> list[str]:
        """Return the data folders after the newest checkpoint that no killed save left behind."""
        newest = max(self.manifests, default=-1)
        steps = [step for step in self.folders if step > newest and step not in self.abandoned]
        later = {folder for step in steps for folder in self.folders[step]} - self.set_aside
        found = [folder for folder in sorted(later) if not self.is_disposable(folder)]
        # A running job may have committed one of them since the listing.
        names = self.store.names() if found else []
        return [f for f in found if f in names and manifest_name(_step_of(f)) not in names]

    def has_set_aside(self, step: int) -> bool:
        return any(name.startswith(f"{step:012}-") for name in self.set_aside)

    def touch(self, name: str) -> None:
        """Make an empty file that survives a power cut."""
        self.store.put(name, [])
        self.store.sync("")

    def manifest(self, step: int) -> Manifest | None:
        """Read a step's manifest, or return None if it is gone or damaged."""
        if step not in self._read:
            self._read[step] = intact_manifest(self.store, step)
        return self._read[step]

    def digest(self, step: int) -> str | None:
        return manifest.digest if (manifest := self.manifest(step)) else None

    def mark_disposable(self, folder: str) -> None:
        """Give up a checkpoint's data, before its manifest is removed or replaced."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self.store.put(f"{folder}/{DISPOSABLE}", [])

    def is_disposable(self, folder: str) -> bool:
        """Return whether the folder has the mark, or holds nothing but temporary files."""
        try:
            names = self.store.names(folder)
        except NotADirectoryError:
            return False
        return DISPOSABLE in names or all(name.endswith(".draft") for name in names)

    def publish(
        self, manifest: Manifest, last_step: int | None, after_restore: bool, before_save: Self
    ) -> None:
        """Commit a checkpoint by writing its manifest.

        `last_step` is the step that this saver last saved or restored. The first save after a
        restore sets aside the later checkpoints that are in the listing `before_save`. Any other
        later checkpoint means that a second job writes here and may be pruning our files, so this
        raises.
        """
        store, step = self.store, manifest.step
        later = [other for other in self.steps if last_step is None or other > last_step]
        replaceable = before_save.manifests if after_restore else set()
        if unknown := [other for other in later if other not in replaceable]:
            raise self.conflict(f"checkpoint {unknown[-1]} is not from this one")
        was_set_aside = self.has_set_aside(last_step or 0)
        if was_set_aside and last_step not in self.steps and not after_restore:
            raise self.conflict(f"it has set aside checkpoint {last_step}")
        present = store.sizes(manifest.folder)
        for part, (sizes, _) in manifest.parts.items():
            for number, size in enumerate(sizes):
                if present.get(f"{manifest.folder}/{part}.{number}") != size:
                    raise self.conflict(f"{part} is gone (or the ranks do not share the folder)")
        self.put_aside([*later, *self.abandoned], manifest.folder)
        for other in self.abandoned:
            store.remove(manifest_name(other))
        if after_restore:  # A killed save may have set aside what the run now goes on from.
            for other, kept in self.both_listed_and_set_aside().items():
                if other not in later:
                    store.remove(kept.folder + _SET_ASIDE)
        if replace := step == last_step or step in later:
            # Another job may be replacing it too, so only this step's old data may be pruned.
            before_save.folders[step] = self.folders_of(step)
            for folder in before_save.folders[step] if step == last_step else ():
                self.mark_disposable(folder)
        encoded = manifest.encode()
        try:
            store.publish(manifest_name(step), encoded, via=manifest.folder, replace=replace)
        except FileExistsError:
            raise self.conflict(f"it has just saved step {step}") from None
        for other in later:
            if other != step:
                store.remove(manifest_name(other))

    def put_aside(self, steps: list[int], via: str) -> None:
        """Copy these steps' manifests to set-aside files, which keep their data from pruning."""
        # Newest first, so that a kill leaves none older than one that counts.
        for step in sorted(steps, reverse=True):
            with contextlib.suppress(FileNotFoundError):
                data = self.store.get(manifest_name(step))
                try:  # The data may not be here yet, if the folder is being copied.
                    folders = frozenset({decode(data, step).folder})
                except CorruptError:
                    folders = self.folders_of(step)
                for folder in folders:
                    self.store.publish(folder + _SET_ASIDE, data, via=via, replace=True)

    def stand_in(self, step: int, due: list[int], keep_every: int | None) -> None:
        """Record that `step` is saved in place of the `due` steps that `keep_every` would keep."""
        for other in due:
            if keep_every and not other % keep_every:
                self.touch(f"{step:012}.for-{other}")

    def conflict(self, evidence: str) -> Error:
        return Error(
            f"another job seems to be saving into {quoted(self.store.root)}: {evidence}. Nothing "
            "was saved. Stop one of the jobs, and restore."
        )

    def folders_of(self, step: int) -> frozenset[str]:
        """Return a checkpoint's data folder, or every candidate if its manifest is damaged."""
        folders = self.folders.get(step, frozenset()) - self.set_aside
        if len(folders) > 1 and (manifest := intact_manifest(self.store, step)):
            return frozenset({manifest.folder})
        return folders

    def expired(self, step: int, keep: int | None, keep_every: int | None) -> list[int]:
        """Return the steps up to `step` that neither `keep` nor `keep_every` keeps."""
        old = [other for other in self.steps if other <= step][: -keep if keep else 0]
        if not keep_every:
            return old
        late = {_step_of(n) for n in self.stand_ins if not int(n.split("-")[1]) % keep_every}
        return [other for other in old if other % keep_every and other not in late]

    def remove_manifests(self, steps: list[int]) -> set[str]:
        """Remove these checkpoints, and return the data folders that they leave."""
        given_up = {folder for step in steps for folder in self.folders_of(step)}
        for folder in given_up:
            with contextlib.suppress(OSError):  # A full disk must not prevent its own cure.
                self.mark_disposable(folder)
        for step in steps:
            self.store.remove(manifest_name(step))
        if steps:  # Otherwise a power cut could bring back a manifest whose data is deleted.
            self.store.sync("")
        return given_up

    def remove_unused(
        self, step: int, pruned: list[int], given_up: set[str], before_save: Self
    ) -> None:
        """Remove what `remove_manifests` and killed saves have left behind.

        A folder is removed only if it is in the listing `before_save` and its step is at most
        `step`. Any other folder may belong to a save that is still running.
        """
        kept = self.manifests.difference(pruned)
        for name in self.stand_ins:
            other = _step_of(name)
            if other <= step and other not in kept and not self.has_set_aside(other):
                self.store.remove(name)
        for other, folders in self.folders.items():
            if (len(folders) > 1 or other not in kept) and other <= step:
                used = self.folders_of(other) if other in kept else frozenset()
                listed = before_save.folders.get(other, frozenset())
                for folder in (folders & listed) - used - self.set_aside:
                    if folder in given_up or self.is_disposable(folder):
                        self.store.remove_folder(folder, last=DISPOSABLE)
