"""The availability filter."""

import numpy as np

from ..core.jit import Array, kernel
from ..pipeline.batch import Batch, Recalled
from ..pipeline.stage import Filter


class AvailabilityFilter(Filter):
    """Removes unavailable items, and unknown items that are not the caller's candidates."""

    name = "available"

    def apply(self, batch: Batch, recalled: Recalled) -> None:
        item_table = batch.store.item_table
        _mask_unavailable(
            recalled.passed, recalled.slots, recalled.from_caller, item_table.is_known, item_table.is_unavailable
        )


@kernel
def _mask_unavailable(
    passed: Array, item_indices: Array, from_caller: Array, is_known: Array, is_unavailable: Array
) -> None:
    for row_index in range(len(passed)):
        item_index = np.uint32(item_indices[row_index])
        passed[row_index] &= (is_known[item_index] | from_caller[row_index]) & ~is_unavailable[item_index]
