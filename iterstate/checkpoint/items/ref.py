"""A box for an immutable tree, such as JAX's parameters and optax's state."""

import sys
import weakref
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, MutableSet
from functools import partial
from typing import Any, Generic, TypeVar

from ...errors import Error, MismatchError, quoted
from ...store import classes, codec, frameworks, trees
from . import objects
from .handler import Capture, Handler, Load, Saved

T = TypeVar("T")


class Ref(Generic[T]):
    """An item that holds an immutable value, such as a JAX parameter tree or an optax state.

    Assign each new value to `.value`. A restore puts the saved leaves into containers of the same
    types as the present value's, and on the same devices, so the container classes need no
    registration. It raises `MismatchError` if the structure, a shape or a dtype differs.

    A restore replaces `.value`, so other references to the old value go stale. Put a list or an
    array that you change in place into a dict item instead. If you go on changing the old one, the
    next save raises.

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

    # For the first and the latest restore: how to get each value that it replaced, and a digest.
    _stale: tuple[list[tuple[Callable[[], Any], str | None]], ...] = ()

    def __init__(self, value: T) -> None:
        self.value = value

    def _replace(self, value: T) -> None:
        watched: list[Callable[[], Any]] = list(map(_getter, _containers(self.value)))
        watched += map(weakref.ref, _mutable_arrays(self.value))
        self.value = keep_parameters(value, self.value)
        found = [(get, _digest(old)) for get in watched if (old := get()) is not None]
        self._stale = (*self._stale[:1], found)

    def _check_for_lost_changes(self, name: str, is_saved: Callable[[Any], bool]) -> None:
        """Raise if the program changes what a restore has replaced, and no other item holds it."""
        for watched in self._stale:
            for get, digest in list(watched):
                if (old := get()) is None or _digest(old) == digest:
                    continue
                if not is_saved(old):
                    raise Error(
                        f"a restore replaced a {type(old).__name__} in the Ref {quoted(name)}, but "
                        "the program still changes the old one, which lacks what was saved. "
                        "Nothing was saved. Reach it through the Ref's .value"
                    )
                watched[:] = [entry for entry in watched if entry[0] is not get]


class RefHandler(Handler):
    @staticmethod
    def kind_of(value: Any) -> str | None:
        return "Ref" if isinstance(value, Ref) else None

    def state(self) -> Any:
        return plain_tree(self.value.value)

    def loader(self, state: Any, saved: Saved) -> Load:
        return partial(self.value._replace, restore_tree(state, self.value.value))

    def check_savable(self, capture: Capture) -> None:
        self.value._check_for_lost_changes(self.name, capture.is_saved)


def _getter(value: Any) -> Callable[[], Any]:
    """Stand in for a weak reference, which lists and dicts cannot have."""
    return lambda: value


def _digest(value: Any) -> str | None:
    return codec.fingerprint(plain_tree(value))


def _mutable_arrays(value: Any) -> Iterator[Any]:
    """Yield the arrays that can change in place, apart from parameters, which a restore fills."""
    for _, leaf in trees.leaves(plain_tree(value)):
        if frameworks.memory_of(leaf) and not objects.is_trainable(leaf):
            yield leaf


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
    jax = sys.modules.get("jax")
    if jax and not isinstance(value, dict | list | tuple | None):  # It may be a registered node.
        pairs, shape = jax.tree.flatten_with_path(value, is_leaf=lambda part: part is not value)
        if not jax.tree_util.treedef_is_leaf(shape):
            children = {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}
            return children, lambda parts: shape.unflatten(list(parts.values()))
    return trees.branches(value), partial(trees.rebuild, value)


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
    return objects.to_device_of(saved, present)


def keep_parameters(new: Any, present: Any) -> Any:
    """Copy new values into the trainable tensors of `present`, and return `new` holding those."""
    parts, old = trees.branches(new), trees.branches(present)
    if parts is None or old is None:
        if not (objects.is_trainable(present) and objects.can_fill(present, new)):
            return new
        objects.fill_tensor(present, new)
        return present
    kept = {key: keep_parameters(part, old.get(key)) for key, part in parts.items()}
    return new if all(kept[key] is parts[key] for key in parts) else trees.rebuild(new, kept)


def _structure_error(where: str, before: str, now: str) -> MismatchError:
    text = f"{where} was saved with {before} and now has {now}"
    return MismatchError(f"{text}. Give it the saved structure to resume")
