"""Whether an element that a stage holds stands for a removed file, or was read from it."""

from collections.abc import Callable, Iterator
from os import PathLike
from typing import Any

import numpy as np

from ...engine import Recipe
from ...errors import MismatchError
from ...store import trees

# These kinds run no function of the user's that could read a file.
_NEVER_READ = frozenset(
    {"files", "shuffle", "shard", "repeat", "take", "skip", "enumerate", "filter", "batch"}
    | {"unbatch", "bucket", "pack", "concat", "mix", "zip", "lanes", "prefetch", "to_device"}
)


def removal_test(
    holder: Recipe, name: str, downstream: frozenset[str], tests: list[Callable[[str], bool | None]]
) -> Callable[[Any], bool]:
    """Return a test of whether `holder` has to drop an element. It raises if that is not known.

    A record may carry the path of its file, so the stages around the holder tell which it is.
    `downstream` has the kinds from the holder on, and `tests` are `Report.removed_paths`.
    """
    before = {
        recipe.kind
        for upstream in holder.inputs
        for recipe in upstream.walk()
        if any(source.kind == "files" for source in recipe.walk())
    } - _NEVER_READ

    def is_removed(element: Any) -> bool:
        verdicts = {test(path) for path in _paths_in(element) for test in tests}
        if True not in verdicts:
            return False
        is_path = _is_unread(element, holder.kind, before, downstream - _NEVER_READ)
        if is_path is None:
            raise MismatchError(
                f"{name} holds an element with the path of a removed file, and cannot tell "
                "whether a function has read that file or is still to read it. Put the file back "
                "to resume, and remove it at a later checkpoint"
            )
        if is_path and False in verdicts:
            raise MismatchError(
                f"{name} holds an element with the paths of a removed file and of others. Put the "
                "file back to resume, and remove it at a later checkpoint"
            )
        return is_path

    return is_removed


def _is_unread(element: Any, kind: str, before: set[str], after: frozenset[str]) -> bool | None:
    """`before` and `after` are the kinds of the stages that may read the file."""
    if "flat_map" in before:
        return None if "interleave" in after and kind != "interleave" else False
    if not before or isinstance(element, str | PathLike):
        return True
    if kind == "flat_map" or "interleave" in after:
        return True
    return None if after else False


def _paths_in(element: Any) -> Iterator[str]:
    for _, leaf in trees.leaves(element):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "UO":
            yield from _paths_in(leaf.ravel().tolist())
        elif isinstance(leaf, str | PathLike):
            yield str(leaf)
