"""Decodes bytes from Kafka, HTTP or a file into validated events and catalogue updates.

An invalid element of an array is rejected alone. Decoding depends only on the record, so any exception means that the
input is invalid, and rejects it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from ...models.catalogue.entry import ItemUpdate
from ...models.errors import UserError
from ..config import DateOrder, ReadSettings
from .event import MESSAGE_FIELDS, Event, EventMessage, parse_event, validate_event
from .field_mapping import FieldMapping
from .item import validate_item
from .messages import MAX_ARRAY_LENGTH, MAX_NESTING_DEPTH, MAX_RECORD_BYTES
from .omitted import OmissionCounts

MAX_EXCERPT_BYTES = 10_000

_array_decoder = msgspec.json.Decoder(list[msgspec.Raw])
_strict_event_decoder = msgspec.json.Decoder(
    msgspec.defstruct("Flawless", [], bases=(EventMessage,), forbid_unknown_fields=True)
)
_object_decoder = msgspec.json.Decoder(dict[str, Any])


class RejectedElement(NamedTuple):
    """A rejected input. `element` is its index in the record's array, or None for the whole record."""

    element: int | None
    input: str
    reason: str


@dataclass(slots=True)
class DecodeResult[Message]:
    """The decoded values and rejected elements of one record."""

    messages: list[Message]
    rejected: list[RejectedElement]
    accepted_elements: list[Any]  # the raw bytes of the accepted elements
    accepted_indices: list[int | None]  # their indices in the array; None if the record is not an array
    omitted: OmissionCounts


def format_rejection_reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"nested more than {MAX_NESTING_DEPTH} deep"
    if isinstance(error, ValueError | msgspec.MsgspecError):
        return str(error)[:500]
    return f"can't be read: {error!r}"[:500]


def validate_record_size(record: bytes | None) -> bytes:
    """Return `record` without a UTF-8 byte order mark. Raise `UserError` if it exceeds `MAX_RECORD_BYTES`."""
    if record and len(record) > MAX_RECORD_BYTES:
        raise UserError(f"the record is larger than {MAX_RECORD_BYTES:,} bytes")
    return (record or b"").removeprefix(b"\xef\xbb\xbf")


def format_payload_excerpt(payload: Any) -> str:
    """Return the first `MAX_EXCERPT_BYTES` of `payload` as text."""
    return bytes(payload or b"")[:MAX_EXCERPT_BYTES].decode(errors="replace")


def _decode_elements[Message](
    record: bytes | None, decode_element: Callable[[Any, int, OmissionCounts], list[Message]]
) -> DecodeResult[Message]:
    """Call `decode_element` on each element of `record`, which is one JSON object or an array of them."""
    decoded: DecodeResult[Message] = DecodeResult([], [], [], [], OmissionCounts())
    try:
        record = validate_record_size(record)
        is_array = record.lstrip()[:1] == b"["
        elements = _array_decoder.decode(record) if is_array else [record]
        if len(elements) > MAX_ARRAY_LENGTH:
            raise UserError(f"the array has more than {MAX_ARRAY_LENGTH:,} elements")
    except Exception as error:
        decoded.rejected.append(RejectedElement(None, format_payload_excerpt(record), format_rejection_reason(error)))
        return decoded
    for index, raw_element in enumerate(elements):
        try:
            messages = decode_element(raw_element, index, decoded.omitted)
        except Exception as error:
            decoded.rejected.append(
                RejectedElement(
                    index if is_array else None, format_payload_excerpt(raw_element), format_rejection_reason(error)
                )
            )
        else:
            if messages:
                decoded.messages += messages
                decoded.accepted_elements.append(raw_element)
                decoded.accepted_indices.append(index if is_array else None)
    return decoded


def parse_mapped_events(
    record: Any, mapping: FieldMapping, default_time: int | None, settings: ReadSettings, omitted: OmissionCounts
) -> list[Event]:
    """Apply `mapping` to `record`, and return the validated events."""
    messages = mapping.map_events(record, omitted)
    return [event for message in messages for event in parse_event(message, default_time, settings, omitted)]


def decode_events(
    record: bytes | None, record_time: int, settings: ReadSettings, mapping: FieldMapping | None = None
) -> DecodeResult[Event]:
    """Decode the events in `record`. `record_time`, in epoch milliseconds, is the default timestamp."""

    def decode_element(raw_element: Any, _: int, omitted: OmissionCounts) -> list[Event]:
        if mapping:
            return parse_mapped_events(_object_decoder.decode(raw_element), mapping, record_time, settings, omitted)
        try:
            return validate_event(_strict_event_decoder.decode(raw_element), record_time, settings, omitted)
        except msgspec.ValidationError, UserError:
            fields = _object_decoder.decode(raw_element)
        for name in fields.keys() - MESSAGE_FIELDS.keys():
            omitted.fields[name] += 1
        return parse_event(fields, record_time, settings, omitted)

    return _decode_elements(record, decode_element)


def decode_items(
    record: bytes | None, record_time: int, offset: int, date_order: DateOrder | None
) -> DecodeResult[ItemUpdate]:
    """Decode the item updates in `record`. `record_time`, `offset` and the element index give the arrival order."""

    def decode_element(raw_element: Any, index: int, omitted: OmissionCounts) -> list[ItemUpdate]:
        return [
            validate_item(
                _object_decoder.decode(raw_element), [record_time, offset, index], date_order, record_time, omitted
            )
        ]

    return _decode_elements(record, decode_element)
