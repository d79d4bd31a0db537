"""Paths, globs and brace patterns, and the files that writers leave beside a table's data."""

import errno
import glob
import os
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import iterstate as its
from iterstate.store.storage import Folder

from ...support import assert_exact, read
from ..sample_files import failing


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


def test_hidden_files_are_left_out_alike_on_a_disk_and_in_stores(put, tmp_path, s3, sftp):
    url, options, fs = s3
    names = ["a.x", ".a.x", "b/a.x", "b/.c/a.x", ".ipynb_checkpoints/a.x", ".c/.c/a.x", ".c/b/a.x"]
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in names:
            put("1", f".top/{name}"), fs.pipe(f"{url}/.top/{name}", b"1")
            archive.writestr(f".top/{name}", "1")
    places = {
        f"{tmp_path}/.top/%s": None,
        f"{url}/.top/%s": options,
        f"{sftp.url}/.top/%s": sftp.options,
        f"zip://.top/%s::{tmp_path}/all.zip": None,
    }
    for pattern in "**/*.x", "**", "*", "*/*", "[.]a.x", ".*", "**/.c/*", ".c/**/*.x", "*/.c/a.x":
        found = glob.glob(pattern, root_dir=tmp_path / ".top", recursive=True)
        for place, given in places.items():
            if expected := [place % name for name in sorted(set(found) & set(names))]:
                assert read(its.files(place % pattern, storage_options=given)) == expected
            else:
                with pytest.raises(its.DataError, match="no file matches"):
                    its.files(place % pattern, storage_options=given)


@pytest.mark.parametrize(
    "braces", ["{000000000..999999999}", "{0..9999}/{0..9999}", "{a,b}" * 40, f"{{0..{10**30}}}"]
)
def test_braces_that_stand_for_too_many_names_are_refused(tmp_path, web, braces):
    for folder in tmp_path, web.url:
        with pytest.raises(ValueError, match="limit of 1,000,000 names"):
            its.files(f"{folder}/{braces}.tar")


def test_a_long_range_that_ends_too_late_is_refused_without_a_request_for_each_name(web):
    web.files["0.tar"] = b""
    with pytest.raises(its.DataError, match=r"9999\.tar"):
        its.files(f"{web.url}/{{0..9999}}.tar")
    assert len(web.requests) < 10


def write(path, *numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"n": numbers}), path)


@pytest.fixture
def table(tmp_path, put):
    folder, parts = tmp_path / "table", []
    rows = pa.table({"n": range(6)})
    pq.write_to_dataset(rows, folder, metadata_collector=parts)
    pq.write_metadata(rows.schema, folder / "_common_metadata")
    pq.write_metadata(rows.schema, folder / "_metadata", metadata_collector=parts)
    put("{}", "table/_SUCCESS"), put("notes", "table/_README.txt"), put("x", "table/.a.crc")
    write(folder / "_temporary/0/part.parquet", 0, 1)
    write(folder / "_delta_log/0.checkpoint.parquet", 9)
    return folder


@pytest.mark.parametrize("pattern", ["*", "**", "**/*", "**/*.parquet"])
def test_a_table_has_the_rows_that_pyarrow_reads(table, pattern):
    rows = pq.read_table(table).to_pylist()
    assert read(its.read_parquet(table / pattern)) == rows
    assert read(its.files(table / pattern).interleave(its.read_parquet, cycle=2)) == rows
    assert read(its.files(table / pattern).flat_map(its.read_parquet)) == rows
    assert_exact(lambda: its.read_parquet(table / pattern))


def test_a_table_in_a_store_has_them_too(table, s3):
    url, options, fs = s3
    fs.put(str(table), f"{url}/table", recursive=True)
    rows = its.read_parquet(f"{url}/table/**", storage_options=options)
    assert read(rows) == pq.read_table(table).to_pylist()


def test_data_whose_names_start_with_an_underscore_is_read(tmp_path, put):
    write(tmp_path / "_d0/_clip.parquet", 1), write(tmp_path / "_d0/_key=1/a.parquet", 2)
    assert read(its.read_parquet(tmp_path / "*/*.parquet")) == [{"n": 1}]
    for pattern in "_d0/**", "_d{0..0}/*/*", "{_d,_d}0/**":
        assert read(its.read_parquet(tmp_path / pattern), 1) == [{"n": 2}]
    put("1\n", "text/_DSC01"), put("2\n", "text/_delta_log/0.json")
    assert read(its.read_jsonl(tmp_path / "text/**")) == [1]
    assert read(its.read_jsonl(tmp_path / "text/_delta_log/*")) == [2]


@pytest.mark.parametrize(
    "reader",
    [
        its.read_lines,
        lambda paths: its.read_lines(paths, indexed=True),
        lambda paths: its.read_records(paths, 2),
        lambda paths: its.read_files(paths, iter),
    ],
)
def test_every_reader_passes_over_a_writers_own_files(put, tmp_path, cache, reader):
    parts = [put("1\n2\n", "out/Part-0"), put("3\n", "out/part-1")]
    put('{"added": []}\n', "out/_committed_17"), put("3\n", "out/_temporary/0/part-1")
    assert read(reader(tmp_path / "out/**")) == read(reader(parts))
    assert_exact(lambda: reader(tmp_path / "out/**"))
    assert len(read(reader(tmp_path / "out/_temporary/0/part-1"))) == 1


def test_a_pattern_that_matches_no_data_is_an_error(put, tmp_path):
    write(tmp_path / "table/label=0/a.parquet", 1), put("", "table/_SUCCESS")
    with pytest.raises(its.DataError, match=r"_SUCCESS.*use \*\*"):
        its.files(tmp_path / "table/*")
    put("", "table/_README")
    with pytest.raises(its.DataError, match=r"use \*\*"):
        its.read_parquet(tmp_path / "table/*")
