"""Copies Kafka's records to the event archive, and runs the jobs that depend on it: erasure, trimming and rebuilds."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from ...models.catalogue.entry import ItemUpdate
from ...models.core.ragged import to_id_array
from ...streams.checkpoints import Checkpoint, Checkpoints, count_unarchived_records
from ...streams.checksum import DamagedFileError
from ...streams.ingest.decoded_batch import DecodedBatch, RecordDecoder
from ...streams.kafka import OffsetOutOfRangeError, TopicPartition
from ...streams.kafka.checkpointed_consumer import CheckpointedConsumer, FetchOutOfRangeError, FetchResult
from ...streams.kafka.cluster import KafkaCluster
from ...streams.kafka.topics import get_archived_topics
from ...streams.schema.tables import to_event_table
from ...streams.state.client.redis_state import RedisState
from ...streams.state.client.retry import TRANSIENT_ERRORS
from ...streams.state.recovery.checkpoint_store import CheckpointStore
from ...streams.state.scenarios import mark_records_sent, read_unsent_records
from .archive import Archive, RetentionCutoffs, drop_forgotten_events
from .catalogue import compact_item_updates
from .erasure import ErasureJob
from .rebuild import rebuild_redis
from .repair import FileRepairer
from .storage_errors import StorageErrorTracker

log = logging.getLogger(__name__)

FLUSH_INTERVAL_SECONDS, FLUSH_RECORD_COUNT, FLUSH_BYTES = 10.0, 100_000, 100_000_000
TRIM_INTERVAL_SECONDS = 3600.0
FLUSH_RETRY_DELAY_SECONDS = 1.0
MIN_UPDATES_TO_COMPACT = 10_000


class ArchiveReader:
    """The archiver's `Reader` for `CheckpointedConsumer`. It reads every partition, without a consumer group."""

    def __init__(self, cluster: KafkaCluster, checkpoint_store: CheckpointStore, archive: Archive) -> None:
        self._cluster = cluster
        self._checkpoint_store = checkpoint_store
        self._data_directory = archive.data_directory
        self._consumer: Any = None
        self._consumer_offsets: Mapping[TopicPartition, int] = {}  # the next offsets that the consumer will fetch
        self._applied_checkpoints: Checkpoints = {}

    def get_assigned_partitions(self, partitions: Collection[TopicPartition]) -> Collection[TopicPartition]:
        return partitions

    def fetch_records(self, starts: Mapping[TopicPartition, int]) -> dict[TopicPartition, FetchResult]:
        if not starts:
            time.sleep(0.1)
            return {}
        if starts != self._consumer_offsets:
            self.close()
            # Archiving is not latency-sensitive, so it uses large fetches, which are cheaper.
            fetch_options = {"max_poll_records": 5000, "fetch_min_bytes": 1 << 18, "fetch_max_wait_ms": 500}
            self._consumer = self._cluster.create_assigned_consumer(
                dict(starts), auto_offset_reset="none", **fetch_options
            )
        self._consumer_offsets = {}  # the offsets are unknown if this fetch fails
        try:
            records = self._consumer.poll(timeout_ms=500)
            end_offsets = {partition: self._consumer.position(partition, timeout_ms=1000) for partition in starts}
        except OffsetOutOfRangeError as error:
            raise FetchOutOfRangeError from error
        if None in end_offsets.values():
            return {}
        self._consumer_offsets = end_offsets
        return {partition: FetchResult(records.get(partition, []), end) for partition, end in end_offsets.items()}

    def get_resume_checkpoints(self) -> Checkpoints:
        self._consumer_offsets = {}  # prefetched records may belong to a partition that was replaced
        return self._data_directory.read_kafka_checkpoints()

    def get_known_checkpoints(self) -> list[Checkpoints]:
        with suppress(*TRANSIENT_ERRORS):  # archiving continues while Redis is unavailable
            self._applied_checkpoints = self._checkpoint_store.get_applied_checkpoints()
        return [self._applied_checkpoints]

    def handle_retention_gap(self, stream: str, count: int, known: bool) -> None:
        if known or stream in self._applied_checkpoints:
            self._checkpoint_store.record_offset_gap(
                stream, count, "were removed by retention before they reached the history"
            )

    def close(self) -> None:
        if self._consumer:
            self._consumer.close()


class Archiver:
    """Archives Kafka's records and maintains the files. Only one may run per data directory.

    `send_heartbeat` is called periodically during long operations. `before_trim` receives the time before which
    anonymous visitors' rows are about to be removed.
    """

    def __init__(
        self,
        state: RedisState,
        cluster: KafkaCluster,
        archive: Archive,
        send_heartbeat: Callable[[], None],
        before_trim: Callable[[int], None],
    ) -> None:
        self._state = state
        self._cluster = cluster
        self._archive = archive
        self._send_heartbeat = send_heartbeat
        self._before_trim = before_trim
        self._settings = state.settings
        self._checkpoint_store = CheckpointStore(state)
        self._consumer = CheckpointedConsumer(
            cluster, ArchiveReader(cluster, self._checkpoint_store, archive), get_archived_topics(state.settings)
        )
        self._record_reader = RecordDecoder(state.settings, lambda _: send_heartbeat())
        self._erasure_job = ErasureJob(state, archive, send_heartbeat)
        self._repairer = FileRepairer(state, cluster, archive, send_heartbeat)
        self.storage_errors = StorageErrorTracker(archive.data_directory.path)
        self._checkpoints: dict[str, Checkpoint] = {}
        with suppress(DamagedFileError):  # without offsets, Kafka is read from its start
            self._checkpoints = archive.data_directory.read_kafka_checkpoints()
        self._needs_repair = True
        self._flush_failed = False
        self._decoded = DecodedBatch()
        self._unsaved_bytes = 0
        self._saved_checkpoints = self._checkpoints.copy()
        self._last_flush_time = time.monotonic()
        self._last_trim_time = -TRIM_INTERVAL_SECONDS
        self._compacted_update_count = 0  # updates left by the last compaction
        self.archived_event_count = 0

    def run_step(self) -> None:
        """Poll, flush and maintain once. An OSError is recorded in `storage_errors`, and a later step retries."""
        if self._flush_failed:
            time.sleep(FLUSH_RETRY_DELAY_SECONDS)
        if self._needs_repair:
            self._run_operation("repairing files", self._repair_files)
        if not self._flush_failed:
            self._run_operation("archiving", self._poll_records)
        has_new_stream = self._checkpoints.keys() != self._saved_checkpoints.keys()
        needs_flush = (
            self._decoded.erased_visitor_ids or self._decoded.scenarios or has_new_stream or self._flush_failed
        )
        if needs_flush or time.monotonic() > self._last_flush_time + FLUSH_INTERVAL_SECONDS:
            self._run_operation("archiving", self.flush)
            self._run_maintenance()
        self._run_operation("rebuilding Redis", self._rebuild_if_lost)

    def _run_operation(self, operation: str, action: Callable[[], None]) -> None:
        """Run `action`, and retry after quarantining each damaged data file that it finds."""
        with suppress(OSError), self.storage_errors.record_errors(operation):
            while True:
                try:
                    return action()
                except DamagedFileError as error:
                    if not self._archive.quarantine_file(error):
                        self._needs_repair = True
                        return None
                    self._send_heartbeat()

    def _rebuild_if_lost(self) -> None:
        if self._checkpoint_store.detect_data_loss({}, self._archive.data_directory) and not self._flush_failed:
            self._repair_files()  # so that no tombstone or scenario is left out
            rebuild_redis(self._state, self._cluster, self._archive, self.archive_pending_records, self._send_heartbeat)

    def _repair_files(self) -> None:
        try:
            self._archive.data_directory.read_kafka_checkpoints()
        except DamagedFileError:
            self._archive.data_directory.write_kafka_checkpoints(
                self._saved_checkpoints, get_archived_topics(self._settings)
            )
        if self._repairer.repair_forgotten_ids():
            self._erasure_job = ErasureJob(self._state, self._archive, self._send_heartbeat)
        self._repairer.repair_small_files()
        self._repairer.accept_restored_files()
        self._needs_repair = False

    def _poll_records(self) -> None:
        if self._flush_failed:  # no record is read until the flush succeeds, which bounds memory use
            self.flush()
        records, offset_ranges = self._consumer.poll()
        for record in records:
            self._record_reader.decode_record(self._decoded, record)
            self._unsaved_bytes += record.serialized_value_size
        self._checkpoints |= {
            stream: Checkpoint(offset_range.end, offset_range.fingerprint)
            for stream, offset_range in offset_ranges.items()
        }
        if (
            len(self._decoded.events) + len(self._decoded.updates) + len(self._decoded.served_lists)
            >= FLUSH_RECORD_COUNT
            or self._unsaved_bytes >= FLUSH_BYTES
        ):
            self.flush()

    def archive_pending_records(self) -> None:
        """Archive every record that Kafka currently has."""
        partitions = self._cluster.list_partitions(get_archived_topics(self._settings))
        target_offsets = self._cluster.fetch_offsets(partitions, isolation_level="read_committed")
        self._poll_records()
        while not self._consumer.has_reached(target_offsets):
            self._poll_records()
            self._send_heartbeat()
            # A partition that was deleted or truncated meanwhile would never reach its target offset.
            end_offsets = self._cluster.fetch_offsets(
                self._cluster.list_partitions(get_archived_topics(self._settings))
            )
            target_offsets = {
                partition: min(end, end_offsets[partition])
                for partition, end in target_offsets.items()
                if partition in end_offsets
            }
        self.flush()

    def flush(self) -> None:
        """Write the buffered records, then the checkpoints, so that a crash duplicates records but loses none."""
        if self._checkpoints != self._saved_checkpoints:
            archive, decoded = self._archive, self._decoded
            self._flush_failed = True
            # Each part is cleared once it is stored, so that a retry does not store it again.
            archive.add_forgotten_ids(to_id_array(decoded.erased_visitor_ids))
            decoded.erased_visitor_ids.clear()
            archive.add_items(decoded.updates)
            decoded.updates.clear()
            archive.data_directory.add_scenarios(decoded.scenarios)
            decoded.scenarios.clear()
            archive.add_lists(decoded.served_lists)
            decoded.served_lists.clear()
            archive.add_events(*drop_forgotten_events(to_event_table(decoded.events), archive))
            self.archived_event_count += len(decoded.events)
            self._decoded = DecodedBatch()
            archive.data_directory.write_kafka_checkpoints(self._checkpoints, get_archived_topics(self._settings))
            self._unsaved_bytes = 0
            self._saved_checkpoints = self._checkpoints.copy()
        self._flush_failed = False
        self._last_flush_time = time.monotonic()

    def _run_maintenance(self) -> None:
        """Run each maintenance operation even if another fails: trimming can free the disk space that they need."""
        self._run_operation("repairing files", self._repair_files)
        self._run_operation("archiving scenarios", self._archive_unsent_scenarios)
        self._run_operation("verifying files", self._repairer.scan_files)
        self._run_operation("erasing forgotten users", self._erasure_job.run_step)
        self._run_operation("compacting", self._archive.compact_files)
        pa.default_memory_pool().release_unused()  # otherwise Arrow retains its peak allocation, which keeps growing
        self._checkpoint_store.publish_archived_checkpoints(self._saved_checkpoints)
        for stream, count in count_unarchived_records(
            self._checkpoint_store.get_applied_checkpoints(), self._saved_checkpoints
        ).items():
            self._checkpoint_store.record_offset_gap(
                stream, count, "were lost by Kafka before they reached the history"
            )
        self._run_operation("trimming", self._trim_archive)

    def _archive_unsent_scenarios(self) -> None:
        records = read_unsent_records(self._state)
        self._archive.data_directory.add_scenarios(records)
        mark_records_sent(self._state, records)

    def _trim_archive(self) -> None:
        if (
            time.monotonic() > self._last_trim_time + TRIM_INTERVAL_SECONDS
            and (window_start := self._state.read_window_start()) is not None
        ):
            extra_retention = max(self._settings.history_age - self._settings.window, 0)
            cutoffs = RetentionCutoffs(
                window_start - extra_retention,
                window_start - max(extra_retention, self._settings.retention_past_window_ms),
            )
            self._before_trim(cutoffs.anonymous_visitors)
            self._archive.remove_expired_rows(cutoffs)
            if self._archive.count_updates() > max(2 * self._compacted_update_count, MIN_UPDATES_TO_COMPACT):
                self._archive.replace_updates(
                    lambda updates: compact_item_updates(self._iter_with_heartbeat(updates), cutoffs.anonymous_visitors)
                )
                self._compacted_update_count = self._archive.count_updates()
            self._last_trim_time = time.monotonic()

    def _iter_with_heartbeat(self, updates: Iterable[ItemUpdate]) -> Iterator[ItemUpdate]:
        for update in updates:
            self._send_heartbeat()
            yield update
