"""The rows of arrays."""

from typing import Any

import numpy as np

from ..engine.blocks import Rows
from ..engine.draws import Positions
from ..engine.recipe import Node
from ..engine.stage import Block
from ..store import codec, frameworks, trees
from .content import content_of
from .sample import Sampled, sample_of


def plan(tree: Any) -> Node:
    tree = _arrays(tree, ())
    arrays = {trees.spell(path, "tree"): array for path, array in trees.leaves(tree)}
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"from_arrays needs arrays that all have one length, not {lengths}")
    data: dict[str, Any] = {}
    for name, array in arrays.items():
        data[name] = f"{frameworks.dtype_name(array.dtype)}{list(array.shape)}"
        data[f"_sample of {name}"] = str(digest := _sample(array, 16))
        if digest is None:  # It holds objects that have no stored form.
            data.setdefault("_sample", {}).update(sample_of(array, name))
    node = Node("from_arrays", Arrays, data=data, payload=tree, indexed=True)
    node.length = max(lengths.values())
    node.probe = lambda: content_of(list(arrays.values()))
    return node


def _arrays(tree: Any, path: trees.Path) -> Any:
    if isinstance(tree, list) and all(isinstance(item, int | float | str) for item in tree):
        tree = _exact_array(tree)
    parts = None if isinstance(tree, list) else trees.branches(tree)
    if parts is not None:
        parts = {key: _arrays(part, (*path, key)) for key, part in parts.items()}
        return trees.rebuild(tree, parts) if not hasattr(tree, "keys") else parts
    if not frameworks.is_array(tree) or not tree.ndim or isinstance(tree, np.ma.MaskedArray):
        raise TypeError(
            f"{trees.spell(path, 'tree')} must be an array with rows, or a tuple or dict of them, "
            f"not a {type(tree).__name__}. For other data, use its.from_sequence"
        )
    return tree if frameworks.is_tensor(tree) else np.asarray(tree)


def _exact_array(values: list[Any]) -> Any:
    """Convert a list, to an array of objects if no other dtype keeps all of its values."""
    array = np.array(values)
    if array.dtype.kind in "biuO":
        return array
    if all(isinstance(value, int) for value in values) and values:  # Some are beyond int64.
        return np.array(values, np.uint64 if min(values) >= 0 else object)
    pairs = zip(array.tolist(), values, strict=True)
    exact = all(new == old or new != new for new, old in pairs)  # Only NaN differs from itself.
    return array if exact else np.array(values, object)


def _sample(array: Any, count: int) -> str | None:
    """A digest of evenly spaced rows, of about a megabyte for each 16."""
    rows = np.unique(np.linspace(0, len(array) - 1, min(count, len(array))).astype(np.int64))
    width = int(np.prod(array.shape[1:]))
    parts = [array[row : row + 1].reshape(-1)[:: 1 + width // 8192] for row in rows.tolist()]
    textual = isinstance(array, np.ndarray) and array.dtype.hasobject
    return codec.fingerprint([part.tolist() if textual else part for part in parts])


class Arrays(Sampled):
    def setup(self) -> None:
        # Rows of text and objects are batched as lists, which only the general way does.
        dtypes = [array.dtype for _, array in trees.leaves(self.node.payload)]
        self.lazy = all(d.kind in "biufc" and d.isnative for d in dtypes if isinstance(d, np.dtype))

    def fetch(self, positions: Positions) -> Block:
        rows = Rows(self.node.payload, positions)
        return rows if self.lazy else list(rows)
