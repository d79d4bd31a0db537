import numpy as np
import pytest

import iterstate as its

from ..stages.helpers import TEN
from ..support import (
    assert_exact,
)


def test_repr_shows_the_stages_and_len_follows_from_them():
    pipeline = its.zip(TEN, TEN.take(0)).map(sum, workers=2).batch(4)
    assert repr(pipeline).startswith("zip(range(start=0, stop=10, step=1), range(")
    assert ".map(on_error='raise', fn=sum, workers=2, executor='thread').batch(size=4" in repr(
        pipeline
    )
    assert pipeline and len(pipeline) == 0
    assert len(TEN.repeat().take(25).batch(4)) == 7


def test_element_spec_gives_the_dtype_and_shape_of_each_leaf():
    element = {"x": np.zeros((2, 3), "f4"), "y": (1, "a"), "z": [1.0, 2.0]}
    spec = its.from_sequence([element]).element_spec()
    assert (spec["x"].dtype, spec["x"].shape) == (np.float32, (2, 3))
    assert repr(spec) == "{'x': float32[2, 3], 'y': (int64, str), 'z': list of float64[2]}"


def test_a_second_pass_over_a_reshuffling_pipeline_warns_once():
    pipeline, fixed = its.range(5).shuffle(), its.range(5).shuffle(reshuffle=False)
    first = list(pipeline)
    with pytest.warns(UserWarning, match="Loader") as caught:
        assert list(pipeline) == list(pipeline) == first
    assert [warning.filename for warning in caught] == [__file__]
    assert list(fixed) == list(fixed)


@pytest.mark.parametrize(("depth", "grow"), [(250, lambda p: p.map(int)), (166, its.concat)])
def test_a_deep_pipeline_works_up_to_a_stated_limit(depth, grow):
    pipeline = its.range(3)
    for _ in range(depth):
        pipeline = grow(pipeline)
    assert assert_exact(lambda: pipeline) == 3
    with pytest.raises(ValueError, match="at most 256 stages deep"):
        for _ in range(256):
            pipeline = grow(pipeline)
