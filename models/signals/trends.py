"""Trending items at the time of each request."""

import numpy as np

from ..core.clock import SECOND_MS
from ..core.jit import Array
from ..core.sorting import select_top_positive
from ..graph.popularity import POPULARITY_SPANS_MS, compute_span_counts, count_past_users
from ..pipeline.batch import Batch
from ..store.base import FeatureStore
from .indexes import IndexCache

TREND_INTERVAL_MS = 10 * SECOND_MS  # requests in the same interval share one snapshot
MAX_SNAPSHOTS = 64
ITEMS_PER_CATEGORY = 30
MIN_BASE_SPAN_CLICKS = 2000
Z_SCORE = 3.0  # wide, because hundreds of items are tested at once
CLIPPED_TIE_BREAK = 1e-4  # orders the items that were clipped to the same bound
USER_TIE_BREAK = 1e-6  # per user in the window, so that items without recent clicks are still ordered


class TrendSnapshot:
    """The trending items at one time. Lists hold item indices, best first."""

    def __init__(self, index_cache: IndexCache, now: int) -> None:
        self.index_cache = index_cache
        store = index_cache.store
        candidate_indices = index_cache.get_trending_candidates(now)
        sketches = store.get_sketches(store.item_table.item_ids[candidate_indices])
        scores = compute_trend_scores(compute_span_counts(sketches, np.arange(len(sketches)), now))
        past_user_counts = count_past_users(sketches, now)
        scores = ((scores + USER_TIE_BREAK * (1 + past_user_counts)) * (past_user_counts > 0)).astype(np.float32)
        self.item_indices = store.load_metadata_by_index(candidate_indices[select_top_positive(scores, len(scores))])
        self._categories = store.item_table.categories[self.item_indices]
        self._items_by_category: dict[int, Array] = {}

    def get_category_items(self, category: int) -> Array:
        """Return the trending items of `category`, followed by its most popular items."""
        if category not in self._items_by_category:
            (popular_indices,) = self.index_cache.get_popular_items([category], ITEMS_PER_CATEGORY)
            trending_indices = self.item_indices[self._categories == category][:ITEMS_PER_CATEGORY]
            distinct_indices = dict.fromkeys(trending_indices.tolist() + popular_indices.tolist())
            self._items_by_category[category] = np.fromiter(distinct_indices, np.int32)[:ITEMS_PER_CATEGORY]
        return self._items_by_category[category]


class TrendCache:
    """A per-thread cache of trend snapshots and index reads. Get it with `batch.helper`."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._index_cache = IndexCache(store)
        self._snapshots: dict[int, TrendSnapshot] = {}

    def get_index_cache(self) -> IndexCache:
        if self._index_cache.is_stale or len(self._snapshots) > MAX_SNAPSHOTS:
            self._index_cache = IndexCache(self._store)
            self._snapshots = {}
        return self._index_cache

    def get_snapshot(self, time: int) -> TrendSnapshot:
        index_cache = self.get_index_cache()
        now = min(time - time % TREND_INTERVAL_MS + TREND_INTERVAL_MS, self._store.cutoff_time)
        if now not in self._snapshots:
            self._snapshots[now] = TrendSnapshot(index_cache, now)
        return self._snapshots[now]


def get_trend_snapshots(batch: Batch) -> list[TrendSnapshot]:
    """Return the snapshot at each request's time. Call it through `batch.shared`."""
    times = batch.users.times.tolist()
    cache = batch.helper(TrendCache)
    snapshots = {time: cache.get_snapshot(time) for time in dict.fromkeys(times)}
    return [snapshots[time] for time in times]


def compute_trend_scores(counts: Array) -> Array:
    """Estimate each item's current popularity from its user count in each span, `counts[item, span]`.

    The base span is the shortest with MIN_BASE_SPAN_CLICKS: minutes on a large site, days in a small shop. Longer spans
    break its ties. Each shorter span in turn then clips an item's score to the confidence interval of its count, so a
    burst or a drop shows within minutes, while a few random clicks change nothing.
    """
    totals = counts.sum(axis=0)
    base_span = next(iter(np.flatnonzero(totals >= MIN_BASE_SPAN_CLICKS)), len(POPULARITY_SPANS_MS) - 1)
    base_scores = scores = counts[:, base_span:] @ (
        (POPULARITY_SPANS_MS[base_span] / POPULARITY_SPANS_MS[base_span:]) ** 2
    ).astype(np.float32)
    for span in reversed(range(base_span)):
        if totals[span] >= 1:
            roots = np.sqrt(counts[:, span])  # the square root of a Poisson count has a standard deviation of 1/2
            scale = totals[base_span] / totals[span]
            lower_bounds, upper_bounds = np.maximum(roots - Z_SCORE / 2, 0) ** 2, (roots + Z_SCORE / 2) ** 2
            scores = scores.clip(scale * lower_bounds, scale * upper_bounds)
    return scores + (base_scores - scores) * CLIPPED_TIE_BREAK
