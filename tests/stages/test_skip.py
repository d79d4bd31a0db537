import iterstate as its

from ..support import (
    read,
)
from .helpers import TEN


def test_skipping_an_indexed_pipeline_is_free():
    calls = []
    pipeline = its.concat(TEN, its.range(7).shuffle().map(lambda x: calls.append(x) or x).repeat())
    assert len(read(pipeline.enumerate().skip(10**15), 2)) == len(calls) == 2
