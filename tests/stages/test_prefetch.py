import iterstate as its

from ..support import (
    state_after,
    take,
    wait_for,
)
from .helpers import counting


def test_work_read_ahead_is_not_counted():
    calls = []
    with iter(its.range(100).map(counting(calls)).prefetch(8)) as iterator:
        take(iterator, 3)
        wait_for(lambda: len(calls) == 11)
        assert iterator.state_dict() == state_after(its.range(100).map(counting([])), 3)
    assert len(calls) == 11
