"""Items that write their own files, each into a folder of its own inside the checkpoint.

The saver makes that folder, takes the checksums of the files in it, and commits, verifies and
prunes them with the rest. `FileItem` is all that it knows of such an item.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ... import args
from ...errors import quoted
from ...store.buffers import Buffers
from ...store.storage import Folder
from ..ranks import Ranks
from .handler import Capture, Handler


class Destination(NamedTuple):
    """An item's folder in one checkpoint, and the ranks that share it."""

    store: Folder
    folder: str  # It is relative to the root of the store, as are the names of files.
    ranks: Ranks

    @property
    def path(self) -> str:
        return self.store.locate(self.folder)

    def share_of_files(self) -> list[str]:
        """Return this rank's share of the files. Call it once all ranks have written theirs."""
        return sorted(self.store.sizes(self.folder))[self.ranks.rank :: self.ranks.size]


class PendingFiles(NamedTuple):
    """The part of an item's save that may run on a thread, and so must not use the ranks.

    Attributes:
        write: Runs on every rank. It returns the names of finished files whose checksums this rank
            is to take, and a report that the codec can store. Rank 0 takes all other checksums.
        finish: Runs on rank 0 just before the commit, and gets the reports of all ranks.
    """

    write: Callable[[], tuple[list[str], Any]]
    finish: Callable[[list[Any]], None] = lambda reports: None


class FileItem(ABC):
    """An item that writes its own files. All ranks call these methods on the user's thread."""

    def _check_savable(self, store: Folder, ranks: Ranks) -> None:  # noqa: B027
        """Raise if a save cannot work. It must not communicate."""

    @abstractmethod
    def _start_save(self, where: Destination, background: bool, buffers: Buffers) -> PendingFiles:
        """Capture the state, as a copy in `buffers` if `background`. The folder exists by now.

        It may communicate. Work that can fail on one rank alone belongs in `ranks.run_on_all`, so
        that all ranks raise.
        """

    @abstractmethod
    def _prepare_load(self, where: Destination, files: set[str]) -> Callable[[], object]:
        """Check that the saved state fits, and return a function that loads it.

        The `files`, named relative to the folder, have passed their checksums. Only the returned
        function may communicate or change the item.
        """


class FileHandler(Handler):
    """A `FileItem` has no entry in any part, so a save and a restore call its methods instead."""

    @staticmethod
    def kind_of(value: Any) -> str | None:
        return "files" if isinstance(value, FileItem) else None

    def check_savable(self, capture: Capture) -> None:
        with naming_item(self.name):
            self.value._check_savable(capture.store, capture.ranks)


@contextlib.contextmanager
def naming_item(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"while saving the item {quoted(name)}")
        raise


@dataclass
class External(FileItem):
    """An item that another library writes, such as torch.distributed.checkpoint or Orbax.

    Both functions run on every rank, in the foreground. They get the path or URL of an existing
    folder inside the checkpoint. The files in it are checksummed, committed and pruned with the
    rest. What `load` does with them is up to you, so it may run code from the checkpoint.

    Args:
        save: Called as `save(folder)` to write the files.
        load: Called as `load(folder)` to read them back.

    Raises:
        TypeError: If `save` or `load` is not callable.

    Example:
        >>> import iterstate as its
        >>> from pathlib import Path
        >>> notes = its.External(
        ...     save=lambda folder: Path(folder, "notes.txt").write_text("hello"),
        ...     load=lambda folder: print(Path(folder, "notes.txt").read_text()),
        ... )
        >>> saver = its.Saver("checkpoints", {"notes": notes})
        >>> saver.save(1)
        >>> saver.restore()
        hello
        1
    """

    save: Callable[[str], object]
    load: Callable[[str], object]

    def __post_init__(self) -> None:
        args.function("save", self.save)
        args.function("load", self.load)

    def _start_save(self, where: Destination, background: bool, buffers: Buffers) -> PendingFiles:
        def save() -> None:
            self.save(where.path)

        where.ranks.run_on_all("save an external item", save)
        return PendingFiles(lambda: (where.share_of_files(), None))

    def _prepare_load(self, where: Destination, files: set[str]) -> Callable[[], object]:
        return partial(self.load, where.path)
