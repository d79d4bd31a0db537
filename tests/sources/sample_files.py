"""Data for every reader, and ways to harm a file or make the disk fail."""

import csv
import io
import json
import os
import random
from functools import partial
from unittest import mock

import iterstate as its

from .. import formats

RECORDS = [bytes([i]) * i * 9 for i in range(6)]


def failing(name, number, when=lambda *args: True):
    real = getattr(os, name)

    def call(*args, **kwargs):
        if when(*args):
            raise OSError(number, os.strerror(number))
        return real(*args, **kwargs)

    return mock.patch.object(os, name, call)


def payloads(n, size=12):
    rng = random.Random(n)
    return [f"{i:06}{rng.randbytes(size).hex()}" for i in range(n)]


def csv_bytes(rows):
    text = io.StringIO()
    csv.writer(text).writerows([["a", "b"], *(row.values() for row in rows)])
    return text.getvalue().encode()


# For each reader: its element for a payload, and how to write such elements.
READERS = {
    "lines": (its.read_lines, str, lambda xs: "".join(f"{x}\n" for x in xs).encode()),
    "jsonl": (
        its.read_jsonl,
        lambda x: {"a": x},
        lambda xs: "".join(json.dumps(x) + "\n" for x in xs).encode(),
    ),
    "csv": (its.read_csv, lambda x: {"a": x, "b": 'two\n"lines"'}, csv_bytes),
    "parquet": (
        its.read_parquet,
        lambda x: {"a": x},
        partial(formats.parquet, row_group_size=1500, write_page_checksum=True),
    ),
    "tfrecord": (its.read_tfrecord, str.encode, formats.tfrecord),
    "webdataset": (
        its.read_webdataset,
        lambda x: {"__key__": x[:6], "a": x.encode(), "b": b""},
        formats.webdataset,
    ),
    "records": (partial(its.read_records, record_bytes=30), str.encode, b"".join),
}


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def rewrite(path):
    path.write_bytes(path.read_bytes().replace(b"0000", b"1111"))
    os.utime(path, (1, 1))
