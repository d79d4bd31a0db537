"""Taking elements from `read_each` gives the calls, errors and states of reading them singly."""

import json
import logging
from contextlib import nullcontext
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iterstate as its
from iterstate.engine import Node
from iterstate.testing import check_resume

from ..compositions import build, led_by_zero, recipes, value
from ..support import plain, restored

pytestmark = pytest.mark.filterwarnings("ignore:.*draws alike on all ranks")

ENDINGS = {
    "pack": lambda p: p.map(lambda n: np.full(n % 5, n)).pack(7),
    "whole": lambda p: p.map(lambda n: {"a": [n] * (n % 5)}).pack(7, split=False, lookahead=3),
    "bucket": lambda p: p.bucket(lambda n: n % 3, [1], [2, 9]),
    "lanes": lambda p: its.lanes(lambda i: p.skip(i).enumerate(), 2).batch(5, collate=list),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for file in range(3):
        lines = (json.dumps({"v": [100 * file + n]}) + "\n" for n in range(30 * file + 5))
        (folder / f"{file}.long").write_text("".join(lines))
    logging.disable(logging.WARNING)
    yield folder
    logging.disable(logging.NOTSET)


def trace(make, stop):
    """All that can be seen of a run, which goes on in a new iterator after `stop` elements."""
    events = []
    iterator = make(events).iterate()
    try:
        for count in range(60):
            events.append((plain(next(iterator)), iterator.state_dict()))
            if count == stop:
                iterator = restored(make(events), iterator.state_dict())
    except (KeyError, StopIteration) as error:
        events.append((repr(error), getattr(error, "__notes__", None), iterator.state_dict()))
    iterator.close()
    return events


@pytest.mark.slow
@settings(max_examples=30)
@given(recipes, st.sampled_from([1, 5, 70]), st.sampled_from(sorted(ENDINGS)), st.integers(0, 400))
def test_a_run_equals_that_of_single_reads(folder, recipe, buffer, ending, bad):
    def make(events):
        def note(x):
            events.append(value(x))
            return x

        def check(x):
            if value(x) == bad:
                raise KeyError(bad)
            return value(x)

        files = its.files(folder / "*.long").interleave(its.read_jsonl, cycle=2, block=1 + bad % 2)
        first = build(recipe, folder)
        first = led_by_zero(first) if "repeat(count=None)" in repr(first) else first
        sources = {"a": first.map(note), "b": files.filter(note).repeat(2)}
        mixed = its.concat(its.mix(sources).shuffle(buffer=buffer, reshuffle=True), files.take(9))
        return ENDINGS[ending](mixed.map(note).map(check))

    found = trace(make, bad % 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Node, "read_each", Node.read_singly)
        assert found == trace(make, bad % 20)


@pytest.mark.slow
@pytest.mark.parametrize("forgets", [False, True])
def test_check_resume_finds_an_iterator_that_leaves_the_state_behind(forgets):
    class Totals(its.Stage):
        total = 0

        def read(self, n):
            return [self.add(x) for x in self.upstream.read(n)]

        def add(self, x):
            self.total += x
            return self.total

        def read_each(self):
            inputs = self.upstream.read_each()
            return accumulate(inputs) if forgets else map(self.add, inputs)

        def save(self):
            return self.total

        def restore(self, state):
            self.total = state

    with pytest.raises(AssertionError, match="wrong read_each") if forgets else nullcontext():
        check_resume(lambda: its.range(20).apply(Totals))
