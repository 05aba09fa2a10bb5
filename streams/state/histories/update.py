"""One compare-and-set update of visitors' histories: read, merge in new events, and write if unchanged in Redis."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ....models.core.clock import MAX_TIME_MS, MIN_TIME_MS, get_wall_clock_ms
from ....models.core.hashing import NO_ID
from ....models.core.hashmap import IdMap
from ....models.core.jit import Array
from ....models.core.ragged import Ragged, to_id_array
from ....models.core.records import EVENT
from ....models.graph.event_types import TypeWeights
from ....models.graph.history_diff import CHECK_ITEM_USER, diff_histories
from ....models.graph.stored_histories import StoredHistories, compute_expiry_times
from ...checkpoints import OffsetRanges
from ...config import Settings
from ..client.codec import NO_TAG, TAG_BYTES, TOMBSTONE, pack_histories, pack_records, unpack_histories
from ..client.redis_state import RedisState
from ..client.scripts import ScriptCall
from ..client.shards import ID_BUCKET_COUNT
from ..client.splitting import count_partitions
from ..statistics.memory import BUCKETS_PER_WINDOW, get_growth_bucket_ms
from .outbox import OutboxMessage, build_finish_events_call, deliver_message, encode_outbox_entry, merge_messages

# The per-visitor record that write_histories.lua unpacks.
_WRITE_HEADER = np.dtype([("visitor", ">i8"), ("tag", "V8"), ("expiry_moved", "?"), ("expiry", ">f8")])
EXPIRY_GROUP_COUNT = 4096  # over all shards


@dataclass(frozen=True)
class WriteContext:
    """The metadata and options of one write of events."""

    offset_ranges: OffsetRanges = field(default_factory=dict)
    external_ids: Mapping[int, str] = field(default_factory=dict)  # of the events' items
    traffic_sample: bytes = b""  # packed times
    is_live: bool = False  # the clicked items' rows enter the `urgent` queue
    should_write_all_ids: bool = False  # also send the external ids of unchanged histories, which a shard may have lost
    is_erasure: bool = False  # replace the histories with tombstones


class HistoryWrite(NamedTuple):
    """A committed `HistoryUpdate`, whose outbox entries have not been delivered yet."""

    conflict_ids: Array  # the visitors whose histories changed concurrently and need a retry
    message: OutboxMessage
    outbox_entries: list[tuple[int, bytes]]  # (shard, entry id)
    clock_entries: bytes
    event_times: Array  # of the events that were added


def complete_writes(state: RedisState, writes: Sequence[HistoryWrite], context: WriteContext) -> None:
    """Deliver the messages of `writes` as one, so that Redis updates each item once, and advance the checkpoints."""
    deliver_message(state, merge_messages([write.message for write in writes]))
    finish_call = build_finish_events_call(
        state,
        context.offset_ranges,
        b"".join(write.clock_entries for write in writes),
        context.traffic_sample,
        _encode_growth_counts(np.concatenate([write.event_times for write in writes]), state.settings),
    )
    outbox_deletions = [
        ("XDEL", state.get_key("outbox", shard), entry_id)
        for write in writes
        for shard, entry_id in write.outbox_entries
    ]
    state.send_commands([finish_call, *outbox_deletions])


def _encode_growth_counts(event_times: Array, settings: Settings) -> str:
    """Return, as JSON, the number of events per time bucket, for the memory forecast."""
    buckets, counts = np.unique(
        event_times.clip(max=get_wall_clock_ms()) // get_growth_bucket_ms(settings), return_counts=True
    )
    return json.dumps(
        dict(zip(buckets[-BUCKETS_PER_WINDOW:].tolist(), counts[-BUCKETS_PER_WINDOW:].tolist(), strict=True))
    )


def read_stored_histories(state: RedisState, visitor_ids: Array) -> list[bytes | None]:
    return state.read_values("u:", visitor_ids)


class HistoryUpdate:
    """One attempt to merge `events` into the histories of `visitor_ids`. The constructor reads the histories."""

    def __init__(
        self,
        state: RedisState,
        weights: TypeWeights,
        visitor_ids: Array,
        events: Array,
        window_start: int,
        context: WriteContext,
    ) -> None:
        self._state = state
        self._weights = weights
        self._window_start = window_start
        self._context = context
        visitor_map = IdMap()
        self._events = events
        self._event_visitor_indices = visitor_map.add_ids(visitor_ids)[: len(events)]
        self._visitor_ids = visitor_map.ids
        self._stored_histories = read_stored_histories(state, self._visitor_ids)
        self._has_tombstone = np.array([history == TOMBSTONE for history in self._stored_histories], bool)
        self.erased_ids = set(self._visitor_ids[self._has_tombstone].tolist())

    def commit(self) -> HistoryWrite:
        """Write the merged histories. The caller must pass the result to `complete_writes`."""
        context = self._context
        old_histories = unpack_histories(self._stored_histories)
        new_histories = self._merge_events(old_histories)
        changes = diff_histories(self._visitor_ids, old_histories, new_histories)
        if context.is_erasure:
            written_indices = np.flatnonzero(~self._has_tombstone)
            urgent_ids = changes.stale_ids
            packed_histories = [TOMBSTONE] * len(written_indices)
        else:
            written_indices = np.flatnonzero(changes.is_changed)
            urgent_ids = changes.urgent_ids if context.is_live else to_id_array(())
            packed_histories = pack_histories(new_histories, written_indices)
        state, shards, steps = self._state, self._state.shards, changes.operations
        updated_item_ids = set(steps["id"][steps["action"] == CHECK_ITEM_USER].tolist())
        external_ids = {
            item_id: context.external_ids[item_id] for item_id in updated_item_ids if item_id in context.external_ids
        }
        headers = self._build_write_headers(old_histories, new_histories)
        # A visitor takes one argument and up to two keys.
        partition_count = count_partitions(3 * len(written_indices), shards.count)
        partition_groups = shards.group_by_shard(self._visitor_ids[written_indices], partition_count)
        step_partitions = shards.get_partitions(steps["visitor"], partition_count)
        scripts = [
            self._build_write_call(
                partition % shards.count,
                headers[written_indices[indices]],
                [packed_histories[index] for index in indices.tolist()],
                steps[step_partitions == partition],
                external_ids,
            )
            for partition, indices in partition_groups
        ]
        replies = state.send_commands(scripts)
        conflict_indices = [
            written_indices[indices[conflicts]]
            for (_, indices), (_, conflicts) in zip(partition_groups, replies, strict=True)
        ]
        conflict_ids = self._visitor_ids[np.concatenate([written_indices[:0], *conflict_indices])]

        stale_ids = changes.stale_ids
        if context.should_write_all_ids:
            external_ids |= {
                item_id: context.external_ids[item_id] for item_id in np.unique(self._events["item"]).tolist()
            }
            stale_ids = np.union1d(stale_ids, to_id_array(external_ids))
        written_steps = steps[~np.isin(steps["visitor"], conflict_ids)] if len(conflict_ids) else steps
        is_written = changes.is_changed & ~np.isin(self._visitor_ids, conflict_ids)
        return HistoryWrite(
            conflict_ids,
            OutboxMessage(written_steps, stale_ids, urgent_ids, external_ids),
            [(script.shard, entry_id) for script, (entry_id, _) in zip(scripts, replies, strict=True)],
            self._pack_clock_entries(conflict_ids),
            self._events["time"][is_written[self._event_visitor_indices]],
        )

    def _build_write_call(
        self, shard: int, headers: Array, packed_histories: list[bytes], steps: Array, external_ids: dict[int, str]
    ) -> ScriptCall:
        shards = self._state.shards
        visitor_ids = headers["visitor"].astype(np.int64)
        expiry_groups = visitor_ids % ID_BUCKET_COUNT // shards.count // (ID_BUCKET_COUNT // EXPIRY_GROUP_COUNT)
        key_pairs = zip(
            shards.get_keys("u:", shard, visitor_ids), shards.get_keys("e:", shard, expiry_groups), strict=True
        )
        keys = [
            key
            for pair, has_expiry_changed in zip(key_pairs, headers["expiry_moved"].tolist(), strict=True)
            for key in (pair if has_expiry_changed else pair[:1])
        ]
        step_external_ids = {item_id: external_ids[item_id] for item_id in external_ids.keys() & steps["id"].tolist()}
        return ScriptCall(
            "write_histories",
            shard,
            keys,
            [headers.tobytes(), encode_outbox_entry(visitor_ids, steps, step_external_ids), *packed_histories],
        )

    def _merge_events(self, old_histories: Ragged) -> Ragged:
        events = Ragged.of([old_histories.values, self._events], EVENT).values
        owner_indices = np.concatenate([old_histories.compute_row_indices(), self._event_visitor_indices])
        visitor_ids = self._visitor_ids[owner_indices]
        retained_ids = np.where(self._has_tombstone | self._context.is_erasure, NO_ID, self._visitor_ids)
        return StoredHistories(visitor_ids, events, self._state.settings).get_histories(
            retained_ids, MAX_TIME_MS, self._window_start
        )

    def _build_write_headers(self, old_histories: Ragged, new_histories: Ragged) -> Array:
        headers = np.empty(len(self._visitor_ids), _WRITE_HEADER)
        headers["visitor"] = self._visitor_ids
        headers["tag"] = np.frombuffer(
            b"".join([history[:TAG_BYTES] if history else NO_TAG for history in self._stored_histories]), "V8"
        )
        retention_ms = self._state.settings.retention_past_window_ms
        headers["expiry"] = expiry = compute_expiry_times(self._visitor_ids, *new_histories, retention_ms)
        headers["expiry_moved"] = expiry != compute_expiry_times(self._visitor_ids, *old_histories, retention_ms)
        return headers

    def _pack_clock_entries(self, conflict_ids: Array) -> bytes:
        """Return the visitors who may be among the most recently active, packed with their last interest times."""
        settings = self._state.settings
        is_interest = self._weights.get_weights(self._events) > 0
        latest_times = np.full(len(self._visitor_ids), MIN_TIME_MS)
        np.maximum.at(latest_times, self._event_visitor_indices[is_interest], self._events["time"][is_interest])
        latest_times[self._has_tombstone | np.isin(self._visitor_ids, conflict_ids)] = MIN_TIME_MS
        recent_indices = np.argsort(latest_times)[-settings.clock_users :]
        recent_indices = recent_indices[latest_times[recent_indices] > self._window_start + settings.window]
        return pack_records(self._visitor_ids[recent_indices], latest_times[recent_indices].astype(float)).tobytes()
