"""Rebuilds Redis from the event archive."""

import logging
from collections.abc import Callable

from ...streams import metrics
from ...streams.checkpoints import Checkpoint
from ...streams.kafka.cluster import KafkaCluster
from ...streams.schema.tables import encode_table
from ...streams.state.client.redis_state import RedisState
from ...streams.state.histories.writer import HistoryWriter
from ...streams.state.items.catalogue_writer import update_items
from ...streams.state.lookup import EventTypeNames
from ...streams.state.recovery.checkpoint_store import CATALOGUE_STAGE, EVENTS_STAGE, CheckpointStore
from ...streams.state.recovery.resync import sync_shards
from ...streams.state.scenarios import store_scenarios
from .archive import Archive, RetentionCutoffs
from .assignments import restore_assignments

log = logging.getLogger(__name__)

WRITES_PER_HEARTBEAT = 20_000


def rebuild_redis(
    state: RedisState,
    cluster: KafkaCluster,
    archive: Archive,
    archive_pending_records: Callable[[], None],
    send_heartbeat: Callable[[], None],
) -> None:
    """Merge the whole archive into the data that Redis still has, while `ingest` keeps running."""
    log.warning("Redis has lost data: rebuilding it from %s", archive.data_directory.path)
    checkpoint_store = CheckpointStore(state)
    writer = HistoryWriter(state)
    token = checkpoint_store.start_rebuild()
    # Determine the lost data before archiving pending records, so that the archive covers it.
    committed_checkpoints = cluster.fetch_ingest_checkpoints()
    lost_streams = checkpoint_store.detect_data_loss(committed_checkpoints, archive.data_directory)
    archive_pending_records()
    with archive.acquire_lock():
        checkpoints = archive.data_directory.read_archived_checkpoints()
        forgotten_ids = archive.read_forgotten_ids()
        updates = archive.read_updates()
        # Records that Kafka lost before they were archived are reported as a gap. No rebuild can recover them.
        checkpoints |= {
            stream: checkpoint
            for stream, checkpoint in committed_checkpoints.items()
            if checkpoint > checkpoints.get(stream, Checkpoint())
        }
        for start in range(0, len(forgotten_ids), WRITES_PER_HEARTBEAT):
            writer.erase_visitors(forgotten_ids[start : start + WRITES_PER_HEARTBEAT])
            send_heartbeat()
        for start in range(0, len(updates), WRITES_PER_HEARTBEAT):
            update_items(state, updates[start : start + WRITES_PER_HEARTBEAT])
            send_heartbeat()
        store_scenarios(state, archive.data_directory.read_scenarios())
        restore_assignments(state, archive, send_heartbeat)
        checkpoint_store.finish_rebuild_stage(CATALOGUE_STAGE, token, checkpoints, lost_streams)
        sync_shards(state, send_heartbeat)
        # The latest events go first and set the watermark, so that events before the window are never written.
        for table in archive.iter_events(latest_first=True, get_cutoffs=lambda: _get_retention_cutoffs(state)):
            EventTypeNames(state).record_names(set(table["type"].unique().to_pylist()))
            writer.add_events(encode_table(table), is_live=False, should_write_all_ids=True)
            send_heartbeat()
    checkpoint_store.finish_rebuild_stage(EVENTS_STAGE, token, checkpoints, lost_streams)
    metrics.REBUILDS.inc()
    log.info("Redis is rebuilt")


def _get_retention_cutoffs(state: RedisState) -> RetentionCutoffs:
    window_start = state.read_window_start()
    return (
        RetentionCutoffs()
        if window_start is None
        else RetentionCutoffs(window_start, window_start - state.settings.retention_past_window_ms)
    )
