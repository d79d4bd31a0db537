import collections
import random

import numpy as np
import pytest

import iterstate as its

from ...support import assert_exact, read, restored, state_after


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


class Augmented:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index, random.random(), np.random.random()


@pytest.mark.parametrize(
    "rest",
    [
        lambda p: p,
        lambda p: p.shuffle().shard(1, 2).repeat(2),
        lambda p: p.repeat(2).shuffle(),
        lambda p: p.shuffle(buffer=3, save="replay").map(tuple, workers=1),
    ],
)
def test_a_global_seed_gives_the_draws_of_a_map_and_resumes(rest):
    def make():
        return rest(its.from_sequence(Augmented(), global_seed=4))

    mapped = rest(its.range(6).map(Augmented().__getitem__, global_seed=4))
    before = random.getstate()
    drawn = [x for epoch in (0, 1) for x in make().iterate(epoch)]
    assert drawn == [x for epoch in (0, 1) for x in mapped.iterate(epoch)]
    assert len({x[1] for x in drawn}) == len(drawn) and random.getstate() == before
    assert_exact(make)


def test_seeded_items_do_not_depend_on_the_world_size_and_refuse_another_seed_or_a_thread():
    def seeded(seed=0):
        return its.from_sequence(Augmented(), global_seed=seed).shuffle()

    state = its.merge_states([state_after(seeded().shard(i, 2), 1) for i in range(2)])
    assert list(restored(seeded().shard(0, 1), state)) == read(seeded())[2:]
    with pytest.raises(its.MismatchError, match="global_seed=0"):
        restored(seeded(1), state_after(seeded(), 1))
    with pytest.raises(ValueError, match="global_seed"):
        seeded().prefetch(1)
    with pytest.raises(ValueError, match="background thread"):
        read(its.range(1).interleave(lambda _: seeded(), cycle=1).prefetch(1))
