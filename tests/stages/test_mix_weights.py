"""`mix` with a schedule."""

import pytest

import iterstate as its

from ..support import assert_exact, read, restored, state_after, take

A, B, BOTH = {"a": 1, "b": 0}, {"a": 0, "b": 1}, {"a": 1, "b": 1}
by_either_unit = pytest.mark.parametrize("size", [None, lambda _: 1], ids=["elements", "size"])


def mixed(weights, *schedule, a=100, b=100, **options):
    sources = {"a": its.range(a).map("a{}".format), "b": its.range(b).map("b{}".format)}
    return its.mix(sources, weights=weights, schedule=schedule, **options)


def names(elements):
    return "".join(element[0] for element in elements)


@by_either_unit
def test_weights_take_over_at_their_start_however_the_mix_is_read(size):
    pipeline = mixed(A, (3, B), (5.0, A), size=size).take(7)
    assert (
        read(pipeline) == read(pipeline.batch(7))[0] == ["a0", "a1", "a2", "b0", "b1", "a3", "a4"]
    )
    assert names(mixed(A, (0, B), size=size).take(2)) == "bb"


def test_the_draws_before_the_first_start_are_those_of_a_plain_mix():
    assert read(mixed(BOTH, (50, B)), 50) == read(mixed(BOTH), 50)


@by_either_unit
def test_it_is_exact_through_changes_and_sources_that_end(size):
    schedule = (4, A), (30, {"a": 1, "b": 3}), (35, B)
    assert assert_exact(lambda: mixed(BOTH, *schedule, a=9, b=30, size=size).repeat(2)) == 78


@by_either_unit
def test_the_next_entry_takes_over_early_if_the_sources_in_use_have_ended(size):
    pipeline = mixed(A, (50, BOTH), a=2, b=3, size=size)
    assert names(pipeline) == "aabbb" and len(pipeline) == 5
    with pytest.raises(its.MismatchError, match="passed an entry"):
        restored(mixed(A, (50, B), a=2, b=3, size=size), state_after(pipeline, 3))
    with pytest.warns(UserWarning, match="ended before its schedule's entry for 50"):
        assert names(mixed(A, (50, B), a=2, stop="first", size=size)) == "aa"


def test_the_length_is_unknown_if_a_source_may_be_left_unfinished():
    with pytest.raises(TypeError):
        len(mixed(BOTH, (5, B)))
    sources = {"a": its.range(1).repeat(), "b": its.range(2)}
    ends = its.mix(sources, weights=A, schedule=[(3, B)])
    assert read(ends.cache()) == [0, 0, 0, 0, 1]  # A cache would warn of an endless pipeline.


def test_each_pass_and_epoch_counts_from_the_start():
    pipeline = mixed(A, (2, B), b=2)
    loader = its.Loader(pipeline)
    assert names(pipeline.repeat(2)) == names([*loader, *loader]) == "aabbaabb"
    with pytest.warns(UserWarning, match="repeat the sources and not the mix"):
        read(mixed(BOTH, (300, B)).repeat(2))


@by_either_unit
@pytest.mark.parametrize("start", [0, 1, 10, 12])
def test_in_lanes_the_start_counts_over_all_of_them(start, size):
    def lane(_):
        return mixed(A, (start, B), size=size)

    expected = "a" * start + "b" * (24 - start)
    assert names(read(its.lanes(lane, 4), 24)) == expected
    assert names(read(its.lanes(lane, 4, rank=1, world_size=2), 12)) == expected[1::2]
    assert names(read(its.lanes(lambda _: its.lanes(lane, 3), 2), 24)) == expected
    assert names(read(its.lanes(lambda i: lane(i).shard(i, 4), 4), 24)) == expected
    assert names(read(its.lanes(lambda i: its.lanes(lane, 3).shard(i, 2), 2), 24)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_lanes_in_workers_are_exact_and_take_a_change_that_they_have_read_past(executor):
    def make(start, **speed):
        return its.lanes(lambda _: mixed(BOTH, (start, B), b=20, size=len), 3, **speed)

    whole = read(make(50))
    with iter(make(50, workers=2, executor=executor)) as elements:
        states = [elements.state_dict() for _ in elements]
    for position, state in enumerate(states, 1):
        assert list(restored(make(50), state)) == whole[position:]
    with restored(make(70, workers=2, executor=executor), states[5]) as elements:
        assert list(elements) == read(make(70))[6:] != whole[6:]


def test_lanes_keep_their_shares_at_another_world_size():
    def make(*rank):
        options = dict(zip(["rank", "world_size"], rank, strict=False))
        return its.lanes(lambda _: mixed(BOTH, (41, B), size=len), 4, **options)

    state = its.merge_states([state_after(make(rank, 2), 3) for rank in range(2)])
    assert take(restored(make(), state), 40) == read(make(), 46)[6:]


@by_either_unit
@pytest.mark.parametrize("before", [[], [(10, A)], [(20, B), (30, A)]])
@pytest.mark.parametrize("after", [[], [(10, B)], [(15, A), (25, BOTH)]])
def test_entries_that_were_not_reached_may_change(before, after, size):
    state = state_after(mixed(BOTH, *before, size=size), 10)
    changed = mixed(BOTH, *after, size=size)
    assert take(restored(changed, state), 30) == read(changed, 40)[10:]


@by_either_unit
@pytest.mark.parametrize(
    ("after", "rest"),
    [([], "aaa"), ([(6, B)], "bbb"), ([(11, B)], "abb"), ([(5, B), (9, A)], "aaa")],
)
def test_entries_that_were_reached_need_allow(after, rest, size):
    state, changed = state_after(mixed(A, (5, B), size=size), 10), mixed(A, *after, size=size)
    with pytest.raises(its.MismatchError, match='schedule=.*allow={"mix"}'):
        restored(changed, state)
    with pytest.warns(UserWarning, match="passed an entry"):
        elements = restored(changed, state, allow={"mix"})
    assert names(take(restored(changed, elements.state_dict()), 3)) == rest


def test_a_change_is_refused_where_the_past_is_read_again():
    def make(start):
        return mixed(A, (start, B)).shuffle(buffer=8, save="replay")

    with pytest.raises(its.MismatchError, match="read it again"):
        restored(make(4), state_after(make(50), 2))


def test_a_disk_cache_tells_counts_of_lanes_apart(tmp_path):
    def make(count):
        return its.lanes(lambda _: mixed(A, (4, B), b=4).cache(tmp_path), count)

    assert [names(make(count)).count("a") for count in (1, 2)] == [4, 4]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({5: B}, "list of .start, weights."),
        ((5, B), "list of .start, weights."),
        (5, "list of .start, weights."),
        ([(0.5, B)], "must be an integer"),
        ([(-1, B)], "at least 0"),
        ([(5, B), (5, A)], "must rise"),
        ([(5, {"a": 1})], "entry for 5, weights has the names"),
        ([(5, {"a": 0, "b": 0})], "entry for 5, at least one"),
    ],
)
def test_a_bad_schedule_is_named(schedule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        its.mix({"a": its.range(1), "b": its.range(1)}, schedule=schedule)
