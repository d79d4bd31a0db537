import datetime as dt
import zoneinfo

import pytest

import iterstate as its
from iterstate.store import codec

from ..support import plain
from .helpers import ZONES, round_trip


def test_pandas_scalars_keep_their_types():
    pd = pytest.importorskip("pandas")
    times = [pd.Timestamp(1), pd.Timestamp(5, tz=zoneinfo.ZoneInfo("Asia/Tokyo")), pd.Timedelta(3)]
    times += [pd.NaT, pd.NA]
    assert plain(round_trip(times)) == plain(times)


def test_times_keep_the_zones_of_pytz_and_dateutil():
    pytz, tz = pytest.importorskip("pytz"), pytest.importorskip("dateutil.tz")
    twice = dt.datetime(2024, 10, 27, 2, 30)  # Oslo's clocks showed this twice.
    times = [pytz.timezone("Europe/Oslo").localize(twice, is_dst=dst) for dst in (True, False)]
    zones = [pytz.UTC, pytz.FixedOffset(90), pytz.timezone("Etc/GMT+3"), pytz.timezone("CET")]
    times += [twice.replace(tzinfo=zone) for zone in [*zones, tz.UTC, tz.tzoffset("X", 60)]]
    assert (plain(round_trip(times)), round_trip(times)) == (plain(times), times)


def test_a_time_zone_that_this_machine_lacks_is_not_damage():
    head = bytes(codec.pack(dt.time(tzinfo=ZONES[-1])).head).replace(b"Oslo", b"Oops")
    with pytest.raises(its.MismatchError, match="Europe/Oops"):
        codec.unpack(codec.Packed(head, []))


def test_torch_sizes_dtypes_devices_and_its_version_keep_their_types():
    torch = pytest.importorskip("torch")
    values = [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1"), torch.__version__]
    assert plain(round_trip(values)) == plain(values)
