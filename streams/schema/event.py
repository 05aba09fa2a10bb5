"""Defines the event fields. The event message, the event archive's columns and validation are derived from them."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct, structs

from ...models.config import PURCHASE
from ...models.core.ids import MAX_ID_LENGTH, parse_external_id
from ...models.core.type_names import normalise_event_type
from ...models.errors import UserError
from ..config import DateOrder, ReadSettings
from .amounts import parse_amount
from .crawlers import has_crawler_context, is_crawler
from .event_names import SKIPPED, is_rating_type, is_void_order, resolve_event_type
from .messages import Fields, Id, Name, Time, check_nesting
from .omitted import OmissionCounts
from .timestamps import serialize_timestamp, to_millis, validate_timestamp

MAX_EVENT_VALUE = 10**15
RETURN, DISLIKE = "return", "dislike"
CRAWLER, VOID_ORDER = "(crawler)", "(cancelled order)"  # the names under which skipped events are counted
FIVE_STAR_MIN_RATING = 3.0
PRICED_TYPES = (PURCHASE, RETURN, "refund")
RETURNABLE_TYPES = (PURCHASE, "click")  # an order export may have no types, so that its events are clicks
# Placeholders that databases, data frames and trackers write for a missing id. Accepting one as a visitor id would
# merge the histories of unrelated visitors.
NULL_ID_VALUES = frozenset(
    {"NULL", "null", "Null", "(null)", "\\N", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "None", "nil"}
    | {"undefined", "(not set)", "[object Object]", "00000000-0000-0000-0000-000000000000", "-1", "-", "none", "NONE"}
    | {
        spelling
        for word in ("guest", "anonymous", "anon", "anonymous_user", "unknown", "undefined", "not set", "false")
        for spelling in (word, word.capitalize(), word.upper())
    }
    | {"AnonymousUser", "anonymousUser"}  # of Django and Spring
)
GUEST_USER_ID = "0"  # WordPress's and PrestaShop's id of every guest, but a real id in logs that count from 0
ORDER_SESSION_PREFIX = "order:"  # a guest's order without a session is a session of its own
ROUNDED_ID_PATTERN = r"^\d([.,]\d+)?[Ee]\+\d\d$"


class EventField(NamedTuple):
    """The wire type, parser and archive type of one event field."""

    wire_type: Any  # the type in JSON
    parse_value: Callable[[Any, str], Any]  # (raw value, field name) -> parsed value; raises UserError
    description: str | None = None
    arrow_type: str = "string"  # the column type in the event archive
    is_optional: bool = False  # if true, an invalid value is dropped and the event is kept


def parse_id(value: str | float | None, field_name: str) -> str | None:
    """Return `value` as an external id. Raise `UserError` if it was rounded to scientific notation."""
    text = value if type(value) is str and 0 < len(value) <= MAX_ID_LENGTH else parse_external_id(value, field_name)
    if text and "+" in text and re.match(ROUNDED_ID_PATTERN, text):
        raise UserError(
            f"{field_name} {text!r} has lost digits, as long numbers do in a spreadsheet: save the ids as text"
        )
    return text


def parse_nullable_id(value: str | float | None, field_name: str) -> str | None:
    """Return `value` as an external id, or None if it is one of `NULL_ID_VALUES`."""
    text = parse_id(value, field_name)
    return None if text in NULL_ID_VALUES else text


def resolve_user_id(user_id: str | None, session_id: str | None) -> str | None:
    """Return None for `GUEST_USER_ID` if a session identifies the visitor, and otherwise `user_id`."""
    return None if user_id == GUEST_USER_ID and session_id else user_id


def is_low_rating(rating: Any, min_rating: float | None) -> Any:
    """Test a number or an array. On a scale of stars, 0 means unrated."""
    min_rating = FIVE_STAR_MIN_RATING if min_rating is None else min_rating
    return (rating < min_rating) & ((rating != 0) | (min_rating <= 1))


def _parse_unchanged(value: Any, _: str) -> Any:
    return value


def _parse_type(value: str, field_name: str) -> str | None:
    return parse_external_id(normalise_event_type(value), field_name)  # case folding can increase the length


def _parse_context(value: dict[str, Any], _: str) -> dict[str, Any] | None:
    check_nesting(value)
    return value or None


def _parse_amount(value: str | float, field_name: str) -> float | None:
    number = parse_amount(value, field_name)
    if value != "" and (number is None or abs(number) > MAX_EVENT_VALUE):
        raise UserError(f"{field_name} must be a number within {MAX_EVENT_VALUE:,} of 0, not {str(value)[:60]!r}")
    return number


def _parse_currency(value: str, _: str) -> str | None:
    return None if value in NULL_ID_VALUES else value.strip().upper() or None


def _parse_time(value: str | float, _: str, date_order: DateOrder | None = None) -> int | None:
    return None if value == "" else to_millis(value, date_order)


_Seconds = Annotated[float, Meta(ge=0)]


class Event(Struct, omit_defaults=True, gc=False):
    """A validated event. Ids are strings, and `timestamp` is in epoch milliseconds."""

    item_id: Annotated[str, EventField(Id, parse_id)]
    timestamp: Annotated[int, EventField(Time, _parse_time, arrow_type="int64")]
    user_id: Annotated[str | None, EventField(Id, parse_nullable_id)] = None
    session_id: Annotated[str | None, EventField(Id, parse_nullable_id)] = None
    type: Annotated[
        str,
        EventField(
            Name, _parse_type, "By default click, or purchase with an order_id. The type's weight sets its effect."
        ),
    ] = "click"
    dwell: Annotated[
        float | None, EventField(_Seconds, _parse_unchanged, "Seconds on the item.", "float32", is_optional=True)
    ] = None
    request_id: Annotated[
        str | None, EventField(Id, parse_nullable_id, "The result that showed the item.", is_optional=True)
    ] = None
    # Archived as JSON.
    context: Annotated[dict[str, Any] | None, EventField(Fields, _parse_context, is_optional=True)] = None
    value: Annotated[
        float | None, EventField(float | str, _parse_amount, "The event's revenue.", "float64", is_optional=True)
    ] = None
    order_id: Annotated[
        str | None, EventField(Id, parse_nullable_id, "Matches a refund to its purchase.", is_optional=True)
    ] = None
    currency: Annotated[
        str | None, EventField(Name, _parse_currency, "The currency of `value`, such as EUR.", is_optional=True)
    ] = None
    quantity: Annotated[
        float | None,
        EventField(float | str, _parse_amount, "Units. A negative quantity is a return.", "float64", is_optional=True),
    ] = None


EVENT_FIELDS: dict[str, EventField] = {
    name: annotation.__metadata__[0] for name, annotation in Event.__annotations__.items()
}
# Fields of a message that determine those of its event, and are not stored.
INPUT_ONLY_FIELDS = {
    "price": EventField(float | str, _parse_amount, "Of one unit. It gives a purchase its `value`.", "float64", True),
    "rating": EventField(float | str, _parse_amount, "A low rating is a dislike.", "float64", True),
    "order_status": EventField(str, _parse_unchanged, "A cancelled order's purchases are skipped.", is_optional=True),
    "user_agent": EventField(str, _parse_unchanged, "The events of crawlers are skipped.", is_optional=True),
}
MESSAGE_FIELDS = EVENT_FIELDS | INPUT_ONLY_FIELDS
EventMessage: Any = msgspec.defstruct(
    "EventMessage",
    [
        (name, field.wire_type)
        if name == "item_id"
        else (name, Annotated[field.wire_type | None, Meta(description=field.description)], None)
        for name, field in MESSAGE_FIELDS.items()
    ],
    omit_defaults=True,
    gc=False,
)
EventMessage.__doc__ = "A visitor's action. It needs a user_id, a session_id or both."


@cache
def _get_field_parsers(date_order: DateOrder | None) -> list[tuple[int, str, Callable[[Any, str], Any]]]:
    """Return the index, name and parser of each event field."""
    parsers = {name: field.parse_value for name, field in EVENT_FIELDS.items()}
    if date_order:
        parsers["timestamp"] = partial(_parse_time, date_order=date_order)
    return [(field_index, name, parse_value) for field_index, (name, parse_value) in enumerate(parsers.items())]


_DEFAULTS: list[Any] = [None if field.required else field.default for field in structs.fields(Event)]


def validate_event(
    message: Any, default_time: int | None, settings: ReadSettings, omitted: OmissionCounts
) -> list[Event]:
    """Return the event of the `EventMessage` `message`, or none if it is skipped, or raise `UserError`."""
    raw_values = structs.astuple(message)
    values = _DEFAULTS.copy()
    for field_index, name, parse_value in _get_field_parsers(settings.date_order):
        if raw_values[field_index] is not None:
            values[field_index] = parse_value(raw_values[field_index], name)
    event = Event(*values)
    if not event.item_id:
        raise UserError("item_id is empty")
    if event.order_id and not event.session_id and event.user_id in (None, GUEST_USER_ID):
        event.session_id = (ORDER_SESSION_PREFIX + event.order_id)[:MAX_ID_LENGTH]
    if not (event.user_id or event.session_id):
        raise UserError("an event needs a user_id or a session_id, other than a placeholder such as guest or anon")
    event.user_id = resolve_user_id(event.user_id, event.session_id)
    if event.timestamp is None:
        if default_time is None:
            raise UserError("timestamp is empty")
        event.timestamp = validate_timestamp(default_time, "the event has no timestamp, and its record's time")
    if (
        event.type == "click"
        and not (message.user_agent or event.order_id or event.quantity)
        and message.rating is None
        and not (event.context and has_crawler_context(event.context))
    ):
        return [event]  # a plain click
    event_type = _infer_type(message, event, settings)
    if skipped_name := _get_skip_reason(message, event, event_type):
        omitted.skipped[skipped_name] += 1
        return []
    event.type = event_type
    if message.price is not None and event.value is None and event_type in PRICED_TYPES:
        price = _parse_amount(message.price, "price")
        event.value = price and price * abs(event.quantity or 1)
    return [event]


def _get_skip_reason(message: Any, event: Event, event_type: str) -> str | None:
    if event_type in PRICED_TYPES:  # servers send these, and their HTTP libraries are listed as crawlers
        is_void = event_type == PURCHASE and message.order_status and is_void_order(message.order_status)
        return VOID_ORDER if is_void else None
    if (message.user_agent and is_crawler(message.user_agent)) or (
        event.context and has_crawler_context(event.context)
    ):
        return CRAWLER
    return event.type if event_type == SKIPPED else None


def _infer_type(message: Any, event: Event, settings: ReadSettings) -> str:
    if not message.type and event.order_id:
        event_type = PURCHASE
    else:
        event_type = event.type if event.type == "click" else resolve_event_type(event.type, settings.type_weights)
    if event.quantity and event.quantity < 0 and event_type in RETURNABLE_TYPES:
        return RETURN
    if message.rating is not None and (not message.type or is_rating_type(event_type)):
        rating = _parse_amount(message.rating, "rating")
        return DISLIKE if rating is not None and is_low_rating(rating, settings.min_rating) else event_type
    return event_type


def parse_event_field(name: str, value: Any) -> Any:
    """Parse `value` as the event field `name`."""
    field = MESSAGE_FIELDS[name]
    return field.parse_value(msgspec.convert(value, field.wire_type, strict=False), name)


def parse_event(
    record: dict[str, Any], default_time: int | None, settings: ReadSettings, omitted: OmissionCounts
) -> list[Event]:
    """Like `validate_event`, but drop optional fields with invalid values, and count them in `omitted`."""
    with suppress(msgspec.ValidationError, UserError):
        return validate_event(msgspec.convert(record, EventMessage, strict=False), default_time, settings, omitted)
    invalid_fields = [
        name
        for name, field in MESSAGE_FIELDS.items()
        if field.is_optional and _is_invalid_field(name, record.get(name))
    ]
    events = validate_event(
        msgspec.convert(record | dict.fromkeys(invalid_fields), EventMessage, strict=False),
        default_time,
        settings,
        omitted,
    )
    for name in (name for name in invalid_fields if record[name] != ""):
        omitted.fields[name] += 1
    return events


def _is_invalid_field(name: str, value: Any) -> bool:
    # A context that exceeds a limit must reject the whole event.
    if value is None or (name == "context" and isinstance(value, dict)):
        return False
    try:
        parse_event_field(name, value)
    except msgspec.ValidationError, UserError:
        return True
    return False


def serialize_event(event: Event) -> Event | dict[str, Any]:
    """Return `event` in a form that `decode_events` reads back unchanged."""
    timestamp = serialize_timestamp(event.timestamp)
    if event.order_id:  # an omitted type would make it a purchase
        return msgspec.to_builtins(event) | {"type": event.type, "timestamp": timestamp}
    return event if timestamp == event.timestamp else msgspec.structs.replace(event, timestamp=timestamp)
