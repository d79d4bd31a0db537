import iterstate as its

from ..support import (
    read,
    restored,
    state_after,
)


def test_the_batch_size_may_change_at_a_restore():
    def make(size):
        return its.range(100).shuffle().batch(size).map(list).prefetch(2)

    rest = list(restored(make(16), state_after(make(8), 3)))
    assert len(rest[0]) == 16
    assert [x for batch in read(make(8), 3) + rest for x in batch] == read(its.range(100).shuffle())
