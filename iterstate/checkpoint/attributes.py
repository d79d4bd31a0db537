"""Plain objects, whose whole state is in their attributes. None of their own code is called."""

import contextlib
import enum
import functools
import sys
from collections.abc import Mapping
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

from ..store import frameworks

_PYTHON_CLASS = 1 << 9  # This flag, Py_TPFLAGS_HEAPTYPE, is missing on most classes written in C.
# The attributes of these libraries' objects are private, and may not be all of their state.
_LIBRARIES = frozenset({"iterstate", "keras", "tensorflow", "pandas", "PIL"})


def is_plain(value: Any) -> bool:
    """Return whether `value` is a dataclass, a namespace or an instance of an ordinary class."""
    cls: type = type(value)
    return _is_plain_class(cls) and not frameworks.is_array(value)


@functools.lru_cache(1024)
def _is_plain_class(cls: type) -> bool:
    if cls in (SimpleNamespace, getattr(sys.modules.get("argparse"), "Namespace", None)):
        return True
    made_by_call = cls.__module__ == "types" and hasattr(cls, "__dataclass_fields__")
    packages = [str(base.__module__).partition(".")[0] for base in cls.__mro__]
    if packages[0] in sys.stdlib_module_names and not made_by_call:
        return False
    if not _LIBRARIES.isdisjoint(packages):
        return False
    paths = getattr(sys.modules.get("pathlib"), "PurePath", ())
    if issubclass(cls, (enum.Enum, Mapping, paths)) or not (cls.__dictoffset__ or _slots(cls)):
        return False
    return all(
        base.__flags__ & _PYTHON_CLASS
        and not isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        for base in cls.__mro__
        if base not in (object, SimpleNamespace) and base.__module__ != "typing"
    )


def is_restorable(value: Any) -> bool:
    """Return whether `value` is a plain object that may change, and has no state methods."""
    if not is_plain(value):
        return False
    cls = type(value)
    frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    return not (frozen or hasattr(cls, "state_dict") or hasattr(cls, "load_state_dict"))


def _slots(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType)
    }


def read(value: Any) -> dict[str, Any]:
    """Return the attributes that are set on the instance."""
    found = dict(vars(value)) if type(value).__dictoffset__ else {}
    found.pop("__orig_class__", None)  # `Box[int]()` leaves its annotation here.
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def can_hold(value: Any, name: str) -> bool:
    return bool(type(value).__dictoffset__) or name in _slots(type(value))


def has_default(value: Any, name: str) -> bool:
    """Return whether the attribute could still be read if the instance lacked it."""
    return hasattr(type(value), name) and name not in _slots(type(value))


def write(value: Any, new: dict[str, Any]) -> None:
    """Set these attributes. Any other goes back to its class's default, if there is one."""
    slots = _slots(type(value))
    for name in read(value).keys() - new.keys():
        if has_default(value, name):
            del vars(value)[name]
    for name, part in new.items():
        if name in slots:
            slots[name].__set__(value, part)
        else:
            vars(value)[name] = part
