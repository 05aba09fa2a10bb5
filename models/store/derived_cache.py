"""Caches values derived from item attributes, within a byte budget, until the attributes are evicted."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import numpy as np

from ..core.jit import Array, kernel
from ..core.ragged import Ragged, grow_with_zeros
from .item_table import ItemTable

_MAX_COLUMN_BYTES = 1 << 30  # keeps a column's offsets within 32 bits
_COLUMN_OVERHEAD_BYTES = 5000  # the Python objects and the longest key
ComputeValues = Callable[[Array], Ragged]  # maps item indices to one list of values each


class _Column:
    """One list of values for each attribute index."""

    def __init__(self, dtype: type) -> None:
        self._spans = np.zeros((0, 2), np.int32)  # start and stop in `_values`; a start of 0 means not computed
        self._values = np.zeros(1, dtype)
        self._value_count = 1

    @property
    def byte_count(self) -> int:
        return self._spans.nbytes + self._values.nbytes + _COLUMN_OVERHEAD_BYTES

    def read_values(self, item_indices: Array, attribute_indices: Array, compute_values: ComputeValues) -> Ragged:
        values, offsets, missing_positions = _gather_spans(self._values, self._spans, attribute_indices)
        if not len(missing_positions):
            return Ragged(values, offsets)
        new_indices, first_positions = np.unique(attribute_indices[missing_positions], return_index=True)
        new_values, new_offsets = compute_values(item_indices[missing_positions[first_positions]])
        bounds = self._value_count + new_offsets
        self._value_count = int(bounds[-1])
        self._values = grow_with_zeros(self._values, self._value_count)
        self._values[bounds[0] : bounds[-1]] = new_values
        self._spans = grow_with_zeros(self._spans, int(new_indices[-1]) + 1)
        self._spans[new_indices] = np.column_stack([bounds[:-1], bounds[1:]])
        return self.read_values(item_indices, attribute_indices, compute_values)


class DerivedCache:
    """An LRU cache of columns. It is not thread-safe."""

    def __init__(self, item_table: ItemTable, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._item_table = item_table
        self._columns: OrderedDict[Hashable, _Column] = OrderedDict()
        self._byte_count = 0
        self._attribute_generation = item_table.attribute_generation

    def read_values(self, key: Hashable, dtype: type, item_indices: Array, compute_values: ComputeValues) -> Ragged:
        """Return one list per item, calling `compute_values` for the items that have none cached.

        The items' attributes must be loaded. Calls with equal `key` must pass equivalent `compute_values` functions.
        """
        if self._attribute_generation != self._item_table.attribute_generation:
            self._attribute_generation = self._item_table.attribute_generation
            self._columns.clear()
            self._byte_count = 0
        if column := self._columns.pop(key, None):
            self._byte_count -= column.byte_count
        column = column or _Column(dtype)
        values = column.read_values(item_indices, self._item_table.attribute_indices.take(item_indices), compute_values)
        if column.byte_count < _MAX_COLUMN_BYTES:
            self._columns[key] = column
            self._byte_count += column.byte_count
        while self._byte_count > self._max_bytes:
            self._byte_count -= self._columns.popitem(last=False)[1].byte_count
        return values


@kernel
def _gather_spans(values: Array, spans: Array, indices: Array) -> tuple[Array, Array, Array]:
    """Return the values of `spans[indices]` with their offsets, and the positions in `indices` that have no span."""
    offsets, missing_positions = np.zeros(len(indices) + 1, np.int64), np.empty(len(indices), np.int64)
    missing_count = 0
    for position, index in enumerate(indices):
        offsets[position + 1] = offsets[position]
        if index < len(spans) and spans[index, 0]:
            offsets[position + 1] += spans[index, 1] - spans[index, 0]
        else:
            missing_positions[missing_count] = position
            missing_count += 1
    gathered_values = np.empty(offsets[-1], values.dtype)
    for position, index in enumerate(indices):
        for value_index in range(offsets[position + 1] - offsets[position]):
            gathered_values[offsets[position] + value_index] = values[spans[index, 0] + value_index]
    return gathered_values, offsets, missing_positions[:missing_count]
