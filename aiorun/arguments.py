"""Checks that refuse a bad argument at the call that supplied it."""

import inspect
import numbers
from collections.abc import Collection

from aiorun.errors import InvalidArgumentError


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < minimum:
        raise InvalidArgumentError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def check_positive(name: str, value: object) -> float:
    """Return `value` as a float above zero."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not float(value) > 0:
        raise InvalidArgumentError(f"{name} must be above 0, not {value}")
    return float(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InvalidArgumentError(f"{name} must be one of {listed}, not {value!r}")


def check_callable(name: str, value: object) -> None:
    if inspect.iscoroutine(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
        raise TypeError(
            f"{name} must be a function, but got the result of calling one: "
            f"pass {value.__name__}, not {value.__name__}(...)"
        )
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")
