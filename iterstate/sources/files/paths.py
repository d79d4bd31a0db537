"""The paths of files."""

import contextlib
import functools
import os
from typing import Any

from ...engine import Plan, RestoreRules, Role, SavedStage
from ...engine.blocks import Block, Positions
from ...engine.stage import IndexedSource
from ...store import remote
from ..changes.change import FileChange
from .file_set import FileSet, spaced
from .hub import COMMITS
from .listing import LISTED, Listing, Paths, list_files, path_key, working_folder
from .next_files import NEXT_FILES, NextFiles
from .source import DataCheck, FilePosition, FileSource

_BYTES_AHEAD = 2 << 20  # About so much of a remote file is fetched before its reader opens it.


class Files(FileSource, IndexedSource):
    """The state is the common folder, the last name given, and digests of a few local files.

    The folder is not compared: it lets stored paths follow a move. The digests are not in the
    plan's data, which is part of a disk cache's key.
    """

    @classmethod
    def plan(cls, _: None, paths: Paths, storage_options: dict[str, Any] | None) -> Plan:
        listing = list_files(paths, storage_options)
        files, digests = FileSet(listing, range(len(listing.paths) + 1)), []
        if not any(map(remote.is_url, spaced(listing.locations))):
            with contextlib.suppress(OSError):  # The pipeline may never open that file.
                digests = files.samples()
        plan = Plan(
            "files", redacted=listing.redacted, element_bytes=_BYTES_AHEAD * files.is_remote
        )
        return files.complete(plan, digests)

    def __init__(self, _: None, files: FileSet, digests: list[str]) -> None:
        super().__init__(files)
        self.digests, self.seen_files = digests, self.node.context.seen_files
        listing = files.listing
        path, name = listing.public_paths[0], listing.names[0]
        self.folder = path.removesuffix(name) if path.endswith(name) else None
        self.listed = self.seen_files.setdefault(LISTED, {})
        if listing.commits:
            self.seen_files.setdefault(COMMITS, {}).update(listing.commits)
        if (listing.options or listing.cache) and path_key(listing.paths[0]) not in self.listed:
            self.listed.update(listing.by_path)  # A cache downstream gives paths in its place.
        self.next_files = NextFiles(files, self.seen_files, True) if files.is_remote else None

    def expect(self, positions: Positions) -> None:
        if self.next_files:
            self.next_files.places += positions.tolist()

    def close(self) -> None:
        if self.next_files:
            self.next_files.close()

    def read_at(self, positions: Positions) -> Block:
        listing, indices = self.listing, positions.tolist()
        for index in indices:  # So a reader can tell if the file has changed since it was listed.
            self.seen_files.setdefault(listing.locations[index], (listing.sizes[index], None))
            self.listed[path_key(listing.paths[index])] = listing, index
            if self.next_files:
                self.seen_files.setdefault(NEXT_FILES, {})[listing.locations[index]] = (
                    self.next_files
                )
                self.next_files.pass_over(index)
        # After a change of the working folder, a relative path would name another file.
        paths = listing.paths if working_folder() == listing.working_folder else listing.locations
        return [listing.as_given(paths[index]) for index in indices]

    def save(self) -> Any:
        position = self.node.position
        return self.folder, self.listing.names[position - 1] if position else None, *self.digests

    def data_fingerprint(self) -> Any:
        return [self.listing.public_paths, self.files.samples(256)]

    def saved_folder(self, state: Any) -> str | None:
        if (folder := state[0]) is None or remote.is_url(folder):
            return folder  # type: ignore[no-any-return]
        return os.path.join(_absolute(self.listing, folder), "")

    def saved_samples(self, saved: SavedStage) -> dict[Any, str]:
        return dict(zip(spaced(range(saved.data["files"])), saved.state[2:], strict=False))

    def saved_position(self, saved: SavedStage) -> FilePosition | None:
        last = saved.state[1]
        return None if last is None else FilePosition(saved.position - 1, last, used=1)

    def follow_paths(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        listing, folder, report = self.listing, saved.state[0], rules.outcome
        self.listed.update(listing.by_path)
        if change.gone and (absolute := self.saved_folder(saved.state) or change.old.folder):
            report.removed_paths.append(functools.partial(_is_gone, listing, absolute, change))
        if change.warning not in report.file_changes:  # Each lane would find the same.
            if folder is not None:
                names = zip(change.now.names_below(change.folder), listing.paths, strict=True)
                moves = ((folder + name, path) for name, path in names if name is not None)
                report.moved_files.update(
                    (old, listing.as_given(new)) for old, new in moves if old != new
                )
            report.moved_files.update(_as_given_now(listing))

    def compare_contents(self, saved: SavedStage, check: DataCheck) -> None:
        """Compare the digests, and tell the stages downstream where the paths they hold are now."""
        (folder, _, *digests), listing, names = saved.state, self.listing, check.identity.names
        if not check.has_other_listing:
            check.compare_samples(names, digests, self.digests)
        self.listed.update(listing.by_path)
        moved_files = check.rules.outcome.moved_files
        if folder not in (self.folder, None):
            moves = zip(names, map(listing.as_given, listing.paths), strict=True)
            moved_files.update((folder + name, path) for name, path in moves)
        moved_files.update(_as_given_now(listing))


def _as_given_now(listing: Listing) -> dict[str, str]:
    """Map each stored URL to the one with its signature, its options and its cache."""
    pairs = zip(listing.public_paths, map(listing.as_given, listing.paths), strict=True)
    return {public: path for public, path in pairs if path != public or type(path) is not str}


def _absolute(listing: Listing, path: str) -> str:
    return os.path.normpath(os.path.join(listing.working_folder or "", path))


def _is_gone(listing: Listing, folder: str, change: FileChange, path: str) -> bool | None:
    path = path if remote.is_url(path) else _absolute(listing, path)
    return change.is_gone(path[len(folder) :]) if path.startswith(folder) else None


class _FilesRole(Role, kinds=["files"]):
    gives_paths = True
