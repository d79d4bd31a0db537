"""Stored forms of the small immutable types that msgpack lacks."""

import datetime as dt
import decimal
import pathlib
import sys
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

from .errors import UnstorableError, need


def _zone(zone: dt.tzinfo | None) -> list[Any] | None:
    if zone is None:
        return None
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key:
        return ["zoneinfo", zone.key]
    if isinstance(zone, dt.timezone):
        offset = zone.utcoffset(None)
        named = zone.tzname(None) != dt.timezone(offset).tzname(None)
        return ["fixed", offset // dt.timedelta(microseconds=1), *[zone.tzname(None)] * named]
    raise UnstorableError(
        f"the time zone {zone!r} cannot be stored. Use zoneinfo.ZoneInfo or datetime.timezone"
    )


def _make_zone(parts: list[Any] | None) -> dt.tzinfo | None:
    if parts is None:
        return None
    if parts[0] == "zoneinfo":
        return zoneinfo.ZoneInfo(parts[1])
    return dt.timezone(dt.timedelta(microseconds=parts[1]), *parts[2:])


def _day(value: dt.date) -> list[Any]:
    return [value.year, value.month, value.day]


def _clock(value: dt.time | dt.datetime) -> list[Any]:
    digits = [value.hour, value.minute, value.second, value.microsecond]
    return [*digits, _zone(value.tzinfo), value.fold]


def _with_clock(kind: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *parts: kind(*parts[:-2], tzinfo=_make_zone(parts[-2]), fold=parts[-1])


def _timestamp(stamp: Any, zone: Any) -> Any:
    value = need("pandas", "parquet").Timestamp(stamp)
    return value.tz_localize("UTC").tz_convert(_make_zone(zone)) if zone else value


_PARTS: dict[type, tuple[str, Callable[[Any], list[Any]]]] = {
    complex: ("complex", lambda z: [z.real, z.imag]),
    bytearray: ("bytearray", lambda data: [bytes(data)]),
    decimal.Decimal: ("decimal", lambda number: [str(number)]),
    uuid.UUID: ("uuid", lambda value: [value.bytes]),
    dt.date: ("date", _day),
    dt.time: ("time", _clock),
    dt.datetime: ("datetime", lambda moment: _day(moment) + _clock(moment)),
    dt.timedelta: ("timedelta", lambda span: [span.days, span.seconds, span.microseconds]),
    type(pathlib.Path()): ("path", lambda path: [str(path)]),
    pathlib.PurePosixPath: ("posix path", lambda path: [str(path)]),
    pathlib.PureWindowsPath: ("windows path", lambda path: [str(path)]),
}

MAKERS: dict[str, Callable[..., Any]] = {
    "complex": complex,
    "bytearray": lambda data: bytearray(memoryview(data)),
    "decimal": decimal.Decimal,
    "uuid": lambda data: uuid.UUID(bytes=data),
    "date": dt.date,
    "time": _with_clock(dt.time),
    "datetime": _with_clock(dt.datetime),
    "timedelta": dt.timedelta,
    "path": pathlib.Path,
    "posix path": pathlib.PurePosixPath,
    "windows path": pathlib.PureWindowsPath,
    "pandas timestamp": _timestamp,
    "pandas timedelta": lambda span: need("pandas", "parquet").Timedelta(span),
}


def take_apart(value: Any) -> tuple[str, list[Any]] | None:
    """The name of `value`'s maker and the arguments for it, or None if it has none."""
    if type(value) in _PARTS:
        name, parts = _PARTS[type(value)]
        return name, parts(value)
    # pyarrow gives these for nanosecond columns wherever pandas is installed.
    pandas = sys.modules.get("pandas")
    if pandas and type(value) is pandas.Timestamp:
        return "pandas timestamp", [value.to_datetime64(), _zone(value.tzinfo)]
    if pandas and type(value) is pandas.Timedelta:
        return "pandas timedelta", [value.to_timedelta64()]
    return None
