"""What an iterator remembers of its sources' files, so that the files may change during a run.

A state has one inventory for each list of files. After a change it also has a history, which says
that the passes before a certain one still use an older layout of the files. All of that is the work
of sources/changes. The engine only carries the bytes, and calls three hooks.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from ..errors import ChangedFileError
from .saved import RemoteSnapshot, SavedStage, Snapshot

T = TypeVar("T")
Passes: TypeAlias = tuple[int, ...]  # See `Context.passes`.
Era: TypeAlias = tuple[Passes, bytes]  # The first pass that is not in it, and its layout.
History: TypeAlias = Mapping[str, tuple[Era, ...]]  # Each source's eras, the oldest first.

NO_HISTORY: History = {}

# While a source uses an older layout, its `data` has its key in the history under this name.
HISTORY = "_history"
# A key that starts with this marks a source that changed during a pass, with no older layout.
DEPARTED = "departed "


class _Hooks:
    """The engine's calls into sources/changes, which sets them when it is imported."""

    recipe_for_pass: Callable[..., Any]  # What runs in a node, in a pass that a history covers.
    check_aligned: Callable[..., None]  # Whether paired inputs have changed alike.
    removal_test: Callable[..., Callable[[Any], bool]]  # Whether a held element is a removed file.


hooks = _Hooks()


class HistoryChanged(Exception):
    """A source has added to the history, so the restore has to start over with new stages."""


class Past:
    """What the sources need to know of the saved run, through all attempts of one restore.

    `own` are the states that are being loaded. `states` gives those of all ranks, as far as it
    can, in the order of `RestoreRules.all_ranks`.
    """

    def __init__(self, own: list[Any], states: Callable[[], list[Any]]) -> None:
        self.own, self.states = own, states
        # The ranks' histories differ only in the eras that some have left behind.
        found = [item for state in own for item in state.get("history", {}).items()]
        self.history = dict(sorted(found, key=lambda item: len(item[1])))
        self.changes: dict[Any, Any] = {}  # So that the lanes work each one out only once.
        self.claimed: set[str] = set()  # The inventories of the sources that have been loaded.

    def until_settled(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except HistoryChanged:
                continue

    def inventory(self, key: str) -> bytes | None:
        """Return a saved inventory. Other ranks' states are read only if they are needed."""
        return self.own_inventory(key) or _inventory_in(self.states(), key)

    def own_inventory(self, key: str) -> bytes | None:
        return _inventory_in(self.own, key)

    def unclaimed(self, loaded: Snapshot) -> dict[str, bytes]:
        """Return the inventories of sources that are not running, as one that a mix has dropped."""
        if all(recipe is not None for recipe in _recipes(loaded)):
            return {}  # Any that are left belong to lanes that are now on other ranks.
        stored = (item for state in self.own for item in state.get("inventories", {}).items())
        return {key: encoded for key, encoded in stored if key not in self.claimed}


def _inventory_in(states: list[Any], key: str) -> bytes | None:
    return next(filter(None, (state.get("inventories", {}).get(key) for state in states)), None)


def from_epoch(history: History, epoch: int) -> History:
    """Return the part of a history that may matter in `epoch` or later."""
    return {key: eras for key, eras in history.items() if eras[-1][0] > (epoch,)}


def check_ends_with_epoch(history: History, epoch: int, shards: Iterable[tuple[int, int]]) -> None:
    """Raise if a shard needs an older layout in an epoch that another iterator will read."""
    later = [key for key in from_epoch(history, epoch + 1) if not key.startswith(DEPARTED)]
    if later and any(count > 1 for _, count in shards):
        raise ChangedFileError(
            "its files have changed, and another rank has begun a later epoch with the old ones. "
            "This rank's iterator for that epoch would not know of them, so the shards would "
            "overlap. Put the files back to resume, and change them where all are in one epoch"
        )


def saved_form(
    history: History, unclaimed: Mapping[str, bytes], snapshot: Snapshot, tree: SavedStage
) -> dict[str, Any]:
    """Return the fields that a state needs for its files."""
    keys = {stage.data.get(HISTORY) for stage in tree.walk()} if history else set()
    keys |= {key for key in history if key.startswith(DEPARTED)}
    inventories: dict[str, bytes] = {}
    for recipe in _recipes(snapshot):
        if recipe is None:
            inventories = {**unclaimed, **inventories}
        elif (one := recipe.plan.inventory) and one.is_stored and one.key not in inventories:
            inventories[one.key] = one.encoded
    found = {"inventories": inventories, "history": {k: v for k, v in history.items() if k in keys}}
    return {name: value for name, value in found.items() if value}


def _recipes(snapshot: Snapshot) -> Iterator[Any]:
    """Yield the recipe of each stage of a snapshot, and None for a part that is only a state."""
    if isinstance(snapshot, SavedStage):
        yield None
    elif isinstance(snapshot, RemoteSnapshot):
        yield from (*snapshot.recipe.walk(every_lane=True), None)
    else:
        yield snapshot[0]
        for one in snapshot[3:]:
            yield from _recipes(one)
