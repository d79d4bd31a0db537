"""Ctrl-C at thousands of random moments of a training run with workers and background saves.

The interrupts are real: a timer's signal raises KeyboardInterrupt wherever the main thread is. The
delays are seeded, but the instruction that each one hits also depends on the machine.
"""

import collections
import json
import random
import signal
import sys
import threading

import pytest

import iterstate as its

from .support import python, wait_for

CALLS = ("next", "save", "background save", "wait", "restore", "close")


class Interrupter:
    """Runs a call with a timer set to go off at a random point of its usual duration."""

    def __init__(self, rng):
        self.rng, self.hits = rng, collections.Counter()
        self.spans = dict.fromkeys(CALLS, 1e-3)
        self.armed = False
        signal.signal(signal.SIGALRM, self.handle)

    def handle(self, _, frame):
        # Only inside the call: once it has returned, its result is the caller's to lose.
        if self.armed and frame.f_code is not self.run.__code__:
            self.armed = False
            raise KeyboardInterrupt

    def run(self, name, call):
        """The call's result in a list, or an empty list if it was interrupted."""
        result = []
        try:
            self.armed = True
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + self.rng.random() * self.spans[name])
            result.append(call())
        except KeyboardInterrupt:
            self.hits[name] += 1
        self.armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        # This settles where about half of the calls are interrupted, so both ends are reached.
        self.spans[name] = max(1e-5, self.spans[name] * (0.9 if result else 1.1))
        return result


def open_run(folder, workers, executor="thread"):
    speed = {"workers": workers, "executor": executor}
    lanes = its.lanes(lambda i: its.range(i, 10**9, 2), 2, **speed | {"workers": workers // 2})
    pipeline = lanes.map(lambda x: 3 * x, **speed)
    data, model = iter(pipeline.prefetch(2) if workers else pipeline), {"count": 0, "sum": [0]}
    return its.Saver(folder, {"data": data, "model": model}, keep=1), data, model


def check_folder(folder, at_least):
    """A new run finds a whole checkpoint, no older than promised, whose items agree."""
    saver, data, model = open_run(folder, 0)
    step = saver.restore()
    assert step >= at_least
    assert model == {"count": step, "sum": [3 * step * (step - 1) // 2]}
    assert next(data) == 3 * step


def train(folder, seed, interrupts, executor):
    rng, ignored = random.Random(seed), []
    sys.unraisablehook = lambda found: ignored.append(found.exc_type)
    threading.excepthook = lambda found: ignored.append(found.exc_value)
    ctrl_c, (saver, data, model) = Interrupter(rng), open_run(folder, 2, executor)
    saver.save(0)
    committed = begun = 0  # The newest step that is promised, and that a background save took.
    while ctrl_c.hits.total() < interrupts:
        name, step = rng.choices(CALLS, [6, 2, 2, 1, 1, 1])[0], model["count"]
        if name == "next":
            for element in ctrl_c.run(name, data.__next__):
                assert element == 3 * step
                model["count"] += 1
                model["sum"][0] += element
        elif name == "save":
            if ctrl_c.run(name, lambda: saver.save(step)):  # noqa: B023
                committed = begun = step
        elif name == "background save":
            if ctrl_c.run(name, lambda: saver.save(step, wait=False)):  # noqa: B023
                committed, begun = begun, step
        elif name == "restore":
            while not ctrl_c.run(name, saver.restore):
                pass
            assert model["count"] == saver.step >= begun
            committed = begun = saver.step
        elif name == "wait":
            saver.save(step, wait=False)
            committed, begun = (step if ctrl_c.run(name, saver.wait) else begun), step
        else:
            ctrl_c.run(name, data.close)
            if ctrl_c.run(name, saver.close):
                committed = begun
        assert data.position == model["count"], name
        if name != "next":
            check_folder(folder, committed)
    saver.close(), data.close()
    check_folder(folder, begun)
    wait_for(lambda: len(sys._current_frames()) == 1, 10)
    assert set(ignored) <= {KeyboardInterrupt}  # Python drops one that hits a finalizer.
    print(json.dumps(ctrl_c.hits))


@pytest.mark.soak
@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "interrupts", "executor"),
    [
        (0, 500, "thread"),
        pytest.param(1, 200, "process", marks=[pytest.mark.slow, pytest.mark.soak]),
        pytest.param(2, 5000, "thread", marks=[pytest.mark.slow, pytest.mark.soak]),
    ],
)
def test_interrupts_lose_no_checkpoint_element_or_thread(tmp_path, seed, interrupts, executor):
    code = f"""
        import faulthandler, warnings
        faulthandler.dump_traceback_later(280, exit=True)
        warnings.simplefilter("error", UserWarning)  # Such as one of a damaged checkpoint.
        from tests.test_interrupts import train
        train(sys.argv[1], {seed}, {interrupts}, {executor!r})
    """
    hits = json.loads(python(code, tmp_path))
    assert all(hits[name] > interrupts / 100 for name in CALLS)
