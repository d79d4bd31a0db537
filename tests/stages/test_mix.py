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
