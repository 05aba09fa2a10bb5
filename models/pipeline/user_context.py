"""Derives each request's user context: the behaviours that DMR reads, the interests and the seen items."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..config import MAX_BEHAVIOURS, RecallSettings
from ..core.hashing import NO_ID, hash_event_type
from ..core.hashmap import compute_table_size, probe_slot
from ..core.jit import Array, kernel
from ..core.ragged import Ragged, get_column
from ..core.records import EVENT, TRIGGER
from ..core.sorting import select_top_positive
from ..graph.event_types import TypeWeights
from ..query import Query
from ..store.base import FeatureStore
from .histories import (
    find_effective_events,
    merge_histories,
    merge_recent_clicks,
    replace_with_anchors,
    select_latest_behaviours,
)

RECENCY_DECAY = 0.75  # weight factor per step back; events with equal times are one step
OTHER_SESSION_WEIGHT = 0.4
_ANY_TYPE = -1
_ALLOWED_TYPES: dict[Any, Any] = {False: (), True: (_ANY_TYPE,)}  # for the boolean values of `allow_seen`


class UserContext(NamedTuple):
    """Each field has one value, or one list, per request."""

    times: Array
    history: Ragged  # EVENT records of the interests, newest first
    behaviours: Ragged  # BEHAVIOUR records, newest first; anchors replace the history
    interests: Ragged  # TRIGGER records of the behaviours' distinct items, by descending weight
    interest_item_indices: Array  # one for each value of `interests`
    seen: Ragged  # ids of the items that must not be recommended again, including negatives
    repeatable: Ragged  # ids of the seen items that `allow_seen` permits, latest first


class UserContextReader:
    """Builds the `UserContext` of a batch from the stored histories."""

    def __init__(self, settings: RecallSettings) -> None:
        self._type_weights = TypeWeights(settings)

    def read_context(self, store: FeatureStore, queries: Sequence[Query], invalidate: bool) -> UserContext:
        stored_histories = _read_histories_once(store, queries, invalidate)
        times = np.array([store.traffic_time if query.time is None else query.time for query in queries], np.int64)
        session_ids = np.array([query.session for query in queries], np.int64)
        history, negatives = self._read_interests(stored_histories, session_ids)
        click_type = hash_event_type("click")
        if any(recent_lists := [query.recent for query in queries]):
            history = Ragged(
                *merge_recent_clicks(*history, *Ragged.from_ids(recent_lists), session_ids, times, click_type)
            )
        events = history
        if any(anchor_lists := [query.anchors for query in queries]):
            events = replace_with_anchors(*history, *Ragged.from_ids(anchor_lists), session_ids, times, click_type)
        behaviours = Ragged(*select_latest_behaviours(*events, session_ids, times))
        interests = Ragged(*_compute_interests(*behaviours, self._type_weights.get_weights(behaviours.values)))
        item_indices = store.load_item_metadata(get_column(interests.values, "item"))
        seen, repeatable = self._split_seen(history, queries)
        if negatives is not None:
            seen = Ragged.of(list(map(np.append, seen.lists(), negatives.lists())), np.int64)
        return UserContext(times, history, behaviours, interests, item_indices, seen, repeatable)

    def _read_interests(self, stored_histories: Ragged, session_ids: Array) -> tuple[Ragged, Ragged | None]:
        """Return each request's interest events and, if there are other events, the ids of its negative items."""
        history = Ragged(*merge_histories(*stored_histories, session_ids))
        if not len(history.values) or (weights := self._type_weights.get_weights(history.values)).min() > 0:
            return history, None
        is_effective = find_effective_events(*history, weights)
        negatives = Ragged(history.values["item"], history.offsets).filter_values(is_effective & (weights < 0))
        return history.filter_values(is_effective & (weights > 0)), negatives

    def _split_seen(self, history: Ragged, queries: Sequence[Query]) -> tuple[Ragged, Ragged]:
        allowed_types = Ragged.from_ids([_ALLOWED_TYPES.get(query.allow_seen, query.allow_seen) for query in queries])
        seen_ids, seen_offsets, repeatable_ids, repeatable_offsets = _split_distinct_items(
            *history, self._type_weights.get_weights(history.values), *allowed_types
        )
        return Ragged(seen_ids, seen_offsets), Ragged(repeatable_ids, repeatable_offsets)


def _read_histories_once(store: FeatureStore, queries: Sequence[Query], invalidate: bool) -> Ragged:
    """Return `store.read_histories`, which the lists of one page share."""
    if all(query.page_history for query in queries):
        return Ragged.of([events for query in queries for events in query.page_history or ()], EVENT)
    histories = store.read_histories(queries, invalidate)
    for query_index, query in enumerate(queries):
        if query.page_history is not None:
            query.page_history[:] = histories.get_row(2 * query_index), histories.get_row(2 * query_index + 1)
    return histories


@kernel
def _compute_interests(behaviours: Array, offsets: Array, type_weights: Array) -> tuple[Array, Array]:
    out = np.empty(len(behaviours), TRIGGER)
    out_offsets = np.zeros(len(offsets), np.int64)
    item_ids, steps_back = np.empty(MAX_BEHAVIOURS, np.int64), np.empty(MAX_BEHAVIOURS, np.int64)
    weights = np.empty(MAX_BEHAVIOURS, np.float32)
    output_count = 0
    for query_index in range(len(offsets) - 1):
        item_count, step_count, recency_weight = 0, 1, 1.0
        for behaviour_index in range(offsets[query_index], offsets[query_index + 1]):
            if (
                behaviour_index > offsets[query_index]
                and behaviours[behaviour_index]["time"] != behaviours[behaviour_index - 1]["time"]
            ):
                step_count += 1
                recency_weight *= RECENCY_DECAY
            interest_index = 0
            while interest_index < item_count and item_ids[interest_index] != behaviours[behaviour_index]["item"]:
                interest_index += 1
            if interest_index == item_count:
                item_ids[item_count], weights[item_count], steps_back[item_count] = (
                    behaviours[behaviour_index]["item"],
                    0.0,
                    step_count,
                )
                item_count += 1
            weights[interest_index] += (
                type_weights[behaviour_index]
                * recency_weight
                * (1.0 if behaviours[behaviour_index]["in_session"] else OTHER_SESSION_WEIGHT)
            )
        for interest_index in select_top_positive(weights[:item_count], item_count):
            out[output_count]["item"], out[output_count]["weight"], out[output_count]["steps"] = (
                item_ids[interest_index],
                weights[interest_index],
                steps_back[interest_index],
            )
            output_count += 1
        out_offsets[query_index + 1] = output_count
    return out[:output_count], out_offsets


@kernel
def _split_distinct_items(
    events: Array, offsets: Array, weights: Array, allowed_types: Array, type_offsets: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the ids and offsets of the distinct items that must not be recommended again, and of those that may.

    The item's event with the highest weight decides, so an item that was clicked and then bought counts as a purchase.
    In a tie, a disallowed event takes precedence.
    """
    out, out_offsets = np.empty((2, len(events)), np.int64), np.zeros((2, len(offsets)), np.int64)
    item_ids, max_weights = np.empty(len(events), np.int64), np.empty(len(events), np.float32)
    is_repeatable = np.empty(len(events), np.uint8)
    for query_index in range(len(offsets) - 1):
        keys = np.zeros(compute_table_size(offsets[query_index + 1] - offsets[query_index]), np.int64)
        positions, item_count = np.empty(len(keys), np.uint32), 0
        for event_index in range(offsets[query_index], offsets[query_index + 1]):
            event, weight, is_allowed = events[event_index], weights[event_index], False
            for type_index in range(type_offsets[query_index], type_offsets[query_index + 1]):
                is_allowed |= allowed_types[type_index] == _ANY_TYPE or allowed_types[type_index] == event["type"]
            slot = probe_slot(keys, event["item"])
            if keys[slot] == NO_ID:
                keys[slot] = item_ids[item_count] = event["item"]
                positions[slot], max_weights[item_count] = item_count, -np.inf
                item_count += 1
            position = positions[slot]
            if weight > max_weights[position] or (weight == max_weights[position] and not is_allowed):
                max_weights[position], is_repeatable[position] = weight, is_allowed
        for group in range(2):
            out_offsets[group, query_index + 1] = out_offsets[group, query_index]
        for position in range(item_count):
            out[is_repeatable[position], out_offsets[is_repeatable[position], query_index + 1]] = item_ids[position]
            out_offsets[is_repeatable[position], query_index + 1] += 1
    return out[0, : out_offsets[0, -1]], out_offsets[0], out[1, : out_offsets[1, -1]], out_offsets[1]
