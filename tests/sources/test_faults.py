"""Faults of the local disk and of memory, and files that need more than their format's reader."""

import bz2
import errno
import gzip
import lzma
import os
import zlib
from unittest import mock

import pytest

import iterstate as its
from iterstate.store.storage import Folder

from .. import formats
from ..support import assert_exact, read, restored, state_after


def failing(name, number, when=lambda *args: True):
    real = getattr(os, name)

    def call(*args, **kwargs):
        if when(*args):
            raise OSError(number, os.strerror(number))
        return real(*args, **kwargs)

    return mock.patch.object(os, name, call)


@pytest.mark.parametrize("number", [errno.EACCES, errno.EMFILE, errno.EIO])
def test_a_folder_that_cannot_be_listed_is_an_error(put, tmp_path, number):
    def in_b(path):
        return str(path).endswith("/b")

    put("1", "top/a/1"), put("2", "top/b/2")
    with failing("listdir", number, in_b), failing("scandir", number, in_b):
        for pattern in ("top/*/*", "top/**", "top/b/*"):
            with pytest.raises(OSError, match=os.strerror(number)):
                its.files(tmp_path / pattern)
        with pytest.raises(OSError, match=os.strerror(number)):
            Folder(str(tmp_path)).sizes("top")


def test_braces_expand_as_in_the_shell(put, tmp_path):
    paths = [str(put("", f"{folder}/{number}.tar")) for folder in "ba" for number in (0, 1)]
    assert read(its.files(tmp_path / "{b,a}/{0..1}.tar")) == paths


def test_the_listed_files_are_read_after_a_change_of_folder(put, tmp_path, monkeypatch):
    put("1", "old/a"), put("2", "new/a")
    monkeypatch.chdir(tmp_path / "old")
    assert read(paths := its.files("*")) == ["a"]
    monkeypatch.chdir(tmp_path / "new")
    assert read(paths.interleave(its.read_lines, cycle=1)) == ["1"]


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("nested", [False, True])
def test_a_new_folder_that_sorts_last_is_accepted(put, tmp_path, count, nested):
    def make():
        if nested:
            return its.files(tmp_path / "*/*").shuffle().interleave(its.read_lines, cycle=1)
        return its.read_lines(tmp_path / "*/*")

    for i in range(count):
        put(f"{i}a\n{i}b\n", f"2024/{i:02}")
    before, state = read(make()), state_after(make(), 3)
    put("new\n", "2025/00")
    with pytest.warns(UserWarning, match="is new"):
        rest = list(restored(make(), state, allow={"data"}))
    assert sorted(rest) == sorted([*before[3:], "new"])


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress])
def test_a_cut_or_damaged_second_stream_is_an_error(put, compress):
    first, second = compress(b"1\n"), compress(b"2\n")
    for bad in (second[:-3], b"?" + second[1:]):
        with pytest.raises(its.DataError, match="data is (cut short|damaged)"):
            read(its.read_lines(put(first + bad)))


def test_a_zlib_tfrecord_is_read_and_a_cut_one_is_an_error(put):
    records = [bytes([i]) * 90_000 for i in range(5)]
    path = put(content := zlib.compress(formats.tfrecord(records)))
    assert read(its.read_tfrecord(path)) == records
    assert_exact(lambda: its.read_tfrecord(path))
    with pytest.raises(its.DataError, match="the zlib data is cut short"):
        read(its.read_tfrecord(put(content[:-2])))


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


def test_a_mount_needs_renames_but_no_hard_links(tmp_path):
    with failing("link", errno.EPERM):
        (saver := its.Saver(tmp_path, {})).save(1)
        with failing("replace", errno.ENOSYS), pytest.raises(its.Error, match="bucket's URL"):
            saver.save(2)
    assert saver.steps() == [1]


def test_a_stale_nfs_handle_is_opened_again(put, tmp_path):
    path, faults = put("1\n2\n"), iter([True, False, True])
    with failing("pread", errno.ESTALE, lambda *args: next(faults, False)):
        assert read(its.read_lines(path)) == ["1", "2"]
    faults = iter([True])
    with failing("listdir", errno.ESTALE, lambda *args: next(faults, False)):
        assert Folder(str(tmp_path)).names() == ["data"]
