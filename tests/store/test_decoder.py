import msgpack
import pytest

import iterstate as its
from iterstate.store import codec


@pytest.mark.parametrize("depth", [201, 100_000])
def test_deep_nesting_is_refused_on_reading(depth):
    with pytest.raises(its.CorruptError, match="200 levels"):
        codec.unpack(codec.Packed(b"\x91" * depth + b"\x00", []))


def tag(name, *parts):
    return msgpack.packb([msgpack.ExtType(0, name), *parts])


@pytest.mark.parametrize(
    "head",
    [b"\xc1", b"\x01\x02", b"\xd4\x09\x00", tag(b"eval", "1"), tag(b"array", "|O", [1], bytes(8))],
)
def test_bad_msgpack_is_corrupt(head):
    with pytest.raises(its.CorruptError):
        codec.unpack(codec.Packed(head, []))
