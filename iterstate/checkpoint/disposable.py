"""Telling what a killed save left behind from a checkpoint whose manifest has yet to be copied.

Both are a data folder without a manifest. So a save puts an empty file into its folder before any
data, and removes it after the commit. Pruning puts it back before it removes the manifest. A folder
without a manifest is deleted only if it has that mark.
"""

import contextlib

from ..store.storage import Folder

_MARK = "disposable"


def start(store: Folder, folder: str) -> None:
    """Make the data folder of a new save."""
    store.make(folder)
    store.put(f"{folder}/{_MARK}", [])


def mark(store: Folder, folder: str) -> None:
    """Give up a checkpoint's data, before its manifest is removed or replaced."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        store.put(f"{folder}/{_MARK}", [])


def unmark(store: Folder, folder: str) -> None:
    store.remove(f"{folder}/{_MARK}")


def is_disposable(store: Folder, folder: str) -> bool:
    """Return whether the folder has the mark, or holds nothing but temporary files."""
    try:
        names = store.names(folder)
    except NotADirectoryError:
        return False
    return _MARK in names or all(name.endswith(".draft") for name in names)


def remove(store: Folder, folder: str) -> None:
    store.remove_folder(folder, last=_MARK)
