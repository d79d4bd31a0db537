import collections
import enum

import pytest

import iterstate as its
from iterstate.store import codec, frames

from .helpers import round_trip


def test_a_registered_class_is_found_by_name_and_checked():
    with pytest.raises(TypeError):
        its.register_type(dict)
    with pytest.raises(ValueError, match="another name"):
        its.register_type(collections.namedtuple("Other", "a"), name="Pair")
    data = frames.dumps("test", its.register_type(collections.namedtuple("Moved", "a b"))(1, 2))
    its.register_type(collections.namedtuple("Moved", "b a"))
    assert codec.unpack(frames.entry_of(data).packed) == (2, 1)
    its.register_type(collections.namedtuple("Moved", "a c"))
    with pytest.raises(its.MismatchError, match="fields"):
        codec.unpack(frames.entry_of(data).packed)
    head = bytes(frames.entry_of(data).packed.head).replace(b"Moved", b"Never")
    with pytest.raises(its.MismatchError, match="register_type"):
        codec.unpack(codec.Packed(head, []))


class Split(enum.StrEnum):
    TRAIN = "train"


def test_enum_members_come_back_as_themselves():
    Shape = enum.Enum("Shape", {"SQUARE": (1, 1), "ODD": object()})
    Mode = enum.IntFlag("Mode", "READ WRITE")
    members = [Split.TRAIN, Shape.SQUARE, Shape.ODD, Mode.READ | Mode.WRITE, Mode(0)] * 3
    assert all(a is b for a, b in zip(round_trip(members), members, strict=True))
    assert next(iter(round_trip({Split.TRAIN: 1}))) is Split.TRAIN


def test_an_enum_that_is_gone_or_changed_is_a_mismatch_until_it_is_registered():
    head = bytes(codec.pack(Split.TRAIN).head)
    with pytest.raises(its.MismatchError, match='"OTHER", which the enum Split lacks'):
        codec.unpack(codec.Packed(head.replace(b"TRAIN", b"OTHER"), []))
    renamed = codec.Packed(head.replace(b"Split", b"Elder"), [])
    with pytest.raises(its.MismatchError, match="Import that class"):
        codec.unpack(renamed)
    successor = its.register_type(enum.Enum("Successor", "TRAIN"), name="Elder")
    assert codec.unpack(renamed) is round_trip(successor.TRAIN) is successor.TRAIN
