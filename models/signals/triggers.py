"""Selects the triggers: the items whose neighbours are recalled for a request."""

from typing import NamedTuple

import numpy as np

from ..core.jit import Array
from ..core.ragged import Ragged, get_column
from ..core.records import TRIGGER
from ..pipeline.batch import Batch
from .query_words import match_query_words

EXPANSION_WEIGHT = 0.1


class Triggers(NamedTuple):
    """The triggers of each request in a batch."""

    lists: Ragged  # TRIGGER records, by descending weight
    item_indices: Array  # with similarity rows loaded


def select_triggers(batch: Batch) -> Triggers:
    """Return each request's top interests and extra triggers. Call it through `batch.shared`."""
    interests, limit = batch.users.interests, batch.settings.max_triggers
    should_filter_by_query = batch.settings.query_filters == "triggers"
    if not any(
        query.extra_triggers or query.anchors or (should_filter_by_query and query.search) for query in batch.queries
    ):
        if interests.lengths.max() <= limit:
            return Triggers(interests, batch.store.load_rows_by_index(batch.users.interest_item_indices))
        is_within_limit = interests.compute_column_indices() < limit
        return Triggers(
            interests.filter_values(is_within_limit),
            batch.store.load_rows_by_index(batch.users.interest_item_indices[is_within_limit]),
        )
    if should_filter_by_query:
        interests = interests.filter_values(match_interest_titles(batch))
    trigger_lists = []
    for query, query_interests in zip(batch.queries, interests.lists(), strict=True):
        extra_triggers = np.zeros(len(query.extra_triggers), TRIGGER)
        extra_triggers["item"], extra_triggers["weight"] = query.extra_triggers, EXPANSION_WEIGHT
        trigger_lists.append(np.concatenate([query_interests[: max(limit, len(query.anchors))], extra_triggers]))
    triggers = Ragged.of(trigger_lists, TRIGGER)
    return Triggers(triggers, batch.store.load_item_rows(get_column(triggers.values, "item")))


def match_interest_titles(batch: Batch) -> Array:
    """Return whether each interest's title contains a word of its request's query."""
    return match_query_words(batch, Ragged(batch.users.interest_item_indices, batch.users.interests.offsets))
