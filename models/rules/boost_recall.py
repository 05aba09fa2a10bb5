"""Recalls the items that a boost promotes, since no other channel may offer any of them."""

from collections.abc import Hashable

import numpy as np

from ..catalogue.conditions import Conditions
from ..catalogue.entry import ALL_ITEMS_TERM
from ..core.jit import Array
from ..core.ragged import Ragged
from ..pipeline.batch import Batch, IndexedOffers
from ..pipeline.options import FILTER, get_rule_time
from ..pipeline.stage import Channel
from ..query import Query
from ..signals.indexes import MAX_TERMS_PER_QUERY, IndexCache
from ..signals.trends import TrendCache
from ..store.base import FeatureStore
from ..store.column_cache import AttributeColumnCache
from .boost import BOOST

BOOSTED_ITEM_DEPTH = 40  # for all boosts of a request together
MAX_RECALLING_BOOSTS = 8
ITEMS_PER_TERM = 200
MAX_CACHED_LISTS = 1000


class BoostedItemCache:
    """A per-thread cache of the boosts' item lists, valid as long as the index cache. Get it with `batch.helper`."""

    def __init__(self, store: FeatureStore) -> None:
        self._index_cache: IndexCache | None = None
        self._lists: dict[Hashable, Array] = {}

    def get_lists(self, index_cache: IndexCache) -> dict[Hashable, Array]:
        if index_cache is not self._index_cache or len(self._lists) > MAX_CACHED_LISTS:
            self._index_cache, self._lists = index_cache, {}
        return self._lists


class BoostChannel(Channel):
    """Recalls the most popular items that meet the `where` of a boost above 1, and the request's filter."""

    name = "boost"
    option = BOOST
    tasks = ("next", "anchors", "trending")
    weight = 0.3  # enough for the shortlist, but a mild boost doesn't lift an unrelated item into the result
    min_weight = None
    is_supplement = True

    def applies(self, query: Query) -> bool:
        return super().applies(query) and not query.only_candidates and query.search is None

    def recall(self, batch: Batch) -> IndexedOffers:
        index_cache = batch.helper(TrendCache).get_index_cache()
        cached_lists = batch.helper(BoostedItemCache).get_lists(index_cache)
        index_lists = [np.zeros(0, np.int32)] * len(batch.queries)
        for query_index, query in enumerate(batch.queries):
            if self.applies(query):
                now, item_filter = get_rule_time(query), query.options.get(FILTER)
                key = BOOST.of(query).get_cache_key(now), item_filter and item_filter.digest
                if key not in cached_lists:
                    cached_lists[key] = _find_boosted_items(batch, index_cache, query, now)
                index_lists[query_index] = cached_lists[key]
        return IndexedOffers(Ragged.of(index_lists, np.int32))


def _find_boosted_items(batch: Batch, index_cache: IndexCache, query: Query, now: int) -> Array:
    """Return the item indices of the strongest boosts' lists, interleaved."""
    boosts = [
        boost for boost in BOOST.of(query).constant_boosts if boost.factor > 1 and boost.period.contains_time(now)
    ]
    item_filter = query.options.get(FILTER, Conditions([]))
    lists = Ragged.of(
        [
            _find_popular_matches(batch, index_cache, boost.conditions & item_filter, now)
            for boost in sorted(boosts, key=lambda boost: -boost.factor)[:MAX_RECALLING_BOOSTS]
        ],
        np.int32,
    )
    return lists.values[np.argsort(lists.compute_column_indices(), kind="stable")][:BOOSTED_ITEM_DEPTH]


def _find_popular_matches(batch: Batch, index_cache: IndexCache, conditions: Conditions, now: int) -> Array:
    store = batch.store

    def select_matches(item_indices: Array) -> Array:
        read_column = batch.helper(AttributeColumnCache).create_column_reader(item_indices)
        return item_indices[conditions.matcher.match_items(read_column, len(item_indices), now)[:, 0]]

    terms = conditions.terms[:MAX_TERMS_PER_QUERY] or [ALL_ITEMS_TERM]
    popular_lists = Ragged.of(index_cache.get_popular_items(terms, ITEMS_PER_TERM), np.int32)
    matches = select_matches(popular_lists.values[np.argsort(popular_lists.compute_column_indices(), kind="stable")])
    if len(matches) < BOOSTED_ITEM_DEPTH:
        item_ids = store.attribute_cache.find_candidates(conditions, None, now, ITEMS_PER_TERM)
        matches = np.concatenate([matches, select_matches(store.item_table.assign_indices(item_ids))])
    return np.fromiter(dict.fromkeys(matches.tolist()), np.int32)[:BOOSTED_ITEM_DEPTH]
