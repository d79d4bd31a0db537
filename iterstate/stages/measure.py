"""A user's function that says how large an element is, with checks of what it gives."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from ..store import frameworks


class Measure:
    """Calls the `size` of a mix, or the `length` of a bucket. `name` is that argument's."""

    def __init__(self, name: str, fn: Callable[[Any], Any], source: str = "") -> None:
        self.name, self.fn = name, fn
        self.what = f"an element of source {source}" if source else "an element"
        self.may_count_fields = True

    def __call__(self, element: Any) -> float:
        size = self.fn(element)
        if type(size) is not int or size < 0:
            size = self.as_number(size)
        if self.may_count_fields and _is_record(element) and size == len(element):
            self.refuse_count_of_fields(element)
        return size  # type: ignore[no-any-return]

    def as_number(self, size: Any) -> float:
        size = size.item() if getattr(size, "ndim", None) == 0 else size
        if not isinstance(size, numbers.Real) or not 0 <= float(size) < math.inf:
            raise ValueError(
                f"{self.name} must return a number of 0 or more, but gave {size!r} for {self.what}"
            )
        return int(size) if isinstance(size, numbers.Integral) else float(size)

    def refuse_count_of_fields(self, record: Any) -> None:
        """The size may equal the count by chance, so try a copy whose `len` alone is different."""
        is_dict = isinstance(record, Mapping)
        try:
            copy = _LongerDict(record) if is_dict else _LongerTuple(record)
            self.may_count_fields = bool(self.fn(copy) == len(copy))
        except Exception:  # The function needs more of the record than its length.
            self.may_count_fields = False
        if self.may_count_fields:
            fields, meant = ("keys", "x.keys()") if is_dict else ("fields", "list(x)")
            parts = record.items() if is_dict else enumerate(record)
            key = next((key for key, part in parts if hasattr(part, "__len__")), 0)
            raise ValueError(
                f"{self.name} counts the {fields} of {self.what}, which is a "
                f"{type(record).__name__}. Measure one of them, as in {self.name}=lambda x: "
                f"len(x[{key!r}]). If you do mean their number, write len({meant})"
            )


def _is_record(element: Any) -> bool:
    """Return whether an element is made of fields. A plain tuple of tokens is not."""
    if not isinstance(element, tuple):
        return isinstance(element, Mapping)
    has_text_and_more = len({isinstance(part, str | bytes) for part in element[:8]}) > 1
    return (
        hasattr(element, "_fields")
        or has_text_and_more
        or any(
            isinstance(part, list | Mapping) or (frameworks.is_array(part) and part.ndim)
            for part in element[:8]
        )
    )


class _LongerDict(dict[Any, Any]):
    def __len__(self) -> int:
        return super().__len__() + 1


class _LongerTuple(tuple[Any, ...]):
    def __len__(self) -> int:
        return super().__len__() + 1
