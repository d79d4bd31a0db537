"""The paths of files."""

from typing import Any

from ..core.draws import Positions
from ..core.errors import ChangedFileError
from ..core.node import Node
from ..core.restore import Rules, Saved
from ..core.stage import Block, Indexed
from .file import samples
from .listing import Listing, Paths


def plan(paths: Paths, storage_options: dict[str, Any] | None) -> Node:
    listing = Listing(paths, storage_options)
    node = Node("files", Files, options={"paths": listing.shown}, data=listing.identity())
    node.payload, node.length, node.indexed = listing, len(listing.paths), True
    node.probe = lambda: [listing.paths, samples(listing, 256)]
    return node


def check_listing(node: Node, listing: Listing, saved: Saved, rules: Rules) -> None:
    rules.findings.shifts += listing.digest_of_names(saved.data["files"]) != saved.data["_names"]
    if changes := listing.changes(saved.data, node.data):
        more = f"; and {len(changes) - 5} more" if len(changes) > 5 else ""
        text = f"{rules.name(node)} has other data: {'; '.join(changes[:5])}{more}"
        rules.tolerate("data", text, ChangedFileError)


class Files(Indexed):
    """The state has the common folder. That is not compared: it lets stored paths follow a move."""

    def setup(self) -> None:
        listing = self.node.payload
        path, name = listing.paths[0], listing.names[0]
        self.folder = path.removesuffix(name) if path.endswith(name) else None

    def fetch(self, positions: Positions) -> Block:
        listing, indices = self.node.payload, positions.tolist()
        for index in indices:  # So a reader can tell if the file has changed since it was listed.
            self.context.files.setdefault(listing.locations[index], (listing.sizes[index], None))
        return [listing.paths[index] for index in indices]

    def save(self) -> Any:
        return self.folder, self.node.payload.names[self.position - 1] if self.position else None

    def resume(self, saved: Saved, rules: Rules) -> None:
        listing, (folder, last) = self.node.payload, saved.state
        check_listing(self.node, listing, saved, rules)
        if last is not None and listing.names[self.position - 1 : self.position] != [last]:
            self.position = listing.place_of(last) + (last in listing.names)
        if folder not in (self.folder, None):
            moves = zip(listing.names, listing.paths, strict=True)
            rules.findings.moves.update((folder + name, path) for name, path in moves)
