"""Any iterable, restored through its own state methods or by reading it again."""

import contextlib
import copy
import functools
import inspect
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import xxhash

from ... import args
from ...engine import Plan, RestoreRules, SavedStage, Stage
from ...engine.blocks import Block
from ...store import codec, trees, urls
from ...store.objects import is_a, reachable
from .content import content_of
from .sample import sample_of

_EVERY = 256  # Elements between two chances to ask the iterable for its state.
_CHEAP_SECONDS = 0.001
_COST_RATIO = 50  # A state that is not cheap waits until reading has taken this many times as long.

OTHER_SHARDS = "has other files or shards than when it was saved, or has them in another order"

# The iterables whose epoch we have set, by id. Any other that is past epoch 0 was set by the user.
_epoch_set_by_us: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Factory:
    """The user's `make`, and what all passes remember of it. Pickling leaves that behind."""

    def __init__(self, make: Callable[[], Iterable[Any]]) -> None:
        self.make = make
        self.last_iterator: Callable[[], Any] | None = None  # A weak reference.

    def __reduce__(self) -> Any:
        return _Factory, (self.make,)

    @functools.cached_property
    def digest(self) -> str | None:
        """A digest of what `make` gives. It is taken once, because `make` may be slow or random."""
        if inspect.isgeneratorfunction(self.make):
            return None
        iterable = self.make()
        return None if isinstance(iterable, Iterator) else content_of(iterable)


class FromIterable(Stage):
    """The state is an anchor: a position, the iterable's state there, and that element's digest.

    An anchor without a state is reached by reading from the start. Its "epoch" is the number for
    the iterable's `set_epoch`; older states have none, and their pass goes on without that call.
    """

    @classmethod
    def plan(cls, _: None, make: Callable[[], Iterable[Any]]) -> Plan:
        if not callable(make) and isinstance(make, Iterable):
            raise TypeError(
                "from_iterable takes a function that gives a fresh iterable for each pass, "
                "as in its.from_iterable(lambda: my_generator())"
            )
        options = {"make": args.function("make", make)}
        return Plan("from_iterable", options=options, arguments=(_Factory(make),))

    def __init__(self, _: None, factory: _Factory) -> None:
        self.factory = factory
        self.items: Iterator[Any] | None = None
        self.stateful: Any = None  # The object with the state methods, if we rely on them.
        epoch = _epoch_number(self.node.context.passes)
        self.anchor: dict[str, Any] = {"at": 0, "state": None, "digest": None, "epoch": epoch}
        self.due, self.took = 0.0, math.inf  # When to ask next, and how long the last answer took.
        self.ended = False
        self.shards: str | None = None

    def open(self, replay: bool = False) -> Iterator[Any]:
        """Start a pass, from the anchor if that can be done and `replay` is not set."""
        iterable = self.factory.make()
        if _has_state(iterable) and self.factory.make() is iterable:
            # It is not fresh. A Hugging Face stream would start every later pass at our state.
            iterable = copy.copy(iterable)
            with contextlib.suppress(AttributeError):  # Its copies share one __dict__.
                iterable.__dict__ = dict(iterable.__dict__)
        # Its own state says where it stands in its files, but not which files those are.
        self.shards = shards_of(iterable, in_order=False) if _has_state(iterable) else None
        if self.anchor.get("epoch") is not None:
            _set_epoch(iterable, self.anchor["epoch"])
        # The shuffle buffer of a Hugging Face stream is not in that stream's state.
        replay |= any(hasattr(step, "buffer_size") for step in hugging_face_steps(iterable))
        replay |= self.anchor["at"] > 0 and self.anchor["state"] is None
        if not replay:
            self.use_state_of(iterable)
        items: Iterator[Any] = iter(iterable)
        if items is iterable and not _has_state(iterable):
            if self.factory.last_iterator and self.factory.last_iterator() is items:
                raise ValueError(
                    "make() gave an iterator that has been read already. It must make a new one "
                    "each time, as lambda: my_generator() does"
                )
            with contextlib.suppress(TypeError):  # Not all iterators allow a weak reference.
                self.factory.last_iterator = weakref.ref(items)
        self.items = items
        if not replay and self.stateful is None:
            self.use_state_of(items)
        return items

    def use_state_of(self, candidate: Any) -> None:
        if _has_state(candidate):
            self.stateful = candidate
            if self.anchor["at"]:
                candidate.load_state_dict(trees.copy(self.anchor["state"]))

    def read(self, n: int) -> Block:
        out: list[Any] = []
        try:
            items = self.open() if self.items is None else self.items
            while len(out) < n and not self.ended:
                at = self.node.position + len(out)
                if at % _EVERY or (at and (self.stateful is None or time.monotonic() < self.due)):
                    stop = len(out) + min(n - len(out), _EVERY - at % _EVERY)
                    out.extend(map(trees.copy, islice(items, stop - len(out))))
                    self.ended = len(out) < stop
                else:
                    out += self.read_anchor(items, at)
        except Exception as error:
            raise self.node.annotate(error, self.node.position + len(out))
        return out

    def read_anchor(self, items: Iterator[Any], at: int) -> list[Any]:
        """Read one element, and make its position the anchor."""
        state = self.take_state() if at else None
        block = [trees.copy(item) for item in islice(items, 1)]
        self.ended = not block
        if not at:
            urls.note_signed_hosts(block)
        if block:
            self.anchor = self.anchor | {"at": at, "state": state, "digest": _digest(block[0])}
        return block

    def take_state(self) -> Any:
        start = time.monotonic()
        state = trees.copy(self.stateful.state_dict())
        before, self.took = self.took, time.monotonic() - start
        cost = min(before, self.took)  # One slow call may only have met a garbage collection.
        self.due = 0 if cost < _CHEAP_SECONDS else start + cost * _COST_RATIO
        return state

    def save(self) -> Any:
        return self.anchor | {"shards": self.shards} if self.shards else self.anchor

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        if not self.node.position:
            return
        self.anchor = saved.state
        problem = self.node.call(self.node.position, self.seek, False)
        if problem and self.stateful is not None and self.anchor["at"]:
            # Its state may be inexact. If a replay fails too, it is the data that has changed.
            if not self.node.call(self.node.position, self.seek, True):
                problem = None
            elif "data" in rules.allow:
                self.node.call(self.node.position, self.seek, False)
        if self.anchor.get("shards", self.shards) != self.shards:
            problem = problem or OTHER_SHARDS
        self.anchor = {name: value for name, value in self.anchor.items() if name != "shards"}
        if self.stateful is None:
            self.anchor = self.anchor | {"state": None}
        if problem:
            rules.accept_if_allowed("data", f"{rules.name(self.node.recipe)} {problem}")

    def seek(self, replay: bool) -> str | None:
        """Start a pass and read up to the position. Return what differs from the saved pass."""
        self.close()
        items, at, digest = self.open(replay), self.anchor["at"], self.anchor["digest"]
        found = _count(items, at) if self.stateful is None else at
        urls.note_signed_hosts(block := [trees.copy(item) for item in islice(items, 1)])
        first = list(map(_digest, block))
        found += len(first) + _count(items, self.node.position - at - 1)
        if first and digest and digest not in (*first, codec.fingerprint(block[0])):
            return f"gives another element at position {at} than when it was saved"
        if found < self.node.position:
            return f"was saved after {self.node.position} elements and now has only {found}"
        return None

    def data_fingerprint(self) -> Any:
        return self.factory.digest

    def close(self) -> None:
        items, self.items, self.stateful = self.items, None, None
        if hasattr(items, "gi_frame"):  # A generator's `finally` should run now.
            items.close()  # type: ignore[union-attr]


def shards_of(stream: Any, in_order: bool = True) -> str | None:
    """Return a digest of the lists of files or tables that a stream holds. The files may move.

    Without `in_order`, the order counts only for a Hugging Face stream. Another may shuffle a list.
    """
    steps = hugging_face_steps(stream)
    roots = [getattr(step, "kwargs", None) for step in steps] if steps else [stream]
    found: list[Any] = []
    for value in reachable(roots):
        if is_a(value, "datasets", "Dataset"):
            found.append([len(value), sample_of(value)])
        elif isinstance(value, list | tuple) and value and _is_file(value[0]):
            names = [os.path.basename(str(path).partition("?")[0]) for path in value]
            found.append(names if in_order or steps else sorted(names))
    return xxhash.xxh3_64_hexdigest(ascii(found).encode()) if found else None


def _digest(element: Any) -> str | None:
    """Return the digest of an element without its signatures, which differ from run to run."""

    def unsigned(leaf: Any) -> Any:
        return urls.public_form(leaf) if isinstance(leaf, str) and urls.is_signed(leaf) else leaf

    is_signed = urls.signed_hosts_of(element)
    return codec.fingerprint(trees.map_leaves(unsigned, element) if is_signed else element)


def _is_file(value: Any) -> bool:
    if not isinstance(value, str | os.PathLike):
        return False
    return "://" in str(value)[:12] or os.path.isfile(value)


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _count(items: Iterator[Any], limit: int) -> int:
    return sum(1 for _ in islice(items, limit))


def _epoch_number(passes: tuple[int, ...]) -> int:
    """One number for the epoch and the passes of the repeats downstream."""
    if not any(passes[:-1]):
        return passes[-1]
    return xxhash.xxh32_intdigest(repr(passes).encode()) >> 1


def _set_epoch(iterable: Any, epoch: int) -> None:
    if steps := hugging_face_steps(iterable):
        # A stream that the user has not shuffled keeps its order: set_epoch would mix its files.
        if epoch and any(getattr(step, "generator", None) for step in steps):
            iterable._epoch = 0  # Until here, our copy shared a tensor with the user's stream.
            iterable.set_epoch(epoch)
        return
    target = iterable if hasattr(iterable, "set_epoch") else getattr(iterable, "sampler", None)
    if target is None or not hasattr(target, "set_epoch"):
        return
    if epoch:
        with contextlib.suppress(TypeError):  # Not all objects allow a weak reference.
            _epoch_set_by_us[id(target)] = target
    if epoch or id(target) in _epoch_set_by_us or not getattr(target, "epoch", 0):
        target.set_epoch(epoch)


def hugging_face_steps(iterable: Any) -> list[Any]:
    """The steps that a Hugging Face stream is made of, or none for another iterable."""
    if not is_a(iterable, "datasets", "IterableDataset") or not hasattr(iterable, "_ex_iterable"):
        return []
    steps = [iterable._ex_iterable]
    for step in steps:
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else []
        steps += getattr(step, "ex_iterables", [])
    return steps
