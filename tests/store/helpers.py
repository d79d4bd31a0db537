import datetime as dt
import zoneinfo

from iterstate.store import codec, frames

ZONES = [None, dt.UTC, dt.timezone(dt.timedelta(hours=-3), "X"), zoneinfo.ZoneInfo("Europe/Oslo")]


def round_trip(value):
    return codec.unpack(frames.entry_of(frames.dumps("test", value)).packed)
