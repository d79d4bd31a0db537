"""Telling files that have moved from other files that have their names, as a new month's may."""

import contextlib
import os
import re
from typing import Any

from ...store import remote
from ..files.file import File, spaced
from ..files.listing import Listing
from .inventory import Inventory, Matching, SavedFiles
from .places import Place

_MOST_SAMPLES = 16
_WILDCARD = re.compile(r"[*?\[{]")


def has_moved(
    source: Any, now: Inventory, old: SavedFiles, found: Matching, copies: list[Place]
) -> bool:
    """Return whether the files that match the saved ones in another folder are the same files.

    Their contents decide, as far as the states have samples of them. Without any, a pattern that
    covers both folders has matched other files.
    """
    matched = int((found.targets >= 0).sum())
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
    sizes = {
        i: size for p in copies[:1] for i, (_, size) in enumerate(p.source.data.get("_sizes", ()))
    }
    if usable := sorted(i for i in samples if i in sizes or i not in found.altered):
        chosen = spaced(usable, _MOST_SAMPLES)
        same = sum(_sample(now, found.targets[i], sizes.get(i)) == samples[i] for i in chosen)
        return 2 * same >= len(chosen)
    if len(found.altered) == matched:
        return False
    return not (any(place.has_begun() for place in copies) and _covers(now.listing, old.folder))


def _sample(now: Inventory, index: int, size: int | None) -> str:
    with contextlib.closing(File(now.listing, now.places[index], {})) as file:
        return file.sample(size)


def _covers(listing: Listing, folder: str | None) -> bool:
    """Return whether a wildcard stands for both the present folder and `folder`."""
    for pattern in listing.patterns:
        fixed, *rest = _WILDCARD.split(pattern, 1)
        if rest and folder:
            root = fixed[: fixed.rfind("/") + 1]
            root = os.path.normpath(
                remote.redact(root) if remote.is_url(root) else os.path.abspath(root)
            )
            if all(
                os.path.normpath(one).startswith(f"{root}/") for one in (folder, listing.folder)
            ):
                return True
    return False
