"""What all readers share: paths, compression, damage, changes, seeking and remote stores."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import shutil
import sys
import tracemalloc
from functools import partial

import pytest
import zstandard

import iterstate as its
from iterstate.sources.filesystem.file import File

from .. import formats
from ..support import assert_exact, read, restored, state_after, take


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


@pytest.fixture(params=READERS)
def form(request):
    reader, element, write = READERS[request.param]

    def sample(n):
        elements = list(map(element, payloads(n)))
        return elements, write(elements)

    return reader, sample


def in_two(compress):
    return lambda data: compress(data[: len(data) // 3]) + compress(data[len(data) // 3 :])


def long_window(data):
    parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=30)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return b"\x50\x2a\x4d\x18\x01\0\0\0!" + stream.compress(data) + stream.flush()


checked_zstd = zstandard.ZstdCompressor(write_checksum=True).compress
PACKINGS = [
    bytes,
    in_two(gzip.compress),
    in_two(zstandard.compress),
    long_window,
    lambda d: gzip.compress(d) + bytes(9),
    in_two(bz2.compress),
    in_two(lzma.compress),
]


@pytest.mark.parametrize("pack", PACKINGS, ids=range(7))
def test_any_name_any_compression_and_an_empty_file_between(form, put, pack):
    reader, sample = form
    elements, content = sample(5)
    paths = [
        put(pack(content), "é [1]/a {0..1}.TXT"),
        put(b"", "é [1]/b.gz"),
        put(pack(content), "é [1]/c"),
    ]
    assert read(reader(paths)) == read(reader(paths[0].parent / "*")) == elements * 2
    assert_exact(lambda: reader(paths))


@pytest.mark.parametrize("pack", PACKINGS[:3], ids=range(3))
def test_large_files_resume_anywhere(form, put, pack):
    reader, sample = form
    elements, content = sample(5000)
    path = put(pack(content))
    assert read(reader(path)) == elements
    assert read(reader(path).shard(2, 7).skip(300)) == elements[2::7][300:]
    assert_exact(lambda: reader(path), every=997, window=1200)


def test_a_restore_seeks_and_memory_stays_small(form, put, monkeypatch):
    reader, sample = form
    count = 4000 if reader is its.read_webdataset else 120_000
    elements, content = sample(count)
    path, spans = put(content), []
    with reader(path).iterate() as iterator:
        tracemalloc.start()
        iterator.skip(count - 10)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        state = iterator.state_dict()
    real = File.read
    monkeypatch.setattr(File, "read", lambda *args: spans.append(len(data := real(*args))) or data)
    assert list(restored(reader(path), state)) == elements[-10:]
    assert sum(spans) < 400_000 < 3_000_000 < len(content)
    assert peak < 3_000_000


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


@pytest.mark.parametrize("name", [name for name in READERS if name != "records"])
def test_a_record_above_the_limit_is_refused_or_skipped(put, name):
    reader, element, write = READERS[name]
    elements = list(map(element, [*payloads(3), "000003" + "x" * 70_000, "000004"]))
    path = put(write(elements))
    iterator = iter(reader(path, max_record_bytes=5000))
    assert take(iterator, 3) == elements[:3]
    with pytest.raises(its.DataError, match="larger than max_record_bytes=5000"):
        next(iterator)
    lenient = partial(reader, path, max_record_bytes=5000, on_error="skip")
    assert list(restored(lenient(), iterator.state_dict())) == elements[4:]
    assert assert_exact(lenient) == 4


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def rewrite(path):
    path.write_bytes(path.read_bytes().replace(b"0000", b"1111"))
    os.utime(path, (1, 1))


@pytest.mark.parametrize("harm", [halve, rewrite])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_file_that_changes_while_it_is_read_is_an_error(form, put, harm, on_error):
    reader, sample = form
    path = put(sample(1000 if reader is its.read_webdataset else 10_000)[1], "shard")
    iterator = iter(reader(path, on_error=on_error))
    next(iterator)
    harm(path)
    for _ in range(2):
        with pytest.raises(its.DataError, match=r'shard" (was rewritten|went from)'):
            list(iterator)


def test_a_file_that_is_replaced_by_a_rename_is_read_whole(put):
    path = put("old\n" * 200_000)
    iterator = iter(its.read_lines(path))
    next(iterator)
    os.replace(put("new\n", "other"), path)
    assert list(iterator) == ["old"] * 199_999


@pytest.mark.parametrize("harm", [halve, os.remove])
def test_a_file_that_changes_between_listing_and_opening(put, harm):
    paths = [put("a\n"), put("b\nc\n", "later")]
    pipelines = its.read_lines(paths), its.files(paths).interleave(its.read_lines, cycle=1)
    harm(paths[1])
    for pipeline in pipelines:
        with pytest.raises(its.DataError, match="later"):
            read(pipeline)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (halve, r'"a" had \d+ bytes and now has'),
        (rewrite, 'bytes of "a"'),
        (os.remove, '"a" is gone'),
    ],
)
def test_a_restore_names_a_file_that_was_edited_halved_or_removed(
    put, tmp_path, harm, message, nested
):
    def make():
        pattern = tmp_path / "*"
        return (
            its.files(pattern).interleave(its.read_lines, cycle=1)
            if nested
            else its.read_lines(pattern)
        )

    paths = [put("\n".join(payloads(9)), name) for name in "abc"]
    state = state_after(make(), 3)
    harm(paths[0])
    with pytest.raises(its.MismatchError, match=message):
        restored(make(), state)
    with pytest.warns(UserWarning) as caught:
        rest = list(restored(make(), state, allow={"data"}))
    assert "other data" in str(caught[0].message)
    if not (nested and harm is os.remove):
        left = paths[0].read_text().split()[3:] if paths[0].exists() else []
        assert rest == left + payloads(9) * 2


def test_with_allow_a_rewritten_file_goes_on_by_the_count_of_its_records(put):
    path = put("".join(f"{i:099}\n" for i in range(30_000)))
    state = state_after(its.read_lines(path), 29_990)
    path.write_text("".join(f"{i}\n" for i in range(30_000)))
    with pytest.warns(UserWarning, match="other data"):
        rest = list(restored(its.read_lines(path), state, allow={"data"}))
    assert rest == list(map(str, range(29_990, 30_000)))


def test_with_allow_a_reader_finds_its_file_in_a_longer_list(put, tmp_path):
    put("1\n2\n", "b"), put("3\n", "c")
    state = state_after(its.read_lines(tmp_path / "*"), 1)
    put("0\n", "a"), put("4\n", "d")
    with pytest.warns(UserWarning, match='"a" is new; the file "d" is new'):
        assert list(restored(its.read_lines(tmp_path / "*"), state, allow=["data"])) == [
            "2",
            "3",
            "4",
        ]


def test_data_may_move_and_be_touched(put, tmp_path):
    def make(folder):
        paths = its.files(tmp_path / folder / "**").filter(bool).shuffle(buffer=3)
        return paths.interleave(its.read_lines, cycle=2)

    for i in range(6):
        put(f"{i}a\n{i}b\n", f"here/{i % 2}/{i}")
    whole, state = read(make("here")), state_after(make("here"), 3)
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "here")
    assert list(restored(make("there"), state)) == whole[3:]


@pytest.mark.slow
def test_the_state_does_not_grow_with_100_000_files_and_still_names_the_one(tmp_path):
    for i in range(100_000):
        path = f"{tmp_path}/{i // 1000:02}-{i:06}"
        os.link(f"{tmp_path}/{i // 1000:02}-{i - i % 1000:06}", path) if i % 1000 else open(
            path, "w"
        ).close()
    (tmp_path / "x").write_text("1\n2\n")
    state = state_after(its.files(tmp_path / "*"), 5)
    assert len(state["iterstate"]) < 600
    (tmp_path / "x").write_text("1\n")
    with pytest.raises(its.MismatchError, match='"x" had 4 bytes and now has 2'):
        restored(its.files(tmp_path / "*"), state)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda paths: paths[1:], '"00" is gone'),
        (lambda paths: [*paths, paths[0].with_name("new")], '"new" is new'),
        (lambda paths: paths[2:], "there were 30 files of 30 bytes, and now are 28"),
        (lambda paths: paths[::-1], "another order"),
    ],
)
def test_changes_in_a_long_list_are_named(put, change, message):
    paths = [put("x", f"{i:02}") for i in range(30)]
    put("x", "new")
    with pytest.raises(its.MismatchError, match=message):
        restored(its.read_lines(change(paths)), state_after(its.read_lines(paths), 1))


def test_patterns_are_expanded_and_bad_ones_are_named(put, tmp_path):
    paths = [str(put("", f"s-{i:03}.txt")) for i in (8, 9, 10)]
    assert (
        read(its.files(tmp_path / "s-{008..010}.txt")) == read(its.files(tmp_path / "*")) == paths
    )
    assert read(its.files([paths[2], f"file://{tmp_path}/s-00?.txt"])) == [paths[2], *paths[:2]]
    for bad, message in [
        ("s-{008..011}.txt", "s-011"),
        ("*.gz", "no file matches"),
        ("", "it is a folder"),
    ]:
        with pytest.raises(its.DataError, match=message):
            its.files(tmp_path / bad)
    for bad in ([], 5, [None], tmp_path / "{2..1}"):
        with pytest.raises((TypeError, ValueError), match="paths|must rise"):
            its.files(bad)
    (tmp_path / "link\x1b").symlink_to("nothing")
    with pytest.raises(its.DataError, match=r'link\\u001b" is a link to nothing'):
        its.files(tmp_path / "*")


def test_every_format_is_read_and_resumed_on_s3(form, s3):
    (reader, sample), (url, options, fs) = form, s3
    elements, content = sample(40)
    fs.pipe({f"{url}/d/0": content, f"{url}/d/1": b"", f"{url}/d/2": gzip.compress(content)})
    assert read(its.files(f"{url}/d/*", storage_options=options)) == [
        f"{url}/d/{i}" for i in range(3)
    ]
    assert read(reader(f"{url}/d/*", storage_options=options)) == elements * 2
    assert_exact(lambda: reader(f"{url}/d/{{0..2}}", storage_options=options), every=27)


def test_an_object_that_is_replaced_while_it_is_read(s3):
    url, options, fs = s3
    fs.pipe(f"{url}/big", b"%1000d\n" % 1 * 6000)
    iterator = iter(its.read_lines(f"{url}/big", storage_options=options))
    next(iterator)
    fs.pipe(f"{url}/big", b"%1000d\n" % 2 * 6000)
    for _ in range(2):
        with pytest.raises(its.DataError, match='big" was rewritten'):
            list(iterator)
    with pytest.raises(its.DataError, match="no file matches"):
        its.read_lines(f"{url}/none", storage_options=options)


def test_a_missing_extra_is_named(put, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"iterstate\[parquet\]"):
        its.read_parquet(put(b""))


@pytest.mark.parametrize(("new", "gone"), [("a", ""), ("", "b"), ("z", "")])
def test_with_allow_files_go_on_by_name_and_a_shuffle_takes_only_later_ones(
    put, tmp_path, new, gone
):
    def make(order=lambda paths: paths):
        return order(its.files(tmp_path / "*")).interleave(its.read_lines, cycle=1)

    for name in "bcde":
        put(f"{name}1\n{name}2\n", name)
    state, shuffled = state_after(make(), 3), state_after(make(its.Pipeline.shuffle), 3)
    head = read(make(its.Pipeline.shuffle), 3)
    put(f"{new}1", new) if new else (tmp_path / gone).unlink()
    with pytest.warns(UserWarning, match="other data"):
        assert list(restored(make(), state, allow={"data"})) == ["c2", "d1", "d2", "e1", "e2"] + [
            "z1"
        ] * (new == "z")
        if new == "z":
            rest = restored(make(its.Pipeline.shuffle), shuffled, allow={"data"})
            assert sorted([*head, *rest]) == read(make())
    if new != "z":
        with pytest.raises(its.MismatchError, match="with any new data last"):
            restored(make(its.Pipeline.shuffle), shuffled, allow={"data"})
