"""The identities of users' functions, by which a restore notices an edit.

`Functions` holds those of one stage. Begin with `identity.py`. It reads a function with `source.py`
or else `bytecode.py`, which both report `uses.py`'s records, and takes digests with `values.py`.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from ...errors import warn
from ...store.objects import uses_builtin
from ..listing_scope import shared_listings
from .identity import Difference as Difference
from .identity import Identity as Identity
from .identity import identify as identify
from .identity import names_in

# It is set while a running stage builds a pipeline. Most of those have ended before the next save,
# so their functions are identified only when that is needed.
built_on_the_run = ContextVar("built_on_the_run", default=False)


class Functions:
    """A stage's functions by the name of their argument. It has no bearing on recipes' equality."""

    def __init__(
        self, given: Mapping[Any, Any], only_for_cache: bool = False, filters: bool = False
    ) -> None:
        self.filters = filters  # Whether they say which elements to keep.
        self.given: dict[str, Callable[..., Any]] = {
            str(name): value for name, value in given.items() if callable(value)
        }
        self._identities: dict[str, Identity] | None = {} if only_for_cache else None
        self._for_cache: tuple[list[Identity], list[Any]] | None = None
        self._names: set[str] | None = None
        if self.given and not built_on_the_run.get():
            self.identities()

    def identities(self) -> dict[str, Identity]:
        """Return the identities from when the stage was built."""
        if self._identities is None:
            memo = shared_listings.get()  # Lanes use the same values, which may be large.
            self._identities = {name: identify(fn, memo=memo) for name, fn in self.given.items()}
            for identity in self._identities.values():
                if identity.remembered and self.filters:
                    warn(
                        f"the function {identity.name} fills {identity.remembered[0]} and its "
                        "result depends on what is in there. The state does not hold that, so a "
                        "restore, a peek or reading ahead can lose or repeat records. Keep it in "
                        "the carry of scan(), or in a Stage of your own"
                    )
        return self._identities

    def plain_values(self) -> list[str]:
        """Return the digests of the values that they use, apart from paths and objects."""
        found = self.identities().values()
        return [one.values[name] for one in found for name in one.values if name not in one.loose]

    def use_builtin(self, name: str) -> bool:
        return any(uses_builtin(fn, name) for fn in self.given.values())

    def may_call(self, method: str) -> bool:
        """Say whether the code of the functions, or of their helpers, has this name in it."""
        if self._names is None:
            self._names = {name for fn in self.given.values() for name in names_in(fn)}
        return method in self._names

    def for_cache(self) -> list[Any]:
        """Return thorough identities. They are taken anew only if the usual ones have changed.

        Otherwise a counter or a memo inside an object would give each epoch another cache.
        """
        functions = self.given.values()
        now = [identify(fn) for fn in functions]
        if not self._for_cache or any(map(Identity.difference, now, self._for_cache[0])):
            self._for_cache = now, [identify(fn, True).for_any_python() for fn in functions]
        return self._for_cache[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Functions)


NO_FUNCTIONS = Functions({})
