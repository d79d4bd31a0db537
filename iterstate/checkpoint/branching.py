"""Noticing data that another folder's run has advanced, or that no saver holds."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

from ..errors import quoted, warn

# For each item, the folder and step at which some saver last saved or restored it. The key is its
# id, because an item's own == may give an array, or take another item for this one.
_last_seen: dict[int, tuple[str, int]] = {}


# The DataLoaders whose next pass depends on their earlier ones, and that nothing has saved or given
# an epoch, each with the time of its latest pass.
unsaved: "weakref.WeakKeyDictionary[Any, float]" = weakref.WeakKeyDictionary()


def warn_of_unsaved_loaders(since: float) -> None:
    """Warn of such a loader if it has run beside a saver."""
    for passes, when in list(unsaved.items()):
        if when >= since and unsaved.pop(passes) and not passes.is_placed:
            warn(
                "a DataLoader with persistent workers, a generator or a seeded shuffle is not "
                "among the saver's items, so a resumed run would draw other numbers. Add it to them"
            )


def remember(items: Iterable[Any], root: str, step: int) -> None:
    for item in items:
        with contextlib.suppress(TypeError):  # Not everything has weak references.
            if id(item) not in _last_seen:
                weakref.finalize(item, _last_seen.pop, id(item), None)
            _last_seen[id(item)] = root, step


def warn_if_branching(source: Any) -> None:
    """Warn if the source is part-way through another folder's run, but steps start at 1."""
    with contextlib.suppress(KeyError):
        root, step = _last_seen[id(source)]
        if step:
            warn(
                f"the source stands at step {step} of {quoted(root)}, but this saver has no "
                "checkpoint, so its steps count from 1 while the data goes on. To branch from "
                f"there, call restore({step}, source=...) or save({step}) on this saver before "
                "loop()"
            )
