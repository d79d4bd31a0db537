"""Lets a stage share file listings with the pipelines that a user's function builds for it."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")
Scope = ContextVar[dict[Any, Any] | None]

# While `lanes` builds a lane: the listings that its lanes have made so far.
shared_listings: Scope = ContextVar("shared_listings", default=None)
# While `interleave` or `flat_map` builds a pipeline: the iterator's `Context.seen_files`.
seen_files: Scope = ContextVar("seen_files", default=None)


def call_with(scope: Scope, value: dict[Any, Any], fn: Callable[..., T], *args: Any) -> T:
    context = copy_context()
    context.run(scope.set, value)
    return context.run(fn, *args)
