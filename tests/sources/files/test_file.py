"""A file that changes between its listing and its last read is an error."""

import os

import pytest

import iterstate as its

from ...support import python, read
from ..sample_files import halve, rewrite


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
def test_a_file_that_changes_between_listing_and_opening_is_an_error(put, harm):
    paths = [put("a\n"), put("b\nc\n", "later")]
    pipelines = its.read_lines(paths), its.files(paths).interleave(its.read_lines, cycle=1)
    harm(paths[1])
    for pipeline in pipelines:
        with pytest.raises(its.DataError, match="later"):
            read(pipeline)


def test_an_object_that_is_replaced_while_it_is_read_is_an_error(s3, monkeypatch):
    monkeypatch.setenv("ITERSTATE_READ_AHEAD_MIB", "1")  # So that the end has not been fetched.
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


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["read_lines", "read_jsonl", "read_csv"])
def test_ctrl_c_is_not_swallowed_in_any_call_that_reading_a_file_makes(tmp_path, reader):
    (tmp_path / "numbers").write_text("1\n2\n3\n")
    code = f"""
        pipeline, outcomes = its.{reader}(sys.argv[1]), []
        list(pipeline)
        sys.unraisablehook = lambda _: outcomes.append("hit a finalizer")

        def interrupt(frame, event, _):
            global calls_left
            if event == "call" and (calls_left := calls_left - 1) < 0:
                raise KeyboardInterrupt

        for attempt in range(10_000):
            calls_left, records = attempt, iter(pipeline)
            try:
                sys.setprofile(interrupt)
                list(records)
            except KeyboardInterrupt:
                outcomes.append("raised")
            sys.setprofile(None)
            records.close()
            if calls_left >= 0:
                break
        print(attempt, len(outcomes))
    """
    attempts, noticed = map(int, python(code, tmp_path / "numbers").split())
    assert attempts == noticed > 50
