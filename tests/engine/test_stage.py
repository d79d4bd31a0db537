import numpy as np
import pytest

import iterstate as its

from ..stages.helpers import TEN
from ..support import (
    assert_exact,
    read,
    restored,
    state_after,
)


class Numbered(its.Stage):
    closed = 0

    def __init__(self, upstream, start):
        super().__init__(upstream)
        self.start, self.count = start, 0

    def read(self, n):
        block = list(enumerate(self.upstream.read(n), self.start + self.count))
        self.count += len(block)
        return block

    def save(self):
        count = self.count
        return lambda: count

    def restore(self, state):
        self.count = state

    def settings(self):
        return {"start": self.start, "array": np.array([np.nan, 1])}

    def close(self):
        Numbered.closed += 1


def test_a_users_stage_resumes_is_closed_and_has_its_settings_compared():
    closed = Numbered.closed
    assert read(TEN.apply(Numbered, start=5)) == list(enumerate(range(10), 5))
    assert Numbered.closed == closed + 1
    assert_exact(lambda: TEN.apply(Numbered, 5).prefetch(2))
    with pytest.raises(its.MismatchError, match="stage 2, Numbered, was saved with start=5"):
        restored(TEN.apply(Numbered, 6), state_after(TEN.apply(Numbered, 5), 1))


@pytest.mark.parametrize("name", ["on_error", "max_record_bytes", "weights", "size"])
def test_every_setting_of_a_users_stage_is_compared(name):
    def make(value):
        methods = {
            "read": lambda self, n: self.upstream.read(n),
            "settings": lambda _: {name: value},
        }
        return TEN.apply(type("mix", (its.Stage,), methods))

    with pytest.raises(its.MismatchError, match=f"{name}='raise' and now has {name}='skip'"):
        restored(make("skip"), state_after(make("raise"), 1), allow={"mix"})
