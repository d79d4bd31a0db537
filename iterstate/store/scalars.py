"""Stored forms of the small immutable types that msgpack lacks."""

import datetime as dt
import decimal
import importlib
import pathlib
import sys
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

from ..errors import MismatchError, UnstorableError, need, quoted
from . import frameworks

_ZONE_MAKERS = {
    "pytz": ("pytz.tzinfo", "unpickler"),
    "pytz offset": ("pytz", "FixedOffset"),
    "tzutc": ("dateutil.tz", "tzutc"),
    "tzoffset": ("dateutil.tz", "tzoffset"),
}


def _zone(zone: dt.tzinfo | None) -> list[Any] | None:
    if zone is None:
        return None
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key:
        return ["zoneinfo", zone.key]
    if isinstance(zone, dt.timezone):
        offset = zone.utcoffset(None)
        named = zone.tzname(None) != dt.timezone(offset).tzname(None)
        return ["fixed", offset // dt.timedelta(microseconds=1), *[zone.tzname(None)] * named]
    module, name = type(zone).__module__.partition(".")[0], type(zone).__name__
    if module == "pytz":  # A zone of pytz also fixes one of its offsets, as its pickle does.
        arguments = list(zone.__reduce__()[1])
        return ["pytz offset" if name == "_FixedOffset" else "pytz", *(arguments or ["UTC"])]
    if module == "dateutil" and name in ("tzutc", "tzoffset"):
        offset = zone.utcoffset(None) or dt.timedelta()
        return [name, *([] if name == "tzutc" else [zone.tzname(None), offset.total_seconds()])]
    raise UnstorableError(
        f"the time zone {zone!r} cannot be stored. Use zoneinfo.ZoneInfo or datetime.timezone"
    )


def _make_zone(parts: list[Any] | None) -> dt.tzinfo | None:
    if parts is None:
        return None
    kind, *arguments = parts
    try:
        if kind == "zoneinfo":
            return zoneinfo.ZoneInfo(*arguments)
        if kind == "fixed":
            return dt.timezone(dt.timedelta(microseconds=parts[1]), *parts[2:])
        module, maker = _ZONE_MAKERS[kind]
        zone: dt.tzinfo = getattr(importlib.import_module(module), maker)(*arguments)
        return zone
    except KeyError as error:  # Both zoneinfo and pytz raise one for a zone that they lack.
        raise MismatchError(
            f"it holds the time zone {quoted(parts[1])}, which is unknown here. Update tzdata"
        ) from error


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
    range: ("range", lambda span: [span.start, span.stop, span.step]),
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
    "range": range,
    "time zone": _make_zone,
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
    "pandas NaT": lambda: need("pandas", "parquet").NaT,
    "pandas NA": lambda: need("pandas", "parquet").NA,
    "torch size": lambda *sizes: need("torch", "torch").Size(sizes),
    "torch dtype": frameworks.torch_dtype,
    "torch device": lambda name: need("torch", "torch").device(name),
    "torch version": lambda text: need("torch.torch_version", "torch").TorchVersion(text),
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
    if pandas and (value is pandas.NaT or value is pandas.NA):
        return "pandas NaT" if value is pandas.NaT else "pandas NA", []
    if isinstance(value, dt.tzinfo):
        return "time zone", [_zone(value)]
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Size:
        return "torch size", list(value)
    if torch and type(value) is torch.dtype:
        return "torch dtype", [frameworks.dtype_name(value)]
    if torch and type(value) is torch.device:
        return "torch device", [str(value)]
    if torch and type(value) is torch.torch_version.TorchVersion:
        return "torch version", [str(value)]
    return None


def needs_library(name: str, parts: list[Any]) -> bool:
    """Whether making this value would import a library that the command line can do without."""
    zones = [part[0] for part in parts if isinstance(part, list) and part]
    return name.startswith(("pandas", "torch")) or any(zone in _ZONE_MAKERS for zone in zones)
