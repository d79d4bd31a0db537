"""What belongs to a sampler or a data set: its attributes, and the generators that it draws from.

A part of it is its own if it is itself a sampler, a data set or a transform, or stands in one of
its lists. Any other object, and any dict, may be the script's. Of those, only the attributes that
the loader's own calls have changed are kept.
"""

import contextlib
import copy
import inspect
import io
import pickle
import random
import types
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from ....engine.resumable import Resumable
from ....errors import need
from ....store import generators
from ....store.objects import Walk, is_a, references

torch = need("torch", "torch")

GLOBALS = generators.global_ones()
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_ARRAYS, _SCALARS = (np.ndarray, torch.Tensor), (int, float, str, np.number, type(None))
_CLOSED = *_ARRAYS, torch.nn.Module, random.SystemRandom, type, types.ModuleType, Resumable
_METHODS = "__iter__", "__next__", "__getitem__", "__call__", "set_epoch"

Key = tuple[str, str]  # The path to an object, and the name of one of its attributes.


class Owned:
    """The parts of `root` by their paths, and the generators that it and `others` can reach."""

    keeps_epochs = False  # Whether `set_epochs` is to do nothing.

    def __init__(self, root: Any, leave_out: Any = None, **others: Any) -> None:
        self.roots, self.leave_out = {"": root} | others, leave_out
        self.first: dict[Key, Any] = {}  # A state holds only the attributes that differ from these.
        self.borrowed: set[Key] = set()  # Those that are not its own, and that it has changed.
        self.used: set[str] = set()  # The generators that a state keeps, such as those drawn from.
        self.find()

    def find(self) -> None:
        """Look for the parts again, as the script may have replaced some."""
        self.generators, self.objects, self.own = dict(GLOBALS), dict[str, Any](), dict[str, Any]()
        walk = Walk({}, skips=_is_closed, seen=(self.leave_out, *GLOBALS.values()))
        for path, root in self.roots.items():
            walk.add(path, root, not path)
        for path, value, is_own in walk:
            if isinstance(value, _GENERATORS):
                self.generators[path] = value
                continue
            if type(getattr(value, "__dict__", None)) is dict and not inspect.isroutine(value):
                self.objects[path] = value
                self.own |= {path: value} if is_own else {}
            is_own &= not has_state(value)  # Its state methods answer for its parts.
            for step, part in references(value):
                is_part = isinstance(value, list | tuple) or _is_data(part)
                walk.add(path + step, part, is_own and is_part)

    def attributes(self, of_all: bool = False) -> dict[Key, Any]:
        """Return the plain attributes that a state keeps or, with `of_all`, all that there are."""
        return {
            (path, name): value
            for path, holder in (self.objects if of_all or self.borrowed else self.own).items()
            for name, value in (() if is_hugging_face(holder) else list(vars(holder).items()))
            if name[:2] != "__" and value is not self.leave_out and _is_plain(value)
            if of_all
            or (path, name) in self.borrowed
            or (path in self.own and type(value) is not dict)
        }

    def marks(self, of_all: bool = False) -> dict[Key, Any]:
        """Return a value for each attribute that is quick to take, and changes with it."""
        return {key: _mark(value) for key, value in self.attributes(of_all).items()}

    def changed(self) -> dict[Key, Any]:
        found = self.attributes().items()
        return {k: v for k, v in found if k not in self.first or _differ(self.first[k], v)}

    def capture(self, skip: Any = None) -> tuple[Any, ...]:
        """Copy the attributes that have changed, and the states of the parts other than `skip`."""
        values = self.changed() | {k: v for k, v in self.attributes().items() if k[1] == "seed"}
        changed = [(*k, copy_of(v)) for k, v in values.items() if self.objects[k[0]] is not skip]
        states = {path: _state_of(part) for path, part in self.own.items() if part is not skip}
        return changed, {k: pickle.loads(v) for k, v in states.items() if v}, sorted(self.borrowed)

    def put_back(self, captured: Any) -> None:
        """Undo the changes since `capture`. Format 2 has no third part."""
        changed, states, *borrowed = captured
        self.borrowed.update(*borrowed)
        for path in states.keys() & self.own.keys():
            if _state_of(self.own[path]) != pickle.dumps(states[path]):
                self.own[path].load_state_dict(copy.deepcopy(states[path]))
        # A part may set a flag at that load, in order to resume in its next pass. That is cleared.
        flags = [k for k, v in self.first.items() if borrowed and (v is None or v is False)]
        resets = (
            k for k in self.changed() if k in self.first and (k[0] not in states or k in flags)
        )
        values = {(p, n): v for p, n, v in changed if p in self.own or (p, n) in self.borrowed}
        self.assign({key: self.first[key] for key in resets} | values)

    def assign(self, values: Mapping[Key, Any]) -> None:
        for (path, name), value in values.items():
            attributes = getattr(self.objects.get(path), "__dict__", {})
            old: Any = attributes.get(name)
            if type(old) is type(value) in (list, dict):
                value = copy_of(value)  # Other objects may share it, so it is changed in place.
                old.clear()
                old.update(value) if type(old) is dict else old.extend(value)
            else:
                attributes[name] = copy_of(value)

    def iterators(self) -> list[Any]:
        """Return the iterators that it holds, whose places cannot be seen."""
        held = [part for holder in self.own.values() for part in vars(holder).values()]
        found = (x for x in (self.roots[""], *held) if hasattr(type(x), "__next__"))
        return [x for x in found if not hasattr(x, "__dict__") and not isinstance(x, io.IOBase)]

    def with_epochs(self) -> list[Any]:
        return [part for part in self.own.values() if hasattr(type(part), "set_epoch")]

    def epochs(self) -> list[int | None]:
        epochs = (getattr(part, "epoch", None) for part in self.with_epochs())
        return [int(epoch) if isinstance(epoch, int) else None for epoch in epochs]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for part, epoch, now in zip(self.with_epochs(), epochs, self.epochs(), strict=False):
            if epoch not in (None, now) and not self.keeps_epochs:
                part.set_epoch(epoch)

    def read(self, names: Any = None) -> dict[str, Any]:
        """Return the states of all generators, or of those named."""
        found = self.generators.items()
        return generators.read({k: v for k, v in found if names is None or k in names})

    def write(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() - self.generators.keys():  # It is made at its first use.
            path, _, attribute = name.rpartition(".")
            if path in self.objects:
                self.generators[name] = generators.new_for(states[name])
                setattr(self.objects[path], attribute, self.generators[name])
        generators.write(self.generators, states)


def has_state(value: Any) -> bool:
    """Say whether an object has both state methods, and `state_dict` needs no arguments."""
    if not hasattr(kind := type(value), "load_state_dict") or not hasattr(kind, "state_dict"):
        return False
    code = getattr(kind.state_dict, "__code__", None)
    return not code or code.co_argcount - len(kind.state_dict.__defaults__ or ()) <= 1


def _state_of(part: Any) -> bytes | None:
    if has_state(part) and not is_hugging_face(part):  # That one keeps nothing between passes.
        with contextlib.suppress(Exception):  # Some have none before their first pass.
            return pickle.dumps(part.state_dict())
    return None


def is_hugging_face(value: Any) -> bool:
    return is_a(value, "datasets", "IterableDataset")


def _is_closed(path: str, value: Any) -> bool:
    return isinstance(value, _CLOSED) or is_a(value, "datasets", "Dataset") or _is_plain(value)


def _is_data(value: Any) -> bool:
    if isinstance(value, Mapping) or inspect.isroutine(value):
        return False
    return any(hasattr(type(value), method) for method in _METHODS)


def _is_plain(value: Any) -> bool:
    """Say whether a value is a number, a text or a collection of such, by its first entries."""
    if type(value) in (list, tuple, deque, set, dict):
        return all(map(_is_plain, islice(value.values() if type(value) is dict else value, 8)))
    if isinstance(value, _ARRAYS):
        return bool(value.ndim <= 1 and value.nbytes < 2**27 and value.dtype != object)
    return isinstance(value, _SCALARS)


def _differ(first: Any, value: Any) -> bool:
    if isinstance(value, _ARRAYS) and type(first) is type(value) and first.shape == value.shape:
        return not bool((first == value).all())
    with contextlib.suppress(ValueError, RuntimeError):  # Arrays have no single truth value.
        return type(first) is not type(value) or bool(first != value)
    return pickle.dumps(first) != pickle.dumps(value)


def _mark(value: Any) -> Any:
    """A scalar is its own mark. That of a collection is bytes, made from a sample of it."""
    if isinstance(value, _SCALARS):
        return value if value == value else None
    if isinstance(value, dict | set | deque):
        sample = [*islice(value.items() if isinstance(value, dict) else value, 32)]
    else:
        value = value.reshape(-1) if isinstance(value, _ARRAYS) else value
        sample = value[:: len(value) // 32 + 1]
    sample = sample.tolist() if hasattr(sample, "tolist") else sample
    return xxhash.xxh3_64_digest(ascii([len(value), sample]).encode())


def copy_of(value: Any) -> Any:
    if type(value) is list and value and isinstance(value[0], _SCALARS):
        return list(value)
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
