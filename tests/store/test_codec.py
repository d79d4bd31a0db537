import collections
import dataclasses
import datetime as dt
import decimal
import enum
import pathlib
import typing
import uuid
import zoneinfo

import msgpack
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import iterstate as its
from iterstate.store import codec, frames

from ..support import plain


def trip(value):
    return codec.unpack(frames.entry_of(frames.dumps("test", value)).packed)


@its.register_type
@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: typing.Any


Pair = its.register_type(collections.namedtuple("Pair", "a b"))
ZONES = [None, dt.UTC, dt.timezone(dt.timedelta(hours=-3), "X"), zoneinfo.ZoneInfo("Europe/Oslo")]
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


@given(values)
def test_values_keep_their_types(value):
    assert plain(trip(value)) == plain(value)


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
    assert plain(trip(value)) == plain(value)


def test_arrays_come_back_writable():
    assert all(a.flags.writeable for a in trip([np.zeros(2), np.zeros(10**5)]))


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
    assert plain(trip(tensors)) == plain(tensors)
    assert trip(tensors[-1]).requires_grad
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert trip(state)._metadata == state._metadata
    with pytest.raises(its.UnstorableError, match="External"):
        trip(base.to_sparse())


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
        back = trip(array)
        assert (plain(back), back.sharding, back.weak_type) == (
            plain(array),
            array.sharding,
            array.weak_type,
        )
    assert trip(jax.random.key(3)) == jax.random.key(3)
    assert plain(trip(np.asarray(ones))) == plain(np.asarray(ones))


def test_pandas_scalars_keep_their_types():
    pd = pytest.importorskip("pandas")
    times = [pd.Timestamp(1), pd.Timestamp(5, tz=zoneinfo.ZoneInfo("Asia/Tokyo")), pd.Timedelta(3)]
    times += [pd.NaT, pd.NA]
    assert plain(trip(times)) == plain(times)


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
        trip({"a": [{"b": 1}] * 20 + [{"b": value}]})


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


@pytest.mark.parametrize("wrap", [lambda x: [x] + [0] * 9, lambda x: (x,), lambda x: {1: x}])
def test_nesting_ends_at_200_levels(wrap):
    value = 0
    for _ in range(200):
        value = wrap(value)
    assert trip(value) == value
    with pytest.raises(its.UnstorableError, match="200 levels"):
        trip(wrap(value))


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


def frame(payload, size, compressed=False, version=1):
    header = frames._HEADER.pack(b"ITST", version, compressed, len(payload), size)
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


@pytest.mark.parametrize("item", [2**64, -(2**63) - 1, 2**64 - 1, None, b"x", {"a": [2**70]}])
@pytest.mark.parametrize("last", [0, (0,)])
def test_a_long_list_keeps_its_values(item, last):
    value = [item] * 3000 + [last]
    assert plain(trip(value)) == plain(value)


class Split(enum.StrEnum):
    TRAIN = "train"


def test_enum_members_come_back_as_themselves():
    Shape = enum.Enum("Shape", {"SQUARE": (1, 1), "ODD": object()})
    Mode = enum.IntFlag("Mode", "READ WRITE")
    members = [Split.TRAIN, Shape.SQUARE, Shape.ODD, Mode.READ | Mode.WRITE, Mode(0)] * 3
    assert all(a is b for a, b in zip(trip(members), members, strict=True))
    assert next(iter(trip({Split.TRAIN: 1}))) is Split.TRAIN


def test_an_enum_that_is_gone_or_changed_is_a_mismatch_until_it_is_registered():
    head = bytes(codec.pack(Split.TRAIN).head)
    with pytest.raises(its.MismatchError, match='"OTHER", which the enum Split lacks'):
        codec.unpack(codec.Packed(head.replace(b"TRAIN", b"OTHER"), []))
    renamed = codec.Packed(head.replace(b"Split", b"Elder"), [])
    with pytest.raises(its.MismatchError, match="Import that class"):
        codec.unpack(renamed)
    successor = its.register_type(enum.Enum("Successor", "TRAIN"), name="Elder")
    assert codec.unpack(renamed) is trip(successor.TRAIN) is successor.TRAIN


@pytest.mark.parametrize("factory", [None, list, int, collections.Counter])
def test_a_defaultdict_keeps_its_factory(factory):
    value = collections.defaultdict(factory, {(1,): [2]})
    assert (plain(trip(value)), trip(value).default_factory) == (plain(value), factory)


def test_times_keep_the_zones_of_pytz_and_dateutil():
    pytz, tz = pytest.importorskip("pytz"), pytest.importorskip("dateutil.tz")
    twice = dt.datetime(2024, 10, 27, 2, 30)  # Oslo's clocks showed this twice.
    times = [pytz.timezone("Europe/Oslo").localize(twice, is_dst=dst) for dst in (True, False)]
    zones = [pytz.UTC, pytz.FixedOffset(90), pytz.timezone("Etc/GMT+3"), pytz.timezone("CET")]
    times += [twice.replace(tzinfo=zone) for zone in [*zones, tz.UTC, tz.tzoffset("X", 60)]]
    assert (plain(trip(times)), trip(times)) == (plain(times), times)


def test_a_time_zone_that_this_machine_lacks_is_not_damage():
    head = bytes(codec.pack(dt.time(tzinfo=ZONES[-1])).head).replace(b"Oslo", b"Oops")
    with pytest.raises(its.MismatchError, match="Europe/Oops"):
        codec.unpack(codec.Packed(head, []))


def test_torch_sizes_dtypes_devices_and_its_version_keep_their_types():
    torch = pytest.importorskip("torch")
    values = [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1"), torch.__version__]
    assert plain(trip(values)) == plain(values)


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
    assert trip([vars(row) for row in rows]) == [{"span": (1, 2)}] * 20
