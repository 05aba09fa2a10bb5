"""Recomputes stale rows with the batch job's kernels, and expires events that have left the window."""

import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from threading import Event, RLock
from typing import Any

from ...models.core.clock import SECOND_MS
from ...models.graph.rows import RowBuilder, SimilarityRows
from .. import metrics
from ..monitoring.health import HealthReporter
from ..state.client.redis_state import RedisState
from ..state.client.retry import call_with_retry
from ..state.histories.cache import HistoryCache
from ..state.histories.outbox import redeliver_messages
from ..state.histories.writer import HistoryWriter
from ..state.stale_rows import RowLease, has_dirty_rows_up_to, read_last_versions
from ..state.statistics.sizes import read_state_sizes
from .policy import RefreshPolicySelector

LATER_BATCH_SIZE, URGENT_BATCH_SIZE, DRAIN_BATCH_SIZE = 256, 1024, 2048
DRAIN_THREAD_COUNT = 2  # one computes rows while the other waits for Redis
USERS_PER_STEP = 16_000
MAX_CACHED_EVENTS, DRAIN_MAX_CACHED_EVENTS = 4_000_000, 32_000_000  # history cache sizes, at 32 bytes per event
MAINTENANCE_INTERVAL_SECONDS = 0.5  # between scans of all shards that find no work
IDLE_WAIT_SECONDS, QUIET_PERIOD_SECONDS = 0.05, 0.5
MIN_DELAY_FRACTION = 2 / 3  # a row joins a batch once it has waited this fraction of the policy's delay


class Refresher:
    """Refreshes the `urgent` queue a few times a second, and the `later` queue in the remaining time."""

    def __init__(self, state: RedisState, max_cached_events: int = MAX_CACHED_EVENTS) -> None:
        self._state = state
        self._history_writer = HistoryWriter(state)
        self._history_cache = HistoryCache(state, max_cached_events)
        self._history_cache_lock = RLock()  # `drain_stale_rows` refreshes on several threads
        self._policy_selector = RefreshPolicySelector()
        self._urgent_due_at = self._last_urgent_batch_at = self._maintenance_due_at = self._later_due_at = 0.0

    def refresh_batch(self, queue: str, min_wait_ms: int = 0, max_row_count: int = LATER_BATCH_SIZE) -> int:
        """Refresh one batch of `queue` ("urgent" or "later"), and return the number of leased rows."""
        lease = RowLease(self._state, queue, min_wait_ms, max_row_count)
        if len(lease.ids):
            rows = self.compute_rows(lease, self._refresh_urgent_rows if queue == "later" else lambda: None)
            metrics.ROWS_REFRESHED.inc(lease.commit_rows(rows))
            metrics.ROW_DELAY.labels(queue).observe(time.monotonic() - lease.oldest_dirty_time)
        return len(lease.ids)

    def compute_rows(self, lease: RowLease, on_pause: Callable[[], object]) -> SimilarityRows:
        """Compute the rows of `lease`. `on_pause` is called between steps, so that urgent work can interrupt."""

        def map_with_pauses(compute_part: Callable[[Any], Any], parts: Iterable[Any]) -> Iterator[Any]:
            for part in parts:
                on_pause()
                yield compute_part(part)

        with self._history_cache_lock:
            item_users = lease.read_item_users(self._history_cache, on_pause)
            histories = self._history_cache.read_histories(item_users.visitor_ids, on_pause)
        row_builder = RowBuilder(histories, self._state.settings)
        part_count = 1 + len(item_users.lists.values) // USERS_PER_STEP
        return row_builder.compute_rows(lease.ids, item_users.lists, item_users.sketches, part_count, map_with_pauses)

    def _refresh_urgent_rows(self) -> int:
        """Refresh a batch of the `urgent` queue if one is due, schedule the next, and return the row count."""
        started_at = time.monotonic()
        if started_at < self._urgent_due_at:
            return 0
        row_count = self.refresh_batch("urgent", max_row_count=URGENT_BATCH_SIZE)
        finished_at = time.monotonic()
        elapsed_seconds = finished_at - started_at
        self._urgent_due_at = finished_at + IDLE_WAIT_SECONDS / 2
        if row_count:
            policy = self._policy_selector.select_policy()
            interval_seconds = min(
                elapsed_seconds / policy.urgent_time_fraction, policy.urgent_deadline_seconds - elapsed_seconds
            )
            self._last_urgent_batch_at = finished_at
            self._urgent_due_at = max(started_at + interval_seconds, finished_at + policy.min_gap_seconds)
        return row_count

    def run_step(self) -> bool:
        """Run the refresh and maintenance work that is due, and return whether there was any."""
        work_count = self._refresh_urgent_rows() + self._run_maintenance()
        if time.monotonic() - self._last_urgent_batch_at > QUIET_PERIOD_SECONDS:
            return bool(work_count + self.refresh_batch("later"))
        # A batch starts when its oldest row is due. It includes newer rows, because they share users.
        if time.monotonic() > self._later_due_at:
            delay_seconds = self._policy_selector.select_policy().later_delay_seconds
            if read_state_sizes(self._state).stalest_seconds >= delay_seconds:
                work_count += self.refresh_batch("later", int(MIN_DELAY_FRACTION * delay_seconds * SECOND_MS))
            else:
                self._later_due_at = time.monotonic() + MAINTENANCE_INTERVAL_SECONDS
        return bool(work_count)

    def _run_maintenance(self) -> int:
        """Expire old events and redeliver outbox messages, if due. Return the amount of work done."""
        if time.monotonic() < self._maintenance_due_at:
            return 0
        work_count = self._history_writer.expire_events() + redeliver_messages(self._state)
        self._maintenance_due_at = 0.0 if work_count else time.monotonic() + MAINTENANCE_INTERVAL_SECONDS
        return work_count

    def run(self, health: HealthReporter, stop_event: Event) -> None:
        def run_monitored_step() -> bool:
            with health.track_activity("refreshing"):
                return self.run_step()

        while not stop_event.is_set():
            health.record_progress()
            if not call_with_retry(run_monitored_step, stop_event.is_set):
                stop_event.wait(IDLE_WAIT_SECONDS)


def drain_stale_rows(state: RedisState) -> None:
    """Block until every row that is stale now has been refreshed, by this process or another."""
    writer = HistoryWriter(state)
    refresher = Refresher(state, DRAIN_MAX_CACHED_EVENTS)
    while writer.expire_events() or redeliver_messages(state):
        pass
    redeliver_messages(state, min_age_ms=0)
    row_versions = read_last_versions(state)

    failure = Event()

    def refresh_until_drained(_thread_index: int) -> None:
        try:
            while not failure.is_set() and has_dirty_rows_up_to(state, row_versions):
                if not refresher.refresh_batch("later", max_row_count=DRAIN_BATCH_SIZE):
                    time.sleep(IDLE_WAIT_SECONDS)
        except Exception:
            failure.set()
            raise

    with ThreadPool(DRAIN_THREAD_COUNT) as pool:  # unlike an executor, it doesn't delay Ctrl-C
        pool.map(refresh_until_drained, range(DRAIN_THREAD_COUNT))
