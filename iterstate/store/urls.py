"""URLs that hold more than may be stored: a signature, a password, or the options of their store.

Web pages and their records are full of URLs that only look signed. So a signature counts as a
secret of this job only at a host that the job has been seen to address with one.
"""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Any, Self, TypeAlias, TypeGuard

import numpy as np
import xxhash

from . import remote, trees

Text: TypeAlias = str | bytes | np.ndarray

_URL = re.compile(r":\\?/\\?/(?:[^/\s'\"]*@)?([\w.:\[\]-]+)[^\s'\"]*")  # JSON may escape a slash.
_WITHOUT_TEXT = frozenset({int, float, bool, type(None)})

_signed_hosts: frozenset[str] = frozenset()
_options_in_use = False


class UrlWithOptions(str):
    """A URL from `files`, with the `storage_options` and the cache that it was listed with.

    It is stored and pickled as a plain string. Only `with_options` takes them to another process.
    """

    options: dict[str, Any]
    cache: Any

    def __new__(cls, url: str, options: dict[str, Any], cache: Any = None) -> Self:
        global _options_in_use
        if not _options_in_use:
            from multiprocessing.reduction import ForkingPickler

            ForkingPickler.register(cls, cls.with_options)
            _options_in_use = True
        self = super().__new__(cls, url)
        self.options, self.cache = options, cache
        return self

    def with_options(self) -> tuple[Any, ...]:
        """Do as `__reduce__` does, for a pickle that goes to a worker and is not kept."""
        return UrlWithOptions, (str(self), self.options, self.cache)

    def __reduce__(self) -> Any:
        return str, (str(self),)

    def __deepcopy__(self, _: Any = None) -> Self:
        return self

    __copy__ = __deepcopy__


def signed_hosts_of(value: Any) -> set[str]:
    """Return the hosts of the URLs in `value` that have a signature or a password."""
    texts = (text for text in map(_as_text, _texts_in(value)) if "?" in text or "@" in text)
    urls = (url for text in texts for url in _URL.finditer(text))
    return {url[1] for url in urls if remote.redact(url[0]) != url[0]}


def add_signed_hosts(hosts: Iterable[str]) -> None:
    """Take the signatures of all URLs at these hosts for secrets, in the whole process."""
    global _signed_hosts
    if new := set(hosts) - _signed_hosts:
        _signed_hosts |= new


def note_signed_hosts(value: Any) -> None:
    add_signed_hosts(signed_hosts_of(value))


def signed_hosts_in(text: str) -> list[str]:
    return [host for host in _signed_hosts if host in text]


def carries_options(leaf: Any) -> TypeGuard[UrlWithOptions]:
    """Say whether `leaf` has `storage_options`. A cache alone leaves no trace in a state."""
    return isinstance(leaf, UrlWithOptions) and bool(leaf.options)


def has_options(value: Any) -> bool:
    return _options_in_use and any(map(carries_options, _texts_in(value, UrlWithOptions)))


def has_signature(value: Any) -> bool:
    """Say whether a string in `value` has a URL with a secret."""
    texts = map(_as_text, _texts_in(value)) if _signed_hosts else ()
    return any(signed_hosts_in(text) and remote.redact(text) != text for text in texts)


def public_form(text: Text) -> str:
    """Return the plain string that may be stored for `text`."""
    return remote.redact(_as_text(text))


def is_signed(leaf: Any) -> bool:
    plain = _as_text(leaf) if isinstance(leaf, Text) else ""
    return bool(_URL.search(plain)) and remote.redact(plain) != plain


def check_of(text: Text) -> int:
    """Return a number that tells apart texts with one public form, and gives no secret away.

    A password may be short enough to guess, so it is left out, and the options get only 16 bits.
    """
    options = ascii(sorted(text.options.items())) if carries_options(text) else ""
    queries, digest = ascii(_as_text(text).split("?")[1:]), xxhash.xxh32_intdigest
    return digest(queries.encode()) << 16 | digest(options.encode()) >> 16


def _as_text(text: Text) -> str:
    """Return a string that also tells the type, so that a restore takes no other for it."""
    if isinstance(text, np.ndarray):
        parts = text.ravel().tolist() if text.dtype.kind in "SU" else []
        return " ".join([f"array {text.shape}", *map(_as_text, parts)]) if parts else ""
    return f"bytes {text.decode('latin-1')}" if isinstance(text, bytes) else str(text)


def _texts_in(value: Any, wanted: Any = Text) -> list[Any]:
    """Return the leaves of a type. It goes level by level, so that long lists cost little."""
    found, level = list[Any](), [value]
    for _ in range(64):  # A value may hold itself.
        below = list[Any]()
        for kind in set(map(type, level)) - _WITHOUT_TEXT:
            if kind in (str, bytes) and not issubclass(kind, wanted):
                continue
            parts: list[Any] = [part for part in level if type(part) is kind]
            if issubclass(kind, wanted):
                found += parts
            elif kind in (list, tuple):
                below += chain.from_iterable(parts)
            elif kind is dict:
                below += chain.from_iterable(map(dict.values, parts))
            elif trees.branches(parts[0]) is not None:
                below += (one for part in parts for one in (trees.branches(part) or {}).values())
        if not (level := below):
            break
    return found
