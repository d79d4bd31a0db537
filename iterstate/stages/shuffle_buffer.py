"""A shuffle through a sliding buffer.

Each output is drawn from `buffer` candidates: those that are held, and one that has just arrived
and takes the slot of the one that leaves. When the upstream ends, the held ones are drawn in turn.
Draw number `i` decides output number `i`. `StoredBuffer` saves the held elements, and
shuffle_replay.py reads them again. Both give the same order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, compress, filterfalse, islice
from operator import itemgetter, not_
from typing import Any

from .. import args
from ..engine import Change, Context, Edit, Node, RestoreRules, Role, SavedStage, Stage, draws
from ..engine.blocks import Block
from ..engine.node import CHUNK
from ..engine.recipe import Plan, Recipe
from ..engine.saved import CATCH_UP
from ..engine.unparsed import parsed, parsed_or_copied
from ..errors import MismatchError

_COPIED_AT_ONCE = 64


class ShuffleBuffer(Stage):
    """The order of the elements. A subclass says how the buffer is saved."""

    one_to_one = True

    def __init__(self, upstream: Node, size: int, seed: int, reshuffle: bool) -> None:
        self.upstream: Node = upstream
        self.size, self.key = size, self.node.random_key(seed, per_epoch=reshuffle)
        self.slots, self.fractions = draws.Draws(self.key, size), draws.Draws(self.key)
        self.held: list[Any] = []  # The buffer. With an arrival, it makes `size` candidates.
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
        return swap(self.held, arrivals, slots, [])

    def drain(self, start: int, count: int) -> list[Any]:
        return drain(self.held, self.fractions.take(start, count))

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
            random=True,
            varies_by_epoch=varies or None,
            keeps_elements=stores,
            adopts_input=stores,
        )


def swap(held: list[Any], arrivals: Block, slots: Sequence[int], out: list[Any]) -> list[Any]:
    """Put each arrival into its slot, and add the element that it displaces to `out`."""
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


def drain(held: list[Any], fractions: Sequence[float]) -> list[Any]:
    """Take one element out of the buffer for each random fraction."""
    out = []
    for fraction in fractions:
        slot = int(fraction * len(held))
        out.append(held[slot])
        held[slot] = held[-1]
        held.pop()
    return out


def state_after_draining(key: draws.Key, full: list[Any], start: int, stop: int) -> Any:
    held = full[:]
    drain(held, draws.uniform(key, start, stop).tolist())
    return {"held": parsed(held)}


class StoredBuffer(ShuffleBuffer):
    """Saves the held elements.

    A snapshot is the live buffer and the open end of an undo log, to which later reads add what
    they take out. Putting those back gives the buffer as it was. So a snapshot costs the same at
    any size, and an element is freed as soon as no snapshot is older than its leaving.
    """

    def __init__(self, upstream: Node, *settings: Any) -> None:
        super().__init__(upstream, *settings)
        # Older snapshots still hold what leaves the buffer, so the reader gets new objects.
        self.hand_out = upstream.recipe.plan.make_elements or parsed_or_copied
        self.draining: tuple[list[Any], int] | None = None  # The buffer when that began, and when.
        self.arrived: list[Any] = []  # These have yet to go into the first `open_slots`.
        self.open_slots: Sequence[int] = ()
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
        return swap(self.held, arrivals, slots, log)[3:]

    def read_each(self) -> Iterator[Any]:
        arrivals = self.upstream.read_each()
        self.read_upstream = lambda n: [*islice(arrivals, n)]
        return chain.from_iterable(self.runs(arrivals))

    def runs(self, arrivals: Iterator[Any]) -> Iterator[Iterable[Any]]:
        """Yield the output in parts. Elements that will leave the buffer are copied together.

        As each of them is taken, one arrival is read. Those go into their slots later.
        """
        while block := self.read(1):
            yield block
            while slots := self.next_slots():
                self.open_slots, leaving = slots, list(map(self.held.__getitem__, slots))
                has_arrived = map(not_, map(self.arrived.append, arrivals))
                yield compress(self.hand_out(leaving), has_arrived)
                self.place_arrivals()

    def next_slots(self) -> Sequence[int]:
        """Return some of the next slots, as long as what leaves them is held already."""
        if len(self.held) != self.size - 1 or self.upstream.ended:
            return ()
        slots = self.slots.take(self.node.position, min(self.size // 16, _COPIED_AT_ONCE))
        while len({self.size - 1, *slots}) <= len(slots):
            slots = slots[: len(slots) // 2]
        return slots

    def place_arrivals(self) -> None:
        if count := len(self.arrived):
            self.swap(self.arrived, self.open_slots[:count])
            self.open_slots = self.open_slots[count:]
            self.arrived.clear()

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
            return partial(state_after_draining, self.key, *self.draining, self.node.position)
        if self.arrived:
            self.place_arrivals()
        return self.log

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        has_items = recipe.inputs[0].plan.make_elements is not None
        if has_items:
            return context._replace(wants_items=True)
        return context._replace(takes_unparsed=True)

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        """Unlike the default, this does not copy the elements: they are copied as they leave."""
        is_removed = rules.load_upstream(self.upstream, saved.inputs[0], self.node.recipe)
        held = saved.state["held"]
        held = list(filterfalse(is_removed, held)) if rules.outcome.removed_paths else held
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
            swap(held, taken, slots[: len(taken)][::-1], [])
        return {"held": parsed(held)}


class _BufferRole(Role, kinds=["shuffle"]):
    setting = "buffer"
    shuffles = keeps_all = True

    def summary(self) -> dict[str, Any]:
        held = self.state["held"]  # A replayed buffer has only their number.
        return {"held": held if isinstance(held, int) else len(held)}

    def counts(self) -> list[Any]:
        """A replayed buffer keeps the counts of the mixes, as its saved upstream is older."""
        if self.settings["save"] != "replay":
            return []
        return list((self.state() if callable(self.state) else self.state).get("counts", ()))

    def counted_inputs(self) -> Sequence[Any]:
        return [] if self.counts() else self.inputs
