"""Caches reads of the store's indexes: trending candidates, popular items by term, and newest items."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..core.jit import Array, kernel
from ..core.ragged import Ragged, get_column
from ..graph.popularity import MAX_CLOCK_SKEW_MS
from ..store.base import FeatureStore

MAX_ITEMS_PER_TERM = 1000
MAX_TERMS_PER_QUERY = 32
MAX_INTERLEAVED_ITEMS = 4000
MAX_CACHED_IDS = 2_000_000  # each list also counts as LIST_OVERHEAD_IDS
LIST_OVERHEAD_IDS = 40


class IndexCache:
    """The index reads of one `store.version`. Lists contain item indices."""

    def __init__(self, store: FeatureStore) -> None:
        self.store = store
        self._version = store.version, store.item_table.generation
        self._trending_candidates: dict[int, Array] = {}
        self._popular_items: dict[tuple[int, int], Array] = {}
        self._newest_items: dict[int, Array] = {}
        self._cached_id_count = 0

    @property
    def is_stale(self) -> bool:
        return (
            self._version != (self.store.version, self.store.item_table.generation)
            or self._cached_id_count > MAX_CACHED_IDS
        )

    @cached_property
    def item_count(self) -> int:
        return self.store.count_items()

    def get_trending_candidates(self, now: int) -> Array:
        before = now - now % MAX_CLOCK_SKEW_MS + 2 * MAX_CLOCK_SKEW_MS
        if before not in self._trending_candidates:
            self._trending_candidates[before] = self._index_items(np.unique(self.store.get_trending_candidates(before)))
        return self._trending_candidates[before]

    def get_popular_items(self, terms: Sequence[int], limit: int) -> list[Array]:
        if missing_terms := list({term for term in terms if (term, limit) not in self._popular_items}):
            for term, item_ids in zip(missing_terms, self.store.popular(missing_terms, limit), strict=True):
                self._popular_items[term, limit] = self._index_items(item_ids)
        return [self._popular_items[term, limit] for term in terms]

    def get_newest_items(self, limit: int) -> Array:
        if limit not in self._newest_items:
            self._newest_items[limit] = self._index_items(
                get_column(self.store.catalogue.read_newest_items(limit), "item")
            )
        return self._newest_items[limit]

    def merge_popular_items(self, terms: Sequence[int]) -> Array:
        """Return the most popular items of `terms`, interleaved round-robin. An item may occur more than once."""
        return _interleave_lists(*Ragged.of(self.get_popular_items(terms, MAX_ITEMS_PER_TERM), np.int32))

    def _index_items(self, item_ids: Array) -> Array:
        """Return the item indices of `item_ids`, and count them towards the cache's size."""
        self._cached_id_count += len(item_ids) + LIST_OVERHEAD_IDS
        return self.store.item_table.assign_indices(item_ids)


@kernel
def _interleave_lists(values: Array, offsets: Array) -> Array:
    out = np.empty(min(len(values), MAX_INTERLEAVED_ITEMS), values.dtype)
    output_count = rank = 0
    while output_count < len(out):
        for list_index in range(len(offsets) - 1):
            if offsets[list_index] + rank < offsets[list_index + 1] and output_count < len(out):
                out[output_count] = values[offsets[list_index] + rank]
                output_count += 1
        rank += 1
    return out
