"""Starting a run from a checkpoint in another run's folder, which is only read."""

import contextlib
import os

from ..errors import quoted, warn
from ..store.storage import Bucket, Folder, open_store
from .coordinator import SaverContext
from .folder.read import NoSuchStepError, Restore


def restore_from(
    source: str | os.PathLike[str], step: int | None, own: Restore
) -> tuple[Restore, int]:
    """Restore as `own` would, but from `source`. Return the restore that did so, and the step."""
    context, store = own.context, _open(source, own.context)
    if context.ranks.run_on_rank_zero("find the source", lambda: _is_same(store, context.store)):
        restore, abandoned = own, []
    else:
        restore, abandoned = Restore(context, own.only, own.allow, store), own.steps()
    if not restore.steps() or (found := restore.run(step)) is None:
        raise NoSuchStepError(
            f"the source {quoted(store.root)} does not exist, or holds no checkpoint. Give the "
            "folder that the other run's Saver was given"
        )
    if abandoned:
        warn(
            f"{quoted(context.store.root)} already holds checkpoints, up to step {abandoned[-1]}, "
            "and the next save sets them all aside. To go on from those when there are any, write "
            "saver.restore() or saver.restore(..., source=...)"
        )
    return restore, found


def keeps_step_zero(source: str | os.PathLike[str], context: SaverContext, step: int) -> bool:
    """Say whether this is `restore() or restore(source=...)`, and the first call returned 0.

    The run has a checkpoint of its own then, and goes on from it as it would from any other.
    """
    if step or not (context.just_restored and context.found_only_step_zero):
        return False
    context.found_only_step_zero, root = False, _open(source, context).root
    if not context.history.has_branched_from(root):
        warn(
            f"the run goes on from its own checkpoint 0, which restore() has just loaded, and not "
            f"from {quoted(root)}. To start from there, use a new folder or leave out that call"
        )
    return True


def _open(source: str | os.PathLike[str], context: SaverContext) -> Folder:
    """Open the source, with the saver's storage options unless those are for another protocol."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a folder or a URL, not {source!r}")
    if not (path := os.fspath(source)):
        raise ValueError("source is an empty string")
    own = context.store
    is_foreign = isinstance(own, Bucket) and own.url.partition("://")[0] != path.partition("://")[0]
    return open_store(path, None if is_foreign else context.storage_options)


def _is_same(one: Folder, other: Folder) -> bool:
    if isinstance(one, Bucket) and isinstance(other, Bucket):
        return one.root == other.root or (one.path == other.path and one.fs == other.fs)
    with contextlib.suppress(OSError):
        return os.path.samefile(one.root, other.root)
    return one.root == other.root
