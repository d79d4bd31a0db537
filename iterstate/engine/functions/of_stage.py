"""The functions of one stage, with their identities."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from ..listing_scope import shared_listings
from .identity import Identity, identify

# It is set while a running stage builds a pipeline. Most of those have ended before the next save,
# so their functions are identified only when that is needed.
built_on_the_run = ContextVar("built_on_the_run", default=False)


class Functions:
    """A stage's functions by the name of their argument. It has no bearing on recipes' equality."""

    def __init__(self, given: Mapping[Any, Any], only_for_cache: bool = False) -> None:
        self.given: dict[str, Callable[..., Any]] = {
            str(name): value for name, value in given.items() if callable(value)
        }
        self._identities: dict[str, Identity] | None = {} if only_for_cache else None
        self._for_cache: list[Any] | None = None
        if self.given and not built_on_the_run.get():
            self.identities()

    def identities(self) -> dict[str, Identity]:
        """Return the identities from when the stage was built."""
        if self._identities is None:
            memo = shared_listings.get()  # Lanes use the same values, which may be large.
            self._identities = {name: identify(fn, memo=memo) for name, fn in self.given.items()}
        return self._identities

    def for_cache(self) -> list[Any]:
        """Return thorough identities, from when a cache first asked, which is when they run."""
        if self._for_cache is None:
            self._for_cache = [identify(fn, True).for_any_python() for fn in self.given.values()]
        return self._for_cache

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Functions)


NO_FUNCTIONS = Functions({})
