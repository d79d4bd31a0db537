"""The identity of a function: its name, its code and its helpers', and the values that they use."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import re
import sysconfig
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, MutableSequence, MutableSet
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from ...store import objects
from . import bytecode, source, values
from .uses import CALL, SUPER, Key, Module, Path, Reading, Use, spell

_MOST_FUNCTIONS = 100  # No more helpers than this are read.
_MOST_ITEMS = 64  # A longer list is not searched for functions.
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_ITERSTATE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_MUTABLE = (MutableMapping, MutableSequence, MutableSet)
_MISSING: Any = object()
# In a label, a parameter has its place, by which it is compared, and its name, which is shown.
_PARAMETER = re.compile(r"<(\d+) (\w+)>")


class Difference(NamedTuple):
    """How a function differs from the saved one. `is_edit` is False if it is only reported."""

    text: str
    is_edit: bool


class Identity(NamedTuple):
    """What tells one function from another. The first three fields are stored.

    Attributes:
        name: The function's name.
        code: For the function, under "", and for each helper: a digest of its source, which is
            empty if that was not found, and one of its bytecode.
        values: A digest of each value that they use, by the name under which they use it.
        loose: The names of the values that are paths or not plain, and so are never an edit.
        shown: What messages call the helpers and values.
        remembered: The containers that it both fills and searches, as a set of what it has seen.
    """

    name: str
    code: dict[str, tuple[str, str]]
    values: dict[str, str]
    loose: frozenset[str] = frozenset()
    shown: Mapping[str, str] = {}
    remembered: tuple[str, ...] = ()

    def stored(self) -> list[Any]:
        return [self.name, self.code, self.values]

    def for_any_python(self) -> list[Any]:
        """Return the same as `stored`, without the bytecode wherever the source was found."""
        code = {label: text or compiled for label, (text, compiled) in self.code.items()}
        return [self.name, sorted(code.items()), sorted(self.values.items())]

    def difference(self, saved: Identity, values_decide: bool = False) -> Difference | None:
        """Compare all that both sides know."""
        if saved.name != self.name:
            return Difference(f"had the function {saved.name} and now has {self.name}", True)
        shown = "function" if self.name == "<lambda>" else f"function, {self.name},"
        for label, code in self.code.items():
            if label in saved.code and _is_edited(saved.code[label], code):
                what = f"that calls {self.shown[label]}, which" if label else "that"
                return Difference(f"has a {shown} {what} was edited", True)
        changed = [name for name, now in self.values.items() if saved.values.get(name, now) != now]
        if not changed:
            return None
        deciding = [name for name in changed if values_decide and name not in self.loose]
        names = " and ".join(dict.fromkeys(self.shown[x] for x in (deciding or changed)[:3]))
        return Difference(f"has a {shown} that uses another value of {names}", bool(deciding))


def _is_edited(saved: tuple[str, str], present: tuple[str, str]) -> bool:
    if saved[0] and present[0]:
        return saved[0] != present[0]
    is_same_python = saved[1].partition(" ")[0] == present[1].partition(" ")[0]
    return is_same_python and saved[1] != present[1]


def _last(label: str) -> str:
    return _PARAMETER.sub(r"\2", label.partition(": ")[2] or label)


def identify(fn: Any, thoroughly: bool = False, memo: dict[Any, Any] | None = None) -> Identity:
    """Return the identity of any callable, as things stand now.

    Args:
        fn: The callable.
        thoroughly: Whether to look at the whole of large values, and into objects of all kinds.
        memo: Keeps the digests of values for later calls, between which the values do not change.
    """
    walk = _Walk(thoroughly, {} if memo is None else memo)
    walk.follow(_Found("", fn), is_root=True)
    return walk.identity(_name_of(fn))


def names_in(fn: Any) -> set[str]:
    """Return the attributes and globals that a callable, or a helper of the user's, mentions."""
    walk = _Walk(False, {})
    walk.follow(_Found("", fn), is_root=True)
    return set[str]().union(*map(bytecode.names, walk.codes))


def _name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    is_named = inspect.isroutine(fn) or isinstance(fn, type) or "__name__" in _attributes(fn)
    return str(getattr(fn, "__name__", "") if is_named else type(fn).__name__)


class _Found(NamedTuple):
    """A value, its name, and the variables, attributes and objects by which it was reached."""

    label: str
    value: Any
    route: tuple[Any, ...] = ()

    def then(self, step: Any, value: Any) -> _Found:
        route = (*self.route, id(self.value), (id(self.value), step))
        return _Found((self.label or "self") + spell(step), value, route)


class _Walk:
    """Follows a function's variables to values, and to the user's other functions."""

    def __init__(self, thoroughly: bool, memo: dict[Any, Any]) -> None:
        self.thoroughly, self.memo = thoroughly, memo
        self.limit = values.WHOLE if thoroughly else values.SAMPLE
        self.code: dict[str, tuple[str, str]] = {}
        self.used: list[tuple[_Found, bool]] = []  # Each with whether to look into any object.
        self.written: set[Any] = set()  # What the functions change is a counter, and is left out.
        self.holders: set[Any] = set()  # The variables and objects through which those are reached.
        self.tested: list[_Found] = []
        self.shown: dict[str, str] = {}
        self.seen: dict[Any, Any] = {}
        self.codes: list[CodeType] = []  # Those of the user's functions.

    def identity(self, name: str) -> Identity:
        digests, loose = dict[str, str](), set[str]()
        for found, opens in self.used:  # The list grows if an object holds functions.
            if self.written.isdisjoint([id(found.value), *found.route]):
                digest, is_plain = self.digest(self.unwritten(found.value), opens)
                label = self.add(digests, found.label or "its attributes", digest)
                loose |= set() if is_plain and not values.is_path(found.value) else {label}
        filled = {_last(one.label) for one in self.tested if id(one.value) in self.written}
        return Identity(name, self.code, digests, frozenset(loose), self.shown, (*sorted(filled),))

    def add(self, found: dict[str, Any], label: str, digest: Any) -> str:
        """Add an entry, under a longer key if two things have one name. Return that key."""
        key = _PARAMETER.sub(r"<\1>", label)
        while found.setdefault(key, digest) != digest:
            key += "*"
        self.shown[key] = _last(label)
        return key

    def unwritten(self, value: Any, outer: tuple[int, ...] = ()) -> Any:
        """Return a dict without the entries that the functions change."""
        if id(value) not in self.holders or not isinstance(value, dict) or id(value) in outer:
            return value
        return {
            key: self.unwritten(item, (*outer, id(value)))
            for key, item in value.items()
            if self.written.isdisjoint([id(item), (id(value), Key(key))])
        }

    def digest(self, value: Any, opens: bool) -> tuple[str, bool]:
        opens = opens or self.thoroughly or values.is_tokenizer(value)
        key = "digest", id(value), opens
        if key not in self.memo or self.memo[key][2] is not value:
            digest = plain = values.plain_digest(value, self.limit)
            if not plain and opens:
                digest = values.object_digest(value, self.limit, self.follow_held)
            self.memo[key] = digest or values.short_digest(type(value).__name__), bool(plain), value
        return self.memo[key][0], self.memo[key][1]

    def follow_held(self, fn: Any) -> str:
        self.follow(_Found(fn.__name__, fn))
        return str(fn.__name__)

    def use(self, found: _Found, arguments: Mapping[Any, _Found] = {}) -> None:
        """Note that the code reads a value, or calls it with these arguments among others."""
        value = found.value
        if callable(value):
            return self.follow(found, arguments)
        self.use_all(arguments)
        if isinstance(value, ModuleType) or not self.is_new("value", found.label, id(value)):
            return
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            items = list(value.items() if type(value) is dict else enumerate(value))
            if any(callable(item) for _, item in items) and self.is_new("list", id(value)):
                for key, item in items:
                    self.use(found.then(Key(key), item))
                found = found._replace(value=[key for key, _ in items], route=(id(value),))
        self.used.append((found, False))

    def use_all(self, arguments: Mapping[Any, _Found]) -> None:
        for argument in arguments.values():
            self.use(argument)

    def is_new(self, *key: Any) -> bool:
        return self.seen.setdefault(key, marker := object()) is marker

    def follow(
        self, found: _Found, arguments: Mapping[Any, _Found] = {}, is_root: bool = False
    ) -> None:
        """Take a callable apart, down to a function of Python's or an object of a library's."""
        label, fn = found.label, found.value

        def go_on(inner: Any, first: list[_Found], named: dict[str, _Found]) -> None:
            given = {k + len(first) if type(k) is int else k: v for k, v in arguments.items()}
            bound = dict(enumerate(first)) | named | given
            self.follow(found._replace(value=inner), bound, is_root)

        if isinstance(fn, functools.partial):
            prefix = f"{label}: " if label else ""
            first = [_Found(f"{prefix}argument {i + 1}", x) for i, x in enumerate(fn.args)]
            return go_on(fn.func, first, {k: _Found(prefix + k, x) for k, x in fn.keywords.items()})
        is_method = inspect.ismethod(fn) or inspect.isbuiltin(fn) or inspect.ismethodwrapper(fn)
        owner = getattr(fn, "__self__", None) if is_method else fn
        this = _Found(label.rpartition(".")[0] or label if is_method else label, owner, found.route)
        if isinstance(fn, MethodType) and is_own_code(_unwrapped(fn.__func__)):
            return go_on(fn.__func__, [this], {})
        if (inner := _unwrapped(fn)) is not fn and not is_method:
            return go_on(inner, [], {})
        if isinstance(fn, FunctionType) and (is_own_code(fn) or is_root):
            return self.read(label, fn, arguments)
        for name in ["__init__"] if isinstance(fn, type) else ["__call__", "forward"]:
            method = inspect.getattr_static(fn if name == "__init__" else type(fn), name, None)
            if is_own_code(_unwrapped(method)):
                return go_on(method, [_Found(label, None) if name == "__init__" else this], {})
        # What is left is a library's. Its name stands for its code.
        if not label.endswith(name := _name_of(fn)):
            self.add(self.code, label, (values.short_digest(name), ""))
        self.use_all(arguments)
        if isinstance(fn, FunctionType):
            self.follow_closure(label, fn)
        elif is_method and isinstance(owner, _MUTABLE) and not _only_reads(fn.__name__):
            self.written.add(id(owner))
        elif owner is not None and not isinstance(owner, type | ModuleType):
            self.used.append((this, is_root))

    def follow_closure(self, label: str, fn: FunctionType) -> None:
        """A library may have made its function around a user's, or around the user's values."""
        if self.is_new("closure", id(fn)):
            for name, found in _closure(fn, f"{label or fn.__name__}: ").items():
                if callable(found.value) or self.thoroughly:
                    self.use(found._replace(label=f"{label or fn.__name__}: {name}"))

    def read(self, label: str, fn: FunctionType, arguments: Mapping[Any, _Found]) -> None:
        code, is_users = fn.__code__, is_own_code(fn)
        is_standard = code.co_filename.startswith(_PYTHON) and not _is_installed(code.co_filename)
        if is_standard or code.co_filename.startswith((_ITERSTATE, "<frozen")):
            reading, digests = None, (values.short_digest(fn.__name__), "")
        else:
            compiled, written = bytecode.read(code), source.read(code, code.co_filename)
            reading, digests = written or compiled, (written.digest if written else "", compiled[0])
        if len(self.code) >= _MOST_FUNCTIONS and label not in self.code:
            return
        self.add(self.code, label, digests)
        if not (reading and is_users):
            self.use_all(arguments)
            return self.follow_closure(label, fn)
        self.codes.append(code)
        prefix = f"{fn.__name__}: " if label else ""
        scope = _scope(fn, prefix)
        names = bytecode.parameters(code)
        for slot, argument in arguments.items():
            name = names[slot] if type(slot) is int and slot < code.co_argcount else slot
            if name in names:
                is_partial = argument.label.rpartition(": ")[2] == name and not argument.route
                label_there = argument.label.removesuffix(name) + _parameter(code, name)
                scope[name] = argument._replace(label=label_there) if is_partial else argument
            elif type(name) is int or _reads_keyword(reading, code, name):
                self.use(argument)
        if "__class__" in scope and names and names[0] in scope:
            this, cls = scope[names[0]], scope["__class__"].value
            is_instance = isinstance(this.value, cls)
            scope[SUPER] = this._replace(value=super(cls, this.value if is_instance else cls))
        if self.is_new("call", id(fn), *((k, _key(v.value)) for k, v in arguments.items())):
            self.seen["alive", len(self.seen)] = fn, arguments  # Their ids must stay theirs.
            for use in reading.uses:
                self.visit(use, scope)

    def write(self, use: Use, scope: Mapping[Any, _Found]) -> None:
        *way, last = use.path
        is_part = use.role == "assign" and bool(way)
        found, rest = self.resolve(tuple(way) if is_part else use.path, scope)
        if not found or CALL in rest:
            return
        self.holders.update([id(found.value), *found.route])
        if use.role == "assign" and not is_part:
            self.written.update(found.route[-1:])
        elif rest and not isinstance(rest[0], Key):
            self.written.add((id(found.value), rest[0]))
        elif rest and found.value is None:  # The entry is not there yet.
            self.written.update(found.route[-1:])
        elif found is scope[Module("")]:
            self.written.add((id(found.value), getattr(last, "value", last)))
        elif is_part and (not isinstance(last, Key) or type(found.value) is dict):
            self.written.add((id(found.value), last))
        else:
            self.written.add(id(found.value))

    def visit(self, use: Use, scope: Mapping[Any, _Found]) -> None:
        if use.role in ("assign", "change"):
            return self.write(use, scope)
        found, rest = self.resolve(use.path, scope)
        if use.role == "test":
            self.tested += [found] if found and not rest else []
        else:
            given = ((slot, *self.resolve(path, scope)) for slot, path in use.arguments)
            arguments = {slot: argument for slot, argument, _ in given if argument}
            is_command = use.role == "run" and len(use.path) > 1 and found and _is_command(found)
            if found and not is_command and found is not scope[Module("")]:
                self.use(found, {} if rest else arguments)
            if not found or rest or is_command:
                self.use_all(arguments)

    def resolve(self, path: Path, scope: Mapping[Any, _Found]) -> tuple[_Found | None, Path]:
        """Go along a path as far as it leads, and return what is there and the rest of it."""
        found, start = scope.get(path[0]), path[0]
        if isinstance(start, Module) and start.name:
            found = _imported(path, scope[Module("")].value.get("__package__"))
        if found is None:
            return None, ()
        for at, step in enumerate(path[1:], 1):
            if step == CALL and (result := self.result_of(found.value)):
                found = result._replace(label=found.label + CALL)
                continue
            if (value := _look_up(found.value, step)) is _MISSING:
                if isinstance(step, Key) and isinstance(found.value, Mapping):
                    return found.then(step, None), path[at:]
                return found, path[at:]
            is_library = isinstance(found.value, ModuleType) and not is_own_code(found.value)
            if is_library and callable(value):  # The code has its name.
                return None, ()
            found = found.then(step, value)
            if start == Module("") and at == 1:  # It is the same variable as under its bare name.
                found = found._replace(route=((found.route[0], getattr(step, "value", step)),))
        return found, ()

    def result_of(self, fn: Any) -> _Found | None:
        """Return the value that a getter such as `get_args` gives, without calling it."""
        if not (isinstance(fn, FunctionType) and is_own_code(fn)):
            return None
        reading = source.read(fn.__code__, fn.__code__.co_filename)
        if not (reading and reading.returns) or CALL in reading.returns:
            return None
        if any(use.role in ("assign", "change") for use in reading.uses):  # It may load the value.
            return None
        found, rest = self.resolve(reading.returns, _scope(fn, ""))
        return None if rest else found


def _parameter(code: CodeType, name: str) -> str:
    return f"<{code.co_varnames.index(name)} {name}>"


def _reads_keyword(reading: Reading, code: CodeType, keyword: str) -> bool:
    """Say whether a function may look at this one of its `**kwargs`."""
    paths = [path for use in reading.uses for path in [use.path, *dict(use.arguments).values()]]
    steps = [path[1:2] for path in paths if path[:1] == bytecode.starred(code)[-1:]]
    return any(not step or not isinstance(step[0], Key) or step[0][0] == keyword for step in steps)


def _imported(path: Path, package: str | None) -> _Found | None:
    """Import a module of the user's, as the function will. A library's is never loaded here."""
    try:
        name = importlib.util.resolve_name(path[0].name, package)
        top: Any = importlib.util.find_spec(name.partition(".")[0])
        places = top.submodule_search_locations or [top.origin] * top.has_location
        if name != "os" and not any(map(_is_own_file, places)):
            return None
        module = importlib.import_module(name)
        inner: Any = module
        for step in path[1:]:
            if hasattr(inner, "__path__") and type(step) is str and not hasattr(inner, step):
                importlib.import_module(f"{inner.__name__}.{step}")
            if not isinstance(inner := getattr(inner, str(step), None), ModuleType):
                break
    except Exception:  # The function meets that error itself, or handles it.
        return None
    return _Found(name, module)


def _key(value: Any) -> Any:
    """Tell arguments apart. A method or a property is a new object each time it is looked up."""
    return (id(value.__func__), id(value.__self__)) if isinstance(value, MethodType) else id(value)


def _look_up(owner: Any, step: Any) -> Any:
    """Return an attribute or item. A property is not run, as it may open or load something."""
    try:
        if isinstance(step, Key):
            has_key = isinstance(owner, Mapping) and step.value in owner
            return owner[step.value] if has_key or isinstance(owner, list | tuple) else _MISSING
        if isinstance(owner, super):
            return _inherited(owner, step)
        found = inspect.getattr_static(owner, step, _MISSING)
        if isinstance(found, property | functools.cached_property) and not isinstance(owner, type):
            return MethodType(getattr(found, "fget", None) or found.func, owner)  # type: ignore[union-attr]
        if found is _MISSING:  # Objects that hold settings often look them up themselves.
            return _MISSING if isinstance(owner, ModuleType) else getattr(owner, step)
        is_field = inspect.ismemberdescriptor(found) or isinstance(owner, tuple)
        is_bound = callable(found) or isinstance(found, classmethod)
        is_descriptor = hasattr(type(found), "__get__")
        return getattr(owner, step) if is_field or is_bound or not is_descriptor else _MISSING
    except Exception:
        return _MISSING


def _inherited(parent: Any, name: str) -> Any:
    classes = parent.__self_class__.__mro__
    later = classes[classes.index(parent.__thisclass__) + 1 :]
    found = next(vars(cls)[name] for cls in later if name in vars(cls))
    method = getattr(found, "fget", None) or getattr(found, "func", found)
    if isinstance(method, FunctionType):
        return MethodType(method, parent.__self__)
    return getattr(parent, name)


def _scope(fn: FunctionType, prefix: str) -> MutableMapping[Any, _Found]:
    """Return the values of a function's defaults, closure and globals, by name."""
    code, defaults = fn.__code__, fn.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    given = dict(zip(names, defaults, strict=False)) | (fn.__kwdefaults__ or {})
    module = {
        name: _Found(prefix + name, fn.__globals__[name], ((id(fn.__globals__), name),))
        for name in bytecode.global_names(code)
        if name in fn.__globals__
    }
    own: dict[Any, _Found] = {n: _Found(prefix + _parameter(code, n), x) for n, x in given.items()}
    own[Module("")] = _Found(f"{prefix}globals()", fn.__globals__)
    return ChainMap(own, _closure(fn, prefix), module)


def _closure(fn: FunctionType, prefix: str) -> dict[str, _Found]:
    cells = objects.closure(fn).items()
    return {name: _Found(prefix + name, cell.cell_contents, (id(cell),)) for name, cell in cells}


def _attributes(value: Any) -> Mapping[str, Any]:
    attributes = getattr(value, "__dict__", {})
    return attributes if isinstance(attributes, Mapping) else {}


def _unwrapped(fn: Any) -> Any:
    """Return the function under any decorators that are a library's, such as `functools.cache`."""
    while not is_own_code(fn) and "__wrapped__" in _attributes(fn) and not isinstance(fn, type):
        fn = fn.__wrapped__
    return fn


def is_own_code(value: Any) -> bool:
    """Say whether a function or module is in the user's own files, and so may be edited."""
    if isinstance(value, ModuleType):
        path = vars(value).get("__file__")
        return _is_own_file(path) if path else value.__name__ == "__main__"
    return isinstance(value, FunctionType) and _is_own_file(value.__code__.co_filename)


def _is_own_file(path: str) -> bool:
    return not (_is_installed(path) or path.startswith((_PYTHON, _ITERSTATE, "<frozen")))


def _is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def _only_reads(method: str) -> bool:
    return any(hasattr(kind, method) for kind in (tuple, frozenset, MappingProxyType, bytes))


def _is_command(found: _Found) -> bool:
    """Say whether this is a method of a library's object, such as a progress bar's `update`."""
    owner = getattr(found.value, "__self__", None) if inspect.isroutine(found.value) else None
    is_users = is_own_code(_unwrapped(getattr(found.value, "__func__", None)))
    return owner is not None and not is_users and not isinstance(owner, _MUTABLE)
