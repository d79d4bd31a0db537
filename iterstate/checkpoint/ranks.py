"""Agreement among the ranks of a job, or with nobody."""

from collections.abc import Callable
from typing import Any

from .. import args, errors
from ..engine.state import Group


class Ranks:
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
        """Every rank's value. The topic shows up ranks that are not doing the same thing."""
        if self.group is None or self.size == 1:
            return [value]
        answers = self.group.all_gather([topic, value])
        for rank, answer in enumerate(answers):
            theirs = answer[0] if isinstance(answer, list | tuple) and answer else "something else"
            if theirs != topic:
                raise errors.MismatchError(
                    f'rank {self.rank} is at "{topic}", but rank {rank} is at "{theirs}". '
                    "All ranks must make the same calls of the saver, with the same steps."
                )
        return [answer[1] for answer in answers]

    def agree(self, topic: str, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result of `action`. If it fails on any rank, it fails on all."""
        if self.size == 1:
            return [action()]
        failure, value = None, None
        try:
            value = action()
        except Exception as error:
            failure = error
        answers = self.gather(topic, [failure and _summary(failure), value])
        faults = [(rank, fault) for rank, (fault, _) in enumerate(answers) if fault]
        # All ranks must raise one kind of error, or only some would fall back. Damage comes last.
        faults.sort(key=lambda found: found[1][0] == "CorruptError")
        if failure and _summary(failure)[0] == faults[0][1][0]:
            raise failure
        if faults:
            rank, (kind, text) = faults[0]
            raise _KINDS[kind](f"on rank {rank}: {text}") from failure
        return [value for _, value in answers]

    def lead(self, topic: str, action: Callable[[], Any]) -> Any:
        """Rank 0's result of `action`, on every rank."""
        return self.agree(topic, action if self.rank == 0 else lambda: None)[0]


_KINDS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        errors.MismatchError,
        errors.CorruptError,
        errors.DataError,
        errors.UnstorableError,
        errors.StorageError,
        ValueError,
        errors.Error,
    )
}


def _summary(error: Exception) -> list[str]:
    for name, kind in _KINDS.items():
        if isinstance(error, kind):
            return [name, str(error)]
    return ["Error", f"{type(error).__name__}: {error}"]
