"""Turning a list of elements into one batch, and back."""

import dataclasses
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import args
from ..engine.blocks import Block, LazyBlock
from ..engine.node import Node
from ..engine.stacked import Ragged
from ..engine.watch import FOR_COLLATE, watch_for
from ..store import frameworks, trees
from ..store.trees import Path

_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64, np.timedelta64)
_INTEGERS = (int, np.integer)
_IGNORED_LABEL = -100  # The losses of torch and transformers leave this label out.


class _LabelPad(NamedTuple):
    """The pad of a "labels" that the user has not named. It depends on the dtype."""

    otherwise: Any


def collate_options(pad: Any, collate: Callable[[list[Any]], Any] | None) -> dict[str, Any]:
    """Check these arguments, and return the `Plan.options` from which a `Collator` is made."""
    if collate is not None:
        return {"collate": args.function("collate", collate)}
    return {} if pad is None else {"pad": check_pad(pad)}


class Collator:
    """Makes one batch of a block, with the user's `collate` function or else by stacking."""

    def __init__(self, node: Node) -> None:
        self.pad, self.function = map(node.recipe.plan.options.get, ("pad", "collate"))
        self.fingerprint = () if self.pad is None else pad_fingerprint(self.pad)
        if self.function is not None:  # The watch refuses draws that cannot be resumed.
            watch = watch_for(node.context, self.function, "collate", FOR_COLLATE)
            self.function = watch.around(self.function)

    def collate(self, block: Block) -> Any:
        if self.function is not None:
            return self.function(list(block))
        if type(block) is not LazyBlock:
            return stack(block, self.pad)
        if block.stack and (batch := block.stack(block.items)) is not None:
            return _padded(batch, self.pad, ())
        return stack(list(block), self.pad)


def stack(values: Sequence[Any], pad: Any = None, path: Path = ()) -> Any:
    first = values[0]
    kind = type(first)
    if kind is dict and trees.all_are(dict, values):
        return _mappings(values, pad, path)
    if kind is int:
        array: Any = np.empty(len(values), np.int64)
        try:  # This checks and converts in one pass, at twice NumPy's speed.
            struct.pack_into(f"{len(values)}q", array, 0, *values)
            return array
        except (struct.error, TypeError):
            pass
    kinds = set(map(type, values))
    if kinds == {np.ndarray} and len({(value.shape, value.dtype) for value in values}) == 1:
        return np.array(values, first.dtype)
    if kinds == {float}:
        return np.fromiter(values, np.float64, len(values))
    if len(kinds) == 1 and isinstance(first, np.generic) and first.dtype.kind in "biuf":
        return np.fromiter(values, first.dtype, len(values))
    if all(issubclass(kind, Mapping) for kind in kinds):
        return _mappings(values, pad, path)
    if isinstance(first, Mapping | tuple) or dataclasses.is_dataclass(first):
        if len(kinds) > 1:
            raise _unlike(path, "types", sorted(kind.__name__ for kind in kinds))
        parts = [trees.branches(value) for value in values]
        return trees.rebuild(first, _mappings(parts, pad, path))
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return exact_array(values, path)
    if any(map(frameworks.is_array, values)) or (kinds == {list} and _hold_numbers(values)):
        return _arrays(values, pad, path)
    return list(values)


def unstack(batch: Any, path: Path = ()) -> list[Any]:
    if isinstance(batch, list) or (frameworks.is_array(batch) and batch.ndim):
        return list(batch)
    parts = trees.branches(batch)
    if not parts:
        found = type(batch).__name__
        raise TypeError(f"{trees.spell(path)} is a single {found}, so it cannot be unbatched")
    columns = {key: unstack(part, (*path, key)) for key, part in parts.items()}
    if len(set(map(len, columns.values()))) > 1:
        lengths = {key: len(column) for key, column in columns.items()}
        raise ValueError(f"the parts of {trees.spell(path)} differ in length: {lengths}")
    rows = zip(*columns.values(), strict=True)
    return [trees.rebuild(batch, dict(zip(columns, row, strict=True))) for row in rows]


def _unlike(path: Path, what: str, found: Any, advice: str = "") -> ValueError:
    return ValueError(f"{trees.spell(path)} has different {what} in one batch: {found}{advice}")


def exact_array(values: Sequence[Any], path: Path) -> Any:
    """`np.array(values)`, but never with an integer rounded to a float."""
    array = np.array(values)
    if array.dtype.kind in "fcO" and any(issubclass(t, _INTEGERS) for t in set(map(type, values))):
        if array.dtype.kind == "O" and all(isinstance(value, _NUMBERS) for value in values):
            raise _inexact(path)
        parts = [np.array(value) for value in values]
        return np.array(parts, common_dtype(parts, path))
    return array


def common_dtype(arrays: Sequence[Any], path: Path) -> Any:
    """The dtype that holds all the arrays' values. NumPy would join int64 and uint64 as floats."""
    dtypes = {array.dtype for array in arrays}
    dtype = next(iter(dtypes)) if len(dtypes) == 1 else np.result_type(*dtypes)
    if dtype.kind not in "fc":
        return dtype
    integers = [array for array in arrays if array.dtype.kind in "iu"]
    only_integers = all(kind.kind in "biu" for kind in dtypes)
    for candidate in (np.uint64, np.int64) if only_integers else (dtype,):
        if all(array.astype(candidate).tolist() == array.tolist() for array in integers):
            return np.dtype(candidate)
    raise _inexact(path)


def _inexact(path: Path) -> ValueError:
    return ValueError(
        f"{trees.spell(path)} has an integer that does not fit in 64 bits, or that the dtype of "
        "the values beside it would round. Convert the values to one dtype first"
    )


def _mappings(rows: Sequence[Any], pad: Any, path: Path) -> dict[Any, Any]:
    try:
        columns: dict[Any, Any] = {key: [row[key] for row in rows] for key in rows[0]}
        alike = sum(map(len, rows)) == len(rows) * len(columns)
    except KeyError:
        alike = False
    if not alike:
        other = next(row for row in rows if set(row) != set(rows[0]))
        raise _unlike(path, "keys", f"{list(rows[0])} and {list(other)}")
    return _each_column(stack, columns, pad, path)


def _each_column(
    finish: Callable[[Any, Any, Path], Any], columns: dict[Any, Any], pad: Any, path: Path
) -> dict[Any, Any]:
    """Replace each column with what `finish` makes of it, its own pad and its path."""
    # A key of the pad that the element lacks may be a misspelt "labels", so that gets no default.
    unknown = isinstance(pad, dict) and pad.keys() - columns.keys()
    for key, column in columns.items():
        own_pad = pad.get(key) if unknown else pad_of(pad, key)
        try:
            columns[key] = finish(column, own_pad, (*path, key))
        except ValueError as error:
            if unknown:
                error.add_note(f"pad has the keys {list(unknown)}, which the element does not")
            raise
    return columns


def _padded(batch: Any, pad: Any, path: Path) -> Any:
    """Finish a batch that was cut from columns, as `stack` would have made it of rows."""
    if type(batch) is dict:
        return _each_column(_padded, dict(batch), pad, path)
    if type(batch) is not Ragged:
        return batch
    values, lengths = batch
    shape = len(lengths), int(lengths.max()), *values.shape[1:]
    if lengths.min() == shape[1]:
        return values.reshape(shape)
    fill = pad_for_dtypes(pad, [values.dtype])
    if fill is None or isinstance(fill, dict):  # This raises the error that names the shapes.
        return _arrays(np.split(values, np.cumsum(lengths)[:-1]), pad, path)
    out = np.full(shape, fill_value(fill, values.dtype, path), values.dtype)
    out[np.arange(shape[1]) < lengths[:, None]] = values
    return out


def _hold_numbers(lists: Sequence[Any]) -> bool:
    """Whether lists, which may be nested or empty, have only numbers and arrays in them."""
    kinds = set[type]().union(*(map(type, values) for values in lists))
    if kinds == {list}:
        return _hold_numbers([inner for values in lists for inner in values])
    return all(issubclass(kind, (*_NUMBERS, np.ndarray)) for kind in kinds)


def _arrays(values: Sequence[Any], pad: Any, path: Path) -> Any:
    arrays = [stack(v, pad, path) if isinstance(v, list) and v else v for v in values]
    arrays = [np.array(a) if isinstance(a, (list, *_NUMBERS)) else a for a in arrays]
    native = [isinstance(array, np.ndarray) for array in arrays]
    if len(set(native)) > 1 or not all(map(frameworks.is_array, arrays)):
        raise _unlike(path, "types", sorted({type(value).__name__ for value in values}))
    # An empty list has no dtype and no rank of its own.
    typed = [a for a, value in zip(arrays, values, strict=True) if type(value) is not list or value]
    shapes = {tuple(array.shape) for array in arrays}
    ranks = {array.ndim for array in typed}
    pad = pad_for_dtypes(pad, (array.dtype for array in typed))
    if len(shapes) > 1 and (pad is None or isinstance(pad, dict) or len(ranks) > 1):
        advice = ". Give pad=, or your own collate=" if len(ranks) == 1 else ""
        raise _unlike(path, "shapes", sorted(shapes)[:4], advice)
    shape = tuple(map(max, zip(*(array.shape for array in typed or arrays), strict=True)))
    if not native[0]:
        for name in {frameworks.dtype_name(a.dtype) for a in arrays if len(shapes) > 1}:
            if name in np.sctypeDict:
                fill_value(pad, np.dtype(name), path)
        return frameworks.stack(arrays, shape, pad if len(shapes) > 1 else None)
    dtype = common_dtype(typed, path) if typed else np.dtype(np.int64)
    if len(shapes) == 1:
        return np.array(arrays, dtype)
    out = np.full((len(arrays), *shape), fill_value(pad, dtype, path), dtype)
    for row, array in zip(out, arrays, strict=True):
        if array.size:
            row[tuple(map(slice, array.shape))] = array
    return out


def pad_of(pad: Any, key: Any, default: Any = None) -> Any:
    """Return the pad of one key of an element, for `pad_for_dtypes`."""
    if isinstance(pad, dict):
        if key in pad:
            return pad[key]
        pad = default
    elif pad is None or isinstance(pad, _LabelPad):
        return pad
    return _LabelPad(pad) if key == "labels" else pad


def pad_for_dtypes(pad: Any, dtypes: Iterable[Any]) -> Any:
    """Return the value that pads arrays of these dtypes. Only signed integers are class labels."""
    if not isinstance(pad, _LabelPad):
        return pad
    are_signed = all(frameworks.dtype_name(dtype).startswith("int") for dtype in dtypes)
    return _IGNORED_LABEL if are_signed else pad.otherwise


def pad_fingerprint(pad: Any) -> list[Any]:
    """Return what tells a disk cache how its elements were padded."""
    return [pad] if isinstance(pad, dict) and "labels" in pad else [pad, _IGNORED_LABEL]


def fill_value(pad: Any, dtype: Any, path: Path) -> Any:
    """`pad`, checked: NumPy would wrap or round it to fit."""
    if dtype.kind in "iub":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not (low <= pad <= high and pad == int(pad)):
            raise ValueError(f"pad={pad!r} does not fit {trees.spell(path)}, which is {dtype}")
    return pad


def check_pad(pad: Any) -> Any:
    if isinstance(pad, Mapping):
        return {key: check_pad(value) for key, value in pad.items()}
    if pad is not None and not isinstance(pad, (*_NUMBERS, str, bytes)):
        raise TypeError(f"pad must be a number, or a dict of numbers by key, not {pad!r}")
    return pad
