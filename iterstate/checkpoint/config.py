"""An item that a restore compares and never loads."""

import enum
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, Generic, TypeVar

import numpy as np

from ..errors import printable, warn
from ..store import codec, frameworks, trees
from . import attributes

T = TypeVar("T")

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SHOWN_CHARACTERS = 200


class Config(Generic[T]):
    """An item that is compared and never loaded, such as the command-line arguments.

    A restore warns of each setting that was changed, added or removed, and goes on. The settings
    are stored as text, so any value will do. Leave out passwords and tokens.

    Args:
        value: A `Namespace`, dataclass, dict or other value. It is read at each save and restore.

    Example:
        >>> import iterstate as its
        >>> import warnings
        >>> its.Saver("checkpoints", {"args": its.Config({"lr": 0.1})}).save(1)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     its.Saver("checkpoints", {"args": its.Config({"lr": 0.2})}).restore()
        1
        >>> print(caught[0].message)
        the setting lr was 0.1 in the checkpoint, and now is 0.2
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def _settings(self) -> dict[str, str]:
        """Return the text of each setting, by its path."""
        return dict(_flatten(self.value, "", set()))

    def _warn_of_differences(self, saved: dict[str, str]) -> None:
        present = self._settings()
        for path in saved | present:
            if saved.get(path) != present.get(path):
                before, now = (_shorten(side.get(path, "absent")) for side in (saved, present))
                where = f"the setting {path}" if path else "the value of a Config"
                warn(printable(f"{where} was {before} in the checkpoint, and now is {now}"))


def _shorten(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def _flatten(value: Any, path: str, ancestors: set[int]) -> Iterator[tuple[str, str]]:
    if id(value) in ancestors:
        yield path, "a reference to itself"
    elif parts := _parts(value):
        if path and attributes.is_plain(value):  # Two classes may have the same attributes.
            yield path, f"a {type(value).__name__}"
        for key, part in parts.items():
            is_name = type(key) is str and key.isidentifier()
            inner = f"{path}.{key}".removeprefix(".") if is_name else f"{path}[{_text(key)}]"
            yield from _flatten(part, inner, ancestors | {id(value)})
    elif path or parts is None:
        yield path, _text(value)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | range)


def _parts(value: Any) -> dict[Any, Any] | None:
    """Return the settings inside `value`, or None if it is a single setting."""
    if isinstance(value, Mapping) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return trees.branches(value)
    if _is_list(value):
        nested = any(isinstance(x, Mapping) or _is_list(x) or attributes.is_plain(x) for x in value)
        return dict(enumerate(value)) if nested else None
    is_single = isinstance(value, os.PathLike) or hasattr(type(value), "state_dict")
    return attributes.read(value) if attributes.is_plain(value) and not is_single else None


def _text(value: Any) -> str:
    """Describe one setting in a way that is the same in every process."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, os.PathLike | str | bytes):
        return repr(os.fspath(value)[:])
    if isinstance(value, np.generic):
        return repr(value.item())
    if frameworks.is_array(value):
        return f"{value.dtype}{list(value.shape)} with the digest {_digest(value)}"
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(map(_text, value)))}}}"
    if _is_list(value):
        return f"[{', '.join(map(_text, value))}]"
    return getattr(value, "__qualname__", None) or _ADDRESS.sub("", repr(value))


def _digest(array: Any) -> str | None:
    if frameworks.is_plain_tensor(array):  # Its device does not count.
        array = frameworks.tensor_bytes(array, copy=False)
    return codec.fingerprint(array)
