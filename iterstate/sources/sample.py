"""A small sample of a sequence, by which a restore notices other data of the same length.

A data set's own `__getitem__` is never called, because it may be slow or random. Samples are stored
in states, so a change to how they are computed would make restores fail.
"""

import os
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from ..engine import Recipe, RestoreRules, SavedStage
from ..engine.stage import IndexedSource
from ..store import frameworks

_COUNT = 16  # How many items are sampled, and how many parts of each list or array in an item.
_DEPTH = 4
_CONTAINERS = (list, tuple, range, str, bytes, bytearray, deque, dict)


def is_a(value: object, library: str, *names: str) -> bool:
    """`isinstance` for the classes of a library, without importing it."""
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, n, ()) for n in names))


def is_container(seq: Any) -> bool:
    """Whether `seq[i]` only looks up a value that is already there."""
    getter = getattr(type(seq), "__getitem__", None)
    if isinstance(seq, _CONTAINERS):
        return any(getter is kind.__getitem__ for kind in _CONTAINERS)
    return frameworks.is_array(seq)


class TableRows:
    """The rows of a pandas or Arrow table as dicts. The table's own `[]` gives columns."""

    def __init__(self, table: Any) -> None:
        self.length, self.is_arrow = len(table), not hasattr(table, "iloc")
        names = table.column_names if self.is_arrow else list(table.columns)
        if len(set(names)) < len(names):
            raise ValueError(
                f"a table's rows become dicts, so its columns need unique names: {names}"
            )
        self.columns = {name: table[name] if self.is_arrow else table[name].array for name in names}

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[Any, Any]:
        if self.is_arrow:
            return {name: column[index].as_py() for name, column in self.columns.items()}
        return {name: column[index] for name, column in self.columns.items()}


def by_position(seq: Any) -> Any:
    """Return a view of `seq` in which `[i]` is the i-th row, whatever labels the rows have."""
    if is_a(seq, "pandas", "Series"):
        return seq.array
    if is_a(seq, "pandas", "DataFrame") or is_a(seq, "pyarrow", "Table", "RecordBatch"):
        return TableRows(seq)
    return seq


def sample_of(seq: Any, name: str = "items", depth: int = 0) -> dict[str, str]:
    """Return a digest for each part of `seq` that can be read safely, by the part's name."""
    if (rows := _spaced_rows(seq)) is not None:
        return {name: _digest(rows)}
    if depth == _DEPTH:
        return {}
    parts: dict[Any, Any]
    if is_a(seq, "torch.utils.data", "ConcatDataset"):
        parts = dict(enumerate(seq.datasets[:_COUNT]))
    elif is_a(seq, "torch.utils.data", "TensorDataset"):
        parts = dict(enumerate(seq.tensors))
    elif is_a(seq, "torch.utils.data", "Subset"):
        parts = {"indices": seq.indices, "dataset": seq.dataset}
    elif is_a(seq, "datasets", "Column"):
        parts = {"source": seq.source}
    else:  # Most data sets keep a list of paths or labels with one entry for each item.
        parts = {key: part for key, part in _attributes(seq) if _is_index_of(part, seq)}
    found: dict[str, str] = {}
    for key, part in parts.items():
        found |= sample_of(part, f"{name}.{key}", depth + 1)
    return found


def check_sample(recipe: Recipe, saved: SavedStage, rules: RestoreRules) -> None:
    """Compare the parts that both samples have. Older states have none."""
    before, now = saved.data.get("_sample", {}), recipe.data.get("_sample", {})
    if any(before[name] != now[name] for name in before.keys() & now.keys()):
        text = "has other items than when it was saved, or has them in another order"
        rules.accept_if_allowed("data", f"{rules.name(recipe)} {text}")


class SampledSource(IndexedSource):
    """A source that keeps the result of `sample_of` in its plan's data, as "_sample"."""

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        recipe = self.node.recipe
        # "None" is what from_arrays stored for an array of which it could take no digest.
        unknown = ["_sample", *(name for name, value in saved.data.items() if value == "None")]
        data = {name: value for name, value in saved.data.items() if name not in unknown}
        data |= {name: recipe.data[name] for name in unknown if name in recipe.data}
        super().restore_from(saved._replace(data=data), rules)
        if data == recipe.data:  # Otherwise the difference has been reported already.
            check_sample(recipe, saved, rules)


def _spaced(length: int) -> list[int]:
    count = min(length, _COUNT)
    return [i * (length - 1) // max(count - 1, 1) for i in range(count)]


def _spaced_rows(seq: Any) -> list[Any] | None:
    if isinstance(seq, Mapping):
        return [seq.get(i) for i in _spaced(len(seq))] if is_container(seq) else None
    if is_a(seq, "datasets", "Dataset"):
        # These are the stored rows, before any decoding or transform. The fingerprint would not
        # do: it changes when the files move, and is random after a function that cannot be hashed.
        return list(seq.with_format("arrow")[_spaced(len(seq))].to_pylist()) if len(seq) else []
    if is_container(seq) or is_a(seq, "pandas", "Series", "DataFrame", "Index"):
        rows = by_position(seq)
    elif is_a(seq, "pyarrow", "Array", "ChunkedArray"):
        return [seq[i].as_py() for i in _spaced(len(seq))]
    elif (rows := by_position(seq)) is seq:
        return None
    return [rows[i] for i in _spaced(len(rows))]


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """The public attributes. Private ones often hold caches, which change during a run."""
    found = dict(getattr(value, "__dict__", {}))
    found |= {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return [(name, part) for name, part in found.items() if name[:1] != "_"]


def _is_index_of(part: Any, dataset: Any) -> bool:
    if isinstance(part, str | bytes | Mapping) or not hasattr(type(part), "__getitem__"):
        return False
    try:
        fits = len(part) == len(dataset)
    except (TypeError, NotImplementedError):
        return False
    return fits and not (isinstance(part, list) and part and part[0] is None)  # An empty cache.


def _digest(rows: list[Any]) -> str:
    fields: dict[str, list[Any]] = defaultdict(list)
    for row in rows:
        for field, value in _values(row, "", 0):
            fields[field].append(value)
    digest = xxhash.xxh3_64()
    for field, values in sorted(fields.items()):
        # The folder that a field's paths share is left out, so that the files may move.
        texts = [value for value in values if type(value) is str and value]
        shared = os.path.commonprefix(texts)  # noqa: RUF071 (they need not be paths)
        start = shared.rfind("/") + 1
        digest.update(ascii([field, [v[start:] if type(v) is str else v for v in values]]).encode())
    return digest.hexdigest()


def _values(value: Any, field: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the numbers and strings in an item, each with the name of its field."""
    if type(value) is int:
        yield field, value % 2**128  # Python refuses to print very large integers.
    elif type(value) in (float, bool, type(None)):
        yield field, value
    elif isinstance(value, str | os.PathLike):
        text = str.__str__(os.fsdecode(value))[:4096]
        yield field, text.partition("?")[0] if "://" in text[:12] else text  # Signatures expire.
    elif isinstance(value, bytes | bytearray):
        yield field, (len(value), xxhash.xxh3_64_intdigest(value[:4096]))
    elif depth == _DEPTH:
        return
    elif isinstance(value, np.generic):
        yield from _values(value.item(), field, depth + 1)
    elif isinstance(value, np.ndarray) or frameworks.is_plain_tensor(value):
        if 0 not in value.shape:
            spots = _spaced(int(np.prod(value.shape)))
            picked = value[np.unravel_index(spots, value.shape)] if value.ndim else value
            yield from _values(picked.tolist(), field, depth + 1)
    elif frameworks.is_jax(value):
        if value.is_fully_addressable:
            yield from _values(frameworks.jax_parts(value)[1], field, depth)
    elif isinstance(value, list | tuple) and is_container(value):
        for index in _spaced(len(value)):
            yield from _values(value[index], f"{field}[{index}]", depth + 1)
    elif isinstance(value, dict):
        keys = [key for key in value if type(key) in (str, int)] if len(value) <= 256 else []
        for key in keys:
            yield from _values(value[key], f"{field}.{key}", depth + 1)
    elif hasattr(type(value), "isoformat"):
        yield field, value.isoformat()
    elif not callable(value):
        for name, part in islice(_attributes(value), 256):
            yield from _values(part, f"{field}.{name}", depth + 1)
