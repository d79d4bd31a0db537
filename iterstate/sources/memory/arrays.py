"""The rows of arrays."""

import re
from functools import partial
from typing import Any

import numpy as np

from ...engine import Plan, Role
from ...engine.blocks import Block, LazyBlock, Positions
from ...store import codec, frameworks, trees, urls
from ...store.objects import is_a
from .content import content_of
from .sample import SampledSource, column_names, sample_of


class FromArrays(SampledSource):
    @classmethod
    def plan(cls, _: None, tree: Any) -> Plan:
        tree = _arrays(tree, ())
        arrays = {trees.spell(path, "tree"): array for path, array in trees.leaves(tree)}
        lengths = {name: len(array) for name, array in arrays.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"from_arrays needs arrays that all have one length, not {lengths}")
        data: dict[str, Any] = {}
        for name, array in arrays.items():
            data[name] = f"{frameworks.dtype_name(array.dtype)}{list(array.shape)}"
            data[f"_sample of {name}"] = str(digest := _sample(array))
            if digest is None:  # It holds objects that have no stored form.
                data.setdefault("_sample", {}).update(sample_of(array, name))
        length = max(lengths.values())
        return Plan("from_arrays", data=data, arguments=(tree,), length=length, indexed=True)

    def __init__(self, _: None, tree: Any) -> None:
        self.arrays = [array for _, array in trees.leaves(tree)]
        dtypes = [array.dtype for array in self.arrays if isinstance(array.dtype, np.dtype)]
        # Text and objects are batched as lists, which indexing the arrays would not give.
        numeric = all(dtype.kind in "biufc" and dtype.isnative for dtype in dtypes)
        for array in self.arrays:
            if isinstance(array, np.ndarray) and array.dtype.kind in "SUO":
                urls.note_signed_hosts(array[:1].tolist())
        self.rows, self.stack = partial(_rows, tree), partial(_stack, tree) if numeric else None

    def read_at(self, positions: Positions) -> Block:
        return LazyBlock(positions, self.rows, self.stack)

    def starts_with(self, data: dict[str, Any]) -> bool:
        names = [name for name in self.node.recipe.data if not name.startswith("_sample")]
        for name, array in zip(names, self.arrays, strict=True):
            rows = re.search(r"\[(\d+)[^[]*$", data.get(name, ""))
            digest = rows and _sample(array[: int(rows[1])])
            if not digest or digest != data[f"_sample of {name}"]:
                return False
        return True

    def data_fingerprint(self) -> Any:
        return content_of(self.arrays)


def _rows(tree: Any, positions: Positions) -> list[Any]:
    if type(tree) is np.ndarray:
        return [trees.copy(tree[i]) for i in positions.tolist()]
    return [trees.map_leaves(lambda array: trees.copy(array[i]), tree) for i in positions.tolist()]  # noqa: B023


def _stack(tree: Any, positions: Positions) -> Any:
    if type(tree) is np.ndarray:
        # On an array that is not contiguous, `take` would first copy all of it.
        if tree.flags.c_contiguous:
            return tree.take(positions, 0)
        return np.ascontiguousarray(tree[positions])
    if type(tree) is dict:
        return {key: _stack(part, positions) for key, part in tree.items()}
    parts = trees.branches(tree)
    if parts is None:
        return tree[positions.tolist()].contiguous()
    return trees.rebuild(tree, _stack(parts, positions))


def _from_pandas(value: Any) -> Any:
    """Convert a DataFrame to a dict of columns, and a column to an array. Labels are dropped."""
    if is_a(value, "pandas", "DataFrame"):
        return {name: value[name] for name in column_names(value)}
    is_extension = is_a(value, "pandas.api.extensions", "ExtensionArray")
    if not is_extension and not is_a(value, "pandas", "Series", "Index"):
        return value
    # With a missing value, pandas would turn integers into floats, and round the large ones.
    if not isinstance(value.dtype, np.dtype) and value.dtype.kind != "f" and value.isna().any():
        value = value.astype(object)
    return np.asarray(value)


def _arrays(tree: Any, path: trees.Path) -> Any:
    tree = _from_pandas(tree)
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


def _sample(array: Any) -> str | None:
    """A digest of 16 evenly spaced rows, and of about a megabyte in all."""
    rows = np.unique(np.linspace(0, len(array) - 1, min(16, len(array))).astype(np.int64))
    width = int(np.prod(array.shape[1:]))
    parts = [array[row : row + 1].reshape(-1)[:: 1 + width // 8192] for row in rows.tolist()]
    textual = isinstance(array, np.ndarray) and array.dtype.hasobject
    return codec.fingerprint([part.tolist() if textual else part for part in parts])


class _ArraysRole(Role, kinds=["from_arrays"]):
    wraps = "arrays"
