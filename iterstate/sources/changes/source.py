"""The base of the sources that read files."""

from typing import Any

from ...engine import RestoreRules, SavedStage, Stage
from .change import FileChange, find_change


class FileSource(Stage):
    """A source whose plan has an inventory. It writes `restore_place`, not `restore_from`."""

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        if change := find_change(self.node, self, saved, rules):
            self.follow_paths(change, saved, rules)
            self.go_on(change, saved, rules)
            change.record(rules)
        else:
            self.restore_place(saved, rules)

    def saved_folder(self, state: Any) -> str | None:
        """Return the common folder of the files, if the state has it."""
        return None

    def saved_samples(self, saved: SavedStage) -> dict[Any, str]:
        """Return the state's results of `File.sample`, by the name or the index of the file."""
        return {}

    def restore_place(self, saved: SavedStage, rules: RestoreRules) -> None:
        """Compare the data and restore, where `find_change` has left that to the source."""
        raise NotImplementedError

    def go_on(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        """Restore after files were added or removed."""
        self.node.position = change.new_position(saved.position, self.node.context.passes)

    def follow_paths(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        """Tell the stages downstream what became of the paths that they hold."""
