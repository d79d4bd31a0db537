from ..support import (
    read,
)
from .helpers import TEN


def test_repeating_nothing_ends_but_a_pass_may_be_empty_by_chance():
    assert (
        read(TEN.filter(lambda _: False).repeat())
        == read(TEN.shuffle().filter(lambda _: False).repeat())
        == []
    )
    assert read(TEN.shuffle().take(1).filter(lambda x: x == 3).repeat(), 5) == [3] * 5
