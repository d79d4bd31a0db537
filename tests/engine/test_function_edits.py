"""What a restore, a cache and a replay do about a function that has changed."""

import random
import warnings

import numpy as np
import pytest

import iterstate as its
from iterstate.checkpoint.catalog import Catalog, read_manifest
from iterstate.checkpoint.manifest import decode
from iterstate.store.storage import open_store
from tests.support import on_ranks, read, restored, state_after, take

SOURCE = its.range(200)


def at_least(least):
    return lambda n: n % 50 >= least


def gpt2(x):
    return x + 1


def llama(x):
    return x + 2


def test_an_edited_filter_is_refused_before_shards_that_stood_apart(tmp_path):
    def run(least, until, allow=()):
        def job(group):
            documents = SOURCE.filter(at_least(least)).shard(group.rank, 2)
            rows = iter(documents.map(lambda n: [n] * (1 + 6 * (n % 2))).pack(32))
            with its.Saver(tmp_path, {"rows": rows}, group=group) as saver:
                saver.restore(allow=allow)
                take(rows, 2)
                saver.save(until)

        on_ranks(2, job)

    run(10, 1)
    for allow in ((), {"stages"}):
        with pytest.raises(its.MismatchError, match='value of least.*overlap.*allow={"functions"'):
            run(30, 2, allow)
    run(10, 2)


@pytest.mark.parametrize(
    "rest",
    [
        lambda p: p.shuffle(buffer=20, save="replay"),
        lambda p: p.cache(),
        lambda p: its.zip(p, SOURCE),
        lambda p: p.shard(0, 2).shuffle(buffer=9),
    ],
)
@pytest.mark.parametrize("is_inside", [False, True])
def test_an_edit_is_refused_where_a_new_stage_would_be(rest, is_inside):
    def make(fn):
        inner = SOURCE.filter(fn)
        return rest(its.range(3).interleave(lambda _: inner, cycle=2) if is_inside else inner)

    state = state_after(make(at_least(10)), 5)
    assert list(restored(make(at_least(10)), state)) == read(make(at_least(10)))[5:]
    for fn in (at_least(30), lambda n: not n % 50 < 10):
        with pytest.raises(its.MismatchError, match='allow={"functions"}, but only if'):
            restored(make(fn), state)
    with pytest.warns(UserWarning, match="filter.* has a function that was edited"):
        assert list(restored(make(fn), state, allow={"functions"})) == read(make(fn))[5:]


def test_an_edit_needs_no_allow_where_a_new_stage_could_be_accepted(tmp_path):
    def run(fn, until):
        data = iter(SOURCE.map(fn).shuffle(buffer=4))
        return [x for _, x in its.Saver(tmp_path, {"data": data}).loop(data, until=until)]

    run(gpt2, 5)
    with pytest.warns(UserWarning, match="had the function gpt2 and now has llama; 3 elements"):
        run(llama, 10)
    run(llama, 15)
    store = open_store(tmp_path)
    (event,) = decode(read_manifest(store, Catalog(store).steps[-1]), 15).history
    assert (event["step"], "now has llama" in event["text"]) == (5, True)


def test_another_value_in_a_map_only_warns():
    def make(offset):
        return SOURCE.map(lambda x: x + offset).shuffle(buffer=9, save="replay")

    with pytest.warns(UserWarning, match="another value of offset"):
        assert list(restored(make(2), state_after(make(1), 5))) == read(make(2))[5:]


@pytest.mark.parametrize(
    "make",
    [
        lambda k: SOURCE.flat_map(lambda x: [x] * k),
        lambda k: SOURCE.bucket(lambda x: x % k, [1], [3, 3]),
    ],
)
def test_a_stage_that_cannot_be_added_accepts_no_other_function(make):
    with pytest.raises(its.MismatchError, match="another value of k"):
        restored(make(3), state_after(make(2), 3))


def test_a_function_that_returns_a_pipeline_is_compared_by_its_stages():
    for rest in (lambda p: p, lambda p: p.shuffle(buffer=9, save="replay")):
        old = rest(its.range(5).interleave(lambda n: its.range(n + 9).map(gpt2), cycle=2))
        new = rest(its.range(5).interleave(lambda k: its.range(9 + k).map(gpt2), cycle=2))
        assert list(restored(new, state_after(old, 3))) == read(old)[3:]


def test_values_are_compared_only_with_the_same_ranks_at_the_same_world_size(tmp_path):
    def job(group):
        rank, size = group.rank, group.world_size
        keep = lambda x: x >= 0 * rank * size  # noqa: E731
        items = {
            "shard": iter(SOURCE.filter(keep).shard(rank, size)),
            "lanes": iter(its.lanes(lambda _: SOURCE.filter(keep), 4, rank=rank, world_size=size)),
            "whole": iter(SOURCE.filter(keep).shuffle(buffer=9, save="replay")),
        }
        with its.Saver(tmp_path, items, group=group, replicated=["whole"]) as saver:
            step = saver.restore() or 0
            found = {name: next(item) for name, item in items.items()}
            saver.save(step + 1)
        return found["shard"]

    assert [on_ranks(size, job) for size in (2, 2, 1, 4)] == [[0, 1], [2, 3], [4], [5, 6, 7, 8]]


def test_each_function_has_its_own_cache(tmp_path):
    class Members:
        def __init__(self, *members):
            self.members = members

    def is_in(group):
        return lambda x: x in vars(group)["members"]

    for fn in (at_least(10), at_least(30), bool, is_in(Members(1)), is_in(Members(2))):
        assert read(SOURCE.filter(fn).cache(tmp_path)) == read(SOURCE.filter(fn))


def test_a_cache_goes_by_the_values_that_its_function_runs_with(tmp_path):
    late = [SOURCE.filter(lambda x: x % 2 == k).cache(tmp_path) for k in (0, 1)]  # noqa: B023
    assert read(late[0])[0] == 1
    k = 0
    assert read(SOURCE.filter(lambda x: x % 2 == k).cache(tmp_path))[0] == 0


def test_ranks_that_shard_inside_an_interleave_have_their_own_caches(tmp_path):
    def rank():
        return int((tmp_path / "rank").read_text())

    for number in (0, 1):
        (tmp_path / "rank").write_text(str(number))
        records = its.range(2).interleave(lambda _: its.range(4).shard(rank(), 2), cycle=2)
        assert read(records.cache(tmp_path / "cache")) == read(records)


def run_and_replay(folder, fn, other=None):
    data = iter(SOURCE.map(fn))
    given = dict(its.Saver(folder, {"data": data}).loop(data, every_steps=5, until=10))
    with warnings.catch_warnings(action="error"):
        return given[7], its.Saver(folder, {"data": iter(SOURCE.map(other or fn))}).replay(
            7, "data"
        )


@pytest.mark.parametrize(("old", "new"), [(gpt2, llama), (at_least(1), at_least(9))])
def test_replay_refuses_another_function_or_value(tmp_path, old, new):
    with pytest.raises(its.MismatchError, match="cannot be replayed.*function"):
        run_and_replay(tmp_path, old, new)


@pytest.mark.parametrize(
    "fn", [lambda x: x + (random.random() < 1e-9), lambda x: np.random.default_rng().random()]
)
def test_replay_refuses_a_random_function(tmp_path, fn):
    with pytest.raises(ValueError, match="cannot be replayed.*draws at random"):
        run_and_replay(tmp_path, fn)


def test_replay_accepts_a_function_that_seeds_itself(tmp_path):
    given, replayed = run_and_replay(tmp_path, lambda x: random.seed(x) or random.random())
    assert given == replayed
