"""Digests of the values that a function refers to. They are the same in every process."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import operator
import os
import pickle
import re
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from ...store import frameworks, remote
from ...store.objects import is_a

# Of a larger value only so many items are looked at, or a hundred times as many of an array.
SAMPLE, WHOLE = 100_000, 10_000_000
# An array's sample is made of so many runs, so that few pages of a mapped file are read.
_RUNS = 64

_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_PRINTED = (datetime.date, datetime.timedelta, decimal.Decimal, fractions.Fraction, range, slice)
_CONTAINERS = (list, tuple, set, frozenset, dict, OrderedDict)
_GETTERS = (operator.itemgetter, operator.attrgetter)
_TOKENIZER_SETTINGS = ("padding_side", "truncation_side", "model_max_length", "chat_template")
_TOKENIZER_PARTS = ("normalizer", "pre_tokenizer", "post_processor", "model")

_vocabularies = weakref.WeakKeyDictionary[Any, tuple[int, str | None]]()


class _NotPlain(Exception):
    """A value holds something that `plain_digest` does not cover."""


def short_digest(spelled: Any) -> str:
    text = ascii(spelled)
    text = remote.redact(text) if "://" in text else text  # A URL may be signed anew in each run.
    return xxhash.xxh3_64_hexdigest(text.encode())[:12]


def plain_digest(value: Any, limit: int = SAMPLE) -> str | None:
    """Return a digest of numbers, text, arrays and containers of those, or else None."""
    try:
        return short_digest(_spelled(value, limit))
    except (_NotPlain, RecursionError, ValueError):  # The last is for an integer that is too long.
        return None


def is_path(value: Any) -> bool:
    """Say whether a value names a place on disk, which may be another in each run of a script."""
    if isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, str) and os.sep in value.strip(os.sep):
        return os.path.isabs(value) or os.path.exists(value)
    return isinstance(value, os.PathLike)


def is_tokenizer(value: Any) -> bool:
    return hasattr(type(value), "decode") and hasattr(type(value), "encode")


def _spelled(value: Any, limit: int) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in _CONTAINERS or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return kind.__name__, len(value), _items(value, limit)
    if isinstance(value, np.generic):
        return _spelled(value.item(), limit)
    if isinstance(value, np.ndarray) or frameworks.is_plain_tensor(value):
        return _array(value, limit)
    if isinstance(value, (*_PRINTED, os.PathLike, np.dtype)):
        return kind.__name__, str(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if kind in _GETTERS:
        return kind.__name__, _spelled(value.__reduce__()[1], limit)
    if is_a(value, "pandas", "Index", "Series", "DataFrame"):
        return _table(value, limit)
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        return _items([getattr(value, field.name) for field in dataclasses.fields(kind)], limit)
    raise _NotPlain


def _items(container: Any, limit: int) -> Any:
    if isinstance(container, dict):
        return _items(list(container), limit), _items(list(container.values()), limit)
    if isinstance(container, set | frozenset):  # Their order differs from process to process.
        is_flat = set(map(type, container)) <= _SCALARS
        container = sorted(map(ascii, container if is_flat else _each(container, limit)))
    sample = container[:: -(-len(container) // limit) or 1]
    return sample if set(map(type, sample)) <= _SCALARS else _each(sample, limit)


def _table(table: Any, limit: int) -> Any:
    """Spell evenly spaced rows of a pandas object, with their labels."""
    rows = table.take(np.arange(0, len(table), -(-table.size // limit) or 1))
    parts = [rows.to_numpy(), *(np.asarray(axis) for axis in getattr(rows, "axes", ()))]
    return len(table), [_array(part, limit) for part in parts]


def _each(items: Any, limit: int) -> list[Any]:
    return [_spelled(item, max(limit // len(items), 16)) for item in items]


def _array(array: Any, limit: int) -> Any:
    is_numpy = isinstance(array, np.ndarray)
    flat = np.asarray(array).flat if is_numpy else array.detach().reshape(-1)
    if is_numpy and array.dtype.hasobject:
        return _items(flat[:].tolist(), limit)
    most = 100 * (SAMPLE if isinstance(array, np.memmap) else limit)
    stride, digest = -(-len(flat) // _RUNS) or 1, xxhash.xxh3_64()
    for start in range(0, len(flat), stride):
        run: Any = flat[start : start + min(stride, most // _RUNS)]
        if not is_numpy:  # NumPy lacks some of torch's types, but not bytes.
            run = run.cpu().contiguous().view(sys.modules["torch"].uint8).numpy()
        digest.update(run.tobytes())
    return frameworks.dtype_name(array.dtype), tuple(array.shape), digest.hexdigest()


class _Enough(Exception):
    """The limit of an object's parts has been reached."""


def object_digest(value: Any, limit: int, describe: Callable[[Any], Any]) -> str | None:
    """Return a digest of all that an object holds, with `describe(function)` for its functions.

    There is none for what cannot be pickled, such as a client, a file or a progress bar.
    """
    digest, budget = xxhash.xxh3_64(), iter(range(limit))

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if type(part) is str and "://" in part:
                return remote.redact(part).encode(errors="surrogatepass")
            if type(part) in _SCALARS:
                return None
            if next(budget, None) is None:
                raise _Enough
            if isinstance(part, type | ModuleType):
                return part.__name__
            if isinstance(part, FunctionType):
                return short_digest(describe(part))
            if isinstance(part, Iterator):  # It is a position, as a counter is.
                return ""
            if isinstance(part, set | frozenset | np.ndarray) or frameworks.is_tensor(part):
                return plain_digest(part, limit) or ""
            return _wrapped_tokenizer(part) if hasattr(type(part), "padding_side") else None

    pickler = Pickler(SimpleNamespace(write=digest.update), 5)
    pickler.fast = True  # Otherwise equal values would differ by which of their parts are shared.
    try:
        pickler.dump(value)
    except _Enough:
        pass
    except Exception:
        return None
    return digest.hexdigest()[:12]


def _wrapped_tokenizer(tokenizer: Any) -> str | None:
    """A tokenizer of transformers also holds its folder and the options of its last call."""
    if not hasattr(tokenizer, "get_vocab"):
        return None
    size, vocabulary = _vocabularies.get(tokenizer, (None, None))
    if size != len(tokenizer):
        backend = getattr(tokenizer, "backend_tokenizer", None)
        parts = [getattr(backend, name, None) for name in _TOKENIZER_PARTS]
        added = tokenizer.get_added_vocab() if backend else tokenizer.get_vocab()
        vocabulary = object_digest([parts, sorted(added.items())], WHOLE, str)
        _vocabularies[tokenizer] = len(tokenizer), vocabulary
    settings = [getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS]
    return short_digest([vocabulary, settings, tokenizer.special_tokens_map])
