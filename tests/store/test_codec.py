import collections
import dataclasses
import datetime as dt
import decimal
import pathlib
import typing
import uuid
import zoneinfo

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import iterstate as its

from ..support import plain
from .helpers import ZONES, round_trip


@its.register_type
@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: typing.Any


Pair = its.register_type(collections.namedtuple("Pair", "a b"))


atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**300), 2**300),
    st.floats(),
    st.complex_numbers(),
    st.text(st.characters()),
    st.binary(),
    st.decimals(allow_nan=False),
    st.dates(),
    st.timedeltas(),
    st.uuids(),
    st.times(timezones=st.sampled_from(ZONES)),
    st.datetimes(timezones=st.sampled_from(ZONES)),
)


keys = st.recursive(atoms, lambda k: st.tuples(k, k), max_leaves=3)


dtypes = (
    npst.scalar_dtypes() | npst.unicode_string_dtypes() | npst.array_dtypes(allow_subarrays=True)
)


arrays = npst.arrays(dtypes, npst.array_shapes(min_dims=0, min_side=0, max_side=3))


values = st.recursive(
    atoms | arrays | npst.scalar_dtypes().flatmap(npst.from_dtype) | st.sets(keys, max_size=3),
    lambda v: st.lists(v, max_size=12) | st.tuples(v, v) | st.dictionaries(keys, v, max_size=3),
    max_leaves=14,
)


@pytest.mark.slow
@given(values)
def test_values_keep_their_types(value):
    assert plain(round_trip(value)) == plain(value)


@pytest.mark.parametrize(
    "value",
    [
        "\ud800",
        bytearray(b"a"),
        range(2**70, 0, -3),
        collections.deque([(1,), np.int8(2)], maxlen=3),
        np.dtype(">f4"),
        np.dtype("O"),
        np.dtype([("a", "M8[s]"), ("b", "U3")]),
        zoneinfo.ZoneInfo("Asia/Tokyo"),
        frozenset({1, (2,)}),
        uuid.UUID(int=5),
        decimal.Decimal("NaN"),
        pathlib.Path("a/b"),
        pathlib.PurePosixPath("a"),
        pathlib.PureWindowsPath("c:/a"),
        np.str_("a\0"),
        np.bytes_(b"a"),
        np.str_(""),
        Point(1, (2,)),
        Pair(1, [Point(2, None)]),
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        b"x" * (1 << 24),
        np.arange(10**6).reshape(1000, -1).T,
        [{"a": 1, (1,): bytearray()}] * 20,
        [[2**70]] * 20,
    ],
    ids=lambda value: type(value).__name__,
)
def test_unusual_values_keep_their_types(value):
    assert plain(round_trip(value)) == plain(value)


def test_arrays_come_back_writable():
    assert all(a.flags.writeable for a in round_trip([np.zeros(2), np.zeros(10**5)]))


def test_tensors_and_state_dicts_come_back_equal():
    torch = pytest.importorskip("torch")
    base = torch.arange(60000).reshape(300, 200)
    tensors = [base.to(d).T for d in (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int16)]
    tensors += [
        torch.tensor(1j).conj(),
        torch.empty(0, 3),
        base[:1, 5],
        torch.nn.Parameter(torch.ones(2)),
    ]
    assert plain(round_trip(tensors)) == plain(tensors)
    assert round_trip(tensors[-1]).requires_grad
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert round_trip(state)._metadata == state._metadata
    with pytest.raises(its.UnstorableError, match="External"):
        round_trip(base.to("meta"))


def test_jax_arrays_return_to_their_devices():
    jax = pytest.importorskip("jax")
    jnp, second = jax.numpy, jax.devices()[1]
    split = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    ones = jnp.ones(4, jnp.bfloat16)
    for array in (
        ones,
        jnp.asarray(2.0),
        jax.device_put(ones, second),
        jax.device_put(ones, split),
    ):
        back = round_trip(array)
        assert (plain(back), back.sharding, back.weak_type) == (
            plain(array),
            array.sharding,
            array.weak_type,
        )
    assert round_trip(jax.random.key(3)) == jax.random.key(3)
    assert plain(round_trip(np.asarray(ones))) == plain(np.asarray(ones))


class Zone(dt.tzinfo):
    pass


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (object(), "Convert it"),
        (collections.defaultdict(lambda: 0), "factory such as list"),
        (memoryview(b"a"), "Convert it"),
        (msgpack.ExtType(0, b"tuple"), "register_type"),
        (dataclasses.make_dataclass("Free", [])(), r"register_type\(Free\)"),
        (np.array([None]), "tolist"),
        (its.GlobalRNG(), "item of its own"),
        (dt.time(tzinfo=Zone()), "zoneinfo"),
    ],
)
def test_an_unstorable_value_is_located_with_advice(value, advice):
    with pytest.raises(its.UnstorableError, match=rf"state\['a'\]\[20\]\['b'\]: .*{advice}"):
        round_trip({"a": [{"b": 1}] * 20 + [{"b": value}]})


@pytest.mark.parametrize("wrap", [lambda x: [x] + [0] * 9, lambda x: (x,), lambda x: {1: x}])
def test_nesting_ends_at_200_levels(wrap):
    value = 0
    for _ in range(200):
        value = wrap(value)
    assert round_trip(value) == value
    with pytest.raises(its.UnstorableError, match="200 levels"):
        round_trip(wrap(value))


@pytest.mark.parametrize("item", [2**64, -(2**63) - 1, 2**64 - 1, None, b"x", {"a": [2**70]}])
@pytest.mark.parametrize("last", [0, (0,)])
def test_a_long_list_keeps_its_values(item, last):
    value = [item] * 3000 + [last]
    assert plain(round_trip(value)) == plain(value)


@pytest.mark.parametrize("factory", [None, list, int, collections.Counter])
def test_a_defaultdict_keeps_its_factory(factory):
    value = collections.defaultdict(factory, {(1,): [2]})
    assert (plain(round_trip(value)), round_trip(value).default_factory) == (plain(value), factory)


def test_the_error_for_an_image_names_replay():
    image = pytest.importorskip("PIL.Image").new("L", (1, 1))
    iterator = iter(its.range(9).map(lambda _: {"image": image}).shuffle(buffer=3))
    next(iterator)
    with pytest.raises(its.UnstorableError, match='PIL.*save="replay"'):
        iterator.state_dict()


def test_tuples_in_the_attribute_dicts_of_instances_stay_tuples():
    """Python 3.13.0 hides the values of such a dict from `gc.get_referents`."""

    class Row:
        def __init__(self):
            self.span = (1, 2)

    rows = [Row() for _ in range(20)]
    assert round_trip([vars(row) for row in rows]) == [{"span": (1, 2)}] * 20
