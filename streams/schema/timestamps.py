"""Converts timestamps in common formats to epoch milliseconds."""

import re
from bisect import bisect_right
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache

from dateutil import parser

from ...models.core.clock import DAY_MS, EPOCH_UNIT_THRESHOLDS, MS_PER_EPOCH_UNIT, SECOND_MS, get_wall_clock_ms
from ...models.core.compact_dates import COMPACT_DATE_RANGES, parse_compact_date
from ...models.errors import UserError
from ..config import DateOrder

ROUNDING_TOLERANCE_MS = 0.0004  # as a float, 1.001 s is just under 1001 ms; microseconds are still truncated

MAX_TIME_LENGTH = 100  # characters

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY_MONTH_PATTERN = re.compile(r"(\d{1,2})[-/.](\d{1,2})[-/.]\d{2,4}\b")
_EPOCH_MS_RANGE = COMPACT_DATE_RANGES[1][1], COMPACT_DATE_RANGES[2][0]  # the fast path, which skips unit detection
# JavaScript, Go and Java append a redundant zone name to the offset.
_ZONE_NAME_PATTERN = re.compile(r"(\d:\d\d(?:\.\d+)?\s*(?:GMT|UTC)?(?:Z|[-+]\d\d:?\d\d))(?:\[|\s+[(A-Z+-]).*")
_OFFSET_PREFIX_PATTERN = re.compile(r"(?:GMT|UTC)\s*(?=[-+]\d)")  # dateutil would reverse the sign, as POSIX does
_YEAR_FIRST_PATTERN = re.compile(r"^(\d{4})\s*[年년.]\s*(\d\d?)\s*[月월.]\s*(\d\d?)\s*[日일.]")
_MONTH_NAME_LANGUAGES = "de fr es it pt nl sv da nb fi pl cs ro hu tr ru uk el id"
_DEFAULT_DATES = (datetime(2000, 1, 1), datetime(2004, 3, 3))


class AmbiguousDateError(UserError):
    """A date can be read either day first or month first."""

    pass


def serialize_timestamp(millis: int) -> int | str:
    """Return a value that `to_millis` converts back to `millis`.

    A time before 1977 becomes ISO 8601 text, because the number would be read as seconds or as a compact date.
    """
    return millis if millis >= COMPACT_DATE_RANGES[1][1] else (_EPOCH + timedelta(milliseconds=millis)).isoformat()


def format_utc_time(millis: int) -> str:
    return f"{datetime.fromtimestamp(millis / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"


def infer_date_order(text: str) -> DateOrder | None:
    """Return the date order of an unambiguous date such as 29-01-2021, or else None."""
    match = _DAY_MONTH_PATTERN.match(text.strip())
    if match and (int(match[1]) > 12) != (int(match[2]) > 12):
        return "day-first" if int(match[1]) > 12 else "month-first"
    return None


def to_millis(value: float | str | datetime, date_order: DateOrder | None = None) -> int:
    """Convert `value` to epoch milliseconds. A time without a zone is UTC."""
    if type(value) is int and _EPOCH_MS_RANGE[0] <= value < _EPOCH_MS_RANGE[1]:
        return validate_timestamp(value)
    if isinstance(value, str):
        value = parse_time_text(value.strip(), date_order)
    if not isinstance(value, datetime):
        value = parse_compact_date(value) or value
    if isinstance(value, datetime):
        value = (value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)
    elif 0 <= value < 1e20:
        value = int(value * MS_PER_EPOCH_UNIT[bisect_right(EPOCH_UNIT_THRESHOLDS, value)] + ROUNDING_TOLERANCE_MS)
    else:
        raise UserError(f"timestamp {value} is not a time since 1970")
    return validate_timestamp(value)


def validate_timestamp(millis: int, name: str = "timestamp") -> int:
    """Return `millis`. Raise `UserError`, citing `name`, if it is negative or over a day ahead of the wall clock."""
    if millis < 0:
        raise UserError(f"{name} is before 1970")
    if millis > get_wall_clock_ms() + DAY_MS:
        raise UserError(f"{name} is more than a day ahead of the clock")
    return millis


def parse_time_text(text: str, date_order: DateOrder | None, name: str = "timestamp") -> float | datetime:
    """Return `text` as a number or a date. `name` is the field to cite in an error."""
    if len(text) > MAX_TIME_LENGTH:
        raise UserError(f"{name} {text[:60]!r} is too long to be a time")
    with suppress(ValueError):
        return datetime.fromisoformat(text) if not text.replace(".", "").isdigit() else float(text)
    text = _OFFSET_PREFIX_PATTERN.sub(" ", _ZONE_NAME_PATTERN.sub(r"\1", text))
    text = _YEAR_FIRST_PATTERN.sub(r"\1-\2-\3 ", text)
    match = _DAY_MONTH_PATTERN.match(text)
    inferred_order = infer_date_order(text)
    if date_order and inferred_order and date_order != inferred_order:
        raise UserError(f"{name} {text!r} is {inferred_order}, but the dates are read {date_order}")
    if match and not (date_order or inferred_order) and int(match[1]) != int(match[2]):
        raise AmbiguousDateError(
            f"{name} {text!r} can be read day first or month first: "
            "say which with --date-order day-first or --date-order month-first, or use ISO 8601"
        )
    dayfirst = bool(match) and (date_order or inferred_order) == "day-first"
    date = _parse_complete_date(text, dayfirst, None) or _parse_complete_date(text, dayfirst, _load_regional_names())
    if date is None:
        raise UserError(f"{name} {text[:60]!r} is neither an epoch time nor a date (with a numeric zone, if any)")
    return date


def _parse_complete_date(text: str, dayfirst: bool, names: parser.parserinfo | None) -> datetime | None:
    try:
        # dateutil takes missing components from `default`. Two different defaults reveal whether any was missing.
        first_result, second_result = (
            parser.parse(text, names, default=default_date, dayfirst=dayfirst, tzinfos=_resolve_zone)
            for default_date in _DEFAULT_DATES
        )
        return first_result if first_result == second_result else None
    except Exception:  # dateutil also propagates the exceptions of the functions that it calls
        return None


@cache
def _load_regional_names() -> parser.parserinfo:
    """Return dateutil's vocabulary with the month names of other languages, from Unicode CLDR."""
    from babel.dates import get_month_names

    name_tables = [
        get_month_names(width, locale=language)
        for language in _MONTH_NAME_LANGUAGES.split()
        for width in ("wide", "abbreviated")
    ]
    months = [tuple(names[month].rstrip(".") for names in name_tables) for month in range(1, 13)]
    fillers = [*parser.parserinfo.JUMP, "de", "um", "à", "г"]
    return type("RegionalNames", (parser.parserinfo,), {"MONTHS": months, "JUMP": fillers})()


def _resolve_zone(name: str | None, offset: int | None) -> int | None:
    if offset and abs(offset) * SECOND_MS >= DAY_MS:
        raise ValueError(offset)
    if name and offset is None:
        raise ValueError(name)  # a name without an offset is ambiguous: CST is three different zones
    return offset
