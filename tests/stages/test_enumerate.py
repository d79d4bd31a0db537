from ..support import read
from .helpers import TEN


def test_the_numbers_are_the_positions_however_the_elements_are_read():
    numbered, expected = TEN.map(str).enumerate(), list(enumerate("0123456789"))
    assert read(numbered) == sorted(read(numbered.shuffle())) == expected
    assert read(numbered.shard(1, 3)) == expected[1::3]
