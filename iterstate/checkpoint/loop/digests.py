"""Small descriptions of data and settings, which the ranks can send each other and compare."""

import contextlib
import heapq
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from ...engine.recipe import Recipe
from ...store import codec, frameworks, trees
from ...store.objects import is_a

_MOST_COMPARED = 1 << 20  # A longer list is not searched for the same values in another order.
_MOST_RECORDS, _MOST_BYTES = 1 << 21, 1 << 28  # Larger data is not sketched.
_SKETCHED = 64


def digest(value: Any) -> str:
    return codec.fingerprint(value) or xxhash.xxh3_64_hexdigest(ascii(value).encode())


def digest_of_element(element: Any) -> str | None:
    """Return a digest that is the same on any device, or None if there is no way to make one."""

    def on_host(leaf: Any) -> Any:
        if frameworks.is_jax(leaf):
            return np.asarray(leaf)
        return leaf.cpu() if frameworks.is_tensor(leaf) else leaf

    with contextlib.suppress(Exception):
        element = trees.map_leaves(on_host, element)
        return codec.fingerprint(element) or xxhash.xxh3_64_hexdigest(pickle.dumps(element))
    return None


def contents_of(source: Recipe) -> Any:
    """Identify a source's data, apart from its order if it is a list of files or plain values."""
    values = source.args[0] if source.args else None
    if inventory := source.plan.inventory:
        values = list(zip(inventory.listing.names, inventory.listing.sizes, strict=True))
    if isinstance(values, np.ndarray) and values.ndim == 1 and len(values) <= _MOST_COMPARED:
        values = values.tolist()
    if isinstance(values, list | tuple) and len(values) <= _MOST_COMPARED:
        with contextlib.suppress(TypeError):
            return source.kind, sum(map(_digest_of_plain, values)) % 2**63
    return source.kind, source.data


def _digest_of_plain(value: Any) -> int:
    """Digest a number, a string or a path, or a flat container of those. Refuse all else."""
    parts = value.values() if type(value) is dict else value
    for part in parts if type(value) in (dict, list, tuple) else [value]:
        if not isinstance(part, str | int | float | None) and not hasattr(part, "__fspath__"):
            raise TypeError
    return xxhash.xxh3_64_intdigest(ascii(value).encode())


def sketch_of(source: Recipe) -> list[int]:
    """Return the least digests of a source's records, if those can be seen and all differ."""
    data: Any = source.args[0] if source.role.wraps else None
    records: Any = ()
    if is_a(data, "torch.utils.data", "Subset"):
        size = len(data.dataset)
        records = (f"{int(index)} of {size}".encode() for index in data.indices)
    elif source.role.wraps == "arrays" or isinstance(data, np.ndarray):
        largest = max((x for _, x in trees.leaves(data)), key=lambda x: getattr(x, "nbytes", 0))
        if getattr(largest, "nbytes", 0) <= _MOST_BYTES:
            with contextlib.suppress(TypeError, RuntimeError):  # As for a tensor on a GPU.
                array = np.asarray(largest)
                records = () if array.dtype.hasobject else (np.asarray(x).tobytes() for x in array)
    elif isinstance(data, list | tuple):
        records = (ascii(x).encode() for x in data if isinstance(x, str | int))
    if not records or source.length > _MOST_RECORDS:
        return []
    digests = {xxhash.xxh3_64_intdigest(record) >> 1 for record in records}
    return heapq.nsmallest(_SKETCHED, digests) if len(digests) == source.length else []


def without_seeds(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in ("seed", "global_seed")}
