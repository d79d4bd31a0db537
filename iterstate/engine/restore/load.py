"""Loading a saved stage into a running one: matching, comparing, and passing edits downstream."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...errors import MismatchError, printable
from ..recipe import Recipe
from ..saved import CATCH_UP, SavedStage, traits_of
from . import function_edits
from .comparison import side_by_side
from .matching import last_step
from .outcome import Edit
from .rules import RestoreRules, changes
from .withheld import with_marks

if TYPE_CHECKING:
    from ..node import Node

_ON_DEVICE = "after_to_device"  # The setting of a stage that keeps elements after a `to_device`.
_SKIPS_IT, _PASSED_IT = "will not pass through it", "passed through it already"

# Each may give a state to start from, where a change leaves the saved states no place to go on.
NEW_STARTS: list[Callable[[Recipe, list[SavedStage], RestoreRules], SavedStage | None]] = []


def load(node: Node, saved: SavedStage, rules: RestoreRules) -> None:
    """Check a saved state and restore it, along with everything upstream."""
    recipe, edits = node.recipe, rules.report.edits
    known = len(edits)
    try:
        if recipe.plan.speed_only:
            node.inputs[0].load(saved, rules)
            node.meter.move(node, node.inputs[0].position - node.position)
            node.stage.restore(None)
        elif saved.kind == CATCH_UP:
            _catch_up(node, saved, rules)
        else:
            step = last_step(recipe, saved, rules.name(recipe), "stages" in rules.allow)
            if step.action == "removed":
                _load_without_last(node, saved, rules)
            elif step.action == "added":
                _load_as_added(node, saved, step.key, rules)
            else:
                _load_kept(node, saved, rules)
    except MismatchError as error:  # Of the tables that show a difference, the longest is kept.
        error.comparison = side_by_side(saved, node) or error.comparison
        raise
    for edit in edits[known:]:
        edit.via = node
    node.cached_snapshot = None


def _load_kept(node: Node, saved: SavedStage, rules: RestoreRules) -> None:
    recipe, stage, report = node.recipe, node.stage, rules.report
    rules.check_kind(recipe, saved)
    for change in changes(saved.settings, recipe.settings):
        said = len(report.warnings), len(report.edits)
        if change.name != _ON_DEVICE and not stage.accept_change(change, rules):
            raise rules.refusal(recipe, change)
        if change.name != _ON_DEVICE and said == (len(report.warnings), len(report.edits)):
            report.notes.append(f"{rules.general_name(recipe)} {change}")
        report.altered = True
    edited = function_edits.compare(recipe, saved, rules)
    known = len(report.edits)
    node.meter.move(node, saved.position - node.position)
    if marks := (saved.traits or {}).get("withheld"):
        saved = saved._replace(state=with_marks(saved.state, marks, node))
        report.has_withheld = True
    shifts = rules.values_shift or (bool(rules.reread_by) and recipe.looks_at_values)
    downstream = rules.downstream | {recipe.kind}
    stage.restore_from(saved, rules._replace(downstream=downstream, values_shift=shifts))
    was_on_device = saved.settings.get(_ON_DEVICE)
    if was_on_device != recipe.settings.get(_ON_DEVICE):
        verb, effect = ("removed", _PASSED_IT) if was_on_device else ("added", _SKIPS_IT)
        if not any("to_device before it" in edit.text for edit in report.edits[known:]):
            what = f"keeps elements, and a to_device before it was {verb}"
            rules.accept_edit(recipe, what, effect_on_held=effect)
    for edit in report.edits[known:]:
        if not edit.is_harmless:
            _pass_through(node, edit, saved, rules)
    report.edits += edited


def _pass_through(node: Node, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
    try:
        if edit.via:
            node.stage.accept_edit(edit, saved, rules)
    except MismatchError as error:
        raise (
            function_edits.from_downstream(edit, error) if edit.is_of_function else error
        ) from None
    edit.count(node, node.stage.count_held(edit))
    edit.pass_through(node.recipe)


def _load_as_added(node: Node, saved: SavedStage, key: Any, rules: RestoreRules) -> None:
    """The stage counts on from the position of the one that it is put after."""
    recipe, known = node.recipe, len(rules.report.edits)
    state = node.stage.state_when_added(saved.position, key, rules)
    added = SavedStage(recipe.kind, recipe.settings, recipe.data, saved.position, state, [saved])
    _load_kept(node, added, rules)
    if key is None:
        traits = traits_of(recipe) | ({"random": True} if recipe.plan.random else {})
        _accept(node, added._replace(traits=traits), "added", known, rules)
    else:
        what = f"was added, and the saved stages go on as its input {key!r}"
        rules.accept_edit(recipe, what, shifts=True, rekeys=True)


def _load_without_last(node: Node, saved: SavedStage, rules: RestoreRules) -> None:
    if saved.traits is None:
        raise rules.unknown_removal(node.recipe, saved)
    known = len(rules.report.edits)
    load(node, saved.inputs[0], rules)
    _accept(node, saved, "removed", known, rules)


def _accept(node: Node, stage: SavedStage, action: str, known: int, rules: RestoreRules) -> None:
    """Record that `stage` was added or removed. The edits from `known` on are upstream of it."""
    kind, traits = printable(stage.kind), stage.traits or {}
    what = "was added" if action == "added" else f"was followed by a {kind}, which was removed"
    opposite = kind, "removed" if action == "added" else "added"
    for edit in rules.report.edits[known:]:
        if edit.other_keys and edit.held and action == "added" and node.recipe.plan.only_drops:
            raise MismatchError(
                f"{edit.text}, and {rules.name(node.recipe)} {what}. The elements that are held "
                "between the two have the old keys, so put that filter before the stage that "
                "holds them"
            )
        if edit.stage == opposite and edit.held and "one_to_one" in traits:
            fate = "pass through it twice" if action == "added" else "miss it"
            raise MismatchError(
                f"{edit.text}, and {rules.name(node.recipe)} {what}. If that {kind} has moved, the "
                f"elements held in between would {fate}, so put it back. "
                "If the two are unrelated, make the change in two steps"
            )
    rules.accept_edit(
        node.recipe,
        what,
        stage=(kind, action),
        shifts="one_to_one" not in traits,
        rekeys="random" in traits,
        reshapes="reshapes" in traits,
        effect_on_held=_SKIPS_IT if action == "added" else _PASSED_IT,
    )


def _catch_up(node: Node, saved: SavedStage, rules: RestoreRules) -> None:
    reader = "its worker was gone at the save, so the restore"
    node.load(saved.inputs[0], rules.for_rereading(reader))
    missing = saved.position - node.position
    if node.read_selected(missing)[1] < missing:
        raise MismatchError(
            f"{rules.name(node.recipe)} had given {saved.position} elements, and now ends "
            f"after {node.position}. Its functions and data have to give the same each time"
        )
