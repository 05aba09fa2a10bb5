"""Item popularity features."""

import numpy as np

from ..core.clock import DAY_MS, MINUTE_MS
from ..core.jit import Array, kernel
from ..core.simd import prefetch_row
from ..graph.popularity import (
    FIRST_RANK_COLUMN,
    OLDEST_TIME_COLUMN,
    POPULARITY_SPANS_MS,
    SKETCH_BYTES,
    USER_COUNT_COLUMN,
    fill_span_counts,
)
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.stage import FeatureGroup
from ..query import ANCHOR_TASKS
from ..signals.feature_records import build_feature_dtype
from ..store.neighbour_lists import COCLICK, SPANS_BYTES

# The co-click totals distinguish landing items from items that visitors reach by browsing. Times are in minutes.
_SCALAR_FEATURE_NAMES = ("users", "item_age", "item_idle", "coclick_total", "coclick_follow_total")
_FEATURE_DTYPE = np.dtype(
    [("span_users", np.float32, len(POPULARITY_SPANS_MS)), *build_feature_dtype(*_SCALAR_FEATURE_NAMES).descr]
)
_PREFETCH_DISTANCE = 4


class PopularityFeatures(FeatureGroup):
    """The candidate's user count per time span and in total, its age, and its co-click totals."""

    name = "popularity"
    is_cheap = True
    features = (*(f"users_{span // MINUTE_MS}m" for span in POPULARITY_SPANS_MS), *_SCALAR_FEATURE_NAMES)

    def compute(self, batch: Batch, shortlist: Shortlist) -> Array:
        item_table = batch.store.item_table
        times = np.minimum(batch.users.times, batch.store.cutoff_time)
        features = _compute_features(
            shortlist.slots,
            shortlist.items.offsets,
            times,
            item_table.sketches,
            item_table.neighbour_lists.columns.spans,
        )
        if batch.task in ANCHOR_TASKS:  # otherwise a burst of clicks would promote one item for every anchor
            features["span_users"] = 0
            features["item_idle"] -= features["item_idle"] % (DAY_MS / MINUTE_MS)
        return features


@kernel
def _compute_features(item_indices: Array, offsets: Array, times: Array, sketches: Array, spans: Array) -> Array:
    out = np.zeros(len(item_indices), _FEATURE_DTYPE)
    for query_index, now in enumerate(times):
        for row_index in range(offsets[query_index], offsets[query_index + 1]):
            features = out[row_index]
            next_index = item_indices[min(row_index + _PREFETCH_DISTANCE, len(item_indices) - 1)]
            prefetch_row(sketches, next_index, SKETCH_BYTES)
            prefetch_row(spans, next_index, SPANS_BYTES)
            item_index = np.uint32(item_indices[row_index])
            if sketches[item_index, USER_COUNT_COLUMN]:
                fill_span_counts(sketches, item_index, now, features["span_users"])
                features["users"] = sketches[item_index, USER_COUNT_COLUMN]
                features["item_age"] = max(now - sketches[item_index, OLDEST_TIME_COLUMN], 0) / MINUTE_MS
                features["item_idle"] = max(now - sketches[item_index, FIRST_RANK_COLUMN], 0) / MINUTE_MS
                features["coclick_total"] = spans[item_index, COCLICK]["normaliser"]
                features["coclick_follow_total"] = spans[item_index, COCLICK]["total_support"]
    return out
