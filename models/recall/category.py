"""The recall channel for the visitor's current category."""

import numpy as np

from ..core.hashing import NO_ID
from ..core.ragged import Ragged
from ..pipeline.batch import Batch, IndexedOffers
from ..pipeline.stage import Channel
from ..query import Query
from ..signals.trends import ITEMS_PER_CATEGORY, get_trend_snapshots
from ..signals.triggers import select_triggers


class CategoryChannel(Channel):
    """Recalls trending, and then popular, items in the category of the trigger with the highest weight."""

    name = "category"
    tasks = ("next", "trending")
    weight = 0.4

    def applies(self, query: Query) -> bool:
        return query.task == "next" or bool(query.anchors)

    def recall(self, batch: Batch) -> IndexedOffers | None:
        if not batch.store.item_table.has_categories:
            return None
        triggers = batch.shared(select_triggers)
        active_queries = np.flatnonzero(triggers.lists.lengths)
        top_trigger_indices = triggers.lists.offsets[active_queries]
        categories = batch.store.item_table.categories[triggers.item_indices[top_trigger_indices]]
        if not categories.any():
            return None
        snapshots = batch.shared(get_trend_snapshots)
        # Prefetch all categories in one read.
        snapshots[0].index_cache.get_popular_items(categories[categories != NO_ID].tolist(), ITEMS_PER_CATEGORY)
        index_lists = [np.zeros(0, np.int32)] * len(batch.queries)
        for query_index, category in zip(active_queries.tolist(), categories.tolist(), strict=True):
            if category != NO_ID and self.applies(batch.queries[query_index]):
                index_lists[query_index] = snapshots[query_index].get_category_items(category)
        items = Ragged.of(index_lists, np.int32)
        return IndexedOffers(
            items, triggers.lists.values["item"][top_trigger_indices].repeat(items.lengths[active_queries])
        )
