import os
import signal

import pytest

import iterstate as its
from iterstate.cli import show

from ...support import on_ranks


def make(folder, group=None):
    data = its.Loader(its.range(6).shard(group.rank if group else 0, 2))
    return its.Saver(folder, {"data": data}, keep=None, group=group), data


def steps(loop):
    return [step for step, _ in loop]


@pytest.mark.parametrize("every_steps", [None, 1])
def test_a_stop_saves_its_step_and_holds_until_it_is_lifted(tmp_path, every_steps):
    saver, data = make(tmp_path)
    for step, _ in saver.loop(data, epochs=2, every_steps=every_steps):
        if step == 2:
            saver.stop()
    assert (step, saver.steps()[-1]) == (2, 2)
    assert "stopped" in show.run(str(tmp_path), None).lines[0]
    files = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    saver, data = make(tmp_path)
    assert steps(saver.loop(data)) == steps(saver.loop(data)) == [] and saver.stopped
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == files
    saver.stopped = False
    assert steps(saver.loop(data, until=4)) == [3, 4]
    assert show.run(str(tmp_path), None).data["stopped"] is False
    saver, data = make(tmp_path)
    assert steps(saver.loop(data, epochs=2)) == [5, 6]


@pytest.mark.parametrize(
    "how", ["step", "epoch's end", "after a save", "before a save and a crash"]
)
def test_one_rank_stops_all_ranks_and_their_rerun(tmp_path, how):
    def run(group):
        saver, data = make(tmp_path, group)
        stop, seen = saver.stop if group.rank else lambda: None, []
        at_end = (lambda _: stop()) if how == "epoch's end" else None
        for step, _ in saver.loop(data, epochs=2, on_epoch_end=at_end):
            seen.append(step)
            if step == 3 and not at_end:
                if how == "after a save":
                    saver.save(step)
                stop()
                if how == "before a save and a crash":
                    saver.save(step)
                    break
        return seen, saver.stopped, saver.step

    assert on_ranks(2, run) == [([1, 2, 3], True, 3)] * 2
    assert on_ranks(2, run) == [([], True, 3)] * 2


def test_a_stop_outlives_a_signal_but_not_a_restore_of_an_earlier_step(tmp_path):
    saver, data = make(tmp_path)
    with pytest.raises(its.Preempted):
        for step, _ in saver.loop(data, every_steps=1):
            if step == 2:
                saver.stop()
                os.kill(os.getpid(), signal.SIGTERM)
    saver, data = make(tmp_path)
    assert steps(saver.loop(data)) == []
    saver.restore(1)
    assert steps(saver.loop(data)) == [2, 3]


def test_a_step_may_go_back_to_the_best_checkpoint_and_stop_there(tmp_path):
    saver, data = make(tmp_path)
    for step, _ in saver.loop(data, every_steps=1):
        if step == 3:
            saver.restore(1)
            saver.stop()
    saver, data = make(tmp_path)
    assert (steps(saver.loop(data)), saver.steps()) == ([], [1])
