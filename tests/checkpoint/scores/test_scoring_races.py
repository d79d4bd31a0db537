"""A trainer prunes a checkpoint while an evaluator gives it the best score."""

import contextlib
import itertools
import json
import random
import threading
import time
import warnings

import pytest

import iterstate as its

from ...support import spawn
from ..helpers import saved

LONG = [pytest.mark.slow, pytest.mark.soak]


class Killed(BaseException):
    pass


class Actor:
    """Runs `job` on a thread, and holds it before each storage call from the first `start` on."""

    def __init__(self, saver, job, start):
        self.go, self.held = threading.Semaphore(0), threading.Semaphore(0)
        self.done = self.killed = self.started = False
        self.error, self.inside, store = None, False, saver._coordinator.store
        for name in ("names", "get", "put", "publish", "remove", "remove_folder"):
            setattr(store, name, self.gated(getattr(store, name), name == start))
        threading.Thread(target=self.run, args=[job]).start()
        self.held.acquire()

    def gated(self, real, starts):
        def call(*args, **kwargs):
            if self.inside:
                return real(*args, **kwargs)
            self.started |= starts
            if self.started and not self.killed:
                self.held.release()
                self.go.acquire()
            if self.killed:
                raise Killed
            self.inside = True
            try:
                return real(*args, **kwargs)
            finally:
                self.inside = False

        return call

    def run(self, job):
        try:
            with contextlib.suppress(Killed):
                job()
        except Exception as error:
            self.error = error
        self.done = True
        self.held.release()

    def advance(self, calls):
        for _ in range(calls):
            if not self.done:
                self.go.release()
                self.held.acquire()

    def kill(self):
        self.killed = True
        self.advance(1)


def race(folder, options, moments, kill_at):
    """The evaluator's three calls come at `moments`, counted in the trainer's. Is step 1 safe?"""
    settings = {"keep": 1, "keep_best": 1, "storage_options": options}
    saver, _ = saved(folder, [1], **settings)
    other = its.Saver(folder, {}, storage_options=options)
    trainer = Actor(saver, lambda: saver.save(2), "publish")
    evaluator = Actor(other, lambda: other.score(0, step=1), "put")
    for moment in range(CALLS + 1):
        if moment == kill_at:
            trainer.kill()
        evaluator.advance(moments.count(moment))
        trainer.advance(1)
    assert trainer.done and evaluator.done and not trainer.error
    assert isinstance(evaluator.error, UserWarning | None)
    rerun, _ = saved(folder, [3], **settings)
    names = rerun._coordinator.store.names()
    assert len(names) == (6 if 1 in rerun.steps() else 3), names
    if not evaluator.error:
        assert (rerun.best, rerun.restore(1)) == (1, 1)
    return not evaluator.error


CALLS = 9  # The trainer makes no more than these from its commit on.


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("place", "kills"),
    [
        ("disk", False),
        pytest.param("disk", True, marks=LONG),
        pytest.param("s3", False, marks=LONG),
        pytest.param("s3", True, marks=LONG),
    ],
    indirect=["place"],
)
def test_at_each_interleaving_the_best_is_safe_or_the_evaluator_is_warned(place, kills):
    orders = list(itertools.combinations_with_replacement(range(1, CALLS), 3))
    cases = [(order, None) for order in orders]
    if kills:  # After a kill, it makes no difference how much later the evaluator's calls come.
        cases = [(order, at) for at in range(1, CALLS) for order in orders if order[-1] <= at]
    if kills and place[1]:
        cases = random.Random(0).sample(cases, 60)
    safe = {race(f"{place[0]}/{n}", place[1], *case) for n, case in enumerate(cases)}
    assert safe == {True, False}


@pytest.mark.slow
@pytest.mark.soak
def test_an_evaluator_races_with_a_real_trainer_that_is_killed(place):
    code = """
        import time
        box, options = {}, json.loads(sys.argv[2])
        saver = its.Saver(sys.argv[1], {"box": box}, keep=1, keep_best=1, storage_options=options)
        for box["step"] in range((saver.restore() or 0) + 1, 10**6):
            saver.save(box["step"])
            print(flush=True)
            time.sleep(box["step"] % 4 / 100)
    """
    rng, outcomes, best = random.Random(0), [], 0
    evaluator = its.Saver(place[0], {}, storage_options=place[1])
    for _ in range(5):
        with spawn(code, place[0], json.dumps(place[1])) as trainer:
            trainer.stdout.readline()
            for _ in range(40):
                if (step := max(evaluator.steps(), default=0)) <= best:
                    time.sleep(0.01)
                    continue
                time.sleep(rng.random() / 20)
                with warnings.catch_warnings(record=True, action="always") as caught:
                    evaluator.score(-step, step=step)
                outcomes.append(not caught)
                if not caught:
                    best = step
                    while max(evaluator.steps(), default=0) < step + 2:
                        assert trainer.poll() is None
                    found = its.load(place[0], step, storage_options=place[1])
                    assert (found, evaluator.best) == ({"box": {"step": step}}, step)
    assert set(outcomes) == {True, False}
