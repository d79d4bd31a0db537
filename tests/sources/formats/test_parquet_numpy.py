"""`format="numpy"`, and batches that are cut from columns."""

import datetime as dt
import itertools
import random
from decimal import Decimal

import numpy as np
import pytest

import iterstate as its
from iterstate.sources.formats.parquet import reader, rows

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

both = pytest.mark.parametrize("indexed", [False, True])


def write(path, columns, group=None):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=group)
    return path


def read(path, indexed=False, **options):
    return its.read_parquet(path, format="numpy", indexed=indexed, **options)


def spelled(value):
    """A form that compares types as well as values, and in which NaN equals itself."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value).__name__, str(value.dtype), value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return {key: spelled(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [spelled(part) for part in value]
    return type(value).__name__, value


def type_of(batch):
    if isinstance(batch, dict):
        return tuple((key, type_of(part)) for key, part in batch.items())
    return (batch.dtype, batch.ndim) if isinstance(batch, np.ndarray) else type(batch)


def as_rows(pipeline):
    return pipeline.map(lambda row: row)


def ints(*values):
    return np.array(values, np.int16)


NAN, DAY = float("nan"), dt.date(2020, 1, 2)
PAIR = pa.struct([("a", pa.int16()), ("b", pa.string())])
# The Arrow type, a value, and what that value and a null give with fill_null=1.
CASES = {
    "int8": (pa.int8(), -3, np.int8(-3), np.int8(1)),
    "uint64": (pa.uint64(), 2**64 - 1, np.uint64(2**64 - 1), np.uint64(1)),
    "bool": (pa.bool_(), False, np.False_, np.True_),
    "float16": (pa.float16(), np.float16(0.5), np.float16(0.5), np.float16(NAN)),
    "float32": (pa.float32(), 0.1, np.float32(0.1), np.float32(NAN)),
    "decimal": (pa.decimal128(9, 2), Decimal("1.10"), Decimal("1.10"), None),
    "date": (pa.date32(), DAY, np.datetime64(DAY), np.datetime64("NaT", "D")),
    "stamp": (pa.timestamp("ns", "Asia/Tokyo"), 7, *np.array([7, "NaT"], "M8[ns]")),
    "duration": (pa.duration("us"), 7, *np.array([7, "NaT"], "m8[us]")),
    "time": (pa.time32("ms"), 7, *np.array([7, "NaT"], "m8[ms]")),
    "text": (pa.string(), "é", "é", None),
    "dictionary": (pa.dictionary(pa.int8(), pa.string()), "a", "a", None),
    "nothing": (pa.null(), None, None, None),
    "list": (pa.list_(pa.int16()), [4, None], ints(4, 1), ints()),
    "large list": (pa.large_list(pa.int16()), [4], ints(4), ints()),
    "pairs": (pa.list_(pa.list_(pa.int16(), 2)), [[4, 5]], ints([4, 5]), ints().reshape(0, 2)),
    "nested": (pa.list_(pa.list_(pa.int16())), [[4], None], [ints(4), ints()], []),
    "texts": (pa.list_(pa.string()), ["a", None], ["a", None], []),
    "struct": (PAIR, (4, "x"), {"a": np.int16(4), "b": "x"}, {"a": np.int16(1), "b": None}),
    "structs": (pa.list_(PAIR), [(4, "x")], [{"a": np.int16(4), "b": "x"}], []),
    "map": (pa.map_(pa.string(), pa.int16()), [("k", None)], [("k", np.int16(1))], []),
}


@both
def test_each_type_gives_its_values_and_one_type_of_batch(tmp_path, indexed):
    is_null = [False] * 16 + [True] * 16 + [False, True] * 9
    columns = {
        name: pa.array([None if null else value for null in is_null], kind)
        for name, (kind, value, *_) in CASES.items()
    }
    table = read(write(tmp_path / "a.parquet", columns, 21), indexed, fill_null=1)
    expected = [{name: case[2 + null] for name, case in CASES.items()} for null in is_null]
    assert spelled(list(table)) == spelled(expected)
    batches = [batch for size in (1, 16) for batch in table.batch(size, pad=0)]
    assert len(set(map(type_of, batches))) == 1
    assert spelled(batches[50:]) == spelled(list(as_rows(table).batch(16, pad=0)))

    # A buffer's state keeps the types, also of lists that are empty.
    buffered = table.shuffle(buffer=20).batch(1)
    first, second = iter(buffered), iter(buffered)
    next(first)
    second.load_state_dict(first.state_dict())
    assert spelled(list(second)) == spelled(list(first))


def test_fixed_size_lists_are_arrays_and_ragged_ones_need_a_pad(tmp_path):
    fixed = pa.array([[[1, None]], [[3, 4]]] * 10, pa.list_(pa.list_(pa.float32(), 2), 1))
    path = write(tmp_path / "a.parquet", {"fixed": fixed, "labels": [[1], [2, 3]] * 10})
    (batch,) = read(path).batch(20, pad=0)
    assert spelled(batch["fixed"]) == spelled(np.float32([[[1, NAN]], [[3, 4]]] * 10))
    assert batch["labels"].tolist() == [[1, -100], [2, 3]] * 10
    with pytest.raises(ValueError, match=r"\['labels'\] has different shapes.*Give pad="):
        list(read(path).batch(20))


@both
@pytest.mark.parametrize("values", [[1, None], [[1], [None]], [{"a": 1}, None]])
def test_a_null_is_an_error_at_its_own_row(tmp_path, indexed, values):
    path = write(tmp_path / "a.parquet", {"x": values[:1] * 40 + values[1:] + values[:1]}, 25)
    for pipeline, good in (read(path, indexed), 40), (read(path, indexed).batch(16), 2):
        iterator = iter(pipeline)
        assert len(list(itertools.islice(iterator, good))) == good
        with pytest.raises(its.DataError, match=r"a\.parquet.*row 40: the column 'x' has a null"):
            next(iterator)
    assert len(list(read(path, on_error="skip"))) == 41


@both
@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (-1, "does not fit the column 'n', which is uint8"),
        (0.5, "does not fit"),
        ({"f": 1e300}, "does not fit the column 'f'"),
        ({"m": 0}, r"names \['m'\]"),
        ({"text": 0}, r"names \['text'\]"),
        (NAN, "cannot be NaN"),
    ],
)
def test_a_bad_fill_is_refused_before_the_first_row(tmp_path, indexed, fill, message):
    columns = {"n": np.uint8([1]), "f": np.float32([1]), "text": ["a"]}
    with pytest.raises(ValueError, match=message):
        next(iter(read(write(tmp_path / "a.parquet", columns), indexed, fill_null=fill)))


def test_only_a_dict_fills_floats_and_only_numpy_takes_a_fill(tmp_path):
    path = write(tmp_path / "a.parquet", {"f": [None, 1.0], "g": [None, 1.0]})
    row = next(iter(read(path, fill_null={"f": 0})))
    assert row["f"] == 0 and np.isnan(row["g"])
    with pytest.raises(ValueError, match="no effect"):
        its.read_parquet(path, fill_null=0)


def test_files_with_other_types_are_refused_also_after_a_restore(tmp_path):
    write(tmp_path / "a.parquet", {"x": np.float32([1]), "text": ["a"]})
    write(tmp_path / "b.parquet", {"x": np.float32([2]), "text": [None]})
    write(tmp_path / "c.parquet", {"x": [0.1], "text": ["c"]})
    message = r"'x' is float64 in .*c\.parquet.* but float32 in .*a\.parquet"
    with pytest.raises(its.DataError, match=message):
        read(tmp_path / "*.parquet", True)
    first, second = (iter(read(tmp_path / "*.parquet")) for _ in range(2))
    assert [next(first)["text"], next(first)["text"]] == ["a", None]
    second.load_state_dict(first.state_dict())
    for iterator in first, second:
        with pytest.raises(its.DataError, match=message):
            next(iterator)


@both
def test_a_folder_key_has_one_type(tmp_path, indexed):
    for folder in "n=1/day=07", "n=__HIVE_DEFAULT_PARTITION__/day=10":
        (tmp_path / folder).mkdir(parents=True)
        write(tmp_path / folder / "a.parquet", {"x": range(10)})
    table = read(tmp_path / "*/*/*.parquet", indexed, columns=["day", "n"], fill_null=-1)
    expected = {"day": ["07"] * 10 + ["10"] * 10, "n": np.repeat([1, -1], 10)}
    assert spelled(list(table.batch(20))) == spelled([expected])


@pytest.mark.parametrize("before", [{}, {"format": "numpy", "fill_null": 0}])
def test_another_format_or_fill_needs_an_allowance(tmp_path, before):
    path = write(tmp_path / "a.parquet", {"x": [1, None]})
    old, new = iter(its.read_parquet(path, **before)), iter(read(path, fill_null=7))
    next(old)
    with pytest.raises(its.MismatchError, match="stages"):
        new.load_state_dict(old.state_dict())
    with pytest.warns(UserWarning, match="saved with (format='python'|fill_null)"):
        new.load_state_dict(old.state_dict(), allow={"stages"})
    assert list(new) == [{"x": 7}]


def test_files_of_other_writers_have_one_type_in_every_batch(data):
    paths = sorted((data / "parquet").glob("*.parquet"))
    assert paths
    for path in paths:
        table, stored = read(path, True, fill_null=0).take(60), pq.read_table(path)[:60]
        batches = [batch for size in (1, 2) for batch in table.batch(size, pad=0)]
        (whole,) = read(path, fill_null=0).take(60).batch(60, pad=0)
        assert set(map(type_of, batches)) == {type_of(whole)}, path
        assert spelled([whole]) == spelled(list(as_rows(table).batch(60, pad=0)))
        for name in stored.column_names:
            if not stored[name].null_count and not stored[name].type.num_fields:
                np.testing.assert_array_equal(whole[name], stored[name].to_numpy())


def random_table(rng, folder, indexed):
    null_rate = rng.choice([0, 0, 0.01])
    for number in range(rng.randint(1, 3)):
        ids = range(1000 * number, 1000 * number + rng.randint(30, 90))
        columns = {
            "id": pa.array([None if rng.random() < null_rate else i for i in ids], pa.int32()),
            "x": pa.array([i / 3 if i % 41 else None for i in ids], pa.float32()),
            "text": [str(i) if i % 5 else None for i in ids],
            "tokens": pa.array([[i] * (i % 4) for i in ids], pa.list_(pa.uint16())),
        }
        write(folder / f"{number}.parquet", columns, rng.randint(7, 30))
    options = rng.choice([{"format": "numpy"}] * 3 + [{"columns": ["id", "text"]}])
    on_error = "raise" if indexed else rng.choice(["raise", "skip"])
    return its.read_parquet(folder / "*.parquet", indexed=indexed, on_error=on_error, **options)


def outcome(iterator):
    out = []
    try:
        for batch in iterator:
            out.append(spelled(batch))
    except its.DataError as error:
        out.append("null" if "the column 'id' has a null" in str(error) else str(error))
    return out


@pytest.mark.parametrize("seed", range(40))
def test_columns_give_the_batches_errors_and_restores_of_single_rows(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(reader, "_PAGE_ROWS", 11)
    rng, indexed = random.Random(seed), seed % 3 > 0
    table = pipeline = random_table(rng, tmp_path, indexed)
    steps = [
        lambda p: p.skip(5),
        lambda p: p.take(170),
        lambda p: p.repeat(3),
        lambda p: its.concat(p, table),
        lambda p: p.shard(1, 2),
    ]
    if indexed:
        steps += [lambda p: p.shuffle(reshuffle=True)]
        if seed % 2:
            pipeline = pipeline.shuffle(block="row_group", window=2, reshuffle=True)
    for step in rng.sample(steps, 3):
        pipeline = step(pipeline)
    if rng.random() < 0.4:
        pipeline = pipeline.shard(0, 2, block=4)
    size, options = rng.choice([3, 16, 37, 100]), rng.choice([{"pad": 9}] * 3 + [{"collate": list}])
    expected = outcome(pipeline.batch(1, collate=lambda one: one[0]).batch(size, **options))
    batches = pipeline.batch(size, **options)
    assert outcome(batches) == expected
    first, second, count = iter(batches), iter(batches), rng.randrange(len(expected))
    list(itertools.islice(first, count))
    second.load_state_dict(first.state_dict())
    assert outcome(second) == expected[count:]


@both
def test_no_row_is_made_across_row_groups_files_and_passes(tmp_path, monkeypatch, indexed):
    for name in "ab":
        write(tmp_path / f"{name}.parquet", {"x": range(200), "y": [[1], []] * 100}, 30)
    monkeypatch.delattr(rows, "_dict_maker")
    table = read(tmp_path / "*.parquet", indexed)
    table = its.concat(table, table).shuffle() if indexed else its.concat(table, table)
    table = table.repeat(3).shard(0, 2, block=400).skip(100).shard(1, 2).take(500)
    assert [len(batch["x"]) for batch in table.batch(250, pad=0)] == [250, 250]


def test_times_with_a_zone_do_not_go_with_times_without(tmp_path):
    for name, zone in {"a": "Europe/Berlin", "b": "UTC", "c": None}.items():
        write(tmp_path / f"{name}.parquet", {"at": pa.array([0], pa.timestamp("us", zone))})
    assert len(read(tmp_path / "[ab].parquet", True)) == 2
    with pytest.raises(its.DataError, match=r"c\.parquet.*but datetime64\[us\] in UTC"):
        read(tmp_path / "*.parquet", True)
