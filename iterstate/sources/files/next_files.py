"""Opening the remote files that a reader will come to next, so that it does not wait for them."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

from .file import File
from .file_set import FileSet
from .prefetcher import Prefetcher

# Under this key, `Context.seen_files` has the `NextFiles` of the `files` stage that gave a path.
NEXT_FILES = "next files"
_MAX_OPENED = 32


class NextFiles:
    """The files that follow in one reader's own list, or in the order of a `files` stage.

    Attributes:
        places: The entries of the listing that come next, and have not been opened.
    """

    def __init__(self, files: FileSet, seen: dict[str, Any], only_starts: bool) -> None:
        """With `only_starts`, the room goes to the start of several files, as for an interleave."""
        self.files, self.seen, self.only_starts = files, seen, only_starts
        self.places: deque[int] = deque()
        self.opened: deque[File] = deque()
        self.prefetcher = Prefetcher()
        self.is_trusted = True  # Whether the files have been asked for in the order of `places`.

    def pass_over(self, place: int) -> None:
        """Note that it is too late to open an entry ahead, or any before it."""
        if place in self.places:
            while self.places.popleft() != place:
                pass

    def take(self, location: str) -> File | None:
        """Return a file if it is open already. It has to be the first, or no more are opened."""
        if self.opened and self.opened[0].location == location:
            return self.opened.popleft()
        if self.opened:
            self.stop()
        return None

    def discard(self, place: int) -> None:
        """Note that an entry's turn has come, and that it is not read."""
        self.pass_over(place)
        if self.opened and self.opened[0].location == self.files.listing.locations[place]:
            self.opened.popleft().close()

    def open_more(self, prepare: Callable[[File], None]) -> None:
        """Open the next files whenever there is room. `prepare` names what will be read of one."""

        def open_next() -> bool:
            if not self.places or len(self.opened) >= _MAX_OPENED:
                return False
            place = self.places.popleft()
            with contextlib.suppress(Exception):  # The reader meets it again in its turn.
                self.opened.append(file := self.files.open(place, self.seen, self.prefetcher))
                prepare(file)
                if self.only_starts and file.ahead:
                    self.prefetcher.plans.pop(file.ahead, None)
                    file.ahead.queue_more()
                    file.ahead.queue_more()
                return file.remote
            self.places.clear()
            return False

        if self.is_trusted:
            self.prefetcher.last_plan = open_next
            self.prefetcher.fill()

    def stop(self) -> None:
        self.is_trusted, self.prefetcher.last_plan = False, bool
        while self.opened:
            self.opened.pop().close()

    def close(self) -> None:
        self.stop()
        self.prefetcher.close()
