"""How a stage tells which of its inputs went into each element. Only replay/ makes a tracer."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple, TypeAlias

# A record, an Unknown, a tuple or list of origins, or a function that gives one when it is wanted.
Origin: TypeAlias = Any


class Unknown(NamedTuple):
    reason: str
    file: str | None = None


RESTORED = Unknown("a stage held it when the run was changed, resized or given another state")


class Tracer:
    """Follows the elements through one stage, for `Saver.origins`. Name its class in `tracer`.

    A normal run makes none. While tracing, the stage is read one element at a time, and its tracer
    is made after any restore, just before the first read. This class says that an element is made
    of all that the stage read for it, which is right for a stage that holds and drops nothing.

    Args:
        stage: The running stage.

    Attributes:
        holds_origins: A subclass sets it to True if it keeps an origin after `take`. Then it also
            sees the elements that are skipped.
        restored: The origin to give for an element that came with a restored state.

    Example:
        >>> import iterstate as its
        >>> from iterstate.engine import Tracer
        >>> class Pairs(its.Stage):
        ...     tracer = Tracer
        ...     def read(self, n):
        ...         block = self.upstream.read(2 * n)
        ...         return list(zip(block[::2], block[1::2]))
        >>> list(its.range(4).apply(Pairs))
        [(0, 1), (2, 3)]
    """

    holds_origins: ClassVar[bool] = False
    restored: ClassVar[Origin] = RESTORED

    def __init__(self, stage: Any) -> None:
        self.stage = stage
        self.arrived: list[Origin] = []

    def add(self, element: Any, origin: Origin, upstream: Any) -> None:
        """Note that the stage is getting `element` from the input `upstream`.

        The elements that it read during its restore are added first.

        Example:
            >>> from iterstate.engine import Tracer
            >>> class WithoutZeros(Tracer):
            ...     def add(self, element, origin, upstream):
            ...         if element != 0:
            ...             self.arrived.append(origin)
        """
        self.arrived.append(origin)

    def take(self, position: int) -> Origin:
        """Return the origin, or a list of those, of the element that the stage has just given.

        Example:
            >>> from iterstate.engine import Tracer
            >>> class FirstOnly(Tracer):
            ...     def take(self, position):
            ...         return super().take(position)[0]
        """
        arrived, self.arrived = self.arrived, []
        return arrived

    def _take_at(self, position: int) -> Origin:
        """As `take`, after `read_at`."""
        return self.take(position)
