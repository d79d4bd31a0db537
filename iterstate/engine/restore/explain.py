"""What a refused restore says: the `allow` that it needs, and both pipelines side by side."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple, TypeVar

from ...errors import MismatchError, printable
from ..context import RunningStage
from ..recipe import Recipe, brief
from ..saved import CATCH_UP, SavedStage, functions_in, traits_of
from .matching import changes

T = TypeVar("T")


def needs_allow(
    allowance: str, finding: str, undo: str = "Undo that", error_class: Any = MismatchError
) -> MismatchError:
    """Return the error for a difference that only `allow={allowance}` gets past."""
    error: MismatchError = error_class(_advice(finding, undo, {allowance}))
    error.allowance, error.finding, error.undo = allowance, finding, undo
    return error


def _advice(finding: str, undo: str, allow: Iterable[str]) -> str:
    names = ", ".join(f'"{name}"' for name in sorted(allow))
    text = f"{finding}. {undo} to resume, or accept that with allow={{{names}}}"
    return text + ", but only if the functions give the same results" * ("functions" in allow)


def with_advice(prepare: Callable[[frozenset[str]], T], allow: frozenset[str]) -> T:
    """Return `prepare(allow)`. If that is refused, say all that it needs, or that nothing helps."""
    try:
        return prepare(allow)
    except MismatchError as error:
        if error.allowance:
            error.args = (_explain(error, prepare, allow),)
        raise


def _explain(first: MismatchError, prepare: Callable[[Any], Any], allow: frozenset[str]) -> str:
    # Only what is needed is named. But "stages" stays, as it decides how stages are matched.
    error, allow = first, allow & {"stages"}
    while error.allowance and error.allowance not in allow:
        allow |= {error.allowance}
        first = error if error.finding.startswith(first.finding) else first  # It says more.
        try:
            prepare(allow)
        except MismatchError as later:
            error = later
            continue
        except Exception:  # The restore that has the allowance will raise it.
            pass
        return _advice(first.finding, first.undo, allow)
    reason: str = error.args[0]
    return reason if first.finding in reason else f"{first.finding}. No allow is enough: {reason}"


class _Call(NamedTuple):
    """One stage, as a line of the table."""

    prefix: str
    kind: str
    shown: str  # Its function, or its paths.
    values: dict[str, Any]

    def text(self, differing: Sequence[str] = ()) -> str:
        """Show the first argument, as a user would write it, and those that differ."""
        names = [name for name in self.values if not name.startswith("_")]
        chosen = {*differing, "window"}  # That tells a block shuffle from a full one.
        names = [name for i, name in enumerate(names) if name in chosen or not (i or self.shown)]
        arguments = [f"{name}={brief(self.values[name])}" for name in names]
        listed = ", ".join(filter(None, [self.shown, *arguments]))
        return printable(f"{self.prefix}{self.kind}({listed})")


_Pair = tuple[_Call | None, _Call | None]


def side_by_side(saved: SavedStage, node: RunningStage) -> str:
    """Return a table of both pipelines with their differences marked, or "" if there are none."""
    # Lanes are alike, and the inputs that a stage has opened are not part of what the user wrote.
    recipes = list(node.recipe.walk())
    chains = {r.kind for r in recipes if r.role.has_lanes or type(r.upstream) is type(r)}
    with_functions = {r.kind for r in recipes if _function(r)}  # An older state lacks their names.
    keys: list[Callable[[_Call], Any]] = [
        lambda call: (call.kind, repr(call.values), call.shown),
        lambda call: (call.kind, repr(call.values)),
        lambda call: call.kind,
    ]
    old, new = list(_saved_calls(saved, chains, with_functions, "")), list(_present_calls(node, ""))
    rows = [_row(*pair) for pair in _align(old, new, keys)]
    if all(mark == " " for mark, _, _ in rows):
        return ""
    rows.insert(0, (" ", "saved", "present"))
    width = max(len(left) for _, left, _ in rows)
    return "\n".join(f"  {mark} {left:{width}}    {right}".rstrip() for mark, left, right in rows)


def _row(old: _Call | None, new: _Call | None) -> tuple[str, str, str]:
    if old and new:
        differing = [change.name for change in changes(old.values, new.values)]
        return "!" if differing else " ", old.text(differing), new.text(differing)
    return "-" if old else "+", old.text() if old else "", new.text() if new else ""


def _align(old: list[_Call], new: list[_Call], keys: list[Callable[[_Call], Any]]) -> list[_Pair]:
    """Pair the lines that agree in the first key, and then those in between by the next."""
    if not keys:
        return [*((call, None) for call in old), *((None, call) for call in new)]
    key, pairs = keys[0], list[_Pair]()
    matcher = SequenceMatcher(None, list(map(key, old)), list(map(key, new)), autojunk=False)
    for tag, a, b, c, d in matcher.get_opcodes():
        if tag == "equal":
            pairs += zip(old[a:b], new[c:d], strict=True)
        else:
            pairs += _align(old[a:b], new[c:d], keys[1:])
    return pairs


def _saved_calls(
    saved: SavedStage, chains: set[str], with_functions: set[str], indent: str
) -> Iterator[_Call]:
    inputs = saved.inputs[:1] if saved.kind in chains else saved.inputs
    for upstream in inputs:
        yield from _saved_calls(upstream, chains, with_functions, indent + "  " * (len(inputs) > 1))
    if saved.kind != CATCH_UP:
        name = functions_in(saved).get("fn", ["..." if saved.kind in with_functions else ""])[0]
        shown = (saved.traits or {}).get("paths", name)
        prefix = indent + "." * (len(inputs) == 1)
        yield _Call(prefix, saved.kind, shown, saved.settings | saved.data)


def _present_calls(node: RunningStage, indent: str) -> Iterator[_Call]:
    recipe = node.recipe
    inputs = node.inputs[: 1 if recipe.role.has_lanes else len(recipe.inputs)]
    for upstream in inputs:
        yield from _present_calls(upstream, indent + "  " * (len(inputs) > 1))
    if not recipe.plan.speed_only:
        shown = traits_of(recipe).get("paths") or _function(recipe)
        prefix = indent + "." * (len(inputs) == 1)
        yield _Call(prefix, recipe.kind, shown, recipe.settings | recipe.data)


def _function(recipe: Recipe) -> str:
    if identity := recipe.functions.identities().get("fn"):
        return identity.name
    return "..." if "fn" in recipe.plan.options else ""
