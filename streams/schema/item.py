"""Validates catalogue updates."""

import re
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec

from ...models.catalogue.availability import Role, get_role, interpret_value, parse_availability, parse_flag
from ...models.catalogue.entry import ItemUpdate
from ...models.catalogue.known_fields import SKU_NAMES
from ...models.catalogue.values import as_number, as_text, as_time, fold_field_names
from ...models.core.clock import get_wall_clock_ms
from ...models.core.ids import MAX_ID_LENGTH
from ...models.core.type_names import normalise_name
from ...models.errors import UserError
from ..config import DateOrder
from .amounts import MAY_BE_AMOUNT_PATTERN, is_money_field, strip_currency
from .event import parse_id
from .messages import MAX_ARRAY_LENGTH, MAX_FIELDS, ItemMessage, Scalar
from .omitted import OmissionCounts
from .timestamps import AmbiguousDateError, parse_time_text, serialize_timestamp, to_millis

TEXT_FIELDS = ("title", "description", "category")
_FLAG_FIELDS = ("available", "deleted")
_DATE_FIELD_PATTERN = re.compile(
    r"date|time|published|created|modified|release|launch|expir|added|[ _](at|on|from|to|since|until)$"
)
_DATE_TEXT_PATTERN = re.compile(r"(?<!\d)(19|20)\d\d(?!\d)|^\d\d?[-/.]\d\d?[-/.]\d\d")
_INTERVAL_PATTERN = re.compile(r"\d{4}-\d\d-\d\d[^/]*/\s*\d{4}-")  # of ISO 8601
_PRICE_NAMES = ("price", "saleprice", "regularprice", "variantprice")
_NO_PRICE_PATTERN = re.compile(r"\s*(n/?a|-*)\s*", re.IGNORECASE)


class _AttributeKind(msgspec.Struct):
    """What an attribute's name says about its values."""

    is_text: bool
    is_plain: bool  # only a currency in the value can change it
    is_date: bool
    is_price: bool
    role: Role | None


def is_date_field(name: str) -> bool:
    return bool(_DATE_FIELD_PATTERN.search(name.casefold()))


def _classify_attribute(name: str) -> _AttributeKind:
    if len(name) > MAX_ID_LENGTH:
        raise UserError(f"attribute {name[:60]!r} has too long a name")
    is_text = name in TEXT_FIELDS or normalise_name(name) in ("name", *SKU_NAMES)
    is_plain = not (is_date_field(name) or is_money_field(name) or get_role(name) or name in _FLAG_FIELDS)
    return _AttributeKind(is_text, is_plain, is_date_field(name), normalise_name(name) in _PRICE_NAMES, get_role(name))


def _parse_flag_field(name: str, value: Any) -> bool:
    flag = parse_availability(value) if name == "available" else parse_flag(value)
    if flag is None:
        words = ", or a word such as in_stock, preorder, out_of_stock or draft" if name == "available" else ""
        raise UserError(f"{name} is {as_text(value)[:60]!r}, but must be true, false, yes, no, 1 or 0{words}")
    return flag


def _parse_text(
    name: str, text: str, kind: _AttributeKind, date_order: DateOrder | None, omitted: OmissionCounts
) -> str:
    """Return a date in ISO 8601, an amount as a plain number, and other text unchanged."""
    if kind.is_date and as_time(text) is None and _DATE_TEXT_PATTERN.search(text) and not _INTERVAL_PATTERN.match(text):
        try:
            date = parse_time_text(text.strip(), date_order, name)
        except UserError as error:
            messages = omitted.ambiguities if isinstance(error, AmbiguousDateError) else omitted.unparsed
            messages.setdefault(name, str(error))
        else:
            return date.isoformat().removesuffix("T00:00:00") if isinstance(date, datetime) else text
    text = strip_currency(text, name)
    if kind.is_price and as_number(text) is None and not _NO_PRICE_PATTERN.fullmatch(text):
        omitted.unparsed.setdefault(name, f"{name} {text[:60]!r} is no amount, so no bound of a filter matches it")
    return text


def _check_availability_value(name: str, role: Role, value: Any, omitted: OmissionCounts) -> None:
    """Record a message in `omitted` if `value` has no known meaning, since the item then stays available."""
    if value in (None, "") or interpret_value(name, role, value) is not None:
        return
    text = as_text(value)[:60]
    is_ambiguous = role == "stock" or (name == "status" and as_number(value) is not None)
    if name == "published":
        if as_time(value) is None:
            omitted.unparsed.setdefault(name, f"published {text!r} is neither a date nor a flag")
    elif is_ambiguous or role == "publication":
        (omitted.ambiguities if is_ambiguous else omitted.unparsed).setdefault(
            name,
            f"{name} {text!r} does not say whether an item is available. Send `available` too, or compute it from the "
            f"""column with a JMESPath, as in --item-column "available=COLUMN != '{text}'\"""",
        )


@lru_cache(64)
def _classify_attributes(names: tuple[str, ...]) -> list[tuple[str, _AttributeKind]]:
    if len(names) > MAX_FIELDS:
        raise UserError(f"an item can have at most {MAX_FIELDS} attributes")
    return [(name, _classify_attribute(name)) for name in names]


def _parse_attributes(record: dict[str, Any], date_order: DateOrder | None, omitted: OmissionCounts) -> None:
    """Parse the fields of `record`, which has no item_id or timestamp, in place."""
    for name, kind in _classify_attributes(tuple(record)):
        value = record[name]
        if type(value) is str and (kind.is_text or (kind.is_plain and not MAY_BE_AMOUNT_PATTERN.search(value))):
            continue
        if name in _FLAG_FIELDS and value is not None:
            if value == "":
                del record[name]
            else:
                record[name] = _parse_flag_field(name, value)
        elif value is None or isinstance(value, Scalar):
            if isinstance(value, str):
                record[name] = _parse_text(name, value, kind, date_order, omitted)
            if kind.role and record.get("available") in (None, ""):
                _check_availability_value(name, kind.role, record[name], omitted)
        elif isinstance(value, list) and all(element is None or isinstance(element, Scalar) for element in value):
            if len(value) > MAX_ARRAY_LENGTH:
                raise UserError(f"attribute {name[:60]!r} has more than {MAX_ARRAY_LENGTH:,} values")
            record[name] = [
                _parse_text(name, element, kind, date_order, omitted)
                if isinstance(element, str) and not kind.is_text
                else element
                for element in value
            ]
        else:
            omitted.fields[name] += 1
            del record[name]


def validate_item(
    record: dict[str, Any],
    arrival_key: list[int],
    date_order: DateOrder | None,
    max_time: int | None = None,
    omitted: OmissionCounts | None = None,
) -> ItemUpdate:
    """Convert `record` to an `ItemUpdate`, or raise if it is invalid.

    `arrival_key` starts with the default time, and breaks ties between updates with equal times. A time after
    `max_time` (by default, the wall clock) is replaced by the default time, because it would block later updates.
    """
    record = fold_field_names(record)
    message = msgspec.convert(
        {name: record.pop(name) for name in ("item_id", "timestamp") if name in record}, ItemMessage
    )
    external_id = parse_id(message.item_id, "item_id")
    if external_id is None:
        raise UserError("item_id is empty")
    time = arrival_key[0] if message.timestamp in (None, "") else to_millis(message.timestamp, date_order)
    if time > (get_wall_clock_ms() if max_time is None else max_time):
        time = arrival_key[0]
    _parse_attributes(record, date_order, omitted or OmissionCounts())
    return ItemUpdate(external_id, [time, *arrival_key], record)


def serialize_update(update: ItemUpdate) -> dict[str, Any]:
    """Return `update` as a message for `decode_items`. The timestamp is omitted if it equals the arrival time."""
    time, arrival_time = update.version[:2]
    return {"item_id": update.external_id, **update.fields} | (
        {} if time == arrival_time else {"timestamp": serialize_timestamp(time)}
    )
