"""What a restore, a cache and a replay do about a function that has changed."""

import argparse
import functools
import random
import warnings

import numpy as np
import pytest

import iterstate as its
from iterstate.checkpoint.folder.catalog import Catalog, read_manifest
from iterstate.checkpoint.folder.manifest import decode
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


@pytest.mark.parametrize(
    "rest",
    [
        lambda p: p.shuffle(buffer=9, save="replay"),
        lambda p: p.shuffle(buffer=9).cache(),
        lambda p: p.cache().filter(bool),
        lambda p: p.filter(bool),
    ],
)
def test_another_value_in_a_map_only_warns(rest):
    def make(offset):
        return rest(SOURCE.map(lambda x: x + offset))

    with pytest.warns(UserWarning, match="another value of offset"):
        assert list(restored(make(2), state_after(make(1), 5))) == read(make(2))[5:]


@pytest.mark.parametrize(
    "rereads", [lambda p: p.cache(), lambda p: p.shuffle(buffer=9, save="replay")]
)
@pytest.mark.parametrize("looks", [lambda p: p.filter(len), lambda p: p.pack(8)])
def test_another_value_in_a_map_is_refused_if_it_shifts_what_is_read_again(looks, rereads):
    def make(k, folder="/runs/1"):
        return rereads(looks(SOURCE.map(lambda x: [len(folder)] * (x % k))))

    state = state_after(make(2), 5)
    with pytest.raises(its.MismatchError, match="another value of k.*reads the past again"):
        restored(make(3), state)
    with pytest.warns(UserWarning, match="another value of folder"):
        restored(make(2, "/runs/2"), state)


def test_a_disk_cache_notices_another_past_behind_an_unseen_value(tmp_path):
    def make(least, run):
        args = argparse.Namespace(least=least, run=run)
        get_args = functools.cache(lambda: args)
        records = SOURCE.filter(lambda x: x % 50 >= get_args().least)
        return records.map(lambda x: (x, f"/runs/{run}")).cache(tmp_path)

    state = state_after(make(10, "a"), 5)
    with pytest.warns(UserWarning, match="another value of run"):
        assert list(restored(make(10, "b"), state)) == read(make(10, "b"))[5:]
    for saved in (state, restored(make(10, "a"), state).state_dict()):
        with pytest.raises(its.MismatchError, match="Another element now stands at position 4"):
            restored(make(30, "a"), saved)
    with pytest.warns(UserWarning, match="gives other results"):
        state = restored(make(30, "a"), state, allow={"functions"}).state_dict()
    assert list(restored(make(30, "a"), state)) == read(make(30, "a"))[5:]


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_value_that_changes_after_a_peek_spoils_no_cache(tmp_path, goes_on):
    args = argparse.Namespace(least=10)

    def make():
        return SOURCE.filter(lambda x: x % 50 >= args.least)

    cached = make().cache(tmp_path)
    next(peek := iter(cached))
    args.least = 30
    list(peek) if goes_on else peek.close()
    assert read(cached) == read(make())
    args.least = 10
    assert read(make().cache(tmp_path)) == read(make())


def test_a_function_that_remembers_what_it_has_seen_gets_a_warning():
    seen, told, memo, counts = set(), set(), {}, {"calls": 0}

    def is_new(x):
        if x in seen:
            return False
        seen.add(x)
        return True

    def is_odd(x):
        counts["calls"] += 1
        if x not in told:
            told.add(x)
        if x in memo:
            return memo[x]
        return memo.setdefault(x, x % 2)

    with pytest.warns(UserWarning, match="is_new fills seen.*scan"):
        SOURCE.filter(is_new)
    with warnings.catch_warnings(action="error"):
        SOURCE.filter(is_odd)


def test_an_added_or_removed_cache_is_called_so():
    without, cached = (p.map(gpt2).shuffle(buffer=9) for p in (SOURCE, SOURCE.map(gpt2).cache()))
    with pytest.raises(its.MismatchError, match="stage 3, cache, was added"):
        restored(cached, state_after(without, 3))
    with pytest.raises(its.MismatchError, match="cache was saved, which was removed"):
        restored(without, state_after(cached, 3))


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
