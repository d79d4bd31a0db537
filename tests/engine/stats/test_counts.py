"""The `sources` of a mix in `stats()`. Each element is the name of its source."""

import json
from collections import Counter

import pytest

import iterstate as its

from ... import frozen
from ...support import restored, state_after, take


def source(name, count=7):
    return its.from_sequence([name] * count)


def mixed(names=("a", "bb"), **options):
    return its.mix({name: source(name) for name in names}, **options)


def sources(reader):
    (found,) = [
        row["sources"] for row in json.loads(json.dumps(reader.stats())) if "sources" in row
    ]
    return found


def counts(reader):
    return Counter({name: one["elements"] for name, one in sources(reader).items()})


SHAPES = {
    "plain": lambda: mixed(),
    "sized": lambda: mixed(size=len),
    "scheduled": lambda: mixed(schedule=[(4, {"a": 3, "bb": 1})]),
    "repeats": lambda: mixed(stop="first").repeat(2).repeat(2),
    "lanes": lambda: its.lanes(lambda _: mixed().repeat(2), 2),
    "lanes on threads": lambda: its.lanes(lambda _: mixed(size=len), 2, workers=2).repeat(2),
    "read ahead": lambda: mixed().repeat(2).map(str, workers=2).prefetch(5),
    "interleaved": lambda: its.range(3).interleave(lambda _: mixed(), cycle=2),
    "replayed": lambda: mixed().repeat(2).shuffle(buffer=1, save="replay").repeat(2),
    "concatenated": lambda: its.concat(its.range(0), mixed().repeat(2)),
}


@pytest.mark.slow_except("plain")
@pytest.mark.parametrize("make", SHAPES.values(), ids=SHAPES)
def test_they_count_what_was_delivered_across_restores_and_epochs(make):
    state, given = its.Loader(make()).state_dict(), Counter()
    while given.total() < 120:
        with its.Loader(make()) as loader:
            loader.load_state_dict(json.loads(json.dumps(state)))
            for name in take(iter(loader), 9):
                given[name] += 1
            assert counts(loader) == given
            state = loader.state_dict()
    assert loader.epoch >= 2


def test_sizes_are_summed():
    iterator = iter(mixed(size=len).repeat(3))
    list(iterator)
    assert sources(iterator) == {
        "a": {"elements": 21, "size": 21},
        "bb": {"elements": 21, "size": 42},
    }


def test_each_of_several_mixes_has_its_own():
    iterator = iter(its.mix({"x": mixed(), "y": mixed(["c"])}).repeat(2))
    list(iterator)
    found = [row["sources"] for row in iterator.stats() if row["stage"] == "mix"]
    assert [{name: one["elements"] for name, one in row.items()} for row in found] == [
        *[{"a": 14, "bb": 14}, {"c": 14}, {"x": 28, "y": 14}]
    ]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_speed_settings_change_neither_them_nor_the_state(executor):
    def run(workers):
        lanes = its.lanes(lambda _: mixed().repeat(2), 2, workers=workers, executor=executor)
        with its.Loader(lanes.prefetch(3 * workers)) as loader:
            given = Counter([*loader, *take(iter(loader), 33)])
            assert counts(loader) == given
            return loader.state_dict()

    assert run(0) == run(1)


def test_a_dropped_source_keeps_its_count():
    given = Counter(take(before := iter(mixed().repeat()), 20))
    with pytest.warns(match="weights"):
        after = restored(mixed(["a"]).repeat(), before.state_dict(), allow={"mix"})
    given.update(take(after, 20))
    assert counts(after) == given


def test_removing_a_filter_adds_nothing():
    numbers = its.range(99)
    before = iter(its.mix({"a": numbers.filter(lambda x: x % 3 == 0)}))
    take(before, 5)
    with pytest.warns(match="removed"):
        after = restored(its.mix({"a": numbers}), before.state_dict(), allow={"stages"})
    take(after, 2)
    assert (
        counts(after) == {"a": 7} == counts(restored(its.mix({"a": numbers}), after.state_dict()))
    )


@pytest.mark.parametrize(("old", "new"), [(4, 2), (2, 4), (2, 1)])
def test_the_sum_over_the_ranks_holds_at_a_new_world_size(old, new):
    def ranks(size):
        make = [its.lanes(lambda _: mixed(), 4, rank=r, world_size=size) for r in range(size)]
        return list(map(its.Loader, make))

    given, before, after = Counter(), ranks(old), ranks(new)
    for loader in before:
        given.update([*loader, *take(iter(loader), 20 // old)])
    for loader in after:
        loader.load_state_dict(its.merge_states([one.state_dict() for one in before]))
        given.update(take(iter(loader), 3))
    assert sum(map(counts, after), Counter()) == given


def test_skipped_elements_count():
    skipping, reading = iter(mixed().repeat()), iter(mixed().repeat())
    skipping.skip(50)
    assert counts(skipping) == Counter(take(reading, 50))


def test_a_full_pass_through_a_replayed_buffer_is_counted_whole():
    loader = its.Loader(mixed().shuffle(buffer=4, save="replay").repeat(2))
    assert Counter(loader) == counts(loader)


def test_a_state_of_format_1_counts_from_its_own_pass():
    states = json.loads((frozen.FIXTURES / "format-1" / "states.json").read_text())
    makers = {name: frozen.PIPELINES[name] for name in states}
    names = [name for name, make in makers.items() if make()._recipe.kind == "mix"]
    assert names
    for name in names:
        iterator = restored(makers[name](), states[name]["state"])
        assert counts(iterator).total() == iterator.position > 0


def test_a_pipeline_without_a_mix_stores_no_counts():
    pipeline = its.range(2).interleave(its.range, cycle=1).repeat()
    iterator = restored(pipeline, state_after(pipeline, 5))
    assert "counts" not in repr(iterator._saved_form(iterator._snapshot()))
