"""How the origins of a block of elements get through a stage.

After any read, a node has added one origin for each of its elements to its list `out`. Most stages
hand on what they read in the order in which they read it. Their inputs share their `out`, and so
they need no code at all. Any other stage gets a list of its own, and a follower that moves the
origins from there.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from operator import not_
from typing import Any

import numpy as np

from ...engine.blocks import Block, Offsets, Positions, join
from ...engine.node import Node
from ...engine.stage import Origin, Tracer
from ...replay.tracers import Rows
from .numbering import LATER_PASS, ids_of


class Follower:
    """For a stage that hands on what it reads. A shard may drop the last, or add a fill."""

    is_stepwise = False  # Whether the stage has to be read one element at a time.
    follows_each = True  # If not, `read(1)` takes the place of the stage's `read_each`.

    def __init__(self, node: Any, tracer: Tracer) -> None:
        self.node, self.stage, self.tracer, self.out = node, node.stage, tracer, node.out

    def list_for(self, key: Any) -> Any:
        """Return the list to which an input adds its origins."""
        return self.out

    def settle(self, start: int, mark: int, count: int, passed: int, offsets: Any) -> None:
        """Add the origins of a read, if they are not there yet.

        Args:
            start: The node's position before the read.
            mark: The length of `out` before the read.
            count: How many elements the read gave.
            passed: How many it moved past.
            offsets: Where those that it gave stand among those, or None if it gave all.
        """
        if surplus := len(self.out) - mark - count:
            self.drop(self.out[mark + count :])
            self.out[mark + count :] = [()] * -surplus

    def read_at(self, positions: Positions) -> Block:
        mark = len(self.out)
        block = Node.read_at(self.node, positions)
        self.settle(0, mark, len(block), len(block), None)
        return block

    def each(self, elements: Iterator[Any]) -> Iterator[Any]:
        """Follow the stage's own `read_each`."""
        return elements

    def drop(self, origin: Origin) -> None:
        self.node.epoch.drop(self.node.place, origin)

    def finish(self) -> None:
        """Take a last look at the stage, before it is closed."""

    def close(self) -> None:
        """Account for what is left."""


class Gathering(Follower):
    """For a stage whose `read_at` reads its parts in turn, and then puts them in order."""

    def read_at(self, positions: Positions) -> Block:
        order, out, mark = np.argsort(positions, kind="stable"), self.out, len(self.out)
        block = super().read_at(ascending := positions[order])
        if self.node.recipe.role.repeats and (length := self.stage.pass_length):
            later = mark + int(ascending.searchsorted(length))
            out[later:] = map(_in_later_pass, out[later:])
        back = np.argsort(order)
        out[mark:] = map(out[mark:].__getitem__, back.tolist())
        return join([block], back)


def _in_later_pass(origin: Origin) -> Origin:
    if type(origin) is int:
        return origin | LATER_PASS
    return [one | LATER_PASS if one >= 0 else one for one in ids_of(origin)]


class Collecting(Follower):
    """A base for the followers that have a list of their own."""

    def __init__(self, node: Any, tracer: Tracer) -> None:
        super().__init__(node, tracer)
        self.arrived: list[Origin] = []

    def list_for(self, key: Any) -> Any:
        return self.arrived

    def settle(self, start: int, mark: int, count: int, passed: int, offsets: Offsets) -> None:
        self.out += self.origins(start, count)
        self.arrived.clear()

    def origins(self, start: int, count: int) -> Sequence[Origin]:
        raise NotImplementedError

    def each(self, elements: Iterator[Any]) -> Iterator[Any]:
        out, arrived, origins = self.out, self.arrived, self.origins
        for position, element in enumerate(elements, self.node.position):
            out += origins(position, 1)
            arrived.clear()
            yield element

    def close(self) -> None:
        self.drop(self.arrived)


class Filtering(Collecting):
    def __init__(self, node: Any, tracer: Tracer) -> None:
        super().__init__(node, tracer)
        self.verdicts: list[bool] = []
        accepts, note = self.stage.fn, self.verdicts.append

        def accepts_and_notes(element: Any) -> bool:
            note(verdict := bool(accepts(element)))
            return verdict

        self.stage.fn = accepts_and_notes

    def origins(self, start: int, count: int) -> Sequence[Origin]:
        kept, verdicts = self.arrived, self.verdicts
        if len(kept) > count:
            self.drop([*compress(kept, map(not_, verdicts))])
            kept = [*compress(kept, verdicts)]
        verdicts.clear()
        return kept


class Buffering(Collecting):
    tracer: Any

    def origins(self, start: int, count: int) -> Sequence[Origin]:
        return self.tracer.take_many(start, count, self.arrived)  # type: ignore[no-any-return]


class Batching(Collecting):
    def origins(self, start: int, count: int) -> Sequence[Origin]:
        size, arrived = self.stage.size, self.arrived
        if len(arrived) > count * size:
            self.drop(arrived[count * size :])
        batches = [arrived[at : at + size] for at in range(0, count * size, size)]
        has_rows = self.node.scope.needs_rows and not self.stage.collator.function
        return [*map(Rows, batches)] if has_rows else batches


class Mapping(Collecting):
    """For a function before an `unbatch`, which may have moved the rows of a batch."""

    follows_each = False

    def origins(self, start: int, count: int) -> Sequence[Origin]:
        return [[one] if type(one) is Rows else one for one in self.arrived]


class Zipping(Follower):
    def __init__(self, node: Any, tracer: Tracer) -> None:
        super().__init__(node, tracer)
        self.columns: list[list[Origin]] = [[] for _ in node.inputs]

    def list_for(self, key: Any) -> Any:
        return self.columns[key]

    def settle(self, start: int, mark: int, count: int, passed: int, offsets: Offsets) -> None:
        origins: Any = zip(*self.columns, strict=False)
        self.out += map(_by_row, origins) if self.node.scope.needs_rows else origins
        for column in self.columns:
            if len(column) > count:
                self.drop(column[count:])
            column.clear()


def _by_row(origins: tuple[Origin, ...]) -> Origin:
    are_rows = all(type(one) is Rows and len(one) == len(origins[0]) for one in origins)
    return Rows(zip(*origins, strict=True)) if are_rows else origins


class Lost(Collecting):
    """For a stage whose records cannot be followed."""

    follows_each = False

    def __init__(self, node: Any, tracer: Tracer, reason: str) -> None:
        super().__init__(node, tracer)
        node.epoch.unknown[reason] = None

    def origins(self, start: int, count: int) -> Sequence[Origin]:
        return [()] * count

    def close(self) -> None:
        pass
