"""Storing users' dataclasses, named tuples and enums. Loading finds them by name."""

import dataclasses
import enum
import sys
from typing import Any, TypeVar

from ..errors import MismatchError, quoted

C = TypeVar("C", bound=type)

_classes: dict[str, type] = {}
names: dict[type, str] = {}


def register_type(cls: C, *, name: str | None = None) -> C:
    """Allow instances of a dataclass or named tuple to be stored in states and checkpoints.

    It also works as a decorator. Register the class before saving and before restoring. A restore
    sets the fields directly, without calling `__init__` or `__post_init__`. Enums are stored
    without registration, and need it only if they have been renamed.

    Args:
        cls: A dataclass, named tuple or enum class.
        name: The name to store it under. By default it is the class's name without its module, so
            the class may move. After renaming a class, pass its old name here.

    Returns:
        `cls`, unchanged.

    Raises:
        TypeError: If `cls` is any other kind of class or object.
        ValueError: If the name already belongs to a different class.

    Example:
        >>> import iterstate as its
        >>> from typing import NamedTuple
        >>> @its.register_type
        ... class BestScore(NamedTuple):
        ...     loss: float
        >>> its.Saver("checkpoints", {"stats": {"best": BestScore(0.5)}}).save(1)
        >>> stats = {}
        >>> its.Saver("checkpoints", {"stats": stats}).restore(), stats
        (1, {'best': BestScore(loss=0.5)})
    """
    record = dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")
    if not isinstance(cls, type) or not (record or issubclass(cls, enum.Enum)):
        raise TypeError(f"register_type takes a dataclass, named tuple or enum class, not {cls!r}")
    name = name or cls.__name__
    other = _classes.get(name, cls)
    if (other.__module__, other.__name__) != (cls.__module__, cls.__name__):
        raise ValueError(f"{quoted(name)} already stands for {other!r}. Pass another name=")
    _classes[name], names[cls] = cls, name
    return cls


def make_instance(name: str, fields: list[str], *values: Any) -> Any:
    cls: Any = _classes.get(name)
    if cls is None:
        raise MismatchError(f"it holds a {quoted(name)}. Give that class to its.register_type")
    record = dataclasses.is_dataclass(cls)
    present = [field.name for field in dataclasses.fields(cls)] if record else list(cls._fields)
    if sorted(present) != sorted(fields):
        raise MismatchError(
            f"{quoted(name)} was saved with the fields {fields} and now has {present}. "
            "Register a class with the saved fields"
        )
    parts = dict(zip(fields, values, strict=True))
    if not record:
        return tuple.__new__(cls, [parts[field] for field in present])
    instance = object.__new__(cls)  # Loading runs no code, and so no __post_init__.
    for field, part in parts.items():
        object.__setattr__(instance, field, part)
    return instance


def enum_parts(member: enum.Enum) -> list[Any]:
    """Return a member's module, class and name, and its value if that is a plain scalar.

    The value identifies a combination of flags, and lets a fingerprint notice a changed value.
    """
    cls, value = type(member), member.value
    name = None if isinstance(member, enum.Flag) else member.name  # Flags combine, so go by value.
    plain = value if type(value) in (bool, int, float, str, bytes) else None
    return [cls.__module__, names.get(cls, cls.__qualname__), name, plain]


def find_enum(module: str, name: str) -> Any:
    """Find an enum: the one registered as `name`, the one in `module`, or the only one so named."""
    found = _classes.get(name) or getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(found, enum.EnumType):
        return found
    known: list[type] = [enum.Enum]
    for cls in known:
        known += cls.__subclasses__()
    named = [cls for cls in known if cls.__qualname__ == name]
    if same_module := [cls for cls in named if cls.__module__ == module]:
        return same_module[-1]  # A function defines its classes anew on each call.
    if len(set(named)) != 1:
        raise MismatchError(
            f"it holds a member of the enum {quoted(f'{module}.{name}')}. Import that class before "
            f"the restore, or give its successor to its.register_type with name={quoted(name)}"
        )
    return named[0]


def make_member(cls: Any, name: str | None, value: Any) -> Any:
    try:
        return cls(value) if name is None else cls[name]
    except (KeyError, ValueError):
        text = f"it holds {quoted(name or value)}, which the enum {cls.__name__} lacks"
        raise MismatchError(f"{text}. Put that back") from None
