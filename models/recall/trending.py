"""The recall channel for trending items."""

import numpy as np

from ..catalogue.entry import ALL_ITEMS_TERM
from ..core.ragged import Ragged
from ..pipeline.batch import Batch, IndexedOffers
from ..pipeline.options import FILTER
from ..pipeline.stage import Channel
from ..signals.indexes import MAX_TERMS_PER_QUERY
from ..signals.trends import get_trend_snapshots

TRENDING_DEPTH = 150


class TrendingChannel(Channel):
    """Recalls the items with the most recent clicks."""

    name = "trending"
    tasks = ("next", "trending")
    weight = 0.6
    min_weight = 0.15

    def recall(self, batch: Batch) -> IndexedOffers:
        index_lists = []
        depths = batch.depths(TRENDING_DEPTH, TRENDING_DEPTH).tolist()
        for query, snapshot, is_deep, depth in zip(
            batch.queries, batch.shared(get_trend_snapshots), batch.deep.tolist(), depths, strict=True
        ):
            if query.only_candidates or (not is_deep and len(snapshot.item_indices) >= TRENDING_DEPTH):
                index_lists.append(snapshot.item_indices[:depth])
            else:  # the result may be short, so append the popular items of the filter's terms
                terms = FILTER.of(query).terms[:MAX_TERMS_PER_QUERY] if FILTER in query.options else ()
                index_lists.append(
                    np.concatenate(
                        [snapshot.item_indices, snapshot.index_cache.merge_popular_items([*terms, ALL_ITEMS_TERM])]
                    )
                )
        return IndexedOffers(Ragged.of(index_lists, np.int32))
