"""A small sample of a sequence, by which a restore notices other data of the same length.

A data set's own `__getitem__` is never called, because it may be slow or random. Samples are stored
in states, so a change to how they are computed would make restores fail.
"""

import array
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from ...engine import Recipe, RestoreRules, SavedStage
from ...engine.stage import IndexedSource
from ...store import frameworks
from ...store.objects import Walk, attributes, is_a, references
from ...store.storage import common_prefix
from ..changes.places import check_slices

_COUNT = 16  # How many items are sampled, and how many parts of each list or array in an item.
_DEPTH = 4
_MAX_PARTS = 64
_MAX_PATH = 4096
_CACHE = re.compile(r"cache(?![a-z])", re.IGNORECASE)
_CONTAINERS = (list, tuple, range, str, bytes, bytearray, deque, dict, array.array)


def is_container(seq: Any) -> bool:
    """Whether `seq[i]` only looks up a value that is already there."""
    getter = getattr(type(seq), "__getitem__", None)
    if isinstance(seq, _CONTAINERS):
        return any(getter is kind.__getitem__ for kind in _CONTAINERS)
    return frameworks.is_array(seq)


def column_names(table: Any) -> list[Any]:
    """Return the names of a pandas or Arrow table's columns, which must be unique."""
    names = list(table.columns if hasattr(table, "iloc") else table.column_names)
    if len(set(names)) < len(names):
        raise ValueError(f"rows become dicts, so a table's columns need unique names: {names}")
    return names


class TableRows:
    """The rows of a pandas or Arrow table as dicts. The table's own `[]` gives columns."""

    def __init__(self, table: Any) -> None:
        self.length, self.is_arrow = len(table), not hasattr(table, "iloc")
        names = column_names(table)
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


def sample_of(seq: Any, name: str = "items") -> dict[str, str]:
    """Return a digest of `seq`, or of each sequence in it, by a key that says where that is."""
    if (rows := _spaced_rows(seq)) is not None:
        return {name: digest_of_rows(rows)}
    parts = islice(_held_sequences(seq), _MAX_PARTS)
    # The way to a part is hashed because it may go through a dict whose keys are secret.
    return {
        xxhash.xxh3_64_hexdigest(ascii(path).encode()): digest_of_rows(rows) for path, rows in parts
    }


def _held_sequences(dataset: Any) -> Iterator[tuple[str, list[Any]]]:
    """Yield the path and some rows of each sequence that may be the data of `dataset`.

    That is any sequence, however it is reached, with at least one entry for each item. A cache
    that fills during a run is told from data by how it starts: short, or full of one placeholder.
    """

    def is_not_data(path: str, value: Any) -> Any:
        return isinstance(value, os.PathLike) or (path and callable(value))

    walk = Walk({"": dataset}, len(dataset), is_not_data)
    for path, value, items in walk:
        length = _length(value)
        if length >= max(items, 1) and (rows := _spaced_rows(value)) is not None:
            if max(Counter(ascii([*_values(row)]) for row in rows).values()) <= 0.75 * len(rows):
                yield path, rows
        elif not is_a(value, "datasets", "Dataset"):
            # Shards, and a data set inside another, need only have entries for their own items.
            is_list = isinstance(value, list | tuple)
            has_shards = is_list and sum(map(_length, value)) >= items
            items = items if is_list or isinstance(value, Mapping) else min(items, length or items)
            for step, part in references(value):
                if not _CACHE.search(step):
                    walk.add(path + step, part, _length(part) if has_shards else items)


def _length(value: Any) -> int:
    """Return the length of a sequence. It is 0 for anything else, and for what may be a path."""
    try:
        length = len(value) if hasattr(type(value), "__getitem__") else 0
    except Exception:  # Other people's classes refuse with any error.
        return 0
    return 0 if isinstance(value, str | bytes) and length <= _MAX_PATH else length


def samples_differ(first: dict[str, str], second: dict[str, str]) -> bool:
    """Compare the parts that both samples have. Older states have none."""
    return any(first[name] != second[name] for name in first.keys() & second.keys())


def check_sample(recipe: Recipe, saved: SavedStage, rules: RestoreRules) -> None:
    if samples_differ(saved.data.get("_sample", {}), recipe.data.get("_sample", {})):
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
        if rules.outcome.warnings:
            check_slices(recipe, saved, rules, lambda: self.starts_with(saved.data))

    def starts_with(self, data: dict[str, Any]) -> bool:
        """Return whether the present elements are known to begin with those of a saved `data`."""
        return False


def sample_of_first(seq: Any, length: int) -> dict[str, str] | None:
    """Return what `sample_of` gave when a container or table had only its first items."""
    rows = by_position(seq)
    # The sample of a single path has only its last part, which other paths may share.
    if not 1 < length <= len(seq) or (rows is seq and not is_container(seq)):
        return None
    return {"items": digest_of_rows([rows[i] for i in _spaced(length)])}


def _spaced(length: int) -> list[int]:
    count = min(length, _COUNT)
    return [i * (length - 1) // max(count - 1, 1) for i in range(count)]


def _spaced_rows(seq: Any) -> list[Any] | None:
    if isinstance(seq, Mapping):
        return [*map(seq.get, _spaced(len(seq)))] if is_container(seq) and 0 in seq else None
    if is_a(seq, "datasets", "Dataset"):
        # These are the stored rows, before any decoding or transform. The fingerprint would not
        # do: it changes when the files move, and is random after a function that cannot be hashed.
        return list(seq.with_format("arrow")[_spaced(len(seq))].to_pylist()) if len(seq) else []
    if is_a(seq, "streaming.base.local", "LocalDataset"):
        # These are the stored bytes of an MDS folder's samples, before any decoding.
        places = (seq.spanner[i] for i in _spaced(seq.num_samples))
        return [seq.shards[shard].get_sample_data(index) for shard, index in places]
    if is_a(seq, "pyarrow", "Array", "ChunkedArray"):
        return [seq[i].as_py() for i in _spaced(len(seq))]
    is_column = is_a(seq, "pandas", "Index") or is_a(seq, "pandas.api.extensions", "ExtensionArray")
    if (rows := by_position(seq)) is seq and not is_column and not is_container(seq):
        return None
    return [rows[i] for i in _spaced(len(rows))]


def digest_of_rows(rows: list[Any]) -> str:
    fields: dict[str, list[Any]] = defaultdict(list)
    for row in rows:
        for field, value in _values(row):
            fields[field].append(value)
    digest = xxhash.xxh3_64()
    for field, values in sorted(fields.items()):
        # The folder that a field's paths share is left out, so that the files may move.
        texts = [value for value in values if type(value) is str and value]
        start = common_prefix(texts).rfind("/") + 1
        digest.update(ascii([field, [v[start:] if type(v) is str else v for v in values]]).encode())
    return digest.hexdigest()


def _values(value: Any, field: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the numbers and strings in an item, each with the name of its field."""
    if type(value) is int:
        yield field, value % 2**128  # Python refuses to print very large integers.
    elif type(value) in (float, bool, type(None)):
        yield field, value
    elif isinstance(value, str | os.PathLike):
        text = str.__str__(os.fsdecode(value))[:_MAX_PATH]
        yield field, text.partition("?")[0] if "://" in text[:12] else text  # Signatures expire.
    elif isinstance(value, bytes | bytearray):
        yield field, (len(value), xxhash.xxh3_64_intdigest(value[:4096]))
    elif depth == _DEPTH:
        return
    elif isinstance(value, np.ndarray | np.generic) or frameworks.is_plain_tensor(value):
        if 0 not in value.shape:
            spots = _spaced(int(np.prod(value.shape)))
            picked = value[np.unravel_index(spots, value.shape)] if value.ndim else value
            yield from _values(picked.tolist(), field, depth + 1)
    elif frameworks.is_jax(value):
        if value.is_fully_addressable:
            yield from _values(frameworks.jax_parts(value)[1], field, depth)
    elif isinstance(value, dict):
        keys = [key for key in value if type(key) in (str, int)] if len(value) <= 256 else []
        for key in keys:
            yield from _values(value[key], f"{field}.{key}", depth + 1)
    elif _length(value) and (rows := _spaced_rows(value)) is not None:
        for index, row in enumerate(rows):
            yield from _values(row, f"{field}[{index}]", depth + 1)
    elif hasattr(type(value), "isoformat"):
        yield field, value.isoformat()
    elif not callable(value):
        for name, part in islice(attributes(value).items(), 256):
            # Private attributes and cached properties often fill when an item is first used.
            if name[:1] != "_" and type(getattr(type(value), name, None)) is not cached_property:
                yield from _values(part, f"{field}.{name}", depth + 1)
