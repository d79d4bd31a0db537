"""What changed files mean for the stages that pair elements, and for those that hold paths."""

from collections.abc import Callable, Iterator
from os import PathLike
from typing import Any

import numpy as np

from ...engine import Recipe, RestoreRules, Role
from ...engine.restore.outcome import Outcome
from ...errors import MismatchError
from ...store import trees


def check_aligned(recipe: Recipe, outcomes: list[Outcome], rules: RestoreRules) -> None:
    """Raise unless the inputs that a stage pairs have all gained and lost the same files."""
    shifts = [set(outcome.shifts) for outcome in outcomes]
    expected = max(shifts, key=len)
    has_only_grown = all(shift[0] == "grown" for shift in expected)
    for upstream, found in zip(recipe.inputs, shifts, strict=True):
        has_files = any(one.plan.inventory for one in upstream.walk())
        if found != expected and (has_files or not (has_only_grown or upstream.endless)):
            raise MismatchError(
                f"{rules.name(recipe)} pairs its inputs by position, and they have not gained "
                "and lost the same files, so they would be misaligned. Put the files back to "
                "resume, or change all inputs alike"
            )


def removal_test(
    holder: Recipe, tests: list[Callable[[str], bool | None]], rules: RestoreRules
) -> Callable[[Any], bool]:
    """Return a test of whether `holder` has to drop an element. It raises if that is not known.

    A record may carry the path of its file, so the stages around the holder tell whether an element
    stands for a removed file, or was read from it. `tests` are `Outcome.removed_paths`.
    """
    name, after = rules.name(holder), [role for role in rules.downstream if role.may_read_files]
    before = [
        recipe.role
        for upstream in holder.inputs
        for recipe in upstream.walk()
        if recipe.role.may_read_files and not recipe.plan.speed_only
        if any(source.role.gives_paths for source in recipe.walk())
    ]

    def is_removed(element: Any) -> bool:
        verdicts = {test(path) for path in _paths_in(element) for test in tests}
        if True not in verdicts:
            return False
        is_path = _is_unread(element, holder.role, before, after)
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


def _is_unread(element: Any, holder: Role, before: list[Role], after: list[Role]) -> bool | None:
    """`before` and `after` are the roles of the stages that may read the file."""
    is_opened_later = any(role.opens_pipelines for role in after)
    if any(role.expands for role in before):
        return None if is_opened_later and not holder.opens_pipelines else False
    if not before or isinstance(element, str | PathLike):
        return True
    if holder.expands or is_opened_later:
        return True
    return None if after else False


def _paths_in(element: Any) -> Iterator[str]:
    for _, leaf in trees.leaves(element):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "UO":
            yield from _paths_in(leaf.ravel().tolist())
        elif isinstance(leaf, str | PathLike):
            yield str(leaf)
