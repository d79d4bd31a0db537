"""Settings that a script has put into the user's own modules, as by `config.LIMIT = args.limit`.

A worker imports those modules afresh, and so would compute with their first values. A process of
our own is given the trainer's. Any other worker may serve several trainers, and a value may be a
secret. So it gets only digests, and refuses the work if its own values differ.
"""

import ast
import functools
import pickle
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

from ...engine.functions import bytecode
from ...engine.functions.identity import is_own_code
from ...engine.functions.values import plain_digest
from ...errors import WorkerError
from ...store import objects

Place: TypeAlias = tuple[Any, str]  # A module or a class, and the name of a variable in it.

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_ABSENT = object()
_CACHED = type(functools.cache(print))
_MOST_PARTS = 10_000  # A larger value is data that the module loads, and not a setting.


class Search:
    """Follows functions to the plain values that they read from imported modules."""

    def __init__(self) -> None:
        self.read: dict[Place, Any] = {}
        self.written: set[Place] = set()  # These are a process's own, as a cache is.
        self.seen: set[int] = set()

    def visit(self, value: Any, is_imported: bool = True) -> None:
        """Look into a function or a class. One that is not imported takes its own globals along."""
        if id(value) in self.seen:
            return
        self.seen.add(id(value))
        if isinstance(value, FunctionType):
            if is_own_code(value):
                self.visit_function(value, is_imported)
        elif isinstance(value, type):
            for cls in filter(_is_imported, value.__mro__):
                for member in list(vars(cls).values()):
                    if isinstance(member, FunctionType | classmethod | staticmethod | property):
                        self.visit(member)
        elif isinstance(value, functools.partial | property):
            self.visit(value.fget if isinstance(value, property) else value.func)
        elif _is_imported(type(value)):
            self.visit(type(value))
        if isinstance(value, FunctionType | classmethod | staticmethod | _CACHED):
            self.visit(getattr(value, "__wrapped__", None), is_imported)

    def visit_function(self, fn: FunctionType, is_imported: bool) -> None:
        code, home = fn.__code__, sys.modules.get(fn.__globals__.get("__name__", ""))
        cells = objects.closure(fn)
        for (name, *steps), role, _ in bytecode.read(code).uses:
            if name in cells:
                value = cells[name].cell_contents
            elif name in code.co_freevars or name not in bytecode.global_names(code):
                continue
            elif is_imported:
                value, steps = home, [name, *steps]
            else:
                value = fn.__globals__.get(name)
            place = None
            for step in steps:
                if not (isinstance(step, str) and _is_imported(value)):
                    break
                place, value = (value, step), vars(value).get(step, _ABSENT)
            if place and role != "read":
                self.written.add(place)
            if place and _is_plain(value):
                self.read[place] = value
            if place or is_imported:
                self.visit(value)

    def values(self) -> list[tuple[Any, str, Any]]:
        """Return what `assign` takes."""
        return [(*place, value) for place, value in self.read.items() if place not in self.written]

    def digests(self) -> list[tuple[str, str, str | None]]:
        """Return what `check` takes. A value that the module computes may depend on the machine."""
        return [
            (owner.__name__, name, plain_digest(value))
            for owner, name, value in self.values()
            if isinstance(owner, ModuleType) and name in _constants(owner.__file__ or "")
        ]


def default_dtype() -> Any:
    """Return torch's default dtype if the script has changed it, and else None."""
    torch = sys.modules.get("torch")
    dtype = torch and torch.get_default_dtype()
    return dtype if torch and dtype != torch.float32 else None


def assign(values: list[tuple[Any, str, Any]], dtype: Any) -> None:
    for owner, name, value in values:
        present = vars(owner).get(name, _ABSENT)
        # An equal value stays, since the module may rely on its identity.
        if not _is_plain(present) or pickle.dumps(present) != pickle.dumps(value):
            setattr(owner, name, value)
    if dtype:
        sys.modules["torch"].set_default_dtype(dtype)


def check(digests: list[tuple[str, str, str | None]]) -> None:
    for module, name, digest in digests:
        if module in sys.modules and plain_digest(vars(sys.modules[module]).get(name)) != digest:
            raise WorkerError(
                f"{module}.{name} has another value in the trainer than in this worker, which "
                "imports that module by itself. Pass the value to your function, as with "
                "functools.partial, or set it in the workers too"
            )


def _is_imported(value: Any) -> bool:
    """Return whether this is a module or a class of the user's that a worker gets by importing."""
    if isinstance(value, type):
        module = sys.modules.get(value.__module__)
        return _is_imported(module) and vars(module).get(value.__qualname__) is value
    if not isinstance(value, ModuleType) or value is sys.modules.get("__main__"):
        return False
    return is_own_code(value) and sys.modules.get(value.__name__) is value


def _is_record(value: Any) -> bool:
    """Return whether all that an object holds is in its attributes."""
    kind = type(value)
    if kind in (Namespace, SimpleNamespace):
        return True
    is_own = all(_is_imported(cls) and "__slots__" not in vars(cls) for cls in kind.__mro__[:-1])
    return is_own and kind is not object


def _is_plain(value: Any) -> bool:
    parts = [value]
    for part in parts:  # The list grows as containers are opened.
        if _is_record(part):
            part = vars(part)
        if type(part) in (list, tuple, set, frozenset, dict):
            if len(parts) + len(part) > _MOST_PARTS:
                return False
            parts += [*part, *part.values()] if type(part) is dict else part
        elif type(part) not in _SCALARS and not isinstance(part, PurePath):
            return False
    return True


@functools.lru_cache(256)
def _constants(path: str) -> frozenset[str]:
    """Return the names that a module only gives a literal, unless that is empty, as a cache is."""
    try:
        tree = ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    uses, found = Counter(_names_at_import(tree)), set[str]()
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            try:
                literal = ast.literal_eval(node.value)
            except (ValueError, TypeError):
                continue
            if isinstance(target, ast.Name) and uses[target.id] == 1:
                found.update([target.id] if literal or type(literal) in _SCALARS else ())
    return frozenset(found)


def _names_at_import(node: ast.AST) -> Iterator[str]:
    """Yield a name each time that it, or a part of its value, is assigned outside functions."""
    if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield from (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        yield node.value.id  # It may be a method that changes the value.
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _names_at_import(child)
