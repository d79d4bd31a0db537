"""The groups of positions that a source has been told to expect, and finding reads among them."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from ...engine.blocks import Positions
from .prefetcher import Prefetcher


class Group(Protocol):
    """What a source has fetched, or is fetching, for some positions."""

    def close(self) -> None: ...


G = TypeVar("G", bound=Group)


class _Announced(Generic[G]):
    def __init__(self, positions: Positions) -> None:
        self.positions, self.next = positions, 0  # `next` is the index after the last one read.
        self.group: G | None = None
        self.order: Positions | None = None  # It sorts the positions, for reads out of turn.

    def look_up(self, positions: Positions) -> tuple[Positions, Any]:
        """Return the index of each of `positions`, and whether it is there."""
        if self.order is None:
            self.order = np.argsort(self.positions, kind="stable")
        places = np.searchsorted(self.positions, positions, sorter=self.order)
        indices = self.order[np.minimum(places, len(self.order) - 1)]
        return indices, self.positions[indices] == positions

    def close(self) -> None:
        if self.group:
            self.group.close()


class ExpectedReads(Generic[G]):
    """A source's side of `Stage.expect`. Announcements are advice, so any read is served.

    Args:
        prefetcher: The source's. Groups are made in order, when it has room or they are read.
        make_group: Queues the requests for some positions, and waits for none. If it raises for an
            announced group, those positions are treated as if they had not been announced. So an
            error comes at its own position.
    """

    def __init__(self, prefetcher: Prefetcher, make_group: Callable[[Positions], G]) -> None:
        self.prefetcher, self.make_group = prefetcher, make_group
        self.announced: deque[_Announced[G]] = deque()
        self.finished: list[_Announced[G]] = []  # The caller of `find` may still be reading these.
        prefetcher.last_plan = self.prepare_next

    def add(self, positions: Positions) -> None:
        self.announced.append(_Announced(positions))

    def prepare_next(self) -> bool:
        # A source that reads no remote file queues nothing, and gains nothing by going on.
        waiting = next((one for one in self.announced if one.group is None), None)
        return bool(waiting and self.prepare(waiting) and self.prefetcher.waiting)

    def prepare(self, one: _Announced[G]) -> bool:
        if one.group is None:
            with contextlib.suppress(Exception):
                one.group = self.make_group(one.positions)
            if one.group is None:
                self.announced.remove(one)
        return one.group is not None

    def find(self, positions: Positions) -> list[tuple[G, Any, Positions | None]]:
        """Return each group that has some of `positions`, with two sets of indices.

        The first are those of the group's own positions, as a slice or an array. The second say
        where those stand among `positions`, and are None if one group has them all.
        """
        while self.finished:
            self.finished.pop().close()
        if self.announced and (first := self.announced[0]).group is not None:
            part = slice(first.next, first.next + len(positions))
            if first.positions[part].tobytes() == positions.tobytes():  # The usual case.
                self.move(first, part.stop)
                return [(first.group, part, None)]
        found = self.search(positions)
        self.prefetcher.fill()
        return [(found[0][0], found[0][1], None)] if len(found) == 1 else found

    def search(self, positions: Positions) -> list[tuple[Any, Any, Any]]:
        found, slots = list[tuple[Any, Any, Any]](), np.arange(len(positions))
        for one in list(self.announced):
            if not len(slots):
                break
            expected, wanted = one.positions[one.next : one.next + len(slots)], positions[slots]
            if np.array_equal(expected, wanted[: len(expected)]):
                indices: Any = slice(one.next, stop := one.next + len(expected))
                has = np.arange(len(slots)) < len(expected)
            else:
                indices, has = one.look_up(wanted)
                stop = int((indices := indices[has]).max(initial=-1)) + 1
            if has.any() and self.prepare(one):
                found.append((one.group, indices, slots[has]))
                slots = slots[~has]
                self.move(one, stop)
        if len(slots):
            other = _Announced[G](positions[slots])
            other.group = self.make_group(other.positions)
            self.finished.append(other)
            found.append((other.group, slice(0, len(slots)), slots))
        return found

    def move(self, one: _Announced[G], stop: int) -> None:
        """Note that a group has been read up to an index, and so that those before it are over."""
        while self.announced[0] is not one:
            self.finished.append(self.announced.popleft())
        one.next = stop
        if stop >= len(one.positions):
            self.finished.append(self.announced.popleft())

    def close(self) -> None:
        for one in (*self.finished, *self.announced):
            one.close()
        self.finished, self.announced = [], deque()
        self.prefetcher.close()
