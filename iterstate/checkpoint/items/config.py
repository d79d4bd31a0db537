"""An item that a restore compares and never loads."""

import copy
import copyreg
import enum
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Generic, TypeVar

import numpy as np

from ...errors import printable, warn
from ...store import arrow, codec, frameworks, generators, trees
from ...store.objects import is_a
from .. import attributes, secrets

T = TypeVar("T")

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_CONTENTS = re.compile(r" ?\(contents [0-9a-f]{16}\)")
_SHOWN_CHARACTERS = 200
_SHOWN_DIFFERENCES = 20
_STATEFUL_LIBRARIES = frozenset({"iterstate", "keras", "tensorflow"})


class Config(Generic[T]):
    """An item that is compared and never loaded, such as the command-line arguments.

    A restore warns of each setting that was changed, added or removed, and goes on. The settings
    are stored as text, so any value will do. What looks like a password or a token is compared by a
    short digest, and is neither stored nor printed.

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
        return _hidden(_flatten(self.value, "", set()))

    def _warn_of_differences(self, saved: dict[str, str]) -> None:
        saved, present = _hidden(saved.items()), self._settings()
        changed = [p for p in saved | present if not _is_same(saved.get(p), present.get(p))]
        for path in changed[:_SHOWN_DIFFERENCES]:
            before, now = (_shorten(side.get(path, "absent")) for side in (saved, present))
            where = f"the setting {path}" if path else "the value of a Config"
            warn(printable(f"{where} was {before} in the checkpoint, and now is {now}"))
        if rest := changed[_SHOWN_DIFFERENCES:]:
            warn(printable(f"{len(rest)} more settings differ, from {rest[0]} to {rest[-1]}"))


def _hidden(settings: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {secrets.hide_in(path): secrets.hide(path, text) for path, text in settings}


def _is_same(before: str | None, now: str | None) -> bool:
    """Compare two texts. Before format 3, none had a digest of an object's contents."""
    if now and not _CONTENTS.search(before or ""):
        now = _CONTENTS.sub("", now) or None
    return before == now


def _shorten(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}...{text[-half:]}"


def _flatten(value: Any, path: str, ancestors: set[int]) -> Iterator[tuple[str, str]]:
    if id(value) in ancestors:
        yield path, "a reference to itself"
    elif parts := _parts(value):
        if attributes.is_plain(value):  # Two classes may have the same attributes.
            words = f"a {type(value).__name__}" if path else "", _serialized(value)
            if text := " ".join(filter(None, words)):
                yield path, text
        for key, part in parts.items():
            is_name = type(key) is str and key.isidentifier()
            inner = f"{path}.{key}".removeprefix(".") if is_name else f"{path}[{_text(key)}]"
            yield from _flatten(part, inner, ancestors | {id(value)})
    elif path or parts is None:
        yield path, _text(value, ancestors)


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
    if not attributes.is_plain(value) or is_single:
        return None
    if is_a(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        return _without_scratch(attributes.read(value))
    return attributes.read(value)


def _without_scratch(parts: dict[str, Any]) -> dict[str, Any]:
    """Reset the attributes that a tokenizer of transformers changes whenever it is called."""
    parts |= {name: {} for name in ("cache", "deprecation_warnings") if name in parts}
    backend = parts.get("_tokenizer")
    if getattr(backend, "truncation", None) or getattr(backend, "padding", None):
        parts["_tokenizer"] = backend = copy.deepcopy(parts["_tokenizer"])
        backend.no_truncation()
        backend.no_padding()
    return parts


def _text(value: Any, ancestors: Set[int] = frozenset()) -> str:
    """Describe one setting in a way that is the same in every process."""
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, os.PathLike | str | bytes):
        return repr(os.fspath(value)[:])
    if isinstance(value, np.generic):
        return repr(value.item())
    if frameworks.is_array(value):
        text = f"{value.dtype}{list(value.shape)} with the digest {(digest := _digest(value))}"
        return text if digest else f"{text} {_contents(value, ancestors)}".rstrip()
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(_text(part, ancestors) for part in value))}}}"
    if _is_list(value):
        return f"[{', '.join(_text(part, ancestors) for part in value)}]"
    if name := getattr(value, "__qualname__", None):
        return str(name)
    return " ".join(filter(None, [_ADDRESS.sub("", repr(value)), _contents(value, ancestors)]))


def _digest(array: Any) -> str | None:
    if frameworks.is_plain_tensor(array):  # Its device does not count.
        array = frameworks.tensor_bytes(array, copy=False)
    return codec.fingerprint(array)


def _contents(value: Any, ancestors: Set[int]) -> str:
    """Return a digest of all that an object holds, as its repr may leave most of that out."""
    try:
        if (inside := _inside(value)) is None:
            return ""
        texts = _hidden(_flatten(inside, "", {*ancestors, id(value)}))
    except Exception:  # This runs other people's code, which may refuse with any error.
        return ""
    return f"(contents {codec.fingerprint(texts)})"


def _serialized(value: Any) -> str:
    """Return a digest of a plain object that pickles as one text, as a wrapper of C code does."""
    try:
        state = value.__getstate__()
    except Exception:
        return ""
    return f"(contents {codec.fingerprint(state)})" if isinstance(state, str | bytes) else ""


def _inside(value: Any) -> Any:
    """Return what an object holds, or None if it does not say, or if running changes that."""
    kind = type(value)
    if is_a(value, "pandas", "DataFrame"):
        return list(value.items())
    if is_a(value, "pandas", "Series"):
        return [value.index.tolist(), value.tolist()]
    if is_a(value, "pandas", "Index") or isinstance(value, np.ndarray):
        return [value.tolist()]
    if frameworks.is_tensor(value):
        return [value.to_dense()] if value.layout != sys.modules["torch"].strided else None
    if arrow.kind_of(value) and hasattr(value, "to_pylist"):
        return value.to_pylist()
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    runs = isinstance(value, Iterator) or hasattr(kind, "state_dict") or generators.kind_of(value)
    if runs or packages & _STATEFUL_LIBRARIES or codec.fingerprint(value):
        return None  # What the codec can store is small, and its repr is whole.
    reduce = copyreg.dispatch_table.get(kind)
    methods = ("__getstate__", "__reduce__", "__reduce_ex__")
    if not reduce and all(getattr(kind, name) is getattr(object, name) for name in methods):
        return None
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return None
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
