"""Which saved stage belongs to which present one, when stages have been added or removed.

Only optional stages (`Plan.optional`) may come and go. So the others divide a chain into runs of
optional stages, and each saved run is matched with the present one, keeping the order. The best
matching pairs the most stages of one kind, then the most with equal settings, and then the most
with equal functions.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ...errors import MismatchError
from ...store import codec
from ..functions import Identity
from ..recipe import Recipe, keyed
from ..saved import CATCH_UP, SavedStage, functions_in, traits_of

Score = tuple[int, int, int]


class Change(NamedTuple):
    """A setting that differs between the saved stage and the present one."""

    name: str
    saved: Any
    present: Any

    def __str__(self) -> str:
        name = self.name.lstrip("_")
        return f"was saved with {name}={self.saved!r} and now has {name}={self.present!r}"


def changes(saved: Mapping[str, Any], present: Mapping[str, Any]) -> list[Change]:
    """The entries that differ. One that is absent counts as None."""
    if _equal(saved, present):
        return []
    found = (Change(name, saved.get(name), present.get(name)) for name in {**saved, **present})
    return [change for change in found if not _same(change.saved, change.present)]


def _same(old: Any, new: Any) -> bool:
    # NaN has the same fingerprint as itself.
    return _equal(old, new) or codec.fingerprint(old) == codec.fingerprint(new)


def _equal(old: Any, new: Any) -> bool:
    try:
        return bool(old == new)
    except (ValueError, RuntimeError):  # Arrays have no one truth value.
        return False


class Step(NamedTuple):
    """How the last present stage relates to the last saved one."""

    action: Literal["kept", "added", "removed"]
    key: Any = None  # The input of an added stage that the saved pipeline has become.


class _Matching(NamedTuple):
    score: Score
    first: Step
    outcomes: frozenset[int]  # Equally good matchings differ if there are several.


_KEPT, _ADDED = Step("kept"), Step("added")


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
    unpaired = abs(len(present) - len(before))
    while True:  # Few stages are added or removed, so the search starts narrow.
        found = _match_within(present, before, base, unpaired)
        if (needed := len(present) + len(before) - 2 * found.score[0]) <= max(unpaired, 1):
            return found
        unpaired = min(needed, 2 * unpaired + 2)


def _match_within(
    present: list[Recipe], before: list[SavedStage], base: SavedStage, width: int
) -> _Matching:
    """The same among the matchings that pair no stages further than `width` places apart."""
    positions, width = [saved.position for saved in (*before, base)], max(width, 1)
    numbers: dict[Any, int] = {}  # One for each sequence of outcomes.
    # The best matching of present[i:] and before[j:]. Where `may_add` is False, a removal came
    # last. That puts the additions of a gap before its removals, so that it has one order.
    end = _Matching((0, 0, 0), _KEPT, frozenset([-1]))
    best = {(len(present), len(before), may_add): end for may_add in (False, True)}

    def extend(rest: _Matching, step: Step, gain: Score, outcome: Any) -> _Matching:
        outcomes = (numbers.setdefault((outcome, n), len(numbers)) for n in rest.outcomes)
        a, b, c = map(sum, zip(rest.score, gain, strict=True))
        return _Matching((a, b, c), step, frozenset(outcomes))

    for i in reversed(range(len(present) + 1)):
        for j in reversed(range(max(i - width, 0), min(i + width, len(before)) + 1)):
            kept, added, removed = [], [], []
            if (rest := best.get((i + 1, j + 1, True))) and present[i].kind == before[j].kind:
                gain = 1, _same_settings(present[i], before[j]), _same_code(present[i], before[j])
                kept = [extend(rest, _KEPT, gain, _outcome(present[i], positions[j], j))]
            if rest := best.get((i + 1, j, True)):
                added = [extend(rest, _ADDED, (0, 0, 0), _outcome(present[i], positions[j], None))]
            if rest := best.get((i, j + 1, False)):
                removed = [rest._replace(first=Step("removed"))]
            for may_add, options in (False, kept + removed), (True, kept + added + removed):
                if options:
                    winner = max(options, key=lambda option: option.score)
                    ties = {n for one in options if one.score == winner.score for n in one.outcomes}
                    best[i, j, may_add] = winner._replace(outcomes=frozenset(sorted(ties)[:2]))
    return best.get((0, 0, True), end)


def _same_code(recipe: Recipe, saved: SavedStage) -> int:
    """Return 2 for the same functions, and 1 for the same code with other values."""
    before, present = functions_in(saved), recipe.functions.identities()
    found = [present[name].difference(Identity(*before[name])) for name in present.keys() & before]
    return min((2 if one is None else not one.is_edit for one in found), default=0)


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
    tied = [key for key in found if found[key][0] == fit or not any(fit[:2])]
    if len(tied) > 1:
        raise MismatchError(
            f"the saved stages could be any of the inputs {tied} of the new {adopter.kind} up to "
            f"{name} so the restore cannot tell which goes on. Make the change in two steps, with "
            f"a save in between: first a {adopter.kind} of the old pipeline alone, then the rest"
        )
    return matching


def required_part(recipe: Recipe, saved: SavedStage) -> tuple[Recipe, SavedStage]:
    """Return both pipelines without the optional stages at their ends."""
    present, base = _present_run(recipe)
    return base, _saved_run(saved, present)[1]


def lone_difference(recipe: Recipe, saved: SavedStage) -> Recipe | SavedStage | None:
    """Return the last required stage of one pipeline, if the two are alike without it."""
    base, saved_base = required_part(recipe, saved)
    without_new = [(upstream, saved) for upstream in base.inputs[:1]]
    without_old = [(recipe, upstream) for upstream in saved_base.inputs[:1]]
    for lone, pairs in (base, without_new), (saved_base, without_old):
        for new, old in (_required_stages(*required_part(*pair)) for pair in pairs):
            if _kinds(new) == _kinds(old):
                return lone
    return None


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
        base, saved_base = required_part(new[-1].inputs[0], old[-1].inputs[0])
        new.append(base)
        old.append(saved_base)
    return new, old


def _kinds(stages: list[Any]) -> list[str]:
    return [stage.kind for stage in stages]
