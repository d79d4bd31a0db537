"""The settings and bookkeeping that a Saver shares with its saves, restores and loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..store.frames import Entry
from ..store.storage import Folder
from . import extras
from .folder.catalog import Catalog
from .folder.manifest import REPLICATED, extras_part, rank_part
from .items import inplace, mutable
from .items.collection import capture_item, kind_of
from .items.external import FileItem
from .items.ref import Ref
from .ranks import Ranks
from .records.history import History
from .records.journal import Journal
from .scores.scoring import Scoring


@dataclass
class SaverContext:
    """A Saver's arguments, and what it remembers of its own saves and restores."""

    store: Folder
    items: dict[str, Any]
    replicated: frozenset[str]
    ranks: Ranks
    keep: int | None
    keep_every: int | None
    storage_options: dict[str, Any] | None
    history: History = field(default_factory=History)
    scoring: Scoring = field(default_factory=Scoring)
    last_step: int | None = None  # The step of this folder that was last restored or saved.
    just_restored: bool = False  # There was a restore, and there has been no save since.
    found_only_step_zero: bool = False  # That restore looked for the newest step, and returned 0.
    restore_count: int = 0
    finishing_epoch: int | None = None  # Set from an epoch's last step until its on_epoch_end.
    stopped: bool = False  # `Saver.stop` was called, in this run or before the restored save.
    stop_is_saved: bool = False  # The checkpoint that was last saved or restored says so too.
    partly_loaded: bool = False  # A restore has loaded some items and not yet the others.
    unconfirmed_commit: tuple[int, str] | None = None  # The step and folder, if interrupted.
    put_off: list[int] = field(default_factory=list)  # The due steps that the next save stands for.
    read_too_far: set[str] = field(default_factory=set)  # Sources that are past unused elements.
    catalog: Catalog | None = None  # The last listing of the previous save, if that succeeded.

    def __post_init__(self) -> None:
        self.journal = Journal(self.items)
        self.filled = {n: item for n, item in self.items.items() if kind_of(item) in mutable.KINDS}
        self.nested = {name: mutable.find_nested(item) for name, item in self.filled.items()}

    def agree_on_stop(self, topic: str) -> bool:
        """Return whether any rank has stopped. If so, all now have."""
        if stopped := any(self.ranks.gather(topic, self.stopped)):
            self.stopped = True
        return stopped

    def locations(self) -> dict[str, str]:
        """Return where each item is stored: "rank", "replicated" or an external folder's name."""
        locations = {name: REPLICATED if name in self.replicated else "rank" for name in self.items}
        for number, (name, item) in enumerate(self.items.items()):
            if isinstance(item, FileItem):
                locations[name] = f"external-{number}"
        return locations

    def aliases(self, is_saving: bool = False) -> dict[str, inplace.Aliases]:
        """For each item that is filled in place, find the values that it shares with another."""
        kinds = ("object", "Ref") if is_saving else ("object",)  # A restore replaces a Ref's value.
        others = {name: x for name, x in self.items.items() if kind_of(x) in kinds}
        return inplace.find_aliases(self.filled, others, is_saving)

    def holds(self, value: Any) -> bool:
        """Return whether an item holds this object, or its memory."""
        others = {name: x for name, x in self.items.items() if kind_of(x) in ("object", "Ref")}
        return inplace.is_held(value, self.filled, others)

    def capture(self, copy: bool) -> dict[str, dict[str, Callable[[], Entry]]]:
        """Capture all that this rank writes, grouped by the part that will hold it."""
        own, blobs = rank_part(self.ranks.rank), dict[Any, Any]()
        aliases = self.aliases(is_saving=True)
        parts: dict[str, dict[str, Callable[[], Entry]]] = {own: {}}
        for name, item in self.items.items():
            if isinstance(item, Ref):
                item._check_for_lost_changes(name, self.holds)
        for name, location in self.locations().items():
            if location == "rank" or (location == REPLICATED and self.ranks.rank == 0):
                found = aliases.get(name), self.nested.get(name, [])
                captured = capture_item(name, self.items[name], copy, *found, blobs)
                parts.setdefault(own if location == "rank" else location, {})[name] = captured
        if entries := extras.capture(self.items, copy):
            parts[extras_part(self.ranks.rank)] = entries
        return parts
