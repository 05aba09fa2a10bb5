"""Decodes a batch of Kafka records, writes it to Redis and builds its trigger records."""

from collections import defaultdict
from contextlib import suppress
from itertools import compress
from typing import NamedTuple
from zlib import crc32

import numpy as np

from ...models.core.ragged import to_id_array
from .. import metrics
from ..checkpoints import OffsetRanges
from ..kafka import KafkaError
from ..kafka.checkpointed_consumer import RecordBatch
from ..kafka.cluster import KafkaCluster
from ..kafka.topics import encode_json_arrays
from ..monitoring.health import HealthReporter
from ..schema.event import Event, serialize_event
from ..schema.messages import MAX_RECORD_BYTES
from ..schema.tables import encode_events
from ..state.client.redis_state import RedisState
from ..state.client.retry import call_with_retry
from ..state.histories.writer import HistoryWriter
from ..state.items.catalogue_writer import update_items
from ..state.lookup import EventTypeNames
from ..state.scenarios import store_scenarios
from ..state.statistics.attribution import record_clicks
from .decoded_batch import DecodedBatch, RecordDecoder

TRIGGERS_PER_RECORD = 500


class PendingRecords(NamedTuple):
    """The records to send to Kafka after a batch has been written to Redis."""

    rejections: list[bytes]
    triggers: list[tuple[int, bytes]]  # (partition, record value) pairs


class BatchProcessor:
    """Applies record batches to Redis. Its methods block, so they run outside Faust's event loop."""

    def __init__(self, state: RedisState, cluster: KafkaCluster, health: HealthReporter) -> None:
        self._state = state
        self._health = health
        self._cluster = cluster
        self._settings = state.settings
        self._record_decoder = RecordDecoder(state.settings, self._report_registry_problem)
        self._history_writer = HistoryWriter(state)
        self._trigger_partition_count = 1
        self.update_trigger_partition_count()

    def _report_registry_problem(self, problem: str | None) -> None:
        self._health.faults["registry"] = problem
        self._health.record_progress()  # waiting for the Schema Registry is not a stall

    def update_trigger_partition_count(self) -> None:
        with suppress(KafkaError):
            self._trigger_partition_count = (
                len(self._cluster.list_partitions([self._settings.get_topic_name("triggers")])) or 1
            )

    def process_batch(self, batch: RecordBatch) -> PendingRecords:
        """Write `batch` to Redis, retrying after transient errors, and return its rejections and triggers."""
        decoded = DecodedBatch()
        for record in batch.records:
            self._record_decoder.decode_record(decoded, record)
        self._health.faults["records"] = self._record_decoder.rejection_monitor.get_problem()
        if not batch.offset_ranges:
            return PendingRecords([], [])
        interests, outdated_count = call_with_retry(lambda: self._write_batch(decoded, batch.offset_ranges))
        for counter, count in (
            (metrics.EVENTS, len(decoded.events)),
            (metrics.ITEM_UPDATES, len(decoded.updates)),
            (metrics.OUTDATED_UPDATES, outdated_count),
            (metrics.REJECTED_RECORDS, len(decoded.rejections)),
            (metrics.SKIPPED_EVENTS, decoded.skipped_count),
            (metrics.IGNORED_FIELDS, decoded.ignored_field_count),
        ):
            if count:
                counter.inc(count)
        return PendingRecords(
            decoded.rejections, self._build_trigger_records(interests) if self._settings.click_results else []
        )

    def _write_batch(self, decoded: DecodedBatch, offset_ranges: OffsetRanges) -> tuple[list[Event], int]:
        """Write `decoded` to Redis. Return the accepted interests and the number of outdated item updates."""

        def select_ranges(kind: str) -> OffsetRanges:
            return {stream: offset_range for stream, offset_range in offset_ranges.items() if stream.startswith(kind)}

        if select_ranges("forget"):
            self._history_writer.erase_visitors(to_id_array(decoded.erased_visitor_ids), select_ranges("forget"))
        if select_ranges("scenarios"):
            store_scenarios(self._state, decoded.scenarios, select_ranges("scenarios"))
        outdated_count = (
            update_items(self._state, decoded.updates, select_ranges("items")) if select_ranges("items") else 0
        )
        if not select_ranges("events"):
            return [], outdated_count
        encoded = encode_events(decoded.events)
        EventTypeNames(self._state).record_names({event.type for event in decoded.events})
        erased_visitor_ids = self._history_writer.add_events(encoded, select_ranges("events"))
        is_accepted_interest = encoded.compute_interest_mask(self._settings)
        if erased_visitor_ids:
            is_accepted_interest &= ~np.isin(encoded.visitor_ids, list(erased_visitor_ids))
        interests = list(compress(decoded.events, is_accepted_interest.tolist()))
        for labels, count in record_clicks(self._state, interests).items():
            metrics.SCENARIO_CLICKS.labels(*labels).inc(count)
        return interests, outdated_count

    def _build_trigger_records(self, interests: list[Event]) -> list[tuple[int, bytes]]:
        """Return (partition, record value) pairs that contain the latest of each visitor's `interests`."""
        latest_events: dict[tuple[str | None, str | None], Event] = {}
        for event in interests:
            visitor = event.user_id, event.session_id
            if visitor not in latest_events or event.timestamp >= latest_events[visitor].timestamp:
                latest_events[visitor] = event
        if len(latest_events) < len(interests):
            metrics.CLICKS_DROPPED.labels("superseded").inc(len(interests) - len(latest_events))
        events_by_partition: dict[int, list[object]] = defaultdict(list)
        for (user_id, session_id), event in latest_events.items():
            partition = crc32((user_id or session_id or "").encode()) % self._trigger_partition_count
            events_by_partition[partition].append(serialize_event(event))
        records = [
            (partition, record)
            for partition, events in events_by_partition.items()
            for record in encode_json_arrays(events, TRIGGERS_PER_RECORD)
        ]
        # Encoding an event's context again can make it larger than it was on input.
        records_within_limit = [(partition, record) for partition, record in records if len(record) <= MAX_RECORD_BYTES]
        if len(records_within_limit) < len(records):
            metrics.CLICKS_DROPPED.labels("too large").inc(len(records) - len(records_within_limit))
        return records_within_limit
