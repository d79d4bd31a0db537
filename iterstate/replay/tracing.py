"""An iterator that also tells which records went into each element.

It runs the usual stages, so it has the usual stream and states. Each is read one element at a time,
and its node hands that element's origin to the tracer of the stage that reads it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from ..engine.blocks import Block, Offsets, Positions
from ..engine.context import Context
from ..engine.iterator import InlineIterator
from ..engine.node import Node
from ..engine.recipe import Recipe
from ..engine.resumable import Action, RestoreOptions
from ..engine.saved import to_saved
from ..engine.stage import RESTORED, Origin, Tracer
from .tracers import Record, leaves, tracer_for

T = TypeVar("T", covariant=True)


class TracingNode(Node):
    """Reports the origin of each element that it gives to its `reader`."""

    read_each = Node.read_singly
    reader: TracingNode | None = None
    tracer: Tracer | None = None  # It is made at the first read.
    is_passing = False  # Whether nobody wants the origins of the elements that are being read.

    def __init__(
        self, recipe: Recipe, context: Context, lazy: bool = False, meter: Any = None
    ) -> None:
        self.early: list[tuple[Any, Origin, Node]] = []  # What arrived before the first read.
        self.unreported: list[tuple[Any, Origin, Node]] = []  # What it gave with no reader yet.
        super().__init__(recipe, context, meter=meter)
        for node in self.inputs:
            self.adopt(node)

    def adopt(self, node: Any) -> Any:
        node.reader = self
        self.early += node.unreported
        node.unreported = []
        return node

    def build(self, recipe: Recipe, context: Context) -> Node:
        return self.adopt(super().build(recipe, context))  # type: ignore[no-any-return]

    def start_tracer(self) -> Tracer:
        self.tracer = tracer = tracer_for(self.stage)
        while self.early:
            early, self.early = self.early, []
            for arrival in early:
                tracer.add(*arrival)
        return tracer

    def report(self, element: Any, origin: Origin) -> None:
        if (reader := self.reader) is None:
            self.unreported.append((element, origin, self))
        elif reader.tracer is None:
            reader.early.append((element, origin, self))
        else:
            reader.tracer.add(element, origin, self)

    def is_wanted(self) -> bool:
        """Return whether the reader needs origins."""
        reader = self.reader
        return not (self.is_passing or (reader and reader.is_passing) or self.context.finds_holes)

    def passing(self, read: Callable[..., Any], *args: Any) -> Any:
        """Call `read` with no origins kept, so that the stage works on whole blocks."""
        before, self.is_passing = self.is_passing, True
        try:
            return read(self, *args)
        finally:
            self.is_passing = before

    def read(self, n: int) -> Block:
        if self.ended:
            return []
        tracer, is_wanted = self.tracer or self.start_tracer(), self.is_wanted()
        if not (is_wanted or tracer.holds_origins):
            return self.passing(Node.read, n)  # type: ignore[no-any-return]
        out: list[Any] = []
        while len(out) < n and (block := Node.read(self, 1)):
            out += block
            origin = tracer.take(self.position - 1)
            if is_wanted:
                self.report(block[0], origin)
        return out

    def read_selected(self, n: int, offsets: Offsets = ()) -> tuple[Block, int]:
        out, passed = list[Any](), 0
        for offset in offsets:
            passed += self.move_past(offset - passed)
            if not (block := self.read(1)):
                break
            out += block
            passed += 1
        return out, passed + self.move_past(n - passed)

    def move_past(self, n: int) -> int:
        if self.ended or n <= 0:
            return 0
        tracer, start = self.tracer or self.start_tracer(), self.position
        if not tracer.holds_origins:
            self.passing(Node.read_selected, n)
        while self.position - start < n and Node.read(self, 1):
            tracer.take(self.position - 1)
        return self.position - start

    def read_at(self, positions: Positions) -> Block:
        tracer = self.tracer or self.start_tracer()
        if not self.is_wanted():
            return self.passing(Node.read_at, positions)  # type: ignore[no-any-return]
        out: list[Any] = []
        for index, position in enumerate(positions.tolist()):
            out += Node.read_at(self, positions[index : index + 1])
            self.report(out[-1], tracer._take_at(position))
        return out

    def read_available(self) -> None:
        return None


class TracingIterator(InlineIterator[T]):
    """An inline iterator that knows the records of the element that it delivered last."""

    _node_class = TracingNode
    _origin: Origin = ()

    @property
    def origins(self) -> list[dict[str, Any]]:
        """The element's records in order, each as `{"file": ..., "record": n}`.

        A part that cannot be followed is `{"file": None, "record": None, "unknown": reason}`.
        """
        return [
            {"file": leaf.file, "record": leaf.number}
            if isinstance(leaf, Record)
            else {"file": leaf.file, "record": None, "unknown": leaf.reason}
            for leaf in leaves(self._origin)
        ]

    @property
    def needs_earlier_start(self) -> bool:
        """Whether the loaded state held a part of the element, so its records lie earlier."""
        return any(leaf is RESTORED for leaf in leaves(self._origin))

    def __next__(self) -> T:
        with self._lock:
            element = super().__next__()
            last: Any = self._runner.node
            _, self._origin, _ = last.unreported.pop()
            return element

    def _begin(self, epoch: int, after: Any = None) -> None:
        super()._begin(epoch)
        self._start = self._snapshot()

    def _prepare(self, states: list[Any], options: RestoreOptions) -> Action:
        load = super()._prepare(states, options)

        def commit() -> None:
            try:
                load()
            finally:  # The state is loaded even if a warning about it is raised as an error.
                self._start, self._origin = self._snapshot(), ()

        return commit

    def _rebuild(self) -> Node | None:
        """After an error, read again from the start, as a state has no origins of what it holds."""
        (info, _, stages), (first_info, _, first) = self._last_snapshot, self._start
        missing = stages[1] - first[1]
        if not self._finished and info.epoch == first_info.epoch and missing > 0:
            with contextlib.suppress(Exception):  # It may compute what was skipped the first time.
                node = self._runner.start(self, info)
                node.load(to_saved(first))
                if node.read_selected(missing)[1] == missing:
                    return node
        return super()._rebuild()
