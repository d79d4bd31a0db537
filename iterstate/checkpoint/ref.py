"""A box for an immutable tree, such as JAX's parameters and optax's state."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..core import frameworks, trees
from ..core.errors import MismatchError

T = TypeVar("T")


class Ref(Generic[T]):
    """An item whose `.value` the program rebinds.

    A restore puts the saved leaves into the present value's containers, on its devices. So the
    containers' classes need no registration.
    """

    def __init__(self, value: T) -> None:
        self.value = value


def _open(value: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]] | None:
    """A container's parts, and the function that makes one like it from others."""
    if node := frameworks.pytree_node(value):
        return dict(enumerate(node[0])), lambda parts: node[1](list(parts.values()))
    parts = trees.branches(value)
    return None if parts is None else (parts, lambda parts: trees.rebuild(value, parts))


def strip(value: Any) -> Any:
    """The same tree in plain containers."""
    opened = _open(value)
    if opened is None:
        return value
    parts = {key: strip(part) for key, part in opened[0].items()}
    return type(value)(parts.values()) if type(value) in (list, tuple) else parts


def graft(saved: Any, present: Any, path: trees.Path = ()) -> Any:
    """The saved leaves in the present containers. None and empty containers take anything."""
    opened, parts, where = _open(present), trees.branches(saved), trees.spell(path, "value")
    if present is None or saved is None or (type(present) in (list, dict) and not present):
        return saved
    if opened and parts is not None:
        if parts.keys() != opened[0].keys():
            raise _differs(where, f"the parts {list(parts)}", f"{list(opened[0])}")
        return opened[1](
            {key: graft(parts[key], part, (*path, key)) for key, part in opened[0].items()}
        )
    if opened or parts is not None:
        raise _differs(where, f"a {type(saved).__name__}", f"a {type(present).__name__}")
    if frameworks.is_array(saved) and frameworks.is_array(present):
        before, now = (f"{array.dtype}{list(array.shape)}" for array in (saved, present))
        if before != now and not getattr(present, "weak_type", False):
            raise _differs(where, before, now)
    return frameworks.placed_like(saved, present)


def _differs(where: str, before: str, now: str) -> MismatchError:
    return MismatchError(
        f"{where} was saved with {before} and now has {now}. Give it the saved structure to resume"
    )
