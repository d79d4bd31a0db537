from collections import Counter

import pytest

import iterstate as its

from ..support import (
    assert_exact,
    read,
    restored,
    state_after,
    take,
)
from .helpers import TEN


def tagged(name, n=1000):
    return its.range(n).map(lambda i: (name, i))


def mixed(**weights):
    return its.mix({name: tagged(name) for name in weights}, weights=weights)


def test_mix_follows_its_weights_and_its_stop():
    assert 660 < Counter(name for name, _ in read(mixed(a=0.7, b=0.3, c=0), 1000))["a"] < 740
    assert read(mixed(a=0.7, b=0.3)) == read(mixed(b=3, a=7))
    assert len(mixed(a=1, b=9, c=0)) == len(read(mixed(a=1, b=9, c=0))) == 2000
    first = read(its.mix({"a": tagged("a", 5), "b": tagged("b")}, stop="first"))
    assert ("a", 4) in first and len(first) < 30


def test_a_mix_is_exact_after_one_of_its_sources_has_ended():
    assert_exact(lambda: its.mix({"a": tagged("a", 2), "b": tagged("b", 20), "c": tagged("c", 20)}))


def test_a_changed_mix_goes_on_from_each_source():
    iterator = iter(mixed(a=1, b=1))
    seen = take(iterator, 20)
    with pytest.raises(its.MismatchError, match='weights=.*allow={"mix"}'):
        restored(mixed(a=2, b=1), iterator.state_dict(), allow={"data"})
    for weights in ({"a": 2, "b": 1}, {"a": 1, "c": 1}, {"c": 1}, {"a": 1, "b": 1, "c": 1}):
        with pytest.warns(UserWarning, match="weights="):
            iterator = restored(mixed(**weights), iterator.state_dict(), allow={"mix"})
        seen += take(iterator, 20)
    seen += iterator
    for name in "abc":
        assert [i for source, i in seen if source == name] == list(range(1000))


@pytest.mark.parametrize(
    "rereads", [lambda p: p.shuffle(buffer=4, save="replay"), lambda p: p.cache()]
)
def test_allow_is_refused_where_the_past_is_read_again(rereads):
    with pytest.raises(its.MismatchError, match="read it again"):
        restored(rereads(mixed(a=2, b=1)), state_after(rereads(mixed(a=1, b=1)), 9), allow={"mix"})
    with pytest.raises(its.MismatchError, match="read it again"):
        restored(rereads(its.range(11)), state_after(rereads(TEN), 2), allow={"data"})


def test_a_new_source_in_a_mix_leaves_later_draws_alone():
    def make(**more):
        return its.mix({"a": its.range(1), **more}).interleave(lambda _: TEN.shuffle(), cycle=1)

    with pytest.warns(UserWarning, match="weights"):
        rest = take(restored(make(b=TEN.shuffle()), state_after(make(), 5), allow={"mix"}), 5)
    assert rest == read(make())[5:]


def test_a_repeated_source_that_is_known_to_be_empty_is_refused_when_the_lanes_are_built(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text("1\n")

    def lane(i):
        few = its.files(f"{tmp_path}/*.jsonl").shard(i, 8).interleave(its.read_jsonl, cycle=1)
        return its.mix({"few": few.repeat(), "many": TEN.repeat()}, weights={"few": 3, "many": 7})

    with pytest.raises(ValueError, match=r'"few" .* is empty.* shard its records'):
        its.lanes(lane, 8)


@pytest.mark.parametrize(
    "options",
    [{}, {"size": lambda _: 1}, {"stop": "first"}, {"schedule": [(5, {"a": 1, "b": 1})]}],
)
def test_a_repeated_source_that_proves_empty_is_an_error_once_it_has_a_weight(options):
    sources = {"a": TEN.repeat(), "b": TEN.filter(lambda x: x > 10).repeat().map(abs)}
    weights = {"a": 1, "b": 0 if "schedule" in options else 1}
    with iter(its.mix(sources, weights=weights, **options)) as iterator:
        for _ in range(2):
            with pytest.raises(ValueError, match=r'"b" .* is empty'):
                take(iterator, 100)


def test_an_empty_source_is_accepted_if_it_has_no_weight_or_is_not_repeated():
    assert read(its.mix({"a": TEN, "b": its.range(0).repeat()}, weights={"a": 1, "b": 0})) == [*TEN]
    assert read(its.mix({"a": TEN, "b": its.range(0)})) == [*TEN]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [None, lambda _: 1])
def test_a_weighted_mix_warns_once_of_a_source_that_runs_dry(size):
    sources, weights = {"a": tagged("a", 20), "b": tagged("b", 100)}, {"a": 7, "b": 3}
    with pytest.warns(UserWarning, match='source "a" .* has run dry') as caught:
        assert len(read(its.mix(sources, weights=weights, size=size).repeat(2))) == 240
    assert len(caught) == 1
    assert len(read(its.mix(sources, size=size))) == 120
    assert len(read(its.mix(sources, weights=weights, size=size, stop="first"))) < 120
