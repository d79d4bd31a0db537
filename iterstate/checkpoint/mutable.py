"""Items that are restored in place: containers, arrays and plain objects.

An item may hold generators and plain objects, which are called nested objects here. A checkpoint
names no class for them, so a restore can only fill those that the program has made again. For that
reason only the ones that were there when the saver was made are stored. Any other is an error at
the save, and not at a restore that could never succeed.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from ..errors import MismatchError, printable, quoted, warn
from ..store import classes, codec, frameworks, trees
from ..store.decoder import CONTAINERS, SCALARS
from . import attributes, generators, inplace, models
from .inplace import Aliases, InPlaceLoader

Nested: TypeAlias = dict[trees.Path, str]  # The kind of each nested object, the outer ones first.

KINDS = ("dict", "list", "deque", "set", "bytearray", "array", "tensor", "attributes")
_MAX_NESTED = 4096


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

    def walk(value: Any, path: trees.Path, ancestors: set[int]) -> Iterator[trees.Path]:
        for key, child in inplace.children(value if path else _own_state(value)).items():
            if type(child) in SCALARS or id(child) in ancestors or len(path) >= codec.MAX_DEPTH:
                continue  # The codec reports cycles and deep nesting.
            if type(child) not in CONTAINERS and type(child) not in classes.names:
                if not _nested_kind(child):
                    continue
                yield (*path, key)
            yield from walk(child, (*path, key), ancestors | {id(child)})

    return list(islice(walk(item, (), {id(item)}), _MAX_NESTED))


def _at(tree: Any, path: trees.Path) -> Any:
    for key in path:
        tree = inplace.children(tree).get(key)
    return tree


def _replaced(tree: Any, path: trees.Path, new: Any) -> Any:
    """Return `tree` with `new` at `path`. Only the containers on the way there are copied."""
    if not path:
        return new
    parts = inplace.children(tree)
    parts[path[0]] = _replaced(parts[path[0]], path[1:], new)
    if isinstance(tree, deque):
        return deque(parts.values(), tree.maxlen)
    if type(tree) in CONTAINERS or type(tree) in classes.names:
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
    state, nested = _own_state(item), {}
    for path in paths:
        if kind := _nested_kind(value := _at(state, path)):
            state, nested[path] = _replaced(state, path, _own_state(value)), kind
    return state, nested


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
    own = _own_state(item)
    for path, kind in nested.items():
        if _nested_kind(_at(own, path)) != kind:
            before = "an object" if kind == "attributes" else f"a {kind}"
            raise MismatchError(
                f"{_spell(path, type(item).__name__)} was saved from {before}, and a restore can "
                "only fill one that is there. Put one there first"
            )
    for path in [*reversed(nested), ()]:
        present, where = _at(own, path) if path else item, _spell(path, type(item).__name__)
        may_be_shared = isinstance(present, MutableMapping) or models.is_trainable(present)
        if loader.is_newly_shared(path) and not may_be_shared:
            other, *inside = aliases[path][0]
            raise MismatchError(
                f"{where} shares an object or memory with {_spell(tuple(inside), quoted(other))}, "
                "and did not when it was saved. Make it a copy"
            )
        loads.append(_prepare_one(_at(state, path), present, path, where, loader))
        state = _replaced(state, path, present)  # So its container keeps it.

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
        return lambda: present.detach().copy_(saved.detach())
    if isinstance(present, np.ndarray):
        return partial(np.copyto, present, saved)
    return partial(loader.fill, saved, present, path)


def _layout(value: Any) -> str:
    """Describe what cannot change in place."""
    if frameworks.is_array(value):
        return f"{value.dtype}{list(value.shape)}"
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
