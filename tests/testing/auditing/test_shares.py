"""The shares of a mix whose weights follow a schedule."""

import pytest

import iterstate as its
from iterstate.testing import audit

from .test_problems import only_problem

FIRST, LATER = {"a": 9, "b": 1}, {"a": 1, "b": 3}


def mixed(start, first=FIRST, later=LATER, **options):
    sources = {name: its.from_sequence([name] * 50).repeat() for name in "ab"}
    return its.mix(sources, weights=first, schedule=[(start, later)], **options)


def delivered(make, world_size, steps):
    return [x for rank in range(world_size) for x in make(rank, world_size).take(steps)]


# On two ranks with 1,000 steps each, the first weights hold for a quarter of the elements.
SCHEDULED = {
    "a shard after it": lambda *share: mixed(500).shard(*share),
    "lanes": lambda rank, world_size: its.lanes(
        lambda lane: mixed(500), 4, rank=rank, world_size=world_size
    ),
}


@pytest.mark.parametrize("name", SCHEDULED)
def test_the_weight_is_the_mean_over_the_run(name):
    report = audit(SCHEDULED[name], world_size=2, steps=1000)
    names = delivered(SCHEDULED[name], 2, 1000)
    assert report.shares["a"].share == pytest.approx(names.count("a") / 2000)
    assert report.shares["a"].weight == pytest.approx(0.9 / 4 + 0.25 * 3 / 4, abs=0.002)
    assert not any("starved" in problem for problem in report.problems)


def test_a_schedule_by_size():
    sizes = {"a": 1, "b": 5}
    data = mixed(1000, size=sizes.get)
    report, names = audit(lambda *_: data, steps=2000), list(data.take(2000))
    total = sum(map(sizes.get, names))
    weight = (0.9 * 1000 + 0.25 * (total - 1000)) / total
    assert report.shares["a"] == pytest.approx((names.count("a") / total, weight), abs=0.001)
    assert report.problems == []


def test_each_epoch_begins_the_schedule_again():
    report = audit(lambda *_: mixed(100, {"a": 1, "b": 0}, {"a": 0, "b": 1}).take(400), epochs=2)
    assert (report.shares, report.problems) == ({"a": (0.25, 0.25), "b": (0.75, 0.75)}, [])


def test_a_source_whose_turn_has_not_come_is_not_starved():
    report = audit(lambda *_: mixed(5000, {"a": 1, "b": 0}), steps=500)
    assert (report.shares["b"], report.problems) == ((0, 0), [])


@pytest.mark.parametrize("steps", [600, 900])
def test_a_source_whose_elements_still_wait_in_a_buffer_is_not_starved(steps):
    data = mixed(1000, {"a": 1, "b": 0}, {"a": 0, "b": 1}).shuffle(buffer=1000)
    report = audit(lambda *_: data, steps=steps)
    assert report.shares["b"].share == list(data.take(steps)).count("b") / steps
    assert report.problems == [] and any("lag" in text for text in report.unknown)


def test_a_source_that_is_starved_under_its_later_weight():
    sources = {"a": its.range(2000), "b": its.range(2000, 2200)}
    data = its.mix(sources, weights=FIRST, schedule=[(500, LATER)])
    for pipeline in data, data.shuffle(buffer=500):
        only_problem(audit(lambda *_, p=pipeline: p), '"b" is starved', "run dry")
    only_problem(audit(lambda *_: pipeline, steps=1000), '"b" is starved', "run dry")
    filtered = mixed(100).filter(lambda name: name == "a")
    only_problem(audit(lambda *_: filtered, steps=500), '"b" is starved', "filter")


@pytest.mark.slow
def test_the_plot_follows_the_schedule(tmp_path):
    report = audit(lambda *_: mixed(2000, {"a": 1, "b": 0}, {"a": 0, "b": 1}), steps=4000)
    a, _ = report._picture.lines
    assert (a.shares.tolist(), a.weight) == ([1] * 10 + [0] * 10, None)
    pytest.importorskip("matplotlib")
    report.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
