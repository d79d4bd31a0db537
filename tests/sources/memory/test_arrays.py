import math

import numpy as np
import pytest

import iterstate as its

from ...support import plain, read, restored, state_after


@pytest.mark.parametrize(
    "array",
    [
        np.arange(7),
        np.arange(42.0).reshape(6, 7).T,
        np.arange(14, dtype=">u2").reshape(7, 2),
        np.array(list("abcdefg")),
        np.array([None, *"abcdef"], object),
        np.arange(7).astype("M8[s]"),
        np.zeros((0, 3)),
    ],
    ids=range(7),
)
def test_gathered_rows_equal_stacked_rows(array):
    source = its.from_arrays({"a": array, "t": (array, list(range(len(array))))}).shuffle()
    assert plain(read(source.batch(3))) == plain(read(source.map(lambda row: row).batch(3)))
    assert plain([row["a"] for row in read(source)]) == plain(
        [array[row["t"][1]] for row in read(source)]
    )


def test_rows_are_copies_also_of_a_memmap(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((4, 2)))
    for array in (np.ones((4, 2)), np.load(tmp_path / "a.npy", "r")):
        for row in read(its.from_arrays(array)) + read(its.from_arrays(array).batch(4)):
            assert type(row) is np.ndarray
            row += 1
        assert array.sum() == 8


def test_rows_of_tensors_are_copies_and_batch_like_any_other():
    torch = pytest.importorskip("torch")
    source = its.from_arrays(torch.arange(12).reshape(6, 2)).shuffle()
    assert plain(read(source.batch(4))) == plain(read(source.map(lambda x: x).batch(4)))
    read(source.map(torch.Tensor.zero_))
    assert sum(read(source)).sum() == 66


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (np.arange(9), r"int64\[8\]"),
        (np.arange(8.0), "float64"),
        (np.arange(8)[::-1], "sample of tree"),
    ],
)
def test_other_arrays_are_refused(other, message):
    with pytest.raises(its.MismatchError, match=message):
        restored(its.from_arrays(other), state_after(its.from_arrays(np.arange(8)), 2))


def test_uneven_arrays_and_lists_of_arrays_are_refused():
    with pytest.raises(ValueError, match="one length"):
        its.from_arrays((np.ones(2), np.ones(3)))
    with pytest.raises(TypeError, match=r"tree\['x'\] must be an array"):
        its.from_arrays({"x": [np.ones(2)]})


@pytest.mark.parametrize(
    "values",
    [["good", math.nan], ["a", 1], ["a\0", "b"], [2**63 + 1, -1], [2**64, 5], [2**53 + 1, 0.5]],
    ids=repr,
)
def test_a_list_that_no_dtype_can_hold_keeps_its_values(values):
    assert plain([row["x"] for row in read(its.from_arrays({"x": values}))]) == plain(values)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([2**63 + 1, 5], "u8"), ([1, 2], "i8"), ([1, 2.5, math.nan], "f8"), ([True, False], "?")],
)
def test_a_list_of_numbers_gets_a_dtype_that_holds_them(values, dtype):
    assert plain(read(its.from_arrays(values).batch(3))) == plain([np.array(values, dtype)])


def test_an_array_of_plain_objects_in_another_order_is_refused():
    class Record:
        def __init__(self, x):
            self.x = x

    records = np.array([Record(x) for x in range(5)])
    state = state_after(its.from_arrays(records), 2)
    assert next(restored(its.from_arrays(records), state)).x == 2
    with pytest.raises(its.MismatchError, match="another order"):
        restored(its.from_arrays(records[::-1]), state)


@pytest.mark.parametrize("source", [its.from_arrays, its.from_sequence])
def test_pandas_objects_are_read_by_position_with_their_exact_values(source):
    pd = pytest.importorskip("pandas")
    columns = {
        "n": [1, 2, 3],
        "x": [0.5, 1.5, 2.5],
        "text": ["a", "b", "c"],
        "id": [2**60 + 1, pd.NA, 3],
        "kind": ["u", "v", "u"],
        "tokens": [[1], [2, 3], []],
        "when": list(pd.date_range("2020-01-01", periods=3, tz="UTC")),
    }
    frame = pd.DataFrame(columns, [2, 0, 0], dtype=object)
    frame = frame.astype({"id": "Int64", "kind": "category"}).infer_objects()
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    assert read(source(frame)) == rows and read(source(frame[:0])) == []
    for column in (frame["n"], pd.Index(frame["n"]), frame["n"].astype("Int64").array):
        assert read(source(column)) == [1, 2, 3]
    batch = read(source(frame[["n", "x", "text"]]).batch(2))[0]
    assert plain(batch) == plain({"n": np.arange(1, 3), "x": np.arange(0.5, 2), "text": ["a", "b"]})
    state = state_after(source(frame), 1)
    assert list(restored(source(frame.copy()), state)) == rows[1:]
    with pytest.raises(its.MismatchError):
        restored(source(frame[::-1]), state)
    with pytest.raises(ValueError, match="unique names"):
        source(frame[["n", "n"]])


def test_a_frame_and_a_series_are_paired_by_position():
    pd = pytest.importorskip("pandas")
    pair = pd.DataFrame({"x": [1, 2]}, [1, 0]), pd.Series([3, 4])
    assert read(its.from_arrays(pair)) == [({"x": 1}, 3), ({"x": 2}, 4)]
