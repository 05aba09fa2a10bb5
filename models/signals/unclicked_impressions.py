"""Counts how often each candidate's product was shown to the visitor since their last interest in it."""

from typing import NamedTuple

import numpy as np

from ..core.clock import MAX_TIME_MS, MIN_TIME_MS
from ..core.hashmap import compute_table_size, probe_slot
from ..core.jit import Array, kernel
from ..core.ragged import Ragged, get_column, to_id_array
from ..pipeline.batch import Batch
from ..query import Query
from ..store.base import FeatureStore


class ImpressionCounts(NamedTuple):
    """Each array has one value per candidate."""

    counts: Array
    latest_times: Array  # meaningless where the count is 0


def count_unclicked_impressions(batch: Batch, item_ids: Ragged, start_times: Array | None = None) -> ImpressionCounts:
    """Count the impressions of `item_ids`, which has a row for each request, from that request's start time."""
    if start_times is None:
        start_times = np.full(len(batch.queries), MIN_TIME_MS)
    impressions, history = batch.shared(_read_impressions), batch.users.history
    if batch.store.item_table.has_variants:
        item_ids = item_ids._replace(values=_get_product_ids(batch.store, item_ids.values))
        impressions, history = (_replace_with_products(batch.store, events) for events in (impressions, history))
    return ImpressionCounts(*_count_impressions(*item_ids, *impressions, *history, start_times))


def _get_product_ids(store: FeatureStore, item_ids: Array) -> Array:
    return store.get_product_ids(store.load_item_metadata(item_ids))


def _replace_with_products(store: FeatureStore, events: Ragged) -> Ragged:
    records = events.values.copy()
    records["item"] = _get_product_ids(store, get_column(records, "item"))
    return events._replace(values=records)


def _read_impressions(batch: Batch) -> Ragged:
    """Return each request's impressions: those of its user, and the anonymous ones of its session."""
    visitor_ids = to_id_array(visitor_id for query in batch.queries for visitor_id in (query.user, query.session))
    cutoff_times = to_id_array(map(_get_cutoff_time, batch.queries, batch.users.history.lists(), strict=True))
    impressions = batch.store.read_impressions(visitor_ids, cutoff_times.repeat(2))
    return Ragged(impressions.values, impressions.offsets[::2].copy())


def _get_cutoff_time(query: Query, history: Array) -> int:
    if query.is_replayed_click:  # the impressions since the previous interest are the list that led to the click
        return int(history["time"][0]) if len(history) else MIN_TIME_MS
    return MAX_TIME_MS if query.time is None else query.time


@kernel
def _count_impressions(
    item_ids: Array,
    offsets: Array,
    impressions: Array,
    impression_offsets: Array,
    history: Array,
    history_offsets: Array,
    start_times: Array,
) -> tuple[Array, Array]:
    counts, latest_times = np.zeros(len(item_ids), np.int64), np.zeros(len(item_ids), np.int64)
    for query_index in range(len(offsets) - 1):
        query_impressions = impressions[impression_offsets[query_index] : impression_offsets[query_index + 1]]
        if not len(query_impressions):
            continue
        keys = np.zeros(compute_table_size(offsets[query_index + 1] - offsets[query_index]), np.int64)
        slot_counts, slot_times = np.zeros(len(keys), np.int64), np.zeros(len(keys), np.int64)
        slot_start_times = np.full(len(keys), start_times[query_index])
        for item_id in item_ids[offsets[query_index] : offsets[query_index + 1]]:
            keys[probe_slot(keys, item_id)] = item_id
        # An item that is no candidate gets an empty slot, which is never read.
        for interest in history[history_offsets[query_index] : history_offsets[query_index + 1]]:
            slot = probe_slot(keys, interest["item"])
            slot_start_times[slot] = max(slot_start_times[slot], interest["time"] + 1)
        for impression in query_impressions:
            slot = probe_slot(keys, impression["item"])
            if impression["time"] >= slot_start_times[slot]:
                slot_counts[slot] += 1
                slot_times[slot] = max(slot_times[slot], impression["time"])
        for row_index in range(offsets[query_index], offsets[query_index + 1]):
            slot = probe_slot(keys, item_ids[row_index])
            counts[row_index], latest_times[row_index] = slot_counts[slot], slot_times[slot]
    return counts, latest_times
