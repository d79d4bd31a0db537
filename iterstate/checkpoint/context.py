"""What saving, restoring and the loop share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..store.frames import Entry
from ..store.storage import Folder
from . import inplace
from . import items as kinds
from .catalog import Catalog
from .items import External
from .manifest import REPLICATED, rank_part
from .ranks import Ranks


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
    ending: int | None = None  # The epoch whose last step is running, or whose end was restored.
    loading: bool = False  # A restore has loaded some items and not yet the others.
    unconfirmed: tuple[int, str] | None = None  # The step and folder of a commit that was cut off.
    catalog: Catalog | None = None  # The last listing of the previous save, if that succeeded.

    def homes(self) -> dict[str, str]:
        """Where each item is stored: in each rank's part, the replicated part, or a folder."""
        return {
            name: f"external-{number}"
            if isinstance(item, External)
            else REPLICATED
            if name in self.replicated
            else "rank"
            for number, (name, item) in enumerate(self.items.items())
        }

    def aliases(self) -> dict[str, inplace.Aliases]:
        """For each dict item, the places in it that hold what another place holds too."""
        by_kind = {name: kinds.kind_of(item) for name, item in self.items.items()}
        return inplace.find_aliases(
            {name: self.items[name] for name, kind in by_kind.items() if kind == "dict"},
            {name: self.items[name] for name, kind in by_kind.items() if kind in ("object", "Ref")},
        )

    def capture(self, copy: bool) -> dict[str, dict[str, Callable[[], Entry]]]:
        """The items that this rank writes, by part."""
        own, aliases, blobs = rank_part(self.ranks.rank), self.aliases(), dict[Any, Any]()
        parts: dict[str, dict[str, Callable[[], Entry]]] = {own: {}}
        for name, home in self.homes().items():
            if home == "rank" or (home == REPLICATED and self.ranks.rank == 0):
                captured = kinds.capture(name, self.items[name], copy, aliases.get(name), blobs)
                parts.setdefault(own if home == "rank" else home, {})[name] = captured
        return parts
