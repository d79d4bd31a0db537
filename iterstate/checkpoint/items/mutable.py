"""Items that are restored in place: containers, arrays and plain objects.

An item may hold generators and plain objects, which are called nested objects here. A checkpoint
names no class for them, so a restore can only fill those that the program has made again. For that
reason only the ones that were there when the saver was made are stored. Any other is an error at
the save, and not at a restore that could never succeed.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, MutableMapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ...errors import MismatchError, printable, quoted, warn
from ...store import classes, codec, frameworks, generators, sparse, trees
from ...store.decoder import CONTAINERS, SCALARS
from .. import attributes, models
from . import inplace
from .inplace import Aliases, InPlaceLoader, children

Nested: TypeAlias = dict[trees.Path, str]  # The kind of each nested object, the outer ones first.
_Branches: TypeAlias = dict[Any, "_Branches"]  # Paths as a tree of their keys.

KINDS = ("dict", "list", "deque", "set", "bytearray", "array", "tensor", "attributes")


def kind_of(item: Any) -> str | None:
    """Return which of `KINDS` the item is, or None if it cannot be restored in place."""
    if isinstance(item, MutableMapping):
        return "dict"
    if type(item) in (list, deque, set, bytearray):
        return type(item).__name__
    if type(item) in (np.ndarray, np.memmap):
        return "array" if inplace.is_writable(item) else None
    if frameworks.is_tensor(item):
        return "tensor" if models.can_fill(item, item) else None
    return "attributes" if attributes.is_restorable(item) else None


def _nested_kind(value: Any) -> str | None:
    return "attributes" if attributes.is_restorable(value) else generators.kind_of(value)


def find_nested(item: Any) -> list[trees.Path]:
    """Return the paths of the item's nested objects, the outer ones first."""
    found: list[trees.Path] = []

    def walk(value: Any, path: trees.Path, ancestors: set[int]) -> bool:
        """Return False at a cycle or at too deep a nesting, which the codec will report."""
        for key, child in ({} if inplace.is_long_and_plain(value) else children(value)).items():
            if type(child) in SCALARS:
                continue
            if id(child) in ancestors or len(path) >= codec.MAX_DEPTH:
                return False
            if type(child) not in CONTAINERS and type(child) not in classes.names:
                if not _nested_kind(child):
                    continue
                found.append((*path, key))
            if not walk(child, (*path, key), ancestors | {id(child)}):
                return False
        return True

    walk(_own_state(item), (), {id(item)})
    return found


def _branches(paths: Iterable[trees.Path]) -> _Branches:
    root: _Branches = {}
    for path in paths:
        branch = root
        for key in path:
            branch = branch.setdefault(key, {})
    return root


def _with_parts(tree: Any, parts: dict[Any, Any]) -> Any:
    """Return a copy of a container that holds `parts` in place of its children."""
    if isinstance(tree, deque):
        return deque(parts.values(), tree.maxlen)
    if parts and (type(tree) in CONTAINERS or type(tree) in classes.names):
        return trees.rebuild(tree, parts)
    return tree  # It is no longer a container that can be stored, which the codec will report.


def _own_state(value: Any) -> Any:
    if generators.kind_of(value):
        return generators.state_of(value)
    if attributes.is_restorable(value):
        return attributes.read(value)
    return dict(value) if isinstance(value, MutableMapping) else value


def state_of(item: Any, paths: list[trees.Path]) -> tuple[Any, Nested]:
    """Return the item's state, with that of each nested object in its place, and their kinds."""
    wanted, nested = set(paths), Nested()

    def capture(value: Any, path: trees.Path, branches: _Branches) -> Any:
        if path in wanted and (kind := _nested_kind(value)):
            value, nested[path] = _own_state(value), kind
        parts = children(value) if branches else {}
        for key, inner in branches.items():
            if key in parts:
                parts[key] = capture(parts[key], (*path, key), inner)
        return _with_parts(value, parts) if parts else value

    return capture(_own_state(item), (), _branches(paths)), nested


def extras(aliases: Aliases | None, nested: Nested) -> tuple[Any, ...]:
    """Return what is stored after the state, in one tuple with it."""
    return (aliases or {}, nested) if nested else (aliases,) if aliases else ()


def split(stored: Any) -> tuple[Any, Aliases, Nested]:
    """Return the state and its `extras`."""
    if not isinstance(stored, tuple):
        return stored, {}, {}
    return stored[0], stored[1], stored[2] if len(stored) > 2 else {}


def prepare(item: Any, stored: Any, aliases: Aliases) -> Callable[[], None]:
    """Check that a saved state fits the item, and return a function that loads it."""
    state, saved_aliases, nested = split(stored)
    loader, loads = InPlaceLoader(saved_aliases, aliases), []

    def visit(saved: Any, present: Any, path: trees.Path, branches: _Branches) -> Any:
        """Prepare the nested objects in `saved`, and return it with the present ones in place."""
        where, kind = _spell(path, type(item).__name__), nested.get(path)
        if kind and _nested_kind(present) != kind:
            before = "an object" if kind == "attributes" else f"a {kind}"
            raise MismatchError(
                f"{where} was saved from {before}, and a restore can only fill one that is there. "
                "Put one there first"
            )
        if branches:
            parts, old = children(saved), children(present if path else _own_state(present))
            for key, inner in branches.items():
                parts[key] = visit(parts[key], old.get(key), (*path, key), inner)
            saved = _with_parts(saved, parts)
        if path and not kind:
            return saved
        may_be_shared = isinstance(present, MutableMapping) or models.is_trainable(present)
        if loader.is_newly_shared(path) and not may_be_shared:
            other, *inside = aliases[path][0]
            raise MismatchError(
                f"{where} shares an object or memory with {_spell(tuple(inside), quoted(other))}, "
                "and did not when it was saved. Make it a copy"
            )
        loads.append(_prepare_one(saved, present, path, where, loader))
        return present

    visit(state, item, (), _branches(nested))

    def load_all() -> None:
        for load in loads:
            load()

    return load_all


def _spell(path: trees.Path, root: str) -> str:
    return printable(trees.spell(path, root))


def _prepare_one(
    saved: Any, present: Any, path: trees.Path, where: str, loader: InPlaceLoader
) -> Callable[[], object]:
    if generators.kind_of(present):
        return generators.prepare(present, saved, where)
    if attributes.is_restorable(present):
        _check_attributes(saved, present, where)
        old = attributes.read(present)
        return lambda: attributes.write(present, loader.fill_parts(saved, old, path))
    if isinstance(present, MutableMapping):
        return partial(loader.fill_mapping, saved, present)
    if (before := _layout(saved)) != (now := _layout(present)):
        raise MismatchError(f"it was saved with {before} and now has {now}. Put that back")
    if frameworks.is_tensor(present):
        return partial(models.fill, present, saved)
    if isinstance(present, np.ndarray):
        return partial(np.copyto, present, saved)
    return partial(loader.fill, saved, present, path)


def _layout(value: Any) -> str:
    """Describe what cannot change in place."""
    if frameworks.is_array(value):
        layout = f" in {value.layout}" if sparse.is_sparse(value) else ""
        return f"{value.dtype}{list(value.shape)}{layout}"
    return f"maxlen={getattr(value, 'maxlen', None)}"


def _check_attributes(saved: dict[str, Any], present: Any, where: str) -> None:
    if homeless := [name for name in saved if not attributes.can_hold(present, name)]:
        raise MismatchError(f"{where} has no slots for the saved attributes {homeless}. Add them")
    new = [name for name in attributes.read(present) if name not in saved]
    fields = dataclasses.fields(present) if dataclasses.is_dataclass(present) else ()
    if added := [field.name for field in fields if field.name in new and field.init]:
        raise MismatchError(
            f"{where} was saved without the fields {added}. Put the saved class back"
        )
    if kept := [name for name in new if not attributes.has_default(present, name)]:
        warn(f"{where} was saved without the attributes {kept}, which keep their present values")
