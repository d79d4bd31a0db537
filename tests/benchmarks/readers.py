"""Each reader beside the usual library for its format, row by row into Python.

The workloads whose names start with "cpu" count the CPU time of all threads. To compare gzip with
an earlier release, set ITERSTATE_BASELINE to the folder that holds its `iterstate` package.
"""

import csv
import io
import itertools
import os
import subprocess
import sys
import time
from functools import partial

import numpy as np

import iterstate as its

from .. import formats
from .harness import ON_REQUEST, SCRATCH, corpus, entry, made, records, throughput
from .peers import untuned

N = 100_000


def rows():
    return [row | {"score": row["id"] / 7, "label": f"c{row['id'] % 10}"} for row in records(N)]


def csv_file():
    def content():
        text = io.StringIO()
        writer = csv.DictWriter(text, ["id", "text", "score", "label"])
        writer.writeheader()
        writer.writerows(rows())
        return text.getvalue().encode()

    return made("rows.csv", content)


def parquet_file():
    return made("rows.parquet", lambda: formats.parquet(rows(), row_group_size=10_000))


def tfrecord_file():
    return made("rows.tfrecord", lambda: formats.tfrecord(row["text"].encode() for row in rows()))


def tar_file():
    samples = (
        {"__key__": str(r["id"]), "txt": r["text"].encode(), "cls": b"1"} for r in records(N // 10)
    )
    return made("rows.tar", lambda: formats.webdataset(samples))


def as_dicts(names, rows):
    """This is quicker than `csv.DictReader`."""
    return map(dict, map(zip, itertools.repeat(names), rows))


def with_csv(path):
    with open(path, newline="") as file:
        lines = csv.reader(file)
        yield from as_dicts(next(lines), lines)


def with_pyarrow_csv(path):
    """It keeps every field as text, as the others do."""
    from pyarrow import csv, string

    text = dict.fromkeys(["id", "text", "score", "label"], string())
    parsing = csv.ParseOptions(newlines_in_values=True)
    for batch in csv.open_csv(path, None, parsing, csv.ConvertOptions(column_types=text)):
        yield from batch.to_pylist()


def with_pyarrow(path):
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024, use_threads=False):
        yield from batch.to_pylist()


def with_tensorflow(path):
    """Each call into TensorFlow takes about 100 µs, so the records cross over in batches."""
    import tensorflow as tf

    batches = untuned(tf.data.TFRecordDataset(path).batch(1024).prefetch(2))
    return itertools.chain.from_iterable(batches.as_numpy_iterator())


def with_webdataset(path):
    import webdataset

    return webdataset.WebDataset(path, shardshuffle=False)


def measure(reader, file, count):
    next(iter(reader(file())))  # The imports happen before the clock starts.
    return throughput(partial(reader, file()), count, None)


for ours, name, theirs, file, count in [
    (its.read_csv, "csv", with_csv, csv_file, N),
    (its.read_csv, "pyarrow", with_pyarrow_csv, csv_file, N),
    (its.read_parquet, "pyarrow", with_pyarrow, parquet_file, N),
    (its.read_tfrecord, "tf.data", with_tensorflow, tfrecord_file, N),
    (its.read_webdataset, "webdataset", with_webdataset, tar_file, N // 10),
]:
    entry(ours.__name__, "iterstate")(partial(measure, ours, file, count))
    entry(ours.__name__, name)(partial(measure, theirs, file, count))
ON_REQUEST.add("read_parquet")


def cpu_throughput(make, total):
    times = []
    while len(times) < 5 and sum(times) < 5:
        start = time.process_time()
        assert sum(1 for _ in make()) == total
        times.append(time.process_time() - start)
    return {"per CPU second": total / min(times)}


GZIP = """
import gc, sys, time, timeit
import iterstate as its
assert its.__file__.startswith(sys.argv[1])
def read():
    assert sum(1 for _ in its.read_jsonl(sys.argv[2])) == 200_000
print(200_000 / min(timeit.repeat(read, gc.enable, time.process_time, 5, 1)))
"""


def gzip_with(folder):
    """Each release has a process of its own, which imports the package from its working folder."""
    folder = os.path.realpath(folder)
    command = [sys.executable, "-c", GZIP, folder, corpus(compressed=True)]
    return {"per CPU second": float(subprocess.check_output(command, cwd=folder))}


entry("cpu gzip", "iterstate")(partial(gzip_with, os.path.dirname(its.__path__[0])))
if baseline := os.environ.get("ITERSTATE_BASELINE"):
    entry("cpu gzip", "baseline")(partial(gzip_with, baseline))


@entry("cpu full shuffle of JSON Lines", "iterstate")
def shuffled_in_place():
    lines = its.read_jsonl(corpus(N), indexed=True, index_dir=SCRATCH / "indexes")
    return cpu_throughput(lines.shuffle, N)


@entry("cpu full shuffle of JSON Lines", "datasets")
def shuffled_after_conversion():
    import datasets

    converted = datasets.Dataset.from_json(corpus(N), cache_dir=str(SCRATCH / "datasets"))

    def one_pass():
        shuffled = converted.shuffle(seed=0, keep_in_memory=True).with_format("arrow")
        for batch in shuffled.iter(batch_size=1000):
            yield from batch.to_pylist()

    return cpu_throughput(one_pass, N)


CSV_TYPES = {f"f{i}": "float32" for i in range(8)} | {f"c{i}": "int32" for i in range(6)}
CSV_BATCH, CSV_BATCHES = 8192, 32


def numbers_file():
    def content():
        import pyarrow.csv

        rng, out = np.random.default_rng(0), io.BytesIO()
        count = CSV_BATCH * CSV_BATCHES
        columns = {name: (rng.random(count) * 5000).astype(t) for name, t in CSV_TYPES.items()}
        pyarrow.csv.write_csv(pyarrow.table(columns), out)
        return out.getvalue()

    return made("numbers.csv", content)


def typed_batches(path):
    return its.read_csv(path, dtypes=CSV_TYPES).repeat(1).batch(CSV_BATCH)


def typed_batches_by_hand(path):
    from pyarrow import csv

    types = csv.ConvertOptions(column_types=CSV_TYPES)
    table = csv.read_csv(path, csv.ReadOptions(use_threads=False), None, types)
    columns = {name: table[name].to_numpy() for name in CSV_TYPES}
    for at in range(0, len(table), CSV_BATCH):
        yield {name: column[at : at + CSV_BATCH] for name, column in columns.items()}


for name, reader in [("iterstate", typed_batches), ("pyarrow", typed_batches_by_hand)]:
    entry("cpu typed CSV batches", name)(
        lambda reader=reader: cpu_throughput(partial(reader, numbers_file()), CSV_BATCHES)
    )


for name, reader in [("iterstate", its.read_parquet), ("pyarrow", with_pyarrow)]:
    entry("cpu Parquet rows", name)(
        lambda reader=reader: cpu_throughput(partial(reader, parquet_file()), N)
    )
