"""A feature store over an in-memory log, which reproduces the state of Redis as event time advances."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..catalogue.entry import EMPTY_ATTRIBUTES, ItemAttributes
from ..core.clock import MIN_TIME_MS
from ..core.hashing import NO_ID
from ..core.hashmap import IdMap
from ..core.jit import Array, kernel
from ..core.ragged import Ragged, find_sorted_indices, to_id_array
from ..core.records import IMPRESSION_RECORD
from ..core.sorting import compute_stable_argsort
from ..graph.interaction_index import InteractionIndex
from ..graph.popularity import (
    FIRST_RANK_COLUMN,
    INDEXED_RANKS,
    POOL_SIZE_PER_RANK,
    SKETCH_RANKS,
    SKETCH_WIDTH,
    USER_COUNT_COLUMN,
    compute_popularity_bucket,
)
from ..graph.rows import SimilarityRows
from ..graph.user_history import compute_window_start
from ..query import Query
from .base import FeatureStore, resolve_history_owners
from .impression_index import ImpressionIndex
from .item_table import DEFAULT_MAX_ITEMS, DEFAULT_MAX_NEIGHBOURS, ItemMetadata, ItemTable
from .offline_catalogue import OfflineCatalogue

NEIGHBOURS_PER_EVENT = 6


class OfflineStore(FeatureStore):
    """A query sees its own history up to its time, and other histories up to the last `advance_to`."""

    def __init__(
        self,
        interactions: InteractionIndex,
        catalogue: OfflineCatalogue,
        max_drift: float = 0,
        external_ids: Mapping[int, str] | None = None,
        impressions: ImpressionIndex | None = None,
    ) -> None:
        """Recompute a row once more than the fraction `max_drift` of its users has changed.

        Popularity sketches are always current.
        """
        # Most long-tail rows stay valid for many snapshots, so the cache is sized for all rows of the log.
        max_neighbours = max(DEFAULT_MAX_NEIGHBOURS, NEIGHBOURS_PER_EVENT * len(interactions.time_order))
        self._catalogue = catalogue.copy_for_replay()
        super().__init__(self._catalogue, ItemTable(len(interactions.item_ids) + DEFAULT_MAX_ITEMS, max_neighbours))
        self._interactions = interactions
        self._external_ids = external_ids
        self._impressions = impressions or ImpressionIndex(to_id_array(()), np.zeros(0, IMPRESSION_RECORD))
        self.max_users_per_row = interactions.settings.max_users_per_item
        self._time_order = interactions.time_order
        self._event_times = interactions.histories.events.values["time"][self._time_order]
        self._event_visitors = interactions.event_visitors[self._time_order]
        self._is_visited = np.zeros(len(interactions.visitor_ids), bool)
        self._sketches = np.zeros((len(interactions.item_ids), SKETCH_WIDTH), np.int64)
        self._max_drift, self._drifts = max_drift, np.zeros(len(interactions.item_ids))
        self._logins: tuple[Array, Array, Array] | None = None
        self._posting_lists: dict[int, tuple[Array, Array]] = {}  # by term: item ids, and their indices in the log
        self.cutoff_time = self._window_start = MIN_TIME_MS

    def advance_to(self, time: int) -> None:
        """Apply the events and catalogue updates before `time`."""
        if time <= self.cutoff_time:
            return
        interactions = self._interactions
        old_start, old_stop, stop = np.searchsorted(self._event_times, [self._window_start, self.cutoff_time, time])
        latest_times = _find_latest_times(
            self._event_visitors, self._event_times, stop, interactions.settings.clock_users, self._is_visited
        )
        new_window_start = compute_window_start(latest_times, interactions.settings)
        start = np.searchsorted(self._event_times, new_window_start)
        visitor_indices = np.unique(
            np.concatenate([self._event_visitors[old_start:start], self._event_visitors[old_stop:stop]])
        )
        previous_item_ids = interactions.histories.get_histories(
            visitor_indices, self.cutoff_time, self._window_start, held_only=True
        ).values["item"]
        new_item_ids = interactions.item_ids[interactions.event_items[self._time_order[max(old_stop, start) : stop]]]
        id_map = IdMap()
        previous_indices, new_indices = id_map.add_ids(previous_item_ids), id_map.add_ids(new_item_ids)
        changed_ids, item_indices = id_map.ids, find_sorted_indices(interactions.item_ids, id_map.ids)
        self._sketches[item_indices] = interactions.get_item_users(item_indices, new_window_start, time, 0)[1]
        user_counts = np.maximum(self._sketches[item_indices, USER_COUNT_COLUMN], 1)
        self._drifts[item_indices] += np.bincount(previous_indices, minlength=len(changed_ids)) / user_counts
        self._drifts[item_indices] += np.bincount(new_indices, minlength=len(changed_ids)) / user_counts.clip(
            max=self.max_users_per_row
        )
        is_stale = self._drifts[item_indices] > self._max_drift
        self._drifts[item_indices[is_stale]] = 0
        self.item_table.put_sketches(changed_ids[~is_stale], self._sketches[item_indices[~is_stale]])
        if new_window_start == self._window_start:
            self.item_table.invalidate_rows(changed_ids[is_stale])
        else:  # an item may have left the window
            self.item_table.invalidate_items(changed_ids[is_stale])
        self.cutoff_time = time
        self.traffic_time = time
        self._window_start = new_window_start
        self.version += 1
        updated_ids, changed_terms = self._catalogue.advance_to(time)
        for term in changed_terms:
            self._posting_lists.pop(term, None)
        if len(updated_ids):
            self._invalidate_items(updated_ids)

    def get_categories(self, item_ids: Array) -> Array:
        return to_id_array(attributes.category for attributes in self._read_item_attributes(item_ids))

    def read_histories(self, queries: Sequence[Query], invalidate: bool = True) -> Ragged:
        if invalidate:
            self._limit_memory()
        times = to_id_array(self.cutoff_time if query.time is None else query.time for query in queries)
        stored_histories = self._interactions.stored_histories
        user_histories = stored_histories.get_histories(
            to_id_array(query.user for query in queries), times, self._window_start
        )
        session_user_ids = [
            self._find_session_user(query.session, time) if query.user == NO_ID else NO_ID
            for query, time in zip(queries, times.tolist(), strict=True)
        ]
        visitor_ids, list_offsets = resolve_history_owners(queries, user_histories, session_user_ids)
        histories = stored_histories.get_histories(
            to_id_array(visitor_ids), np.repeat(times, np.diff(list_offsets[::2])), self._window_start
        )
        return Ragged(histories.values, histories.offsets[list_offsets])

    def read_impressions(self, visitor_ids: Array, cutoff_times: Array) -> Ragged:
        return self._impressions.read_latest(visitor_ids, cutoff_times)

    def _find_session_user(self, session_id: int, before: int) -> int:
        if self._logins is None:
            session_ids = self._interactions.histories.events.values["session"][self._time_order]
            user_ids = self._interactions.visitor_ids[self._event_visitors]
            login_indices = np.flatnonzero((session_ids != user_ids) & (session_ids != NO_ID))
            login_indices = login_indices[compute_stable_argsort(session_ids[login_indices])]
            self._logins = session_ids[login_indices], self._event_times[login_indices], user_ids[login_indices]
        session_ids, times, user_ids = self._logins
        start, stop = session_ids.searchsorted(session_id), session_ids.searchsorted(session_id, "right")
        earlier_count = times[start:stop].searchsorted(before) if stop > start else 0
        return int(user_ids[start + earlier_count - 1]) if earlier_count else NO_ID

    def count_items(self) -> int:
        return max(len(self._catalogue.item_attributes), int(np.count_nonzero(self._sketches[:, USER_COUNT_COLUMN])))

    def get_trending_candidates(self, before: int) -> Array:
        candidate_lists = []
        item_indices = np.arange(len(self._sketches))
        for rank in INDEXED_RANKS:
            item_indices = item_indices[self._sketches[item_indices, USER_COUNT_COLUMN] >= SKETCH_RANKS[rank]]
            times = self._sketches[item_indices, FIRST_RANK_COLUMN + rank]
            is_before = times <= before
            candidate_lists.append(
                _select_top_ids(
                    self._interactions.item_ids[item_indices[is_before]], times[is_before], POOL_SIZE_PER_RANK
                )
            )
        return np.concatenate(candidate_lists)

    def popular(self, terms: Sequence[int], limit: int) -> list[Array]:
        popular_lists = []
        for term in terms:
            if term not in self._posting_lists:
                item_ids = self._catalogue.get_posting_list(term)
                self._posting_lists[term] = item_ids, find_sorted_indices(self._interactions.item_ids, item_ids)
            item_ids, item_indices = self._posting_lists[term]
            popular_lists.append(
                _select_top_ids(item_ids, compute_popularity_bucket(self._get_user_counts(item_indices)), limit)
            )
        return popular_lists

    def get_sketches(self, item_ids: Array) -> Array:
        item_indices = find_sorted_indices(self._interactions.item_ids, item_ids)
        return np.where(item_indices[:, None] >= 0, self._sketches[item_indices], 0)

    def _get_user_counts(self, item_indices: Array) -> Array:
        return np.where(item_indices >= 0, self._sketches[item_indices, USER_COUNT_COLUMN], 0)

    def _read_rows(self, item_ids: Array) -> SimilarityRows:
        return self._interactions.compute_rows(item_ids, self._window_start, self.cutoff_time)

    def _read_item_metadata(self, item_ids: Array) -> ItemMetadata:
        item_attributes = self._read_item_attributes(item_ids)
        is_clicked = self._get_user_counts(find_sorted_indices(self._interactions.item_ids, item_ids)) > 0
        is_in_catalogue = np.array([attributes is not EMPTY_ATTRIBUTES for attributes in item_attributes], bool)
        is_unavailable = np.array([not attributes.is_available for attributes in item_attributes], bool)
        variant_field = self._catalogue.variant_field
        variant_groups = to_id_array(attributes.get_variant_group(variant_field) for attributes in item_attributes)
        return ItemMetadata(
            is_in_catalogue | is_clicked,
            is_in_catalogue,
            is_unavailable,
            to_id_array(attributes.category for attributes in item_attributes),
            variant_groups,
            list(map(self._external_ids.get, item_ids.tolist())) if self._external_ids else None,
        )

    def _read_item_attributes(self, item_ids: Array) -> list[ItemAttributes]:
        return [self._catalogue.item_attributes.get(item_id, EMPTY_ATTRIBUTES) for item_id in item_ids.tolist()]


def _select_top_ids(item_ids: Array, scores: Array, limit: int) -> Array:
    """Return the `limit` ids with the highest `scores`, in the reverse order of a Redis sorted set."""
    if len(item_ids) > limit:
        is_above_threshold = scores >= np.partition(scores, -limit)[-limit]
        item_ids = item_ids[is_above_threshold]
        scores = scores[is_above_threshold]
    return item_ids[np.lexsort((item_ids, scores))[::-1][:limit]]


@kernel
def _find_latest_times(visitor_indices: Array, times: Array, stop: int, limit: int, is_visited: Array) -> Array:
    """Return the last event time of each of the `limit` most recent visitors before the index `stop`.

    `is_visited` is a scratch buffer, which is all False before and after the call.
    """
    latest_times = np.empty(min(limit, len(is_visited)), np.int64)
    visitor_count = 0
    event_index = stop
    while event_index > 0 and visitor_count < len(latest_times):
        event_index -= 1
        if not is_visited[visitor_indices[event_index]]:
            is_visited[visitor_indices[event_index]] = True
            latest_times[visitor_count] = times[event_index]
            visitor_count += 1
    for visitor_index in visitor_indices[event_index:stop]:
        is_visited[visitor_index] = False
    return latest_times[:visitor_count]
