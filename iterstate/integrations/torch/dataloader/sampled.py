"""torch's order: running a sampler or a stream so that it can be brought back to any place.

A place is an anchor and the steps since. The anchor is the start of the pass or, with state
methods, a recent state. A restore goes to the anchor, makes those steps again, and compares.
"""

import contextlib
import copy
import pickle
from collections import deque
from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any, NamedTuple

import xxhash

from ....engine import draws
from ....errors import MismatchError, need, warn
from ....sources.memory.iterable import hugging_face_steps
from ....sources.memory.sample import digest_of_rows
from ....store import generators
from .owned import GLOBALS, Owned, copy_of, has_state, is_hugging_face

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")

# Watching the generators takes time, and these draw all their indices with the first.
_DRAW_AT_FIRST = _data.DistributedSampler, _data.SequentialSampler, _data.WeightedRandomSampler
END = "iterstate: the end of the pass"
_MOST_TURNS = 64  # After so many turns with other code at a generator, the steps use a copy of it.
_OTHER_DATA = (
    "the sampler or stream gives other data when it is replayed than when it was saved, so it has "
    "other files or settings, an unseeded generator, or a state_dict that leaves something out"
)


class Failure(NamedTuple):
    """What stands in the place of a batch that raised."""

    error: Any


class SampledOrder:
    """Makes the calls on a sampler, or on a stream that has no workers, when torch would."""

    size: int | None = None  # How many of its items make a batch, or None if each is one.
    drop_last = False
    collate: Any = None  # Only a stream's items are collated here.
    draws_at_first = False  # Whether it is known to draw nothing after its first batch.
    draws_late = False  # Whether it has drawn from a global generator after its first batch.
    is_loaded = False  # Whether it is a Hugging Face stream that holds a state to start from.
    last: "Cursor | None" = None  # The cursor that has moved last.

    def __init__(self, loader: Any) -> None:
        self.sampler, dataset, generator = loader._index_sampler, loader.dataset, loader.generator
        self.every, self.items = loader.snapshot_every_n_steps or 1, 0
        self.is_stream = isinstance(dataset, _data.IterableDataset)
        self.is_plain_batches = type(self.sampler) is _data.BatchSampler and not self.is_stream
        if not self.is_stream:
            self.iterable, owned = self.sampler, Owned(self.sampler, dataset, generator=generator)
        elif loader.num_workers:  # The tasks are endless. The workers start from this data set.
            self.iterable, owned = repeat(True), Owned(dataset, generator=generator)
            self.draws_at_first = True
        else:
            self.iterable, self.collate = dataset, loader.collate_fn
            self.size, self.drop_last = loader.batch_size, loader.drop_last
            owned = Owned(dataset, collate_fn=self.collate, generator=generator)
        self.owned, base = owned, generator or torch.default_generator
        owned.used |= {name for name, one in owned.generators.items() if one is base}
        # Its own generators are saved before their first draw too, as their seeds may be random.
        held = owned.generators.keys() - GLOBALS
        owned.used |= {name for name in held if name.rpartition(".")[0] in owned.own}
        owned.first = {key: copy_of(value) for key, value in owned.attributes().items()}
        self.first_iterators = [] if has_state(self.iterable) else owned.iterators()
        self.look_at_sampler()

    def look_at_sampler(self) -> None:
        if self.is_plain_batches:  # This gives access to the state methods of the inner sampler.
            self.iterable, self.size = self.sampler.sampler, self.sampler.batch_size
            self.drop_last = self.sampler.drop_last
        self.draws_at_first |= type(inner := self.iterable) in _DRAW_AT_FIRST
        if type(inner) is _data.RandomSampler:
            draws_again = inner.generator and (inner.replacement or inner._num_samples)
            self.draws_at_first |= not draws_again

    def begin(self, loader: Any, base_seed: int | None) -> tuple["Cursor", int]:
        """Start a pass. Return it and its base seed, which is drawn unless one is given."""
        self.look_at_sampler()
        self.owned.find()
        # With new workers, torch calls iter() on the sampler a second time.
        calls = 0 if self.is_plain_batches else 1 + bool(loader.num_workers and base_seed is None)
        cursor = Cursor(self, self.state_between_passes(), calls)
        if calls and not self.is_stream:
            cursor.draw()
        if base_seed is None:
            base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        while cursor.steps < calls:
            cursor.draw()
        return cursor, base_seed

    def resume_later(self, state: dict[str, Any]) -> "Cursor":
        self.owned.set_epochs(state["start"]["epochs"])
        return Cursor(self, state["start"], state["iter_calls"], saved=state)

    def go_to(self, epoch: int, after: Any = None) -> None:
        """This order does not follow from a number."""

    def finish(self, items: Any) -> tuple[Any, str]:
        """Return a batch, and a text that describes it alike in every process."""
        if self.collate is not None:
            return (batch := self.collate(items)), digest_of_rows([batch])
        return (batch := list(items) if hasattr(items, "__next__") else items), _text(batch)

    def keeps_iterator(self) -> bool:
        """Say whether it takes its items from an iterator that lasts from pass to pass."""
        return any(a is b for a in self.first_iterators for b in self.owned.iterators())

    def state_between_passes(self) -> dict[str, Any]:
        """Return its state between two passes.

        A `state_dict` from after a pass may mean either its end or the next one's start. So the
        last pass's cursor stands in for it.
        """
        last = None if is_hugging_face(self.iterable) else self.last
        before = last.state() | {"start": None, "digest": None} if last and last.anchor[0] else None
        parts = self.owned.capture(skip=self.iterable if before else None)
        items = self.items if self.keeps_iterator() else None
        return {"parts": parts, "epochs": self.owned.epochs(), "before": before, "items": items}

    def load_between_passes(self, state: dict[str, Any]) -> None:
        """Go to a result of `state_between_passes`."""
        owned, wanted, before, count = self.owned, state["items"], self.owned.read(), 1
        while wanted is not None and self.items < wanted and count:
            count = sum(1 for _ in islice(self.iterable, wanted - self.items))
            self.items += count
        if wanted not in (None, self.items) and self.keeps_iterator():
            raise MismatchError(
                "the sampler or stream keeps an iterator, which cannot go back to the saved place. "
                "Read nothing from it first, or give it state_dict and load_state_dict"
            )
        self.last = None
        owned.put_back(state["parts"])
        if state["before"]:
            self.resume(state["before"])
        owned.set_epochs(state["epochs"])
        owned.write(before)

    def resume(self, state: dict[str, Any]) -> "Cursor":
        """Return a cursor at a result of `Cursor.state`. The generators stay as they are."""
        owned, moved = self.owned, {(path, name): mark for path, name, mark in state["moved"]}
        owned.find()
        found = {k: copy_of(v) for k, v in owned.attributes().items() if k in moved}
        if state["start"]:
            self.load_between_passes(state["start"])
        cursor = Cursor(self, state["start"] or self.state_between_passes(), state["iter_calls"])
        with generators.own_preserved(owned.generators):
            cursor.replay(state)
        # What the replay has not changed, the script had changed in mid-pass.
        same = [k for k, v in owned.marks().items() if k in found and v == cursor.marks.get(k)]
        owned.assign({key: found[key] if type(moved[key]) is bytes else moved[key] for key in same})
        if state["digest"] not in (None, cursor.digest, cursor.delivered_digest):
            if not state.get("may_differ"):
                raise MismatchError(f'{_OTHER_DATA}. Put that right, or pass allow={{"data"}}')
            warn(f"restored although {_OTHER_DATA}")
        return cursor


class Cursor:
    """One pass over a sampler or stream. Its first `iter_calls` steps only call `iter`.

    Attributes:
        pending: Each batch that is drawn and not delivered, with the digest of the pass up to it.
        log: (step, name, state) for each generator that other code had drawn from before a step,
            and for the epochs if the script had set them.
        left: The state in which the steps last left each generator that they drew from.
        anchor: The results of state methods or None, and the steps, batches and digest by then.
        later: The anchors that are not yet behind a delivered batch, which a restore can compare.
        saved: The state of a restored pass, which is replayed only when its tasks are needed.
    """

    def __init__(self, order: SampledOrder, start: Any, iter_calls: int, saved: Any = None) -> None:
        self.order, self.owned, self.iter_calls, self.saved = order, order.owned, iter_calls, saved
        self.start, self.marks, self.epochs = start, self.owned.marks(), start["epochs"]
        self.anchor: Any = None, 0, 0, 0
        self.steps = self.batches = self.delivered = self.digest = self.delivered_digest = 0
        self.pending, self.later, self.left = deque[Any](), deque[Any](), dict[str, Any]()
        self.log: Any = ()
        self.iterator: Any = None
        self.turns, self.taken, self.drawn_ahead = 0, (0, b""), list[Any]()
        self.has_ended = self.is_broken = False
        # The shuffle buffer of a Hugging Face stream is not in that stream's state. Nor are the
        # rows that a batched map has made, or that were read ahead for interleaving. Loading the
        # state makes them again, which gives other rows if that draws random numbers.
        steps = hugging_face_steps(order.iterable)
        self.uses_methods = not any(hasattr(step, "buffer_size") for step in steps)
        self.remakes = any(getattr(s, "batched", 0) or hasattr(s, "ex_iterables") for s in steps)

    def caught_up(self, **changes: Any) -> "Cursor":
        """Return a cursor that can go on from here, also after a restore or an interrupt."""
        return self.order.resume(self.state() | changes) if self.saved or self.is_broken else self

    def tasks(self, memory: Any, epoch: int) -> Iterator[Any]:
        key = memory.fixed_seeds and draws.make_key("DataLoader", *memory.fixed_seeds, epoch)
        number, text = self.delivered, f"{memory.base_seed} {memory.seed_age}".encode()
        while number - self.delivered < len(self.pending) or not self.has_ended:
            if number - self.delivered == len(self.pending):
                self.draw()
                continue
            batch, digest = self.pending[number - self.delivered]
            number, is_ready = number + 1, self.order.is_stream or type(batch) is Failure
            seed = key or xxhash.xxh3_64_intdigest(text, digest) >> 1  # It fits in an int64.
            yield batch if is_ready else (batch, seed, digest)

    def is_at_end(self) -> bool:
        """Say whether the last batch is delivered. A sampler is asked only at its `len()`."""
        if self.order.is_stream or self.pending:
            return False
        length = None
        with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
            length = len(self.order.sampler)
        if not self.has_ended and self.delivered == length:
            self.draw()
        return self.has_ended and not self.pending

    def draw(self) -> None:
        """Make one step, and record what a replay of it needs."""
        order, owned = self.order, self.owned
        order.last, self.is_broken = self, True  # It stays so after an interrupt.
        if self.epochs and self.epochs != (epochs := owned.epochs()):
            self.log += ((self.steps, "epochs", epochs),)
        if self.steps > self.iter_calls:
            batch, text = self.step() if order.draws_at_first else self.watched_step()
        else:
            marks, (batch, text) = owned.marks(of_all=True), self.watched_step()
            owned.borrowed |= {k for k, v in owned.marks(True).items() if marks.get(k, v) != v}
        if order.is_loaded:  # Or else each later pass would start there.
            order.iterable.load_state_dict(None)
            order.is_loaded = False
        self.steps, self.epochs = self.steps + 1, self.epochs and owned.epochs()
        if batch is not END:
            self.digest = xxhash.xxh3_64_intdigest(text.encode(), self.digest)
            self.pending.append((batch, self.digest))
            self.batches += 1
            if self.uses_methods and not self.has_ended:
                self.take_anchor()
        self.is_broken = False

    def watched_step(self) -> tuple[Any, str]:
        owned, before = self.owned, self.owned.read()
        owned.write(private := dict(self.left) if self.turns >= _MOST_TURNS else {})
        try:
            result, after = self.step(), owned.read()
        finally:
            owned.write({name: before[name] for name in private})
        for name, state in (before | private).items():
            if after.get(name, state) != state:
                if state != self.left.get(name):
                    self.log, self.turns = (*self.log, (self.steps, name, state)), self.turns + 1
                self.left[name] = after[name]
                owned.used.add(name)
                self.order.draws_late |= name in GLOBALS and self.steps > self.iter_calls
                self.uses_methods &= not self.remakes
        return result

    def step(self) -> tuple[Any, str]:
        """Make the calls that torch makes for one batch, which may be a Failure or END."""
        order, size = self.order, self.order.size
        if self.steps < self.iter_calls or self.iterator is None:
            self.iterator = iter(order.iterable)
            if self.steps < self.iter_calls:
                return END, ""
        try:
            items = list(map(next, repeat(self.iterator, size or 1)))  # It stops at the end.
            self.has_ended, order.items = len(items) < (size or 1), order.items + len(items)
            if not items or (self.has_ended and order.drop_last):
                return END, ""
            return order.finish(items if size else items[0])
        except Exception as error:
            return Failure(error), ""

    def take_anchor(self) -> None:
        """A state is an anchor if it differs from the last, as otherwise it holds no position."""
        at, before = self.taken
        if not at or self.batches - at >= self.order.every:
            parts = {"dataset": self.order.iterable, "iterator": self.iterator}
            states = {name: part.state_dict() for name, part in parts.items() if has_state(part)}
            self.taken, self.uses_methods = (self.batches, pickle.dumps(states)), bool(states)
            if before and before != self.taken[1]:
                states, self.left, self.turns = pickle.loads(self.taken[1]), {}, 0
                self.later.append((states, self.steps, self.batches, self.digest))

    def deliver(self) -> Any:
        """Count the first pending batch as delivered, and return it."""
        batch, self.delivered_digest = self.pending.popleft()
        self.delivered += 1
        while self.later and self.later[0][2] < self.delivered + (type(batch) is Failure):
            self.drawn_ahead = []
            self.anchor, self.start = self.later.popleft(), self.start | {"before": None}
            self.log = tuple(x for x in self.log if x[0] >= self.anchor[1] or x[1] == "epochs")
        return batch

    def state(self) -> Any:
        if self.saved:
            return self.saved
        names = "start", "anchor", "iter_calls", "steps", "log", "delivered", "has_ended"
        marks = self.owned.marks().items() if not self.anchor[0] else ()
        moved = [(*key, mark) for key, mark in marks if mark != self.marks.get(key)]
        state = {name: getattr(self, name) for name in names} | {"moved": moved}
        return state | {"digest": self.delivered_digest, "drawn_ahead": self.drawn_ahead}

    def replay(self, state: dict[str, Any]) -> None:
        states, self.steps, self.batches, self.digest = self.anchor = state["anchor"]
        self.drawn_ahead = state["drawn_ahead"]  # An anchor of format 2 stands after these batches.
        self.pending.extend(self.drawn_ahead)
        self.delivered, self.delivered_digest = self.batches - len(self.pending), self.digest
        self.order.last, log = self, deque(state["log"])
        if states:
            self.load(states)
        while True:
            while self.pending and self.delivered < state["delivered"]:
                self.deliver()
            while log and log[0][0] <= self.steps:
                _, name, value = log.popleft()
                self.owned.set_epochs(value if name == "epochs" else [])
                self.owned.write({} if name == "epochs" else {name: value})
            if self.steps >= state["steps"] or self.has_ended:
                break
            self.draw()
        self.has_ended |= state["has_ended"]

    def load(self, states: dict[str, Any]) -> None:
        """Some load their state before `iter` and some after it, also if they are one object."""
        iterable, self.taken = self.order.iterable, (self.batches, pickle.dumps(states))
        if "dataset" in states:
            with contextlib.suppress(*[Exception] * hasattr(iterable, "__next__")):
                iterable.load_state_dict(copy.deepcopy(states["dataset"]))
        self.iterator, self.order.is_loaded = iter(iterable), is_hugging_face(iterable)
        if "iterator" in states:
            present = self.iterator is iterable and pickle.dumps(iterable.state_dict())
            if present != pickle.dumps(states["iterator"]):
                self.iterator.load_state_dict(copy.deepcopy(states["iterator"]))


def _text(index: Any) -> str:
    """Describe indices in a way that is the same in every process."""
    if isinstance(index, list | tuple | range):
        return ",".join([f"{part}" if type(part) is int else _text(part) for part in index])
    if hasattr(index, "tolist"):
        return _text(index.tolist())
    return ascii(index) if isinstance(index, int | float | str | bytes | slice) else ""
