"""Loading a saved stage into a running one: matching, comparing, and passing edits downstream."""

from typing import Any

from ...errors import MismatchError, printable
from ..context import RunningStage
from ..functions import Identity
from ..recipe import Recipe
from ..saved import CATCH_UP, SavedStage, functions_in, traits_of
from .explain import needs_allow, side_by_side
from .matching import changes, last_step, lone_difference
from .outcome import Edit, Outcome
from .rules import RestoreRules
from .withheld import with_marks

_ON_DEVICE = "after_to_device"  # The setting of a stage that keeps elements after a `to_device`.
_SKIPS_IT, _PASSED_IT = "will not pass through it", "passed through it already"
_FORMAT_1 = "This state is in format 1, so save it once more before you remove a stage"


def load(node: RunningStage, saved: SavedStage, rules: RestoreRules | None = None) -> Outcome:
    """Check a saved state and restore it, along with everything upstream.

    Without `rules` the state has to be this very pipeline's. The result is also added to the
    outcome of the rules, so a stage need not hand it on.
    """
    rules = rules or RestoreRules(Outcome())
    recipe, downstream, outcome = node.recipe, rules.outcome, rules.outcome.part()
    rules = rules._replace(outcome=outcome)
    try:
        if recipe.plan.speed_only:
            node.inputs[0].load(saved, rules)
            node.move(node.inputs[0].position - node.position)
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
    for edit in outcome.edits:
        edit.via = node
    node.cached_snapshot = None
    downstream.add(outcome)
    return outcome


def _load_kept(node: RunningStage, saved: SavedStage, rules: RestoreRules) -> None:
    recipe = node.recipe
    if saved.kind != recipe.kind:
        raise _other_kind(recipe, saved, rules)
    _compare_settings(node, saved, rules)
    edited = compare_functions(recipe, saved, rules)
    node.move(saved.position - node.position)
    if marks := (saved.traits or {}).get("withheld"):
        saved = saved._replace(state=with_marks(saved.state, marks, node))
    upstream = rules._replace(
        outcome=rules.outcome.part(),
        downstream=(recipe.role, *rules.downstream),
        values_shift=rules.values_shift or (bool(rules.reread_by) and recipe.looks_at_values),
        has_withheld=bool(marks),
    )
    node.stage.restore_from(saved, upstream)
    _compare_devices(node, saved, upstream)
    for edit in upstream.outcome.edits:
        if not edit.is_harmless:
            _pass_through(node, edit, saved, rules)
    rules.outcome.add(upstream.outcome)
    rules.outcome.edits += edited


def _other_kind(recipe: Recipe, saved: SavedStage, rules: RestoreRules) -> MismatchError:
    advice = "Put the saved stages back to resume"
    if any(stage.kind == CATCH_UP for stage in saved.walk()):
        advice += ". A worker was gone at the save, so save once more before you change them"
    elif saved.traits is None:
        advice += f". {_FORMAT_1}"
    text = f"{rules.name(recipe)} stands where {saved.kind} was saved"
    if isinstance(lone := lone_difference(recipe, saved), Recipe):
        text = f"{rules.name(lone)} was added"
    elif lone:
        text = f"{rules.name(recipe)} stands where {lone.kind} was saved, which was removed"
    return MismatchError(f"{text}, and no allow adds or removes such a stage. {advice}")


def _compare_settings(node: RunningStage, saved: SavedStage, rules: RestoreRules) -> None:
    for change in changes(saved.settings, node.recipe.settings):
        rules.outcome.altered = True
        if change.name != _ON_DEVICE:
            found = rules.outcome.part()
            if not node.stage.accept_change(change, rules._replace(outcome=found)):
                raise rules.refusal(node.recipe, change)
            if not (found.warnings or found.edits):
                found.notes.append(f"{rules.general_name(node.recipe)} {change}")
            rules.outcome.add(found)


def compare_functions(recipe: Recipe, saved: SavedStage, rules: RestoreRules) -> list[Edit]:
    """Return the edits that the stages downstream have to accept, and report the rest."""
    edits, before = [], functions_in(saved)
    present = recipe.functions.identities() if before and rules.past else {}
    for argument in (name for name in present if name in before):
        # The `fn` of a filter or a flat map decides which elements come. That of a map does not.
        is_map = recipe.one_to_one or recipe.role.transforms
        decides = argument in ("size", "length", "key") or (argument == "fn" and not is_map)
        old = Identity(*before[argument])
        if not (difference := present[argument].difference(old, decides or rules.values_shift)):
            continue
        text, summary = rules.describe(recipe, printable(difference.text))
        only_stacks = argument == "collate"
        if not difference.is_edit or "functions" in rules.allow:
            rules.outcome.edits.append(Edit(text, summary, is_harmless=True))
        elif rules.reread_by:
            reason = f"That matters, as {rules.reread_by} reads the past again"
            raise needs_allow("functions", f"{text}. {reason}")
        elif recipe.plan.optional or recipe.plan.adopts_input or only_stacks:
            edit = Edit(text, summary, shifts=not (recipe.one_to_one or only_stacks))
            edit.effect_on_held, edit.is_of_function = "came from the old one", True
            edit.other_values = not recipe.role.only_drops
            edits.append(edit)
            rules.outcome.altered = True
        else:
            reason = "Its saved place holds only for the results that it gave before"
            raise needs_allow("functions", f"{text}. {reason}")
    return edits


def _compare_devices(node: RunningStage, saved: SavedStage, rules: RestoreRules) -> None:
    """A `to_device` is not saved, so the first stage after it that keeps elements reports it."""
    was_on_device = saved.settings.get(_ON_DEVICE)
    if was_on_device != node.recipe.settings.get(_ON_DEVICE):
        verb, effect = ("removed", _PASSED_IT) if was_on_device else ("added", _SKIPS_IT)
        if all(edit.stage[0] != _ON_DEVICE for edit in rules.outcome.edits):
            what = f"keeps elements, and a to_device before it was {verb}"
            rules.accept_edit(node.recipe, what, stage=(_ON_DEVICE, verb), effect_on_held=effect)


def _pass_through(node: RunningStage, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
    """Ask a stage to accept an edit from upstream, and add what that stage makes of it."""
    try:
        if edit.via:
            node.stage.accept_edit(edit, saved, rules)
    except MismatchError as error:
        if not edit.is_of_function or getattr(error, "allowance", None):
            raise
        # For an edited function there is another remedy, so only the stage's reason is kept.
        reason = error.args[0].removeprefix(f"{edit.text}. ").partition(". Put it back")[0]
        raise needs_allow("functions", f"{edit.text}. {reason}") from None
    recipe, plan = node.recipe, node.recipe.plan
    if (held := node.stage.count_held(edit)) is None:
        edit.uncounted.append(recipe.kind)
    elif held:
        edit.held[node] = held
    # This stage may turn other values or other draws into other positions.
    draws_decide_order = (plan.random or not plan.kind) and not plan.optional
    edit.shifts |= not (recipe.one_to_one or plan.ignores_values)
    edit.shifts |= edit.rekeys and draws_decide_order
    edit.rekeys &= plan.random_base is None
    if not recipe.role.only_drops and recipe.functions.identities():  # It picks the keys.
        edit.other_keys = False


def _load_as_added(node: RunningStage, saved: SavedStage, key: Any, rules: RestoreRules) -> None:
    """The stage counts on from the position of the one that it is put after."""
    recipe = node.recipe
    state = node.stage.state_when_added(saved.position, key, rules)
    added = SavedStage(recipe.kind, recipe.settings, recipe.data, saved.position, state, [saved])
    _load_kept(node, added, rules)
    if key is None:
        traits = traits_of(recipe) | ({"random": True} if recipe.plan.random else {})
        _accept(node, added._replace(traits=traits), "added", rules)
    else:
        what = f"was added, and the saved stages go on as its input {key!r}"
        rules.accept_edit(recipe, what, shifts=True, rekeys=True)


def _load_without_last(node: RunningStage, saved: SavedStage, rules: RestoreRules) -> None:
    if saved.traits is None:
        text = f"{rules.name(node.recipe)} was followed by a {saved.kind}, which was removed"
        raise MismatchError(f"{text}. Put it back to resume. {_FORMAT_1}")
    load(node, saved.inputs[0], rules)
    _accept(node, saved, "removed", rules)


def _accept(node: RunningStage, stage: SavedStage, action: str, rules: RestoreRules) -> None:
    """Record that `stage` was added or removed. The edits so far are upstream of it."""
    kind, traits = printable(stage.kind), stage.traits or {}
    what = "was added" if action == "added" else f"was followed by a {kind}, which was removed"
    opposite = kind, "removed" if action == "added" else "added"
    for edit in rules.outcome.edits:
        if edit.other_keys and edit.held and action == "added" and node.recipe.role.only_drops:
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
        other_values=stage.role.transforms,
        effect_on_held=_SKIPS_IT if action == "added" else _PASSED_IT,
    )


def _catch_up(node: RunningStage, saved: SavedStage, rules: RestoreRules) -> None:
    reader = "its worker was gone at the save, so the restore"
    node.load(saved.inputs[0], rules.for_rereading(reader))
    missing = saved.position - node.position
    if node.read_selected(missing)[1] < missing:
        raise MismatchError(
            f"{rules.name(node.recipe)} had given {saved.position} elements, and now ends "
            f"after {node.position}. Its functions and data have to give the same each time"
        )
