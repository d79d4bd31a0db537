"""Finding, from the journal alone, the way from a checkpoint to one of the loop's steps.

Up to the newest checkpoint, the manifests say what happened. After it the loop is taken to have
read straight on, unless the folder has a note that says otherwise.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..checkpoint.folder.catalog import Catalog, read_manifest
from ..checkpoint.folder.manifest import Manifest, decode
from ..checkpoint.records.journal import NOTE, Entry, Journal, Move, entries_of, last_number
from ..errors import CorruptError, Error, quoted
from ..store import frames
from ..store.storage import Folder

# A route has the journal's moves and two more: ["steps", how many, elements in each], and
# ["untracked"] for steps that the loop did not read from the item.
_UNTRACKED: Move = ["untracked"]
_NEW_PIPELINE = ("start", "restore", "untracked")  # After these, the stages or data may be others.
_FURTHEST = 1_000_000  # No step is replayed that lies further beyond the newest checkpoint.
_WHY_LOST = {
    "lost": "its source was put at a place that only a checkpoint can give, as by loading a "
    "changed state or skipping a failure",
    "untracked": "the steps before it were not all made by loop() on that item",
    "restore": "the run was changed or resized at a checkpoint that is gone",
}


class ReplayError(Error, ValueError):
    """What a step was given cannot be found out."""


class Route(NamedTuple):
    """How to get to just before a step."""

    base: Manifest | None  # The checkpoint to load first. Without one, the moves begin with a seek.
    moves: list[Move]
    keeps_pipeline: bool  # Whether the step had the pipeline that `base` was saved from.


class Timeline:
    """What a folder says of one step, at one moment.

    Attributes:
        entry: The journal's entry under which the step was made.
        later: The first checkpoint at or after the step, if there is one.
        is_own: Whether the journal is that of a saver which has made the step itself.
    """

    def __init__(self, store: Folder, step: int, name: str, own: Journal, saved: int) -> None:
        """`saved` is the step that the owner of the journal `own` last saved or restored."""
        self.store, self.step, self.name = store, step, name
        note = self.read_note()  # First, as a loop removes it only after a save that passes it.
        self.steps = Catalog(store).steps
        self.is_own = own.has_stepped and saved < step <= own.step
        self.later: Manifest | None = None
        self.epochs: int | None = None  # The loop's limit, if no checkpoint vouches for the step.
        if self.is_own:
            self.entries, self.steps = own.entries, [s for s in self.steps if s <= saved]
        else:
            self.entries = self.stored_entries(note, own)
        made_before = [entry for entry in self.entries if entry["step"] < step]
        if not made_before and self.entries and self.entries[0]["number"] > 1:
            raise self.refusal("so much has happened since that the journal has dropped it")
        if not made_before or made_before[-1]["item"] is None:
            raise self.refusal(
                "it was not made by loop() on an Iterator or an its.Loader, or release 1 made it"
            )
        self.entry = made_before[-1]
        if (source := self.entry["item"]) != name:
            raise self.refusal(f"the loop's source was {quoted(source)}")

    def refusal(self, why: str) -> ReplayError:
        return ReplayError(f"step {self.step} of {quoted(self.name)} cannot be replayed: {why}.")

    def read_note(self) -> dict[str, Any] | None:
        """Return the note, an empty dict if it is damaged, or None if there is none."""
        try:
            note: dict[str, Any] = frames.loads(self.store.get(NOTE))
        except FileNotFoundError:
            return None
        except CorruptError:
            return {}
        return note

    def manifests(self, steps: list[int]) -> Iterator[Manifest]:
        """Yield those of these checkpoints that are still there, and whose manifest is intact."""
        for step in steps:
            with contextlib.suppress(CorruptError):
                yield decode(read_manifest(self.store, step) or b"", step)

    def stored_entries(self, note: dict[str, Any] | None, own: Journal) -> list[Entry]:
        """Return the entries that cover the step, and set `later`."""
        if (newest := next(self.manifests(self.steps[::-1]), None)) is None:
            raise self.refusal(f"{quoted(self.store.root)} has no intact checkpoint")
        if self.step > max(own.step, newest.step) and own.attempt == newest.journal.get("attempt"):
            raise self.refusal(f"the run has not come so far. This saver is at step {own.step}")
        # A kill in the first save after a rollback leaves a checkpoint that the run then abandons.
        after = self.manifests([s for s in self.steps if s >= self.step])
        self.later = next((one for one in after if not _is_abandoned(one, newest)), None)
        if not self.later and (note == {} or newest.step != self.steps[-1]):
            raise self.refusal("the newest checkpoint, or the journal's note, is damaged or gone")
        journal = (self.later or newest).journal
        if note and _is_current(note, newest):
            has_saved_newest = note["attempt"] == newest.journal.get("attempt")
            if not has_saved_newest and note["restored_from"] != newest.folder:
                self.check_rollback(note, journal)
            elif not self.later:
                journal = note
        elif newest.stopped and not self.later:
            raise self.refusal(f"the run was stopped at step {newest.step}")
        if not self.later:
            self.check_reach(journal, newest.step)
        return list(journal.get("entries", ()))

    def check_rollback(self, note: Mapping[str, Any], journal: Mapping[str, Any]) -> None:
        """Refuse if a job has gone back without saving yet, and makes the step in another way."""
        folders = Catalog(self.store).folders.items()
        start = next((step for step, names in folders if note["restored_from"] in names), None)
        new, old = (
            [entry for entry in one.get("entries", ()) if entry["step"] < self.step]
            for one in (note, journal)
        )
        if start is None or (self.step > start and (new != old or note["known_until"] is not None)):
            raise self.refusal(
                "a job has gone back or branched and has not saved since, so the step may have "
                "been made in two ways. Ask again after its next save"
            )

    def check_reach(self, journal: Mapping[str, Any], newest: int) -> None:
        """Refuse a step beyond the newest checkpoint if the loop cannot have come that far."""
        limits = journal.get("limits", {})
        until, every_steps, self.epochs = map(limits.get, ("until", "every_steps", "epochs"))
        # A save in the background is committed before the next one begins.
        reach = [until, every_steps and (newest // every_steps + 2) * every_steps]
        if any(limit is not None and self.step > limit for limit in reach):
            raise self.refusal(f"the run has not come so far. Its newest checkpoint is {newest}")
        if self.step > newest + _FURTHEST:
            raise self.refusal(
                f"it is over {_FURTHEST:,} steps after the newest checkpoint, which is {newest}"
            )
        if (known := journal.get("known_until")) is not None and self.step > known:
            raise self.refusal(
                f"the source has moved too often since checkpoint {newest}. Ask again after the "
                "next save"
            )

    def bases(self) -> Iterator[Manifest]:
        """Yield the checkpoints before the step from which the journal goes on, newest first."""
        for base in self.manifests([step for step in self.steps[::-1] if step < self.step]):
            if _goes_on_from(base, self.entries):
                yield base

    def route(self, base: Manifest | None, rank: int) -> Route:
        """Return the way from a checkpoint, or from where the journal begins, to the step."""
        own = entries_of(base) if base else []
        rest = [e for e in self.entries if last_number(own) < e["number"] <= self.entry["number"]]
        at = base.step if base else rest[0]["step"]
        moves = self.between(at, own[-1] if own else None, rest, self.step - 1, rank)
        moves = moves if base else [_UNTRACKED, *moves]
        keeps_pipeline = not any(move[0] in _NEW_PIPELINE for move in moves)
        # Nothing before the last seek matters. A restore can be made again only as the first move.
        for index, (kind, *_) in reversed(list(enumerate(moves))):
            if kind == "seek":
                return Route(base if keeps_pipeline else None, moves[index:], keeps_pipeline)
            if kind in _WHY_LOST and (index or kind != "restore"):
                raise self.refusal(_WHY_LOST[kind])
        return Route(base, moves, keeps_pipeline)

    def onward(self, last: int, rank: int) -> list[Move] | None:
        """Return the moves from the step to `last`, or None if the pipeline may differ there."""
        rest = [entry for entry in self.entries if entry["number"] > self.entry["number"]]
        moves = self.between(self.step, self.entry, rest, last, rank)
        return None if any(move[0] in _NEW_PIPELINE for move in moves) else moves

    def is_unchanged_since(self, rank: int) -> bool:
        """Say whether the step's pipeline is the one that the journal ends with."""
        return self.onward(self.entries[-1]["step"] + 1, rank) is not None

    def between(
        self, step: int, entry: Entry | None, rest: list[Entry], last: int, rank: int
    ) -> list[Move]:
        """Return the moves from `step`, under `entry`, through the entries `rest`, to `last`."""
        moves: list[Move] = []
        for following in [*rest, None]:
            stop = following["step"] if following else last
            if stop > step:
                if entry and entry["item"] == self.name:
                    moves.append(["steps", stop - step, entry["count"]])
                else:
                    moves.append(_UNTRACKED)
            if following and following["item"] == self.name:
                by_rank = following["moves"]
                if len(by_rank) == 1:  # All ranks made the same moves.
                    moves += by_rank[0]
                elif rank < len(by_rank):
                    moves += by_rank[rank]
                else:  # The rank did not exist then.
                    moves.append(_UNTRACKED)
            elif following and entry and entry["item"] == self.name:
                moves.append(_UNTRACKED)
            step, entry = stop, following
        return moves


def _goes_on_from(manifest: Manifest, entries: list[Entry]) -> bool:
    """Say whether `entries` have a checkpoint's last entry, and after it only later steps."""
    own = entries_of(manifest)
    rest = [entry for entry in entries if entry["number"] > last_number(own)]
    is_joined = own[-1] in entries if own else not entries or entries[0]["number"] == 1
    return is_joined and all(entry["step"] >= manifest.step for entry in rest)


def _is_abandoned(manifest: Manifest, newest: Manifest) -> bool:
    """Say whether the newest checkpoint's journal contradicts that of an earlier one."""
    entries = entries_of(newest)
    if entries and entries[0]["number"] > 1 and entries[0]["step"] >= manifest.step:
        return False  # It has dropped the entries of that time.
    return manifest.step != newest.step and not _goes_on_from(manifest, entries)


def _is_current(note: Mapping[str, Any], newest: Manifest) -> bool:
    """Say whether a note knows more than the newest checkpoint."""
    if note["attempt"] == newest.journal.get("attempt"):
        return bool(note["version"] > newest.journal["version"])
    return bool(note["newest"] == newest.folder)
