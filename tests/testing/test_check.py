"""check_resume finds planted faults and names the stage, and passes every built-in one."""

import itertools
import random
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iterstate as its
from iterstate.testing import check_resume, pipelines

from ..compositions import JOINS, SOURCES, STAGES, Delay, build, wrap
from ..support import read


class Sum(its.Stage):
    """Right as it stands. Each subclass breaks one rule."""

    def __init__(self, upstream):
        super().__init__(upstream)
        self.total = [0]

    def read(self, n):
        out = []
        for x in self.upstream.read(n):
            self.total[0] += x
            out.append(self.total[0])
        return out

    def save(self):
        return list(self.total)

    def restore(self, state):
        self.total = state


class LeftOut(Sum):
    save, restore = its.Stage.save, its.Stage.restore


class Aliased(Sum):
    def save(self):
        return self.total


class WrongOnce(Sum):
    def save(self):
        return [self.total[0] + (self.total[0] == sum(range(37)))]


class Reverses(Sum):
    def read(self, n):
        return super().read(n)[::-1]


class ComesShort(its.Stage):
    def read(self, n):
        return [x for x in self.upstream.read(n) if x != 5]


class HandsOut(Sum):
    def read(self, n):
        block = [[x] for x in self.upstream.read(n)]
        self.total = block[-1:]
        return block


class Raises(Sum):
    def restore(self, state):
        self.total = None


def planted(stage):
    return lambda: its.range(60).apply(stage).map(lambda x: x).prefetch(2)


def counter():
    count = itertools.count()
    return its.range(60).map(lambda x: x + next(count)).shuffle().batch(2)


def hashed():
    words = its.from_iterable(lambda: {f"word {i}" for i in range(20)})
    return its.lanes(lambda _: its.range(2).interleave(lambda _: words, cycle=2), 2).map(
        len_and_text
    )


def len_and_text(word):
    return len(word), word


@pytest.mark.slow_except("state left out")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            planted(LeftOut),
            r"restore at position 2 .*stage 2, LeftOut, at its position 2.*leaves something out",
        ),
        (planted(Aliased), "state of stage 2, Aliased.*changed afterwards"),
        (planted(WrongOnce), "restore at position 37 .*stage 2, WrongOnce, at its position 37"),
        (planted(Reverses), r"stage 2, Reverses.*read\(a\) then read\(b\)"),
        (lambda: its.range(60).apply(Reverses).batch(4), r"stage 2, Reverses.*read\(a\)"),
        (planted(ComesShort), r"stage 2, ComesShort.*read\(a\)"),
        (planted(HandsOut), "stage 2, HandsOut, hands out an element that it also keeps"),
        (planted(Raises), "raises TypeError.*stage 2, Raises"),
        (
            lambda: its.range(9).map(lambda x: random.random()).batch(2),
            "stage 2, map.*global generator",
        ),
        (
            lambda: its.range(99).filter(lambda x: np.random.rand() < 0.5),
            "stage 2, filter.*global generator",
        ),
        (counter, "stage 2, map.*keeps a count"),
        (hashed, "fresh process.*stage 1, from_iterable, inside an interleave.*PYTHONHASHSEED"),
        (
            lambda: its.range(9).map(slice).shuffle(buffer=3),
            "position 1, .*stage 3, shuffle.*cannot be stored",
        ),
    ],
    ids=[
        "state left out",
        "state changed after save",
        "state wrong at one position",
        "order depends on the read size",
        "order depends on the batch size",
        "short read before the end",
        "element kept and handed out",
        "restore raises",
        "global generator in a map",
        "global generator in a filter",
        "function keeps a count",
        "order of a set",
        "element cannot be stored",
    ],
)
def test_planted_faults_are_caught(make, message):
    with pytest.raises(AssertionError, match=message):
        check_resume(make)


@pytest.mark.slow_except("map")
@pytest.mark.parametrize("name", [*STAGES, *SOURCES, *JOINS])
def test_every_built_in_stage_passes(tmp_path, name):
    leaf = ("range", 14, (), [])
    recipe = (name, 3, (leaf, leaf), []) if name in JOINS else (name, 14, (), [])
    recipe = ("range", 14, (), [(name, 3)]) if name in STAGES else recipe
    check_resume(lambda: build(recipe, tmp_path, speed=len(name) % 5), fresh_process=False)


class Thing:
    def __init__(self, x):
        self.x, self.set, self.objects, self.opaque = x, {x}, np.array([x], object), object()


@pytest.mark.slow
def test_lambdas_endless_pipelines_and_odd_elements_pass_in_a_fresh_process():
    check_resume(
        lambda: its.range(9).shuffle().repeat().apply(Sum).map(lambda x: Thing(x)), limit=50
    )
    check_resume(lambda: its.range(0), fresh_process=False)


def test_a_function_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="fresh_process=False"):
        check_resume(lambda: its.range(3).map(lambda x: lock.locked()))


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 5)
@given(pipelines(st.integers(0, 9).map(wrap)))
def test_a_users_stage_passes_behind_drawn_pipelines(pipeline):
    assert all(element in map(wrap, range(10)) for element in read(pipeline))
    check_resume(lambda: pipeline.apply(Delay, 1), limit=12, fresh_process=False)


@pytest.mark.slow
@settings(max_examples=2)
@given(pipelines())
def test_drawn_pipelines_travel_to_a_fresh_process(pipeline):
    check_resume(lambda: pipeline, limit=8)
