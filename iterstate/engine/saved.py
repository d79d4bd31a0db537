"""A pipeline's state in its three forms: a snapshot, a tree of saved stages, and a stored list."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from ..errors import CorruptError
from ..store import trees, urls
from .recipe import Recipe
from .roles import Role, role_of

# (recipe, position, state, *the inputs' snapshots). It is a bare tuple because one is taken for
# every element. The state may be a function that gives the state.
Snapshot: TypeAlias = tuple[Any, ...]

CATCH_UP = "catch_up"  # The stored kind of what `catch_up` makes.
_MAX_PATHS = 48  # The most characters that a state keeps of a source's paths.


class SavedStage(NamedTuple):
    """One stage of a saved pipeline. The fields are part of the stored format."""

    kind: str
    settings: dict[str, Any]
    data: dict[str, Any]
    position: int
    state: Any
    inputs: list[SavedStage]
    traits: dict[str, Any] | None = None  # See `traits_of`. Format 1 has none.

    @property
    def role(self) -> Role:
        return role_of(self.kind, self.settings, self.state, self.inputs)

    def walk(self) -> Iterator[SavedStage]:
        for saved in self.inputs:
            yield from saved.walk()
        yield self

    def outline(self) -> list[Any]:
        """Which stages there were, without how far they had come."""
        return [[saved.kind, saved.settings, saved.data] for saved in self.walk()]


class RemoteSnapshot(NamedTuple):
    """The snapshot of a pipeline that runs in another process."""

    recipe: Any
    position: int
    fetch: Callable[[int], SavedStage]  # Gives the state at a position.


def catch_up(earlier: SavedStage, position: int) -> SavedStage:
    """Return a state that is loaded by loading an earlier one and reading on to `position`."""
    if earlier.position == position:
        return earlier
    return SavedStage(CATCH_UP, {}, {}, position, None, [earlier])


def to_saved(snapshot: Snapshot, secrets: dict[int, Any] | None = None) -> SavedStage:
    """Evaluate a snapshot. `secrets` collects what the sources met so far want redacted."""
    if isinstance(snapshot, SavedStage):
        return snapshot
    redacted = {} if secrets is None else secrets
    if isinstance(snapshot, RemoteSnapshot):
        found = (recipe.plan.redacted for recipe in snapshot.recipe.walk(every_lane=True))
        redacted.update((id(one), one) for one in found if one)
        return snapshot.fetch(snapshot.position)
    recipe, position, state, *inputs = snapshot
    state = state() if callable(state) else state
    upstream = [to_saved(one, redacted) for one in inputs]
    if recipe.plan.redacted:
        redacted[id(recipe.plan.redacted)] = recipe.plan.redacted
    traits = traits_of(recipe)
    if inputs:  # `RestoreRules.relocate` puts the URLs back, as they are signed at the restore.
        state, marks = withhold(state, ChainMap(*redacted.values()))
        traits |= {"withheld": marks} if marks else {}
    return SavedStage(recipe.kind, recipe.settings, recipe.data, position, state, upstream, traits)


class Mark(NamedTuple):
    """A leaf that was stored without its secret. The fields are part of the stored format."""

    number: int  # Among the leaves of the state.
    check: int  # See `urls.check_of`.
    is_listed: bool  # Whether a source upstream has it in `Plan.redacted`.
    signed_hosts: list[str]


def withhold(state: Any, listed: Mapping[str, str]) -> tuple[Any, list[list[Any]]]:
    """Return a state without its secrets, and the marks from which `with_marks` restores them."""
    is_signed = urls.has_signature(state)
    if not is_signed and not urls.has_options(state):
        return state, []
    marks, numbers = list[list[Any]](), count()

    def hide(leaf: Any) -> Any:
        number = next(numbers)
        if isinstance(leaf, str) and leaf in listed:
            public, is_listed = listed[leaf], True
        elif urls.carries_options(leaf) or (is_signed and urls.is_signed(leaf)):
            public, is_listed = urls.public_form(leaf), False
        else:
            return leaf
        marks.append([*Mark(number, urls.check_of(leaf), is_listed, urls.signed_hosts_in(public))])
        return public

    return trees.map_leaves(hide, state), marks


def traits_of(recipe: Recipe) -> dict[str, Any]:
    """Return what a restore may need to know of a stage that is no longer there.

    A source's "paths" are only shown, and never compared. "functions" has their identities. The
    other traits say that a stage may be removed, and what that does to the stream.
    """
    plan, traits = recipe.plan, dict[str, Any]()
    if "paths" in plan.options:
        paths = repr(plan.options["paths"])
        traits["paths"] = paths if len(paths) <= _MAX_PATHS else f"...{paths[3 - _MAX_PATHS :]}"
    if identities := recipe.functions.identities():
        traits["functions"] = {name: identity.stored() for name, identity in identities.items()}
    if plan.optional:
        flags = {"optional": True, "one_to_one": recipe.one_to_one}
        flags["reshapes"] = bool(recipe.role.gives_batches)
        flags["random"] = plan.random or not plan.kind
        traits |= {name: True for name, is_set in flags.items() if is_set}
    return traits


def functions_in(saved: SavedStage) -> dict[str, list[Any]]:
    """Return the stored identities of a stage's functions. Formats 1 and 2 have none."""
    return (saved.traits or {}).get("functions", {})  # type: ignore[no-any-return]


def forget_values(tree: SavedStage) -> SavedStage:
    """Drop what the functions' values were, as they may depend on the rank and the world size."""
    for saved in tree.walk():
        for identity in functions_in(saved).values():
            identity[2] = {}
    return tree


def flatten(tree: SavedStage) -> list[dict[str, Any]]:
    """The stages from the sources on, each with the number of its inputs."""
    return [saved._asdict() | {"inputs": len(saved.inputs)} for saved in tree.walk()]


def unflatten(rows: list[dict[str, Any]]) -> SavedStage:
    stack: list[SavedStage] = []
    try:
        for row in rows:
            inputs: Any = [stack.pop() for _ in range(row["inputs"])][::-1]
            stack.append(SavedStage(**row | {"inputs": inputs}))
        (tree,) = stack
    except (LookupError, TypeError, ValueError) as error:
        raise CorruptError(f"its stages do not form a pipeline: {error!r}") from error
    return tree
