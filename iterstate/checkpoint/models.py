"""What a restore needs to know about torch modules, optimizers and parameters, and JAX trees."""

import sys
from collections.abc import Callable
from typing import Any

from ..store import sparse
from ..store.frameworks import is_jax, is_plain_tensor, is_tensor, jax_parts


def is_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_trainable(value: Any) -> bool:
    """Return whether `value` is a tensor that an optimizer may hold."""
    return bool(is_tensor(value) and value.requires_grad and value.is_leaf)


def copies_state_to_device(item: object) -> bool:
    """Return whether the item's `load_state_dict` copies tensors to the right device itself.

    The state of such an item is loaded on the CPU, which saves a second copy on the GPU.
    """
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.nn.Module | torch.optim.Optimizer)


def can_fill(present: Any, saved: Any) -> bool:
    """Whether the tensor `present` can take the values of `saved` in place."""
    if not is_tensor(saved) or not (is_plain_tensor(present) or sparse.is_sparse(present)):
        return False
    if present.layout != saved.layout:
        return False
    strides = present.stride() if is_plain_tensor(present) else ()
    expanded = any(n > 1 and not s for n, s in zip(present.shape, strides, strict=False))
    writable = present.is_leaf and not expanded and not present.is_inference()
    return bool(writable and (present.shape, present.dtype) == (saved.shape, saved.dtype))


def fill(present: Any, saved: Any) -> None:
    """Copy the values of `saved` into the tensor `present`."""
    if not sparse.is_sparse(present):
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


def pytree_node(value: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]] | None:
    """Return the children of a registered JAX pytree node, and a function that rebuilds it."""
    jax = sys.modules.get("jax")
    if jax is None or value is None or isinstance(value, dict | list | tuple):
        return None
    pairs, shape = jax.tree.flatten_with_path(value, is_leaf=lambda part: part is not value)
    children = {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}
    if jax.tree_util.treedef_is_leaf(shape):
        return None
    return children, lambda parts: shape.unflatten(list(parts.values()))
