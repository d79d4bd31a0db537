"""TFRecord files and tf.train.Example."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import iterstate as its

from ... import formats
from ...support import read
from ..sample_files import RECORDS


@given(st.binary(max_size=30))
def test_a_mangled_example_parses_or_is_a_data_error(data):
    with contextlib.suppress(its.DataError):
        assert all(isinstance(key, str) for key in its.parse_example(data))


def test_an_example_gives_arrays_and_lists_of_bytes():
    def field(number, body):
        return bytes([number << 3 | 2, len(body)]) + body

    features = {
        b"i": field(3, b"\x08\x05"),
        b"f": field(2, field(1, b"\0\0\x80?")),
        b"b": field(1, field(1, b"x")),
        b"n": b"",
    }
    example = its.parse_example(
        field(1, b"".join(field(1, field(1, k) + field(2, v)) for k, v in features.items()))
    )
    assert (
        repr(example) == "{'b': [b'x'], 'f': array([1.], dtype=float32), 'i': array([5]), 'n': []}"
    )
    with pytest.raises(TypeError, match="bytes"):
        its.parse_example("text")


def test_a_bad_tfrecord_checksum_costs_one_record(put):
    content = bytearray(formats.tfrecord(RECORDS))
    content[30] ^= 1
    with pytest.raises(its.DataError, match="offset 16: the record fails its checksum"):
        read(its.read_tfrecord(put(content)))
    assert read(its.read_tfrecord(put(content), on_error="skip")) == RECORDS[:1] + RECORDS[2:]
