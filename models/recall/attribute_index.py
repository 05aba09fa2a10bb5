"""The fallback recall channel for selective filters."""

import numpy as np

from ..core.hashmap import is_member
from ..core.ragged import Ragged, to_id_array
from ..pipeline.batch import Batch, Offers
from ..pipeline.options import FILTER, collect_excluded_items, get_rule_time
from ..pipeline.stage import Channel
from ..query import Query
from ..signals.query_words import list_search_terms

ATTRIBUTE_INDEX_DEPTH = 1000


class AttributeIndexChannel(Channel):
    """Searches the full attribute indexes when `filter` has left a result short, regardless of popularity."""

    name = "filter"
    option = FILTER
    tasks = ("next", "trending")
    weight = 0.01
    min_weight = None

    def applies(self, query: Query) -> bool:
        return query.is_fallback_query and super().applies(query)

    def recall(self, batch: Batch) -> Offers:
        item_id_lists = [to_id_array(())] * len(batch.queries)
        for query_index, (query, excluded_ids) in enumerate(
            zip(batch.queries, batch.shared(collect_excluded_items).lists(), strict=True)
        ):
            if self.applies(query):
                conditions, now = FILTER.of(query), get_rule_time(query)
                terms = None if query.search is None else list_search_terms(batch.store, query.search)
                item_ids = batch.store.attribute_cache.find_candidates(
                    conditions, terms, now, ATTRIBUTE_INDEX_DEPTH + len(excluded_ids)
                )
                item_id_lists[query_index] = item_ids[~is_member(item_ids, excluded_ids)]
        return Offers(Ragged.of(item_id_lists, np.int64))
