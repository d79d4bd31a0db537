"""Stored forms of the small value types that msgpack lacks, such as dates, paths and dtypes."""

import datetime as dt
import decimal
import functools
import pathlib
import pkgutil
import sys
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

from ..errors import MismatchError, UnstorableError, need, quoted
from .frameworks import dtype_name, torch_dtype
from .trees import ObjectList

_ZONE_MAKERS = {
    "pytz": "pytz.tzinfo:unpickler",
    "pytz offset": "pytz:FixedOffset",
    "tzutc": "dateutil.tz:tzutc",
    "tzoffset": "dateutil.tz:tzoffset",
}


def _zone(zone: dt.tzinfo | None) -> list[Any] | None:
    """Return the stored form of a time zone: its kind, and the arguments that make it again."""
    if zone is None:
        return None
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key:
        return ["zoneinfo", zone.key]
    if isinstance(zone, dt.timezone):
        offset = zone.utcoffset(None)
        named = zone.tzname(None) != dt.timezone(offset).tzname(None)
        return ["fixed", offset // dt.timedelta(microseconds=1), *[zone.tzname(None)] * named]
    module, name = type(zone).__module__.partition(".")[0], type(zone).__name__
    if module == "pytz":  # A pytz zone includes its current offset, so store what pickle would.
        arguments = list(zone.__reduce__()[1])
        return ["pytz offset" if name == "_FixedOffset" else "pytz", *(arguments or ["UTC"])]
    if module == "dateutil" and name in ("tzutc", "tzoffset"):
        offset = zone.utcoffset(None) or dt.timedelta()
        return [name, *([] if name == "tzutc" else [zone.tzname(None), offset.total_seconds()])]
    advice = "Use zoneinfo.ZoneInfo or datetime.timezone"
    raise UnstorableError(f"the time zone {zone!r} cannot be stored. {advice}")


def _make_zone(parts: list[Any] | None) -> dt.tzinfo | None:
    if parts is None:
        return None
    kind, *arguments = parts
    try:
        if kind == "zoneinfo":
            return zoneinfo.ZoneInfo(*arguments)
        if kind == "fixed":
            return dt.timezone(dt.timedelta(microseconds=parts[1]), *parts[2:])
        zone: dt.tzinfo = pkgutil.resolve_name(_ZONE_MAKERS[kind])(*arguments)
        return zone
    except KeyError as error:  # Both zoneinfo and pytz raise one for a zone that they lack.
        text = f"it holds the time zone {quoted(parts[1])}, which is unknown here"
        raise MismatchError(f"{text}. Update tzdata") from error


def _day(value: dt.date) -> list[Any]:
    return [value.year, value.month, value.day]


def _clock(value: dt.time | dt.datetime) -> list[Any]:
    digits = [value.hour, value.minute, value.second, value.microsecond]
    return [*digits, _zone(value.tzinfo), value.fold]


def _with_clock(kind: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *parts: kind(*parts[:-2], tzinfo=_make_zone(parts[-2]), fold=parts[-1])


def _timestamp(stamp: Any, zone: Any) -> Any:
    value = _pandas().Timestamp(stamp)
    return value.tz_localize("UTC").tz_convert(_make_zone(zone)) if zone else value


def _text(value: object) -> list[str]:
    return [str(value)]


def _pandas() -> Any:
    return need("pandas", "parquet")


def _torch_version(text: str) -> Any:
    return need("torch.torch_version", "torch").TorchVersion(text)


# For each stored tag: the type, a function that splits a value into parts, and its inverse. A type
# from an optional library is given by name. pyarrow returns pandas types for nanosecond columns.
_FORMS: dict[str, tuple[type | str, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "complex": (complex, lambda z: [z.real, z.imag], complex),
    "range": (range, lambda span: [span.start, span.stop, span.step], range),
    "bytearray": (bytearray, lambda data: [bytes(data)], lambda data: bytearray(memoryview(data))),
    "object list": (ObjectList, lambda items: [list(items)], ObjectList),
    "decimal": (decimal.Decimal, _text, decimal.Decimal),
    "uuid": (uuid.UUID, lambda value: [value.bytes], lambda data: uuid.UUID(bytes=data)),
    "date": (dt.date, _day, dt.date),
    "time": (dt.time, _clock, _with_clock(dt.time)),
    "datetime": (dt.datetime, lambda value: _day(value) + _clock(value), _with_clock(dt.datetime)),
    "timedelta": (dt.timedelta, lambda t: [t.days, t.seconds, t.microseconds], dt.timedelta),
    "time zone": (dt.tzinfo, lambda zone: [_zone(zone)], _make_zone),
    "path": (type(pathlib.Path()), _text, pathlib.Path),
    "posix path": (pathlib.PurePosixPath, _text, pathlib.PurePosixPath),
    "windows path": (pathlib.PureWindowsPath, _text, pathlib.PureWindowsPath),
    "pandas timestamp": ("pandas:Timestamp", lambda t: [t.asm8, _zone(t.tzinfo)], _timestamp),
    "pandas timedelta": ("pandas:Timedelta", lambda t: [t.asm8], lambda t: _pandas().Timedelta(t)),
    "pandas NaT": ("pandas:NaT.__class__", lambda _: [], lambda: _pandas().NaT),
    "pandas NA": ("pandas:NA.__class__", lambda _: [], lambda: _pandas().NA),
    "torch size": ("torch:Size", list, lambda *sizes: need("torch", "torch").Size(sizes)),
    "torch dtype": ("torch:dtype", lambda dtype: [dtype_name(dtype)], torch_dtype),
    "torch device": ("torch:device", _text, lambda name: need("torch", "torch").device(name)),
    "torch version": ("torch:torch_version.TorchVersion", _text, _torch_version),
}
MAKERS = {tag: make for tag, (_, _, make) in _FORMS.items()}


@functools.cache
def _tag_of(kind: type) -> str | None:
    """Return the tag of exactly this type. Only time zones may be subclasses."""
    for tag, (known, _, _) in _FORMS.items():
        if isinstance(known, str) and sys.modules.get(known.partition(":")[0]):
            known = pkgutil.resolve_name(known)
        if kind is known:
            return tag
    return "time zone" if issubclass(kind, dt.tzinfo) else None


def take_apart(value: Any) -> tuple[str, list[Any]] | None:
    """Return a value's tag and the arguments for `MAKERS[tag]`, or None for an unknown type."""
    kind: type = type(value)
    tag = _tag_of(kind)
    return (tag, _FORMS[tag][1](value)) if tag else None


def needs_library(name: str, parts: list[Any]) -> bool:
    """Return whether making this value would import a library, which `iterstate show` avoids."""
    firsts = (part[0] for part in parts if isinstance(part, list) and part)
    zones = [first for first in firsts if isinstance(first, str) and name != "object list"]
    return name.startswith(("pandas", "torch")) or any(zone in _ZONE_MAKERS for zone in zones)
