"""A shuffle through a sliding buffer.

Each output is drawn from `buffer` candidates: those that are held, and one that has just arrived
and takes the slot of the one that leaves. When the upstream ends, the held ones are drawn in turn.
Draw number `i` decides output number `i`. There are two ways to save the buffer, with one order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse
from operator import itemgetter
from typing import Any

import numpy as np

from .. import args
from ..engine import (
    Change,
    Context,
    Edit,
    Node,
    Plan,
    Recipe,
    RestoreRules,
    SavedStage,
    Snapshot,
    Stage,
    draws,
)
from ..engine.blocks import Block
from ..engine.node import CHUNK
from ..engine.saved import CATCH_UP
from ..engine.stats import counts
from ..engine.tracers import Origin, Tracer
from ..errors import MismatchError
from ..store import trees


class _BufferTracer(Tracer):
    """Moves origins through a buffer of its own, with the draws of its stage."""

    holds_origins = True

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.held = [self.restored] * len(stage.held)

    def take(self, position: int) -> Origin:
        stage, arrived = self.stage, super().take(position)
        free = max(0, stage.size - 1 - len(self.held))
        self.held += arrived[:free]
        if len(arrived) > free:
            return _swap(self.held, arrived[free:], stage.slots.take(position, 1), [])[0]
        return _drain(self.held, stage.fractions.take(position, 1))[0]


class _ReplayTracer(_BufferTracer):
    """A restore has read the held elements again, so their origins are the first to be added."""

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        inputs = stage.inputs_held(stage.upstream.position, len(stage.held), stage.node.position)
        self.empty_slots = np.argsort(inputs)[::-1].tolist()  # The next to be filled is the last.

    def add(self, element: Any, origin: Origin, upstream: Any) -> None:
        if self.empty_slots:
            self.held[self.empty_slots.pop()] = origin
        else:
            self.arrived.append(origin)


class ShuffleBuffer(Stage):
    """The order of the elements. Its plan picks the subclass that saves as the user asked."""

    one_to_one = True

    @classmethod
    def plan(
        cls, upstream: Recipe, buffer: int, seed: int, reshuffle: bool | None, save: str
    ) -> Plan:
        size, seed = args.whole("buffer", buffer, 1), args.whole("seed", seed, None)
        stores = args.choice("save", save, "contents", "replay") == "contents"
        varies = reshuffle is None or bool(reshuffle)
        return Plan(
            "shuffle",
            {"buffer": size, "seed": seed, "reshuffle": varies, "save": save},
            {"_reshuffle": reshuffle},
            arguments=(size, seed, varies),
            stage=StoredBuffer if stores else ReplayedBuffer,
            random=True,
            varies_by_epoch=varies or None,
            keeps_elements=stores,
            adopts_input=stores,
        )

    def __init__(self, upstream: Node, size: int, seed: int, reshuffle: bool) -> None:
        self.upstream: Node = upstream
        self.size, self.key = size, self.node.random_key(seed, per_epoch=reshuffle)
        self.slots, self.fractions = draws.Draws(self.key, size), draws.Draws(self.key)
        self.held: list[Any] = []
        self.read_upstream: Callable[[int], Block] = upstream.read
        self.hand_out: Callable[[list[Any]], list[Any]] = list

    def read(self, n: int, given: int = 0) -> Block:
        """`given` is how many elements the present read has given already."""
        upstream, position = self.upstream, self.node.position + given
        if len(self.held) != self.size - 1 and not upstream.ended:
            if len(self.held) >= self.size:
                return self.shrink(n)
            self.fill()
        arrivals = self.read_upstream(n)
        out = self.swap(arrivals, self.slots.take(position, len(arrivals))) if arrivals else []
        if len(out) < n and self.held:
            out += self.drain(position + len(out), min(n - len(out), len(self.held)))
        return self.hand_out(out)

    def fill(self) -> None:
        while not self.upstream.ended and (free := self.size - 1 - len(self.held)):
            self.held += self.read_upstream(min(free, CHUNK))

    def shrink(self, n: int) -> Block:
        """Give the elements for which a smaller buffer has no room, before reading any more."""
        raise NotImplementedError

    def swap(self, arrivals: Block, slots: Sequence[int]) -> list[Any]:
        return _swap(self.held, arrivals, slots, [])

    def drain(self, start: int, count: int) -> list[Any]:
        return _drain(self.held, self.fractions.take(start, count))


class StoredBuffer(ShuffleBuffer):
    """Saves the held elements.

    A snapshot is the live buffer and the open end of an undo log, to which later reads add what
    they take out. Putting those back gives the buffer as it was. So a snapshot costs the same at
    any size, and an element is freed as soon as no snapshot is older than its leaving.
    """

    tracer = _BufferTracer

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        has_items = recipe.inputs[0].plan.make_elements is not None
        return context._replace(wants_items=True) if has_items else context

    def __init__(self, upstream: Node, *settings: Any) -> None:
        super().__init__(upstream, *settings)
        # Older snapshots still hold what leaves the buffer, so the reader gets new objects.
        self.hand_out = upstream.recipe.plan.make_elements or trees.copy_each
        self.draining: tuple[list[Any], int] | None = None  # The buffer when that began, and when.
        self.start_log()

    def start_log(self) -> None:
        """Leave the buffer and its log to the snapshots so far, which then grow no further."""
        self.held, self.logged = self.held[:], 0
        self.log = _UndoLog((self.held,))

    def fill(self) -> None:
        self.start_log()
        super().fill()

    def swap(self, arrivals: Block, slots: Sequence[int]) -> list[Any]:
        if self.logged > self.size:
            self.start_log()
        log, self.log = self.log, _UndoLog((self.held,))
        log += (self.log, slots)  # Before the buffer changes: another thread may read both.
        self.logged += len(arrivals)
        return _swap(self.held, arrivals, slots, log)[3:]

    def drain(self, start: int, count: int) -> list[Any]:
        if self.draining is None:
            self.draining = self.held, start
            self.start_log()
        return super().drain(start, count)

    def shrink(self, n: int) -> Block:
        surplus = len(self.held) - (self.size - 1)
        out = self.hand_out(self.drain(self.node.position, min(n, surplus)))
        if n < surplus:
            return out
        self.draining = None
        self.start_log()
        return [*out, *self.read(n - surplus, surplus)]

    def save(self) -> Any:
        if self.draining:
            return partial(_state_after_draining, self.key, *self.draining, self.node.position)
        return self.log

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        """Unlike the default, this does not copy the elements: they are copied as they leave."""
        is_removed = rules.load_upstream(self.upstream, saved.inputs[0], self.node.recipe)
        held = saved.state["held"]
        held = list(filterfalse(is_removed, held)) if rules.report.removed_paths else held
        self.held = rules.relocate(held)
        self.convert_items(saved, rules)
        self.start_log()

    def convert_items(self, saved: SavedStage, rules: RestoreRules) -> None:
        """Adding a stage after a reader, or removing one, decides whether items are kept."""
        (before,), recipe = saved.inputs, self.upstream.recipe
        kind = before.inputs[0].kind if before.kind == CATCH_UP else before.kind
        made_by = next((r.plan.make_elements for r in recipe.walk() if r.kind == kind), None)
        had_items = made_by and not saved.settings.get("after_to_device")
        if made_by and had_items and not recipe.plan.make_elements and self.held:
            self.held = made_by(self.held)
        elif recipe.plan.make_elements and not had_items and bytes in map(type, self.held):
            raise MismatchError(
                f"{rules.name(self.node.recipe)} holds bytes from a stage that was removed, and "
                "would take them for unparsed records. Put that back, or a map(lambda x: x) there"
            )

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name == "buffer" and change.saved is None:  # It may follow the saved shuffle.
            rules.require("stages", f"{rules.name(self.node.recipe)} was added", undo="Undo that")
        elif change.name == "buffer":
            rules.accept_edit(self.node.recipe, change, shifts=True)
            return True
        return False

    def count_held(self, edit: Edit) -> int:
        return len(self.held)


class _UndoLog(list[Any]):
    """`[buffer]`, to which the next read adds a new log, its slots, and then what it takes out.

    It is its own snapshot, so that a read leaves one object for the garbage collector to track.
    """

    __slots__ = ()

    def __call__(self) -> Any:
        """The state from when this was the open end."""
        log, held, blocks = self, self[0][:], []
        while len(log) > 1:
            _, log, slots, *out = log
            blocks.append((out, slots))
        for out, slots in reversed(blocks):
            taken = out[::-1]  # The last block may still be growing.
            _swap(held, taken, slots[: len(taken)][::-1], [])
        return {"held": held}


class ReplayedBuffer(ShuffleBuffer):
    """Saves the upstream as it stood before the oldest held element, and reads again from there.

    Which elements are held follows from the draws, so the state has no list of them.
    """

    tracer = _ReplayTracer

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        return context._replace(is_reread=True)

    def __init__(self, upstream: Node, *settings: Any) -> None:
        super().__init__(upstream, *settings)
        self.interval = max(self.size // 2, 64)  # The number of inputs between two snapshots.
        self.snapshots: list[tuple[int, Snapshot]] = [(0, upstream.snapshot())]
        self.inputs_in_slots: Any = None  # For each slot, the position of the input in it...
        self.tracked = 0  # ...when this many inputs had arrived.
        self.read_upstream = self.read_taking_snapshots
        self.may_have_counts = counts.may_have_counts(upstream.recipe)

    def read_taking_snapshots(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n and not self.upstream.ended:
            count = self.upstream.position
            if count % self.interval == 0 and count > self.snapshots[-1][0]:
                self.snapshots.append((count, self.upstream.snapshot()))
                oldest = self.held_inputs(count).min(initial=count) if count >= self.size else 0
                while len(self.snapshots) > 1 and self.snapshots[1][0] <= oldest:
                    del self.snapshots[0]
            out += self.upstream.read(min(n - len(out), self.interval - count % self.interval))
        return out

    def held_inputs(self, count: int) -> Any:
        """The position of the input in each slot, after `count` have arrived."""
        capacity = self.size - 1
        if self.inputs_in_slots is None:  # It has one more slot, for inputs that pass straight on.
            self.inputs_in_slots = np.arange(min(self.size, count + 1))
        for start in range(max(self.tracked, capacity), count, 1 << 20):
            stop = min(start + (1 << 20), count)
            slots = draws.below(self.key, start - capacity, stop - capacity, self.size)
            np.maximum.at(self.inputs_in_slots, slots, np.arange(start, stop))
        self.tracked = count
        return self.inputs_in_slots[:-1]

    def inputs_held(self, count: int, held: int, position: int) -> Any:
        """As `held_inputs`, where `position` elements have left and only `held` remain."""
        inputs = self.held_inputs(count) if count else np.empty(0, np.int64)
        if drained := len(inputs) - held:
            state = _state_after_draining(self.key, inputs.tolist(), position - drained, position)
            return np.array(state["held"], np.int64)
        return inputs

    def save(self) -> Any:
        state = {"read": self.upstream.position, "held": len(self.held)}
        return _WithCounts(state, self.upstream.snapshot()) if self.may_have_counts else state

    def save_upstream(self) -> list[Snapshot]:
        return [self.snapshots[0][1]]

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        self.upstream.load(saved.inputs[0], rules.for_rereading('shuffle(save="replay")'))
        start, count, position = self.upstream.position, saved.state["read"], saved.position
        self.snapshots, self.tracked = [(start, self.upstream.snapshot())], start
        if not count:
            return
        inputs = self.inputs_held(count, saved.state["held"], position)
        order = np.argsort(inputs)
        wanted, found = inputs[order], list[Any]()
        for at in range(start, count, self.interval):
            if at > start:
                self.snapshots.append((at, self.upstream.snapshot()))
            span = min(self.interval, count - at)
            low, high = np.searchsorted(wanted, [at, at + span])
            block, passed = self.upstream.read_selected(span, (wanted[low:high] - at).tolist())
            if passed < span:
                text = f"had read {count} elements, and now there are only {at + passed}"
                text = f"{rules.name(self.node.recipe)} {text}"
                rules.for_rereading("it").accept_if_allowed("data", text)
            found += block
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        self.held = list(map(found.__getitem__, places.tolist()))

    def close(self) -> None:
        del self.read_upstream  # It refers to this stage, which would keep the buffer alive.


class _WithCounts:
    """A replayed buffer's state, with the counts of the mixes, as its saved upstream is older."""

    __slots__ = ("state", "upstream")

    def __init__(self, state: dict[str, Any], upstream: Snapshot) -> None:
        self.state, self.upstream = state, upstream

    def __call__(self) -> dict[str, Any]:
        found = counts.saved_form(counts.counts_in(self.upstream))
        return self.state | {"counts": found} if found else self.state


def _has_counts(state: Any) -> bool:
    return type(state) is _WithCounts or (type(state) is dict and "counts" in state)


def _counts(state: Any, inputs: list[Snapshot]) -> counts.Counts:
    if type(state) is _WithCounts:
        return counts.counts_in(state.upstream)
    return counts.from_saved(state["counts"] if _has_counts(state) else ())


counts.COUNTERS["shuffle"] = counts.Counter(
    _counts, lambda state, _: [] if _has_counts(state) else [None]
)


def _swap(held: list[Any], arrivals: Block, slots: Sequence[int], out: list[Any]) -> list[Any]:
    size = len(held)
    if size > 1000 and len(slots) > 8:
        try:  # noqa: SIM105 - suppress() would cost what this gains
            itemgetter(*slots)(held)  # Only for speed: in so tight a loop, cache misses overlap.
        except IndexError:
            pass
    for element, slot in zip(arrivals, slots):  # noqa: B905 - a keyword would slow single reads
        if slot < size:
            out.append(held[slot])
            held[slot] = element
        else:
            out.append(element)
    return out


def _drain(held: list[Any], fractions: Sequence[float]) -> list[Any]:
    out = []
    for fraction in fractions:
        slot = int(fraction * len(held))
        out.append(held[slot])
        held[slot] = held[-1]
        held.pop()
    return out


def _state_after_draining(key: draws.Key, full: list[Any], start: int, stop: int) -> Any:
    held = full[:]
    _drain(held, draws.uniform(key, start, stop).tolist())
    return {"held": held}
