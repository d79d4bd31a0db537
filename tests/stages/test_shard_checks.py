"""Shards accept changed data only where they will go on dividing it."""

import pytest

import iterstate as its

from ..support import (
    on_ranks,
    read,
    restored,
    state_after,
    take,
)


def repeating(length, index):
    return its.from_sequence(list(range(length))).shuffle().repeat().shard(index, 2)


def test_shards_in_different_passes_refuse_new_data():
    states = [state_after(repeating(4, index), count) for index, count in enumerate([1, 3])]
    for state in (states[0], its.merge_states(states)):
        with pytest.raises(its.MismatchError, match="would overlap"):
            restored(repeating(5, 0), state, allow={"data"})
    state = state_after(its.lanes(lambda i: repeating(4, i), 2), 5)
    with pytest.raises(its.MismatchError, match="would overlap"):
        restored(its.lanes(lambda i: repeating(5, i), 2), state, allow={"data"})


@pytest.mark.parametrize("counts", [(1, 2), (0, 0), (3, 3)])
@pytest.mark.filterwarnings("ignore:restored although")
def test_shards_in_one_pass_divide_the_new_data(counts):
    state = its.merge_states([state_after(repeating(4, i), n) for i, n in enumerate(counts)])
    shards = [
        read(repeating(4, i), n) + take(restored(repeating(5, i), state, allow={"data"}), 20)
        for i, n in enumerate(counts)
    ]
    stream = [x for pair in zip(*shards, strict=False) for x in pair][4 * (counts[0] > 2) :]
    assert [sorted(stream[at : at + 5]) for at in range(0, 35, 5)] == [list(range(5))] * 7


@pytest.mark.parametrize("counts", [(1, 2), (1, 3)])
@pytest.mark.filterwarnings("ignore:restored although")
def test_a_saver_compares_the_passes_of_all_shards(tmp_path, counts):
    def job(group):
        old, new = (iter(repeating(length, group.rank)) for length in (4, 5))
        take(old, counts[group.rank])
        its.Saver(tmp_path, {"data": old}, group=group).save(1)
        return its.Saver(tmp_path, {"data": new}, group=group).restore(allow={"data"})

    results = on_ranks(2, job, errors=True)
    assert list(map(type, results)) == [int if counts == (1, 2) else its.MismatchError] * 2


@pytest.mark.parametrize(
    ("make", "counts"),
    [(repeating, (0, 1)), (lambda n, i: its.range(n).shuffle().shard(i, 2).repeat(), (1, 3))],
)
def test_shards_that_would_shuffle_a_pass_differently_refuse_new_data(make, counts):
    state = its.merge_states([state_after(make(4, i), n) for i, n in enumerate(counts)])
    with pytest.raises(its.MismatchError, match="would overlap"):
        restored(make(6, 0), state, allow={"data"})


@pytest.mark.filterwarnings("ignore:restored although")
def test_a_shard_that_is_an_epoch_ahead_takes_the_same_new_order():
    epoch = []
    for index in range(2):
        old, new = (its.Loader(its.range(n).shuffle().shard(index, 2)) for n in (7, 10))
        take(old, 3)
        new.load_state_dict(old.state_dict(), allow={"data"})
        if new.epoch == 0:
            list(new)
        epoch += new
    assert sorted(epoch) == list(range(10))


@pytest.mark.filterwarnings("ignore:restored although")
def test_a_lone_shard_accepts_data_that_only_lengthens_its_stream():
    def joined(first, last):
        return its.concat(its.range(first), its.range(last).repeat(1)).shard(0, 2)

    state = state_after(joined(4, 4), 1)
    assert list(restored(joined(4, 6), state, allow={"data"})) == [2, 0, 2, 4]
    with pytest.raises(its.MismatchError, match="would overlap"):
        restored(joined(5, 4), state, allow={"data"})


@pytest.mark.filterwarnings("ignore:restored although")
@pytest.mark.parametrize("shuffled", [False, True])
def test_lanes_over_grown_data_give_each_record_once_or_refuse(shuffled):
    def lanes(length):
        numbers = its.range(length).shuffle() if shuffled else its.range(length)
        return its.lanes(lambda lane: numbers.shard(lane, 3), 3)

    refused = []
    for taken in range(21):
        try:
            rest = list(restored(lanes(30), state_after(lanes(20), taken), allow={"data"}))
        except its.MismatchError as error:
            assert "at a later checkpoint" in str(error)
            refused.append(taken)
        else:
            assert sorted(read(lanes(20), taken) + rest) == list(range(30)), taken
    assert refused == [1, 2] * shuffled + [19, 20]
