"""A growable CSR buffer with replaceable rows, for caches."""

import numpy as np
from numpy.typing import DTypeLike

from ..core.jit import Array
from ..core.ragged import Ragged, are_all_set, grow_with_zeros


class RaggedBuffer:
    """Variable-length rows in one array. The space of a replaced row is not reclaimed."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.values = np.empty(1024, dtype)
        self.spans = np.zeros((1024, 2), np.uint32)
        self.is_loaded = np.zeros(1024, bool)
        self.value_count = 0

    def reserve_rows(self, row_count: int) -> None:
        self.spans, self.is_loaded = grow_with_zeros(self.spans, row_count), grow_with_zeros(self.is_loaded, row_count)

    def find_missing_rows(self, row_indices: Array, row_count: int) -> Array:
        """Return the distinct `row_indices` that are not loaded. All must be less than `row_count`."""
        self.reserve_rows(row_count)
        if are_all_set(self.is_loaded, row_indices):
            return row_indices[:0]
        return np.unique(row_indices[~self.is_loaded.take(row_indices)])

    def put_rows(self, row_indices: Array, lists: Ragged) -> None:
        self.reserve_rows(int(row_indices.max()) + 1)
        bounds = self.value_count + lists.offsets
        self.values = grow_with_zeros(self.values, bounds[-1])
        self.values[self.value_count : bounds[-1]] = lists.values
        self.spans[row_indices] = np.column_stack([bounds[:-1], bounds[1:]])
        self.is_loaded[row_indices] = True
        self.value_count = int(bounds[-1])

    def invalidate_rows(self, row_indices: Array) -> None:
        self.is_loaded[row_indices[(row_indices >= 0) & (row_indices < len(self.is_loaded))]] = False
