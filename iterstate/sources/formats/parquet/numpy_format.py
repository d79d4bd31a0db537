"""`format="numpy"`: its rows, and the checks that give a column one type in all files."""

import functools
from typing import Any

import numpy as np

from .... import args
from ....errors import DataError, need, quoted
from ...files.listing import Listing
from ..nulls import FillNull, check_fill_columns, check_fill_null, fill_for, null_problem
from .numpy_columns import dtypes_in, numpy_column, type_name
from .rows import BadValueError, Indices, Rows, as_index
from .table import Table, partitions


def format_settings(format: Any, fill_null: Any) -> dict[str, Any]:
    """Check these arguments. Defaults are left out, as they are in states of earlier releases."""
    fill_null = check_fill_null(fill_null)
    if args.choice("format", format, "python", "numpy") == "python":
        if fill_null is not None:
            raise ValueError('fill_null has no effect without format="numpy"')
        return {}
    return {"format": format} | ({} if fill_null is None else {"fill_null": fill_null})


class NumpyRows(Rows):
    """Rows whose numbers are NumPy's. The values of folders are columns of the batch."""

    stacked_types = "numpy"  # All files have been checked to have the same.

    def __init__(self, batch: Any, fill_null: FillNull) -> None:
        super().__init__(batch, {}, None)
        self.fill_null = fill_null

    def with_batch(self, batch: Any) -> Rows:
        return NumpyRows(batch, self.fill_null)

    @functools.cached_property
    def columns(self) -> dict[str, Any]:
        return {
            name: numpy_column(array, functools.partial(fill_for, self.fill_null, name))
            for name, array in zip(self.batch.schema.names, self.batch.columns, strict=True)
        }

    @functools.cached_property
    def nulls(self) -> list[tuple[str, Any, Any]]:
        """For the nulls that are errors: their column, its dtype, and the rows that have them."""
        columns = self.columns.items()
        return [(name, dtype, rows) for name, column in columns for dtype, rows in column.nulls]

    @functools.cached_property
    def can_be_stacked(self) -> bool:
        return self.is_valid() and not self.nulls

    def check(self, indices: Indices) -> None:
        for name, dtype, is_null in self.nulls:
            if is_null[as_index(indices)].any():
                raise BadValueError(null_problem(name, dtype))

    def make(self, indices: Indices) -> list[Any]:
        self.check(indices)
        return super().make(indices)

    def stack(self, indices: Indices) -> dict[str, Any]:
        self.check(indices)
        return super().stack(indices)


class NumpyFormat:
    """What the files of one source have in common."""

    def __init__(self, listing: Listing, fill_null: FillNull) -> None:
        self.listing, self.fill_null = listing, fill_null
        self.first: tuple[int, dict[str, str]] | None = None  # A file's place, and its `types_of`.

    @functools.cached_property
    def text_folders(self) -> set[str]:
        """The keys of Hive-style folders that have a value which is not an int64."""
        listing, limits = self.listing, np.iinfo(np.int64)
        pairs = zip(listing.paths, listing.public_locations, strict=True)
        return {
            name
            for path, location in pairs
            if path not in listing.outside_table
            for name, value in partitions(location).items()
            if type(value) is str or not limits.min <= (value or 0) <= limits.max
        }

    def check_types(self, place: int, types: dict[str, str]) -> None:
        """Raise unless a file has the columns and types of the first that was checked."""
        first, expected = self.first = self.first or (place, types)
        for name in expected | types:
            if types.get(name) != expected.get(name):
                here, there = (quoted(self.listing.public_paths[one]) for one in (place, first))
                raise DataError(
                    f"the column {name!r} is {types.get(name, 'missing')} in {here}, but "
                    f'{expected.get(name, "missing")} in {there}, and format="numpy" needs one '
                    "type for it. Leave it out of columns, or write the files with one schema. "
                    "(A column with no value in a file is often written as text.)"
                )

    def apply_to(self, table: Table) -> None:
        """Check `fill_null` against a table's columns, and have the table give `NumpyRows`."""
        arrow, folders = need("pyarrow", "parquet"), dict[str, Any]()
        for name, value in table.constants.items():
            if name in self.text_folders:
                folders[name] = arrow.scalar(None if value is None else str(value), arrow.string())
            else:
                folders[name] = arrow.scalar(value, arrow.int64())
        types = {field.name: field.type for field in table.schema}
        types |= {name: value.type for name, value in folders.items()}
        numeric = [(name, dtype) for name, kind in types.items() for dtype in dtypes_in(kind)]
        check_fill_columns(self.fill_null, dict(numeric))
        for name, dtype in numeric:
            fill_for(self.fill_null, name, dtype)
        table.to_rows = functools.partial(_rows, self.fill_null, folders, table.order)


def types_of(table: Table) -> dict[str, str]:
    stored = {field.name: type_name(field.type) for field in table.schema}
    return stored | dict.fromkeys(table.constants, "a folder's value")


def _rows(fill_null: FillNull, folders: dict[str, Any], order: Any, batch: Any) -> Rows:
    if folders:
        arrow = need("pyarrow", "parquet")
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        arrays |= {name: arrow.repeat(value, len(batch)) for name, value in folders.items()}
        arrays = {name: arrays[name] for name in order if name in arrays} | arrays
        batch = arrow.RecordBatch.from_arrays(list(arrays.values()), list(arrays))
    return NumpyRows(batch, fill_null)
