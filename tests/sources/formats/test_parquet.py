"""Parquet files."""

import gzip
import sys
from unittest import mock

import pytest

import iterstate as its

from ... import formats
from ...support import read

ROWS = [{"a": i, "b": [str(i)] * i} for i in range(6)]


def test_parquet_columns_are_chosen_and_checked(put):
    path = put(formats.parquet(ROWS, row_group_size=4))
    assert read(its.read_parquet(path, columns=["b"])) == [{"b": row["b"]} for row in ROWS]
    with pytest.raises(its.DataError, match=r"no column \['c'\], only \['a', 'b'\]"):
        read(its.read_parquet(path, columns=["a", "c"]))
    for columns in ("a", [], ["a", "a"]):
        with pytest.raises((TypeError, ValueError), match="columns"):
            its.read_parquet(path, columns=columns)


def test_parquet_takes_columns_from_folders_and_refuses_unknown_fields(put):
    path = put(formats.parquet([{"chat": {"role": "user", "n": 1}}]), "label=0/lang=en/f")
    assert read(its.read_parquet(path, columns=["label", "lang", "chat.role"])) == [
        {"label": 0, "lang": "en", "chat": {"role": "user"}}
    ]
    assert read(its.read_parquet(path, columns=["label"])) == [{"label": 0}]
    with pytest.raises(its.DataError, match=r"no column \['chat.extra'\]"):
        read(its.read_parquet(path, columns=["chat.extra"]))


def test_a_lack_of_memory_in_parquet_is_not_skipped(put):
    import pyarrow.parquet

    pipeline = its.read_parquet(put(formats.parquet([{"a": 1}])), on_error="skip")
    for error in (pyarrow.ArrowMemoryError("malloc failed"), OSError("thrift: std::bad_alloc")):
        with (
            mock.patch.object(pyarrow.parquet.ParquetFile, "iter_batches", side_effect=error),
            pytest.raises(MemoryError, match='data", row 0'),
        ):
            read(pipeline)


def test_a_compressed_file_that_is_not_parquet_is_refused_before_it_is_copied(put):
    path = put(gzip.compress(bytes(1 << 20)) * 8192)
    with pytest.raises(its.DataError, match="does not start as one"):
        read(its.read_parquet(path))


def test_a_missing_extra_is_named(put, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"iterstate\[parquet\]"):
        its.read_parquet(put(b""))
