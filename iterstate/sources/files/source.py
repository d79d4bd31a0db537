"""The base of the sources that read a file set, and how they compare their data at a restore."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...engine import RestoreRules, SavedStage, Stage
from ...engine.edges import ROW_GROUP, Blocks, BlockSize
from ...engine.history import HISTORY
from ...errors import ChangedFileError, quoted
from ...store import remote
from ..changes.change import FileChange, find_change
from .file_set import FileSet, spaced


class FilePosition(NamedTuple):
    """Where a saved source stood: `used` elements after a cursor in one of its files."""

    file: int  # Its index in the saved listing.
    name: str | None  # None after the last file.
    sample: str = ""  # Its `File.sample`, if it was open.
    cursor: Any = None
    before: int = 0  # How many elements the file has before the cursor.
    used: int = 0


class DataCheck:
    """Compares the saved data of a source with the present data, during one restore.

    Each difference is refused, unless `allow` has "data". Then it becomes a warning.
    """

    def __init__(self, source: "FileSource", saved: SavedStage, rules: RestoreRules) -> None:
        self.listing, self.saved, self.rules = source.listing, saved, rules
        self.source_name = rules.name(source.node.recipe)
        self.identity = self.listing.identity  # After `compare_listing`, it has the state's names.
        self.has_other_listing = False  # Whether any name or size differs.
        self.has_other_order = False  # Whether the saved names are not the first ones.
        self.has_other_contents = False

    def compare_listing(self, saved_folder: str | None) -> None:
        data = self.saved.data
        self.identity = self.listing.named_as_in(data, saved_folder)
        if self.identity.digest_of_names(data["files"]) != data["_names"]:
            self.has_other_order = True
            self.note_shift()
        if changes := self.identity.changes(data):
            more = f"; and {len(changes) - 5} more" if len(changes) > 5 else ""
            self.has_other_listing = True
            self.accept("; ".join(changes[:5]) + more)

    def compare_samples(self, names: Sequence[Any], before: list[str], now: list[str]) -> None:
        """Compare the saved and the present digests of evenly spaced files, if there are both."""
        for name, old, new in zip(spaced(names), before, now, strict=False):
            if old != new:
                self.has_other_contents = True
                self.accept(f"the bytes of {quoted(name)} had the digest {old} and now have {new}")

    def is_resized(self) -> bool:
        """Say whether as many files as were saved now have another size between them."""
        return bool(sum(self.listing.sizes[: self.saved.data["files"]]) != self.saved.data["bytes"])

    def accept(self, difference: str) -> None:
        text = remote.redact(f"{self.source_name} has other data: {difference}")
        self.rules.accept_if_allowed("data", text, ChangedFileError)

    def add_to_warning(self, sentence: str) -> None:
        """Say what follows from the difference that was accepted last."""
        self.rules.outcome.warnings[-1] += f". {sentence}"

    def note_shift(self) -> None:
        """Tell the stages downstream that the old elements may be at new positions."""
        self.rules.outcome.shifted_sources += 1


class FileSource(Stage):
    """A source whose plan `FileSet.complete` has made.

    A restore compares the listing, finds the saved file by its name, and compares the contents.
    A subclass writes `saved_position` and `compare_contents`, and `seek` if it is not indexed.
    """

    def __init__(self, files: FileSet) -> None:
        self.files, self.listing = files, files.listing
        if files.is_remote and hasattr(self, "node"):  # One that builds an index has no node.
            self.node.context.run.has_connections = True

    def blocks(self, block: BlockSize) -> Blocks:
        return self.files.row_groups if block == ROW_GROUP else super().blocks(block)

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        if change := find_change(self.node, self, saved, rules):
            self.follow_paths(change, saved, rules)
            self.restore_after(change, saved, rules)
            change.record(rules)
        else:
            self.restore_place(saved, rules)

    def saved_folder(self, state: Any) -> str | None:
        """Return the common folder of the files, if the state has it."""
        return None

    def saved_samples(self, saved: SavedStage) -> dict[Any, str]:
        """Return the state's results of `File.sample`, by the name or the index of the file."""
        return {}

    def saved_position(self, saved: SavedStage) -> FilePosition | None:
        """Return where a state stood, or None if it had not begun or names no file."""
        return None

    def seek(self, index: int, at: FilePosition | None, check: DataCheck) -> None:
        """Go to `at` in the file that is now at `index`, or without `at` to that file's start."""
        starts = self.files.starts or ()
        start = starts[min(index, len(starts) - 1)]
        self.node.position = min(start + at.before + at.used, starts[index + 1]) if at else start

    def compare_contents(self, saved: SavedStage, check: DataCheck) -> None:
        """Compare whatever the state has besides the names and the sizes."""
        raise NotImplementedError

    def restore_place(self, saved: SavedStage, rules: RestoreRules) -> None:
        """Compare the data and restore, where `find_change` has left that to the source."""
        check = DataCheck(self, saved, rules)
        if HISTORY not in saved.data:  # An older order was compared when it entered the history.
            check.compare_listing(self.saved_folder(saved.state))
        if at := self.saved_position(saved):
            index, is_there = check.identity.find(at.file, at.name)
            self.seek(index, at if is_there else None, check)
        self.compare_contents(saved, check)

    def restore_after(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        """Restore after files were added or removed."""
        name = at.name if (at := self.saved_position(saved)) else None
        self.node.position = change.new_position(saved.position, self.node.context.passes, name)

    def follow_paths(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        """Tell the stages downstream what became of the paths that they hold."""
