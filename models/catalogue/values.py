"""Converts attribute values, typed (JSON) or textual (CSV), to text, numbers, booleans or dates."""

import re
from bisect import bisect_right
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from math import isfinite
from typing import Any

import numpy as np

from ..core.clock import DAY_MS, EPOCH_UNIT_THRESHOLDS, HOUR_MS, MINUTE_MS, MS_PER_EPOCH_UNIT, SECOND_MS
from ..core.compact_dates import COMPACT_DATE_RANGES, parse_compact_date
from ..core.jit import Array

AttributeValue = str | int | float | bool | list[Any] | None
MAX_INDEXED_VALUE_LENGTH = 64
_DATE_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d|[A-Z][a-z]{2}, \d).{0,40}$")
_DURATION_PATTERN = re.compile(r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*([smhdw])\s*")
_MS_PER_UNIT = {"s": SECOND_MS, "m": MINUTE_MS, "h": HOUR_MS, "d": DAY_MS, "w": 7 * DAY_MS}
_BOOLEAN_BY_TEXT = {
    "true": True,
    "yes": True,
    "y": True,
    "1": True,
    "false": False,
    "no": False,
    "n": False,
    "0": False,
}


def fold_field_names(fields: Mapping[str, AttributeValue]) -> dict[str, AttributeValue]:
    """Return `fields` with case-folded names, because file headers use letter case inconsistently."""
    return dict(zip(map(str.casefold, fields), fields.values(), strict=True))


def to_value_list(value: AttributeValue) -> list[Any]:
    """Return the non-null elements of a list, or a scalar as a list of one element (empty for None)."""
    return [element for element in (value if isinstance(value, list) else [value]) if element is not None]


def as_text(value: Any) -> str:
    """Return the canonical text of `value`, which is equal for 7, 7.0 and "7"."""
    if type(value) is str:
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_boolean(value: Any) -> bool | None:
    return _BOOLEAN_BY_TEXT.get(as_text(value).strip().casefold())


def as_number(value: Any) -> float | None:
    """Return `value` as a finite float, or None if it is not one."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if isfinite(number) else None


def as_date(value: Any) -> float | None:
    """Return the epoch milliseconds of an ISO 8601 or RFC 2822 (RSS) date, or None. The default zone is UTC."""
    return _parse_date(value) if isinstance(value, str) and _DATE_PATTERN.match(value) else None


@lru_cache(1 << 16)
def _parse_date(text: str) -> float | None:
    try:
        date = datetime.fromisoformat(text) if text[0].isdigit() else parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() * SECOND_MS
    except (ValueError, OverflowError):
        return None


def parse_duration(value: Any) -> float | None:
    """Return a duration such as `6h` in milliseconds, or None."""
    match = _DURATION_PATTERN.fullmatch(value) if isinstance(value, str) else None
    return match and float(match[1]) * _MS_PER_UNIT[match[2]]


def to_epoch_ms(numbers: Array) -> Array:
    """Convert epoch times in any unit, and compact dates, to epoch milliseconds."""
    times_ms = numbers * np.take(MS_PER_EPOCH_UNIT, np.searchsorted(EPOCH_UNIT_THRESHOLDS, numbers, "right"))
    is_compact_date = np.searchsorted(np.ravel(COMPACT_DATE_RANGES), numbers, "right") % 2 == 1
    distinct_numbers, indices = np.unique(numbers[is_compact_date], return_inverse=True)
    times_ms[is_compact_date] = np.array([as_time(number) for number in distinct_numbers.tolist()])[indices]
    return times_ms


def as_time(value: Any) -> float | None:
    """Return the epoch milliseconds of a date, a compact date or an epoch time in any unit, or None."""
    number = as_number(value)
    if number is None:
        return as_date(value)
    date = parse_compact_date(number)
    return (
        date.timestamp() * SECOND_MS
        if date
        else number * MS_PER_EPOCH_UNIT[bisect_right(EPOCH_UNIT_THRESHOLDS, number)]
    )


def extend_to_end_of_day(value: Any, time: float) -> float:
    """Return the last millisecond of the day if `value` is a date without a time of day, else `time`."""
    number = as_number(value)
    if number is None:
        is_date_only = len(value) == len("2027-01-04")
    else:
        is_date_only = number < COMPACT_DATE_RANGES[0][1] and parse_compact_date(number) is not None
    return time + DAY_MS - 1 if is_date_only else time
