"""A long audit shows its progress on a terminal, and any other is silent."""

import io
import re
import sys

import pytest
import tqdm.std

import iterstate as its
from iterstate.testing import audit


@pytest.fixture
def shown(monkeypatch):
    """Audit 100 records on 2 ranks, by a clock that each record moves on. Return the output."""

    def run(make, seconds=1, is_terminal=True, **options):
        clock, screen = [0], io.StringIO()
        screen.isatty = lambda: is_terminal

        def slow(number):
            clock[0] += seconds
            return number

        with monkeypatch.context() as patch:
            patch.setattr(tqdm.std, "time", lambda: clock[0])
            patch.setattr(sys, "stderr", screen)
            audit(
                lambda *share: make(its.range(100).shard(*share).map(slow)), world_size=2, **options
            )
        return screen.getvalue()

    return run


def test_the_bar_counts_all_ranks_and_epochs_and_erases_itself(shown):
    text = shown(lambda data: data, epochs=2, against=its.range(100, 120))
    counts = [float(count) for count in re.findall(r"audit: .*?\| ([\d.]+)/240 ", text)]
    assert counts == sorted(counts) and counts[0] < 50 and 150 < counts[-1] <= 240
    assert re.search(r"\r +\r$", text)


def test_the_total_is_the_limit_on_steps_or_else_unknown(shown):
    assert "/140 " in shown(lambda data: data.repeat(), steps=70)
    assert re.search(r"audit: [\d.]+ steps", shown(lambda data: data.filter(bool)))


def test_a_short_run_and_a_log_file_get_no_bar(shown):
    assert shown(lambda data: data, seconds=0.005) == ""
    assert shown(lambda data: data, is_terminal=False) == ""
