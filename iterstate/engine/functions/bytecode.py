"""Reading a function from its bytecode, which every function has, but each Python spells anew."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from .uses import Key, Path, Reading, Use
from .values import short_digest

PYTHON = f"{sys.implementation.name[:2]}{sys.version_info.major}.{sys.version_info.minor}"

_LAYOUT = {"NOP", "EXTENDED_ARG", "NOT_TAKEN", "RESUME", "PRECALL", "PUSH_NULL"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST", "KW_NAMES"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}


@functools.lru_cache(4096)
def read(code: CodeType) -> Reading:
    """Return a digest that holds only for this version of Python, and the uses."""
    outer = {*code.co_freevars, *parameters(code), *starred(code)}
    return Reading(f"{PYTHON} {short_digest(_spelled(code))}", tuple(_uses(code, outer)))


@functools.lru_cache(4096)
def global_names(code: CodeType) -> frozenset[str]:
    """Return the names that the function, or one inside it, looks up or assigns in its module."""
    steps = dis.get_instructions(code)
    own = [step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))]
    return frozenset(own).union(*map(global_names, nested(code)))


def names(code: CodeType) -> set[str]:
    """Return the attributes and globals that the function, or one inside it, mentions."""
    return set(code.co_names).union(*map(names, nested(code)))


def parameters(code: CodeType) -> tuple[str, ...]:
    """Return the names of the parameters, other than *args and **kwargs."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def starred(code: CodeType) -> tuple[str, ...]:
    """Return the names of *args and **kwargs, as far as the function has them."""
    count = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[len(parameters(code)) :][:count]


def nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _steps(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions without those that depend on how the lines were broken."""
    steps = []
    for step in dis.get_instructions(code):
        name = step.opname.replace("_BORROW", "")
        if name.count("_FAST") == 2:  # Python joins two instructions if they are on one line.
            halves = zip(name.replace("_FAST_", "_FAST ").split(), step.argval, strict=True)
            steps += [step._replace(opname=half, argval=value) for half, value in halves]
        elif name not in _LAYOUT:
            steps.append(step._replace(opname="LOAD_ATTR" if name in _ATTRIBUTES else name))
    return steps


def _spelled(code: CodeType) -> list[Any]:
    steps = _steps(code)

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return sum(other.offset < step.argval for other in steps)
        if step.opname not in _CONSTANTS:
            return step.argval
        value = step.argval if step.argval is not dis.UNKNOWN else code.co_consts[step.arg or 0]  # type: ignore[attr-defined]
        if isinstance(value, frozenset):
            return sorted(map(ascii, value))
        return _spelled(value) if isinstance(value, CodeType) else value

    return [parameters(code), *((step.opname, argument(step)) for step in steps)]


def _uses(code: CodeType, outer: set[str]) -> Iterator[Use]:
    """`outer` has the variables that belong to the outermost function, or to its closure."""
    steps = _steps(code)
    stores = {_start(step): step for step in steps if step.opname in ("STORE_ATTR", "STORE_SUBSCR")}
    calls = (call for call, after in pairwise(steps) if after.opname == "POP_TOP")
    dropped = {_start(call) for call in calls if call.opname.startswith("CALL")}
    for at, step in enumerate(steps):
        action, _, scope = step.opname.partition("_")
        if scope != "GLOBAL" and not (scope in ("DEREF", "FAST") and step.argval in outer):
            continue
        if action == "STORE" and (scope == "GLOBAL" or step.argval in code.co_freevars):
            yield Use((step.argval,), "assign")
        elif action == "LOAD":
            path = (step.argval, *_following(steps[at + 1 :]))
            if (store := stores.get(_start(step))) is None:
                yield Use(path, "run" if _start(step) in dropped else "read")
            elif store.opname == "STORE_ATTR":
                yield Use((*path, store.argval), "assign")
            else:
                yield Use(path, "change")
    for inner in nested(code):
        yield from _uses(inner, outer & set(inner.co_freevars))


def _following(steps: list[dis.Instruction]) -> Path:
    """Return the attributes and constant keys that the first of these instructions look up."""
    path, at = list[Any](), 0
    while at + 1 < len(steps):
        step, after = steps[at : at + 2]
        is_subscript = after.opname == "BINARY_SUBSCR" or after.argrepr == "[]"
        if step.opname == "LOAD_ATTR" and step.argval == "get" and after.opname == "LOAD_CONST":
            return (*path, Key(after.argval))
        if step.opname == "LOAD_ATTR":
            path.append(step.argval)
        elif step.opname in _CONSTANTS and is_subscript:
            path.append(Key(step.argval))
            at += 1
        else:
            break
        at += 1
    return tuple(path)


def _start(step: dis.Instruction) -> Any:
    """Return where an instruction's expression begins. `a`, `a.b` and `a.b()` begin together."""
    return step.positions and (step.positions.lineno, step.positions.col_offset)
