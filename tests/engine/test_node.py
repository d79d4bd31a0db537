import pytest

import iterstate as its

from ..stages.helpers import TEN
from ..support import (
    read,
)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"read": lambda self, n: [0] * (n + 1)}, "returned 2 elements"),
        ({"read": lambda self, n: None}, "must return a list"),
        ({}, "needs a read"),
    ],
)
def test_a_read_that_breaks_the_rules_is_an_error(methods, message):
    with pytest.raises(Exception, match=message):
        read(TEN.apply(type("Wrong", (its.Stage,), methods)))


def stop(*_):
    raise StopIteration


@pytest.mark.parametrize(
    "pipeline",
    [
        its.range(3).map(stop),
        its.range(3).map(stop, workers=1),
        its.range(3).random_map(stop),
        its.range(3).filter(stop).prefetch(1),
        its.range(3).flat_map(stop),
        its.range(3).scan(stop, 0),
        its.range(3).batch(2, collate=stop),
        its.range(3).interleave(stop, cycle=1),
        its.from_iterable(stop),
    ],
)
def test_stop_iteration_is_no_end_of_data(pipeline):
    with pytest.raises(RuntimeError, match="StopIteration"):
        read(pipeline)
