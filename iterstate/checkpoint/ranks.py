"""The collective operations of a saver. In a single process they are plain calls."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from .. import args
from ..engine.resumable import Group
from ..errors import CorruptError, DataError, Error, MismatchError, StorageError, UnstorableError

T = TypeVar("T")

# An error reaches the other ranks as the first of these classes that it belongs to.
_ERRORS = (MismatchError, CorruptError, DataError, UnstorableError, StorageError, ValueError, Error)


class Ranks:
    """This process's view of the user's `Group`. Every rank must make the same calls in order."""

    def __init__(self, group: Group | None) -> None:
        self.group, self.rank, self.size = group, 0, 1
        if group is not None:
            if not all(hasattr(group, name) for name in ("rank", "world_size", "all_gather")):
                raise TypeError(
                    "group must have rank, world_size and all_gather(value). For "
                    "torch.distributed, use iterstate.integrations.torch.Group()"
                )
            self.rank, self.size = args.member("rank", group.rank, "world_size", group.world_size)

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Return every rank's value. Raise if the ranks give different topics."""
        if self.group is None or self.size == 1:
            return [value]
        answers = self.group.all_gather([topic, value])
        for rank, answer in enumerate(answers):
            theirs = answer[0] if isinstance(answer, list | tuple) and answer else "something else"
            if theirs != topic:
                raise MismatchError(
                    f'rank {self.rank} is at "{topic}", but rank {rank} is at "{theirs}". '
                    "All ranks must make the same calls of the saver, with the same steps."
                )
        return [answer[1] for answer in answers]

    def run_on_all(self, topic: str, action: Callable[[], Any]) -> list[Any]:
        """Run `action` and return every rank's result. If it fails on one rank, all raise."""
        if self.size == 1:
            return [action()]
        failure, value = None, None
        try:
            value = action()
        except Exception as error:
            failure = error
        answers = self.gather(topic, [failure and _summary(failure), value])
        faults = [(rank, fault) for rank, (fault, _) in enumerate(answers) if fault]
        # All ranks must raise one class. CorruptError, which makes a restore fall back, comes last.
        faults.sort(key=lambda found: found[1][0] == "CorruptError")
        if failure and _summary(failure)[0] == faults[0][1][0]:
            raise failure
        if faults:
            rank, (name, text, comparison) = faults[0]
            theirs = next(k for k in _ERRORS if k.__name__ == name)(f"on rank {rank}: {text}")
            if isinstance(theirs, MismatchError):
                theirs.comparison = comparison
            raise theirs from failure
        return [value for _, value in answers]

    def run_on_rank_zero(self, topic: str, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 only, and return its result on every rank."""
        return cast(T, self.run_on_all(topic, action if self.rank == 0 else lambda: None)[0])


def _summary(error: Exception) -> list[str]:
    """Return the class name, message and comparison with which the other ranks raise it."""
    if isinstance(error, MismatchError):
        return ["MismatchError", Exception.__str__(error), error.comparison]
    for kind in _ERRORS:
        if isinstance(error, kind):
            return [kind.__name__, str(error), ""]
    return ["Error", f"{type(error).__name__}: {error}", ""]
