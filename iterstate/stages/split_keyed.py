"""A part of a split by key: a filter that keeps the keys whose hash lies in its range."""

import os
from collections.abc import Callable
from typing import Any

from .. import args
from ..engine import Change, Context, Edit, Node, Plan, Recipe, RestoreRules, Role, SavedStage
from ..engine.restore.explain import needs_allow
from ..engine.restore.load import compare_functions
from ..engine.restore.matching import changes
from ..engine.watch import FOR_FILTERS, watch_for
from ..store.objects import uses_builtin
from .filter import Filter
from .split import MOVES, Fractions, edges_of, leaking, number_of, refusal
from .split_hash import HASHES, hasher


class KeyedSplit(Filter):
    def __init__(self, upstream: Node, key: Callable[[Any], Any], low: int, high: int) -> None:
        recipe = self.node.recipe
        hash_of = hasher(recipe.settings["seed"], recipe.settings["_nesting"], _folders(recipe))
        is_checked = False

        def is_in_part(element: Any) -> bool:
            nonlocal is_checked
            found = hash_of(key(element))
            if not is_checked:
                if hash_of(key(element)) != found:
                    raise ValueError(
                        "the key of a split gave two results for one element, so the parts would "
                        "overlap. Return an id of the element, and draw or count nothing"
                    )
                _check_opened_splits(recipe, upstream)
                is_checked = True
            return low <= found < high

        self.upstream, self.fn = upstream, is_in_part
        self.watch = watch_for(self.node.context, key, "the key of a split", FOR_FILTERS)

    @classmethod
    def plan(  # type: ignore[override]
        cls, upstream: Recipe, fractions: Fractions, part: Any, key: Any, seed: int
    ) -> Plan:
        args.function("key", key)
        if unstable := [one for one in (hash, id) if key is one or uses_builtin(key, one.__name__)]:
            raise ValueError(
                f"the key uses {unstable[0].__name__}(), which gives other results in each "
                "process, so the parts would overlap. Return the value itself, and split hashes it"
            )
        seed, number = args.whole("seed", seed, None), number_of(fractions, part)
        # A part holds only one range of hashes, so a split of it needs another hash.
        earlier = (one for one in upstream.walk(every_lane=True) if _has_seed(one, seed))
        nesting = max((one.settings["_nesting"] + 1 for one in earlier), default=0)
        settings = {"fractions": fractions, "part": part, "seed": seed, "_nesting": nesting}
        low, high = edges_of(fractions, HASHES)[number : number + 2]
        return Plan("split", settings, {"key": key}, arguments=(key, low, high))

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        return context._replace(is_split=True)

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        super().restore_from(saved, rules._replace(values_shift=True))

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        raise refusal(self.node.recipe, change, rules)

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        if (edit.other_values or edit.reshapes) and "functions" not in rules.allow:
            name = rules.name(self.node.recipe)
            cause = f"It may change the keys that {name} gets as the results of its function"
            finding = f"{edit.text}. {cause}. {MOVES}"
            raise leaking(needs_allow("functions", finding, "Make that change after the split"))


def _has_seed(recipe: Recipe, seed: int) -> bool:
    return isinstance(recipe.role, _KeyedSplitRole) and recipe.settings["seed"] == seed


def _folders(recipe: Recipe) -> tuple[str, ...]:
    """Return the local folders of the paths that may come to a stage."""
    found = (one.plan.inventory.listing.folder for one in recipe.walk() if one.role.gives_paths)
    return tuple(folder for folder in found if os.path.isabs(folder) and folder != os.sep)


def _check_opened_splits(recipe: Recipe, upstream: Node) -> None:
    """Raise for a split inside an interleave, which the plan could not count."""
    seed, nesting = recipe.settings["seed"], recipe.settings["_nesting"]
    for node in upstream.walk():
        if _has_seed(node.recipe, seed) and node.recipe.settings["_nesting"] == nesting:
            raise ValueError(
                f"{recipe.label}, has the same seed as a split inside an interleave before it, so "
                "it would not divide that part. Give it another seed"
            )


class _KeyedSplitRole(Role, kinds=["split"]):
    setting = "_nesting"
    is_stateless = splits = selects_by_value = True

    def check_restart(self, recipe: Recipe, saved: SavedStage, rules: RestoreRules) -> None:
        for change in changes(saved.settings, recipe.settings):
            raise refusal(recipe, change, rules)
        compare_functions(recipe, saved, rules)
