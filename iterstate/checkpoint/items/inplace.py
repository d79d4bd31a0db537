"""Restoring the values of an item into the objects that the program already holds.

A restore fills lists, arrays and tensors in place, so that other references to them stay valid.
That is wrong when two keys hold one object today but held different objects at the save: the second
would overwrite the first. So a save records which values are aliases, and a restore replaces a
value if it has become an alias since.
"""

import dataclasses
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, MutableMapping
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np

from ...store import classes, codec, frameworks, generators, trees
from ...store.decoder import SCALARS
from . import objects

Aliases: TypeAlias = dict[trees.Path, tuple[Any, ...]]

_LONG = 1024


def find_aliases(
    filled: dict[str, Any], others: dict[str, Any], is_saving: bool
) -> dict[str, Aliases]:
    """For each of `filled`, find the values whose object or memory also appears earlier.

    The result maps the path of each such value to the path of its first appearance, its offset from
    that in memory, and the strides of both. `others` are the saver's remaining items. Their arrays
    count too, because `{"best": model.state_dict()}` shares memory with the model.

    To stay quick, a save does not look into a long list of plain records. A restore does, and so
    takes any alias in there for a new one.
    """
    seen = set[int]()
    walks = (_walk(item, (name,), set(), seen, is_saving) for name, item in filled.items())
    places = list(chain.from_iterable(walks))
    keys = [_identity(value) for _, value in places]
    outside = []
    if not trees.all_are(int, keys):  # There are arrays.
        skipped = set(map(id, filled.values()))
        outside = [
            ((name,), value)
            for name, item in others.items()
            for _, value in _walk(getattr(item, "__dict__", {}), (), skipped, None, True)
            if frameworks.memory_of(value)
        ]
    counts = Counter(chain(keys, (_identity(value) for _, value in outside)))
    places = [place for place, key in zip(places, keys, strict=True) if counts[key] > 1]
    places.sort(key=lambda place: (len(place[0]) > 1, not objects.is_trainable(place[1])))
    aliases: dict[str, Aliases] = {name: {} for name in filled}
    first: dict[Any, tuple[Any, ...]] = {}
    for path, value in outside + places:
        buffer, address, strides = frameworks.memory_of(value) or (id(value), 0, ())
        origin, start, first_strides = first.setdefault(buffer, (path, address, strides))
        if origin is not path and path[0] in aliases:
            aliases[path[0]][path[1:]] = (origin, address - start, strides, first_strides)
    return aliases


def is_held(value: Any, filled: dict[str, Any], others: dict[str, Any]) -> bool:
    """Return whether `value`, or its memory, is in any of the items of `find_aliases`."""
    walks = [_walk(item, (), set(), set(), False) for item in filled.values()]
    walks += [_walk(getattr(x, "__dict__", {}), (), set(), None, True) for x in others.values()]
    return _identity(value) in (_identity(part) for _, part in chain.from_iterable(walks))


def _identity(value: Any) -> Any:
    """Return what a value has in common with its aliases: an array's buffer, or else its id."""
    return id(value) if type(value) is dict else frameworks.buffer_of(value) or id(value)


def _are_flat_records(value: Any) -> bool:
    """Return whether `value` is a long list of dicts that hold only numbers and text."""
    if not isinstance(value, list | deque) or len(value) <= _LONG:
        return False
    contents = chain.from_iterable(map(dict.values, value))
    return trees.all_are(dict, value) and SCALARS.issuperset(map(type, contents))


def children(value: Any) -> dict[Any, Any]:
    """Return the values inside `value` that a restore may fill, by key, index or attribute."""
    if isinstance(value, list | tuple | deque):
        is_flat = len(value) > _LONG and SCALARS.issuperset(map(type, value))
        return {} if is_flat else dict(enumerate(value))
    if _is_nested_object(value):
        return objects.attributes_of(value)
    return trees.branches(value) or {}


def is_long_and_plain(value: Any) -> bool:
    """Return whether `value` is a long sequence of records that hold only numbers and text."""
    if not isinstance(value, list | tuple | deque) or len(value) <= _LONG:
        return False
    return codec.is_plain(list(chain(*value) if trees.all_are(tuple, value) else value))


def _walk(
    value: Any, path: trees.Path, ancestors: set[int], seen: set[int] | None, is_quick: bool
) -> Iterator[tuple[trees.Path, Any]]:
    """Yield the mutable values in `value`, with their paths.

    It goes into each plain object once, and notes that in `seen`. With None for `seen`, it goes
    into torch modules instead.
    """
    if id(value) in ancestors or len(path) > 200:  # The codec reports cycles and deep nesting.
        return
    if _is_mutable(value):
        yield path, value
    if is_quick and is_long_and_plain(value):
        return
    if _are_flat_records(value):
        yield from (((*path, index), record) for index, record in enumerate(value))
        return
    if seen is None:
        is_sequence = isinstance(value, list | tuple | deque)
        parts = children(value) if is_sequence else trees.branches(value) or {}
        parts = vars(value) if objects.is_module(value) else parts
    elif id(value) in seen:
        return
    else:
        parts = children(value)
        if _is_nested_object(value):
            seen.add(id(value))
    if not SCALARS.issuperset(map(type, parts.values())):
        inner = ancestors | {id(value)}
        for key, child in parts.items():
            if type(child) is np.ndarray:  # There may be very many.
                yield (*path, key), child
            elif type(child) not in SCALARS:
                yield from _walk(child, (*path, key), inner, seen, is_quick)


def _is_nested_object(value: Any) -> bool:
    """Return whether `value` is a plain object that the codec could not make again."""
    return objects.is_restorable(value) and type(value) not in classes.names


def _is_mutable(value: Any) -> bool:
    if dataclasses.is_dataclass(value):
        return not value.__dataclass_params__.frozen  # type: ignore[union-attr]
    containers = (MutableMapping, list, deque, set, bytearray, np.ndarray)
    if isinstance(value, containers) or frameworks.is_tensor(value):
        return True
    return objects.is_restorable(value) or bool(generators.kind_of(value))


def is_writable(array: np.ndarray[Any, Any]) -> bool:
    """Return whether each element of the array can be set on its own."""
    steps = zip(array.shape, array.strides, strict=True)
    broadcast = array.size and any(length > 1 and not stride for length, stride in steps)
    return array.flags.writeable and not broadcast


@dataclasses.dataclass
class InPlaceLoader:
    """Loads a saved state into one item, keeping the existing objects where it can."""

    saved_aliases: Aliases
    present_aliases: Aliases
    filled_parameters: set[int] = dataclasses.field(default_factory=set)  # By id.

    def is_newly_shared(self, path: trees.Path) -> bool:
        alias = self.present_aliases.get(path)
        return alias is not None and alias != self.saved_aliases.get(path)

    def fill_parts(self, saved: Any, old: dict[Any, Any], path: trees.Path) -> dict[Any, Any]:
        return {key: self.fill(part, old.get(key), (*path, key)) for key, part in saved.items()}

    def fill_mapping(self, saved: Any, present: Any, path: trees.Path = ()) -> None:
        new = self.fill_parts(saved, dict(present), path)
        present.clear()
        for key, part in new.items():
            present[key] = part

    def fill(self, saved: Any, present: Any, path: trees.Path) -> Any:
        """Fill `present` from `saved` and return it, or return `saved` if that is impossible."""
        if type(present) in SCALARS or saved is present:
            return saved
        newly_shared = self.is_newly_shared(path)
        if frameworks.is_tensor(present):
            return present if self.fill_tensor(saved, present, newly_shared) else saved
        if newly_shared or type(saved) is not type(present) or not _is_mutable(present):
            return self.replace(saved, present, path)
        if isinstance(present, np.ndarray):
            fits = (present.shape, present.dtype) == (saved.shape, saved.dtype)
            if not fits or not is_writable(present):
                return saved
            present[...] = saved
        elif isinstance(present, MutableMapping):
            self.fill_mapping(saved, present, path)
            if isinstance(present, defaultdict):
                present.default_factory = saved.default_factory
            if hasattr(saved, "_metadata"):
                vars(present)["_metadata"] = saved._metadata
        elif isinstance(present, set):
            present.clear()
            present.update(saved)
        elif isinstance(present, list | deque | bytearray):
            if getattr(present, "maxlen", None) != getattr(saved, "maxlen", None):
                return saved
            new, are_flat, shared = list(saved), _are_flat_records(present), self.present_aliases
            for index, old in islice(children(present).items(), len(new)):
                part, where = new[index], (*path, index)
                if are_flat and type(part) is dict and part is not old and where not in shared:
                    old.clear()
                    old.update(part)
                    new[index] = old
                else:
                    new[index] = self.fill(part, old, where)
            present.clear()
            present.extend(new)
        else:
            for name, part in children(saved).items():
                setattr(present, name, self.fill(part, getattr(present, name), (*path, name)))
        return present

    def fill_tensor(self, saved: Any, present: Any, newly_shared: bool) -> bool:
        """Copy `saved` into the tensor `present`. Return False if it has to be replaced."""
        if not objects.can_fill(present, saved):
            return False
        if objects.is_trainable(present):  # An optimizer may hold it, so it must be kept.
            if newly_shared and id(present) in self.filled_parameters:
                return bool(present.equal(saved.to(present.device)))
            self.filled_parameters.add(id(present))
        elif newly_shared or saved.requires_grad or type(saved) is not type(present):
            return False
        objects.fill_tensor(present, saved)
        return True

    def replace(self, saved: Any, present: Any, path: trees.Path) -> Any:
        """Return `saved`, but reuse the objects inside `present` that can be filled."""
        old, parts = children(present), trees.branches(saved)
        if not old or not parts or _is_nested_object(saved):
            return saved
        keys = range(len(parts)) if isinstance(saved, tuple) else parts
        new = {
            name: self.fill(part, old.get(key), (*path, key))
            for key, (name, part) in zip(keys, parts.items(), strict=True)
        }
        unchanged = all(new[name] is part for name, part in parts.items())
        return saved if unchanged else trees.rebuild(saved, new)
