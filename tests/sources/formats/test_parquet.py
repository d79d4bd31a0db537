"""Parquet files."""

import gzip
import sys
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import iterstate as its
from iterstate.sources.formats.parquet.rows import Rows

from ... import formats
from ...support import assert_exact, plain, read, restored, state_after

ROWS = [{"a": i, "b": [str(i)] * i} for i in range(6)]


def test_parquet_columns_are_chosen_and_checked(put):
    path = put(formats.parquet(ROWS, row_group_size=4))
    assert read(its.read_parquet(path, columns=["b"])) == [{"b": row["b"]} for row in ROWS]
    with pytest.raises(its.DataError, match=r"no column \['c'\], only \['a', 'b'\]"):
        read(its.read_parquet(path, columns=["a", "c"]))
    for columns in ("a", [], ["a", "a"]):
        with pytest.raises((TypeError, ValueError), match="columns"):
            its.read_parquet(path, columns=columns)


def test_parquet_takes_columns_from_folders_and_refuses_unknown_fields(put):
    path = put(formats.parquet([{"chat": {"role": "user", "n": 1}}]), "label=0/lang=en/f")
    assert read(its.read_parquet(path, columns=["label", "lang", "chat.role"])) == [
        {"label": 0, "lang": "en", "chat": {"role": "user"}}
    ]
    assert read(its.read_parquet(path, columns=["label"])) == [{"label": 0}]
    with pytest.raises(its.DataError, match=r"no column \['chat.extra'\]"):
        read(its.read_parquet(path, columns=["chat.extra"]))


def test_a_lack_of_memory_in_parquet_is_not_skipped(put):
    import pyarrow.parquet

    pipeline = its.read_parquet(put(formats.parquet([{"a": 1}])), on_error="skip")
    for error in (pyarrow.ArrowMemoryError("malloc failed"), OSError("thrift: std::bad_alloc")):
        with (
            mock.patch.object(pyarrow.parquet.ParquetFile, "iter_batches", side_effect=error),
            pytest.raises(MemoryError, match='data", row 0'),
        ):
            read(pipeline)


def test_a_compressed_file_that_is_not_parquet_is_refused_before_it_is_copied(put):
    path = put(gzip.compress(bytes(1 << 20)) * 8192)
    with pytest.raises(its.DataError, match="does not start as one"):
        read(its.read_parquet(path))


def test_a_missing_extra_is_named(put, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"iterstate\[parquet\]"):
        its.read_parquet(put(b""))


def table_file(put, **columns):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), path := put(b""), row_group_size=150)
    return path, pyarrow.parquet.read_table(path).to_pylist()


SHAPES = [
    lambda p: p,
    lambda p: p.batch(32),
    lambda p: p.skip(141).batch(20, pad=0),
    lambda p: p.shard(1, 3),
    lambda p: p.shard(2, 3).batch(16, pad=0),
    lambda p: p.shard(1, 2).shard(1, 3, fill=None).batch(17, collate=list),
    lambda p: p.batch(16, pad=0).shard(1, 3),
    lambda p: p.batch(2, pad=0).shard(1, 3),
]


@pytest.mark.parametrize("other", ["none", "null", "list", "uint64", "view"])
def test_skips_shards_and_batches_are_those_of_pyarrows_rows(put, other):
    import pyarrow as pa

    numbers = range(400)
    columns = {
        "small": pa.array([i % 100 - 50 for i in numbers], pa.int8()),
        "large": [i << 50 for i in numbers],
        "single": pa.array([i / 7 for i in numbers], pa.float32()),
        "flag": [i % 3 == 0 for i in numbers],
        "text": [f"é{i}" for i in numbers],
        "bytes": [bytes(i % 3) for i in numbers],
    } | {
        "none": {},
        "null": {"x": [i if i != 200 else None for i in numbers]},
        "list": {"x": [[i, i] for i in numbers]},
        "uint64": {"x": pa.array([2**63 + i for i in numbers], pa.uint64())},
        # The oldest pyarrow that we allow has no views.
        "view": {"x": pa.array(map(str, numbers), getattr(pa, "string_view", pa.string)())},
    }[other]
    path, rows = table_file(put, **columns)
    for shape in SHAPES:
        expected = read(shape(its.from_iterable(lambda: rows)))
        assert plain(read(shape(its.read_parquet(path)))) == plain(expected)
    assert_exact(lambda: its.read_parquet(path).shard(1, 2).batch(16), every=3)


def test_rows_that_nobody_wants_are_not_made(put):
    path, _ = table_file(put, a=range(300))
    for shape, count in [
        (lambda p: p.skip(290), 10),
        (lambda p: p.shard(1, 10), 30),
        (lambda p: p.batch(50), 0),
        (lambda p: p.shard(1, 2).batch(25), 0),
    ]:
        with mock.patch.object(Rows, "make", autospec=True, side_effect=Rows.make) as make:
            assert read(shape(its.read_parquet(path)))
        assert sum(len(call.args[1]) for call in make.call_args_list) == count


def test_invalid_text_is_an_error_of_its_own_row_also_in_a_batch(put):
    import pyarrow as pa
    import pyarrow.parquet

    texts = pa.array([b"\xff" if i == 40 else b"%d" % i for i in range(64)]).view(pa.string())
    pyarrow.parquet.write_table(pa.table({"a": texts}), path := put(b""))
    for size in (1, 32):
        assert read(its.read_parquet(path).batch(size), 1)[0]["a"][-1] == str(size - 1)
        with pytest.raises(its.DataError, match="row 40: a value is invalid"):
            read(its.read_parquet(path).batch(size))
        kept = read(its.read_parquet(path, on_error="skip").batch(size).unbatch())
        assert kept == [{"a": str(i)} for i in range(64) if i != 40]
    assert len(read(its.read_parquet(path).shard(1, 2))) == 32


@pytest.fixture
def scored(tmp_path):
    """A function that reads some columns of a table in two files."""
    for part in 0, 1:
        numbers = range(20 * part, 20 * part + 20)
        table = pa.table({"n": numbers, "score": [n % 2 for n in numbers]})
        pq.write_table(table, tmp_path / f"{part}.parquet", row_group_size=8)
    return lambda *columns: its.read_parquet(tmp_path / "*.parquet", columns=columns)


def is_good(row):
    return row["score"]


def test_a_column_for_a_new_filter_is_accepted_as_a_change_of_stages(scored):
    state, changed = state_after(scored("n"), 11), scored("n", "score").filter(is_good)
    with pytest.raises(its.MismatchError, match="columns.*stages"):
        restored(changed, state)
    with pytest.warns(UserWarning, match="columns|filter, was added"):
        rest = restored(changed, state, allow={"stages"})
    assert list(rest) == [{"n": n, "score": 1} for n in range(11, 40, 2)]


def test_rows_that_are_held_with_the_old_columns_go_on_where_nothing_needs_the_new(scored):
    def numbers(rows):
        return rows.map(lambda row: row["n"]).shuffle(buffer=4).batch(1)

    state, before = state_after(numbers(scored("n")), 6), read(numbers(scored("n")), 6)
    with pytest.warns(UserWarning, match="will keep the old columns|filter, was added"):
        rest = restored(numbers(scored("n", "score").filter(is_good)), state, allow={"stages"})
    found = sorted(int(batch[0]) for batch in [*before, *rest])
    assert len(set(found)) == len(found) and set(found) >= {*range(9), *range(1, 40, 2)}
    assert all(n % 2 for n in found if n > 10)


def test_held_rows_that_lack_a_column_that_is_needed_are_refused_at_the_restore(scored):
    state = state_after(scored("n").shuffle(buffer=4).batch(2), 2)
    rows = scored("n", "score").shuffle(buffer=4)
    for changed in rows.batch(2), rows.filter(is_good).batch(2):
        with pytest.raises(its.MismatchError, match="have the old keys"):
            restored(changed, state, allow={"stages"})
