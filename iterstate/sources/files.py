"""The paths of files."""

import os
from typing import Any

from ..engine.draws import Positions
from ..engine.recipe import Node
from ..engine.restore import Rules, Saved
from ..engine.stage import Block, Indexed
from ..errors import ChangedFileError
from ..store import remote
from .filesystem.file import samples
from .filesystem.listing import LISTED, Listing, Paths, list_files, path_key, working_folder


def plan(paths: Paths, storage_options: dict[str, Any] | None) -> Node:
    listing = list_files(paths, storage_options)
    node = Node("files", Files, options={"paths": listing.shown}, data=dict(listing.identity))
    node.payload, node.length, node.indexed = listing, len(listing.paths), True
    node.probe = lambda: [listing.public_paths, samples(listing, 256)]
    pairs = zip(listing.paths, listing.public_paths, strict=True)
    node.redacted = {path: public for path, public in pairs if path != public}
    return node


def check_listing(
    node: Node, listing: Listing, saved: Saved, folder: str | None, rules: Rules
) -> Listing:
    """Compare a listing with the saved one, and return it with the names that the state uses."""
    listing = listing.named_as_in(saved.data, folder)
    rules.findings.shifts += listing.digest_of_names(saved.data["files"]) != saved.data["_names"]
    if changes := listing.changes(saved.data):
        more = f"; and {len(changes) - 5} more" if len(changes) > 5 else ""
        text = f"{rules.name(node)} has other data: {'; '.join(changes[:5])}{more}"
        rules.tolerate("data", remote.redact(text), ChangedFileError)
    return listing


class Files(Indexed):
    """The state has the common folder. That is not compared: it lets stored paths follow a move."""

    def setup(self) -> None:
        self.listing: Listing = self.node.payload
        path, name = self.listing.public_paths[0], self.listing.names[0]
        self.folder = path.removesuffix(name) if path.endswith(name) else None
        self.listed = self.context.files.setdefault(LISTED, {})

    def fetch(self, positions: Positions) -> Block:
        listing, indices = self.listing, positions.tolist()
        for index in indices:  # So a reader can tell if the file has changed since it was listed.
            self.context.files.setdefault(listing.locations[index], (listing.sizes[index], None))
            self.listed[path_key(listing.paths[index])] = listing, index
        # After a change of the working folder, a relative path would name another file.
        paths = listing.paths if working_folder() == listing.working_folder else listing.locations
        return [paths[index] for index in indices]

    def save(self) -> Any:
        return self.folder, self.listing.names[self.position - 1] if self.position else None

    def resume(self, saved: Saved, rules: Rules) -> None:
        folder, last = saved.state
        absolute = folder
        if folder is not None and not remote.is_url(folder):
            absolute = os.path.join(self.listing.working_folder or "", folder)
            absolute = os.path.join(os.path.normpath(absolute), "")
        listing = check_listing(self.node, self.listing, saved, absolute, rules)
        if last is not None and listing.names[self.position - 1 : self.position] != [last]:
            self.position = listing.place_of(last) + (last in listing.names)
        self.listed.update(self.listing.by_path)  # Stages downstream may hold any of the paths.
        if folder not in (self.folder, None):
            moves = zip(listing.names, listing.paths, strict=True)
            rules.findings.moves.update((folder + name, path) for name, path in moves)
        if listing.public_paths != listing.paths:
            rules.findings.moves.update(zip(listing.public_paths, listing.paths, strict=True))
