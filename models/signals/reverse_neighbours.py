"""Features from the ranks and scores of the visitor's items in each candidate's Swing and co-click lists."""

import numpy as np

from ..core.jit import Array, kernel
from ..core.simd import prefetch_row
from ..pipeline.batch import Batch, Shortlist
from ..store.neighbour_lists import COCLICK, SWING, NeighbourColumns
from ..store.position_maps import PositionMaps, find_hits, reset_positions, set_positions
from .feature_records import SHARE_SCALE, build_feature_dtype

# `--without swing-match` excludes these features.
SWING_MATCH_FEATURES = (
    "swing_matches",
    "swing_first_match",
    "swing_top_10",
    "swing_top_50",
    "swing_match_share",
    "swing_taste",
)
FEATURE_NAMES = (
    *SWING_MATCH_FEATURES,
    "coclick_match_share",
    "coclick_taste",
    "coclick_to_last",
    "coclick_follow_last",
)
_FEATURE_DTYPE = build_feature_dtype(*FEATURE_NAMES)
_PREFETCH_DISTANCE = 2


def match_reverse_neighbours(batch: Batch, shortlist: Shortlist) -> Array:
    """Return a record of FEATURE_NAMES for each candidate. The candidates' similarity rows must be loaded."""
    return _compute_features(
        *shortlist.item_indices,
        *batch.users.interests,
        batch.users.interest_item_indices,
        batch.store.item_table.neighbour_lists.columns,
        batch.helper(PositionMaps).get_item_positions(),
    )


@kernel
def _compute_features(
    item_indices: Array,
    offsets: Array,
    interests: Array,
    interest_offsets: Array,
    interest_item_indices: Array,
    columns: NeighbourColumns,
    positions: Array,
) -> Array:
    out = np.zeros(len(item_indices), _FEATURE_DTYPE)
    for query_index in range(len(offsets) - 1):
        rows = slice(offsets[query_index], offsets[query_index + 1])
        interest_rows = slice(interest_offsets[query_index], interest_offsets[query_index + 1])
        if interest_rows.start < interest_rows.stop:
            set_positions(positions, interest_item_indices[interest_rows])
            _match_interests(out[rows], item_indices[rows], interests[interest_rows], columns, positions)
            reset_positions(positions, interest_item_indices[interest_rows])
    return out


@kernel
def _match_interests(
    out: Array, item_indices: Array, interests: Array, columns: NeighbourColumns, positions: Array
) -> None:
    """Scan the candidates' lists. `positions` has each interest's index in `interests`, plus 1."""
    spans, neighbour_indices, scores, supports = columns
    hits, taste_weight = np.empty(2 * len(interests) + 1, np.uint32), np.float32(1 / len(interests))
    for row_index, item_index in enumerate(item_indices):
        next_index = item_indices[min(row_index + _PREFETCH_DISTANCE, len(item_indices) - 1)]
        next_start, next_stop = spans[next_index, SWING]["start"], spans[next_index, COCLICK]["stop"]
        prefetch_row(neighbour_indices, next_start, neighbour_indices.itemsize * (next_stop - next_start))
        features, swing_span, coclick_span = out[row_index], spans[item_index, SWING], spans[item_index, COCLICK]
        swing_hit_count = find_hits(neighbour_indices, swing_span["start"], swing_span["stop"], positions, hits, 0)
        hit_count = find_hits(
            neighbour_indices, coclick_span["start"], coclick_span["stop"], positions, hits, swing_hit_count
        )
        scale = np.float32(SHARE_SCALE) / swing_span["normaliser"]
        for hit_index in range(swing_hit_count):
            index = hits[hit_index]
            interest = interests[np.uint32(positions[neighbour_indices[index]] - 1)]
            rank, share = np.float32(index - swing_span["start"] + 1), scale * scores[index]
            features["swing_first_match"] = max(features["swing_first_match"], np.float32(SHARE_SCALE) / rank)
            features["swing_top_10"] += np.float32(rank <= 10)
            features["swing_top_50"] += np.float32(rank <= 50)
            features["swing_match_share"] += share * interest["weight"]
            features["swing_taste"] += share * taste_weight
        features["swing_matches"] = swing_hit_count
        scale = np.float32(SHARE_SCALE) / coclick_span["normaliser"]
        for hit_index in range(swing_hit_count, hit_count):
            index = hits[np.uint64(hit_index)]
            interest = interests[np.uint32(positions[neighbour_indices[index]] - 1)]
            share, is_last = scale * scores[index], np.float32(interest["steps"] == 1)
            features["coclick_match_share"] += share * interest["weight"]
            features["coclick_taste"] += share * taste_weight
            features["coclick_to_last"] += is_last * share
            features["coclick_follow_last"] += is_last * scale * supports[index]
