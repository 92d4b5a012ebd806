"""Dates and times as the fields that define them, with their zones."""

import re
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

_DAY = ("year", "month", "day")
_CLOCK = ("hour", "minute", "second", "microsecond")
FIELDS: dict[type, tuple[str, ...]] = {
    date: _DAY,
    time: _CLOCK,
    datetime: _DAY + _CLOCK,
    timedelta: ("days", "seconds", "microseconds"),
}
_CLASSES = {cls.__name__: cls for cls in FIELDS}
_ZONE_KEY = re.compile(r"[\w+-]{1,40}(/[\w+-]{1,40}){0,3}", re.ASCII)


def describe_time(value: Any) -> list[Any]:
    cls = type(value)
    fields = [getattr(value, name) for name in FIELDS[cls]]
    extra = [_describe_zone(value.tzinfo), value.fold] if cls in (time, datetime) else []
    return [cls.__name__, fields, *extra]


def build_time(description: Any) -> Any:
    match description:
        case ["date" | "timedelta" as name, list(fields)]:
            return _CLASSES[name](*fields)
        case ["time" | "datetime" as name, list(fields), zone, fold]:
            return _CLASSES[name](*fields, tzinfo=_build_zone(zone), fold=fold)
    raise ValueError("bad time")


def _describe_zone(zone: Any) -> Any:
    if zone is None:
        return None
    if type(zone) is timezone:
        offset, *name = zone.__getinitargs__()  # type: ignore[attr-defined]
        return [offset // timedelta(microseconds=1), *name]
    if type(zone) is ZoneInfo and _ZONE_KEY.fullmatch(zone.key or ""):
        return zone.key
    raise TypeError(
        f"cannot store a time whose zone is a {type(zone).__module__}.{type(zone).__qualname__}: "
        "convert it to a datetime.timezone, or to a zoneinfo.ZoneInfo made from a key"
    )


def _build_zone(description: Any) -> tzinfo | None:
    match description:
        case None:
            return None
        case [int(offset), *name]:
            return timezone(timedelta(microseconds=offset), *name)
        case str(key) if _ZONE_KEY.fullmatch(key):
            return ZoneInfo(key)
    raise ValueError("bad time zone")
