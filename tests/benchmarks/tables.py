"""Shuffled batches of a Parquet table, beside pyarrow by hand, in rows per CPU second.

Both sides permute the row groups, and then the rows of each 8 of them. Both give the same types.
"""

import io
import time
from functools import partial

import numpy as np

import iterstate as its

from .harness import SCRATCH, entry, made

WINDOW, GROUPS = 8, 16


def numbers(rng, count):
    dtypes = ["float32"] * 8 + ["int32"] * 6
    return {f"c{n}": (rng.random(count) * 5000).astype(dtype) for n, dtype in enumerate(dtypes)}


def mixed(rng, count):
    """Text, floats and integers that each have nulls, and lists of up to 64 tokens."""
    import pyarrow as pa

    offsets = np.append(0, rng.integers(0, 65, count).cumsum())
    texts = [f"item {n} " * (1 + n % 12) for n in rng.integers(10**6, size=count).tolist()]
    values = texts, rng.random(count, "float32"), rng.integers(100, size=count, dtype="int32")
    text, score, label = (pa.array(one, mask=rng.random(count) < 0.1) for one in values)
    ids = pa.ListArray.from_arrays(offsets, rng.integers(50_000, size=offsets[-1], dtype="int32"))
    return {"text": text, "score": score, "label": label, "ids": ids}


def file_of(columns, group_rows):
    def content():
        import pyarrow.parquet

        table, file = columns(np.random.default_rng(0), GROUPS * group_rows), io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.table(table), file, row_group_size=group_rows)
        return file.getvalue()

    return made(f"table-{columns.__name__}.parquet", content)


def with_iterstate(path, size):
    options = {"format": "numpy", "fill_null": -1, "index_dir": SCRATCH / "indexes"}
    rows = its.read_parquet(path, indexed=True, **options)
    return rows.shuffle(block="row_group", window=WINDOW).batch(size, pad=0)


def with_pyarrow(path, size):
    import pyarrow.parquet

    rng, file = np.random.default_rng(0), pyarrow.parquet.ParquetFile(path)
    for window in rng.permutation(GROUPS).reshape(-1, WINDOW).tolist():
        table = file.read_row_groups(window, use_threads=False)
        takers = {name: taker(table[name].combine_chunks()) for name in table.column_names}
        for chosen in rng.permutation(len(table)).reshape(-1, size):
            yield {name: take(chosen) for name, take in takers.items()}


def taker(array):
    """Return a function from indices to a column of a batch."""
    kind = str(array.type)
    if kind == "string":
        return lambda chosen: array.take(chosen).to_pylist()
    if kind.startswith("list"):
        return lambda chosen: padded(array.take(chosen))
    filled = array.fill_null(-1) if kind.startswith("int") and array.null_count else array
    return filled.to_numpy(zero_copy_only=False).take


def padded(lists):
    lengths, values = np.diff(lists.offsets.to_numpy()), lists.values.to_numpy()
    out = np.zeros((len(lengths), lengths.max()), values.dtype)
    out[np.arange(out.shape[1]) < lengths[:, None]] = values
    return out


def measure(system, columns, group_rows, size):
    path, times = file_of(columns, group_rows), []
    for _ in range(6):
        start = time.process_time()
        count = sum(len(next(iter(batch.values()))) for batch in system(path, size))
        times.append(time.process_time() - start)
        assert count == GROUPS * group_rows
    return {"per CPU second": count / min(times)}


for workload, shape in [
    ("cpu shuffled batches of numbers", (numbers, 32_768, 8192)),
    ("cpu shuffled batches of text, nulls and lists", (mixed, 8192, 1024)),
]:
    entry(workload, "iterstate")(partial(measure, with_iterstate, *shape))
    entry(workload, "pyarrow")(partial(measure, with_pyarrow, *shape))
