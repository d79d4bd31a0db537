"""The rows of arrays."""

from typing import Any

import numpy as np

from ..core import codec, frameworks, trees
from ..core.draws import Positions
from ..core.node import Node
from ..core.rows import Rows
from ..core.stage import Block, Indexed


def plan(tree: Any) -> Node:
    tree = _arrays(tree, ())
    arrays = {trees.spell(path, "tree"): array for path, array in trees.leaves(tree)}
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"from_arrays needs arrays that all have one length, not {lengths}")
    data = {}
    for name, array in arrays.items():
        data[name] = f"{frameworks.dtype_name(array.dtype)}{list(array.shape)}"
        data[f"_sample of {name}"] = str(_sample(array, 16))
    node = Node("from_arrays", Arrays, data=data, payload=tree, indexed=True)
    node.length = max(lengths.values())
    node.probe = lambda: list(map(probe, arrays.values()))
    return node


def _arrays(tree: Any, path: trees.Path) -> Any:
    if isinstance(tree, list) and all(isinstance(item, int | float | str) for item in tree):
        tree = np.array(tree)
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


def probe(array: Any) -> str | None:
    """A digest of all of an array, unless that would take long."""
    return (array.nbytes <= 64 << 20 and codec.fingerprint(array)) or _sample(array, 4096)


def _sample(array: Any, count: int) -> str | None:
    """A digest of evenly spaced rows, of about a megabyte for each 16."""
    rows = np.unique(np.linspace(0, len(array) - 1, min(count, len(array))).astype(np.int64))
    width = int(np.prod(array.shape[1:]))
    parts = [array[row : row + 1].reshape(-1)[:: 1 + width // 8192] for row in rows.tolist()]
    textual = isinstance(array, np.ndarray) and array.dtype.hasobject
    return codec.fingerprint([part.tolist() if textual else part for part in parts])


class Arrays(Indexed):
    def setup(self) -> None:
        # Rows of text and objects are batched as lists, which only the general way does.
        dtypes = [array.dtype for _, array in trees.leaves(self.node.payload)]
        self.lazy = all(d.kind in "biufc" and d.isnative for d in dtypes if isinstance(d, np.dtype))

    def fetch(self, positions: Positions) -> Block:
        rows = Rows(self.node.payload, positions)
        return rows if self.lazy else list(rows)
