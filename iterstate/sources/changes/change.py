"""Deciding how a source goes on after files were added or removed, alike in all lanes and ranks.

Where nothing downstream depends on the old positions, the source goes on by name in the present
list. Elsewhere the passes that have begun keep the old order, which goes into the history.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ...engine import Node, RestoreRules, SavedStage
from ...engine.history import HISTORY, HistoryChanged, Passes, Past
from ...errors import ChangedFileError, quoted
from ...store import remote
from ..files.file_set import FileSet
from ..files.identity import SavedFiles, folder_in, key_of
from .eras import Layout, departed_key, encode_departed, eras_from, history_key, returned_files
from .matching import Matching, consequences, differences, has_moved, match, present_name
from .places import Place, Places

_CANNOT_FOLLOW = (
    "That cannot be followed inside the function of an interleave, or in lanes that shard or "
    "shuffle the same files in different ways. Put the files back to resume"
)
_NEEDS_ALL_RANKS = (
    "Shards would overlap unless the restore knows where all of them stood. Load all ranks' "
    "states, with its.merge_states or a Saver that has a group"
)


def find_change(
    node: Node, source: Any, saved: SavedStage, rules: RestoreRules
) -> "FileChange | None":
    """Accept or refuse a change to the files of a `FileSource`, which runs in `node`.

    None means that the source has to compare its data by itself: the list is the same, or it is
    unknown, or files have other contents and the source may go on by name.
    """
    now, past, marker = node.recipe.plan.inventory, rules.past, saved.data.get(HISTORY)
    if past is None:
        return None
    old_key = key_of(saved.data, saved.settings)
    past.claimed.add(old_key)
    folder, context = source.saved_folder(saved.state), node.context
    is_alike = old_key == now.key  # Even so, the files may be others if they are in another folder.
    identity = old_key, now.key, context.branch, context.opened_as, is_alike and now.listing.folder
    if identity not in past.changes:
        if is_alike and not folder and (encoded := past.own_inventory(old_key)):
            folder = folder_in(encoded)
        is_same = is_alike and (context.opened_as or folder in (None, now.listing.folder))
        past.changes[identity] = None if is_same else _decide(node, source, saved, rules, past)
        if past.history != context.history:
            raise HistoryChanged
    change: FileChange | None = past.changes[identity]
    if is_alike and marker and not change:
        key = history_key(now, context)
        if key not in context.history and marker in past.history:
            past.history[key] = past.history[marker]  # It has become a source of a mix.
            raise HistoryChanged
    if not change and bool(marker) != (HISTORY in node.recipe.data):
        raise ChangedFileError(
            f"{rules.name(node.recipe)} has the files that another lane or rank has changed to. "
            "Put the files back to resume"
        )
    return change


def _decide(
    node: Node, source: Any, saved: SavedStage, rules: RestoreRules, past: Past
) -> "FileChange | None":
    now: FileSet = node.recipe.plan.inventory
    folder = source.saved_folder(saved.state)
    places = Places(saved, rules.all_ranks(), past.states())
    old = _saved_files(saved, folder, past)
    if old and (old.counts is not None) == now.has_counts:
        found = match(old, now)
        is_elsewhere = old.folder not in (None, found.folder)
        if is_elsewhere and not has_moved(source, found, places.all):
            found = match(old, now, may_have_moved=False)
        elif key_of(saved.data, saved.settings) == now.key:
            return None
        change = FileChange(node, source, found, places, rules)
        return change if change.decide() else None
    text = f"{rules.general_name(node.recipe)} has other data"
    if any(HISTORY in place.source.data for place in places.all):
        raise ChangedFileError(
            f"{text} or another way to read it, and an earlier change to its files has not taken "
            "full effect. Put it back to resume, and make the change in a later pass"
        )
    identity = now.listing.named_as_in(saved.data, folder)
    if identity.digest_of_names(saved.data["files"]) != saved.data["_names"]:
        rules.outcome.shifts.append((saved.data["files"], len(identity.names)))
        if old is None and places.all and not (places.are_alike() and places.can_go_on_by_name()):
            notes = identity.changes(saved.data)
            raise ChangedFileError(
                f"{text}: {remote.redact(notes[0])}. The state is from a release that did not "
                "record a long list of files, so it cannot follow that. Put the files back, "
                'restore and save, and then make the change with allow={"data"}'
            )
    return None


class FileChange:
    """One change to the files of a source, which all its lanes share."""

    def __init__(
        self, node: Node, source: Any, found: Matching, places: Places, rules: RestoreRules
    ) -> None:
        assert rules.past
        self.source, self.context, self.found = source, node.context, found
        self.places, self.rules, self.past = places, rules, rules.past
        self.old, self.now, self.folder = found.old, found.now, found.folder
        self.targets, self.gone = found.targets, found.gone
        self.altered, self.added = found.altered, found.added
        notes = remote.redact(differences(found))
        self.text = f"{rules.general_name(node.recipe)} has other data: {notes}"
        counts = self.old.counts
        self.old_counts = np.ones(len(self.targets), np.int64) if counts is None else counts
        markers = {place.source.data.get(HISTORY) for place in places.all} - {None}
        self.is_pending = bool(markers)  # Whether any copy is still in an older layout.
        self.eras = next((self.past.history.get(str(key), ()) for key in markers), ())
        self.joins: Passes = ()  # If the old order is kept, the first pass that has the new one.
        self.stop: int | None = None  # That of the holes, if there are any.
        self.position_at_join: int | None = None  # See `check_records_stay_dealt`.
        self.earliest = min((place.passes() for place in places.all), default=())
        departed = self.past.history.get(departed_key(self.context), ())
        self.departed = eras_from(departed, self.earliest)
        paths = self.now.listing.public_locations
        self.new_paths = {index: paths[self.now.places[index]] for index in self.added}
        # This pass must not come to a file before this one, as it had begun the last of them.
        self.floor = 1 + max(returned_files(self.departed, self.new_paths, self.folder), default=-1)
        self.shifts: list[Any] = []
        self.warning = ""

    # Deciding

    def decide(self) -> bool:
        """Choose the way to go on, or raise. Return False to leave it to the source."""
        targets, places = self.targets, self.places
        kept_places = np.array_equal(targets, np.arange(len(targets)))
        in_order = bool(np.all(np.diff(targets[targets >= 0]) > 0))
        self.check_altered_files()
        if kept_places and not self.added and not self.is_pending:
            return False
        self.rules.require("data", self.text, ChangedFileError)
        if self.found.unclear:
            name = present_name(self.found, self.found.unclear[0])
            self.refuse(f"The state cannot tell {name} from another file. Rename the new one")
        self.check_other_lanes()
        if not kept_places:
            self.shifts = [("moved", targets.tobytes())]
        elif any(place.shuffles for place in places.all):
            self.shifts = [("grown", len(self.now.places))]

        if places.are_alike() and places.has_all_shards():
            may_grow = kept_places and not self.floor and places.can_grow(self.saw_end())
            by_name = places.can_go_on_by_name() and self.can_pass_returned_files()
            if self.is_pending or not (in_order and (may_grow or by_name)):
                self.keep_order()
            else:
                self.note_departed()
            if self.joins or self.floor or not (self.altered and self.now.has_counts):
                self.warning = ". ".join([self.text, *consequences(self.found, self.joins)])
                return True
        elif self.is_pending or self.floor or not (kept_places or (in_order and not places.all)):
            self.refuse(_NEEDS_ALL_RANKS if places.are_alike() else _CANNOT_FOLLOW)
        self.rules.outcome.shifts += self.shifts
        return False

    def keep_order(self) -> None:
        """Add an era to the history, which lasts until the first pass that no copy has begun."""
        places, past, key = self.places, self.past, history_key(self.now, self.context)
        if places.are_paired() and not np.all(self.targets >= 0):
            self.refuse("That would misalign a zip downstream. Put the files back to resume")
        if not places.has_all_lanes() and not places.others:
            self.refuse(_NEEDS_ALL_RANKS)
        if places.has_lost_worker():
            self.refuse(
                "A worker was gone at the save, so its place is not known. Put the files back, "
                "restore and save, and then make the change"
            )
        if self.now.has_counts and (self.altered or self.is_only_a_rewrite()):
            self.refuse(
                "A file with other contents has no place in the order that is under way. Put it "
                "back, or give it another name, so that it counts as removed and added"
            )
        if key in past.history and not any(p.source.data.get(HISTORY) == key for p in places.all):
            self.refuse("Another lane has those files already. Put the files back to resume")
        if self.now.starts is None:
            self.check_records_stay_dealt()
        else:
            self.stop = places.stop_of_holes()
        self.joins = max(place.first_new_pass() for place in places.all)
        if self.floor:
            self.joins = max(self.joins, self.departed[-1][0])
        eras = eras_from(self.eras, self.earliest)
        layouts = [(end, Layout.decode(encoded, self.old_counts)) for end, encoded in eras]
        if not eras or eras[-1][0] < self.joins:
            layouts.append((self.joins, self.layout_in(None)))
        self.joins = layouts[-1][0]
        revised = [(end, x.after(self.targets, self.stop, self.old).encode()) for end, x in layouts]
        past.history[key] = tuple(revised)
        self.shifts.append(("kept", self.joins, *self.added))

    def files_read(self, place: Place) -> tuple[int, int]:
        """Return how many of the saved files a copy has finished, and how many it has begun."""
        if self.now.starts is None:
            counts: tuple[int, int] = self.source.files_read(place.source.state)
            return counts
        ends, position = np.cumsum(self.old_counts), place.source.position
        finished = int(np.searchsorted(ends, position, side="right"))
        return finished, int(np.searchsorted(ends - self.old_counts, position))

    def can_pass_returned_files(self) -> bool:
        """Return whether going on at `floor` leaves out nothing of the files that stayed."""
        stayed = np.flatnonzero((self.targets >= 0) & (self.targets < self.floor))
        return not len(stayed) or all(self.files_read(p)[0] > stayed[-1] for p in self.places.all)

    def note_departed(self) -> None:
        """Record that this pass has changed, and which of the files that it had begun are gone."""
        if copies := [place for place in self.places.all if place.has_begun()]:
            begun = max(self.files_read(place)[1] for place in copies)
            gone = encode_departed(self.old, self.folder, [i for i in self.gone if i < begun])
            era = max(place.first_new_pass() for place in copies), gone
            self.past.history[departed_key(self.context)] = (*self.departed, era)

    def check_altered_files(self) -> None:
        """Refuse other contents that would give other turns to shards that are out of step.

        An indexed reader, and a reader's last file, are left to the shard, which knows enough.
        """
        places, last = self.places, len(self.now.places) - 1
        if not self.altered or self.now.has_counts:
            return
        is_reader = self.now.starts is None
        if is_reader and self.targets[self.altered].min() == last:
            return
        if not places.are_alike():  # Any shard then has to find all others at its own place.
            self.rules.outcome.shifted_sources += is_reader
        elif any(places.shards()) if is_reader else places.deal_by_contents():
            self.rules.require("data", self.text, ChangedFileError)
            if not places.has_all_shards():
                self.refuse(_NEEDS_ALL_RANKS)
            if not is_reader:
                self.refuse(
                    "Shards that deal out what is read from the files stood at different places, "
                    "so they would overlap. Put the files back to resume, and add a new file"
                )
            self.check_records_stay_dealt()

    def is_only_a_rewrite(self) -> bool:
        return np.array_equal(self.targets, np.arange(len(self.now.places)))

    def saw_end(self) -> bool:
        """Return whether any copy of the source may have found the end of the old files."""
        if self.now.starts is None:
            return any(self.files_read(place)[0] >= len(self.targets) for place in self.places.all)
        return any(place.has_read(int(self.old_counts.sum())) for place in self.places.all)

    def check_records_stay_dealt(self) -> None:
        """Refuse to take a file out from between shards that deal its records.

        How many records it had is not known, so those behind it would count differently from
        those that have passed it. Shards that all stand inside it each begin a round after it.
        """
        uneven, copies = self.places.out_of_step(), self.places.all
        if not uneven or not (self.gone or self.altered):
            return
        if len({place.passes() for place in copies}) == 1:
            layout = self.layout_in(copies[0].passes())
            removed = layout.removed(self.targets)
            touched = np.append(removed | np.isin(layout.files, self.altered), False)
            files = [self.files_read(place)[0] for place in copies]
            if not touched[min(files) : max(files) + 1].any():
                return
            (_, shards), *others = uneven
            is_direct = not others and all(at == 1 for _, at in shards)
            if is_direct and np.append(removed, False)[min(files) : max(files) + 1].all():
                # Equal places have to have equal positions, for the checks of later restores.
                self.position_at_join = max(place.source.position for place in copies)
                return
        self.refuse(
            "Its shards deal out records and stood on different sides of such a file, so they "
            "would overlap. Put the files back to resume. Then make the change at another "
            'checkpoint, or pass over their records with on_error="skip" or a later filter'
        )

    def check_other_lanes(self) -> None:
        """Refuse a new file that another lane or rank had, as when each has a slice of a list."""
        added, seen = self.new_paths.values(), set()
        for other in (p.source for p in self.places.others + self.places.all if added):
            if other.kind != self.places.all[0].source.kind:
                continue
            identity = key_of(other.data, other.settings), self.source.saved_folder(other.state)
            if identity not in seen and (old := _saved_files(other, identity[1], self.past)):
                seen.add(identity)
                folder, labels = old.folder or self.folder, set(old.labels)
                if folder == (self.old.folder or self.folder) and old.labels == self.old.labels:
                    continue
                for path in added:
                    if path.startswith(folder) and old.label(path[len(folder) :]) in labels:
                        self.refuse(
                            f"Another lane or rank had {quoted(path)}, so its records would be "
                            "lost or repeated. Leave each file with the lane or rank that had it"
                        )

    def refuse(self, why: str) -> NoReturn:
        raise ChangedFileError(remote.redact(f"{self.text}. {why}"))

    # Going on

    def record(self, rules: RestoreRules) -> None:
        rules.outcome.altered = True
        rules.outcome.file_changes[self.warning] = None
        rules.outcome.shifts += self.shifts

    def layout_in(self, passes: Passes | None) -> Layout:
        """Return the order of a pass as it was before this change."""
        if passes and (eras := eras_from(self.eras, passes)):
            return Layout.decode(eras[0][1], self.old_counts)
        return Layout(np.arange(len(self.targets)), self.old_counts)

    def new_file(self, index: int, passes: Passes, name: str | None = None) -> tuple[int, bool]:
        """Return the place of a file of the saved order, or of the next, and whether it is left."""
        if self.joins:
            removed = np.append(self.layout_in(passes).removed(self.targets), True)
            return int(np.sum(~removed[:index])), not removed[index]
        if index < len(self.targets) and self.targets[index] >= 0:
            return int(self.targets[index]), True
        if len(self.gone) == len(self.targets):  # No place is left that new files could lie behind.
            return self.floor, False
        found, later = int(self.targets[:index].max(initial=-1)) + 1, self.targets[index:]
        stop = later[later >= 0].min(initial=len(self.now.places))
        paths, places = self.now.listing.public_locations, self.now.places
        while name and found < stop and paths[places[found]] < self.folder + name:
            found += 1  # A new file that sorts before the one that is gone has been passed too.
        return max(found, self.floor), False

    def new_position(self, position: int, passes: Passes, name: str | None = None) -> int:
        """Return where an indexed source stands. `name` is that of the last element's file."""
        assert self.now.starts is not None
        least = 0 if self.joins else self.now.starts[self.floor]
        if not position or self.stop is not None:
            return max(position, least)
        layout = self.layout_in(passes)
        starts = np.cumsum(layout.counts) - layout.counts
        if self.joins:
            passed = np.clip(position - starts, 0, layout.counts)
            return position - int(passed[layout.removed(self.targets)].sum())
        index = int(np.searchsorted(starts, position)) - 1
        found, is_there = self.new_file(index, passes, name)
        inside = position - int(starts[index]) if is_there else 0
        return max(self.now.starts[found] + inside, least)

    @functools.cached_property
    def is_gone(self) -> Callable[[str], bool | None]:
        """A test of a saved name. It gives None for one that was not among the files."""
        pairs = sorted(zip((self.targets < 0).tolist(), self.old.labels, strict=True), reverse=True)
        verdicts: dict[Any, bool] = {label: gone for gone, label in pairs}
        return lambda name: verdicts.get(self.old.label(name))


def _saved_files(saved: SavedStage, folder: str | None, past: Past) -> SavedFiles | None:
    if encoded := past.inventory(key_of(saved.data, saved.settings)):
        old = SavedFiles.decode(encoded)
        return old._replace(folder=folder or old.folder)
    return SavedFiles.from_sizes(saved.data["_sizes"], folder) if "_sizes" in saved.data else None
