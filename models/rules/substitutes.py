"""Demotes the substitutes of the items that a visitor has bought."""

import numpy as np

from ..config import PURCHASE
from ..core.clock import DAY_MS
from ..core.hashing import hash_event_type
from ..core.jit import Array, kernel
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.stage import Rescorer
from ..query import Query
from ..signals.content_similarity import compute_content_similarity
from ..store.neighbour_lists import COCLICK, ORDERS, NeighbourColumns
from ..store.position_maps import PositionMaps, reset_positions, set_positions
from .anchor_relevance import MIN_SUBSTITUTE_COSINE, RELATION_MISMATCH_ODDS

# A purchase counts if it is among this many top interests, and at most this old.
MAX_PURCHASE_INTERESTS, MAX_PURCHASE_AGE_MS = 4, 30 * DAY_MS
COCLICK_HEAD_LENGTH = 10


class SubstituteRescorer(Rescorer):
    """After a purchase, demotes its substitutes: items that users view instead of it and do not buy with it.

    A log that has only purchases cannot identify substitutes, so this stage has no effect on one.
    """

    name = "rivals"
    tasks = ("next",)

    def applies(self, query: Query) -> bool:
        return query.impression_attributes is None and query.search is None

    def odds(self, batch: Batch, shortlist: Shortlist) -> Array | None:
        behaviours, interests = batch.users.behaviours, batch.users.interests
        is_purchase = behaviours.values["type"] == hash_event_type(PURCHASE)
        if not is_purchase.any():
            return None
        store, item_table = batch.store, batch.store.item_table
        store.load_rows_by_index(np.concatenate([batch.users.interest_item_indices, shortlist.slots]))
        is_browsed = _has_non_buyers(batch, shortlist.slots)
        if not is_browsed.any():
            return None
        is_purchase &= (
            behaviours.values["time"] > np.repeat(batch.users.times, behaviours.lengths) - MAX_PURCHASE_AGE_MS
        )
        is_top_interest = interests.compute_column_indices()[:, None] == np.arange(MAX_PURCHASE_INTERESTS)
        is_substitute = _find_substitutes(
            *shortlist.item_indices,
            compute_content_similarity(batch, shortlist.item_indices, is_top_interest),
            _find_purchased_interests(*interests, batch.users.interest_item_indices, *behaviours, is_purchase),
            item_table.categories,
            item_table.neighbour_lists.columns,
            batch.helper(PositionMaps).get_item_positions(),
        )
        return np.where(is_substitute & is_browsed, RELATION_MISMATCH_ODDS, 1)


@kernel
def _find_purchased_interests(
    interests: Array,
    offsets: Array,
    item_indices: Array,
    behaviours: Array,
    behaviour_offsets: Array,
    is_purchase: Array,
) -> Array:
    """Return [request, interest rank]: the interest's item index if it was purchased, or else -1."""
    out = np.full((len(offsets) - 1, MAX_PURCHASE_INTERESTS), -1, np.int32)
    for query_index in range(len(out)):
        for rank in range(min(offsets[query_index + 1] - offsets[query_index], MAX_PURCHASE_INTERESTS)):
            interest_index = offsets[query_index] + rank
            for index in range(behaviour_offsets[query_index], behaviour_offsets[query_index + 1]):
                if is_purchase[index] and behaviours[index]["item"] == interests[interest_index]["item"]:
                    out[query_index, rank] = item_indices[interest_index]
    return out


@kernel
def _find_substitutes(
    item_indices: Array,
    offsets: Array,
    cosines: Array,
    purchased_indices: Array,
    categories: Array,
    columns: NeighbourColumns,
    positions: Array,
) -> Array:
    """Return whether each candidate is like a purchased item of its request, and is ordered together with none."""
    out = np.empty(len(item_indices), np.bool_)
    for query_index in range(len(purchased_indices)):
        start, stop = offsets[query_index], offsets[query_index + 1]
        # By position, so that element 0 takes the neighbours that are not candidates.
        is_substitute, is_complement = np.zeros(stop - start + 1, np.bool_), np.zeros(stop - start + 1, np.bool_)
        set_positions(positions, item_indices[start:stop])
        for rank, purchased_index in enumerate(purchased_indices[query_index]):
            if purchased_index < 0:
                continue
            for row_index in range(start, stop):
                is_similar = cosines[row_index, rank] >= MIN_SUBSTITUTE_COSINE
                is_substitute[row_index - start + 1] |= is_similar and item_indices[row_index] != purchased_index
            orders, coclicks = columns.spans[purchased_index, ORDERS], columns.spans[purchased_index, COCLICK]
            for index in range(orders["start"], orders["stop"]):
                is_complement[positions[columns.item_indices[index]]] = True
            if orders["start"] < orders["stop"]:  # otherwise complements cannot be distinguished from substitutes
                for index in range(coclicks["start"], min(coclicks["start"] + COCLICK_HEAD_LENGTH, coclicks["stop"])):
                    item_index = columns.item_indices[index]
                    is_substitute[positions[item_index]] |= categories[item_index] == categories[purchased_index]
        reset_positions(positions, item_indices[start:stop])
        for row_index in range(start, stop):
            out[row_index] = is_substitute[row_index - start + 1] and not is_complement[row_index - start + 1]
    return out


def _has_non_buyers(batch: Batch, item_indices: Array) -> Array:
    """Return whether each item has users who did not buy it."""
    return batch.store.item_table.buyer_counts[item_indices] < batch.store.count_row_users(item_indices)
