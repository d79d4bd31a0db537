"""What the saver knows of a program's objects: plain ones, torch's, and JAX's arrays.

A plain object has its whole state in its attributes. None of its own code is called.
"""

import contextlib
import enum
import functools
import sys
from collections.abc import Mapping
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

from ...store import frameworks
from ...store.frameworks import is_jax, is_plain_tensor, is_tensor, jax_parts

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


def attributes_of(value: Any) -> dict[str, Any]:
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


def set_attributes(value: Any, new: dict[str, Any]) -> None:
    """Set these attributes. Any other goes back to its class's default, if there is one."""
    slots = _slots(type(value))
    for name in attributes_of(value).keys() - new.keys():
        if has_default(value, name):
            del vars(value)[name]
    for name, part in new.items():
        if name in slots:
            slots[name].__set__(value, part)
        else:
            vars(value)[name] = part


def is_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_trainable(value: Any) -> bool:
    """Return whether `value` is a tensor that an optimizer may hold."""
    return bool(is_tensor(value) and value.requires_grad and value.is_leaf)


def can_fill(present: Any, saved: Any) -> bool:
    """Whether the tensor `present` can take the values of `saved` in place."""
    if not is_tensor(saved) or not (is_plain_tensor(present) or frameworks.is_sparse(present)):
        return False
    if present.layout != saved.layout:
        return False
    strides = present.stride() if is_plain_tensor(present) else ()
    expanded = any(n > 1 and not s for n, s in zip(present.shape, strides, strict=False))
    writable = present.is_leaf and not expanded and not present.is_inference()
    return bool(writable and (present.shape, present.dtype) == (saved.shape, saved.dtype))


def fill_tensor(present: Any, saved: Any) -> None:
    """Copy the values of `saved` into the tensor `present`."""
    if not frameworks.is_sparse(present):
        present.detach().copy_(saved.detach())
        return
    with sys.modules["torch"].no_grad():  # A detached sparse tensor would take them for itself.
        saved = saved.detach().to(present.device)
        if not present.is_sparse:  # A compressed layout needs room for as many values.
            present.resize_as_sparse_(saved)
        present.copy_(saved)


def to_device_of(value: Any, target: Any) -> Any:
    """Move an array to the device, or the JAX sharding, of `target`."""
    if is_tensor(value) and is_tensor(target):
        return value.to(target.device)
    if is_jax(value) and is_jax(target) and target.committed:
        spreads = value.is_fully_addressable and not target.is_fully_addressable
        source = jax_parts(value)[1] if spreads else value
        return sys.modules["jax"].device_put(source, target.sharding)
    return value
