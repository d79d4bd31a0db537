"""Readers with `indexed=True`: their records, their states, and changed data."""

import gzip
import json
import pickle
import zlib
from functools import partial
from inspect import signature

import pytest

import iterstate as its
from iterstate.testing import check_resume

from ... import formats
from ...support import assert_exact, flip, read, restored, state_after, take
from ..sample_files import READERS, halve, payloads, rewrite

pytestmark = pytest.mark.usefixtures("cache")
jsonl = partial(its.read_jsonl, indexed=True)
KINDS = [kind for kind, row in READERS.items() if "indexed" in signature(row[0]).parameters]


def numbers(start, stop):
    return "".join(f"{n}\n" for n in range(start, stop))


def sample(kind, n):
    reader, element, write = READERS[kind]
    elements = list(map(element, payloads(n)))
    return reader, elements, write(elements)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_records_are_counted_shuffled_skipped_and_resumed(put, kind):
    reader, elements, content = sample(kind, 3000 if kind != "webdataset" else 200)
    paths = [put(b"", "a"), put(content, "b"), put(b"", "c"), put(sample(kind, 7)[2], "d")]
    elements += sample(kind, 7)[1]
    indexed, same = reader(paths, indexed=True), its.from_sequence(elements)
    assert len(indexed) == len(elements)
    for shape in (
        lambda p: p,
        lambda p: p.shuffle(seed=3),
        lambda p: p.shuffle().batch(50, collate=list),
        lambda p: p.skip(150).shard(1, 3),
        lambda p: p.batch(4, collate=list).shard(1, 3),
        lambda p: p.shuffle(buffer=9),
    ):
        assert read(shape(indexed)) == read(shape(same))
    assert_exact(lambda: reader(paths[2:] * 2, indexed=True))
    check_resume(lambda: reader(paths[2:] * 2, indexed=True).shuffle())
    assert read(pickle.loads(pickle.dumps(indexed))) == elements


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "given"),
    [
        *((name, "utf-8") for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        *((name, name) for name in ("utf-16-be", "gb18030")),
    ],
)
def test_text_has_the_same_lines_in_any_encoding_and_with_any_line_end(
    put, encoding, given, newline
):
    lines = ['"é\u0a0a\u0d0a\u0a00😀"', "", " ", json.dumps("x" * 140_000), "", "NaN", "[1e999] "]
    for end in ("", newline):
        path = put((newline.join(lines) + end).encode(encoding))
        assert read(its.read_lines(path, encoding=given, indexed=True)) == lines
        values = [json.loads(line) for line in lines if line.strip()]
        assert repr(read(jsonl(path, encoding=given))) == repr(values)


def test_a_carriage_return_that_ends_no_line_is_kept(put):
    path = put("\na\r\r\n\r\nb\rc\nd\r")
    assert read(its.read_lines(path, indexed=True)) == ["", "a\r", "", "b\rc", "d\r"]


def test_a_tar_with_long_names_and_members_to_pass_over(put):
    long = "x" * 200
    members = [
        ("d", None),
        (f"{long}.a", b"1"),
        ("README", b"r"),
        (f"{long}.B", b""),
        ("z.a", b"2"),
    ]
    path = put(formats.tar(members) + formats.tar([("z.b", b"3")]))
    assert read(its.read_webdataset(path, indexed=True)) == [
        {"__key__": long, "a": b"1", "b": b""},
        {"__key__": "z", "a": b"2", "b": b"3"},
    ]


@pytest.mark.parametrize(
    ("reader", "content", "count"),
    [
        (its.read_jsonl, b"1\n\n{oops\n2\n", 2),
        (its.read_jsonl, b"1\n" + b"7" * 600 + b"\n\n2", 2),
        (its.read_jsonl, b'[\n{"a": 1},\n{"a": 2}\n]\n', 0),
        (its.read_lines, b"a\n\xff\nb\n", 2),
        (its.read_lines, "a\n\ud800\nb\n".encode("utf-16", "surrogatepass"), 2),
        (its.read_tfrecord, formats.tfrecord([b"a", b"bad", b""]).replace(b"bad", b"BAD"), 2),
        (its.read_tfrecord, formats.tfrecord([b"a", b"b"])[:-1], 1),
        (its.read_webdataset, formats.tar([("a.x", b"1"), ("b.x", "a.x"), ("c.x", b"2")]), 2),
    ],
    ids=range(8),
)
def test_a_bad_record_is_the_usual_error_or_is_left_out(put, caplog, reader, content, count):
    reader = partial(reader, put(content), max_record_bytes=500)
    with pytest.raises(its.DataError, match=r'data", (line|offset) \d') as usual:
        read(reader())
    with pytest.raises(its.DataError) as indexed:
        reader(indexed=True)
    assert str(indexed.value) == str(usual.value)
    for _ in range(2):
        caplog.clear()
        skipping = reader(indexed=True, on_error="skip")
        assert "leaves out the bad records of" in caplog.text and len(skipping) == count
        if count:
            assert read(skipping) == read(reader(on_error="skip"))
        else:
            with pytest.raises(its.DataError, match="has no good record"):
                read(skipping.shuffle())


def test_compressed_files_and_wrong_folders_are_refused(put):
    with pytest.raises(its.DataError, match=r'data" is compressed with gzip.* Unpack it, or'):
        jsonl(put(gzip.compress(b"1\n")))
    with pytest.raises(its.DataError, match="is compressed with zlib"):
        its.read_tfrecord(put(zlib.compress(formats.tfrecord([b"a"]))), indexed=True)
    path = put("1\n")
    with pytest.raises(ValueError, match="no effect without indexed=True"):
        its.read_jsonl(path, index_dir="x")
    with pytest.raises(ValueError, match="folder on a disk"):
        jsonl(path, index_dir="memory://x")
    with pytest.raises(TypeError, match="index_dir must be a path"):
        jsonl(path, index_dir=True)
    with pytest.raises(OSError, match=r"could not write an index in .*index_dir="):
        jsonl(path, index_dir=path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("buffer", [None, 4])
def test_indexed_may_be_added_or_removed_at_a_restore(put, kind, buffer):
    reader, _, content = sample(kind, 10)
    paths = [put(content, "a"), put(b"", "b"), put(content, "c")]
    pair = [reader(paths, indexed=indexed) for indexed in (False, True)]
    pair = [one.shuffle(buffer=buffer) for one in pair] if buffer else pair
    for old, new in (pair, pair[::-1]):
        for count in (0, 3, 10, 11, 20, 21):
            assert list(restored(new, state_after(old, count))) == read(old)[count:]


def test_indexed_cannot_be_added_or_removed_where_it_changes_the_count(put):
    path = put("1\nbad\n2\n3\n")
    plain, indexed = (its.read_jsonl(path, on_error="skip", indexed=x) for x in (False, True))
    with pytest.raises(its.MismatchError, match="Leave indexed out to resume"):
        restored(indexed, state_after(plain, 2))
    with pytest.raises(its.MismatchError, match="Set indexed=True to resume"):
        restored(plain, state_after(indexed, 2))


def test_a_restore_notices_one_changed_byte_anywhere(put):
    path = put(numbers(10**6, 10**6 + 20_000))
    state = state_after(jsonl(path).shuffle(), 5)
    flip(path, 8 * 3000 + 6)
    with pytest.raises(its.MismatchError, match='the bytes of "data" had the digest'):
        restored(jsonl(path).shuffle(), state)


@pytest.mark.parametrize("added", [False, True])
def test_reordered_records_are_refused_by_a_shuffle_that_is_under_way(put, added):
    paths = [put(numbers(10, 30), "a")]
    shuffled, in_order = (state_after(one, 5) for one in (jsonl(paths).shuffle(), jsonl(paths)))
    not_begun = state_after(jsonl(paths).shuffle(), 0)
    put(numbers(20, 30) + numbers(10, 20), "a")
    paths += [put(numbers(30, 31), "b")] * added
    with pytest.raises(its.MismatchError, match="order is lost.* finish this epoch first"):
        restored(jsonl(paths).shuffle(), shuffled, allow={"data"})
    with pytest.warns(UserWarning, match="some may be lost or repeated"):
        assert next(restored(jsonl(paths), in_order, allow={"data"})) == 25
        rest = restored(jsonl(paths).shuffle(), not_begun, allow={"data"})
    assert sorted(rest) == list(range(10, 30 + added))


@pytest.mark.parametrize("shape", [lambda p: p, lambda p: p.shuffle()])
def test_data_that_is_added_at_the_end_follows_the_old(put, tmp_path, shape):
    put(numbers(0, 10), "d/a"), put(numbers(10, 20).strip(), "d/b")
    old = shape(jsonl(tmp_path / "d/*"))
    whole, state = read(old), state_after(old, 13)
    put(numbers(10, 25), "d/b"), put(numbers(25, 30), "d/c")
    with pytest.raises(its.MismatchError, match='"c" is new'):
        restored(shape(jsonl(tmp_path / "d/*")), state)
    with pytest.warns(UserWarning, match="other data"):
        rest = list(restored(shape(jsonl(tmp_path / "d/*")), state, allow={"data"}))
    assert rest[:7] == whole[13:] and sorted(rest[7:]) == list(range(20, 30))


@pytest.mark.parametrize(("name", "content"), [("a", numbers(0, 11)), ("b", numbers(9, 20))])
def test_a_shuffle_refuses_data_that_moves_the_old_records(put, name, content):
    paths = [put(numbers(0, 10), "a"), put(numbers(10, 20), "b")]
    states = state_after(jsonl(paths).shuffle(), 5), state_after(jsonl(paths), 15)
    put(content, name)
    with pytest.raises(its.MismatchError, match="the rest of its order is lost"):
        restored(jsonl(paths).shuffle(), states[0], allow={"data"})
    with pytest.warns(UserWarning, match="other data"):
        assert list(restored(jsonl(paths), states[1], allow={"data"}))[-5:] == [15, 16, 17, 18, 19]


@pytest.mark.parametrize("harm", [halve, rewrite, lambda path: path.unlink()])
@pytest.mark.parametrize("count", [0, 5])
def test_a_file_that_changes_during_the_run_is_an_error(put, harm, count):
    path = put(sample("jsonl", 50)[2])
    with jsonl(path).shuffle().iterate() as iterator:
        take(iterator, count)
        harm(path)
        if count and not path.exists():  # An open file is read to its end.
            assert len(list(iterator)) == 45
        else:
            with pytest.raises(its.DataError, match=r'data" (.* during this run|is gone)'):
                list(iterator)
