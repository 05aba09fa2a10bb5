"""Decodes Kafka records by topic. The ingest agents and the archiver share this code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ...models.catalogue.entry import ItemUpdate
from ...models.core.clock import get_wall_clock_ms
from ..config import Settings
from ..kafka.topics import encode_rejection, get_archived_topics
from ..schema.decode import (
    RejectedElement,
    decode_events,
    decode_items,
    format_payload_excerpt,
    format_rejection_reason,
)
from ..schema.event import Event
from ..schema.field_mapping import FieldMapping
from ..schema.messages import ErasureRecord, ServedList, ServedListsRecord
from ..schema.scenario_record import ScenarioRecord
from .payloads import PayloadDecoder, describe_unsupported_format, get_framed_value
from .rejection_monitor import RejectionMonitor


@dataclass
class DecodedBatch:
    """The decoded messages, rejections and counts of a batch of records."""

    events: list[Event] = field(default_factory=list)
    updates: list[ItemUpdate] = field(default_factory=list)
    erased_visitor_ids: list[int] = field(default_factory=list)
    scenarios: list[ScenarioRecord] = field(default_factory=list)
    served_lists: list[ServedList] = field(default_factory=list)
    rejections: list[bytes] = field(default_factory=list)
    skipped_count: int = 0
    ignored_field_count: int = 0


class RecordDecoder:
    """Decodes records into a `DecodedBatch`.

    `report_problem` receives the reason while the decoder waits for the Schema Registry, and None afterwards.
    """

    def __init__(self, settings: Settings, report_problem: Callable[[str | None], None]) -> None:
        self._topic_kinds = get_archived_topics(settings)
        self._settings = settings
        self._mappings = {settings.source_topic: FieldMapping(settings)}
        self._payload_decoder = PayloadDecoder(settings, report_problem)
        self._min_arrival_times: dict[int, int] = {}
        self.rejection_monitor = RejectionMonitor(settings.source_topic)

    def decode_record(self, batch: DecodedBatch, record: Any) -> None:
        """Decode `record` and add its messages or rejections to `batch`.

        `record` must have a topic, partition, offset, key, value and timestamp. Headers are optional.
        """
        kind = self._topic_kinds[record.topic]
        try:
            if kind in ("events", "items"):
                rejected_elements = self._decode_public_record(batch, kind, record)
            else:
                _decode_internal_record(batch, kind, record.value or b"")
                rejected_elements = []
        except Exception as error:
            rejected_elements = [
                RejectedElement(None, format_payload_excerpt(record.value), format_rejection_reason(error))
            ]
        if rejected_elements:
            if reason := describe_unsupported_format(get_framed_value(record) or b""):
                rejected_elements = [rejected_elements[0]._replace(reason=reason)]
            self.rejection_monitor.record_counts(record.topic, 0, len(rejected_elements), rejected_elements[0].reason)
            batch.rejections += [
                encode_rejection(element, record.topic, record.partition, record.offset)
                for element in rejected_elements
            ]

    def _decode_public_record(self, batch: DecodedBatch, kind: str, record: Any) -> list[RejectedElement]:
        """Decode a record of events or item updates into `batch`, and return its rejected elements."""
        record_time = (
            record.timestamp if record.timestamp is not None and record.timestamp >= 0 else get_wall_clock_ms()
        )
        value = self._payload_decoder.convert_to_json(get_framed_value(record))
        mapping = self._mappings.get(record.topic)
        if kind == "items":
            if value is None and record.key:  # a tombstone of a compacted topic
                value = msgspec.json.encode({"item_id": record.key.decode(), "deleted": True})
            decoded = decode_items(
                value,
                self._compute_arrival_time(record.partition, record_time),
                record.offset,
                self._settings.date_order,
            )
            batch.updates += decoded.messages
        elif value is None and mapping:
            batch.skipped_count += 1
            return []
        else:
            decoded = decode_events(value, record_time, self._settings, mapping)
            batch.events += decoded.messages
        self.rejection_monitor.record_counts(record.topic, len(decoded.messages), 0, "")
        for event_name, count in decoded.omitted.events.items():
            batch.skipped_count += count
            if mapping and not mapping.has_event_type(event_name):
                reason = f"--event-type lacks {event_name[:60]!r}. Map it to a type, or to an empty type to skip it"
                self.rejection_monitor.record_counts(record.topic, 0, count, reason)
        omitted = decoded.omitted
        batch.skipped_count += sum(omitted.skipped.values())
        batch.ignored_field_count += sum(omitted.fields.values()) + len(omitted.unparsed) + len(omitted.ambiguities)
        return decoded.rejected

    def _compute_arrival_time(self, partition: int, record_time: int) -> int:
        """Clamp a future `record_time` to the wall clock. Later records of `partition` arrive no earlier than that."""
        if record_time > get_wall_clock_ms():
            record_time = self._min_arrival_times[partition] = get_wall_clock_ms()
        return max(record_time, self._min_arrival_times.get(partition, 0))


def _decode_internal_record(batch: DecodedBatch, kind: str, value: bytes) -> None:
    if kind == "forget":
        batch.erased_visitor_ids += msgspec.json.decode(value, type=ErasureRecord).visitors
    elif kind == "lists":
        batch.served_lists += msgspec.json.decode(value, type=ServedListsRecord).lists
    else:
        record = msgspec.json.decode(value, type=ScenarioRecord)
        # Validates the fields that the event archive reads.
        msgspec.convert((record.shares, record.models), tuple[dict[str, float], set[str]])
        batch.scenarios.append(record)
