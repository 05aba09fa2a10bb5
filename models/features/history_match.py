"""Features that match the candidate against the visitor's history."""

import numpy as np

from ..core.hashing import NO_ID
from ..core.hashmap import compute_table_size, probe_slot
from ..core.jit import Array, kernel
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.stage import FeatureGroup
from ..signals.feature_records import build_feature_dtype
from ..store.position_maps import PositionMaps, reset_positions, set_positions

_FEATURE_NAMES = ("seen_weight", "seen_recency", "category_weight", "category_items", "category_of_last")
_FEATURE_DTYPE = build_feature_dtype(*_FEATURE_NAMES)
FEATURE_SCALE = 100.0


class HistoryMatchFeatures(FeatureGroup):
    """The weight and recency of the candidate, and of its category, among the visitor's interests."""

    name = "familiarity"
    is_cheap = True
    features = _FEATURE_NAMES

    def compute(self, batch: Batch, shortlist: Shortlist) -> Array:
        users, positions = batch.users, batch.helper(PositionMaps).get_item_positions()
        return _compute_features(
            *shortlist.item_indices,
            *users.interests,
            users.interest_item_indices,
            batch.store.item_table.categories,
            positions,
        )


@kernel
def _compute_features(
    item_indices: Array,
    offsets: Array,
    interests: Array,
    interest_offsets: Array,
    interest_item_indices: Array,
    categories: Array,
    positions: Array,
) -> Array:
    out = np.zeros(len(item_indices), _FEATURE_DTYPE)
    for query_index in range(len(offsets) - 1):
        start, stop = offsets[query_index], offsets[query_index + 1]
        interest_indices = range(interest_offsets[query_index], interest_offsets[query_index + 1])
        keys = np.zeros(compute_table_size(4 * len(interest_indices)), np.int64)
        totals, has_category = np.zeros(len(keys), _FEATURE_DTYPE), False  # by category. Empty slots hold zeros
        for interest_index in interest_indices:
            interest, category = interests[interest_index], categories[interest_item_indices[interest_index]]
            if category != NO_ID:
                slot, has_category = probe_slot(keys, category), True
                keys[slot] = category
                totals[slot]["category_weight"] += FEATURE_SCALE * interest["weight"]
                totals[slot]["category_items"] += 1
                totals[slot]["category_of_last"] += 1 if interest["steps"] == 1 else 0
        for row_index in range(start, stop if has_category else start):
            out[np.uint64(row_index)] = totals[probe_slot(keys, categories[np.uint32(item_indices[row_index])])]
        set_positions(positions, item_indices[start:stop])
        for interest_index in interest_indices:
            position = np.int64(positions[interest_item_indices[interest_index]])
            if position:
                features, interest = out[start + position - 1], interests[interest_index]
                features["seen_weight"] = FEATURE_SCALE * interest["weight"]
                features["seen_recency"] = FEATURE_SCALE / interest["steps"]
        reset_positions(positions, item_indices[start:stop])
    return out
