"""The rules by which a saved pipeline is compared with the present one."""

from __future__ import annotations

from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple, TypeAlias

from ...errors import MismatchError
from ...store import trees, urls
from ..history import Past, hooks
from ..recipe import Recipe
from ..roles import Role
from ..saved import SavedStage
from .explain import needs_allow
from .matching import Change, last_step
from .outcome import Edit, Outcome
from .withheld import Withheld

RankStates: TypeAlias = list[SavedStage]  # One stage as each rank saved it.

USE_LANES = (
    "The world size can change only where shard() or its.lanes() is followed by nothing but map, "
    "batch, prefetch and to_device, with no skipping, and random_map before any batch. Put the "
    "other stages, such as repeat, before the shard or inside its.lanes()"
)


class OtherShardError(MismatchError):
    """The state is another rank's."""


class RestoreRules(NamedTuple):
    """What may differ at one point of the walk from the last stage up to the sources."""

    outcome: Outcome  # What has been found so far in this stage, and upstream of it.
    allow: frozenset[str] = frozenset()
    epoch: int = 0
    all_ranks: Callable[[], list[SavedStage]] = list  # Gives the ranks' states, as far as it can.
    branch: str = ""  # For messages: which input of which stage the walk is in.
    resizing_is_safe: bool = True  # Whether all the stages downstream allow resizing.
    reread_by: str = ""  # The stage downstream that will read past elements again, if there is one.
    # Whether other values would move elements, in that past or between the parts of a split.
    values_shift: bool = False
    general_branch: str = ""  # The same as `branch`, with no numbers of lanes or opened inputs.
    past: Past | None = None  # It is None where stages are only rebuilt.
    downstream: tuple[Role, ...] = ()  # The roles of this stage and of those after it.
    has_withheld: bool = False  # Whether this stage's state has URLs without their secrets.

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

    def describe(self, recipe: Recipe, what: str | Change) -> tuple[str, str]:
        """Return the `text` and the `summary` of an `Edit`."""
        return f"{self.name(recipe)} {what}", f"{self.general_name(recipe)} {what}"

    def require(
        self, allowance: str, text: str, error: Any = MismatchError, undo: str = "Put it back"
    ) -> None:
        """Raise for the difference `text`, unless `allow` has `allowance`."""
        if self.reread_by:
            raise error(f"{text}. Put it back to resume: {self.reread_by} has to read it again")
        if allowance not in self.allow:
            raise needs_allow(allowance, text, undo, error)
        self.outcome.altered = True

    def accept_if_allowed(self, allowance: str, text: str, error: Any = MismatchError) -> None:
        """Record a difference for a warning if `allow` has `allowance`, and raise if not."""
        self.require(allowance, text, error)
        self.outcome.warnings.append(text)

    def accept_edit(self, recipe: Recipe, what: str | Change, **effects: Any) -> None:
        """The same for a change to the stage of `recipe`. `effects` are the fields of an `Edit`."""
        text, summary = self.describe(recipe, what)
        undo = "Undo that" if isinstance(what, str) else f"Set {what.name}={what.saved!r}"
        self.require("stages", text, undo=undo)
        self.outcome.edits.append(Edit(text, summary, **effects))

    def refusal(self, recipe: Recipe, change: Change) -> MismatchError:
        advice = f"Set {change.name}={change.saved!r} to resume"
        return MismatchError(f"{self.name(recipe)} {change}. {advice}")

    def load_upstream(self, node: Any, saved: SavedStage, holder: Recipe) -> Callable[[Any], bool]:
        """Load an input. Return a test of whether a saved element stands for a removed file."""
        return self.removal_test(holder, node.load(saved, self.upstream_of(holder)))

    def removal_test(self, holder: Recipe, outcome: Outcome) -> Callable[[Any], bool]:
        """The same test, for the files that are removed according to `outcome`."""
        if not outcome.removed_paths:
            return lambda _: False
        return hooks.removal_test(holder, outcome.removed_paths[:], self)

    def relocate(self, state: Any) -> Any:
        """Point the paths in a state at the place where their files are now."""
        moves = self.outcome.moved_files

        def move(leaf: Any) -> Any:
            if type(leaf) is Withheld:
                return leaf.with_secret(moves)
            if not isinstance(leaf, str | PathLike) or str(leaf) not in moves:
                return leaf
            kind: Any = type(leaf)
            is_text = kind in (str, urls.UrlWithOptions)
            return moves[str(leaf)] if is_text else kind(moves[str(leaf)])

        return trees.map_leaves(move, state) if moves or self.has_withheld else state


def reshard(recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
    """This rank's state, from those of all ranks at another world size, if there is one."""
    if recipe.plan.speed_only:
        return reshard(recipe.inputs[0], ranks, rules)
    step = last_step(recipe, ranks[0], rules.name(recipe))
    if step.action == "added" and step.key is None:  # The load that follows will add the stage.
        return reshard(recipe.inputs[0], ranks, rules)
    if step.action == "removed" and len({saved.kind for saved in ranks}) == 1:
        return _reshard_input(recipe, ranks, rules)
    if any(saved.kind != recipe.kind for saved in ranks):
        return None
    found: SavedStage | None = recipe.stage.reshard(recipe, ranks, rules)
    return found


def reshard_upstream(recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
    """`reshard` for a stage that goes on from where the furthest rank stood."""
    return _reshard_input(recipe.inputs[0], ranks, rules)


def _reshard_input(upstream: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
    found = reshard(upstream, [saved.inputs[0] for saved in ranks], rules)
    return found and max(ranks, key=lambda saved: saved.position)._replace(inputs=[found])
