"""Turns a log into pipeline queries with their clicked items, and replays them in time order."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...models.catalogue.values import as_boolean, as_number
from ...models.config import EventSettings
from ...models.core.clock import MINUTE_MS
from ...models.core.hashing import NO_ID, REQUEST_NAMESPACE
from ...models.core.hashmap import IdMap, find_unique_ids
from ...models.core.jit import Array
from ...models.core.ragged import Ragged
from ...models.core.sorting import compute_stable_argsort
from ...models.query import Query
from ...models.store.offline import OfflineStore
from ...streams.schema.messages import MAX_CANDIDATES
from ...streams.schema.tables import hash_column
from ..dataset import Dataset

LIVE_REFRESH_INTERVAL_MS = 2 * MINUTE_MS
REPLAY_BATCH_SIZE = 256
MIN_SAMPLED_SNAPSHOTS = 100  # however busy the log is, so that the sample covers all hours


class ExampleBatch(NamedTuple):
    """The queries of a batch of examples, and the clicked items of each."""

    example_indices: Array
    queries: list[Query]
    clicked: list[list[int]]


class ReplayExamples:
    """A dataset's examples in time order. An example is one click, or the impressions of one served list."""

    def __init__(self, dataset: Dataset, row_indices: Ragged, interest_mask: Array | None = None) -> None:
        """Store the events of each example as a row of `row_indices`.

        Impression lists also need `interest_mask`, because only interests count as clicks on them.
        """
        self._dataset, self._row_indices, self._interest_mask = dataset, row_indices, interest_mask
        self.has_impressions = interest_mask is not None
        self.first_row_indices = row_indices.values[row_indices.offsets[:-1]]
        self.times = dataset.times[self.first_row_indices]
        self.max_list_length = int(row_indices.lengths.max(initial=1))
        self._attributed_clicks: set[tuple[str, int]] | None = None

    def __len__(self) -> int:
        return len(self.times)

    @staticmethod
    def from_clicks(dataset: Dataset, row_indices: Array) -> ReplayExamples:
        row_indices = row_indices[compute_stable_argsort(dataset.times[row_indices])]
        return ReplayExamples(dataset, Ragged(row_indices, np.arange(len(row_indices) + 1)))

    @staticmethod
    def from_impressions(dataset: Dataset, settings: EventSettings, event_mask: Array | bool = True) -> ReplayExamples:
        """Group impressions into lists by visitor and request_id or, without a request_id, by visitor and timestamp."""
        row_indices = np.flatnonzero(dataset.encoded.impression_mask & event_mask)
        interest_mask = dataset.encoded.compute_interest_mask(settings)
        if not len(row_indices):
            return ReplayExamples(dataset, Ragged(row_indices, np.zeros(1, np.int64)), interest_mask)
        request_ids = hash_column(dataset.texts["request_id"].take(row_indices), REQUEST_NAMESPACE)
        times = dataset.times[row_indices]
        list_indices = find_unique_ids(
            (np.where(request_ids == NO_ID, times, request_ids) ^ dataset.encoded.visitor_ids[row_indices]) | 1 << 62
        )[1]
        list_start_times = np.full(list_indices.max() + 1, np.iinfo(np.int64).max)
        np.minimum.at(list_start_times, list_indices, times)
        sort_order = np.lexsort((times, list_indices, list_start_times[list_indices]))
        # A repeated item in a list was redelivered, and would shift the positions of the items after it.
        list_item_pairs = (
            list_indices[sort_order].astype(np.int64) << 32
            | find_unique_ids(dataset.encoded.events["item"][row_indices[sort_order]])[1]
        )
        sort_order = sort_order[np.sort(np.unique(list_item_pairs, return_index=True)[1])]
        boundaries = np.flatnonzero(np.diff(list_indices[sort_order], prepend=-1, append=-1))
        return ReplayExamples(dataset, Ragged(row_indices[sort_order], boundaries), interest_mask)

    def replay_batches(
        self,
        store: OfflineStore,
        example_indices: Array,
        refresh_interval: int | None,
        origin_time: int,
        result_count: int,
        allow_seen: bool,
    ) -> Iterator[ExampleBatch]:
        """Yield batches of `example_indices`, advancing `store` every `refresh_interval` from `origin_time`.

        If `refresh_interval` is None, `store` stays at `origin_time`.
        """
        snapshot_indices = compute_snapshot_indices(self.times[example_indices], refresh_interval, origin_time)
        boundaries = np.flatnonzero(np.diff(snapshot_indices, prepend=-1, append=-1))
        for start, stop in zip(boundaries[:-1].tolist(), boundaries[1:].tolist(), strict=True):
            store.advance_to(origin_time + int(snapshot_indices[start]) * (refresh_interval or 0))
            for batch_start in range(start, stop, REPLAY_BATCH_SIZE):
                yield self._build_batch(
                    example_indices[batch_start : min(batch_start + REPLAY_BATCH_SIZE, stop)], result_count, allow_seen
                )

    def _build_batch(self, example_indices: Array, result_count: int, allow_seen: bool) -> ExampleBatch:
        row_indices = self.first_row_indices[example_indices]
        encoded = self._dataset.encoded
        events = encoded.events[row_indices]
        query_columns = (encoded.user_ids[row_indices].tolist(), events["session"].tolist(), events["time"].tolist())
        queries = [
            Query(user=user, session=session, time=time, n=result_count, context=context, allow_seen=allow_seen)
            for user, session, time, context in zip(
                *query_columns, self._dataset.decode_contexts(row_indices), strict=True
            )
        ]
        if self.has_impressions:
            return ExampleBatch(
                example_indices,
                queries,
                list(map(self._apply_impressions, queries, example_indices.tolist(), strict=True)),
            )
        for query in queries:
            query.is_replayed_click = True
        return ExampleBatch(example_indices, queries, [[item] for item in events["item"].tolist()])

    def _apply_impressions(self, query: Query, example_index: int) -> list[int]:
        """Restrict `query` to the example's impressions, and return the clicked items."""
        row_indices = self._row_indices.get_row(example_index)[:MAX_CANDIDATES]
        items = self._dataset.encoded.events["item"][row_indices].tolist()
        contexts = self._dataset.decode_contexts(row_indices)
        request_id = self._dataset.texts["request_id"][row_indices[0]].as_py()
        clicked = [
            item
            for item, context in zip(items, contexts, strict=True)
            if (
                _is_truthy(context.pop("click"))
                if "click" in context
                else (request_id, item) in self._get_attributed_clicks()
            )
        ]
        query.impression_attributes = {
            item: {"position": position} | contexts[position] for position, item in enumerate(items)
        }
        query.context = contexts[0]
        query.candidates = list(query.impression_attributes)
        query.n = len(items)
        query.only_candidates = True
        query.allow_seen = True
        return clicked

    def _get_attributed_clicks(self) -> set[tuple[str, int]]:
        """Return the (request_id, item) pair of every interest that has a request_id."""
        if self._attributed_clicks is None:
            request_ids = self._dataset.texts["request_id"]
            row_indices = np.flatnonzero(self._interest_mask & request_ids.is_valid().to_numpy())
            items = self._dataset.encoded.events["item"][row_indices].tolist()
            self._attributed_clicks = set(zip(request_ids.take(row_indices).to_pylist(), items, strict=True))
        return self._attributed_clicks


def _is_truthy(value: object) -> bool:
    return bool(as_number(value)) or as_boolean(value) is True


def compute_snapshot_indices(times: Array, refresh_interval: int | None, origin_time: int) -> Array:
    return (times - origin_time) // refresh_interval if refresh_interval else np.zeros(len(times), np.int64)


def sample_by_snapshot(snapshot_indices: Array, limit: int, max_snapshots: int, rng: np.random.Generator) -> Array:
    """Return the sorted indices of up to `limit` examples from few snapshots, since each snapshot costs a refresh."""
    shuffled_indices = rng.permutation(len(snapshot_indices))
    draw_ranks = IdMap().add_ids(snapshot_indices[shuffled_indices] + 1)  # larger snapshots tend to be drawn first
    shuffled_indices = shuffled_indices[draw_ranks < max_snapshots]
    draw_ranks = draw_ranks[draw_ranks < max_snapshots]
    return np.sort(shuffled_indices[np.argsort(draw_ranks // MIN_SAMPLED_SNAPSHOTS, kind="stable")][:limit])


def compute_session_positions(dataset: Dataset, settings: EventSettings) -> tuple[Array, Array]:
    """Return each event's session index, and its position among that session's interests (-1 for other events).

    Events without a session are grouped by user.
    """
    encoded = dataset.encoded
    session_indices = find_unique_ids(
        np.where(encoded.events["session"] == NO_ID, encoded.user_ids, encoded.events["session"])
    )[1]
    row_indices = np.flatnonzero(encoded.compute_interest_mask(settings))
    row_indices = row_indices[compute_stable_argsort(dataset.times[row_indices])]
    row_indices = row_indices[compute_stable_argsort(session_indices[row_indices])]
    positions = np.full(len(session_indices), -1, np.int32)
    positions[row_indices] = (
        Ragged(
            row_indices, np.flatnonzero(np.diff(session_indices[row_indices], prepend=-1, append=-1))
        ).compute_column_indices()
        if len(row_indices)
        else 0
    )
    return session_indices, positions
