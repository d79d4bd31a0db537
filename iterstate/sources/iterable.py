"""Any iterable, restored through its own state methods or by reading it again."""

import contextlib
import copy
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from ..core import args, codec, trees
from ..core.node import Node
from ..core.restore import Rules, Saved
from ..core.stage import Block, Builtin

_EVERY = 256  # Elements between two chances to ask the iterable for its state.
_CHEAP_SECONDS = 0.001
_PATIENCE = 50  # A state that is not cheap waits until reading has taken this many times as long.


def plan(make: Callable[[], Iterable[Any]]) -> Node:
    if not callable(make) and isinstance(make, Iterable):
        raise TypeError(
            "from_iterable takes a function that gives a fresh iterable for each pass, "
            "as in its.from_iterable(lambda: my_generator())"
        )
    options = {"make": args.function("make", make)}
    return Node("from_iterable", Stream, options=options, payload=_LastIterator())


class _LastIterator(list[Any]):
    """A weak reference to the last one that `make` gave, if any. Pickling leaves it behind."""

    def __reduce__(self) -> Any:
        return _LastIterator, ()


class Stream(Builtin):
    """The state is an anchor: a position, the iterable's state there, and that element's digest."""

    def setup(self) -> None:
        self.items: Iterator[Any] | None = None
        self.keeper: Any = None  # The object with the state methods.
        self.anchor: dict[str, Any] = {"at": 0, "state": None, "digest": None}
        self.due, self.took = 0.0, math.inf  # When to ask next, and how long the last answer took.
        self.ended = False

    def open(self) -> Iterator[Any]:
        iterable = self.node.options["make"]()
        state = trees.copy(self.anchor["state"])
        if _has_state(iterable):
            if self.node.options["make"]() is iterable:
                # It is not fresh. A Hugging Face stream would start every later pass at our state.
                iterable = copy.copy(iterable)
                with contextlib.suppress(AttributeError):  # Its copies share one __dict__.
                    iterable.__dict__ = dict(iterable.__dict__)
            self.keeper = iterable
            if self.anchor["at"]:
                iterable.load_state_dict(state)
        items: Iterator[Any] = iter(iterable)
        if items is iterable and self.keeper is None:
            if self.node.payload and self.node.payload[0]() is items:
                raise ValueError(
                    "make() gave an iterator that has been read already. It must make a new one "
                    "each time, as lambda: my_generator() does"
                )
            with contextlib.suppress(TypeError):  # Not all iterators allow a weak reference.
                self.node.payload[:] = [weakref.ref(items)]
        self.items = items
        if self.keeper is None and _has_state(items):
            self.keeper = items
            if self.anchor["at"]:
                self.keeper.load_state_dict(state)
        if self.keeper is None and self.anchor["at"]:
            self.anchor = {"at": 0, "state": None, "digest": None}
        return items

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        try:
            items = self.open() if self.items is None else self.items
            while len(out) < n and not self.ended:
                at = self.position + len(out)
                if at % _EVERY or (at and (self.keeper is None or time.monotonic() < self.due)):
                    stop = len(out) + min(n - len(out), _EVERY - at % _EVERY)
                    out.extend(map(trees.copy, islice(items, stop - len(out))))
                    self.ended = len(out) < stop
                else:
                    out += self.drop_anchor(items, at)
        except Exception as error:
            raise self.blame(error, self.position + len(out))
        return out

    def drop_anchor(self, items: Iterator[Any], at: int) -> list[Any]:
        state = self.ask() if at else None
        block = [trees.copy(item) for item in islice(items, 1)]
        self.ended = not block
        if block:
            self.anchor = {"at": at, "state": state, "digest": codec.fingerprint(block[0])}
        return block

    def ask(self) -> Any:
        start = time.monotonic()
        state = trees.copy(self.keeper.state_dict())
        before, self.took = self.took, time.monotonic() - start
        cost = min(before, self.took)  # One slow call may only have met a garbage collection.
        self.due = 0 if cost < _CHEAP_SECONDS else start + cost * _PATIENCE
        return state

    def save(self) -> Any:
        return self.anchor

    def resume(self, saved: Saved, rules: Rules) -> None:
        self.anchor = saved.state
        if not self.position:
            return
        items = self.call(self.position, self.open)
        at, digest = self.anchor["at"], self.anchor["digest"]
        first = self.call(at, lambda: list(islice(items, 1)))
        if first and digest and codec.fingerprint(trees.copy(first[0])) != digest:
            text = f"gives another element at position {at} than when it was saved"
            text += " (or its own state_dict is not exact)" * bool(at)
            rules.tolerate("data", f"{rules.name(self.node)} {text}")
        rest = self.call(at, sum, (1 for _ in islice(items, self.position - at - 1)))
        if (found := at + len(first) + rest) < self.position:
            text = f"was saved after {self.position} elements and now has only {found}"
            rules.tolerate("data", f"{rules.name(self.node)} {text}")

    def close(self) -> None:
        items, self.items, self.keeper = self.items, None, None
        if hasattr(items, "gi_frame"):  # A generator's `finally` should run now.
            items.close()  # type: ignore[union-attr]


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
