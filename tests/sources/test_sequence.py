import collections

import pytest

import iterstate as its

from ..support import assert_exact, read


def test_a_sequence_hands_out_copies_of_all_containers():
    def make():
        return [
            {
                "s": {1},
                "b": bytearray(1),
                "d": collections.deque([[1]]),
                "o": collections.OrderedDict(k=[1]),
            }
        ]

    items = make()
    (item,) = read(its.from_sequence(items))
    for part in (item["s"], item["b"], item["d"][0], item["o"]["k"]):
        part.clear()
    assert items == make()


def test_getitems_is_used_and_an_error_is_located():
    class Table(list):
        def __getitems__(self, indices):
            return [len(indices)] * min(len(indices), 3)

    assert read(its.from_sequence(Table(range(5))).batch(3, collate=list)) == [[3, 3, 3], [2, 2]]
    with pytest.raises(TypeError, match="one item for each"):
        read(its.from_sequence(Table(range(5))).batch(4))
    with pytest.raises(KeyError) as caught:
        read(its.from_sequence({0: "a", 2: "c"}).batch(2))
    assert caught.value.__notes__ == ["in stage 1, from_sequence, at position 1"]


def test_a_stream_or_a_dict_of_columns_is_refused_with_the_source_to_use():
    with pytest.raises(TypeError, match="from_iterable"):
        its.from_sequence(iter([]))
    with pytest.raises(TypeError, match="from_arrays"):
        its.from_sequence({"x": [1]})


def test_pandas_and_arrow_tables_are_read_by_position():
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    frame = pd.DataFrame({"path": list("abc"), "n": [2**60 + 1, 2, 3], "w": 0.5}, index=[2, 0, 1])
    rows = frame.to_dict("records")
    assert read(its.from_sequence(frame["path"])) == ["a", "b", "c"]
    assert read(its.from_sequence(frame["path"][1:])) == ["b", "c"]
    assert read(its.from_sequence(frame)) == rows
    assert read(its.from_sequence(pa.Table.from_pylist(rows))) == rows
    assert read(its.from_sequence(pd.DataFrame([[1, 2], [3, 4]]))) == [{0: 1, 1: 2}, {0: 3, 1: 4}]
    assert_exact(lambda: its.from_sequence(frame).shuffle())
    with pytest.raises(ValueError, match="unique names"):
        its.from_sequence(frame[["n", "n"]])
