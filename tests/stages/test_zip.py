import iterstate as its

from ..support import (
    read,
)
from .helpers import TEN


def test_zip_computes_nothing_beyond_a_known_end():
    assert read(its.zip(TEN.map(lambda x: 1 / (3 - x)), TEN.take(2)).batch(5, collate=len)) == [2]
