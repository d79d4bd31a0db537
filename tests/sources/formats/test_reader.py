"""What all readers share: seeking, limits, damage, and going on in files that have changed."""

import contextlib
import gzip
import tracemalloc
from functools import partial

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import iterstate as its
from iterstate.sources.files.file import File

from ... import formats
from ...formats import PACKINGS
from ...support import assert_exact, read, restored, state_after, take, unless_all_is_bad
from ..sample_files import READERS, RECORDS, payloads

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


@pytest.mark.slow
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
    found = []
    with contextlib.suppress(its.DataError):
        found.extend(reader(scratch))
        if name == "tfrecord" and how == "cut":  # The format has no mark for its end.
            assert formats.tfrecord(found) == content[:at]
        elif name in ("tar", "parquet") and how != "cut":  # Their data has no checksums.
            assert name == "parquet" or len(found) >= len(elements)
        else:
            assert found == elements
    with unless_all_is_bad(found):
        assert_exact(lambda: reader(scratch, on_error="skip"))


@pytest.mark.slow_except("lines-0")
@pytest.mark.parametrize("pack", PACKINGS[:3], ids=range(3))
def test_large_files_resume_anywhere(form, put, pack):
    reader, sample = form
    elements, content = sample(5000)
    path = put(pack(content))
    assert read(reader(path)) == elements
    assert read(reader(path).shard(2, 7).skip(300)) == elements[2::7][300:]
    assert_exact(lambda: reader(path), every=997, window=1200)


@pytest.mark.soak_except("lines", "jsonl", "parquet", "webdataset", "records")
@pytest.mark.slow_except("parquet")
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
    real = File.fetch
    monkeypatch.setattr(File, "fetch", lambda *args: spans.append(len(data := real(*args))) or data)
    assert list(restored(reader(path), state)) == elements[-10:]
    assert sum(spans) < 400_000 < 3_000_000 < len(content)
    assert peak < 3_000_000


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


@pytest.mark.parametrize("indexed", [False, True])
def test_a_file_with_no_good_record_is_skipped_under_flat_map(put, cache, indexed):
    paths = its.files([put("a,b\n", "bad"), put("1\n", "good")])
    assert read(paths.flat_map(lambda p: its.read_jsonl(p, on_error="skip", indexed=indexed))) == [
        1
    ]
