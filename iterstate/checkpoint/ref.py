"""A box for an immutable tree, such as JAX's parameters and optax's state."""

from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, MutableSet
from functools import partial
from itertools import chain
from typing import Any, Generic, TypeVar

from ..errors import MismatchError, quoted, warn
from ..store import classes, codec, frameworks, trees
from . import models

T = TypeVar("T")


class Ref(Generic[T]):
    """An item that holds an immutable value, such as a JAX parameter tree or an optax state.

    Assign each new value to `.value`. A restore puts the saved leaves into containers of the same
    types as the present value's, and on the same devices, so the container classes need no
    registration. It raises `MismatchError` if the structure, a shape or a dtype differs.

    A restore replaces `.value`, so other references to the old value go stale. Put a list or an
    array that you change in place into a dict item instead.

    Args:
        value: The initial value. Where it holds None, `[]` or `{}`, any saved value is accepted.

    Example:
        >>> import iterstate as its
        >>> params = its.Ref((1.0, 2.0))
        >>> saver = its.Saver("checkpoints", {"params": params})
        >>> saver.save(1)
        >>> params.value = (0.0, 0.0)
        >>> saver.restore(), params.value
        (1, (1.0, 2.0))
    """

    # The containers that the first and the latest restore replaced, with their fingerprints.
    _stale: tuple[list[tuple[Any, str | None]], ...] = ()

    def __init__(self, value: T) -> None:
        self.value = value

    def _replace(self, value: T) -> None:
        found = [(old, codec.fingerprint(plain_tree(old))) for old in _containers(self.value)]
        self.value, self._stale = keep_parameters(value, self.value), (*self._stale[:1], found)

    def _warn_of_lost_changes(self, name: str) -> None:
        for old, fingerprint in chain.from_iterable(self._stale):
            if codec.fingerprint(plain_tree(old)) != fingerprint:
                self._stale = ()
                warn(
                    f"a restore replaced a {type(old).__name__} in the Ref {quoted(name)}, but the "
                    "program still changes the old one, which is not saved. Use the Ref's .value, "
                    "or put it in a dict item, which is restored in place"
                )


def _containers(value: Any) -> Iterator[Any]:
    """Yield the outermost mutable containers that hold no arrays, and so are cheap to keep."""
    mutable = isinstance(value, MutableSequence | MutableMapping | MutableSet)
    if mutable and not any(frameworks.is_array(x) for _, x in trees.leaves(plain_tree(value))):
        yield value
    else:
        for child in (_flatten_node(value)[0] or {}).values():
            yield from _containers(child)


def _flatten_node(value: Any) -> tuple[dict[Any, Any] | None, Callable[[dict[Any, Any]], Any]]:
    """Return a value's children, or None for a leaf, and a function that rebuilds the value."""
    return models.pytree_node(value) or (trees.branches(value), partial(trees.rebuild, value))


def plain_tree(value: Any) -> Any:
    """Return the tree with a dict in place of every container that the codec may not know."""
    children, rebuild = _flatten_node(value)
    if children is None:
        return value
    parts = {key: plain_tree(child) for key, child in children.items()}
    storable = type(value) in (list, tuple) or type(value) in classes.names
    return rebuild(parts) if storable else parts


def restore_tree(saved: Any, present: Any, path: trees.Path = ()) -> Any:
    """Put the saved leaves into containers like those of `present`, and check that they fit."""
    if present is None or (type(present) in (list, dict) and not present):
        return saved
    children, rebuild = _flatten_node(present)
    parts, where = _flatten_node(saved)[0], trees.spell(path, "value")
    if children is not None and parts is not None:
        if parts.keys() != children.keys():
            raise _structure_error(where, f"the parts {list(parts)}", f"{list(children)}")
        return rebuild({k: restore_tree(parts[k], children[k], (*path, k)) for k in children})
    not_an_array = frameworks.is_array(present) and isinstance(saved, str | bytes | None)
    if children is not None or parts is not None or not_an_array:
        raise _structure_error(where, f"a {type(saved).__name__}", f"a {type(present).__name__}")
    if frameworks.is_array(saved) and frameworks.is_array(present):
        before, now = (f"{array.dtype}{list(array.shape)}" for array in (saved, present))
        weak = getattr(present, "weak_type", False)  # A weak JAX dtype may change in a step.
        if saved.shape != present.shape or (before != now and not weak):
            raise _structure_error(where, before, now)
    return models.to_device_of(saved, present)


def keep_parameters(new: Any, present: Any) -> Any:
    """Copy new values into the trainable tensors of `present`, and return `new` holding those."""
    parts, old = trees.branches(new), trees.branches(present)
    if parts is None or old is None:
        if not (models.is_trainable(present) and models.can_fill(present, new)):
            return new
        models.fill(present, new)
        return present
    kept = {key: keep_parameters(part, old.get(key)) for key, part in parts.items()}
    return new if all(kept[key] is parts[key] for key in parts) else trees.rebuild(new, kept)


def _structure_error(where: str, before: str, now: str) -> MismatchError:
    text = f"{where} was saved with {before} and now has {now}"
    return MismatchError(f"{text}. Give it the saved structure to resume")
