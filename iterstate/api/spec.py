"""The structure of an element, without its values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..store import frameworks, trees

_SAME = {"int": "int64", "float": "float64", "complex": "complex128"}
_ANY_LIST = "list"


@dataclass(frozen=True)
class Spec:
    """One leaf. `dtype` is an array's dtype, or the type of a value or of a list's items."""

    dtype: Any
    shape: tuple[int, ...]
    listed: bool = False

    @property
    def kind(self) -> str:
        """What has to agree between two elements."""
        name = frameworks.dtype_name(getattr(self.dtype, "__name__", self.dtype))
        if isinstance(self.dtype, np.dtype) and self.dtype.kind in "US":
            name = "str" if self.dtype.kind == "U" else "bytes"
        name = _SAME.get(name, name)
        return name if not self.listed else f"list of {name}" if self.shape[0] else _ANY_LIST

    def __repr__(self) -> str:
        return self.kind + (str(list(self.shape)) if self.shape else "")


def spec_of(element: Any) -> Any:
    if isinstance(element, Spec):
        return element
    if isinstance(element, list):
        first = element[0] if element else None
        return Spec(getattr(first, "dtype", type(first)), (len(element),), listed=True)
    if frameworks.is_array(element) or isinstance(element, np.generic):
        return Spec(element.dtype, tuple(element.shape))
    parts = trees.branches(element)
    if parts is None:
        return Spec(type(element), ())
    return trees.rebuild(element, {key: spec_of(part) for key, part in parts.items()})


def structure(element: Any, path: trees.Path = ()) -> dict[str, str]:
    """The kind of each leaf of an element or of a spec, by its path."""
    parts = None if isinstance(element, list | Spec) else trees.branches(element)
    if parts is None:
        return {trees.spell(path): spec_of(element).kind}
    kinds: dict[str, str] = {}
    for key, part in parts.items():
        kinds |= structure(part, (*path, key))
    return kinds


def disagreements(expected: dict[str, str], found: dict[str, str]) -> list[str]:
    notes = []
    for path in expected | found:
        want, have = expected.get(path), found.get(path)
        if want is None or have is None:
            notes.append(f"{path} is {'extra' if want is None else 'missing'}")
        elif want != have and not (_ANY_LIST in (want, have) and want[:4] == have[:4]):
            notes.append(f"{path} is {have}, not {want}")
    return notes
