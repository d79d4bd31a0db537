"""The stored form of Arrow's tables, batches, arrays and scalars: a stream in its IPC format."""

import sys
from typing import Any

import numpy as np

from ..errors import need

_KINDS = ("Table", "RecordBatch", "ChunkedArray", "Array", "Scalar", "Schema")


def kind_of(value: Any) -> str | None:
    """Return the name of the Arrow class that `value` belongs to, or None."""
    arrow = sys.modules.get("pyarrow")
    return next((kind for kind in _KINDS if isinstance(value, getattr(arrow, kind, ()))), None)


def to_bytes(kind: str, value: Any) -> Any:
    """Return the stream as an array of bytes. Of a slice, it has only the rows that are in it."""
    arrow = sys.modules["pyarrow"]
    if kind == "Scalar":
        value = arrow.repeat(value, 1)
    if kind in ("Scalar", "Array"):
        value = arrow.record_batch([value], [""])
    elif kind == "ChunkedArray":
        value = arrow.table([value], [""])
    sink = arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, value if kind == "Schema" else value.schema) as writer:
        if kind != "Schema":
            writer.write(value)
    return np.frombuffer(sink.getvalue(), np.uint8)


def from_bytes(kind: str, data: Any) -> Any:
    arrow = need("pyarrow", "parquet")
    try:
        reader = arrow.ipc.open_stream(arrow.py_buffer(data))
        batches = list(reader)
        for batch in batches:
            batch.validate(full=True)
    except (OSError, NotImplementedError) as error:  # Arrow's other errors are ValueErrors.
        raise ValueError(f"bad Arrow data: {error}") from error
    match kind:
        case "Schema":
            return reader.schema
        case "RecordBatch":
            return batches[0]
        case "Array":
            return batches[0].column(0)
        case "Scalar":
            return batches[0].column(0)[0]
    table = arrow.Table.from_batches(batches, reader.schema)
    return table if kind == "Table" else table.column(0)
