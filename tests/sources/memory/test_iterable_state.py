import time

import iterstate as its
from iterstate.sources.memory import iterable

from ...support import (
    restored,
    state_after,
)


class Slow:
    """An iterable with state methods, which count their calls."""

    def __init__(self, log, seconds=0.0):
        self.at, self.log, self.seconds = 0, log, seconds

    def __iter__(self):
        while self.at < 1_000_000:
            self.at += 1
            self.log.append("read")
            yield self.at - 1

    def state_dict(self):
        self.log.append("state")
        time.sleep(self.seconds)
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_a_slow_state_dict_is_seldom_called():
    log = []
    pipeline = its.from_iterable(lambda: Slow(log, 0.2))
    state = state_after(pipeline, 10_000)
    assert log.count("state") == 1
    assert next(restored(pipeline, state)) == 10_000


def test_an_iterable_with_state_is_not_replayed(monkeypatch):
    monkeypatch.setattr(iterable, "_CHEAP_SECONDS", 60)  # However busy the machine is.
    log = []
    pipeline = its.from_iterable(lambda: Slow(log))
    state = state_after(pipeline.batch(1000), 100)
    log.clear()
    assert next(restored(pipeline.batch(1000), state))[0] == 100_000
    assert log.count("read") < 3000
