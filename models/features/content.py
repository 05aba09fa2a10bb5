"""Content similarity features."""

import numpy as np

from ..core.jit import Array, compile_with_gil, kernel
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.stage import FeatureGroup
from ..signals.content_similarity import compute_content_similarity, compute_interest_shares, has_interest_content

FEATURE_SCALE = np.float32(100)
MAX_COMPARED_INTERESTS = 6  # `content_closest` is the maximum over this many top interests
_RECENT, _TASTE, _LAST, _CLOSEST = range(4)  # the columns of the features, and of their weightings


class ContentFeatures(FeatureGroup):
    """The TF-IDF cosine between the candidate and the visitor's interests, under several weightings."""

    name = "content"
    features = ("content_recent", "content_taste", "content_last", "content_closest")

    def compute(self, batch: Batch, shortlist: Shortlist) -> Array:
        if not batch.shared(has_interest_content):
            return np.zeros((len(shortlist.slots), len(self.features)), np.float32)
        weightings = _build_weightings(*batch.users.interests, batch.shared(compute_interest_shares))
        return _compute_features(compute_content_similarity(batch, shortlist.item_indices, weightings))


@compile_with_gil
def _build_weightings(interests: Array, offsets: Array, shares: Array) -> Array:
    weightings = np.zeros((len(interests), _CLOSEST + MAX_COMPARED_INTERESTS), np.float32)
    for query_index in range(len(offsets) - 1):
        indices, last_count = range(offsets[query_index], offsets[query_index + 1]), 0
        for index in indices:
            last_count += interests[index]["steps"] == 1
        for rank, index in enumerate(indices):
            weightings[index, _RECENT], weightings[index, _TASTE] = shares[index], 1 / len(indices)
            weightings[index, _LAST] = 1 / last_count if interests[index]["steps"] == 1 else 0
            if rank < MAX_COMPARED_INTERESTS:
                weightings[index, _CLOSEST + rank] = 1
    return weightings


@kernel
def _compute_features(cosines: Array) -> Array:
    out = np.zeros((len(cosines), _CLOSEST + 1), np.float32)
    for row_index in range(len(cosines)):
        for weighting_index in range(_CLOSEST + MAX_COMPARED_INTERESTS):
            column = min(weighting_index, _CLOSEST)
            out[row_index, column] = max(out[row_index, column], FEATURE_SCALE * cosines[row_index, weighting_index])
    return out
