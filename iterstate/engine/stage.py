"""Stages: the public base class, and the machinery that the built-in ones share."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..store import trees
from .draws import Positions
from .recipe import Context, Node
from .restore import Rules, Saved, Snapshot, differences

Block: TypeAlias = Sequence[Any]

CHUNK = 1024  # The most elements that a stage asks for on its own account.


class Stage:
    """One step of a running pipeline. Subclass it, and add it with `Pipeline.apply`."""

    def __init__(self, upstream: Stage) -> None:
        self.upstream = upstream

    def read(self, n: int) -> Sequence[Any]:
        """Return the next `n` elements; fewer only at the end."""
        raise NotImplementedError(f"{type(self).__name__} needs a read(n) method")

    def save(self) -> Any:
        """Return this stage's own state, cheaply, as a value that never changes afterwards.

        For a large state, return a function of no arguments that gives it.
        """
        return None

    def restore(self, state: Any) -> None:
        """Take up what `save` returned. It is called on a new stage, before any read."""

    def settings(self) -> dict[str, Any]:
        """Return what has to be unchanged for a saved state to fit."""
        return {}

    def close(self) -> None:
        """Free what this stage holds."""


class Builtin(Stage):
    """A stage that knows its node. Making one starts nothing.

    A subclass writes `produce`. `position`, the count of what it has delivered, is kept and saved
    here, and is all the state that many stages need. `restore` leaves its argument unchanged.
    """

    lends = False

    def __init__(self, node: Node, context: Context) -> None:
        self.node, self.context, self.position = node, context, 0
        self.setup()

    def setup(self) -> None:
        """Set the attributes of a stage that has read nothing."""

    def produce(self, n: int) -> Block:
        raise NotImplementedError

    def read(self, n: int) -> Block:
        block = self.produce(n)
        self.position += len(block)
        return block

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        """Pass `n` elements. Return those at the ascending offsets `wanted`, and how many passed.

        A stage that can pass an element without computing it overrides this.
        """
        picked: list[Any] = []
        passed = 0
        while passed < n:
            asked = min(n - passed, CHUNK)
            block = self.read(asked)
            picked += [block[i - passed] for i in between(wanted, passed, passed + len(block))]
            passed += len(block)
            if len(block) < asked:
                break
        return picked, passed

    def fetch(self, positions: Positions) -> Block:
        """Return the elements at `positions`, without moving. Only indexed stages can."""
        raise NotImplementedError

    def lend(self) -> tuple[list[Any], Callable[[int], Snapshot]] | None:
        """Read the elements that are at hand, with a function from a count of them to its snapshot.

        Only a stage that `lends` is asked, and only if it is the last. It spares the iterator a
        read and a snapshot for each element.
        """
        raise NotImplementedError

    def seal(self) -> Callable[[Block], Block]:
        """Agree with a stage that keeps our elements on how it gets copies of them.

        It asks before it reads, and passes what it has kept through the result. So from here on a
        stage may deliver stand-ins that are cheaper to keep. They end up in stored states.
        """
        return trees.copy_each

    def sources(self) -> list[Builtin]:
        """The running stages that this one reads."""
        return []

    def snapshot(self) -> Snapshot:
        return (self.node, self.position, self.save())

    def load(self, saved: Saved, rules: Rules) -> None:
        """Check and take up a saved state, along with everything upstream."""
        node = self.node
        rules.check_kind(node, saved)
        for name, before, now in differences(saved.settings, node.settings):
            rules.check_setting(node, name, before, now)
        self.position = saved.position
        self.resume(saved, rules)

    def resume(self, saved: Saved, rules: Rules) -> None:
        """The part of `load` that depends on what the stage reads."""
        for name, before, now in differences(saved.data, self.node.data):
            name = name.lstrip("_")
            text = f"was saved with {name}={before!r} and now has {name}={now!r}"
            rules.tolerate("data", f"{rules.name(self.node)} {text}")
        self.restore(saved.state)

    def shutdown(self) -> None:
        """Close this stage and everything upstream."""
        try:
            self.close()
        finally:
            for stage in self.sources():
                stage.shutdown()

    def blame(self, error: Exception, position: int) -> Exception:
        """Add to the error of a user's function where it happened."""
        if isinstance(error, StopIteration):  # It would pass for the end of the data.
            error, cause = RuntimeError(f"a function in {self.node.kind} raised {error!r}"), error
            error.__cause__ = cause
        if not any(note.startswith("in stage ") for note in getattr(error, "__notes__", ())):
            error.add_note(f"in {self.node.label}, at position {position}")
        return error

    def call(self, position: int, fn: Callable[..., Any], *args: Any) -> Any:
        try:
            return fn(*args)
        except Exception as error:
            raise self.blame(error, position)


class Indexed(Builtin):
    """A source that only needs `fetch`."""

    def produce(self, n: int) -> Block:
        return self.fetch(np.arange(self.position, min(self.position + n, self.node.length)))

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        passed = max(0, min(n, self.node.length - self.position))
        wanted = between(wanted, 0, passed)
        block = self.fetch(as_positions(wanted) + self.position) if wanted else []
        self.position += passed
        return block, passed


class Unary(Builtin):
    """A stage with one upstream."""

    upstream: Builtin

    def __init__(self, node: Node, context: Context) -> None:
        self.node = node
        self.upstream = self.build_upstream(context)
        super().__init__(node, context)

    def build_upstream(self, context: Context) -> Builtin:
        stage: Builtin = self.node.inputs[0].build(self.upstream_context(context))
        return stage

    def upstream_context(self, context: Context) -> Context:
        return context

    def sources(self) -> list[Builtin]:
        return [self.upstream]

    def snapshot(self) -> Snapshot:
        return (self.node, self.position, self.save(), self.upstream.snapshot())

    def resume(self, saved: Saved, rules: Rules) -> None:
        self.upstream.load(saved.inputs[0], rules.above(self.node))
        self.restore(rules.relocate(saved.state))


class Transparent(Unary):
    """A stage that leaves no trace in the state, so it may come and go between save and restore."""

    def snapshot(self) -> Snapshot:
        return self.upstream.snapshot()

    def load(self, saved: Saved, rules: Rules) -> None:
        self.upstream.load(saved, rules)
        self.position = self.upstream.position


class Fan(Builtin):
    """A stage with several inputs. A snapshot walks only those that were read since the last."""

    def __init__(self, node: Node, context: Context) -> None:
        self.inputs: dict[Any, Builtin] = {}
        self.marks: dict[Any, Snapshot] = {}
        self.stale: set[Any] = set()
        super().__init__(node, context)

    def attach(self, key: Any, node: Node, context: Context) -> Builtin:
        stage: Builtin = node.build(context)
        self.inputs[key], self.marks[key] = stage, ()
        self.stale.add(key)
        return stage

    def detach(self, key: Any) -> None:
        del self.marks[key]
        self.stale.discard(key)
        self.inputs.pop(key).shutdown()

    def use(self, key: Any) -> Builtin:
        """An input that is about to move."""
        self.stale.add(key)
        return self.inputs[key]

    def sources(self) -> list[Builtin]:
        return list(self.inputs.values())

    def snapshot(self) -> Snapshot:
        for key in self.stale:
            self.marks[key] = self.inputs[key].snapshot()
        self.stale.clear()
        return (self.node, self.position, self.save(), *self.marks.values())


class Listed(Fan):
    """A stage whose inputs are those of its node, by number."""

    aligns = False

    def setup(self) -> None:
        context = self.context._replace(aligned=True) if self.aligns else self.context
        for key, node in enumerate(self.node.inputs):
            self.attach(key, node, context.within(str(key) if self.aligns else key))

    def resume(self, saved: Saved, rules: Rules) -> None:
        for key, state in enumerate(saved.inputs):
            self.use(key).load(state, rules.within(f"input {key} of {self.node.label}"))
        self.restore(saved.state)


def between(offsets: Sequence[int], start: int, stop: int) -> Sequence[int]:
    return offsets[bisect_left(offsets, start) : bisect_left(offsets, stop)]


def shifted(offsets: Sequence[int], start: int, stop: int) -> Sequence[int]:
    """The offsets from `start` to `stop`, counted from `start`."""
    part = between(offsets, start, stop)
    if isinstance(part, range):
        return range(part.start - start, part.stop - start, part.step)
    return [offset - start for offset in part]


def as_positions(offsets: Sequence[int]) -> Positions:
    if isinstance(offsets, range):
        return np.arange(offsets.start, offsets.stop, offsets.step, dtype=np.int64)
    return np.array(offsets, np.int64)


def scatter(groups: Positions, fetch: Callable[[int, Any], Block]) -> Block:
    """Fetch from several places: `fetch(group, indices)` gives the elements of one group."""
    found = np.unique(groups).tolist()
    if len(found) == 1:
        return fetch(found[0], slice(None))
    out: list[Any] = [None] * len(groups)
    for group in found:
        indices = np.flatnonzero(groups == group)
        for index, element in zip(indices.tolist(), fetch(group, indices), strict=True):
            out[index] = element
    return out
