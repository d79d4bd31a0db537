"""The rules by which a saved pipeline is compared with the present one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, NamedTuple, TypeAlias

from ..errors import MismatchError
from ..store import codec, trees
from .recipe import Recipe
from .saved import SavedStage

RankStates: TypeAlias = list[SavedStage]  # One stage as each rank saved it.

USE_LANES = (
    "The world size can change only where shard() or its.lanes() is followed by nothing but map, "
    "batch, prefetch and to_device, with no skipping. Put the other stages inside its.lanes()"
)


class OtherShardError(MismatchError):
    """The state is another rank's."""


class Change(NamedTuple):
    """A setting that differs between the saved stage and the present one."""

    name: str
    saved: Any
    present: Any

    def __str__(self) -> str:
        name = self.name.lstrip("_")
        return f"was saved with {name}={self.saved!r} and now has {name}={self.present!r}"


@dataclass
class Report:
    """What one restore has found and accepted so far."""

    warnings: list[str] = field(default_factory=list)
    altered: bool = False  # If so, the pipeline's length no longer says when this pass ends.
    shifted_sources: int = 0  # How many sources have their old elements at new positions.
    moved_files: dict[str, str] = field(default_factory=dict)  # From the old path to the new.


class RestoreRules(NamedTuple):
    """What may differ at one point of the walk from the last stage up to the sources."""

    report: Report
    allow: frozenset[str] = frozenset()
    epoch: int = 0
    all_ranks: Callable[[], list[SavedStage]] = list  # Gives the ranks' states, as far as it can.
    branch: str = ""  # For messages: which input of which stage the walk is in.
    resizing_is_safe: bool = True  # Whether all the stages downstream allow resizing.
    reread_by: str = ""  # The stage downstream that will read past elements again, if there is one.

    def upstream_of(self, recipe: Recipe) -> RestoreRules:
        unchanged = recipe.plan.allows_resizing or not self.resizing_is_safe
        return self if unchanged else self._replace(resizing_is_safe=False)

    def within(self, branch: str) -> RestoreRules:
        return self._replace(resizing_is_safe=False, branch=f" in {branch}{self.branch}")

    def for_rereading(self, by: str) -> RestoreRules:
        return self._replace(resizing_is_safe=False, reread_by=by)

    def name(self, recipe: Recipe) -> str:
        return f"{recipe.label}{self.branch},"

    def accept_if_allowed(self, allowance: str, text: str, error: Any = MismatchError) -> None:
        """Record a difference for a warning if `allow` has `allowance`, and raise if not."""
        if self.reread_by:
            raise error(f"{text}. Put it back to resume: {self.reread_by} has to read it again")
        if allowance not in self.allow:
            advice = f'Put it back to resume, or accept that with allow={{"{allowance}"}}'
            raise error(f"{text}. {advice}")
        self.report.altered = True
        self.report.warnings.append(text)

    def check_kind(self, recipe: Recipe, saved: SavedStage) -> None:
        if saved.kind != recipe.kind:
            before = " > ".join(stage.kind for stage in _main_chain(saved))
            now = " > ".join(r.kind for r in _main_chain(recipe) if not r.plan.speed_only)
            raise MismatchError(
                f"{self.name(recipe)} stands where {saved.kind} was saved: the stages were "
                f"{before} and now are {now}. Put the saved stages back to resume"
            )

    def refusal(self, recipe: Recipe, change: Change) -> MismatchError:
        if change.name == "after_to_device":
            return MismatchError(
                f"{self.name(recipe)} keeps elements, and a to_device before it was "
                f"{'removed' if change.saved else 'added'}. Undo that to resume"
            )
        advice = f"Set {change.name}={change.saved!r} to resume"
        return MismatchError(f"{self.name(recipe)} {change}. {advice}")

    def relocate(self, state: Any) -> Any:
        """Point the paths in a state at the place where their files are now."""
        moves = self.report.moved_files

        def move(leaf: Any) -> Any:
            moved = isinstance(leaf, str | PathLike) and str(leaf) in moves
            return type(leaf)(moves[str(leaf)]) if moved else leaf

        return trees.map_leaves(move, state) if moves else state


def changes(saved: Mapping[str, Any], present: Mapping[str, Any]) -> Iterator[Change]:
    """The entries that differ. One that is absent counts as None."""
    for name in {**saved, **present}:
        if not _same(saved.get(name), present.get(name)):
            yield Change(name, saved.get(name), present.get(name))


def reshard(recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
    """This rank's state, from those of all ranks at another world size, if there is one."""
    if recipe.plan.speed_only:
        return reshard(recipe.inputs[0], ranks, rules)
    if any(saved.kind != recipe.kind for saved in ranks):
        return None
    found: SavedStage | None = recipe.stage.reshard(recipe, ranks, rules)
    return found


def reshard_upstream(recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
    """`reshard` for a stage that goes on from where the furthest rank stood."""
    upstream = reshard(recipe.inputs[0], [saved.inputs[0] for saved in ranks], rules)
    return upstream and max(ranks, key=lambda saved: saved.position)._replace(inputs=[upstream])


def _main_chain(stage: Any) -> list[Any]:
    """The stages from a source to `stage`, along the first input of each."""
    chain = [stage]
    while chain[-1].inputs:
        chain.append(chain[-1].inputs[0])
    return chain[::-1]


def _same(old: Any, new: Any) -> bool:
    try:
        if old == new:
            return True
    except (ValueError, RuntimeError):  # Arrays have no one truth value.
        pass
    return codec.fingerprint(old) == codec.fingerprint(new)  # NaN equals itself here.
