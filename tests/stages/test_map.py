import numpy as np

import iterstate as its

from ..support import (
    assert_exact,
    plain,
    read,
    restored,
    state_after,
)
from .helpers import fail_on


def test_a_map_that_skips_errors_logs_each_one(caplog):
    for options in ({}, {"workers": 2}):
        assert read(its.range(3).map(lambda x: 2 // x, on_error="skip", **options)) == [2, 1]
    assert read(
        its.range(3).map(lambda xs: [2 // x for x in xs], batch_size=3, on_error="skip")
    ) == [2, 1]
    assert caplog.text.count("stage 2, map, skipped the element at position 0: ZeroDivision") == 3


def test_a_map_may_change_its_argument():
    rows = [{"n": i, "a": np.full(2, i)} for i in range(30)]

    def change(row):
        row["n"] += 100
        row["a"] *= 2
        return row

    assert (
        assert_exact(lambda: its.from_sequence(rows).shuffle(buffer=5).map(change).prefetch(4))
        == 30
    )
    assert plain(rows) == plain([{"n": i, "a": np.full(2, i)} for i in range(30)])


def test_a_restart_may_begin_to_skip_errors():
    state = state_after(its.range(6).map(fail_on(3)), 3)
    assert list(restored(its.range(6).map(fail_on(3), on_error="skip"), state)) == [4, 5]
