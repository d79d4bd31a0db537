"""Noticing that a function has changed between epochs, as through a global that it reads."""

import contextlib
import copy
import weakref
from typing import Any, TypeVar

import xxhash

from ..engine import Context
from . import pickling

T = TypeVar("T")


class _Versions(weakref.WeakKeyDictionary[Any, tuple[int, int, Any]]):
    """For each value: the epoch in which it was last pickled, its digest then, and its copy."""

    def close(self) -> None:
        self.clear()


def as_of_this_epoch(value: T, context: Context) -> T:
    """Return a copy of `value`, which is the same object in each epoch unless `value` has changed.

    Workers know a job or a bundle by its identity, so they are sent only a copy that is new.
    """
    versions, epoch = context.run.resource(_Versions, _Versions), context.passes[0]
    checked_in, digest, found = versions.get(value, (None, 0, None))
    if checked_in != epoch:
        present = 1
        with contextlib.suppress(TypeError):  # That error comes again when the value is sent.
            present = xxhash.xxh3_64_intdigest(pickling.dumps(value, "send"))
        found = found if present == digest else copy.copy(value)
        versions[value] = epoch, present, found
    return found  # type: ignore[no-any-return]
