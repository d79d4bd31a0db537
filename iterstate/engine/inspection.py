"""Looking at what a user's data set holds, without asking it for any item."""

import contextlib
import dis
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

MAX_OBJECTS = 2000
_MAX_ENTRIES = 32  # How many entries of one list or dict are searched.
_LIBRARIES = frozenset({"builtins", "numpy", "pandas", "pyarrow", "typing", "abc", "logging"})


def is_a(value: object, library: str, *names: str) -> bool:
    """`isinstance` for the classes of a library, without importing it."""
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, n, ()) for n in names))


def attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return {**getattr(value, "__dict__", {}), **slots}


def find_generators(holder: Any, name: str = "dataset") -> Iterator[tuple[str, Any]]:
    """Yield the path and object of each generator in `holder` that is not a global one."""
    queue = deque([(name, holder)])
    seen: dict[int, Any] = {}
    while queue and len(seen) < MAX_OBJECTS:
        path, value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if _is_own_generator(value):
            yield path, value
        else:
            queue.extend((path + step, part) for step, part in references(value))


def _is_own_generator(value: Any) -> bool:
    if is_a(value, "torch", "Generator"):
        return value is not sys.modules["torch"].default_generator
    kinds = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
    shared = vars(random)["_inst"], np.random.mtrand._rand
    return isinstance(value, kinds) and not any(value is generator for generator in shared)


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
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield f"'s {name}", cell.cell_contents
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield f"'s {instruction.argval}", function.__globals__.get(instruction.argval)


def _is_library(definition: Any) -> bool:
    """Say whether a class or function belongs to a library whose insides are not searched."""
    package = str(definition.__module__).partition(".")[0]
    if isinstance(definition, types.FunctionType):
        return package in _LIBRARIES or package in ("torch", "datasets", "transformers")
    return package in _LIBRARIES
