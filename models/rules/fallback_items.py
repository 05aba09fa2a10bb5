"""Demotes fallback items. They are rare in training data, so a model's scores for them are unreliable."""

import numpy as np

from ..core.jit import Array, kernel
from ..graph.popularity import USER_COUNT_COLUMN
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.stage import Rescorer

FALLBACK_CHANNELS = ("trending", "category", "filter", "explore")
FALLBACK_ITEM_ODDS = 1e-9


class FallbackItemRescorer(Rescorer):
    """Ranks last the items that have no clicks and were recalled only by FALLBACK_CHANNELS."""

    name = "fillers"
    tasks = ("next",)

    def odds(self, batch: Batch, shortlist: Shortlist) -> Array | None:
        if not batch.ranker:
            return None
        is_primary = np.array([channel.name not in FALLBACK_CHANNELS for channel in shortlist.channels])
        odds, fallback_count = _compute_odds(
            shortlist.slots, shortlist.ranks, is_primary, batch.store.item_table.sketches
        )
        return odds if fallback_count else None


@kernel
def _compute_odds(item_indices: Array, ranks: Array, is_primary_channel: Array, sketches: Array) -> tuple[Array, int]:
    odds, fallback_count = np.ones(len(item_indices), np.float32), 0
    for row_index, item_index in enumerate(item_indices):
        is_fallback = sketches[item_index, USER_COUNT_COLUMN] == 0
        for channel_index in range(len(is_primary_channel) if is_fallback else 0):
            is_fallback &= not (is_primary_channel[channel_index] and ranks[row_index, channel_index])
        if is_fallback:
            odds[row_index] = FALLBACK_ITEM_ODDS
            fallback_count += 1
    return odds, fallback_count
