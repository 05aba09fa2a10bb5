"""The recall channel for `allow_seen`."""

from ..pipeline.batch import Batch, Offers
from ..pipeline.stage import Channel
from ..query import Query
from ..signals.query_words import match_query_words

SEEN_DEPTH = 50


class SeenItemsChannel(Channel):
    """Recalls the visitor's seen items that `allow_seen` permits."""

    name = "seen"
    tasks = ("next",)
    weight = 1.5
    min_weight = 0.25

    def applies(self, query: Query) -> bool:
        return bool(query.allow_seen)

    def recall(self, batch: Batch) -> Offers:
        repeatable = batch.users.repeatable
        if batch.settings.query_filters == "results" and repeatable.lengths.max() <= SEEN_DEPTH:
            return Offers(repeatable, repeatable.values)
        is_recalled = repeatable.compute_column_indices() < SEEN_DEPTH
        if batch.settings.query_filters == "triggers":  # no later stage checks the titles
            item_indices = repeatable._replace(values=batch.store.load_item_metadata(repeatable.values))
            is_recalled &= match_query_words(batch, item_indices)
        items = repeatable.filter_values(is_recalled)
        return Offers(items, items.values)
