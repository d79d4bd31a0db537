"""The files that writers leave beside a table's data."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import iterstate as its

from ...support import assert_exact, read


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
