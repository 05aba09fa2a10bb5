"""Keeps results relevant to their anchors, and distinguishes complements from substitutes."""

import numpy as np

from ..core.hashmap import is_member
from ..core.jit import Array
from ..core.ragged import Ragged
from ..graph.popularity import USER_COUNT_COLUMN
from ..pipeline.batch import Batch, Recalled, Shortlist
from ..pipeline.stage import Filter, Rescorer
from ..query import ANCHOR_TASKS
from ..signals.content_similarity import compute_content_similarity
from ..signals.feature_records import SHARE_SCALE
from ..signals.reverse_neighbours import match_reverse_neighbours
from ..signals.trends import TrendCache
from ..store.base import FeatureStore
from ..store.neighbour_lists import ORDERS, SWING

PRIOR_USER_COUNT = 10  # added to user counts, to smooth the ratios of small counts
# DMR favours popular items, so its odds are divided by the item's user count to this power.
POPULARITY_DISCOUNT_EXPONENT = 0.3
# The head of a Swing list has this fraction of the item count, and this minimum length.
SWING_HEAD_FRACTION, MIN_SWING_HEAD_LENGTH = 0.1, 10
SIMILARITY_OFFSET = 0.15  # added to the content similarity, so that dissimilar items keep positive odds
NEW_ANCHOR_EXPONENT, SIMILAR_TASK_EXPONENT = 2.0, 2.5  # applied to the content similarity
MIN_SUBSTITUTE_COSINE = 0.5  # items at least this similar are the same kind of product
RELATION_MISMATCH_ODDS = 0.02  # for a substitute where a complement is expected, or the reverse


class SameOrderFilter(Filter):
    """Keeps the items that were bought in the same order as an anchor, and the caller's candidates."""

    name = "together"
    tasks = ("together",)

    def apply(self, batch: Batch, recalled: Recalled) -> None:
        is_ordered_together = recalled.ranks[:, recalled.channel_number("orders")] > 0
        recalled.passed &= is_ordered_together | recalled.from_caller


class AnchorRelevanceRescorer(Rescorer):
    """Favours items that are similar to the anchors, and demotes unrelated bestsellers."""

    name = "subject"
    tasks = ANCHOR_TASKS

    def odds(self, batch: Batch, shortlist: Shortlist) -> Array:
        store = batch.store
        anchor_indices = Ragged(batch.users.interest_item_indices, batch.users.interests.offsets)
        store.load_rows_by_index(np.concatenate([anchor_indices.values, shortlist.slots]))
        user_counts = PRIOR_USER_COUNT + store.item_table.sketches[shortlist.slots, USER_COUNT_COLUMN]
        anchor_user_counts = PRIOR_USER_COUNT + anchor_indices.to_padded(
            store.item_table.sketches[anchor_indices.values, USER_COUNT_COLUMN]
        ).max(axis=1)
        anchor_user_counts = anchor_user_counts.repeat(shortlist.items.lengths)
        similarities = compute_content_similarity(batch, shortlist.item_indices)[:, 0]

        # The fewer users the anchors have, the more the content similarity counts.
        exponent = NEW_ANCHOR_EXPONENT * (PRIOR_USER_COUNT / anchor_user_counts) ** 2
        odds = (SIMILARITY_OFFSET + similarities) ** (
            exponent + SIMILAR_TASK_EXPONENT if batch.task == "similar" else exponent
        )
        # A bestseller is in many items' lists, but few items are in its list. Penalise that asymmetry.
        asymmetry = ~_has_anchor_neighbour(batch, shortlist) * np.clip(1 - similarities / MIN_SUBSTITUTE_COSINE, 0, 1)
        odds *= np.maximum(user_counts / anchor_user_counts, 1) ** -asymmetry
        if batch.ranker:  # the discount alone would promote rare items that are weakly related to the anchors
            odds *= np.sqrt(shortlist.recall_scores) * user_counts**-POPULARITY_DISCOUNT_EXPONENT
        if batch.task == "similar":
            for query_index, query_slice in enumerate(
                map(slice, shortlist.items.offsets[:-1], shortlist.items.offsets[1:])
            ):
                is_complement = _is_complement(
                    store, anchor_indices.get_row(query_index), shortlist.items.get_row(query_index)
                ) & (similarities[query_slice] < MIN_SUBSTITUTE_COSINE)
                odds[query_slice][is_complement] *= RELATION_MISMATCH_ODDS
        return odds


def _has_anchor_neighbour(batch: Batch, shortlist: Shortlist) -> Array:
    """Return whether an anchor is in the head of each candidate's Swing list."""
    head_length = max(
        SWING_HEAD_FRACTION * batch.helper(TrendCache).get_index_cache().item_count, MIN_SWING_HEAD_LENGTH
    )
    return match_reverse_neighbours(batch, shortlist)["swing_first_match"] >= SHARE_SCALE / head_length


def _is_complement(store: FeatureStore, anchor_indices: Array, item_ids: Array) -> Array:
    """Return whether at least half of the users that each item shares with an anchor bought both in one order."""
    is_complement = np.zeros(len(item_ids), bool)
    for anchor_index in anchor_indices.tolist():
        order_support, swing_support = (
            dict(store.item_table.get_neighbours(anchor_index, list_type)[["item", "support"]].tolist())
            for list_type in (ORDERS, SWING)
        )
        is_complement |= is_member(
            item_ids,
            [
                item_id
                for item_id, user_count in order_support.items()
                if 2 * user_count >= swing_support.get(item_id, 0)
            ],
        )
    return is_complement
