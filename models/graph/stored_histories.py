"""The stored form of a visitor's history: their interests and negative events within the window.

A known user's events are retained for --memory, with much higher limits for purchases than for other interests.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..config import PURCHASE, GraphSettings
from ..core.clock import MAX_TIME_MS
from ..core.hashing import hash_event_type
from ..core.hashmap import find_unique_ids
from ..core.jit import Array, kernel
from ..core.ragged import Ragged, find_sorted_indices
from ..core.records import EVENT, HELD, NEGATIVE, REMEMBERED, SUPERSEDED
from .event_types import TypeWeights
from .user_history import UserHistories, group_in_time_order

# Limits on a known user's latest purchases, and on the items whose latest purchase is retained.
_PURCHASE_LIMITS = GraphSettings(max_events_per_user=300, max_items_per_user=2000)


class HistoryIndex:
    """The histories of one kind of event, addressed by hashed visitor id."""

    def __init__(self, visitors: Array, events: Array, limits: GraphSettings) -> None:
        self.visitor_ids, visitor_indices = find_unique_ids(visitors)
        self.histories = UserHistories(visitor_indices, events, len(self.visitor_ids), limits)

    def get_histories(
        self, ids: Array, before: Array | int, since: int, retention_ms: int, held_only: bool = False
    ) -> Ragged:
        """Return the histories of `ids`. A known user's history starts `retention_ms` before `since`."""
        visitor_indices, events = find_sorted_indices(self.visitor_ids, ids), self.histories.events
        start_times = since
        if len(events.values):
            is_known_user = events.values["session"][events.offsets.take(visitor_indices.clip(0))] != ids
            start_times = np.where(is_known_user, since - retention_ms, since)
        return self.histories.get_histories(visitor_indices, before, start_times, held_only)


class StoredHistories:
    """Reconstructs, from a log of events, the histories that the stream would store."""

    def __init__(self, visitors: Array, events: Array, settings: GraphSettings) -> None:
        self._settings = settings
        weights = TypeWeights(settings).get_weights(events)
        negative_indices = np.flatnonzero(weights < 0)
        self._negatives = (
            HistoryIndex(visitors[negative_indices], events.take(negative_indices), settings)
            if len(negative_indices)
            else None
        )
        if not (weights > 0).all():
            visitors, events = visitors[weights > 0], events.take(np.flatnonzero(weights > 0))
        self.interests = HistoryIndex(visitors, events, settings)

    @cached_property
    def _purchases(self) -> HistoryIndex | None:
        events = self.interests.histories.events
        event_indices = np.flatnonzero(events.values["type"] == hash_event_type(PURCHASE))
        visitors = self.interests.visitor_ids[np.searchsorted(events.offsets, event_indices, "right") - 1]
        is_known_user = visitors != events.values["session"][event_indices]
        return (
            HistoryIndex(visitors[is_known_user], events.values.take(event_indices[is_known_user]), _PURCHASE_LIMITS)
            if is_known_user.any()
            else None
        )

    def get_histories(self, ids: Array, before: Array | int, since: int) -> Ragged:
        """Return each visitor's history, oldest event first, for the window that starts at `since`."""
        retention_ms = self._settings.retention_past_window_ms
        interests = self.interests.get_histories(ids, before, since, retention_ms)
        interests.values["role"][interests.values["time"] < since] = REMEMBERED
        parts = [interests]
        if self._negatives:
            parts.append(self._negatives.get_histories(ids, before, since, retention_ms, held_only=True))
            parts[-1].values["role"] = NEGATIVE
        if self._purchases:
            parts.append(self._purchases.get_histories(ids, before, since, retention_ms))
            parts[-1].values["role"] = REMEMBERED
        return _merge_histories(parts) if len(parts) > 1 else interests


def _merge_histories(parts: Sequence[Ragged]) -> Ragged:
    """Merge `parts` row by row, in time order. A duplicate event keeps the role that it has in `parts[0]`."""
    events = Ragged.of([part.values for part in parts], EVENT).values
    sort_keys = events.copy()
    sort_keys["role"] = np.arange(len(events)) < len(parts[0].values)  # the last duplicate in sort order is kept
    order, offsets = group_in_time_order(
        np.concatenate([part.compute_row_indices() for part in parts]), sort_keys, parts[0].size
    )
    return Ragged(events.take(order), offsets)


def filter_row_events(histories: Ragged) -> Ragged:
    """Return only the events from which similarity rows are computed."""
    roles = histories.values["role"]
    return histories.filter_values((roles == HELD) | (roles == SUPERSEDED))


@kernel
def compute_expiry_times(visitors: Array, events: Array, offsets: Array, retention_ms: int) -> Array:
    """Return, for each history, the time that the window start must pass before the history changes."""
    times = np.full(len(visitors), MAX_TIME_MS)
    for history_index, visitor in enumerate(visitors):
        for event in events[offsets[history_index] : offsets[history_index + 1]]:
            is_retained = event["session"] != visitor and event["role"] in (NEGATIVE, REMEMBERED)
            times[history_index] = min(
                times[history_index], event["time"] + retention_ms if is_retained else event["time"]
            )
    return times
