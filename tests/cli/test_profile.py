import re
import sys

import pytest

import iterstate as its
from iterstate.cli import profile_advice
from iterstate.cli.profile_advice import Slowest, advice_for
from iterstate.engine.stats.table import Details

from ..support import our_threads, python

GIL, NATIVE, WAITS = "holds the GIL", "computes outside the GIL", "waits"
IN_PROCESSES = 'workers=4, executor="process")'


@pytest.fixture
def profile(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(profile_advice, "cores", lambda: 4)
    return lambda name, *more, **code: cli("profile", f"tests.cli.planted:{name}", *more, **code)


def long(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.soak])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stage", "function", "behavior", "advice"),
    [
        ("waiting_map", "map", "sleep", WAITS, "map(fn, workers=8)"),
        ("native_map", "map", "digest", NATIVE, "map(fn, workers=4)"),
        ("lanes_on_threads", "map", "spin", GIL, f"lanes(..., {IN_PROCESSES}"),
        long("python_map", "map", "spin", GIL, f"{IN_PROCESSES}. Move it after the full shuffle"),
        long("filter_", "filter", "spin", GIL, f"lanes(make_lane, 4, {IN_PROCESSES}"),
        long("mix_source", "map", "sleep", WAITS, "map(fn, workers=8)"),
        long("map_on_threads", "map", "spin", GIL, f"use processes: map(fn, {IN_PROCESSES}"),
        long("map_in_processes", "map", "sleep", WAITS, f"more workers: map(fn, {IN_PROCESSES}"),
        long("lanes_in_processes", "map", "digest", NATIVE, f"lanes(..., {IN_PROCESSES}"),
        long("inside_a_hosted_interleave", "map", "sleep", WAITS, "map(fn, workers=8)"),
        long("collate", "batch", "sleep", WAITS, "lanes(make_lane, 8, workers=8)"),
        long("own_stage", "Slow", None, GIL, f"lanes(make_lane, 4, {IN_PROCESSES}"),
        long("seeded", "map", "sleep", WAITS, 'map(fn, workers=8, executor="process")'),
    ],
)
def test_it_names_the_planted_stage(profile, name, stage, function, behavior, advice):
    interval = sys.getswitchinterval()
    found = profile(name, "--json", "--seconds", 60, "--elements", 20)
    slowest = found["stages"][found["slowest"]]
    assert (slowest["stage"], slowest["function"], found["behavior"]) == (stage, function, behavior)
    assert advice in found["advice"] and found["elements"] == 20
    assert slowest["branch"] == ["code"] * (name == "mix_source")
    assert sum(row["share"] for row in found["stages"]) == pytest.approx(1)
    assert sys.getswitchinterval() == interval and not our_threads()


@pytest.mark.slow
def test_the_table_is_plain_text_in_an_ascii_locale():
    code = "import sys; from iterstate.cli import main; sys.exit(main(sys.argv[1:]))"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    text = python(code, "profile", "tests.cli.planted:odd_names", env=ascii_only)
    assert text.isascii() and "\x1b" not in text and text.startswith("9 elements in ")
    assert re.search(r"^\[\\xe9.*\] map\(sleep\) +9 +\d\.\d\d +\d+%  #{10,}$", text, re.MULTILINE)
    assert re.search(r"^Slowest: .*map\(sleep\)", text.splitlines()[-2])


@pytest.mark.slow
def test_a_pipeline_that_gives_nothing_still_ends_and_shows_why(profile):
    text = profile("stuck", "--seconds", 0.01, code=1)
    assert "No element came" in text and "Slowest: filter(lambda at line" in text


def test_bad_pipelines_and_arguments_are_explained(profile):
    assert "gave no elements" in profile("empty", code=1)
    error = profile("failing", "--json", code=1)["error"]
    assert "ZeroDivisionError" in error and "stage 2, map, at position 2" in error
    assert "cannot be called" in profile("quick", code=2)
    assert "--elements must be" in profile("empty", "--elements", 0, code=2)
    for seconds in ("0", "nan", "inf"):
        assert "--seconds must be" in profile("empty", "--seconds", seconds, code=2)


def test_only_a_pipeline_can_be_profiled(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    assert "must return a Pipeline" in cli("profile", "time:time", code=2)


@pytest.mark.parametrize("behavior", [GIL, NATIVE, WAITS])
@pytest.mark.parametrize("kind", ["map", "random_map", "read_jsonl"])
def test_every_advice_is_a_valid_call_that_changes_something(kind, behavior, monkeypatch):
    monkeypatch.setattr(profile_advice, "cores", lambda: 4)
    setups = [Details(workers=n, executor=e) for n in (0, 2, 4) for e in ("thread", "process")]
    calls = {
        "map": its.range(3).map,
        "random_map": its.range(3).random_map,
        "lanes": lambda _, count=4, **options: its.lanes(its.range, count, **options),
    }
    for own in setups if "map" in kind else [Details()]:
        for lanes in [None, *(one._replace(inputs=4) for one in setups)]:
            advice = advice_for(Slowest(kind, own, 0.01, behavior, lanes, False))
            if not (call := re.search(r": (\w+\(.*?\))\.", advice)):
                assert "already" in advice and behavior != WAITS
                continue
            options = eval(call[1], calls | {"fn": max, "make_lane": its.range})._recipe
            before = lanes if call[1].startswith("lanes") else own
            if "map" in call[1]:
                assert Details.of(options)[1:3] != before[1:3]
            elif before:
                in_processes = before.executor == "process"
                assert f"={before.workers}" not in call[1] or in_processes != ("process" in call[1])
            assert behavior != GIL or 'executor="process"' in call[1]


def test_a_very_quick_map_is_not_sent_to_workers():
    assert "lanes(make_lane" in advice_for(Slowest("map", Details(), 2e-6, GIL, None, False))
    assert "Remove them" in advice_for(Slowest("map", Details(workers=2), 2e-6, GIL, None, False))
    assert "batch before" in advice_for(Slowest("prefetch", Details(), 2e-6, None, None, False))
