"""The recall channel for new items."""

import numpy as np

from ..core.ragged import Ragged
from ..pipeline.batch import Batch, IndexedOffers
from ..pipeline.stage import Channel
from ..signals.trends import TrendCache

NEWEST_DEPTH, DEEP_NEWEST_DEPTH = 500, 10_000


class NewestItemsChannel(Channel):
    """Recalls the items that were most recently added to the catalogue or first clicked."""

    name = "new"
    tasks = ("new",)
    min_weight = None

    def recall(self, batch: Batch) -> IndexedOffers:
        index_cache = batch.helper(TrendCache).get_index_cache()
        return IndexedOffers(
            Ragged.of(
                [
                    index_cache.get_newest_items(DEEP_NEWEST_DEPTH if is_deep else NEWEST_DEPTH)
                    for is_deep in batch.deep
                ],
                np.int32,
            )
        )
