"""TFRecord, WebDataset, fixed-size records and Parquet."""

import contextlib
import gzip
import tarfile

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import iterstate as its

from .. import formats
from ..support import assert_exact, read, restored, state_after

RECORDS = [bytes([i]) * i * 9 for i in range(6)]
SAMPLES = [{"__key__": f"d.ir/{'long' * 30 * i}é", "a.b": b"x" * 600, "c": b""} for i in range(3)]
ROWS = [{"a": i, "b": [str(i)] * i} for i in range(6)]
FILES = {
    "tfrecord": (its.read_tfrecord, RECORDS, formats.tfrecord(RECORDS)),
    "tar": (its.read_webdataset, SAMPLES, formats.webdataset(SAMPLES).rstrip(b"\0") + bytes(2048)),
    "gzip": (its.read_tfrecord, RECORDS, gzip.compress(formats.tfrecord(RECORDS))),
    "zstd": (its.read_tfrecord, RECORDS, zstandard.compress(formats.tfrecord(RECORDS))),
    "parquet": (its.read_parquet, ROWS, formats.parquet(ROWS, row_group_size=4)),
}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("binary") / "data"


@pytest.mark.parametrize("name", FILES)
@given(st.data())
def test_mangled_files_give_an_error_or_a_right_result(scratch, name, data):
    reader, elements, content = FILES[name]
    at = data.draw(st.integers(1, len(content) - 1))
    how = data.draw(st.sampled_from(["cut", "change", "insert"]))
    patch = data.draw(st.binary(min_size=1, max_size=4))
    scratch.write_bytes(
        content[:at] + (how != "cut") * (patch + content[at + len(patch) * (how == "change") :])
    )
    with contextlib.suppress(its.DataError):
        found = read(reader(scratch))
        if name == "tfrecord" and how == "cut":  # The format has no mark for its end.
            assert formats.tfrecord(found) == content[:at]
        elif name in ("tar", "parquet") and how != "cut":  # Their data has no checksums.
            assert name == "parquet" or len(found) >= len(elements)
        else:
            assert found == elements
    assert_exact(lambda: reader(scratch, on_error="skip"))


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


@pytest.mark.parametrize("style", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_and_joined_archives(put, style):
    path = put(formats.webdataset(SAMPLES, style=style) * 2)
    assert read(its.read_webdataset(path)) == SAMPLES * 2


def test_members_that_hold_no_data_are_passed_over_or_refused(put):
    members = [
        ("d.x", None),
        ("README", b"r"),
        ("1.JPG", b"j"),
        ("._1.jpg", b"mac"),
        ("1.cls", b"c"),
        ("__meta__/a.b", b""),
        ("__2.a", b""),
    ]
    assert read(its.read_webdataset(put(formats.tar(members)))) == [
        {"__key__": "1", "jpg": b"j", "cls": b"c"},
        {"__key__": "__2", "a": b""},
    ]
    for member, message in [(("1.a", b"y"), "twice"), (("1.b", "1.a"), "link")]:
        path = put(formats.tar([("1.a", b"x"), member, ("1.c", b""), ("2.a", b"z")]))
        with pytest.raises(its.DataError, match=message):
            read(its.read_webdataset(path))
        assert read(its.read_webdataset(path, on_error="skip")) == [{"__key__": "2", "a": b"z"}]


def test_a_tar_that_is_cut_between_members(put):
    with pytest.raises(its.DataError, match="offset 1024: the file is cut short"):
        read(its.read_webdataset(put(formats.tar([("1.a", b"x"), ("2.a", b"y")])[:1024])))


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


def test_a_far_skip_in_plain_records_and_a_change_under_a_full_shuffle(put):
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


def test_parquet_columns_are_chosen_and_checked(put):
    path = put(FILES["parquet"][2])
    assert read(its.read_parquet(path, columns=["b"])) == [{"b": row["b"]} for row in ROWS]
    with pytest.raises(its.DataError, match=r"no column \['c'\], only \['a', 'b'\]"):
        read(its.read_parquet(path, columns=["a", "c"]))
    for columns in ("a", [], ["a", "a"]):
        with pytest.raises((TypeError, ValueError), match="columns"):
            its.read_parquet(path, columns=columns)
