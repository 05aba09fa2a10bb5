"""Recall rank features. Channels whose weight cannot be learnt from a click log have no feature."""

from collections.abc import Sequence

import numpy as np

from ..core.jit import Array, compile_with_gil
from ..core.ragged import to_id_array
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.stage import Channel, FeatureGroup
from ..signals.feature_records import SHARE_SCALE
from ..signals.rrf import compute_rrf_score


class RankFeatures(FeatureGroup):
    """The candidate's reciprocal rank in each channel, and its fusion score under the model's default weights."""

    name = "ranks"
    is_cheap = True

    def feature_names(self, channels: Sequence[Channel]) -> tuple[str, ...]:
        return (*(f"{channel.name}_rank" for channel in channels if channel.min_weight is not None), "recall_score")

    def compute(self, batch: Batch, shortlist: Shortlist) -> Array:
        default_weights = batch.ranker.config.channels if batch.ranker else {}
        channel_indices = [
            channel_index for channel_index, channel in enumerate(shortlist.channels) if channel.min_weight is not None
        ]
        weights = [default_weights.get(shortlist.channels[channel_index].name, 0) for channel_index in channel_indices]
        return _compute_features(shortlist.ranks, to_id_array(channel_indices), np.array(weights, np.float32))


@compile_with_gil
def _compute_features(ranks: Array, channel_indices: Array, weights: Array) -> Array:
    out = np.zeros((len(ranks), len(channel_indices) + 1), np.float32)
    for row_index in range(len(ranks)):
        recall_score = np.float32(0)
        for feature_index in range(len(channel_indices)):
            rank = np.float32(ranks[row_index, np.uint64(channel_indices[feature_index])])
            scale = np.float32(SHARE_SCALE) * np.float32(rank > 0)  # branchless, to avoid mispredictions
            out[row_index, feature_index] = scale / max(rank, np.float32(1))
            recall_score += scale * compute_rrf_score(weights[feature_index], rank)
        out[row_index, len(channel_indices)] = recall_score
    return out
