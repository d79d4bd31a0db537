import msgpack
import numpy as np
import pytest
import zstandard

import iterstate as its
from iterstate.store import frames


def frame(payload, size, compressed=False, version=1):
    header = frames.HEADER.pack(b"ITST", version, compressed, len(payload), size)
    return header + payload + frames._checksum(header, payload, 0).to_bytes(8, "little")


def document(index, rest=b""):
    index = msgpack.packb(index)
    data = len(index).to_bytes(8, "little") + index + rest
    return frame(data, len(data))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (frame(zstandard.compress(bytes(1 << 28)), 100, True), "stated size"),
        (frame(zstandard.compress(bytes(1 << 28)), 1 << 28, True), "stated size"),
        (frame(zstandard.compress(b"abc") * 2, 3, True), "does not unpack"),
        (document([["", "k", [1]]], b"\x01\x02"), "more than its stated size"),
        (document([["", "k", [1 << 60]]]), "impossible size"),
        (document([["", "k", [5]]]), "cut short"),
        (document([["other", "k", [1]]], b"\x01"), "another kind"),
        (document(5), "index"),
        (document([["", "k", [-1]]]), "impossible size"),
    ],
    ids=range(9),
)
def test_frames_with_right_checksums_and_wrong_sizes_are_corrupt(data, message):
    with pytest.raises(its.CorruptError, match=message):
        frames.entry_of(data)


def test_a_later_format_is_not_taken_for_damage():
    with pytest.raises(its.Error, match="Upgrade") as caught:
        frames.entry_of(frame(b"", 0, version=frames.VERSION + 1))
    assert not isinstance(caught.value, its.CorruptError)


def test_weights_are_stored_as_they_are_and_text_is_compressed():
    weights = np.random.default_rng(0).standard_normal(1 << 20, np.float32)
    assert weights.tobytes() in frames.dumps("test", weights)
    assert len(frames.dumps("test", [f"line {i}" for i in range(10**5)])) < 200_000
