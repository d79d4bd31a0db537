"""`Saver.origins`: tracing a step from ever earlier starts, until its records come into view."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..engine.tracing import TracingIterator
from ..errors import MismatchError
from ..store import codec
from .cursor import Cursor, OffTrack
from .replay import Replay
from .route import ReplayError, Route


def trace(replay: Replay) -> list[dict[str, Any]]:
    """Return the records of a step. What no start can explain stays unknown."""
    elements, cursor = replay.read()
    end, (epoch, position) = cursor.outline(), cursor.place
    digests = list(map(codec.fingerprint, elements))
    from_start = Route(None, [["seek", epoch, position - len(elements)]], True)
    routes = _routes(replay, None if cursor.is_altered else from_start)
    replay.check(cursor)
    best = None
    for route in routes:
        try:
            tracer = replay.follow(route, TracingIterator)
            found = tracer.take(replay.count, _look)
            if not _is_same(tracer, end, found, digests):
                raise OffTrack("it gives another element when it is read from further back")
        except MismatchError:  # The run had another pipeline that far back.
            if best is None:
                raise
            continue
        tracer.close()
        best = [record for _, records, _ in found for record in records]
        if not any(needs_earlier_start for *_, needs_earlier_start in found):
            break
    return best or []


def _look(iterator: Any, element: Any) -> tuple[Any, list[dict[str, Any]], bool]:
    return element, iterator.origins, iterator.needs_earlier_start


def _is_same(tracer: Cursor, end: list[Any], found: list[Any], digests: list[str | None]) -> bool:
    """Say whether a tracer has come to the step's elements, or at least to the step's state."""
    if tracer.place != end[0]:
        return False
    is_alike = [codec.fingerprint(element) for element, *_ in found] == digests
    return (is_alike and None not in digests) or tracer.outline() == end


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
