from ..support import assert_exact, read
from .helpers import TEN


def test_a_filter_keeps_what_its_function_accepts_across_restores():
    assert read(TEN.filter(lambda x: x % 3)) == [x for x in range(10) if x % 3]
    assert_exact(lambda: TEN.filter(lambda x: x % 3))
