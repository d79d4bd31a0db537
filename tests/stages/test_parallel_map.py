import gc
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iterstate as its

from ..support import (
    read,
    restored,
    take,
)
from .helpers import PROCESSES, TEN, fail_on, noisy


def test_map_with_batch_size_gets_lists_even_from_single_reads():
    assert read(TEN.map(lambda xs: [len(xs)] * len(xs), batch_size=4)) == [4] * 8 + [2] * 2


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_function_that_fails_only_on_a_whole_list_raises(on_error):
    def one_at_a_time(items):
        (item,) = items
        return [item]

    with pytest.raises(ValueError, match="too many values"):
        read(TEN.map(one_at_a_time, batch_size=4, on_error=on_error))


@pytest.mark.slow
def test_noise_is_the_same_with_any_workers():
    with its.Loader(noisy(**PROCESSES)) as loader:
        first, head = list(loader), take(loader, 15)
        state, rest, third = loader.state_dict(), list(loader), list(loader)
    assert len({noise for epoch in (first, head, rest, third) for _, noise in epoch}) == 120
    for workers in (0, 3):
        with its.Loader(noisy(workers=workers, executor="process")) as loader:
            loader.load_state_dict(state)
            assert [list(loader), list(loader)] == [rest, third]


@pytest.mark.slow
@settings(max_examples=4)
@given(st.permutations([{}, {"workers": 3}, PROCESSES]), st.integers(1, 12), st.integers(0, 3))
def test_executors_may_change_at_each_restore(speeds, count, prefetch):
    def make(speed):
        return noisy(**speed).prefetch(prefetch).shuffle(buffer=5, save="replay")

    seen, state = [], make({}).iterate().state_dict()
    for speed in speeds:
        with restored(make(speed), state) as iterator:
            seen += take(iterator, count)
            state = iterator.state_dict()
    assert seen == read(make({}), 3 * count)


def test_work_in_flight_is_bounded():
    pulled = []
    iterator = iter(its.range(10**6).map(lambda x: pulled.append(x) or x).map(int, workers=2))
    take(iterator, 5000)
    assert len(pulled) < 6000


def test_an_upstream_error_comes_at_its_own_position():
    iterator = iter(its.range(50).map(lambda x: 1 // (30 - x)).map(int, workers=2))
    assert len(take(iterator, 30)) == 30
    with pytest.raises(ZeroDivisionError):
        next(iterator)


@pytest.mark.slow
@pytest.mark.parametrize("speed", [{"workers": 1}, {"batch_size": 9}])
def test_an_error_that_waits_its_turn_does_not_keep_the_iterator_alive(speed):
    failing = its.range(9).map(fail_on(2)) if "workers" in speed else its.range(9)
    fn = int if "workers" in speed else lambda xs: list(map(fail_on(2), xs))
    iterator = iter(failing.map(fn, **speed))
    next(iterator)
    gone = weakref.ref(iterator)
    del iterator
    gc.collect()
    assert gone() is None
