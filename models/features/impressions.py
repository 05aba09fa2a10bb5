"""Features of the visitor's earlier impressions of a candidate."""

import numpy as np

from ..core.clock import SECOND_MS
from ..core.jit import Array
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.options import IMPRESSION_DISCOUNT
from ..pipeline.stage import FeatureGroup
from ..signals.unclicked_impressions import count_unclicked_impressions


class ImpressionFeatures(FeatureGroup):
    """The number of unclicked impressions, and the age of the latest in seconds. Both are 0 if there is none.

    They are also 0 for a request that sets `impression_discount`, which replaces the learnt discount.
    """

    name = "impressions"
    features = ("unclicked_impressions", "impression_age")

    def compute(self, batch: Batch, shortlist: Shortlist) -> Array:
        lengths = shortlist.items.lengths
        counts, latest_times = count_unclicked_impressions(batch, shortlist.items)
        counts *= np.repeat([IMPRESSION_DISCOUNT not in query.options for query in batch.queries], lengths)
        ages = (batch.users.times.repeat(lengths) - latest_times).clip(min=0) / SECOND_MS
        return np.column_stack([counts, np.where(counts > 0, ages, 0)])
