"""A box for an immutable tree, such as JAX's parameters and optax's state."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..errors import MismatchError
from ..store import codec, frameworks, trees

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
        return node[0], lambda parts: node[1](list(parts.values()))
    parts = trees.branches(value)
    return None if parts is None else (parts, lambda parts: trees.rebuild(value, parts))


def strip(value: Any) -> Any:
    """The same tree in plain containers."""
    opened = _open(value)
    if opened is None:
        return value
    parts = {key: strip(part) for key, part in opened[0].items()}
    storable = type(value) in (list, tuple) or type(value) in codec.registered()
    return opened[1](parts) if storable else parts


def graft(saved: Any, present: Any, path: trees.Path = ()) -> Any:
    """The saved leaves in the present containers. None and empty containers take anything."""
    opened, where = _open(present), trees.spell(path, "value")
    parts = found[0] if (found := _open(saved)) else None
    if present is None or (type(present) in (list, dict) and not present):
        return saved
    if opened and parts is not None:
        if parts.keys() != opened[0].keys():
            raise _differs(where, f"the parts {list(parts)}", f"{list(opened[0])}")
        return opened[1](
            {key: graft(parts[key], part, (*path, key)) for key, part in opened[0].items()}
        )
    lost = frameworks.is_array(present) and isinstance(saved, str | bytes | None)
    if opened or parts is not None or lost:
        raise _differs(where, f"a {type(saved).__name__}", f"a {type(present).__name__}")
    if frameworks.is_array(saved) and frameworks.is_array(present):
        before, now = (f"{array.dtype}{list(array.shape)}" for array in (saved, present))
        weak = getattr(present, "weak_type", False)  # Its dtype is not settled before a step.
        if saved.shape != present.shape or (before != now and not weak):
            raise _differs(where, before, now)
    return frameworks.placed_like(saved, present)


def keep_parameters(new: Any, present: Any) -> Any:
    """`new`, but with the trained tensors of `present`, which take the new values."""
    parts, old = trees.branches(new), trees.branches(present)
    if parts is None or old is None:
        if not (frameworks.is_trained(present) and frameworks.can_fill(present, new)):
            return new
        present.detach().copy_(new.detach())
        return present
    kept = {key: keep_parameters(part, old.get(key)) for key, part in parts.items()}
    return new if all(kept[key] is parts[key] for key in parts) else trees.rebuild(new, kept)


def _differs(where: str, before: str, now: str) -> MismatchError:
    return MismatchError(
        f"{where} was saved with {before} and now has {now}. Give it the saved structure to resume"
    )
