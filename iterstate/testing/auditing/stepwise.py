"""Following a stage one element at a time, with the tracer that `Saver.origins` has for it."""

from itertools import islice
from typing import Any

from ...engine.blocks import Block, Positions
from ...engine.node import Node
from ...engine.stage import Origin, Tracer, Unknown
from ...replay.tracers import Rows, leaves
from .followers import Follower
from .numbering import PIECE, PIECE_SHIFT, SHIFT, UNNUMBERED, ids_of

# Each of the last stages that may spread a record over elements has its own numbers for pieces.
PIECES_A_STAGE, MOST_SPREADING = 32, 7
_MOST_WAITING = 1 << 17


class Stepwise(Follower):
    """It compares what goes into the stage with what comes out, whatever the stage does between.

    An id that comes out again is a later piece of its record. One that never does was dropped.
    """

    is_stepwise, follows_each = True, False

    def __init__(self, node: Any, tracer: Tracer) -> None:
        super().__init__(node, tracer)
        self.waiting: dict[int, int] = {}  # How often each id has gone in and not yet come out.
        self.pieces: dict[int, int] = {}  # The later pieces in the last element.
        self.last: Any = ()  # The ids of that element.

    def list_for(self, key: Any) -> Any:
        return []

    def add(self, element: Any, origin: Origin, upstream: Node) -> None:
        waiting = self.waiting
        for one in (origin,) if type(origin) is int else ids_of(origin):
            waiting[one] = waiting.get(one, 0) + 1
        self.tracer.add(element, origin, upstream)
        if len(waiting) > _MOST_WAITING:  # If one of these does come, its delivery prevails.
            self.drop(oldest := [*islice(waiting, _MOST_WAITING // 2)])
            for one in oldest:
                del waiting[one]

    def read(self, n: int) -> Block:
        node, elements = self.node, list[Any]()
        while len(elements) < n and (block := Node.read(node, 1)):
            elements += block
            self.out.append(self.leaving(self.tracer.take(node.position - 1)))
        return elements

    def read_at(self, positions: Positions) -> Block:
        elements: list[Any] = []
        for index, position in enumerate(positions.tolist()):
            elements += Node.read_at(self.node, positions[index : index + 1])
            self.out.append(self.leaving(self.tracer._take_at(position)))
        return elements

    def leaving(self, origin: Origin) -> Origin:
        """Return the origin of an element as the stages downstream are to have it."""
        ids: Any = origin
        if type(origin) is int:
            ids = (origin,)
        elif type(origin) is not list or set(map(type, origin)) != {int}:
            ids = [one if type(one) is int else self.tag(one) for one in leaves(origin)]
        waiting, found, pieces = self.waiting, [], dict[int, int]()
        for one in ids:
            if count := waiting.pop(one, 0):
                found.append(one)
                if count > 1:
                    waiting[one] = count - 1
            elif one >= 0:  # The tag of a mix goes only with the first piece.
                before = pieces.get(one) or self.pieces.get(one)
                pieces[one] = before + 1 if before else 1 if one in self.last else UNNUMBERED
                found.append(self.as_piece(one, pieces[one]))
        self.pieces, self.last = pieces, ids if len(ids) < 8 else set(ids)
        if type(origin) is Rows and not pieces and self.node.scope.needs_rows:
            return origin
        return found[0] if len(found) == 1 else found

    def as_piece(self, one: int, number: int) -> int:
        level: int = self.node.scope.spreading
        if one & PIECE or number >= PIECES_A_STAGE or level >= MOST_SPREADING:
            return one | PIECE
        return one | level * PIECES_A_STAGE + number << PIECE_SHIFT

    def tag(self, leaf: Any) -> int:
        reason = getattr(leaf, "reason", f"{self.node.place.label}, names records of its own")
        tag: int = self.node.epoch.numbering.tag(Unknown(reason))
        self.waiting[tag] = 1
        return tag

    def close(self) -> None:
        if not self.node.is_interrupted:
            self.drop([*self.waiting])


class Unbatching(Stepwise):
    """Where a function has made the batch, nobody knows which row is which record.

    All its records then go with the first row, which is right as long as all rows come.
    """

    def __init__(self, node: Any, tracer: Tracer) -> None:
        super().__init__(node, tracer)
        self.whole: list[int] = []
        self.loses_rows = any(
            place.selects or (place.role.is_shard and place.recipe.settings["count"] > 1)
            for place in node.place.downstream()
        )

    def add(self, element: Any, origin: Origin, upstream: Node) -> None:
        ids = () if type(origin) is Rows else ids_of(origin)
        if len({one >> SHIFT for one in ids if one >= 0}) < 2:
            return super().add(element, origin, upstream)
        if self.loses_rows:
            self.node.epoch.unknown[
                f"{self.node.place.label}, takes apart batches that a function has made, so its "
                "rows cannot be told apart when a later stage chooses among them"
            ] = None
        self.whole += [one for one in ids if one < 0 or not self.loses_rows]
        return super().add(element, (), upstream)

    def leaving(self, origin: Origin) -> Origin:
        origin, whole, self.whole = super().leaving(origin), self.whole, []
        return [*whole, *ids_of(origin)] if whole else origin

    def close(self) -> None:
        self.drop(self.whole)
        super().close()
