"""What a sampler or a stream changes as it runs: random generators, counters and shuffled lists.

These are recorded, so that a sampler or stream without state methods can be replayed.
"""

import contextlib
import copy
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ...engine.inspection import MAX_OBJECTS, is_a, references
from ...errors import need
from ...sources.iterable import reachable
from .fetch import fingerprint

torch = need("torch", "torch")

GLOBALS = ("python", "numpy", "torch")
MAX_LOG = 64
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_SHARED = vars(random)["_inst"], np.random.mtrand._rand, torch.default_generator


def has_state(value: Any) -> bool:
    """Say whether an object has both state methods."""
    names = "state_dict", "load_state_dict"
    return all(callable(getattr(type(value), name, None)) for name in names)


def is_hugging_face(value: Any) -> bool:
    return is_a(value, "datasets", "IterableDataset")


def describe_code(roots: list[Any]) -> tuple[bool, bool]:
    """Say whether these objects, or any in them, call `get_worker_info`, and have `set_epoch`."""
    objects = [value for value in reachable(roots) if not _is_opaque(value)]
    kinds = {kind for value in objects for kind in type(value).__mro__}
    functions = objects + [member for kind in kinds for member in vars(kind).values()]
    codes = [one.__code__ for one in functions if isinstance(one, types.FunctionType)]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    asks = any("get_worker_info" in code.co_names for code in codes)
    return asks, any("set_epoch" in vars(kind) for kind in kinds)


class Parts:
    """The objects that `root` is made of, without `leave_out` and the insides of stateful ones."""

    def __init__(self, root: Any, leave_out: Any = None, generator: Any = None) -> None:
        self.generators: dict[str, Any] = dict(zip(GLOBALS, _SHARED, strict=True))
        self.objects: dict[str, Any] = {}
        self.leave_out = leave_out
        queue = deque([("", root), ("generator", generator)])
        seen = {id(value): value for value in (leave_out, *_SHARED)}
        while queue and len(seen) < MAX_OBJECTS:
            path, value = queue.popleft()
            if id(value) in seen or _is_plain(value) or isinstance(value, random.SystemRandom):
                continue
            seen[id(value)] = value
            if isinstance(value, _GENERATORS):
                self.generators[path] = value
            elif not isinstance(value, torch.nn.Module) and not _is_opaque(value):
                if hasattr(value, "__dict__") and not isinstance(value, type | type(torch)):
                    self.objects[path] = value
                if not has_state(value):
                    queue.extend((path + step, part) for step, part in references(value))
        self.first = {key: _copy(value) for key, value in self._attributes()}
        self._cached: tuple[object, dict[str, Any]] = None, {}

    def _attributes(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for path, owner in self.objects.items():
            for name, value in list(vars(owner).items()):
                if name.startswith("__") or value is self.leave_out:
                    continue
                if (name == "epoch" or not has_state(owner)) and _is_plain(value):
                    yield (path, name), value

    def _has_changed(self, key: tuple[str, str], value: Any) -> bool:
        if key not in self.first or type(first := self.first[key]) is not type(value):
            return True
        if isinstance(value, torch.Tensor):
            return not torch.equal(first.cpu(), value.cpu())
        if isinstance(value, np.ndarray):
            return not np.array_equal(first, value)
        try:
            return bool(first != value)
        except (ValueError, RuntimeError):  # It holds arrays, which have no single truth value.
            return pickle.dumps(first) != pickle.dumps(value)

    def capture(self, methods: bool) -> bytes:
        """Copy the changed attributes and the objects' states, with the root's if `methods`."""
        changed = [
            (*key, value)
            for key, value in self._attributes()
            if key[1] in ("epoch", "seed") or self._has_changed(key, value)
        ]
        stateful = [
            (path, owner)
            for path, owner in self.objects.items()
            if (methods or path) and has_state(owner) and not is_hugging_face(owner)
        ]
        return pickle.dumps((changed, {path: owner.state_dict() for path, owner in stateful}))

    def put_back(self, captured: bytes) -> None:
        """Undo the changes since `capture`, which may have run in another process."""
        changed, states = pickle.loads(captured)
        values = {
            key: _copy(self.first[key])
            for key, value in self._attributes()
            if key in self.first and self._has_changed(key, value)
        }
        values |= {(path, name): value for path, name, value in changed if path in self.objects}
        for (path, name), value in values.items():
            attributes = vars(self.objects[path])
            if type(attributes.get(name)) is type(value) is list:
                attributes[name][:] = value  # Other objects may share the list.
            else:
                attributes[name] = value
        for path, state in states.items():
            if path in self.objects:
                self.objects[path].load_state_dict(state)

    def read(self) -> dict[str, Any]:
        """Return the state of each generator, as a value that `==` compares."""
        if (now := fingerprint()) != self._cached[0]:
            self._cached = now, {name: _state(self.generators[name]) for name in GLOBALS[:2]}
        slow = self._cached[1]
        return {name: slow.get(name) or _state(one) for name, one in self.generators.items()}

    def read_globals(self) -> dict[str, Any]:
        return {name: state for name, state in self.read().items() if name in GLOBALS}

    def write(self, states: dict[str, Any]) -> None:
        """Set the generators that `states` names."""
        for name, state in states.items():
            generator = self.generators.get(name)
            if isinstance(generator, random.Random):
                generator.setstate(state)
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(state)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif generator is not None:
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    @contextlib.contextmanager
    def generators_kept(self) -> Iterator[None]:
        """Undo whatever the block draws."""
        before = self.read()
        try:
            yield
        finally:
            self.write(before)


class Recorder:
    """Runs the steps of a sampler or stream, and logs the generator states that they start from.

    A state is logged only if something else, such as dropout, drew since the last step that did.
    Once the log is full, the steps go on with private copies of the generators, so it stays small.

    Attributes:
        log: (step, generator, state) for each state that a replay must set.
        left: The state in which the steps last left each generator that they drew from.
    """

    def __init__(self, parts: Parts, log: Iterable[Any] = (), steps: int = 0) -> None:
        self.parts, self.log, self.steps = parts, tuple(log), steps
        self.left: dict[str, Any] = {}

    def run(self, step: Callable[[], Any]) -> Any:
        parts, before = self.parts, self.parts.read()
        if private := dict(self.left) if len(self.log) >= MAX_LOG else {}:
            parts.write(private)
        try:
            result, after = step(), parts.read()
        finally:
            parts.write({name: before[name] for name in private})
        for name, state in (before | private).items():
            if after[name] != state:
                if state != self.left.get(name):
                    self.log += ((self.steps, name, state),)
                self.left[name] = after[name]
        self.steps += 1
        return result

    def replay(self, step: Callable[[], Any]) -> None:
        """Run all recorded steps again, and leave the generators as they are."""
        log = deque(self.log)
        with self.parts.generators_kept():
            for number in range(self.steps):
                while log and log[0][0] == number:
                    self.parts.write(dict([log.popleft()[1:]]))
                step()
            after = self.parts.read()
        self.left = {name: after[name] for _, name, _ in self.log if name in after}


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _with_lists(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        return _with_lists(generator.bit_generator.state)
    return generator.get_state().numpy().tobytes()


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(part) for key, part in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _is_plain(value: Any) -> bool:
    """Say whether a value is a number, a text or a collection of such, by its first entries."""
    if type(value) in (list, tuple, deque, set, dict):
        entries = value.values() if type(value) is dict else value
        return all(_is_plain(entry) for entry, _ in zip(entries, range(8), strict=False))
    if isinstance(value, np.ndarray | torch.Tensor):
        return bool(value.ndim <= 1 and value.nbytes < 2**27 and value.dtype != object)
    return isinstance(value, int | float | str | np.number)


def _is_opaque(value: Any) -> bool:
    return is_a(value, "datasets", "Dataset") or isinstance(value, np.ndarray | torch.Tensor)


def _copy(value: Any) -> Any:
    if type(value) is list and value and isinstance(value[0], int | float | str):
        return list(value)
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
