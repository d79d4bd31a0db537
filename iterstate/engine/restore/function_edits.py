"""What a restore does about a function that differs from the saved one."""

from __future__ import annotations

from collections.abc import Iterator

from ...errors import MismatchError, printable
from ..functions import Difference, Identity
from ..recipe import Recipe
from ..saved import SavedStage, functions_in
from .explain import way_out
from .outcome import Edit
from .rules import RestoreRules


def differences(
    recipe: Recipe, saved: SavedStage, rules: RestoreRules
) -> Iterator[tuple[str, Difference]]:
    """Yield how each function differs, with the name of its argument."""
    before = functions_in(saved)
    for argument, present in recipe.functions.identities().items() if before else ():
        # The `fn` of a filter or a flat map decides which elements come. That of a map does not.
        is_map = recipe.one_to_one or recipe.role.transforms
        decides = argument in ("size", "length", "key") or (argument == "fn" and not is_map)
        if argument in before and (
            found := present.difference(Identity(*before[argument]), decides or rules.values_shift)
        ):
            yield argument, found


def compare(recipe: Recipe, saved: SavedStage, rules: RestoreRules) -> list[Edit]:
    """Return the edits that the stages downstream have to accept, and report the rest."""
    edits = []
    for argument, (what, is_edit) in differences(recipe, saved, rules) if rules.past else ():
        text, summary = (
            f"{name(recipe)} {printable(what)}" for name in (rules.name, rules.general_name)
        )
        only_stacks = argument == "collate"
        if not is_edit or "functions" in rules.allow:
            rules.outcome.edits.append(Edit(text, summary, is_harmless=True))
        elif rules.reread_by:
            raise refusal(text, f"That matters, as {rules.reread_by} reads the past again")
        elif recipe.plan.optional or recipe.plan.adopts_input or only_stacks:
            edit = Edit(text, summary, shifts=not (recipe.one_to_one or only_stacks))
            edit.effect_on_held, edit.is_of_function = "came from the old one", True
            edits.append(edit)
            rules.outcome.altered = True
        else:
            raise refusal(text, "Its saved place holds only for the results that it gave before")
    return edits


def refusal(text: str, reason: str) -> MismatchError:
    """Return the error for an edit that only `allow={"functions"}` gets past."""
    error = MismatchError()
    error.allowance, error.finding, error.undo = "functions", f"{text}. {reason}", "Undo that"
    error.args = (way_out(error, frozenset(["functions"])),)
    return error


def from_downstream(edit: Edit, error: MismatchError) -> MismatchError:
    """Reword a later stage's refusal of an edited function."""
    reason = error.args[0].removeprefix(f"{edit.text}. ").partition(". Put it back")[0]
    return refusal(edit.text, reason)
