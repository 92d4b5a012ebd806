"""Whether values are plain data: the only arguments for which a proof of purity holds."""

import locale
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta, timezone
from enum import EnumType
from itertools import chain
from operator import attrgetter
from typing import Any
from uuid import UUID

import numpy as np

# A structured scalar (`np.void`) is missing on purpose: it is a writable view of its array.
# So is `Decimal`, whose arithmetic reads and changes a context that each thread has to itself.
SCALARS: frozenset[type] = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, timedelta, UUID}
    | {np.dtype(code).type for code in np.typecodes["All"] if code not in "OV"}
)
DATES: frozenset[type] = frozenset({date, datetime, time})  # not all of them are plain
MAPPINGS: frozenset[type] = frozenset({dict, Counter, OrderedDict})
SETS: frozenset[type] = frozenset({set, frozenset})
CONTAINERS = MAPPINGS | SETS | {tuple, list, deque}

# Sets are not plain: the same set iterates in another order in another process.
PLAIN = SCALARS | DATES | (CONTAINERS - SETS) | {np.ndarray, bytearray}
_IMMUTABLE = SCALARS | DATES | {tuple}

_METACLASSES = {type, EnumType, type(np.dtype)}

# Deeper data could not be pickled either.
_MAX_DEPTH = 100
_SHALLOW, _SMALL = 2, 100_000


def all_plain(items: Sequence[Any]) -> bool:
    """Whether each item is a number, string, date, array, or a list, tuple or dict of such.

    Types must be exact, since a subclass can run any code, and arrays must not hold objects.
    """
    return types_within(items, PLAIN) is not None


def all_immutable(items: Sequence[Any]) -> bool:
    """Whether each item is plain data that nothing can change, at any depth."""
    return types_within(items, _IMMUTABLE) is not None


def types_within(
    items: Sequence[Any], allowed: frozenset[type], *, wary: bool = False
) -> set[type] | None:
    """The types of `items` and of all they hold, or None if one is not allowed.

    It takes a whole level of nesting at a time, so that the loops over elements run in C.
    Being `wary` takes longer, and avoids calling a metaclass's own `__hash__` or `__eq__`.
    """
    found: set[type] = set()
    opened: dict[int, Any] = {}
    for depth in range(_MAX_DEPTH):
        types = _types_of(items, wary)
        if types is None or not types <= allowed:
            return None
        found |= types
        if np.ndarray in types:
            arrays = _of_type(items, types, frozenset({np.ndarray}))
            if any(map(attrgetter("dtype.hasobject"), arrays)):
                return None
        if not types.isdisjoint(DATES) and not _dates_are_plain(_of_type(items, types, DATES)):
            return None
        if types.isdisjoint(CONTAINERS):
            return found
        containers = _of_type(items, types, CONTAINERS)
        # Opening each container once ends cycles, and keeps shared parts from multiplying. That
        # costs more than the rest, and is not worth it for a few levels of small records.
        if depth > _SHALLOW or sum(map(len, containers)) > _SMALL:
            level = dict(zip(map(id, containers), containers, strict=True))
            for repeated in level.keys() & opened.keys():
                del level[repeated]
            opened |= level
            containers = list(level.values())
        items = list(chain.from_iterable(containers))
        if not types.isdisjoint(MAPPINGS):
            mappings = _of_type(containers, types & CONTAINERS, MAPPINGS)
            items += chain.from_iterable(map(dict.values, mappings))
    return None


def _dates_are_plain(dates: Sequence[Any]) -> bool:
    """Whether they run none of the user's code, and would behave alike in another process."""
    if locale.setlocale(locale.LC_TIME) != "C":  # it names the months, and workers start with "C"
        return False
    zones = {
        id(zone): zone for each in dates if (zone := getattr(each, "tzinfo", None)) is not None
    }
    return all(type(zone) is timezone or _is_shared_zone(zone) for zone in zones.values())


def _is_shared_zone(zone: Any) -> bool:
    # Arithmetic asks whether two zones are one object, and pickling keeps that only for these.
    cls = getattr(sys.modules.get("zoneinfo"), "ZoneInfo", None)
    try:
        return type(zone) is cls and zone is cls(zone.key)
    except (TypeError, ValueError, LookupError):  # it was made from a file
        return False


def _types_of(items: Sequence[Any], wary: bool) -> set[type] | None:
    types = list(map(type, items))
    if wary and not set(map(type, types)) <= _METACLASSES:
        return None
    try:
        # Most chunks are of one type, and counting is faster than hashing.
        return {types[0]} if types and types.count(types[0]) == len(types) else set(types)
    except TypeError:  # a metaclass made its classes unhashable
        return None


def _of_type(items: Sequence[Any], present: set[type], wanted: frozenset[type]) -> Sequence[Any]:
    return items if present <= wanted else [item for item in items if type(item) in wanted]
