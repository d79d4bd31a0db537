"""Undoing what a peek has drawn from the global generators, where nothing else has drawn since."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ....store import generators
from .owned import GLOBALS

# A loader, its count of bookmarks, and the states before and after a call that began a pass.
_calls: deque[tuple[Any, Any, dict[str, Any], dict[str, Any]]] = deque(maxlen=32)


@contextlib.contextmanager
def noting_draws(passes: Any) -> Iterator[None]:
    before = generators.read(GLOBALS)
    yield
    if after := {k: state for k, state in generators.read(GLOBALS).items() if state != before[k]}:
        _calls.append((weakref.ref(passes), passes.marked, {k: before[k] for k in after}, after))


def undo_draws(is_undone: Callable[[Any], Any]) -> None:
    """Undo the latest calls since their loaders' bookmarks, while `is_undone` holds for those."""
    while _calls and (passes := _calls[-1][0]()) and is_undone(passes):
        _, marked, before, after = _calls[-1]
        if marked != passes.marked or generators.read({k: GLOBALS[k] for k in after}) != after:
            return
        generators.write(GLOBALS, before)
        _calls.pop()
