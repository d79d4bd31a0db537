"""Which saved stage belongs to which present one, when stages have been added or removed.

Only optional stages (`Plan.optional`) may come and go. So the others divide a chain into runs of
optional stages, and each saved run is matched with the present one, keeping the order. The best
matching pairs the most stages of one kind, and then the most with equal settings.
"""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple

from ..errors import MismatchError
from .recipe import Recipe, keyed
from .saved import CATCH_UP, SavedStage, traits_of

Score = tuple[int, int]


class Step(NamedTuple):
    """How the last present stage relates to the last saved one."""

    action: Literal["kept", "added", "removed"]
    key: Any = None  # The input of an added stage that the saved pipeline has become.


class _Matching(NamedTuple):
    score: Score
    first: Step
    outcomes: frozenset[tuple[Any, ...]]  # Equally good matchings differ if there are several.


_KEPT = Step("kept")


def last_step(recipe: Recipe, saved: SavedStage, name: str, may_nest: bool = False) -> Step:
    """Match the runs that end with `recipe` and `saved`, and return the step for those two.

    It is "kept" if no matching is possible, so that the usual comparison says what differs. With
    `may_nest`, a stage that adopts an input may adopt one of its own kind.
    """
    plan = recipe.plan
    if recipe.kind == saved.kind and not (plan.optional or (may_nest and plan.adopts_input)):
        return _KEPT
    present, base = _present_run(recipe)
    before, saved_base = _saved_run(saved, present)
    if saved_base.kind == CATCH_UP:
        return _KEPT
    may_adopt = base.plan.adopts_input and (may_nest or base.kind != saved_base.kind)
    if may_adopt and (adoption := _adopt(present, base, saved, name)):
        return _only_step(adoption, name)
    if base.kind != saved_base.kind or _kinds(present) == _kinds(before):
        return _KEPT
    return _only_step(_match(present, before, saved_base), name)


def _only_step(matching: _Matching, name: str) -> Step:
    if len(matching.outcomes) > 1:
        raise MismatchError(
            f"the stages up to {name} can be matched with the saved ones in several ways, which "
            "would give different elements. Make the change in two steps, with a save in between: "
            "first remove the stages that go or move, and then add the others"
        )
    return matching.first


def _match(present: list[Recipe], before: list[SavedStage], base: SavedStage) -> _Matching:
    """Return the best matching of two runs, each from its last stage back to before its first."""
    positions = [saved.position for saved in (*before, base)]

    @functools.cache
    def best(i: int, j: int, may_add: bool) -> _Matching | None:
        """`may_add` puts the additions of a gap before its removals, so that it has one order."""
        if i == len(present) and j == len(before):
            return _Matching((0, 0), _KEPT, frozenset([()]))
        options = []
        if i < len(present):
            recipe = present[i]
            if (
                j < len(before)
                and recipe.kind == before[j].kind
                and (rest := best(i + 1, j + 1, True))
            ):
                gain = 1, _same_settings(recipe, before[j])
                options.append(_extend(rest, _KEPT, gain, _outcome(recipe, positions[j], j)))
            if may_add and (rest := best(i + 1, j, True)):
                outcome = _outcome(recipe, positions[j], None)
                options.append(_extend(rest, Step("added"), (0, 0), outcome))
        if j < len(before) and (rest := best(i, j + 1, False)):
            options.append(rest._replace(first=Step("removed")))
        if not options:
            return None
        winner = max(options, key=lambda option: option.score)
        ties = [option.outcomes for option in options if option.score == winner.score]
        return winner._replace(outcomes=frozenset().union(*ties))

    found = best(0, 0, True)
    assert found  # Adding all present stages and removing all saved ones is always possible.
    return found


def _extend(rest: _Matching, step: Step, gain: Score, outcome: Any) -> _Matching:
    outcomes = frozenset((outcome, *later) for later in rest.outcomes)
    return _Matching((rest.score[0] + gain[0], rest.score[1] + gain[1]), step, outcomes)


def _same_settings(recipe: Recipe, saved: SavedStage) -> bool:
    return repr(recipe.settings) == repr(saved.settings)


def _outcome(recipe: Recipe, position: int, saved_index: int | None) -> Any:
    """Return what a matching decides for one present stage, as far as its elements can tell."""
    if not recipe.plan.kind:  # A user's stage may have any state.
        return saved_index
    return position if recipe.plan.random and recipe.plan.optional else None


def _adopt(upper: list[Recipe], adopter: Recipe, saved: SavedStage, name: str) -> _Matching | None:
    """Find the input of `adopter` that the saved pipeline has become, and match through it."""
    found = {}
    for key, source in keyed(adopter.upstream).items():
        lower, base = _present_run(source)
        before, saved_base = _saved_run(saved, upper + lower)
        new, old = _required_stages(base, saved_base)
        if _kinds(new) != _kinds(old):
            continue
        same_data = repr(new[-1].data) == repr(old[-1].data)
        paths = traits_of(new[-1]).get("paths")
        same_paths = paths is not None and paths == (old[-1].traits or {}).get("paths")
        if same_data or adopter.kind != saved_base.kind:
            matching = _match([*upper, adopter, *lower], before, saved_base)
            fit = same_data, same_paths, sum(map(_same_settings, new, old)), matching.score
            step = Step("added", key) if not upper else matching.first
            found[key] = fit, matching._replace(first=step)
    if not found:
        return None
    fit, matching = max(found.values(), key=lambda pair: pair[0])
    rivals = [key for key in found if found[key][0] == fit or not any(fit[:2])]
    if len(rivals) > 1:
        raise MismatchError(
            f"the saved stages could be any of the inputs {rivals} of the new {adopter.kind} up to "
            f"{name} so the restore cannot tell which goes on. Make the change in two steps, with "
            f"a save in between: first a {adopter.kind} of the old pipeline alone, then the rest"
        )
    return matching


def _present_run(recipe: Recipe) -> tuple[list[Recipe], Recipe]:
    """Return the optional stages from `recipe` upstream, and the first that is not optional."""
    run = []
    while recipe.plan.optional or recipe.plan.speed_only:
        run += [recipe] * recipe.plan.optional
        recipe = recipe.inputs[0]
    return run, recipe


def _saved_run(saved: SavedStage, present: list[Recipe]) -> tuple[list[SavedStage], SavedStage]:
    """The same for saved stages. Format 1 does not say which are optional, but `present` may."""
    run = []
    while saved.kind in _kinds(present) if saved.traits is None else "optional" in saved.traits:
        run.append(saved)
        saved = saved.inputs[0]
    return run, saved


def _required_stages(recipe: Recipe, saved: SavedStage) -> tuple[list[Recipe], list[SavedStage]]:
    """Return both pipelines' stages that are not optional, along the first input of each."""
    new, old = [recipe], [saved]
    while new[-1].inputs and old[-1].inputs:
        run, base = _present_run(new[-1].inputs[0])
        new.append(base)
        old.append(_saved_run(old[-1].inputs[0], run)[1])
    return new, old


def _kinds(stages: list[Any]) -> list[str]:
    return [stage.kind for stage in stages]
