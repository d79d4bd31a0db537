"""Items that are restored in place: containers, arrays and plain objects.

An item may hold generators and plain objects, which are called nested objects here. A checkpoint
names no class for them, so a restore can only fill those that the program has made again. For that
reason only the ones that were there when the saver was made are stored. Any other is an error at
the save, and not at a restore that could never succeed.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ...errors import MismatchError, printable, quoted, warn
from ...store import classes, codec, frameworks, generators, trees
from ...store.decoder import CONTAINERS, SCALARS
from ...store.frames import Entry
from . import inplace, objects
from .handler import Capture, Handler, Load, Saved, unpack_on_cpu
from .inplace import Aliases, InPlaceLoader, children

Nested: TypeAlias = dict[trees.Path, str]  # The kind of each nested object, the outer ones first.
_Branches: TypeAlias = dict[Any, "_Branches"]  # Paths as a tree of their keys.


class MutableHandler(Handler):
    """The state is stored alone, or in a tuple with its aliases and its nested objects' kinds."""

    exports = ("dict", "list", "deque", "set", "bytearray", "array", "tensor", "attributes")

    def __init__(self, name: str, items: Mapping[str, Any], is_replicated: bool) -> None:
        super().__init__(name, items, is_replicated)
        self.nested_paths = _find_nested(self.value)

    @staticmethod
    def kind_of(value: Any) -> str | None:
        if isinstance(value, MutableMapping):
            return "dict"
        if type(value) in (list, deque, set, bytearray):
            return type(value).__name__
        if type(value) in (np.ndarray, np.memmap):
            return "array" if inplace.is_writable(value) else None
        if frameworks.is_tensor(value):
            return "tensor" if objects.can_fill(value, value) else None
        return "attributes" if objects.is_restorable(value) else None

    def capture(self, capture: Capture) -> Callable[[], Entry]:
        state, nested = _state_of(self.value, self.nested_paths)
        packed, aliases = self.pack(state, capture), capture.aliases[self.name]
        extras = (aliases, nested) if nested else (aliases,) if aliases else ()
        entry = Entry(self.kind, codec.in_tuple(packed, *extras) if extras else packed)
        return lambda: entry

    def decode(self, packed: codec.Packed) -> Any:
        return unpack_on_cpu(packed) if self.kind == "tensor" else super().decode(packed)

    def beside_present(self, stored: Any) -> tuple[Any, Any]:
        state, _, nested = _split(stored)
        return state, _state_of(self.value, list(nested))[0]

    def loader(self, state: Any, saved: Saved) -> Load:
        return _prepare(self.value, state, saved.aliases)

    @classmethod
    def export(cls, entries: list[Entry]) -> list[Any]:
        return [_split(stored)[0] for stored in super().export(entries)]


def _nested_kind(value: Any) -> str | None:
    return "attributes" if objects.is_restorable(value) else generators.kind_of(value)


def _find_nested(item: Any) -> list[trees.Path]:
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
    if objects.is_restorable(value):
        return objects.attributes_of(value)
    return dict(value) if isinstance(value, MutableMapping) else value


def _state_of(item: Any, paths: list[trees.Path]) -> tuple[Any, Nested]:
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


def _split(stored: Any) -> tuple[Any, Aliases, Nested]:
    """Return the state, its aliases and its nested objects."""
    if not isinstance(stored, tuple):
        return stored, {}, {}
    return stored[0], stored[1], stored[2] if len(stored) > 2 else {}


def _prepare(item: Any, stored: Any, aliases: Aliases) -> Load:
    """Check that a saved state fits the item, and return a function that loads it."""
    state, saved_aliases, nested = _split(stored)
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
        may_be_shared = isinstance(present, MutableMapping) or objects.is_trainable(present)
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
) -> Load:
    if generators.kind_of(present):
        return generators.prepare(present, saved, where)
    if objects.is_restorable(present):
        _check_attributes(saved, present, where)
        old = objects.attributes_of(present)
        return lambda: objects.set_attributes(present, loader.fill_parts(saved, old, path))
    if isinstance(present, MutableMapping):
        return partial(loader.fill_mapping, saved, present)
    if (before := _layout(saved)) != (now := _layout(present)):
        raise MismatchError(f"it was saved with {before} and now has {now}. Put that back")
    if frameworks.is_tensor(present):
        return partial(objects.fill_tensor, present, saved)
    if isinstance(present, np.ndarray):
        return partial(np.copyto, present, saved)
    return partial(loader.fill, saved, present, path)


def _layout(value: Any) -> str:
    """Describe what cannot change in place."""
    if frameworks.is_array(value):
        layout = f" in {value.layout}" if frameworks.is_sparse(value) else ""
        return f"{value.dtype}{list(value.shape)}{layout}"
    return f"maxlen={getattr(value, 'maxlen', None)}"


def _check_attributes(saved: dict[str, Any], present: Any, where: str) -> None:
    if homeless := [name for name in saved if not objects.can_hold(present, name)]:
        raise MismatchError(f"{where} has no slots for the saved attributes {homeless}. Add them")
    new = [name for name in objects.attributes_of(present) if name not in saved]
    fields = dataclasses.fields(present) if dataclasses.is_dataclass(present) else ()
    if added := [field.name for field in fields if field.name in new and field.init]:
        raise MismatchError(
            f"{where} was saved without the fields {added}. Put the saved class back"
        )
    if kept := [name for name in new if not objects.has_default(present, name)]:
        warn(f"{where} was saved without the attributes {kept}, which keep their present values")
