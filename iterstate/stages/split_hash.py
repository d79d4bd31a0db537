"""The hash of a split's key. It is part of the format, as docs/reference/format.md specifies."""

import math
import numbers
import re
from collections.abc import Callable
from decimal import Decimal
from os import PathLike
from typing import Any

import numpy as np

from ..store import urls

HASHES = 1 << 64

# One id may be "5" in a CSV file, "5.0" in one that has gaps, and 5 in a Parquet file.
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,20})(\.0+)?")
_USE_NAME = "Use the file's name, as with key=os.path.basename, or its path within the data set"


def hasher(seed: int, nesting: int, folders: tuple[str, ...] = ()) -> Callable[[Any], int]:
    """Return the function from a key to its hash. It refuses a path in any of `folders`."""
    from hashlib import blake2b  # It loads OpenSSL, which `import iterstate` need not wait for.

    start = blake2b(encode(seed) + encode(nesting), digest_size=8).copy

    def hash_of(key: Any) -> int:
        state = start()
        state.update(encode(key, folders))
        return int.from_bytes(state.digest(), "little")

    return hash_of


def encode(key: Any, folders: tuple[str, ...] = ()) -> bytes:
    """Return bytes that are the same for equal keys, and for a whole number and its text."""
    if isinstance(key, str):
        if number := _WHOLE_NUMBER.fullmatch(key):
            return encode(int(number[1]))
        if "?" in key or folders:
            _check_text(key, folders)
        data = str.encode(key, "utf-8", "surrogatepass")
        return b"s%x:%b" % (len(data), data)
    if isinstance(key, int):
        return b"n%x/1;" % key
    if isinstance(key, tuple):
        return b"(%b)" % b"".join([encode(one, folders) for one in key])
    if isinstance(key, bytes | bytearray | memoryview):
        data = bytes(key)
        return b"b%x:%b" % (len(data), data)
    if isinstance(key, float | np.floating | Decimal):
        return b"n%x/%x;" % _ratio(key)
    is_time_or_void = getattr(getattr(key, "dtype", None), "kind", "") in ("m", "M", "V")
    if not is_time_or_void and key is not np.ma.masked:
        if isinstance(key, numbers.Rational):
            return b"n%x/%x;" % (int(key.numerator), int(key.denominator))
        if isinstance(key, complex | np.complexfloating) and not key.imag:
            return encode(key.real)
        if getattr(key, "ndim", None) == 0 and hasattr(key, "item"):
            return encode(item, folders) if type(item := key.item()) is not type(key) else _no(key)
    return _no(key)


def _ratio(number: Any) -> tuple[int, int]:
    try:
        return number.as_integer_ratio()  # type: ignore[no-any-return]
    except OverflowError:
        return int(math.copysign(1, number)), 0
    except ValueError:
        raise ValueError(
            "the key of a split is NaN, which equals no other key. Filter such elements out, or "
            "give them another key"
        ) from None


def _check_text(key: str, folders: tuple[str, ...]) -> None:
    if "?" in key and urls.is_signed(key):
        raise ValueError(
            "the key of a split is a signed URL, so a new signature would move the element to "
            "another part. Use the URL without its query, as in url.partition('?')[0]"
        )
    if f"{key}/".startswith(folders):
        raise ValueError(
            f"the key of a split is the full path {key!r}, so the parts would be others wherever "
            f"the data lies in another folder. {_USE_NAME}"
        )


def _no(key: Any) -> bytes:
    advice = "Return an id of the element, or convert the value, as with str() or tuple()"
    if key is None:
        advice = "Filter out the elements that have no key, or give them another"
    elif isinstance(key, PathLike):
        advice = f"The folder of a path may move. {_USE_NAME}"
    raise TypeError(
        "the key of a split must be text, bytes, a real number or a tuple of those, not "
        f"{'None' if key is None else type(key).__name__}. {advice}"
    )
