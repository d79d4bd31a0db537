"""Taking a DataLoader back to where it stood before a peek or a count, for `Saver.loop`."""

import copy
from typing import Any, NamedTuple

from ...engine.bookmark import Bookmark
from .parts import GLOBALS, has_state, is_hugging_face


class _Start(NamedTuple):
    """A DataLoader's part of a bookmark. It is taken at the first read after the bookmark."""

    place: Any
    progress: Any
    draws: dict[str, Any]  # The generators of the loader, its sampler and its stream.
    states: list[tuple[Any, Any]] | None  # The objects that keep their own place, if known.


def note_read(loader: Any, bookmark: Bookmark) -> None:
    """Record in the bookmark what the first read is about to change."""
    epochs, dataset = loader._epochs, loader.dataset
    place, parts = epochs.place(), getattr(epochs.order, "parts", None)
    draws = {k: v for k, v in parts.read().items() if k not in GLOBALS} if parts else {}
    owners = [] if epochs.is_stream or not parts else list(parts.objects.values())
    states: list[tuple[Any, Any]] | None = []
    if not place.restored and not place.is_under_way:  # Otherwise the place has all of it.
        owners += [] if loader.num_workers else [dataset]  # Workers move only their own copies.
        try:
            owners = [x for x in owners if not is_hugging_face(x)]  # Its passes start over.
            states = [(x, copy.deepcopy(x.state_dict())) for x in owners if has_state(x)]
        except Exception:  # Some have no state before their first pass.
            states = None
        if any(hasattr(x, "__next__") and not has_state(x) for x in owners):
            states = None
    bookmark.snapshot = _Start(place, epochs.progress, draws, states)


def go_back(epochs: Any, start: _Start) -> None:
    """Undo all loops since. The attributes that the script has set meanwhile are kept."""
    loops = epochs.loops
    loops.current = lambda: None  # It is a peek even if the script has kept its iterator.
    loops.undo_peek()
    loops.forget_peek()
    loops.reset()
    loops.site, loops.count = None, 0
    epochs.go_back(start.place)
    if epochs.reader or epochs.progress.states:  # They would go on from their own states.
        epochs.close()
    epochs.progress, epochs.is_epoch_unset = start.progress, True
    if start.draws:
        epochs.order.parts.write(start.draws)
    for owner, state in start.states or ():
        owner.load_state_dict(state)
