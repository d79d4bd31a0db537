import warnings

import pytest

import iterstate as its
from iterstate.engine import Plan
from tests.support import read, restored, state_after, take

SOURCE = its.range(40)


def draw(x, rng):
    return x, int(rng.integers(1 << 30))


def is_odd(x):
    return x % 2


def changed(present, state, allow=("stages",)):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return restored(present, state, allow=allow), [str(one.message) for one in caught]


def test_equal_settings_decide_which_of_two_like_stages_was_removed():
    iterator, (warning,) = changed(SOURCE.batch(4), state_after(SOURCE.batch(4).batch(2), 1))
    assert "batch, was followed by a batch, which was removed" in warning
    assert next(iterator).tolist() == [8, 9, 10, 11]


def test_an_added_random_map_draws_as_if_it_had_always_been_there():
    for before in (SOURCE, SOURCE.shard(1, 2), SOURCE.filter(is_odd)):
        iterator, _ = changed(before.random_map(draw), state_after(before, 5))
        assert list(iterator) == read(before.random_map(draw))[5:]


def test_a_changed_seed_is_not_taken_for_a_removal_and_an_addition():
    state = state_after(SOURCE.random_map(draw, seed=1), 3)
    with pytest.raises(its.MismatchError, match="Set seed=1"):
        restored(SOURCE.random_map(draw, seed=2), state)
    iterator, (warning,) = changed(SOURCE.random_map(draw, seed=2), state)
    assert "seed=2" in warning and list(iterator) == read(SOURCE.random_map(draw, seed=2))[3:]


def test_functions_decide_which_of_several_maps_was_added():
    state = state_after(SOURCE.map(abs).map(int), 3)
    _, (warning,) = changed(SOURCE.map(abs).map(float).map(int), state)
    assert "stage 3, map, was added" in warning


@pytest.mark.slow
def test_a_map_may_be_added_anywhere_in_a_long_chain():
    def chain(added_at):
        pipeline = SOURCE
        for at in range(100):
            pipeline = (pipeline.map(float) if at == added_at else pipeline).map(int)
        return pipeline

    for at in (0, 50):
        iterator, (warning,) = changed(chain(at), state_after(chain(None), 3))
        assert f"stage {at + 2}, map, was added" in warning and next(iterator) == 3


def test_stages_without_draws_may_change_places():
    state = state_after(SOURCE.map(abs).filter(is_odd), 3)
    iterator, notes = changed(SOURCE.filter(is_odd).map(abs), state)
    assert (take(iterator, 2), len(notes)) == ([7, 9], 2)


def test_matchings_that_would_differ_are_refused_and_two_steps_work():
    def keep(x, rng):
        return x

    state = state_after(SOURCE.random_map(keep).filter(is_odd), 3)
    with pytest.raises(its.MismatchError, match="several ways.*two steps"):
        changed(SOURCE.filter(is_odd).random_map(keep), state)
    halfway, _ = changed(SOURCE.filter(is_odd), state)
    iterator, _ = changed(SOURCE.filter(is_odd).random_map(keep), halfway.state_dict())
    assert next(iterator) == 7


@pytest.mark.parametrize("name", ["a", "z"])
def test_a_pipeline_goes_on_as_the_source_of_a_mix_that_has_its_data(name):
    old, new = SOURCE.shuffle().map(abs), its.range(100, 120).shuffle().map(abs)
    present = its.mix({name: old.filter(lambda _: True), "m": new}).batch(2, collate=list)
    iterator, _ = changed(present, state_after(old.batch(2), 5), ("stages", "mix"))
    rest = [x for batch in iterator for x in batch]
    assert [x for x in rest if x < 100] == read(old)[10:]
    assert [x for x in rest if x >= 100] == read(new)


def test_a_mix_can_become_the_source_of_another():
    old = its.mix({"a": SOURCE, "b": its.range(50, 60)})
    present = its.mix({"old": old, "new": its.range(100, 110)}, size=lambda _: 1)
    iterator, _ = changed(present, state_after(old, 20), ("stages", "mix"))
    assert sorted([*read(old, 20), *iterator]) == [*range(40), *range(50, 60), *range(100, 110)]


def test_sources_that_fit_alike_are_refused():
    present = its.mix({"a": SOURCE.map(abs), "b": SOURCE.map(abs)})
    with pytest.raises(its.MismatchError, match=r"any of the inputs \['a', 'b'\].*two steps"):
        changed(present, state_after(SOURCE.map(abs), 3), ("stages", "mix"))


class Doubled(its.Stage):
    one_to_one = True

    def read(self, n):
        return [2 * x for x in self.upstream.read(n)]


class OptionalDoubled(Doubled):
    @classmethod
    def plan(cls, upstream):
        return Plan(optional=True)


def test_a_users_stage_comes_and_goes_only_if_it_says_that_it_may():
    iterator, _ = changed(SOURCE.apply(OptionalDoubled), state_after(SOURCE, 3))
    assert next(iterator) == 6
    assert next(changed(SOURCE, iterator.state_dict())[0]) == 4
    for saved, present in [(SOURCE, SOURCE.apply(Doubled)), (SOURCE.apply(Doubled), SOURCE)]:
        with pytest.raises(
            its.MismatchError, match="was (added|removed).* Put the saved stages back"
        ):
            changed(present, state_after(saved, 3))
