"""The requests and bytes that Parquet files on a server take."""

import gzip
import random
import shutil

import pytest

import iterstate as its
from iterstate.sources.formats.parquet import footer, groups, read_ahead

from ... import formats
from ...support import read, restored, state_after, take, wait_for


def serve(web, files, count, size, **options):
    """Serve files of `count` rows of 4 kB, and return all the rows and a pattern."""
    rng = random.Random(0)
    rows = [
        {"n": n, "a": rng.randbytes(1000), "b": rng.randbytes(3000)} for n in range(files * count)
    ]
    for file in range(files):
        part = rows[file * count : (file + 1) * count]
        options.setdefault("write_statistics", False)
        web.files[f"{file}.parquet"] = formats.parquet(part, row_group_size=size, **options)
    return rows, f"{web.url}/{{0..{files - 1}}}.parquet"


def stored_bytes(web):
    return sum(map(len, web.files.values()))


def ranges(web):
    return [one for one in web.requests if one.method == "GET" and "range" in one.headers]


def with_columns(rows, columns):
    return [{name: row[name] for name in columns or row} for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(("columns", "share"), [(None, 1), (["n", "a"], 0.26)])
@pytest.mark.parametrize(("bound", "size"), [("0", 400), ("256", 400), ("256", 20)])
def test_each_byte_is_fetched_once(web, monkeypatch, bound, indexed, columns, share, size):
    monkeypatch.setenv("ITERSTATE_READ_AHEAD_MIB", bound)
    rows, url = serve(web, 2, 1200, size)
    assert read(its.read_parquet(url, columns=columns, indexed=indexed)) == with_columns(
        rows, columns
    )
    assert web.bytes_sent <= 1.1 * share * stored_bytes(web)
    if bound != "0" and not (columns and size == 20):
        assert len(ranges(web)) <= 30


@pytest.mark.parametrize("indexed", [False, True])
def test_the_columns_of_a_huge_row_group_are_fetched_side_by_side(web, monkeypatch, indexed):
    for module in read_ahead, groups:
        monkeypatch.setattr(module, "WHOLE_BYTES", 1 << 20)
    monkeypatch.setattr(footer, "_ROUND_BYTES", 2 << 20)
    rows, url = serve(web, 1, 3000, 3000, use_dictionary=False, write_batch_size=10)
    assert read(its.read_parquet(url, indexed=indexed)) == rows
    assert web.bytes_sent <= 1.05 * stored_bytes(web)
    rounds = list(footer.in_rounds([range(9 << 20), range(9 << 20, 18 << 20)]))
    assert [len(one) for one in rounds] == [2] * 9


def test_lanes_that_share_out_row_groups_fetch_each_once(web):
    rows, url = serve(web, 2, 1600, 100)
    table, found = its.read_parquet(url, indexed=True), []

    def lane(index):
        return table.shuffle(block="row_group", window=1).shard(index, 16, block="row_group")

    for rank in 0, 1:
        found += read(its.lanes(lane, 16, rank=rank, world_size=2))
    assert sorted(found, key=lambda row: row["n"]) == rows
    assert web.bytes_sent <= 1.1 * stored_bytes(web)


def test_the_next_file_is_fetched_before_its_turn(web):
    _, url = serve(web, 2, 1200, 400)
    with its.read_parquet(url, columns=["a"]).iterate() as iterator:
        assert len(take(iterator, 1200)) == 1200
        wait_for(lambda: any(one.path == "/1.parquet" for one in ranges(web)))


@pytest.mark.parametrize("columns", [None, ["a"]])
def test_a_small_file_takes_one_request(web, columns):
    rows, url = serve(web, 5, 50, 10)
    pipeline = its.read_parquet(url, columns=columns)
    web.forget()
    assert read(pipeline) == with_columns(rows, columns)
    assert (len(web.requests), web.bytes_sent) == (5, stored_bytes(web))


def test_a_compressed_remote_file_is_read(web):
    rows, url = serve(web, 1, 1200, 400)
    web.files["0.parquet"] = gzip.compress(web.files["0.parquet"], 1)
    assert read(its.read_parquet(url)) == rows
    assert web.bytes_sent <= 1.1 * stored_bytes(web)
    with pytest.raises(its.DataError, match="compressed with gzip"):
        its.read_parquet(url, indexed=True)


@pytest.mark.parametrize("indexed", [False, True])
def test_a_restore_fetches_no_earlier_row_group(web, indexed):
    rows, url = serve(web, 1, 2000, 200)
    state = state_after(its.read_parquet(url, indexed=True), 1850)
    web.forget()
    assert list(restored(its.read_parquet(url, indexed=indexed), state)) == rows[1850:]
    assert web.bytes_sent <= 0.15 * stored_bytes(web)


def test_a_footer_is_fetched_once_and_kept(web, tmp_path):
    rows, url = serve(web, 6, 40, 20)

    def shuffled():
        return its.read_parquet(url, indexed=True, index_dir=tmp_path / "index").shuffle()

    expected = read(its.from_sequence(rows).shuffle())
    its.read_parquet(url)
    for_listing = len(ranges(web))
    web.forget()
    shuffled()
    assert len(ranges(web)) == for_listing + 6
    web.forget()
    pipeline = shuffled()
    assert len(ranges(web)) == for_listing
    web.forget()
    assert read(pipeline) == expected and len(web.requests) == 6
    shutil.rmtree(tmp_path / "index")
    assert read(pipeline) == expected
    for path in (tmp_path / "index").glob("*/*"):
        path.write_bytes(path.read_bytes()[:-30] + bytes(30))
    assert read(pipeline) == expected


def test_a_file_that_is_replaced_is_an_error_at_its_own_rows(web):
    rows, url = serve(web, 2, 400, 400)
    pipeline, found = its.read_parquet(url, indexed=True), []
    web.files["1.parquet"] = web.files["1.parquet"].replace(rows[500]["a"], bytes(1000))
    with pytest.raises(its.DataError, match="was rewritten"):
        found.extend(pipeline)
    assert found == rows[:400]
