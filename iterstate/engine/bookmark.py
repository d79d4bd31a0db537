"""What `Saver.loop` needs of a source: where its training is to start, and how much is left."""

import time
from dataclasses import dataclass, field
from typing import Any, Literal

from .recipe import Recipe
from .state import Resumable


@dataclass
class Bookmark:
    """Where a source was last put on purpose. `Saver.loop` takes back what was read since.

    Attributes:
        is_resumed: Whether that is a restored place in the middle of an epoch.
        saw_end: Whether a pass has run to its end since.
    """

    snapshot: Any
    is_resumed: bool = False
    saw_end: bool = False
    made_at: float = field(default_factory=time.monotonic)


class LoopSource(Resumable):
    """A `Resumable` that sets its bookmark when it is made, loaded or moved explicitly."""

    _bookmark: Bookmark | None = None  # There is none while a loop reads it.
    _lent_to: Literal["step", "on_epoch_end"] | None = None  # Where a loop over it has got to.

    def _set_bookmark(self, is_restored: bool = False) -> None:
        self._bookmark = Bookmark(self._snapshot(), is_restored and self._progress()[0] > 0)

    def _clear_bookmark(self) -> None:
        self._bookmark = None

    def _note_end(self) -> None:
        if self._bookmark:
            self._bookmark.saw_end = True

    def _passed_bookmark(self) -> Bookmark | None:
        """Return the bookmark, if elements have been read since it was set."""
        bookmark = self._bookmark
        return bookmark if bookmark and self._has_moved_since(bookmark.snapshot) else None

    def _can_go_back(self) -> bool:
        return True

    def _go_back(self, bookmark: Bookmark) -> None:
        self._rewind(bookmark.snapshot)

    def _progress(self) -> tuple[int, float | None]:
        """Return the position in the present epoch, and that epoch's length if it is certain."""
        raise NotImplementedError

    def _pipelines(self) -> list[tuple[Recipe, int | None]]:
        """Return its pipelines, each with its epoch if it is the one that is being read."""
        raise NotImplementedError
