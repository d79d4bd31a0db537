"""Each reader beside the usual library for its format, row by row into Python."""

import csv
import io
from functools import partial

import iterstate as its

from .. import formats
from .harness import entry, made, records, throughput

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


def with_csv(path):
    with open(path, newline="") as file:
        yield from csv.DictReader(file)


def with_pyarrow(path):
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
        yield from batch.to_pylist()


def with_tensorflow(path):
    import tensorflow as tf

    return tf.data.TFRecordDataset(path).as_numpy_iterator()


def with_webdataset(path):
    import webdataset

    return webdataset.WebDataset(path, shardshuffle=False)


def measure(reader, file, count):
    return throughput(partial(reader, file()), count, None)


for ours, name, theirs, file, count in [
    (its.read_csv, "csv", with_csv, csv_file, N),
    (its.read_parquet, "pyarrow", with_pyarrow, parquet_file, N),
    (its.read_tfrecord, "tf.data", with_tensorflow, tfrecord_file, N),
    (its.read_webdataset, "webdataset", with_webdataset, tar_file, N // 10),
]:
    entry(ours.__name__, "iterstate")(partial(measure, ours, file, count))
    entry(ours.__name__, name)(partial(measure, theirs, file, count))
