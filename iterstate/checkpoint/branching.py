"""Noticing that a new folder's loop starts on data that another folder's run has advanced."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

from ..errors import quoted, warn

# For each item, the folder and step at which some saver last saved or restored it.
_last_seen: "weakref.WeakKeyDictionary[Any, tuple[str, int]]" = weakref.WeakKeyDictionary()


def remember(items: Iterable[Any], root: str, step: int) -> None:
    for item in items:
        with contextlib.suppress(TypeError):  # Not everything can be a weak key.
            _last_seen[item] = root, step


def warn_if_branching(source: Any) -> None:
    """Warn if the source is part-way through another folder's run, but steps start at 1."""
    with contextlib.suppress(TypeError, KeyError):
        root, step = _last_seen[source]
        if step:
            warn(
                f"the source stands at step {step} of {quoted(root)}, but this saver has no "
                "checkpoint, so its steps count from 1 while the data goes on. To branch from "
                f"there, call save({step}) on this saver before loop()"
            )
