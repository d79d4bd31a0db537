"""Compressed files: whole, joined, cut short and damaged."""

import bz2
import gzip
import lzma
import random
import sys
import tracemalloc
import zlib
from functools import partial

import pytest
import zstandard

import iterstate as its

from ... import formats
from ...formats import PACKINGS
from ...support import assert_exact, read, restored, state_after

checked_zstd = zstandard.ZstdCompressor(write_checksum=True).compress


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


@pytest.mark.parametrize("pack", PACKINGS, ids=range(7))
def test_compression_is_recognised_whatever_the_name_and_empty_files_are_passed(form, put, pack):
    reader, sample = form
    elements, content = sample(5)
    paths = [
        put(pack(content), "é [1]/a {0..1}.TXT"),
        put(b"", "é [1]/b.gz"),
        put(pack(content), "é [1]/c"),
    ]
    assert read(reader(paths)) == read(reader(paths[0].parent / "*")) == elements * 2
    assert_exact(lambda: reader(paths))


@pytest.mark.slow_except("lines-compress0")
@pytest.mark.parametrize("compress", [gzip.compress, checked_zstd])
def test_a_cut_or_damaged_compressed_file_is_an_error(form, put, compress, caplog):
    reader, sample = form
    elements, content = sample(300)
    packed, good = compress(content), put(content, "good")
    for bad in (
        packed[:-1],
        packed[: len(packed) // 2],
        packed[:-2] + bytes([packed[-2] ^ 1]) + packed[-1:],
    ):
        path = put(bad, "bad")
        with pytest.raises(its.DataError, match=r'bad", offset \d+: the (gzip|zstd) data is'):
            read(reader(path))
        found = read(reader([path, good], on_error="skip"))
        assert found == elements[: len(found) - 300] + elements
        assert_exact(lambda: reader([path, good], on_error="skip"), every=149)  # noqa: B023
    assert "skipped the rest of the file" in caplog.text


def test_a_compression_bomb_is_unpacked_a_little_at_a_time(put):
    for compress in (partial(gzip.compress, compresslevel=1), zstandard.compress):
        path = put(compress(bytes(1 << 20)) * 400)
        tracemalloc.start()
        with pytest.raises(
            its.DataError, match="line 1: a record is larger than max_record_bytes=100000"
        ):
            read(its.read_lines(path, max_record_bytes=100_000))
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
        tracemalloc.stop()


def test_bad_gzip_gives_the_same_lines_and_error_with_and_without_isal(put, monkeypatch):
    pytest.importorskip("isal")
    rng = random.Random(0)
    lines = [rng.randbytes(30).hex() for _ in range(10_000)]
    whole = gzip.compress("\n".join([*lines, ""]).encode(), 1)
    cuts = [whole[:size] for size in range(1000, len(whole), 70_000)]
    ends = [whole[:-1], whole[:-5] + b"12345", whole + b"junk", whole + whole[:5]]
    holes = [whole[:at] + b"\xff" * 40_000 + whole[at:] for at in range(9, len(whole), 50_000)]

    def outcome(content):
        found = []
        with pytest.raises(its.DataError) as error, iter(its.read_lines(put(content))) as iterator:
            found.extend(iterator)
        return found, str(error.value)

    quick = list(map(outcome, cuts + ends + holes))
    state = state_after(its.read_lines(put(whole, "whole")), 7000)
    monkeypatch.setitem(sys.modules, "isal.igzip", None)
    assert quick == list(map(outcome, cuts + ends + holes))
    for cut, (found, _) in zip(cuts + ends, quick, strict=False):
        assert found == lines[: zlib.decompressobj(31).decompress(cut[: len(whole) - 8]).count(10)]
    assert list(restored(its.read_lines(put(whole, "whole")), state)) == lines[7000:]
