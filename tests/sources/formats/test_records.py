"""Records of a fixed size."""

import gzip

import pytest

import iterstate as its

from ...support import read, restored, state_after


def test_plain_records_are_indexed_and_compressed_ones_are_not(put):
    records = [b"%04d" % i for i in range(400)]
    paths = [put(b"HH" + b"".join(records[i : i + 10]), f"{i:03}") for i in range(0, 400, 10)]
    source = its.read_records(paths, 4, header_bytes=2)
    assert len(source) == 400
    assert read(source.shuffle().batch(99, collate=list).unbatch()) == [
        records[i] for i in read(its.range(400).shuffle())
    ]
    with pytest.raises(ValueError, match="read_records"):
        its.read_records(put(gzip.compress(b"abcd")), 4).shuffle()
    assert read(its.read_records(put(b"\x1f\x8b\x08\xff"), 4)) == [b"\x1f\x8b\x08\xff"]


def test_a_far_skip_resumes_and_a_change_under_a_full_shuffle_is_refused(put):
    path = put(b"".join(b"%8d" % i for i in range(200_000)))
    iterator = iter(its.read_records([path, path], 8))
    iterator.skip(350_000)
    assert int(next(restored(its.read_records([path, path], 8), iterator.state_dict()))) == 150_000
    state = state_after(its.read_records(path, 8).shuffle(), 5)
    put(path.read_bytes()[::-1])
    with pytest.raises(its.MismatchError, match='bytes of "data"'):
        restored(its.read_records(path, 8).shuffle(), state)


def test_a_partial_record_is_an_error(put):
    path = put(b"HHabcdef")
    for pipeline in (
        its.read_records(path, 4, header_bytes=2),
        its.read_records(path, 4, header_bytes=2).shuffle(),
    ):
        with pytest.raises(its.DataError, match="offset 6: the last record has 2 of 4 bytes"):
            read(pipeline)
    assert read(its.read_records(path, 4, header_bytes=2, on_error="skip").shuffle()) == [b"abcd"]
    with pytest.raises(its.DataError, match="shorter than its header"):
        read(its.read_records(path, 4, header_bytes=9))
    with pytest.raises(ValueError, match="max_record_bytes"):
        its.read_records(path, 2**30)
