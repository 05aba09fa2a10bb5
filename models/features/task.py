"""Task and purchase features."""

import numpy as np

from ..core.jit import Array
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.stage import FeatureGroup

_TASKS = ("anchors", "similar", "together")


class TaskFeatures(FeatureGroup):
    """A one-hot encoding of the task, and the candidate's buyer count."""

    name = "purpose"
    features = (*(f"task_{task}" for task in _TASKS), "buyers")

    def compute(self, batch: Batch, shortlist: Shortlist) -> Array:
        features = np.zeros((len(shortlist.slots), len(self.features)), np.float32)
        if batch.task in _TASKS:
            features[:, _TASKS.index(batch.task)] = 1
        features[:, -1] = batch.store.item_table.buyer_counts.take(shortlist.slots)
        return features
