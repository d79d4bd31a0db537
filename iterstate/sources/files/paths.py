"""The paths of files."""

import contextlib
import functools
import os
from typing import Any

from ...engine import Plan, Recipe, RestoreRules, SavedStage
from ...engine.blocks import Block, Positions
from ...engine.stage import IndexedSource
from ...errors import ChangedFileError, quoted
from ...store import remote
from ..changes.change import FileChange
from ..changes.held_paths import removal_test
from ..changes.inventory import with_inventory
from ..changes.source import FileSource
from ..tracers import PathTracer
from .file import samples, spaced
from .listing import LISTED, Listing, Paths, list_files, path_key, working_folder

SAMPLED_FILES = 16


def check_listing(
    recipe: Recipe, listing: Listing, saved: SavedStage, folder: str | None, rules: RestoreRules
) -> Listing:
    """Compare a listing with the saved one, and return it with the names that the state uses."""
    listing = listing.named_as_in(saved.data, folder)
    first_names = listing.digest_of_names(saved.data["files"])
    rules.report.shifted_sources += first_names != saved.data["_names"]
    if changes := listing.changes(saved.data):
        more = f"; and {len(changes) - 5} more" if len(changes) > 5 else ""
        text = f"{rules.name(recipe)} has other data: {'; '.join(changes[:5])}{more}"
        rules.accept_if_allowed("data", remote.redact(text), ChangedFileError)
    return listing


def check_bytes(
    recipe: Recipe, names: list[str], before: list[str], now: list[str], rules: RestoreRules
) -> None:
    """Compare the saved and the present digests of evenly spaced files, if there are both."""
    for name, old, new in zip(spaced(names, SAMPLED_FILES), before, now, strict=False):
        if old != new:
            text = f"the bytes of {quoted(name)} had the digest {old} and now have {new}"
            text = f"{rules.name(recipe)} has other data: {text}"
            rules.accept_if_allowed("data", text, ChangedFileError)


class Files(FileSource, IndexedSource):
    """The state is the common folder, the last name given, and digests of a few local files.

    The folder is not compared: it lets stored paths follow a move. The digests are not in the
    plan's data, which is part of a disk cache's key.
    """

    tracer = PathTracer

    @classmethod
    def plan(cls, _: None, paths: Paths, storage_options: dict[str, Any] | None) -> Plan:
        listing = list_files(paths, storage_options)
        digests = []
        if not any(map(remote.is_url, spaced(listing.locations, SAMPLED_FILES))):
            with contextlib.suppress(OSError):  # The pipeline may never open that file.
                digests = samples(listing, SAMPLED_FILES)
        plan = Plan("files", {}, {"paths": listing.shown}, listing.identity, (listing, digests))
        plan = plan._replace(length=len(listing.paths), indexed=True, redacted=listing.redacted)
        return with_inventory(plan, listing, range(len(listing.paths) + 1))

    def __init__(self, _: None, listing: Listing, digests: list[str]) -> None:
        self.listing, self.digests, self.seen_files = listing, digests, self.node.context.seen_files
        path, name = self.listing.public_paths[0], self.listing.names[0]
        self.folder = path.removesuffix(name) if path.endswith(name) else None
        self.listed = self.seen_files.setdefault(LISTED, {})
        if listing.options and path_key(listing.paths[0]) not in self.listed:
            self.listed.update(listing.by_path)  # A cache downstream gives paths in its place.

    def read_at(self, positions: Positions) -> Block:
        listing, indices = self.listing, positions.tolist()
        for index in indices:  # So a reader can tell if the file has changed since it was listed.
            self.seen_files.setdefault(listing.locations[index], (listing.sizes[index], None))
            self.listed[path_key(listing.paths[index])] = listing, index
        # After a change of the working folder, a relative path would name another file.
        paths = listing.paths if working_folder() == listing.working_folder else listing.locations
        return [listing.as_given(paths[index]) for index in indices]

    def save(self) -> Any:
        position = self.node.position
        return self.folder, self.listing.names[position - 1] if position else None, *self.digests

    def data_fingerprint(self) -> Any:
        return [self.listing.public_paths, samples(self.listing, 256)]

    def saved_folder(self, state: Any) -> str | None:
        if (folder := state[0]) is None or remote.is_url(folder):
            return folder  # type: ignore[no-any-return]
        return os.path.join(_absolute(self.listing, folder), "")

    def saved_samples(self, saved: SavedStage) -> dict[Any, str]:
        indices = spaced(range(saved.data["files"]), SAMPLED_FILES)
        return dict(zip(indices, saved.state[2:], strict=False))

    def go_on(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        passes, last = self.node.context.passes, saved.state[1]
        self.node.position = change.new_position(saved.position, passes, last)

    def follow_paths(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        listing, folder, report = self.listing, saved.state[0], rules.report
        self.listed.update(listing.by_path)
        if change.gone and (absolute := self.saved_folder(saved.state) or change.old.folder):
            report.removal_test = removal_test
            report.removed_paths.append(functools.partial(_is_gone, listing, absolute, change))
        if change.warning not in report.file_changes:  # Each lane would find the same.
            if folder is not None:
                names = zip(change.now.names_below(change.folder), listing.paths, strict=True)
                moves = ((folder + name, path) for name, path in names if name is not None)
                report.moved_files.update(
                    (old, listing.as_given(new)) for old, new in moves if old != new
                )
            report.moved_files.update((public, path) for path, public in listing.redacted.items())

    def restore_place(self, saved: SavedStage, rules: RestoreRules) -> None:
        folder, last, *digests = saved.state  # Format 1 has no digests.
        absolute, position = self.saved_folder(saved.state), self.node.position
        listing = check_listing(self.node.recipe, self.listing, saved, absolute, rules)
        if not listing.changes(saved.data):
            check_bytes(self.node.recipe, listing.names, digests, self.digests, rules)
        if last is not None and listing.names[position - 1 : position] != [last]:
            self.node.position = listing.place_of(last) + (last in listing.names)
        self.listed.update(self.listing.by_path)  # Stages downstream may hold any of the paths.
        if folder not in (self.folder, None):
            moves = zip(listing.names, map(listing.as_given, listing.paths), strict=True)
            rules.report.moved_files.update((folder + name, path) for name, path in moves)
        rules.report.moved_files.update((public, path) for path, public in listing.redacted.items())


def _absolute(listing: Listing, path: str) -> str:
    return os.path.normpath(os.path.join(listing.working_folder or "", path))


def _is_gone(listing: Listing, folder: str, change: FileChange, path: str) -> bool | None:
    path = path if remote.is_url(path) else _absolute(listing, path)
    return change.is_gone(path[len(folder) :]) if path.startswith(folder) else None
