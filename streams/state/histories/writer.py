"""Writes events to Redis. Writes are idempotent and commutative, so any process may repeat them in any order."""

import os
import time
from collections import deque
from functools import partial

import numpy as np

from ....models.core.clock import MIN_TIME_MS
from ....models.core.hashing import NO_ID
from ....models.core.jit import Array
from ....models.core.ragged import Ragged, to_id_array
from ....models.core.records import EVENT
from ....models.core.sorting import compute_stable_argsort
from ....models.graph.event_types import TypeWeights
from ...checkpoints import OffsetRanges, split_offset_ranges
from ...schema.tables import EncodedEvents
from ..client.codec import pack_ids, unpack_histories, unpack_ids
from ..client.redis_state import RedisState
from ..client.retry import call_with_retry
from ..client.scripts import ScriptCall
from .assignments import erase_assignments
from .impressions import write_impressions
from .item_dates import update_item_dates
from .traffic_time import pack_traffic_sample, unpack_traffic_time
from .update import HistoryUpdate, HistoryWrite, WriteContext, complete_writes, read_stored_histories

EVENTS_PER_UPDATE, VISITORS_PER_EXPIRY = 4000, 200  # these bound the histories that are in memory at once
EVENTS_PER_WRITE = 64_000  # the updates of this many events share one delivery to their items
CLOCK_CACHE_SECONDS = 0.5  # how long the window start and the traffic time are cached
_NO_EVENTS = np.zeros(0, EVENT)


class HistoryWriter:
    """Adds, expires and erases the events in visitors' histories."""

    def __init__(self, state: RedisState) -> None:
        self._state, self._settings = state, state.settings
        self._weights = TypeWeights(state.settings)
        self._window_start = self._traffic_time = MIN_TIME_MS
        self._clock_read_time = -CLOCK_CACHE_SECONDS

    def _get_window_start(self, should_reload: bool = False) -> int:
        """Return the cached window start. An outdated value is safe: it keeps a few events until expiry."""
        if should_reload or time.monotonic() > self._clock_read_time + CLOCK_CACHE_SECONDS:
            start = self._state.read_window_start()
            self._window_start = MIN_TIME_MS if start is None else start
            sample = self._state.run_command("GET", self._state.get_key("traffic"))
            self._traffic_time = unpack_traffic_time(sample or b"", MIN_TIME_MS)
            self._clock_read_time = time.monotonic()
        return self._window_start

    def add_events(
        self,
        encoded_events: EncodedEvents,
        offset_ranges: OffsetRanges | None = None,
        is_live: bool = True,
        should_write_all_ids: bool = False,
    ) -> set[int]:
        """Add events to the histories. Return the visitors among them who were erased earlier.

        Stale rows enter the `urgent` queue only if `is_live`.
        """
        weights = self._weights.get_weights(encoded_events.events)
        interest_times = encoded_events.events["time"][weights > 0]
        weighted_events = encoded_events if weights.all() else encoded_events.select_rows(weights != 0)
        visitor_ids, events = weighted_events.visitor_ids, weighted_events.events
        if len(events) > EVENTS_PER_UPDATE:  # so that each visitor is read and written about once
            order = compute_stable_argsort(visitor_ids)
            visitor_ids = visitor_ids[order]
            events = events.take(order)
        call_with_retry(self._get_window_start)  # also reads the traffic time
        if not weights.all():  # first, because the last write below records the offsets
            is_impression = encoded_events.impression_mask & (encoded_events.events["time"] >= self._window_start)
            impressions = encoded_events.select_rows(is_impression)
            call_with_retry(partial(write_impressions, self._state, impressions.visitor_ids, impressions.events))
        erased_ids: set[int] = set()
        starts = range(0, max(len(events), 1), EVENTS_PER_WRITE)
        for start in starts:
            batch_slice = slice(start, start + EVENTS_PER_WRITE)
            context = WriteContext(
                offset_ranges=split_offset_ranges(offset_ranges or {}, start // EVENTS_PER_WRITE, len(starts)),
                external_ids=encoded_events.external_ids,
                traffic_sample=pack_traffic_sample(interest_times, self._traffic_time, is_live)
                if start == starts[-1]
                else b"",
                is_live=is_live,
                should_write_all_ids=should_write_all_ids,
            )
            erased_ids |= call_with_retry(
                partial(self._merge_events, visitor_ids[batch_slice], events[batch_slice], context)
            )
        if not is_live:
            call_with_retry(partial(update_item_dates, self._state, encoded_events.select_rows(weights > 0).events))
        if erased_ids:  # also erase the sessions in which an erased user has new events
            is_erased_session = np.isin(encoded_events.user_ids, list(erased_ids)) & (
                encoded_events.events["session"] != NO_ID
            )
            self.erase_visitors(encoded_events.events["session"][is_erased_session])
        return erased_ids

    def erase_visitors(self, visitor_ids: Array, offset_ranges: OffsetRanges | None = None) -> Array:
        """Write permanent tombstones for the visitors and their sessions. Return the ids of both."""
        session_ids = unpack_histories(read_stored_histories(self._state, visitor_ids)).values["session"]
        erased_ids = np.unique(np.concatenate([visitor_ids, session_ids[session_ids != NO_ID]]))
        # Erase sessions first, because only their user's history lists them.
        for group_ids in (np.setdiff1d(erased_ids, visitor_ids), np.unique(visitor_ids)):
            for start in range(0, len(group_ids), VISITORS_PER_EXPIRY):
                batch_ids = group_ids[start : start + VISITORS_PER_EXPIRY]
                self._merge_events(batch_ids, _NO_EVENTS, WriteContext(is_erasure=True))
                self._state.unlink_values("i:", batch_ids)  # their impressions
                self._state.run_script("remove_from_clock", pack_ids(batch_ids), os.urandom(8 * len(batch_ids)))
        erase_assignments(self._state, erased_ids)
        self._merge_events(to_id_array(()), _NO_EVENTS, WriteContext(offset_ranges=offset_ranges or {}))
        return erased_ids

    def expire_events(self) -> int:
        """Trim a batch of the histories that have events from before the window. Return 0 when none is left."""
        state, time_bound = self._state, f"({self._get_window_start(should_reload=True)}"
        limit = -(-VISITORS_PER_EXPIRY // state.shards.count)
        due_groups = state.send_commands(
            [
                ("ZRANGEBYSCORE", state.get_key("due", shard), "-inf", time_bound, "LIMIT", 0, limit)
                for shard in state.shards
            ]
        )
        scripts = [
            ScriptCall(
                "read_expired", shard, [state.get_key("e:", shard) + group for group in groups], (time_bound, limit)
            )
            for shard, groups in enumerate(due_groups)
            if groups
        ]
        if packed_visitor_ids := b"".join(state.send_commands(scripts)):
            self._merge_events(unpack_ids(packed_visitor_ids), _NO_EVENTS, WriteContext())
        return len(scripts)

    def restore_histories(self, visitor_ids: Array, histories: Ragged) -> None:
        """Merge in `histories` that were stored in another format."""
        if len(histories.values):
            self._merge_events(visitor_ids[histories.compute_row_indices()], histories.values, WriteContext())

    def _merge_events(self, visitor_ids: Array, events: Array, context: WriteContext) -> set[int]:
        """Merge `events`, retrying on conflicts. Return the visitors who were erased earlier.

        `events` is either empty or parallel to `visitor_ids`.
        """
        erased_ids: set[int] = set()
        writes: list[HistoryWrite] = []
        pending_batches = deque(
            (visitor_ids[start : start + EVENTS_PER_UPDATE], events[start : start + EVENTS_PER_UPDATE])
            for start in range(0, max(len(visitor_ids), 1), EVENTS_PER_UPDATE)
        )
        while pending_batches:
            batch_ids, batch_events = pending_batches.popleft()
            update = HistoryUpdate(
                self._state, self._weights, batch_ids, batch_events, self._get_window_start(), context
            )
            erased_ids |= update.erased_ids
            writes.append(update.commit())
            has_conflict = np.isin(batch_ids, writes[-1].conflict_ids)
            if has_conflict.any():
                pending_batches.append((batch_ids[has_conflict], batch_events[has_conflict[: len(batch_events)]]))
        complete_writes(self._state, writes, context)
        return erased_ids
