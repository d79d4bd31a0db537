"""A mend that changes the order starts the pass again, if `allow` has "stages"."""

import pytest

import iterstate as its
from tests.support import on_ranks, read, restored, state_after, take

DATA = its.range(20)


def noisy(x, rng):
    return x


def again(present, state):
    with pytest.raises(its.MismatchError, match='allow={"stages"}'):
        restored(present, state)
    with pytest.warns(UserWarning, match="the pass starts again"):
        return restored(present, state, allow={"stages"})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (DATA.shuffle(seed=1).map(abs), DATA.shuffle(seed=2)),
        (DATA.shuffle(buffer=5, seed=1), DATA.shuffle(buffer=5, seed=2)),
        (DATA.shuffle(reshuffle=True).skip(3), DATA.shuffle(reshuffle=False).skip(3)),
        (its.mix({"a": DATA, "b": DATA}, seed=1), its.mix({"a": DATA, "b": DATA}, seed=2)),
        (DATA.shuffle().batch(1, collate=sum), DATA.shuffle().shard(1, 2).batch(1, collate=sum)),
        (its.lanes(lambda _: DATA.shuffle(seed=1), 2), its.lanes(lambda _: DATA.shuffle(), 2)),
    ],
)
def test_another_order_starts_from_the_beginning(old, new):
    iterator = again(new, state_after(old, 7))
    head = take(iterator, 3)
    assert head + list(restored(new, iterator.state_dict())) == read(new)


def test_a_repeat_keeps_its_pass_and_a_loader_its_epoch():
    old, new = (its.Loader(DATA.shuffle(seed=seed).repeat(3)) for seed in (1, 2))
    old.set_epoch(4)
    take(old, 27)
    with pytest.warns(UserWarning, match="seed=2.*starts again"):
        new.load_state_dict(old.state_dict(), allow={"stages"})
    assert list(new) == list(DATA.shuffle(seed=2).repeat(3).iterate(4))[20:]


def test_all_ranks_start_again_when_some_have_their_seed_corrected(tmp_path):
    def save(group):
        data = iter(DATA.shuffle(seed=7 + group.rank).shard(group.rank, 2))
        take(data, 4)
        its.Saver(tmp_path, {"data": data}, group=group).save(4)

    def resume(group):
        data = iter(DATA.shuffle(seed=7).shard(group.rank, 2))
        its.Saver(tmp_path, {"data": data}, group=group).restore(allow={"stages"})
        return list(data)

    on_ranks(2, save)
    with pytest.warns(UserWarning, match="starts again"):
        first, second = on_ranks(2, resume)
    assert sorted(first + second) == list(range(20))


def test_seeds_that_differ_after_the_shard_are_no_reason_to_start_again():
    ranks = [DATA.shard(rank, 2).shuffle(seed=rank) for rank in range(2)]
    merged = its.merge_states([state_after(rank, 3) for rank in ranks])
    assert list(restored(ranks[1], merged, allow={"stages"})) == read(ranks[1])[3:]
    with pytest.raises(its.MismatchError, match="another shard|seed"):
        restored(ranks[1], state_after(ranks[0], 3), allow={"stages"})


def test_other_data_still_needs_its_allow():
    with pytest.raises(its.MismatchError, match='allow={"data", "stages"}'):
        restored(its.range(30).shuffle(seed=1), state_after(DATA.shuffle(), 3), allow={"stages"})
