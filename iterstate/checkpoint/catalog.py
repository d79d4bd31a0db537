"""Which checkpoints a folder holds, and the steps that change that: publish, set aside, prune.

A checkpoint exists once its manifest does. Its data is in a folder whose name no other save uses.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterator

from ..errors import CorruptError, Error, StorageError, quoted
from ..store.storage import Folder
from .manifest import FOLDER, Manifest, decode

log = logging.getLogger("iterstate")

_MANIFEST = re.compile(r"([0-9]{12}|[1-9][0-9]{12,})\.manifest")
_ASIDE = ".set-aside"


def new_folder(step: int) -> str:
    return f"{step:012}-{os.urandom(6).hex()}"


def manifest_name(step: int) -> str:
    return f"{step:012}.manifest"


def read_manifest(store: Folder, step: int) -> bytes | None:
    """The bytes of a step's manifest. None if it is gone, and empty if it is a link to nothing."""
    name = manifest_name(step)
    with contextlib.suppress(FileNotFoundError):
        return store.get(name)
    if name not in store.names():
        return None
    try:
        return store.get(name)  # It may have been saved again since the first try.
    except FileNotFoundError:
        return b"" if name in store.names() else None


@contextlib.contextmanager
def explained(store: Folder, doing: str) -> Iterator[None]:
    """Say what a failure of the storage interrupted."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        failure = StorageError(f"could not {doing} in {quoted(store.root)}: {error}")
        failure.errno = error.errno
        raise failure from error


class Catalog:
    """One listing of the folder. Only the names that `previous` did not see are parsed."""

    def __init__(self, store: Folder, previous: "Catalog | None" = None) -> None:
        self.store = store
        with explained(store, "list the checkpoints"):
            self.names: set[str] = set(store.names())
        self.manifests: set[int] = set(previous.manifests) if previous else set()
        self.aside: set[str] = set(previous.aside) if previous else set()
        self.folders: dict[int, frozenset[str]] = dict(previous.folders) if previous else {}
        for name in self.names ^ previous.names if previous else self.names:  # It came or went.
            if found := _MANIFEST.fullmatch(name):
                self.manifests ^= {int(found[1])}
            elif name.endswith(_ASIDE):
                self.aside ^= {name.removesuffix(_ASIDE)}
            elif found := FOLDER.fullmatch(name):
                step = int(found[1])
                if folders := self.folders.pop(step, frozenset()) ^ {name}:
                    self.folders[step] = folders
        self.steps = sorted(self.manifests)

    def publish(
        self, manifest: Manifest, base: int | None, takes_over: bool, earlier: "Catalog"
    ) -> None:
        """Commit a checkpoint that follows step `base`.

        The first save after a restore `takes_over`: it sets aside the later checkpoints that were
        there `earlier`, before it began. Any other means that a second job writes here, and may be
        pruning what this save has written. So this one gives way.
        """
        store, step = self.store, manifest.step
        later = [other for other in self.steps if base is None or other > base]
        if unknown := [
            other for other in later if not takes_over or other not in earlier.manifests
        ]:
            raise self.conflict(f"checkpoint {unknown[-1]} is not from this one")
        taken = any(folder.startswith(f"{base or 0:012}-") for folder in self.aside)
        if taken and base not in self.steps and not takes_over:
            raise self.conflict(f"it has set aside checkpoint {base}")
        present = store.sizes(manifest.folder)
        for part, (sizes, _) in manifest.parts.items():
            for number, size in enumerate(sizes):
                if present.get(f"{manifest.folder}/{part}.{number}") != size:
                    raise self.conflict(f"{part} is gone (or the ranks do not share the folder)")
        for other in later:
            with contextlib.suppress(FileNotFoundError):
                data = store.get(manifest_name(other))
                for folder in self.folders_of(other):
                    store.publish(folder + _ASIDE, data, via=manifest.folder, replace=True)
        if replace := step == base or step in later:
            # Another job may be replacing it too, so of this step only the old data is a leftover.
            earlier.folders[step] = self.folders_of(step)
        try:
            store.publish(
                manifest_name(step), manifest.encode(), via=manifest.folder, replace=replace
            )
        except FileExistsError:
            raise self.conflict(f"it has just saved step {step}") from None
        for other in later:  # The newest goes last: until then, a restore gives the old run whole.
            if other != step:
                store.remove(manifest_name(other))

    def conflict(self, evidence: str) -> Error:
        return Error(
            f"another job seems to be saving into {quoted(self.store.root)}: {evidence}. Nothing "
            "was saved. Stop one of the jobs, and restore."
        )

    def folders_of(self, step: int) -> frozenset[str]:
        """The folder of a checkpoint; all that may be its own if the manifest is damaged."""
        folders = self.folders.get(step, frozenset()) - self.aside
        if len(folders) > 1:
            with contextlib.suppress(CorruptError, FileNotFoundError):
                return frozenset({decode(self.store.get(manifest_name(step)), step).folder})
        return folders

    def prune(
        self, step: int, keep: int | None, keep_every: int | None, earlier: "Catalog"
    ) -> None:
        """Remove old checkpoints, and what killed saves left.

        Only folders that were there `earlier`, before this save began, can be leftovers; and only
        up to this step. Any other may belong to a save that is still going on.
        """
        steps = [other for other in self.steps if other <= step]
        old = [s for s in steps[: -keep if keep else 0] if not keep_every or s % keep_every]
        for other in old:
            self.store.remove(manifest_name(other))
        if old:  # No manifest may come back, after a power cut, to data that is gone.
            self.store.settle("")
        kept = self.manifests.difference(old)
        for other, folders in self.folders.items():
            if (len(folders) > 1 or other not in kept) and other <= step:
                used = self.folders_of(other) if other in kept else frozenset()
                for folder in (folders - used - self.aside) & earlier.folders.get(other, set()):
                    self.store.remove_folder(folder)
