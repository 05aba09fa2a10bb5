"""Each visitor's latest `impression` events in Redis, which are kept apart so that they never displace a click."""

import numpy as np

from ....models.core.jit import Array
from ....models.core.ragged import Ragged
from ....models.core.records import IMPRESSION_RECORD
from ....models.store.impression_index import MAX_IMPRESSIONS, ImpressionIndex
from ..client.codec import TOMBSTONE, unpack_lists
from ..client.redis_state import RedisState
from ..client.scripts import ScriptCall

VISITORS_PER_CALL = 200
MAX_STORED_BYTES = MAX_IMPRESSIONS * IMPRESSION_RECORD.itemsize * 3 // 2  # the slack makes trimming rare


def write_impressions(state: RedisState, visitor_ids: Array, events: Array) -> None:
    """Add `events` to the impressions of `visitor_ids`, which is parallel to it."""
    index = ImpressionIndex(visitor_ids, events)
    lists = index.read_latest(index.visitor_ids).lists()
    arguments = TOMBSTONE, state.settings.window, MAX_IMPRESSIONS, MAX_STORED_BYTES
    calls = []
    for shard, shard_indices in state.shards.group_by_shard(index.visitor_ids):
        for indices in np.split(shard_indices, range(VISITORS_PER_CALL, len(shard_indices), VISITORS_PER_CALL)):
            key_lists = (state.shards.get_keys(name, shard, index.visitor_ids[indices]) for name in ("u:", "i:"))
            keys = [key for pair in zip(*key_lists, strict=True) for key in pair]
            packed_lists = (lists[list_index].tobytes() for list_index in indices.tolist())
            calls.append(ScriptCall("append_impressions", shard, keys, (*arguments, *packed_lists)))
    state.send_commands(calls)


def read_impressions(state: RedisState, visitor_ids: Array, cutoff_times: Array) -> Ragged:
    """Return what `FeatureStore.read_impressions` describes."""
    stored = unpack_lists([value or b"" for value in state.read_values("i:", visitor_ids)], IMPRESSION_RECORD)
    list_indices = np.arange(len(visitor_ids))
    latest = ImpressionIndex(stored.compute_row_indices(), stored.values).read_latest(list_indices)
    return latest.filter_values(latest.values["time"] < cutoff_times.repeat(latest.lengths))
