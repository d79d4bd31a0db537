"""`Saver.origins`: tracing a step from ever earlier starts, until its records come into view."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ..errors import MismatchError
from ..store import codec
from .cursor import OffTrack
from .replay import Replay
from .route import ReplayError, Route
from .tracing import TracingIterator


class _Traced(NamedTuple):
    """What tracing has found out about one element."""

    digest: str | None
    records: list[dict[str, Any]]
    needs_earlier_start: bool


def trace(replay: Replay) -> list[dict[str, Any]]:
    """Return the records of a step. What no start can explain stays unknown."""
    elements, cursor = replay.read()
    outline, (epoch, position) = cursor.outline(), cursor.place
    digests = list(map(codec.fingerprint, elements))
    from_start = Route(None, [["seek", epoch, position - len(elements)]], True)
    routes = _routes(replay, None if cursor.is_altered else from_start)
    replay.check(cursor)
    records = None
    for route in routes:
        try:
            tracing = replay.follow(route, TracingIterator)
            found: list[_Traced] = tracing.take(replay.count, _look)
            # Elements that cannot be stored, or that hold random draws, are known by the state.
            is_alike = None not in digests and [one.digest for one in found] == digests
            if tracing.place != (epoch, position) or not (is_alike or tracing.outline() == outline):
                raise OffTrack("it gives another element when it is traced")
        except (MismatchError, OffTrack):  # The run had other stages or functions that far back.
            if records is None:
                raise
            continue
        tracing.close()
        records = [record for one in found for record in one.records]
        if not any(one.needs_earlier_start for one in found):
            break
    return records or []


def _look(iterator: TracingIterator[Any], element: Any) -> _Traced:
    return _Traced(codec.fingerprint(element), iterator.origins, iterator.needs_earlier_start)


def _routes(replay: Replay, from_start: Route | None) -> Iterator[Route]:
    """Yield the nearest route, then longer ones, and last the one from the start of the epoch.

    It goes back twice as far each time, so that all tries together cost a few times the last.
    """
    yield replay.route
    stride = 1
    while bases := list(islice(replay.bases, stride)):
        for base in reversed(bases):
            try:
                route = replay.timeline.route(base, replay.rank)
            except ReplayError:
                continue
            if route.base:
                yield route
                break
        else:
            break
        stride *= 2
    if from_start:
        yield from_start
