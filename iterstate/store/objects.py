"""Looking at what a user's data set or function holds, without asking it for any item.

The paths that a walk finds, and their order, are in stored states. So `references` must not change.
"""

import dis
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

_MAX_OBJECTS = 2000
_MAX_ENTRIES = 32  # How many entries of one list or dict are searched.
_LIBRARIES = frozenset({"builtins", "numpy", "pandas", "pyarrow", "typing", "abc", "logging"})


class Walk:
    """Visits objects, nearest first and each once, up to a limit. The caller says where it goes.

    Iterating yields a path, an object and a note. The walk goes on into an object only if the
    caller calls `enter` for it, or `add` for some of its `references`, each with a note of its own.

    Args:
        roots: The objects to start from, by the text with which their paths begin.
        note: The note of the roots.
        skips: Says of a path and an object that it is neither to be visited nor counted.
        seen: Objects that count as visited already.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        note: Any = None,
        skips: Callable[[str, Any], Any] = lambda path, value: False,
        seen: Iterable[Any] = (),
    ) -> None:
        self.queue = deque((path, value, note) for path, value in roots.items())
        self.skips, self.seen = skips, {id(value): value for value in seen}

    def __iter__(self) -> Iterator[tuple[str, Any, Any]]:
        while self.queue and len(self.seen) < _MAX_OBJECTS:
            path, value, note = self.queue.popleft()
            if id(value) not in self.seen and not self.skips(path, value):
                self.seen[id(value)] = value
                yield path, value, note

    def add(self, path: str, value: Any, note: Any = None) -> None:
        self.queue.append((path, value, note))

    def enter(self, path: str, value: Any) -> None:
        self.queue.extend((path + step, part, None) for step, part in references(value))


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """Yield the roots and the objects that they hold. A Hugging Face table is not entered."""
    walk = Walk({str(number): root for number, root in enumerate(roots)})
    for path, value, _ in walk:
        if not is_a(value, "datasets", "Dataset"):
            walk.enter(path, value)
        yield value


def is_a(value: object, library: str, *names: str) -> bool:
    """`isinstance` for the classes of a library, without importing it."""
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, n, ()) for n in names))


def attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return {**getattr(value, "__dict__", {}), **slots}


def closure(function: types.FunctionType) -> dict[str, Any]:
    """Return the cells of a function's enclosing variables by name, if they have a value yet."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    empty = types.CellType()  # Comparing a cell with this one does not look at its value.
    return {name: cell for name, cell in cells if cell != empty}


def references(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the objects that `value` refers to, each after the text that leads to it."""
    if isinstance(value, list | tuple):
        yield from ((f"[{i}]", part) for i, part in enumerate(islice(value, _MAX_ENTRIES)))
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in islice(value.items(), _MAX_ENTRIES))
    if isinstance(value, functools.partial):
        yield from [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, types.FunctionType):
        yield from _variables(value)
    elif not isinstance(value, types.ModuleType | type):
        for kind in type(value).__mro__:
            if not _is_library(kind):
                for name, part in list(vars(kind).items()):
                    is_slot = isinstance(part, types.MemberDescriptorType)
                    yield f".{name}", getattr(value, name, None) if is_slot else part
        if not _is_library(type(value)):
            yield from ((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield a function's defaults, and the enclosing and global variables that it uses."""
    code = function.__code__
    if _is_library(function) or code.co_name == "__init__":
        return
    yield ".__defaults__", function.__defaults__
    yield from ((f"'s {name}", cell.cell_contents) for name, cell in closure(function).items())
    yield from ((f"'s {name}", function.__globals__.get(name)) for name in _global_loads(code))


def uses_builtin(function: Any, name: str) -> bool:
    """Return whether a plain function's own code refers to one of Python's built-in names."""
    is_plain = isinstance(function, types.FunctionType) and name not in function.__globals__
    return is_plain and name in _global_loads(function.__code__)


@functools.lru_cache(4096)
def _global_loads(code: types.CodeType) -> tuple[str, ...]:
    """Return the name that each of the code's look-ups of a global variable asks for, in order."""
    return tuple(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")


def _is_library(definition: Any) -> bool:
    """Say whether a class or function belongs to a library whose insides are not searched."""
    package = str(definition.__module__).partition(".")[0]
    if isinstance(definition, types.FunctionType):
        return package in _LIBRARIES or package in ("torch", "datasets", "transformers")
    return package in _LIBRARIES
