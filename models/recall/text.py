"""The recall channel for text search."""

import numpy as np

from ..core.ragged import Ragged
from ..core.sorting import select_top_positive
from ..pipeline.batch import Batch, IndexedOffers
from ..pipeline.stage import Channel
from ..query import Query
from ..signals.indexes import MAX_TERMS_PER_QUERY
from ..signals.query_words import count_query_words, list_search_terms
from ..signals.trends import TrendCache
from ..store.position_maps import PositionMaps

TEXT_DEPTH = 2000


class TextChannel(Channel):
    """Recalls popular items whose titles contain a query word, ordered by the number of matching words."""

    name = "text"
    tasks = ("next", "trending")
    min_weight = None

    def applies(self, query: Query) -> bool:
        return bool(query.search and query.search.words)

    def recall(self, batch: Batch) -> IndexedOffers:
        index_cache = batch.helper(TrendCache).get_index_cache()
        position_maps = batch.helper(PositionMaps)
        merged_lists = (
            index_cache.merge_popular_items(
                list_search_terms(batch.store, query.search)[:MAX_TERMS_PER_QUERY] if query.search else ()
            )
            for query in batch.queries
        )
        items = Ragged.of([position_maps.find_distinct_items(merged)[0] for merged in merged_lists], np.int32)
        match_counts = Ragged(count_query_words(batch, items), items.offsets)
        index_lists = [
            item_indices[select_top_positive(counts, TEXT_DEPTH)]
            for item_indices, counts in zip(items.lists(), match_counts.lists(), strict=True)
        ]
        return IndexedOffers(Ragged.of(index_lists, np.int32))
