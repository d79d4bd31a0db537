"""The rules by which a saved pipeline is compared with the present one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, NamedTuple, TypeAlias

from ...errors import MismatchError
from ...store import codec, trees, urls
from ..history import Past
from ..recipe import Recipe
from ..saved import CATCH_UP, SavedStage
from .explain import way_out
from .matching import last_step, lone_difference
from .outcome import Edit, describe
from .withheld import Withheld

RankStates: TypeAlias = list[SavedStage]  # One stage as each rank saved it.

USE_LANES = (
    "The world size can change only where shard() or its.lanes() is followed by nothing but map, "
    "batch, prefetch and to_device, with no skipping. Put the other stages inside its.lanes()"
)
_FORMAT_1 = "This state is in format 1, so save it once more before you remove a stage"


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
    edits: list[Edit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # The differences that need no `allow`.
    altered: bool = False  # If so, the pipeline's length no longer says when this pass ends.
    shifted_sources: int = 0  # How many sources have their old elements at new positions.
    moved_files: dict[str, str] = field(default_factory=dict)  # From the old path to the new.
    has_withheld: bool = False  # Whether a state has URLs that were stored without a secret.
    # The warnings for added and removed files, of which the sources have checked all consequences.
    file_changes: dict[str, None] = field(default_factory=dict)
    shifts: list[Any] = field(default_factory=list)  # For each such source, how its files moved.
    # Each says whether a path is that of a removed file, or gives None if it does not know it.
    removed_paths: list[Callable[[str], bool | None]] = field(default_factory=list)
    removal_test: Any = None  # The source that adds to those says how to apply them to an element.

    def all_warnings(self) -> list[str]:
        return [*describe(self.edits), *self.file_changes, *self.warnings]


class RestoreRules(NamedTuple):
    """What may differ at one point of the walk from the last stage up to the sources."""

    report: Report
    allow: frozenset[str] = frozenset()
    epoch: int = 0
    all_ranks: Callable[[], list[SavedStage]] = list  # Gives the ranks' states, as far as it can.
    branch: str = ""  # For messages: which input of which stage the walk is in.
    resizing_is_safe: bool = True  # Whether all the stages downstream allow resizing.
    reread_by: str = ""  # The stage downstream that will read past elements again, if there is one.
    values_shift: bool = False  # Whether a stage on the way to that one looks at the values.
    general_branch: str = ""  # The same as `branch`, with no numbers of lanes or opened inputs.
    past: Past | None = None  # It is None where stages are only rebuilt.
    downstream: frozenset[str] = frozenset()  # The kinds of this stage and of those after it.

    def upstream_of(self, recipe: Recipe) -> RestoreRules:
        unchanged = recipe.plan.allows_resizing or not self.resizing_is_safe
        return self if unchanged else self._replace(resizing_is_safe=False)

    def within(self, branch: str, general: str = "") -> RestoreRules:
        general = f" in {general or branch}{self.general_branch}"
        branch = f" in {branch}{self.branch}"
        return self._replace(resizing_is_safe=False, branch=branch, general_branch=general)

    def for_rereading(self, by: str) -> RestoreRules:
        return self._replace(resizing_is_safe=False, reread_by=by)

    def name(self, recipe: Recipe) -> str:
        return f"{recipe.label}{self.branch},"

    def general_name(self, recipe: Recipe) -> str:
        return f"{recipe.label}{self.general_branch},"

    def require(
        self, allowance: str, text: str, error: Any = MismatchError, undo: str = "Put it back"
    ) -> None:
        """Raise for the difference `text`, unless `allow` has `allowance`."""
        if self.reread_by:
            raise error(f"{text}. Put it back to resume: {self.reread_by} has to read it again")
        if allowance not in self.allow:
            refusal = error()
            refusal.allowance, refusal.finding, refusal.undo = allowance, text, undo
            refusal.args = (way_out(refusal, frozenset([allowance])),)
            raise refusal
        self.report.altered = True

    def accept_if_allowed(self, allowance: str, text: str, error: Any = MismatchError) -> None:
        """Record a difference for a warning if `allow` has `allowance`, and raise if not."""
        self.require(allowance, text, error)
        self.report.warnings.append(text)

    def accept_edit(self, recipe: Recipe, what: str | Change, **effects: Any) -> None:
        """The same for a change to the stage of `recipe`. `effects` are the fields of an `Edit`."""
        text, summary = (f"{name(recipe)} {what}" for name in (self.name, self.general_name))
        undo = "Undo that" if isinstance(what, str) else f"Set {what.name}={what.saved!r}"
        self.require("stages", text, undo=undo)
        self.report.edits.append(Edit(text, summary, **effects))

    def check_kind(self, recipe: Recipe, saved: SavedStage) -> None:
        if saved.kind == recipe.kind:
            return
        advice = "Put the saved stages back to resume"
        if any(stage.kind == CATCH_UP for stage in saved.walk()):
            advice += ". A worker was gone at the save, so save once more before you change them"
        elif saved.traits is None:
            advice += f". {_FORMAT_1}"
        text = f"{self.name(recipe)} stands where {saved.kind} was saved"
        if isinstance(lone := lone_difference(recipe, saved), Recipe):
            text = f"{self.name(lone)} was added"
        elif lone:
            text = f"{self.name(recipe)} stands where {lone.kind} was saved, which was removed"
        raise MismatchError(f"{text}, and no allow adds or removes such a stage. {advice}")

    def unknown_removal(self, recipe: Recipe, saved: SavedStage) -> MismatchError:
        text = f"{self.name(recipe)} was followed by a {saved.kind}, which was removed"
        return MismatchError(f"{text}. Put it back to resume. {_FORMAT_1}")

    def refusal(self, recipe: Recipe, change: Change) -> MismatchError:
        advice = f"Set {change.name}={change.saved!r} to resume"
        return MismatchError(f"{self.name(recipe)} {change}. {advice}")

    def check_shifted_alike(self, recipe: Recipe, shifts: list[set[Any]]) -> None:
        """Raise unless the inputs that a stage pairs have all gained and lost the same files."""
        expected = max(shifts, key=len)
        has_only_grown = all(shift[0] == "grown" for shift in expected)
        for upstream, found in zip(recipe.inputs, shifts, strict=True):
            has_files = any(one.plan.inventory for one in upstream.walk())
            if found != expected and (has_files or not (has_only_grown or upstream.endless)):
                raise MismatchError(
                    f"{self.name(recipe)} pairs its inputs by position, and they have not gained "
                    "and lost the same files, so they would be misaligned. Put the files back to "
                    "resume, or change all inputs alike"
                )

    def load_upstream(self, node: Any, saved: SavedStage, holder: Recipe) -> Callable[[Any], bool]:
        """Load an input. Return a test of whether a saved element stands for a removed file."""
        known = len(self.report.removed_paths)
        node.load(saved, self.upstream_of(holder))
        return self.removal_test(holder, known)

    def removal_test(self, holder: Recipe, known: int) -> Callable[[Any], bool]:
        """The same test, for the files of `Report.removed_paths` from `known` on."""
        if not (tests := self.report.removed_paths[known:]):
            return lambda _: False
        return self.report.removal_test(holder, self.name(holder), self.downstream, tests)  # type: ignore[no-any-return]

    def relocate(self, state: Any) -> Any:
        """Point the paths in a state at the place where their files are now."""
        moves = self.report.moved_files

        def move(leaf: Any) -> Any:
            if type(leaf) is Withheld:
                return leaf.whole(moves)
            if not isinstance(leaf, str | PathLike) or str(leaf) not in moves:
                return leaf
            kind: Any = type(leaf)
            is_text = kind in (str, urls.UrlWithOptions)
            return moves[str(leaf)] if is_text else kind(moves[str(leaf)])

        return trees.map_leaves(move, state) if moves or self.report.has_withheld else state


def changes(saved: Mapping[str, Any], present: Mapping[str, Any]) -> Iterator[Change]:
    """The entries that differ. One that is absent counts as None."""
    for name in {**saved, **present}:
        if not _same(saved.get(name), present.get(name)):
            yield Change(name, saved.get(name), present.get(name))


def reshard(recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
    """This rank's state, from those of all ranks at another world size, if there is one."""
    if recipe.plan.speed_only:
        return reshard(recipe.inputs[0], ranks, rules)
    step = last_step(recipe, ranks[0], rules.name(recipe))
    if step.action == "added" and step.key is None:  # The load that follows will add the stage.
        return reshard(recipe.inputs[0], ranks, rules)
    if step.action == "removed" and len({saved.kind for saved in ranks}) == 1:
        return _furthest(ranks, reshard(recipe, [saved.inputs[0] for saved in ranks], rules))
    if any(saved.kind != recipe.kind for saved in ranks):
        return None
    found: SavedStage | None = recipe.stage.reshard(recipe, ranks, rules)
    return found


def reshard_upstream(recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
    """`reshard` for a stage that goes on from where the furthest rank stood."""
    upstream = reshard(recipe.inputs[0], [saved.inputs[0] for saved in ranks], rules)
    return _furthest(ranks, upstream)


def _furthest(ranks: RankStates, upstream: SavedStage | None) -> SavedStage | None:
    return upstream and max(ranks, key=lambda saved: saved.position)._replace(inputs=[upstream])


def _same(old: Any, new: Any) -> bool:
    try:
        if old == new:
            return True
    except (ValueError, RuntimeError):  # Arrays have no one truth value.
        pass
    return codec.fingerprint(old) == codec.fingerprint(new)  # NaN equals itself here.
