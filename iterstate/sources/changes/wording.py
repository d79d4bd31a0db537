"""How a change to a source's files is put in words."""

from collections.abc import Iterable
from itertools import islice

from ...engine.history import Passes
from ...errors import quoted
from .inventory import Inventory, Matching, SavedFiles

_MOST_NAMES = 5


def present_name(now: Inventory, folder: str, index: int) -> str:
    """Name a present file as the saved state would, if it is inside the saved `folder`."""
    path = now.listing.public_locations[now.places[index]]
    inside = path.startswith(folder)
    return quoted(path[len(folder) :] if inside else now.listing.names[now.places[index]])


def differences(old: SavedFiles, now: Inventory, found: Matching) -> str:
    def names(indices: Iterable[int]) -> Iterable[str]:
        return (present_name(now, found.folder, index) for index in indices)

    gone = [] if old.hash_bytes else (quoted(old.labels[index]) for index in found.gone)
    notes = _notes(gone, len(found.gone), "gone")
    notes += _notes(names(found.targets[found.altered]), len(found.altered), "altered")
    notes += _notes(names(found.added), len(found.added), "new")
    return "; ".join(notes) or "the same files are listed in another order, or have other contents"


def _notes(names: Iterable[str], count: int, what: str) -> list[str]:
    notes = [f"the file {name} is {what}" for name in islice(names, _MOST_NAMES)]
    if more := count - len(notes):
        files = "file is" if more == 1 else "files are"
        notes.append(f"{more} {'more ' * bool(notes)}{files} {what}")
    return notes


def consequences(found: Matching, joins: Passes) -> list[str]:
    """`joins` is the first pass with the present files, or () if the source goes on by name."""
    said = ["The pass that is under way goes on without what is gone"] if found.gone else []
    if found.added and joins:
        epoch, *numbers = joins
        when = "".join(f"pass {number} of " for number in reversed(numbers))
        said.append(f"What is new joins in {when}epoch {epoch}, counting from 0")
    elif found.added:
        said.append("What is new joins in this pass, unless that has already gone past it")
    return said
