"""Finds and quarantines damaged files for the trainer, and regenerates those that it can."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from ...models.core.ragged import to_id_array
from ...streams.checksum import DamagedFileError
from ...streams.ingest.decoded_batch import DecodedBatch, RecordDecoder
from ...streams.kafka.cluster import KafkaCluster
from ...streams.quarantine import remove_marker
from ...streams.registry import ModelRegistry
from ...streams.state.client.redis_state import RedisState
from ...streams.state.client.retry import UnavailableError
from ...streams.state.recovery.checkpoint_store import CheckpointStore
from ...streams.state.recovery.pairing import repair_directory_id
from ...streams.state.scenarios import read_revisions, read_scenario_bodies
from .archive import FILE_KINDS, Archive
from .parquet import verify_archive_file

SCAN_INTERVAL_SECONDS = 24 * 3600.0  # until an unchanged file is verified again
SCAN_TIME_LIMIT_SECONDS = 0.2  # after this, a call of `scan_files` starts no further file
TOPIC_IDLE_TIMEOUT_SECONDS = 10.0


class FileRepairer:
    """Verifies the data directory's files, and restores damaged ones from a replica, Kafka or Redis."""

    def __init__(
        self, state: RedisState, cluster: KafkaCluster, archive: Archive, send_heartbeat: Callable[[], None]
    ) -> None:
        self._state = state
        self._cluster = cluster
        self._archive = archive
        self._send_heartbeat = send_heartbeat
        self._registry = ModelRegistry(state.settings.dir)
        self._scans: dict[Path, tuple[int, float]] = {}  # each file's ctime, and when its verification expires

    def scan_files(self) -> None:
        """Verify archive and model files that are new, changed or due, to detect damage before they are read."""
        paths = [*self._registry.list_model_paths(), *self._archive.list_files(*FILE_KINDS)]
        self._scans = {path: self._scans[path] for path in paths if path in self._scans}
        deadline = time.monotonic() + SCAN_TIME_LIMIT_SECONDS
        for path in paths:
            with suppress(FileNotFoundError):
                change_time = path.stat().st_ctime_ns
                scanned_change_time, expiry = self._scans.get(path, (0, 0.0))
                if change_time == scanned_change_time and time.monotonic() < expiry:
                    continue
                if path.suffix == ".parquet":
                    self._quarantine_if_damaged(path)
                else:
                    self._registry.quarantine_if_damaged(path.stem)
                self._scans[path] = change_time, time.monotonic() + SCAN_INTERVAL_SECONDS
                if time.monotonic() > deadline:
                    return

    def _quarantine_if_damaged(self, path: Path) -> None:
        try:
            verify_archive_file(path)
        except DamagedFileError as error:
            self._archive.quarantine_file(error)

    def accept_restored_files(self) -> None:
        """Request a rebuild for each restored file, since Redis may have been rebuilt without it."""
        for path in self._archive.list_restored_files():
            self._quarantine_if_damaged(path)
            if path.exists():
                if path.parent.name != "lists":
                    CheckpointStore(self._state).request_rebuild("events")  # a rebuild merges the catalogue too
                remove_marker(path)

    def repair_forgotten_ids(self) -> bool:
        """Repair both copies of the forgotten ids. Return True if they were reread from Kafka, which reorders them."""
        store = self._archive.forgotten_ids
        with suppress(DamagedFileError):
            if any(map(Path.exists, store.paths)) or not self._has_archived("forget"):
                if not store.is_consistent():
                    with self._archive.acquire_lock():
                        store.write_ids(store.read_ids())
                return False
        ids = np.unique(to_id_array(self._read_topic("forget").erased_visitor_ids))
        with self._archive.acquire_lock():
            store.write_ids(ids)
        return True

    def repair_small_files(self) -> None:
        """Regenerate id.txt, scenarios.json, reports.json, pins.json and in-service.txt where they are damaged."""
        repair_directory_id(self._state)
        self._registry.repair_small_files()
        data_directory = self._archive.data_directory
        data_directory.repair_final_reports()
        with suppress(DamagedFileError):
            if (
                data_directory.read_scenarios()
                or data_directory.scenarios_path.exists()
                or not self._has_archived("scenarios")
            ):
                return
        # Redis has each scenario's latest records even if Kafka has been replaced.
        latest_records = [
            record for name in read_scenario_bodies(self._state) for record in read_revisions(self._state, name)
        ]
        data_directory.write_scenarios([*self._read_topic("scenarios").scenarios, *latest_records])

    def _has_archived(self, kind: str) -> bool:
        checkpoints = self._archive.data_directory.read_archived_checkpoints()
        return any(checkpoint.offset for name, checkpoint in checkpoints.items() if name.startswith(f"{kind}:"))

    def _read_topic(self, name: str) -> DecodedBatch:
        """Decode every record of a topic that never expires."""
        topic = self._state.settings.get_topic_name(name)
        partitions = self._cluster.list_partitions([topic])
        if not partitions:
            raise UnavailableError(f"the topic {topic} does not exist")
        end_offsets = self._cluster.fetch_offsets(partitions, isolation_level="read_committed")
        reader, batch = RecordDecoder(self._state.settings, lambda _: None), DecodedBatch()
        with closing(
            self._cluster.create_assigned_consumer(self._cluster.fetch_offsets(partitions, latest=False))
        ) as consumer:
            deadline = time.monotonic() + TOPIC_IDLE_TIMEOUT_SECONDS
            while any(
                (consumer.position(partition, timeout_ms=1000) or 0) < end for partition, end in end_offsets.items()
            ):
                if time.monotonic() > deadline:
                    raise UnavailableError(f"no record of {topic} arrived for {TOPIC_IDLE_TIMEOUT_SECONDS:.0f} s")
                for records in consumer.poll(timeout_ms=500).values():
                    deadline = time.monotonic() + TOPIC_IDLE_TIMEOUT_SECONDS
                    for record in records:
                        reader.decode_record(batch, record)
                self._send_heartbeat()
        return batch
