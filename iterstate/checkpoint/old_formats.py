"""All that the saver does in order to open checkpoints of formats 1 and 2."""

import re
from typing import Any

from ..store.frames import Entry

# Format 1.


def is_keras_module(entry: Entry) -> bool:
    """Return whether a Keras model on torch was stored as an ordinary module."""
    return entry.kind == "object"


# Format 2, and so format 1 too.

# What a manifest may lack. With no table of frames, `read_items` scans the part.
MANIFEST_DEFAULTS: dict[str, Any] = {"stopped": False, "history": (), "tables": {}, "journal": {}}

_CONTENTS = re.compile(r" ?\(contents [0-9a-f]{16}\)")


def is_same_setting(before: str | None, now: str | None) -> bool:
    """Compare two texts of a `Config`. An old one has no digest of an object's contents."""
    if now and not _CONTENTS.search(before or ""):
        now = _CONTENTS.sub("", now) or None
    return before == now


def keras_loss_variables(state: dict[str, Any]) -> int:
    """Return how many compiled metrics' variables track losses. An old state does not say."""
    return int(state.get("loss_variables", 0))
