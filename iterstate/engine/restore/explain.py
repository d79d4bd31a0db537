"""Finds the `allow` that a refused restore needs, by trying it."""

from collections.abc import Callable
from typing import TypeVar

from ...errors import MismatchError

T = TypeVar("T")


def way_out(error: MismatchError, allow: frozenset[str]) -> str:
    names = ", ".join(f'"{name}"' for name in sorted(allow))
    way = f"{error.finding}. {error.undo} to resume, or accept that with allow={{{names}}}"
    return way + ", but only if the functions give the same results" * ("functions" in allow)


def with_advice(prepare: Callable[[frozenset[str]], T], allow: frozenset[str]) -> T:
    """Return `prepare(allow)`. If that is refused, say all that it needs, or that nothing helps."""
    try:
        return prepare(allow)
    except MismatchError as error:
        if error.allowance:
            error.args = (_explain(error, prepare, allow),)
        raise


def _explain(
    first: MismatchError, prepare: Callable[[frozenset[str]], T], allow: frozenset[str]
) -> str:
    # Only what is needed is named. But "stages" stays, as it decides how stages are matched.
    error, allow = first, allow & {"stages"}
    while error.allowance and error.allowance not in allow:
        allow |= {error.allowance}
        try:
            prepare(allow)
        except MismatchError as later:
            error = later
            continue
        except Exception:  # The restore that has the allowance will raise it.
            pass
        return way_out(first, allow)
    reason: str = error.args[0]
    return reason if first.finding in reason else f"{first.finding}. No allow is enough: {reason}"
