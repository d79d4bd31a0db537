"""A run's history: what has made it differ from a run that never stopped.

Every manifest holds the whole history up to its save, so pruning loses none of it. An event is a
dict with these keys, and a reader must accept kinds and keys that it does not know.

    number  Counts the run's events from 1. Those that one checkpoint has beyond the last number of
            an earlier checkpoint happened between the two.
    step    The last step that the event does not affect.
    kind    "change": a pipeline accepted a difference. It has `similar`, the count of like texts
                that it stands for besides its own.
            "left out": `only=` left an item as it was.
            "branch": the run began from the checkpoint of `step` in the folder `source`.
            "world size": the number of ranks went from `before` to `after`.
            "omitted": stands for all events up to its `number`, the last of them at its `step`.
    item    The item's name, or None if it concerns the whole run.
    text    A sentence for people.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from ...errors import quoted
from ...store.remote import redact
from ..folder.manifest import Event
from ..listener import Listener, Restored, SaveRequest

_MOST_EVENTS = 200
_MOST_CHANGES = 20  # Of one item at one restore.
_MOST_ALIKE = 2  # Of texts that differ only in their numbers, as those of ranks and lanes do.
_MOST_CHARACTERS = 600
_NAME_OR_NUMBER = re.compile(r"""("[^"]*"|'[^']*')|\d+""")


class History(Listener):
    """The events of a saver's run. Those of the latest restore are added at the next save."""

    def __init__(self, names: Iterable[str], world_size: int) -> None:
        self.names, self.world_size = list(names), world_size
        self.events: list[Event] = []
        self.step = 0  # That of the latest restore.
        self.changes: dict[str, list[str]] = {}  # What each item has accepted on this rank.
        self.in_step: set[str] = set()  # The items that were loaded, until a step is made.
        self.left_out: list[str] = []
        self.unsaved_from: str | None = None  # The restored checkpoint's folder, until a save.

    def after_load(self, restored: Restored) -> None:
        """Go on from a checkpoint's history."""
        manifest, changes, world_size = restored.manifest, restored.changes, self.world_size
        if self.unsaved_from != manifest.folder:  # Several calls may each load some of the items.
            self.changes, self.in_step = {}, set()
        self.events, self.step = list(manifest.history), manifest.step
        self.changes, self.unsaved_from = self.changes | changes, manifest.folder
        self.in_step |= changes.keys()
        self.left_out = [name for name in self.names if name not in self.in_step]
        if restored.is_branch:
            self.add("branch", None, f"branched from {quoted(restored.root)}", source=restored.root)
        if (before := manifest.world_size) != world_size:
            text = f"the world size was {before} and is now {world_size}"
            self.add("world size", None, text, before=before, after=world_size)

    def begin_step(self, step: int) -> None:
        self.in_step.clear()

    def report(self, request: SaveRequest) -> dict[str, list[str]]:
        """Return the texts that this rank has yet to tell the others, by item."""
        return {name: list(dict.fromkeys(texts)) for name, texts in self.changes.items() if texts}

    def manifest_fields(self, request: SaveRequest, reports: list[Any]) -> dict[str, Any]:
        for name in self.left_out:
            self.add("left out", name, "was not restored, because only= left it out")
        for name in dict.fromkeys(name for rank in reports for name in rank):
            texts = [text for rank in reports for text in rank.get(name, ())]
            for text, similar in _condensed(texts):
                self.add("change", name, text, similar=similar)
        for texts in self.changes.values():
            texts.clear()  # The lists are kept, as a Switch loads a pipeline once that is added.
        self.left_out, self.unsaved_from = [], None
        return {"history": list(self.events)}

    def add(self, kind: str, item: str | None, text: str, **details: Any) -> None:
        text = redact(text)
        if len(text) > _MOST_CHARACTERS:
            text = text[:_MOST_CHARACTERS] + "..."
        number = self.events[-1]["number"] + 1 if self.events else 1
        event = {"number": number, "step": self.step, "kind": kind, "item": item, "text": text}
        self.events.append(event | details)
        if len(self.events) > _MOST_EVENTS:
            last, *kept = self.events[-_MOST_EVENTS:]
            text = f"the first {last['number']} events, up to this step, are not kept"
            omitted = {"kind": "omitted", "item": None, "text": text}
            self.events = [{"number": last["number"], "step": last["step"]} | omitted, *kept]


def _condensed(texts: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Yield a few of the texts, each with the count of the others that it stands for."""
    groups: dict[str, list[str]] = {}
    for text in dict.fromkeys(texts):
        groups.setdefault(_NAME_OR_NUMBER.sub(r"\1", text), []).append(text)
    found: list[tuple[str, int]] = []
    for alike in groups.values():
        few = len(alike) <= _MOST_ALIKE
        found += [(text, 0) for text in alike] if few else [(alike[0], len(alike) - 1)]
    yield from found[:_MOST_CHANGES]
    if rest := found[_MOST_CHANGES:]:
        yield f"{sum(1 + similar for _, similar in rest)} more differences were accepted", 0
