"""The `train --every` role: maintains the event archive, and periodically trains on it."""

import logging
import multiprocessing
import time
from contextlib import suppress
from functools import partial
from threading import Event, Timer
from typing import get_args

from filelock import Timeout

from ...models.core.clock import MINUTE_MS, get_wall_clock_ms
from ...streams import metrics
from ...streams.checksum import DamagedFileError
from ...streams.config import Settings
from ...streams.kafka import KafkaError
from ...streams.kafka.cluster import KafkaCluster
from ...streams.monitoring.health import HealthReporter
from ...streams.monitoring.watch import check_services
from ...streams.quarantine import list_quarantine_problems
from ...streams.registry import ModelRegistry
from ...streams.state.client.redis_state import RedisState
from ...streams.state.client.retry import TRANSIENT_ERRORS, call_with_retry
from ...streams.state.statistics.heartbeats import read_heartbeats
from ..archive.archive import Archive
from ..archive.archiver import Archiver
from ..archive.storage_errors import StorageErrorTracker
from ..experiments.report import store_final_reports
from .promotion import Outcome, retrain_and_report

log = logging.getLogger(__name__)

MIN_NEW_EVENTS = 500
FIRST_MODEL_INTERVAL_MS = 2 * MINUTE_MS
MAX_CONSECUTIVE_SKIPS = 3  # runs skipped despite enough new events, before the health check fails
REQUESTED_VERSIONS_INTERVAL_SECONDS = 30.0
STORAGE_RETRY_DELAY_SECONDS = 1.0


class TrainingProcess:
    """Runs one training in a child process, which frees its memory on exit and can crash without the parent."""

    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe(duplex=False)
        self._process = context.Process(target=retrain_and_report, args=(settings, child_pipe), daemon=True)
        self._process.start()
        child_pipe.close()
        self._timed_out = False
        # The timeout runs on a thread, because a hung training may hold a lock that blocks the main loop.
        self._timer = Timer(settings.train_timeout / 1000, self._handle_timeout)
        self._timer.daemon = True
        self._timer.start()

    def _handle_timeout(self) -> None:
        self._timed_out = True
        self._process.kill()

    def poll_result(self) -> tuple[Outcome, str] | None:
        """Return the outcome and its reason, or None while the process is running."""
        if self._process.is_alive():
            return None
        self._timer.cancel()
        with self._pipe, suppress(EOFError):
            return self._pipe.recv()
        if self._timed_out:
            return "failed", "it was stopped at --train-timeout"
        return "failed", f"its process ended with status {self._process.exitcode}, possibly out of memory"

    def stop(self) -> None:
        self._process.kill()


class TrainingScheduler:
    """Starts a training run when one is due, and reports its outcome to the health reporter."""

    def __init__(
        self, settings: Settings, interval_ms: int, archiver: Archiver, archive: Archive, health: HealthReporter
    ) -> None:
        self._settings = settings
        self._interval_ms = interval_ms
        self._archiver = archiver
        self._health = health
        self._data_directory = archive.data_directory
        self._registry = ModelRegistry(settings.dir)
        self.process: TrainingProcess | None = None
        self._skip_count = 0
        # A trainer that has just started counts every archived event as new.
        self._trained_event_count = self._count_added_events() - archive.read_intact_files(archive.count_events)
        self._pending_event_count = 0
        # Count the interval from the newest model, so that restarts cannot postpone training indefinitely.
        self._last_start_time = self._get_newest_model_time() or get_wall_clock_ms()

    def _count_added_events(self) -> int:
        """Return a running count of added events. The archive's size would not do, since trimming keeps it constant."""
        backfilled_counts = (
            checkpoint.offset
            for stream, checkpoint in self._data_directory.read_backfill_checkpoints().items()
            if stream.startswith("events")
        )
        return self._archiver.archived_event_count + sum(backfilled_counts)

    def _get_newest_model_time(self) -> int:
        return min(
            max((model_info.get("created", 0) for model_info in self._registry.describe_versions()), default=0),
            get_wall_clock_ms(),
        )

    def run_step(self) -> None:
        if self.process:
            if result := self.process.poll_result():
                self.process = None
                self._record_outcome(*result)
        elif self._is_due():
            self._archiver.archive_pending_records()
            self._last_start_time = get_wall_clock_ms()
            self._pending_event_count = self._count_added_events()
            if abs(self._pending_event_count - self._trained_event_count) >= MIN_NEW_EVENTS:
                self.process = TrainingProcess(self._settings)

    def _is_due(self) -> bool:
        interval_ms = (
            self._interval_ms if self._registry.list_versions() else min(self._interval_ms, FIRST_MODEL_INTERVAL_MS)
        )
        if get_wall_clock_ms() < self._last_start_time + interval_ms:
            return False
        if self._registry.is_training():  # a manual `train` command is running
            is_overdue = get_wall_clock_ms() > self._last_start_time + interval_ms + self._settings.train_timeout
            self._health.faults["other training"] = "another `train` command has not ended" if is_overdue else None
            return False
        self._health.faults["other training"] = None
        self._last_start_time = max(self._last_start_time, self._get_newest_model_time())
        return get_wall_clock_ms() >= self._last_start_time + interval_ms

    def _record_outcome(self, outcome: Outcome, reason: str) -> None:
        log.log(logging.ERROR if outcome == "failed" else logging.INFO, "training %s: %s", outcome, reason)
        metrics.TRAININGS.labels(outcome).inc()
        self._skip_count = self._skip_count + 1 if outcome == "skipped" else 0
        fault = None
        if outcome == "failed":
            fault = f"the last training failed: {reason}"
        else:
            self._trained_event_count = self._pending_event_count
        if self._skip_count >= MAX_CONSECUTIVE_SKIPS:
            fault = f"the last {self._skip_count} trainings were skipped: {reason}"
        self._health.faults["training"] = fault
        self._health.details["last_training"] = {"outcome": outcome, "reason": reason, "time": get_wall_clock_ms()}


class Trainer:
    """The main loop of the replica that holds the archiver lock."""

    def __init__(
        self, state: RedisState, cluster: KafkaCluster, interval_ms: int, archive: Archive, health: HealthReporter
    ) -> None:
        self._state = state
        self._health = health
        self._registry = ModelRegistry(state.settings.dir)
        self._archiver = Archiver(
            state,
            cluster,
            archive,
            health.record_progress,
            partial(store_final_reports, state.settings, health.record_progress),
        )
        self._scheduler = TrainingScheduler(state.settings, interval_ms, self._archiver, archive, health)
        self._versions_recorded_time = 0.0

    def run_step(self) -> None:
        errors = self._archiver.storage_errors
        try:
            with self._health.track_activity("keeping the history"):
                self._archiver.run_step()
                if time.monotonic() > self._versions_recorded_time + REQUESTED_VERSIONS_INTERVAL_SECONDS:
                    with suppress(OSError), errors.record_errors("storing the requested versions"):
                        heartbeats = read_heartbeats(self._state).values()
                        self._registry.record_requested_versions(
                            name for heartbeat in heartbeats for name in heartbeat.get("requested", ())
                        )
                        self._versions_recorded_time = time.monotonic()
                # The archiver repairs a damaged file that `archive_pending_records` finds.
                with suppress(OSError, DamagedFileError), errors.record_errors("starting a training"):
                    self._scheduler.run_step()
        finally:
            self._health.faults["storage"] = errors.get_problem()
            self._health.faults["damaged files"] = "; ".join(list_quarantine_problems(self._state.settings.dir))

    def close(self) -> None:
        if self._scheduler.process:
            self._scheduler.process.stop()
        try:
            self._archiver.flush()
        except (OSError, DamagedFileError) as error:
            log.error("the last flush failed, so its records will be read from Kafka again: %s", error)


def run_trainer(state: RedisState, cluster: KafkaCluster, interval_ms: int, stop_event: Event) -> None:
    """Run until `stop_event` is set. One replica per data directory is active, and the others stand by."""
    settings = state.settings
    for outcome in get_args(Outcome):
        metrics.TRAININGS.labels(outcome)
    with HealthReporter("train", state, lambda: check_services(state, cluster)) as health:
        archive = Archive(settings.dir, health.record_progress)
        leader_lock = archive.data_directory.get_archiver_lock()
        startup_errors = StorageErrorTracker(settings.dir)
        trainer = None
        while trainer is None and not stop_event.is_set():
            with suppress(OSError), startup_errors.record_errors("starting"), suppress(Timeout):
                if not leader_lock.is_locked:
                    leader_lock.acquire(timeout=1)
                health.details["archiving"] = True
                trainer = Trainer(state, cluster, interval_ms, archive, health)
            health.faults["storage"] = startup_errors.get_problem()
            health.record_progress()
            if health.faults["storage"]:
                stop_event.wait(STORAGE_RETRY_DELAY_SECONDS)
        if trainer is None:
            return
        while not stop_event.is_set():
            health.record_progress()
            with suppress(*TRANSIENT_ERRORS, KafkaError):  # raised only during shutdown
                call_with_retry(trainer.run_step, stop_event.is_set, (*TRANSIENT_ERRORS, KafkaError))
        trainer.close()
        leader_lock.release()
