"""`mix` with a size."""

from collections import Counter

import numpy as np
import pytest

import iterstate as its
from iterstate.engine.saved import to_saved

from ..support import assert_exact, read, restored, state_after, take


def documents(name, mean):
    sizes = np.random.default_rng(mean).integers(mean // 2, mean * 3 // 2 + 1, 997).tolist()
    return its.from_sequence([(name, size) for size in sizes]).repeat()


def size(document):
    return document[1]


def mixed(**options):
    return its.mix({"long": documents("long", 3000), "short": documents("short", 30)}, **options)


def totals(elements, until):
    sums = Counter()
    while sums.total() < until:
        name, count = next(elements)
        sums[name] += count
    return sums


def long_share(elements, until=1e6):
    sums = totals(elements, until)
    return sums["long"] / sums.total()


def test_token_shares_follow_the_weights_before_and_after_a_change():
    schedule = [(1e6, {"long": 0.8, "short": 0.2})]
    elements = iter(mixed(weights={"long": 0.3, "short": 0.7}, size=size, schedule=schedule))
    assert long_share(elements) == pytest.approx(0.3, abs=0.01)
    assert long_share(elements) == pytest.approx(0.8, abs=0.01)


def test_changes_that_come_more_often_than_long_documents_keep_the_shares():
    schedule = [(500 * i, {"long": 30 + i % 2, "short": 70}) for i in range(600)]
    share = long_share(iter(mixed(size=size, schedule=schedule)), 300_000)
    assert share == pytest.approx(0.3, abs=0.02)


@pytest.mark.slow
@pytest.mark.soak
def test_many_lanes_have_the_shares_long_before_each_has_had_a_long_document():
    lanes = its.lanes(lambda _: mixed(weights={"long": 1, "short": 9}, size=size), 256)
    elements = iter(lanes)
    for _ in range(3):  # A lane is due one long document in 30,000 tokens, and gives about 4,000.
        assert long_share(elements) == pytest.approx(0.1, abs=0.04)


@pytest.mark.slow
def test_a_short_mix_that_is_repeated_has_the_shares():
    sources = {name: its.from_sequence([(name, n)]) for name, n in [("long", 100), ("short", 10)]}
    short = its.mix({name: source.repeat() for name, source in sources.items()}, size=size).take(6)
    assert long_share(iter(short.repeat()), 100_000) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("failing", ["source", "size"])
def test_an_error_in_an_element_read_ahead_waits_its_turn_and_a_retry_keeps_the_order(failing):
    failures = []

    def check(place, document):
        if place == failing and document == ("long", 101) and failures:
            raise failures.pop()
        return document

    long = its.range(100, 104).map(lambda n: check("source", ("long", n)))
    sources = {"long": long, "short": its.from_sequence([("short", 1)] * 400)}
    pipeline = its.mix(sources, size=lambda document: size(check("size", document)))
    whole, seen = read(pipeline), []
    failures.append(OSError("once"))
    elements = iter(pipeline)
    with pytest.raises(OSError, match="once"):
        seen.extend(elements)
    assert seen.count(("short", 1)) == 100  # They match the long document before the failed one.
    assert [*seen, *restored(pipeline, elements.state_dict())] == [*seen, *elements] == whole


def test_a_source_is_not_read_before_it_has_a_weight_and_keeps_its_place_without_one():
    calls = []
    sources = {"a": its.range(30), "b": its.range(30, 40).map(lambda x: calls.append(x) or x)}
    only_a, both = {"a": 1, "b": 0}, {"a": 1, "b": 1}
    schedule = [(5, both), (10, only_a), (15, both), (20, only_a), (25, both)]
    pipeline = its.mix(sources, weights=only_a, size=lambda _: 1, schedule=schedule)
    assert take(iter(pipeline), 5) == [0, 1, 2, 3, 4] and not calls
    assert assert_exact(lambda: pipeline) == 40
    assert sorted(pipeline) == list(range(40))


@pytest.mark.slow
def test_the_order_depends_on_the_seed_and_gives_every_shard_each_source():
    def make(seed):
        sources = {name: its.from_sequence(name).repeat() for name in "ab"}
        return its.mix(sources, weights={"a": 3, "b": 1}, size=len, seed=seed)

    assert read(make(0), 50) != read(make(1), 50)
    for index in range(4):
        assert 25 < read(make(0).shard(index, 4), 500).count("b") < 250


def test_it_is_exact_with_sizes_of_zero_and_fractions_and_sources_that_end():
    sources = {"a": its.range(5), "b": its.range(10, 40), "c": its.range(0), "d": its.range(50, 60)}
    pipeline = its.mix(sources, size=lambda x: np.float32(x % 3 / 3))
    assert assert_exact(lambda: pipeline) == len(pipeline) == 45
    assert sorted(pipeline) == [*range(5), *range(10, 40), *range(50, 60)]


def test_a_size_that_is_added_or_removed_needs_allow_and_loses_nothing():
    def make(**options):
        return its.mix({"a": its.range(50), "b": its.range(50, 100)}, **options)

    elements = iter(make())
    seen = take(elements, 20)
    for changed in (make(size=abs), make()):
        with pytest.raises(its.MismatchError, match='weighed .*allow={"mix"}'):
            restored(changed, elements.state_dict())
        with pytest.warns(UserWarning, match="now weighs"):
            elements = restored(changed, elements.state_dict(), allow={"mix"})
        seen += take(elements, 20)
    assert sorted([*seen, *elements]) == list(range(100))


def test_a_source_that_joins_late_gets_its_share_from_then_on():
    state = state_after(its.mix({"short": documents("short", 30)}, size=size), 10_000)
    with pytest.warns(UserWarning, match="weights"):
        elements = restored(mixed(size=size), state, allow={"mix"})
    assert long_share(elements, 300_000) == pytest.approx(0.5, abs=0.02)


def test_the_state_counts_what_each_source_gave_even_if_it_was_dropped():
    elements = iter(mixed(size=size))
    seen = take(elements, 300)
    alone = its.mix({"short": documents("short", 30)}, size=size)
    with pytest.warns(UserWarning, match="weights"):
        elements = restored(alone, elements.state_dict(), allow={"mix"})
    seen += take(elements, 10)
    saved = to_saved(elements._snapshot()[2])
    for name, source in zip(saved.state["names"], saved.inputs, strict=True):
        sizes = [count for origin, count in seen if origin == name]
        assert (source.position, saved.state["sizes"][name]) == (len(sizes), sum(sizes))
    assert sorted(saved.state["names"]) == ["long", "short"]


def test_small_integer_sizes_do_not_overflow():
    sources = {name: its.from_sequence(name).repeat() for name in "ab"}
    options = {"weights": {"a": 1, "b": 0}, "schedule": [(600, {"a": 0, "b": 1})]}
    assert read(its.mix(sources, size=lambda _: np.uint8(200), **options), 5) == list("aaabb")


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf"), None, "3", np.ones(2)])
def test_a_bad_size_is_named_with_its_source(bad):
    with pytest.raises(ValueError, match="size must return a number.*web"):
        read(its.mix({"web": its.range(3)}, size=lambda _: bad))


@pytest.mark.slow
def test_an_endless_source_of_empty_elements_is_an_error():
    sources = {"empty": its.from_sequence([""]).repeat(), "full": its.from_sequence("a").repeat()}
    with pytest.raises(ValueError, match="had size 0.*empty"):
        read(its.mix(sources, size=len), 20_000)
