"""Attribute columns of the cached items, on which any rule is evaluated with a few array operations."""

import numpy as np

from ..catalogue.attribute_columns import ITEM_ID_COLUMN, AttributeColumn, ColumnReader
from ..core.jit import Array
from ..core.ragged import Ragged
from .base import FeatureStore
from .derived_cache import DerivedCache


class AttributeColumnCache:
    """A per-thread cache of attribute columns. Get it with `batch.helper`."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._columns = DerivedCache(store.item_table, store.item_table.max_derived_bytes)

    def create_column_reader(self, item_indices: Array) -> ColumnReader:
        """Return a function that reads one attribute column for `item_indices`."""
        self._store.load_attributes_by_index(item_indices)

        def read_column(attribute_column: AttributeColumn) -> Ragged:
            if attribute_column == ITEM_ID_COLUMN:
                return Ragged(self._store.item_table.item_ids[item_indices], np.arange(len(item_indices) + 1))
            item_attributes = self._store.item_table.attributes
            return self._columns.read_values(
                attribute_column,
                attribute_column.dtype,
                item_indices,
                lambda new_indices: attribute_column.extract_values(item_attributes[new_indices].tolist()),
            )

        return read_column
