import os
import signal

import pytest

import iterstate as its

from ...support import on_ranks
from ..helpers import job

SEVEN = its.range(7)


@pytest.mark.slow_except("1-pipeline0")
@pytest.mark.parametrize("pipeline", [SEVEN, SEVEN.filter(lambda _: True).prefetch(2)])
@pytest.mark.parametrize("stop_at", [1, 2, 3, 4, 6])
def test_a_step_gets_a_list_that_never_crosses_an_epoch_s_end(tmp_path, pipeline, stop_at):
    def run(*how):
        return job(tmp_path, its.Loader(pipeline), *how, epochs=2, accumulate=3)[1]

    with pytest.raises(its.Preempted):
        run(stop_at, lambda: os.kill(os.getpid(), signal.SIGTERM))
    first = [[1, [0, 1, 2]], [2, [3, 4, 5]], [3, [6]], "end 0"]
    assert run() == [*first, [4, [0, 1, 2]], [5, [3, 4, 5]], [6, [6]], "end 1"]


@pytest.mark.parametrize("make", [iter, lambda pipeline: its.Switch({"a": pipeline})])
def test_a_function_of_the_step_ramps_the_count_across_a_restart(tmp_path, make):
    job(tmp_path, make(SEVEN), until=2, accumulate=lambda step: step)
    log = job(tmp_path, make(SEVEN), accumulate=lambda step: step)[1]
    assert log == [[1, [0]], [2, [1, 2]], [3, [3, 4, 5]], [4, [6]]]


@pytest.mark.parametrize("make", [iter, its.Loader])
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_between_the_reads_of_a_step_loses_no_element(tmp_path, make, error):
    faults = {4: error}

    def flaky(x):
        if x in faults:
            raise faults.pop(x)
        return x

    data = make(SEVEN.map(flaky))
    saver = its.Saver(tmp_path, {"data": data})
    with pytest.raises(error):
        list(saver.loop(data, accumulate=3))
    saver.save(saver.step)
    assert list(its.Saver(tmp_path, {"data": data}).loop(data, accumulate=3)) == [
        (2, [3, 4, 5]),
        (3, [6]),
    ]


class Flaky:
    """A source of another library that fails once, at its fifth element."""

    def __init__(self, ballast=0):
        self.at, self.fails, self.ballast = 0, True, bytes(ballast)

    def __iter__(self):
        while self.at < 6:
            if self.at == 4 and self.fails:
                self.fails = False
                raise ConnectionError
            self.at += 1
            yield self.at

    def state_dict(self):
        return self.at, self.ballast

    def load_state_dict(self, state):
        self.at = state[0]


@pytest.mark.parametrize("ballast", [0, 100_000])
def test_a_foreign_source_takes_back_a_failed_fetch_or_is_not_saved(tmp_path, ballast):
    saver = its.Saver(tmp_path, {"data": (source := Flaky(ballast))})
    with pytest.raises(ConnectionError):
        list(saver.loop(source, accumulate=3, every_steps=1))
    if ballast:
        with pytest.raises(its.Error, match="a checkpoint would lose them"):
            saver.save(saver.step)
        with pytest.raises(its.Error, match=r"Call restore\(\)"):
            saver.loop(source)
        saver.restore()
    saver.save(saver.step)
    assert list(saver.loop(source, accumulate=3)) == [(2, [4, 5, 6])]


@pytest.mark.parametrize("make", [iter, its.Loader])
@pytest.mark.parametrize("lengths", [(4, 5), (4, 6), (4, 9)])
def test_ranks_get_equally_long_lists_and_keep_what_is_left(tmp_path, make, lengths):
    def run(group):
        data = make(its.range(lengths[group.rank]))
        saver = its.Saver(tmp_path, {"data": data}, group=group)
        return list(saver.loop(data, accumulate=3, uneven="drop")), data.position

    results = on_ranks(2, run)
    assert results == [([(1, [0, 1, 2]), (2, [3])], 4 if make is iter else 0)] * 2


def test_a_bad_count_is_an_error_that_names_it(tmp_path):
    with pytest.raises(ValueError, match="accumulate must be at least 1"):
        job(tmp_path, accumulate=0)
    with pytest.raises(TypeError, match=r"accumulate\(1\) must be an integer"):
        job(tmp_path, accumulate=lambda step: step / 2)

    def run(group):
        data = iter(SEVEN)
        next(its.Saver(tmp_path, {"data": data}, group=group).loop(data, accumulate=group.rank + 1))

    with pytest.raises(its.MismatchError, match=r"the same on all ranks, not \[1, 2\]"):
        on_ranks(2, run)
