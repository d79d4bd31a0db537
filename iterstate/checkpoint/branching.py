"""Starting a run from a checkpoint in another run's folder, which is only read."""

import contextlib
import os
import weakref
from collections.abc import Iterable
from typing import Any

from ..errors import quoted, warn
from ..store.storage import Bucket, Folder, open_store
from .folder.read import NoSuchStepError, Restore

# For each item, the folder and step at which some saver last saved or restored it. The key is its
# id, because an item's own == may give an array, or take another item for this one.
_last_seen: dict[int, tuple[str, int]] = {}


def open_source(source: str | os.PathLike[str], own: Folder, options: Any) -> Folder:
    """Open the source, with the saver's storage options unless those are for another protocol."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a folder or a URL, not {source!r}")
    if not (path := os.fspath(source)):
        raise ValueError("source is an empty string")
    is_foreign = isinstance(own, Bucket) and own.url.partition("://")[0] != path.partition("://")[0]
    return open_store(path, None if is_foreign else options)


def restore_from(source: Folder, step: int | None, own: Restore) -> Restore:
    """Restore as `own` would, but from `source`. Return the restore that did so."""
    if own.ranks.run_on_rank_zero("find the source", lambda: _is_same(source, own.store)):
        restore, abandoned = own, []
    else:
        restore = Restore(source, own.ranks, own.items, own.only, own.allow, is_branch=True)
        abandoned = own.steps()
    if not restore.steps() or restore.run(step) is None:
        raise NoSuchStepError(
            f"the source {quoted(source.root)} does not exist, or holds no checkpoint. Give the "
            "folder that the other run's Saver was given"
        )
    if abandoned:
        warn(
            f"{quoted(own.store.root)} already holds checkpoints, up to step {abandoned[-1]}, "
            "and the next save sets them all aside. To go on from those when there are any, write "
            "saver.restore() or saver.restore(..., source=...)"
        )
    return restore


def _is_same(one: Folder, other: Folder) -> bool:
    if isinstance(one, Bucket) and isinstance(other, Bucket):
        return one.root == other.root or (one.path == other.path and one.fs == other.fs)
    with contextlib.suppress(OSError):
        return os.path.samefile(one.root, other.root)
    return one.root == other.root


def remember(items: Iterable[Any], root: str, step: int) -> None:
    """Note where these items were saved or restored, for `warn_if_branching`."""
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
