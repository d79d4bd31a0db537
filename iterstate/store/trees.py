"""Elements as trees of containers: walking them, rebuilding them and copying them."""

import copy as stdlib_copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from itertools import chain
from operator import countOf
from typing import Any, TypeAlias

import numpy as np

from . import frameworks

Path: TypeAlias = tuple[Any, ...]

_NUMPY_SCALARS = set(np.sctypeDict.values()) - {np.void, np.object_}
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, *_NUMPY_SCALARS})
# The modules of other common mutable values: array.array, SimpleNamespace and random generators.
_DEEPCOPY_MODULES = {"array", "types", "random", "numpy.random._generator", "numpy.random.mtrand"}
_all_immutable, _chain = _IMMUTABLE.issuperset, chain.from_iterable


class ObjectList(list[Any]):
    """A list that `batch` never turns into an array, even if it is empty or holds arrays."""

    __slots__ = ()


def branches(value: Any) -> dict[Any, Any] | None:
    """Return a container's children by key, field or index, or None for a leaf."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(template: Any, parts: dict[Any, Any]) -> Any:
    """Return a container like `template` that holds `parts`, which has the same keys."""
    if type(template) is dict:
        return parts
    if isinstance(template, list | tuple):
        return getattr(template, "_make", type(template))(parts.values())
    if isinstance(template, Mapping) and not isinstance(template, MutableMapping):
        make: Any = type(template)
        return make(parts)
    rebuilt = stdlib_copy.copy(template)
    for key, part in parts.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = part
        else:
            object.__setattr__(rebuilt, key, part)
    return rebuilt


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    parts = branches(value)
    if parts is None:
        return fn(value)
    return rebuild(value, {key: map_leaves(fn, part) for key, part in parts.items()})


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    parts = branches(value)
    if parts is None:
        yield path, value
    else:
        for key, part in parts.items():
            yield from leaves(part, (*path, key))


def spell(path: Path, root: str = "element") -> str:
    """Write a path as Python would index it, as in `element['a'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def copy(value: Any) -> Any:
    """Copy containers and arrays; share everything else."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        if _all_immutable(map(type, value.values())):
            return value.copy()
        return {key: copy(part) for key, part in value.items()}
    if kind is list or kind is tuple:
        flat = _all_immutable(map(type, value))
        return value[:] if flat else kind([copy(part) for part in value])
    if isinstance(value, np.ndarray | np.void):
        if value.dtype == object:
            return stdlib_copy.deepcopy(value)
        return np.array(value) if kind is np.memmap else value.copy()
    if frameworks.is_tensor(value):
        return value.clone()
    if isinstance(value, set | bytearray):
        return value.copy()
    if kind.__module__ in _DEEPCOPY_MODULES and not callable(value):
        return stdlib_copy.deepcopy(value)
    if isinstance(value, deque):
        return deque([copy(part) for part in value], value.maxlen)
    parts = branches(value)
    if parts is None:
        return value
    return rebuild(value, {key: copy(part) for key, part in parts.items()})


def all_are(kind: type, values: Sequence[Any]) -> bool:
    return countOf(map(type, values), kind) == len(values)


def copy_each(block: Sequence[Any]) -> list[Any]:
    """Copy a list of elements, with fast paths for scalars and for dicts of scalars."""
    if len(block) > 3:
        if _all_immutable(map(type, block)):
            return list(block)
        if all_are(dict, block) and _all_immutable(map(type, _chain(map(dict.values, block)))):
            return list(map(dict.copy, block))
    return list(map(copy, block))
