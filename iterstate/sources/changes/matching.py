"""Matching the files that a source had at a save with the present ones, and wording the result."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ...engine.blocks import Positions
from ...engine.history import Passes
from ...errors import quoted
from ...store import remote
from ..files.file_set import FileSet, spaced
from ..files.identity import SavedFiles
from ..files.listing import Listing
from .places import Place

_MOST_SAMPLES = 16
_WILDCARD = re.compile(r"[*?\[{]")
_MOST_NAMES = 5


class Matching(NamedTuple):
    """Which of the present files each saved one is."""

    old: SavedFiles
    now: FileSet
    folder: str  # The present place of the saved folder.
    targets: Positions  # The present index of each saved file, or -1 if it is gone.
    gone: list[int]  # The saved files that are not listed any more.
    altered: list[int]  # The saved files that are still there, with other contents.
    added: list[int]  # The present files that are new.
    unclear: list[int]  # Present files of which one is new, and whose hashes do not say which.


def match(saved: SavedFiles, now: FileSet, may_have_moved: bool = True) -> Matching:
    old_counts = [1] * len(saved.labels) if saved.counts is None else saved.counts.tolist()
    old = list(zip(saved.labels, saved.checks, old_counts, strict=True))
    details = now.checks(saved.check_bytes), now.counts.tolist()
    kept, known, best = Counter(old), set(saved.labels), (-1, -1)
    for candidate in _folders(saved, now.listing)[: None if may_have_moved else 1]:
        found = list(map(saved.label, now.names_below(candidate)))
        entries = list(zip(found, *details, strict=True))
        if (score := (len(kept.keys() & entries), len(known.intersection(found)))) > best:
            best, folder, labels, new = score, candidate, found, entries
        # A new folder may repeat all the names, so one with the old name needs only some of them.
        has_name = saved.folder and _last_part(candidate) == _last_part(saved.folder)
        if score[0] == len(kept) or (score[1] and has_name):
            break

    targets, added = [-1] * len(old), set(range(len(new)))
    _pair(old, new, targets, added)
    unmatched = [index for index, target in enumerate(targets) if target < 0]
    paths = now.listing.public_locations
    owners = {new[target]: paths[now.places[target]] for target in targets if target >= 0}
    unclear = [i for i in added if kept[new[i]] and owners[new[i]] != paths[now.places[i]]]
    _pair(saved.labels, labels, targets, added)
    altered = [index for index in unmatched if targets[index] >= 0]
    gone = [index for index in unmatched if targets[index] < 0]
    indices = np.array(targets, np.int64)
    return Matching(saved, now, folder, indices, gone, altered, sorted(added), unclear)


def _pair(old: list[Any], new: list[Any], targets: list[int], free: set[int]) -> None:
    """Give each old entry that has no target the first of the `free` new ones that equals it."""
    waiting = defaultdict[Any, list[int]](list)
    for index in sorted(free, reverse=True):
        waiting[new[index]].append(index)
    for index, entry in enumerate(old):
        if targets[index] < 0 and (equal := waiting.get(entry)):
            targets[index] = equal.pop()
            free.remove(targets[index])


def _folders(saved: SavedFiles, listing: Listing) -> list[str]:
    """List where the saved folder may be now: a change moves the common one, and data may move."""
    found = [saved.folder or listing.folder, listing.folder]
    paths = listing.public_locations
    if saved.folder:
        name = _last_part(saved.folder)
        inside = next((path for path in paths if name in path), "")
        found += [inside[: inside.rfind(name) + len(name)]] if inside else []
    for path in paths[0], paths[-1]:
        found += [path[: at + 1] for at in reversed(range(len(path))) if path[at] == "/"]
    return list(dict.fromkeys(found))


def _last_part(folder: str) -> str:
    return folder[folder.rfind("/", 0, -1) :]


def has_moved(source: Any, found: Matching, copies: list[Place]) -> bool:
    """Return whether the files that match the saved ones in another folder are the same files.

    Other files may have their names, as a new month's do. So their contents decide, as far as the
    states have samples of them. Without any, a pattern that covers both folders has matched other
    files.
    """
    old, now, matched = found.old, found.now, int((found.targets >= 0).sum())
    if 2 * len(found.altered) > matched > 1:
        return False
    if now.digests and len(found.altered) < matched:  # The match has compared those.
        return True
    indices = {label: index for index, label in enumerate(old.labels)}
    samples: dict[int, str] = {}
    for place in copies:
        if source.saved_folder(place.source.state) in (None, old.folder):
            for file, digest in source.saved_samples(place.source).items():
                index = file if isinstance(file, int) else indices.get(old.label(file), -1)
                if 0 <= index < len(old.labels) and found.targets[index] >= 0:
                    samples[index] = digest
    # A file of another size may have grown. A short list has the old sizes, which can show that.
    listed = copies[0].source.data.get("_sizes", ()) if copies else ()
    sizes = {index: size for index, (_, size) in enumerate(listed)}
    if usable := sorted(i for i in samples if i in sizes or i not in found.altered):
        places = {i: now.places[found.targets[i]] for i in spaced(usable, _MOST_SAMPLES)}
        same = sum(now.sample(place, sizes.get(i)) == samples[i] for i, place in places.items())
        return 2 * same >= len(places)
    if len(found.altered) == matched:
        return False
    return not (any(place.has_begun() for place in copies) and _covers(now.listing, old.folder))


def _covers(listing: Listing, folder: str | None) -> bool:
    """Return whether a wildcard stands for both the present folder and `folder`."""
    for pattern in listing.patterns:
        fixed, *rest = _WILDCARD.split(pattern, 1)
        if rest and folder:
            root = fixed[: fixed.rfind("/") + 1]
            root = remote.redact(root) if remote.is_url(root) else os.path.abspath(root)
            prefix = f"{os.path.normpath(root)}/"
            if all(os.path.normpath(one).startswith(prefix) for one in (folder, listing.folder)):
                return True
    return False


# Messages


def present_name(found: Matching, index: int) -> str:
    """Name a present file as the saved state would, if it is inside the saved folder."""
    listing, place = found.now.listing, found.now.places[index]
    path, folder = listing.public_locations[place], found.folder
    return quoted(path[len(folder) :] if path.startswith(folder) else listing.names[place])


def differences(found: Matching) -> str:
    name, old = partial(present_name, found), found.old
    gone = [] if old.hash_bytes else (quoted(old.labels[index]) for index in found.gone)
    notes = _notes(gone, len(found.gone), "gone")
    notes += _notes(map(name, found.targets[found.altered]), len(found.altered), "altered")
    notes += _notes(map(name, found.added), len(found.added), "new")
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
    if found.added and found.gone:
        said.append(
            "Records that were read from an old file, and are also in a new one, come again"
        )
    return said
