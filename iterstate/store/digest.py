"""A digest of any element, equal for equal values of equal types, in any process."""

import re
from typing import Any

import numpy as np

from . import codec, trees


def digest(value: Any) -> str:
    return codec.fingerprint(_canonical(value, 0)) or ""


def _canonical(value: Any, depth: int) -> Any:
    kind = type(value).__name__
    if value is None or type(value) in (bool, int, float, str, bytes) or depth > 50:
        return value if depth <= 50 else kind
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return [kind, _canonical(value.tolist(), depth + 1)]
    if isinstance(value, set | frozenset):
        return [kind, sorted(map(digest, value))]
    if (parts := trees.branches(value)) is not None:
        rows = [[repr(key), _canonical(part, depth + 1)] for key, part in parts.items()]
        return [kind, sorted(rows, key=lambda row: row[0]) if hasattr(value, "keys") else rows]
    if (stored := codec.fingerprint(value)) is not None:
        return [kind, stored]
    if hasattr(value, "__array_interface__") or hasattr(value, "__array__"):  # Images, tables.
        return [kind, _canonical(np.asarray(value), depth + 1)]
    if isinstance(getattr(value, "__dict__", None), dict) and not callable(value):
        return [kind, _canonical(vars(value), depth + 1)]
    return [kind, re.sub(r"0x[0-9a-f]+", "", repr(value))]
