"""Parquet files that are read by position."""

import contextlib
import gzip
import pickle
import random
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import iterstate as its
from iterstate.sources.formats.parquet import file_set, groups
from iterstate.sources.formats.parquet.rows import Gathered
from iterstate.sources.formats.parquet.table import Table

from ... import formats
from ...support import assert_exact, flip, plain, read, restored, state_after, take
from .test_parquet import SHAPES

BY_POSITION = [
    lambda p: p.shuffle(),
    lambda p: p.shuffle().batch(64, pad=0),
    lambda p: p.shuffle(block=35, window=3).batch(50, pad=0),
    lambda p: p.shard(1, 3, block=20),
    lambda p: p.shuffle().shard(1, 3).batch(20, pad=0),
    lambda p: p.shuffle().shuffle(seed=1).take(50),
    lambda p: p.shard(1, 3).shuffle().repeat(2),
    lambda p: p.take(30).repeat(3).shuffle().batch(45, pad=0),
    lambda p: its.concat(p, p).shuffle().batch(100, pad=0),
]


def indexed(paths, **options):
    return its.read_parquet(paths, indexed=True, **options)


def write(path, numbers, size=8, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"n": pa.array(numbers, pa.int64()), "text": [f"t{n}" for n in numbers]})
    pq.write_table(table, path, row_group_size=size, **options)


def numbers_of(rows):
    return [row["n"] for row in rows]


def until_error(pipeline, match):
    found = []
    with pytest.raises(its.DataError, match=match):
        found.extend(pipeline)
    return found


@pytest.fixture
def table(tmp_path):
    """A pattern for 60 rows in three files."""
    for part in range(3):
        write(tmp_path / f"t/{part}.parquet", range(20 * part, 20 * part + 20))
    return tmp_path / "t/*"


@pytest.fixture
def decoded():
    """The row groups that have been decoded."""
    with mock.patch.object(Table, "decode", autospec=True, side_effect=Table.decode) as decode:
        yield lambda: [call.args[1] for call in decode.call_args_list]


@pytest.mark.slow
@pytest.mark.parametrize("other", ["none", "null", "list", "view", "dictionary"])
@pytest.mark.parametrize("is_joined", [True, False])
def test_every_order_and_batch_is_that_of_pyarrows_rows(put, other, is_joined, monkeypatch):
    if not is_joined:  # As in a large table, where a read crosses batches and groups.
        monkeypatch.setattr(groups, "_JOINED_BYTES", 0)
        monkeypatch.setattr(groups, "_JOINED_IF_SCATTERED", 0)
        monkeypatch.setattr(file_set, "_SMALL_TABLE", 0)
        monkeypatch.setattr(file_set, "_ROW_OVERHEAD", 15_000)
        monkeypatch.setenv("ITERSTATE_READ_AHEAD_MIB", "1")
    numbers = range(400)
    texts = pa.array([f"é{i}" for i in numbers])
    columns = {
        "small": pa.array([i % 100 - 50 for i in numbers], pa.int8()),
        "single": pa.array([i / 7 for i in numbers], pa.float32()),
        "flag": [i % 3 == 0 for i in numbers],
        "text": texts,
        "long": [f"é{i}" * 100 for i in numbers],
        "bytes": pa.array([b"%d" % i * 200 for i in numbers], pa.large_binary()),
    } | {
        "none": {},
        "null": {"x": [f"{i}" if i != 200 else None for i in numbers]},
        "list": {"x": [[i, i] for i in numbers]},
        "view": {"x": pa.array(map(str, numbers), getattr(pa, "string_view", pa.string)())},
        "dictionary": {"x": texts.dictionary_encode()},
    }[other]
    pq.write_table(pa.table(columns), path := put(b""), row_group_size=70)
    rows = pq.read_table(path).to_pylist()
    for shape in SHAPES + BY_POSITION:
        assert plain(read(shape(indexed(path)))) == plain(read(shape(its.from_sequence(rows))))


def test_real_files_give_pyarrows_rows_in_any_order(data):
    for path in sorted(data.glob("parquet/*.parquet")):
        rows, pipeline = pq.read_table(path).to_pylist(), indexed(path)
        assert len(pipeline) == len(rows)
        assert repr(read(pipeline)) == repr(rows)
        assert repr(read(pipeline.shuffle())) == repr(read(its.from_sequence(rows).shuffle()))


@pytest.mark.parametrize(
    "shape", [lambda p: p, lambda p: p.shuffle(), lambda p: p.shard(1, 2).batch(4)]
)
def test_a_restore_is_exact(table, shape):
    assert_exact(lambda: shape(indexed(table)), every=3)


def test_a_state_loads_with_and_without_the_index(table):
    for count in 0, 1, 8, 13, 20, 21, 59, 60:
        for before, after in (indexed, its.read_parquet), (its.read_parquet, indexed):
            with restored(after(table), state_after(before(table), count)) as rest:
                assert numbers_of(take(rest, 1)) == [*range(count, 60)][:1]
                again = restored(before(table), rest.state_dict())
            assert numbers_of(again) == list(range(count + 1, 60))


@pytest.mark.parametrize("before", [indexed, its.read_parquet])
@pytest.mark.parametrize("after", [indexed, its.read_parquet])
def test_a_file_of_the_same_size_with_other_rows_needs_an_allowance(tmp_path, before, after):
    write(path := tmp_path / "a", range(10, 30), compression=None)
    state, size = state_after(before(path), 11), path.stat().st_size
    write(path, range(30, 50), compression=None)
    assert path.stat().st_size == size
    with pytest.raises(its.MismatchError, match="other data"):
        restored(after(path), state)
    with pytest.warns(UserWarning, match="other data"):
        assert numbers_of(restored(after(path), state, allow={"data"})) == list(range(41, 50))


def test_a_shuffle_goes_on_after_files_are_added_and_removed(table):
    first = numbers_of(read(indexed(table).shuffle().repeat(2), 25))
    state = state_after(indexed(table).shuffle().repeat(2), 25)
    (table.parent / "1.parquet").unlink()
    write(table.parent / "3.parquet", range(60, 70))
    with pytest.warns(UserWarning, match="other data"):
        rest = numbers_of(restored(indexed(table).shuffle().repeat(2), state, allow={"data"}))
    assert sorted(rest[:-50]) == sorted({*range(20), *range(40, 60)} - {*first})
    assert sorted(rest[-50:]) == [*range(20), *range(40, 70)]


def test_a_shuffle_refuses_a_file_that_was_rewritten(table):
    state = state_after(indexed(table).shuffle(), 25)
    write(table.parent / "1.parquet", range(39, 19, -1))
    with pytest.raises(its.MismatchError):
        restored(indexed(table).shuffle(), state, allow={"data"})


def test_a_file_that_changes_after_its_footer_was_read_is_an_error(tmp_path):
    write(path := tmp_path / "a", range(10, 30), compression=None)
    pipeline = indexed(path)
    write(path, range(30, 50), compression=None)
    assert until_error(pipeline, "was rewritten") == []


def test_other_columns_are_accepted_as_a_change_of_stages(table):
    state = state_after(indexed(table, columns=["n"]).shuffle(), 11)
    with pytest.raises(its.MismatchError, match="columns.*stages"):
        restored(indexed(table).shuffle(), state)
    with pytest.warns(UserWarning, match="columns"):
        rest = restored(indexed(table).shuffle(), state, allow={"stages"})
    assert list(rest) == read(indexed(table).shuffle())[11:]


@pytest.mark.parametrize("columns", [None, ["label", "n"], ["label"]])
def test_folders_bookkeeping_and_empty_parts_are_as_without_the_index(tmp_path, columns):
    write(tmp_path / "t/label=0/a", range(9))
    write(tmp_path / "t/label=0/b", [])
    (tmp_path / "t/label=0/c").touch()
    (tmp_path / "t/label=0/_metadata").write_text("not data")
    (tmp_path / "t/label=x").mkdir()
    rows = pa.table({"n": pa.array([9, 10, 11], pa.int32()), "more": [1, 2, 3]})
    with pq.ParquetWriter(tmp_path / "t/label=x/a", rows.schema) as writer:
        for part in rows[:0], rows[:2], rows[:0], rows[2:]:
            writer.write_table(part)
    expected = read(its.read_parquet(tmp_path / "t/*/*", columns=columns))
    pipeline = indexed(tmp_path / "t/*/*", columns=columns)
    assert len(pipeline) == 12 and plain(read(pipeline)) == plain(expected)
    assert read(pipeline.shuffle()) == read(its.from_sequence(expected).shuffle())
    assert read(indexed(tmp_path / "t/label=0/b")) == []


def test_what_cannot_be_indexed_is_refused_at_once(put):
    good = formats.parquet([{"a": 1}])
    with pytest.raises(its.DataError, match="compressed with gzip"):
        indexed(put(gzip.compress(good)))
    with pytest.raises(its.DataError, match="offset 0: the file is damaged, or is not Parquet"):
        indexed(put(good[:-9]))
    with pytest.raises(its.DataError, match=r"no column \['b'\]"):
        indexed(put(good), columns=["b"])
    with pytest.raises(ValueError, match="do not tell which are bad"):
        indexed(put(good), on_error="skip")
    with pytest.raises(ValueError, match="no effect without indexed"):
        its.read_parquet(put(good), index_dir="index")


@pytest.mark.parametrize("fault", ["damage", "text", "size"])
def test_an_error_comes_at_the_first_position_that_needs_it(put, fault):
    odd = {"text": b"\xff", "size": b"x" * 500}.get(fault, b"40")
    texts = pa.array([odd if i == 40 else b"%d" % i for i in range(64)]).view(pa.string())
    rows = pa.table({"n": range(64), "text": texts})
    pq.write_table(rows, path := put(b""), row_group_size=8, write_page_checksum=True)
    bad, match = {40}, "row 40: a value is invalid" if fault == "text" else "row 40: a record is"
    if fault == "damage":
        chunk = pq.read_metadata(path).row_group(5).column(1)
        flip(path, chunk.dictionary_page_offset + chunk.total_compressed_size - 1)
        bad, match = range(40, 48), "row 40: the file is damaged"
    pipeline = indexed(path, max_record_bytes=100)
    expected = until_error(its.read_parquet(path, max_record_bytes=100), match)
    assert until_error(pipeline, match) == expected and len(expected) == 40
    assert len(until_error(pipeline.batch(16), match)) == 2
    assert numbers_of(pipeline.skip(48)) == list(range(48, 64))
    for seed in range(4):
        order = read(its.range(64).shuffle(seed=seed))
        good = order[: min(map(order.index, bad))]
        assert numbers_of(until_error(pipeline.shuffle(seed=seed), match)) == good


def test_invalid_long_text_is_an_error_of_its_own_row_in_a_shuffled_batch(put):
    texts = pa.array([b"\xff" if i == 40 else b"x" * 500 for i in range(64)]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), path := put(b""))
    found = until_error(indexed(path).shuffle().batch(2), "row 40: a value is invalid")
    assert len(found) == read(its.range(64).shuffle()).index(40) // 2


def test_a_file_that_is_gone_is_an_error_at_its_first_row_in_a_window(table):
    for seed in range(4):
        pipeline = indexed(table).shuffle(block="row_group", window=9, seed=seed)
        order = numbers_of(pipeline)
        (table.parent / "0.parquet").rename(table.parent / ".aside")
        found = numbers_of(until_error(pipeline, "is gone"))
        (table.parent / ".aside").rename(table.parent / "0.parquet")
        assert found == order[: min(map(order.index, range(20)))]


def test_a_row_that_comes_twice_is_a_new_dict(table):
    rows = read(indexed(table).take(3).repeat(20).shuffle())
    assert len(set(map(id, rows))) == 60


def test_batches_are_cut_from_the_columns(table):
    with mock.patch.object(Gathered, "make", side_effect=AssertionError):
        assert len(read(indexed(table).shuffle().batch(25))) == 3


@pytest.mark.parametrize("shape", [lambda p: p, lambda p: p.shard(1, 3), lambda p: p.shuffle()])
def test_a_row_group_is_decoded_once_for_many_groups_of_positions(put, decoded, shape, monkeypatch):
    monkeypatch.setenv("ITERSTATE_READ_AHEAD_MIB", "1")
    path = put(
        formats.parquet([{"a": b"%04d" % i * 1000} for i in range(2000)], row_group_size=1000)
    )
    assert read(shape(indexed(path)))
    assert decoded() == [0, 1]


def test_a_shuffled_window_takes_about_its_own_size(put):
    rng, peak, path = random.Random(0), 0, put(b"")
    rows = pa.table({"a": [rng.randbytes(10_000) for _ in range(200)]})
    with pq.ParquetWriter(path, rows.schema, compression=None) as writer:
        for _ in range(30):
            writer.write_table(rows)
    before = pa.total_allocated_bytes()
    for _ in indexed(path).shuffle(block="row_group", window=15):
        peak = max(peak, pa.total_allocated_bytes() - before)
    assert peak < 1.2 * 15 * rows.nbytes


def test_origins_name_the_file_and_the_row(table, tmp_path):
    data = iter(indexed(table).shuffle().batch(5))
    with contextlib.closing(its.Saver(tmp_path / "run", {"data": data})) as saver:
        batches = [batch["n"] for _, batch in saver.loop(data, every_steps=2, until=4)]
        found = [(one["file"][-9], one["record"]) for one in saver.origins(3, "data")]
    assert found == [(str(n // 20), n % 20) for n in batches[2]]


def test_a_pipeline_can_be_sent_to_a_worker(table):
    pipeline = indexed(table).shuffle()
    with pipeline.iterate() as running:
        next(running)
        assert read(pickle.loads(pickle.dumps(pipeline))) == read(pipeline)
