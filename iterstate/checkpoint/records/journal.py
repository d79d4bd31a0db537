"""The journal: a short record from which the elements of each step of `Saver.loop` follow.

A run that only reads on has one entry, however often it is resumed. Another is added when the loop
takes another source or count, or finds that its source has moved. An entry has these keys.

    number      Counts the entries from 1. A checkpoint's state includes all that it lists.
    step        The last step before the entry.
    item        The source of the steps from here on, or None if they cannot be replayed.
    count       How many elements each of those steps takes.
    as_list     Whether the loop gives them as a list.
    world_size  How many ranks there are.
    moves       For each rank, what happened to the item first. One list may stand for all ranks.

A move is one of these lists.

    ["skip", epoch, position]   It went forward in its stream.
    ["seek", epoch, position]   It stands where a new pipeline would, after reading that far.
    ["lost"]                    It went to a place that only a checkpoint can give.
    ["restore", allow]          A restore loaded it with a change, or at another world size.
    ["start"]                   It was not restored, so it may be another pipeline than before.

Each manifest holds the journal up to its save. If the loop adds an entry, it writes the journal to
the folder as a note before it gives the next step, so that a kill cannot hide the entry. A
manifest's journal has "unfinished" if `score` saved it in the middle of a step.
"""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ...engine.iterator import Iterator, PassInfo
from ...errors import StorageError
from ...store import frames
from ...store.storage import Folder
from ..folder.catalog import Catalog, scratch_folder, storage_errors
from ..folder.manifest import Manifest
from ..listener import Listener, Restored, SaveRequest
from ..ranks import Ranks

log = logging.getLogger("iterstate")

NOTE = "journal"

_MOST_ENTRIES = 200
_MOST_NOTES = 8  # Between two saves. The last one says that the steps after it are unknown.

Entry: TypeAlias = dict[str, Any]
Move: TypeAlias = list[Any]
# Where an item stands: its pass and its position. Reading on keeps the same PassInfo object, and
# loading a state makes a new one, so its identity tells a skip from a jump.
Mark: TypeAlias = tuple[PassInfo, int]

_NO_SOURCE: Entry = {"item": None, "count": 0, "as_list": False, "world_size": 0}


def iterator_of(item: Any) -> Iterator[Any] | None:
    """Return the iterator that an Iterator or a Loader reads. Other items cannot be replayed."""
    if isinstance(item, Iterator):
        return item
    inner = getattr(item, "_iterator", None) if hasattr(type(item), "_rest_of_epoch") else None
    return inner if isinstance(inner, Iterator) else None


class Journal(Listener):
    """A saver's journal. All ranks keep the same entries, and rank 0 stores them.

    Attributes:
        attempt: A random name for the time from one restore to the next.
        restored_from: The data folder of the checkpoint that this attempt began with.
        limits: The loop's `until`, `every_steps` and `epochs`, which bound how far it has come.
        step: The last step that the entries account for.
        marks: Where each item stood when it was last accounted for.
        moves: This rank's moves of each item that are in no entry yet.
        version: How often the entries or limits have changed in this attempt.
        noted_version: The version that the folder was last brought up to.
    """

    def __init__(self, items: Mapping[str, Any], store: Folder, ranks: Ranks) -> None:
        self.store, self.ranks = store, ranks
        self.items = {name: item for name, item in items.items() if iterator_of(item) is not None}
        self.begin_attempt(0, {}, None)

    def begin_attempt(self, step: int, stored: Mapping[str, Any], folder: str | None) -> None:
        """Go on from a stored journal, or from an empty one."""
        self.attempt, self.restored_from = os.urandom(6).hex(), folder
        self.entries: list[Entry] = list(stored.get("entries", ()))
        self.limits: dict[str, int | None] = stored.get("limits", {})
        self.step = step
        self.marks: dict[str, Mark] = {}
        self.moves: dict[str, list[Move]] = {}
        self.version = self.noted_version = 0
        self.notes_left = _MOST_NOTES
        self.has_stepped = self.has_saved = self.has_note = False

    def after_restore(self, restored: Restored) -> None:
        """Go on from a checkpoint's journal."""
        manifest, changes = restored.manifest, restored.changes
        marks, moves = self.marks, self.moves
        has_gone_on = self.has_stepped or self.has_saved or self.version
        is_same_restore = self.restored_from == manifest.folder and not has_gone_on
        self.begin_attempt(manifest.step, manifest.journal, manifest.folder)
        if is_same_restore:  # Several calls may each load some of the items.
            self.marks, self.moves = marks, moves
        for name in changes.keys() & self.items.keys():
            self.marks[name] = self.mark_of(name)
            differs = changes[name] or self.ranks.size != manifest.world_size
            self.moves[name] = [["restore", sorted(restored.allow)]] if differs else []

    def begin_step(self, step: int) -> None:
        self.step = step

    def mark_of(self, name: str) -> Mark:
        mark: Mark = self.items[name]._snapshot()[:2]
        return mark

    def find_moves(self, name: str | None) -> list[Move]:
        """Return how an item has moved on this rank, other than by the loop's own reads."""
        if name is None:
            return []
        info, position = now = self.mark_of(name)
        before = self.marks.get(name)
        if before is None or before[0] is not info or before[1] != position:
            moves = self.moves.setdefault(name, [])
            if before is None:
                moves.append(["start"])
            if before and before[0] is info and before[1] < position:
                moves.append(["skip", info.epoch, position])
            else:
                moves.append(["lost"] if info.altered else ["seek", info.epoch, position])
            self.marks[name] = now
        return list(self.moves.get(name, ()))

    def accept_reads(self, name: str | None) -> None:
        """Accept where the loop's own reads have taken its source."""
        self.marks = {} if name is None else {name: self.mark_of(name)}

    def skip_rest_of_epoch(self, name: str | None, epoch: int) -> None:
        """Record that the loop leaves an epoch without a step, as some rank has no elements."""
        if name is not None:
            self.moves.setdefault(name, []).append(["skip", epoch + 1, 0])
            self.accept_reads(name)

    def record(self, step: int, source: Entry, moves: Sequence[list[Move]]) -> None:
        """Account for all up to `step`. `source` has the item, count and form of the next steps."""
        if step != self.step:  # The script has counted steps itself.
            self.add(min(step, self.step), _NO_SOURCE, [])
            self.step = step
        self.add(step, source, moves)
        self.moves.pop(source["item"], None)

    def add(self, step: int, source: Entry, moves: Sequence[list[Move]]) -> None:
        """Add an entry, unless the latest one still holds."""
        source = _NO_SOURCE if source["item"] is None else source
        if any(moves) or source != self.source:
            moves = list(moves[:1] if all(own == moves[0] for own in moves) else moves)
            entry = {"number": last_number(self.entries) + 1, "step": step, "moves": moves or [[]]}
            self.entries = [*self.entries[1 - _MOST_ENTRIES :], entry | source]
            self.version += 1

    @property
    def source(self) -> Entry:
        """The item, count and form of the latest entry."""
        return {key: self.entries[-1][key] for key in _NO_SOURCE} if self.entries else _NO_SOURCE

    def source_at_save(self, step: int) -> Entry:
        """Return the latest source, unless the script saves a step that the loop did not make."""
        goes_on = step == self.step and self.source["item"] in self.items
        return self.source if goes_on else _NO_SOURCE

    def report(self, request: SaveRequest) -> list[Move]:
        return self.find_moves(self.source_at_save(request.step)["item"])

    def manifest_fields(self, request: SaveRequest, reports: list[Any]) -> dict[str, Any]:
        self.record(request.step, self.source_at_save(request.step), reports)
        self.marks = {name: self.mark_of(name) for name in self.items}
        self.moves, self.has_saved, self.notes_left = {}, True, _MOST_NOTES
        return {"journal": self.stored() | ({"unfinished": True} if request.is_mid_step else {})}

    def stored(self) -> dict[str, Any]:
        names = "entries", "limits", "attempt", "version"
        return {name: getattr(self, name) for name in names}

    def set_limits(self, limits: dict[str, int | None]) -> None:
        """Record what bounds the loop, by which `replay` refuses steps that it cannot have made."""
        if limits != self.limits and self.source["item"] is not None:
            self.limits = dict(limits)
            self.version += 1

    def keep_note(self) -> None:
        """Before a step, bring the folder up to date if it is not. All ranks agree on that."""
        if self.has_stepped and not (self.notes_left and self.version > self.noted_version):
            return
        was_written = self.ranks.run_on_rank_zero("loop notes", self.try_note)
        self.has_stepped = True
        self.has_note |= was_written is not False
        if was_written is None:
            self.notes_left = 0  # It is tried again after the next save.
        else:
            self.noted_version = self.version
            self.notes_left -= was_written

    def try_note(self) -> bool | None:
        """Call `update_note`, or return None if it fails. Only `replay` needs the note."""
        try:
            return self.update_note()
        except StorageError as error:
            log.warning("the loop goes on, but other processes cannot replay its steps: %s", error)
            with contextlib.suppress(OSError):
                self.store.remove(NOTE)
                self.store.put(NOTE, [])  # It needs no space, and makes `replay` refuse.
            return None

    def update_note(self) -> bool:
        """On rank 0, make the folder agree with the journal. Return whether a note was written."""
        with storage_errors(self.store, "write the journal"):
            catalog = Catalog(self.store)
            intact = next(filter(None, map(catalog.manifest, reversed(catalog.steps))), None)
            newest = intact.folder if intact else None
            attempt = intact.journal.get("attempt") if intact else None
            # After a rollback, the newest checkpoint is from the run that was left behind.
            went_back = newest != self.restored_from and attempt != self.attempt
            is_needed = went_back or self.version > self.noted_version
            if not is_needed or not (catalog.steps or self.has_saved):
                if NOTE in catalog.names:  # It tells of steps that are now made again.
                    self.store.remove(NOTE)
                return False
            note = self.stored() | {"newest": newest, "restored_from": self.restored_from}
            note["known_until"] = self.step + 1 if self.notes_left == 1 else None
            with scratch_folder(self.store, self.step + 1) as folder:  # A pending save spares it.
                self.store.publish(NOTE, frames.dumps("journal", note), via=folder, replace=True)
        return True

    def remove_note(self) -> None:
        """Tidy up, once the last step is in a committed checkpoint."""
        if self.has_note:
            with contextlib.suppress(OSError):  # A note that a checkpoint has passed is ignored.
                self.store.remove(NOTE)
            self.has_note = False


def last_number(entries: list[Entry]) -> int:
    return int(entries[-1]["number"]) if entries else 0


def entries_of(manifest: Manifest) -> list[Entry]:
    return list(manifest.journal.get("entries", ()))
