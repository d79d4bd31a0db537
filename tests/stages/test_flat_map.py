import numpy as np
import pytest

import iterstate as its

from ..support import (
    plain,
    read,
    restored,
    state_after,
    unseen,
)
from .helpers import TEN, fail_on


def test_a_flat_map_that_now_gives_less_is_refused():
    state = state_after(TEN.flat_map(unseen(lambda x: [x] * 5)), 4)
    with pytest.raises(its.MismatchError, match="deterministic"):
        next(restored(TEN.flat_map(unseen(lambda x: [x])), state))


def test_unbatch_undoes_batch():
    rows = [{"n": np.int64(i), "t": (f"s{i}", np.full(2, i))} for i in range(5)]
    assert plain(read(its.from_sequence(rows).batch(2).unbatch())) == plain(rows)
    with pytest.raises(ValueError, match="differ in length"):
        read(its.from_sequence([{"a": [1], "b": [1, 2]}]).unbatch())
    with pytest.raises(TypeError, match=r"element\['a'\] is a single str"):
        read(its.from_sequence([{"a": "text"}]).unbatch())


def test_a_retry_cannot_expand_an_iterator_again():
    iterator = iter(its.range(1).map(lambda _: iter(range(6))).flat_map(iter).map(fail_on(2)))
    with pytest.raises(KeyError):
        list(iterator)
    with pytest.raises(its.UnstorableError, match="holds an iterator"):
        next(iterator)
