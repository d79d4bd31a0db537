"""The halves of a split by take and skip stay apart, or are refused."""

import shutil

import pytest

import iterstate as its

from ..support import ROOT, restored, state_after


def same(x, rng):
    return x


@pytest.mark.parametrize("buffer", [None, 9])
def test_halves_with_different_orders_are_refused_and_the_advice_keeps_the_run(buffer):
    def fixed(data):
        return data.shuffle(buffer=buffer, seed=4217, reshuffle=False)

    data = its.range(100)
    train = fixed(data.random_map(same)).skip(20)
    state = state_after(train, 5)
    with pytest.raises(its.Error, match="halves overlap.*random_map"):
        list(fixed(data.map(abs)).take(20))
    held_out = list(fixed(data.random_map(same).map(abs)).take(20))
    assert sorted(held_out + list(train)) == list(range(100))
    assert list(restored(train, state)) == list(train.iterate(1))[5:]
    train, val = fixed(data).skip(20).random_map(same), fixed(data.map(abs)).take(20)
    assert sorted([*train, *val]) == list(range(100))


def test_a_split_inside_an_interleave_is_refused_if_its_inputs_change_places():
    def fixed(start):
        return its.range(start, start + 10).shuffle(seed=4218, reshuffle=False)

    starts = its.range(0, 80, 10)
    held_out = list(starts.interleave(lambda x: fixed(x).take(2), cycle=2))
    train = starts.interleave(lambda x: fixed(x).skip(2), cycle=2)
    assert sorted([*held_out, *train.iterate(1)]) == list(range(80))
    with pytest.raises(its.Error, match="Inside an interleave"):
        list(starts.shuffle().interleave(lambda x: fixed(x).skip(2), cycle=2))


def test_a_split_of_a_mix_holds_for_one_epoch_and_is_then_refused():
    def mixed():
        return its.mix({"a": its.range(20), "b": its.range(20, 40)})

    data = mixed()
    loader, val = its.Loader(data.skip(8)), data.take(8)
    assert sorted([*loader, *val]) == list(range(40))
    with pytest.raises(its.Error, match="Split each source"):
        next(iter(loader))
    alone = its.Loader(mixed().skip(8))
    alone.load_state_dict(loader.state_dict())
    assert list(alone) == list(mixed().iterate(1))[8:]


@pytest.mark.parametrize("done", [0, 7])
def test_data_that_grows_under_a_split_is_refused(done):
    old, new = (its.range(n).shuffle(reshuffle=False).skip(8).shuffle() for n in (40, 60))
    with pytest.raises(its.MismatchError, match="move between the halves"):
        restored(new, state_after(old, done), allow={"data"})


def test_a_mix_may_be_evaluated_twice_without_a_warning(recwarn):
    val = its.mix({"a": its.range(5), "b": its.range(5, 9)})
    assert list(val) == list(val) and not recwarn


def test_the_training_halves_of_release_2_go_on(tmp_path):
    shutil.copytree(ROOT / "fixtures/format-2/upgrades/splits", tmp_path / "run")
    data = its.range(30)
    halves = {
        "augmented": data.random_map(same).shuffle(seed=4219, reshuffle=False).skip(5),
        "mixed": its.mix({"a": data, "b": its.range(30, 60)}).skip(5),
    }
    loaders, rest = {name: its.Loader(half) for name, half in halves.items()}, {}
    its.Saver(tmp_path / "run", loaders | {"rest": rest}).restore()
    assert {name: list(loader) for name, loader in loaders.items()} == rest
