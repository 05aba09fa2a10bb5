"""The item table: item metadata, attributes and similarity rows, cached until they change, in arrays for kernels."""

import sys
from collections.abc import Sequence
from itertools import compress
from threading import RLock
from typing import Any, NamedTuple

import numpy as np

from ..catalogue.entry import EMPTY_ATTRIBUTES, ItemAttributes
from ..core.hashmap import IdMap
from ..core.jit import Array
from ..core.ragged import get_column, grow_with_zeros
from ..core.records import NEIGHBOUR
from ..graph.popularity import SKETCH_WIDTH
from ..graph.rows import SimilarityRows
from .neighbour_lists import CHECK_GROWTH_FACTOR, MIN_LIVE_FRACTION, OVERFLOW_HEADROOM, NeighbourLists

# The first two limits together take DEFAULT_SIZE_MB.
DEFAULT_MAX_ITEMS, DEFAULT_MAX_NEIGHBOURS, DEFAULT_SIZE_MB = 480_000, 16_000_000, 400
MIN_ITEMS_TO_CHECK = 10_000  # in a smaller cache, reclaiming stale items does not justify reloading the live ones
# Additional budgets, as fractions of the cache size: one each for item attributes and external ids, and one for each
# derived cache.
OBJECT_BUDGET_FRACTION, DERIVED_BUDGET_FRACTION = 1 / 2, 1 / 4


class ItemMetadata(NamedTuple):
    """The fields that are read for every recalled item. Few requests need the full item attributes."""

    is_known: Array  # whether the item is in the catalogue or the window
    is_in_catalogue: Array
    is_unavailable: Array
    categories: Array
    variant_groups: Array  # the hashed id of the item's product, or NO_ID
    external_ids: Sequence[str | None] | None = None


class ItemTable:
    """Assigns each hashed id an *item index*, by which every column is indexed.

    Cached lists contain item indices, so no index is reused until the whole table is cleared.
    """

    def __init__(self, max_items: int = DEFAULT_MAX_ITEMS, max_neighbours: int = DEFAULT_MAX_NEIGHBOURS) -> None:
        self._max_items = max_items
        self.max_neighbours = max_neighbours
        byte_budget = (DEFAULT_SIZE_MB << 20) * max_neighbours // DEFAULT_MAX_NEIGHBOURS
        self._max_object_bytes = int(byte_budget * OBJECT_BUDGET_FRACTION)
        self.max_derived_bytes = int(byte_budget * DERIVED_BUDGET_FRACTION)
        self.lock = RLock()  # for loading. Loaded values are read without it
        self.generation = 0  # increases when the item indices restart
        self._id_map = IdMap()
        item_capacity = int(max_items * (1 + OVERFLOW_HEADROOM))
        self.neighbour_lists = NeighbourLists(item_capacity, max_neighbours)
        self.sketches = np.zeros((item_capacity, SKETCH_WIDTH), np.int64)
        self.categories, self.variant_groups, self.buyer_counts = np.zeros((3, item_capacity), np.int64)
        # Each load of an item's attributes takes the next index; blank attributes have 0. It keys derived values.
        self.attribute_indices = np.zeros(item_capacity, np.int64)
        self.attribute_generation = 0  # increases when `attribute_indices` restart
        self.has_metadata, self.has_attributes, self.is_known, self.is_unavailable, self._was_known = np.zeros(
            (5, item_capacity), bool
        )
        # Preallocated object arrays would use physical memory, so these two start empty.
        self.attributes = np.empty(0, object)
        self._external_ids = np.empty(0, object)
        self.clear()

    @staticmethod
    def from_megabytes(megabytes: int) -> "ItemTable":
        return ItemTable(
            DEFAULT_MAX_ITEMS * megabytes // DEFAULT_SIZE_MB, DEFAULT_MAX_NEIGHBOURS * megabytes // DEFAULT_SIZE_MB
        )

    def clear(self) -> None:
        item_count = self._id_map.size
        self.neighbour_lists.clear(item_count)
        self._clear_attributes()
        self.has_metadata[:item_count] = self._was_known[:item_count] = False
        self._external_ids[:item_count] = None
        self._external_id_bytes = 0
        self.has_categories = self.has_variants = False  # whether any loaded metadata had one
        self._id_map.clear()
        self.size, self.item_ids = 0, self._id_map.ids
        self.generation += 1
        self._next_check_size = MIN_ITEMS_TO_CHECK

    def _clear_attributes(self) -> None:
        self.has_attributes[: self._id_map.size] = False
        self.attributes[: self._id_map.size] = None
        self._attribute_bytes = 0
        self._next_attribute_index = 1
        self.attribute_generation += 1

    def limit_memory(self) -> None:
        """Evict data if the cache is full or mostly stale.

        This may invalidate item indices and rows, so call it only between batches.
        """
        item_count = self._id_map.size
        if item_count > self._next_check_size:
            self._next_check_size = item_count * CHECK_GROWTH_FACTOR
            # Ids that were never items are not counted, or a few requests full of them would clear the cache.
            ever_known_count = np.count_nonzero(self._was_known[:item_count])
            live_count = np.count_nonzero(self.has_metadata[:item_count] & self.is_known[:item_count])
            if item_count > self._max_items or (
                ever_known_count > MIN_ITEMS_TO_CHECK / 2 and live_count < MIN_LIVE_FRACTION * ever_known_count
            ):
                self.clear()
        if self._external_id_bytes > self._max_object_bytes:
            self.clear()
        if self._attribute_bytes > self._max_object_bytes:
            self._clear_attributes()
        self.neighbour_lists.limit_memory(self._id_map.size)

    def assign_indices(self, item_ids: Array) -> Array:
        """Return the item indices of `item_ids`, assigning new ones where needed."""
        with self.lock:
            item_indices = self._id_map.add_ids(item_ids)
            item_count = self._id_map.size
            if item_count > len(self.attributes) or item_count > len(self.is_known):
                self.neighbour_lists.reserve_items(item_count)
                for name, values in vars(self).items():
                    if isinstance(values, np.ndarray):
                        setattr(self, name, grow_with_zeros(values, item_count))
            self.size, self.item_ids = item_count, self._id_map.ids
        return item_indices

    def get_neighbours(self, item_index: int, list_type: int) -> Array:
        """Return one loaded neighbour list as NEIGHBOUR records."""
        spans, item_indices, scores, supports = self.neighbour_lists.columns
        positions = slice(*spans[item_index, list_type].item()[:2])
        neighbours = np.empty(len(scores[positions]), NEIGHBOUR)
        neighbours["item"] = self.item_ids[item_indices[positions]]
        neighbours["score"], neighbours["support"] = scores[positions], supports[positions]
        return neighbours

    def invalidate_rows(self, item_ids: Array) -> None:
        item_indices = self.find_indices(item_ids)
        self.neighbour_lists.is_loaded[item_indices] = False
        self.has_metadata[item_indices] &= self.is_known[item_indices]  # a first click makes an item known

    def invalidate_items(self, item_ids: Array) -> None:
        item_indices = self.find_indices(item_ids)
        for is_loaded in (self.neighbour_lists.is_loaded, self.has_metadata, self.has_attributes):
            is_loaded[item_indices] = False

    def find_indices(self, item_ids: Array) -> Array:
        """Return the item indices of those `item_ids` that have one."""
        item_indices = self._id_map.find_indices(item_ids)
        return item_indices[item_indices >= 0]

    def put_metadata(self, item_indices: Array, metadata: ItemMetadata) -> None:
        self.is_known[item_indices] = metadata.is_known
        self.is_unavailable[item_indices] = metadata.is_unavailable
        self.categories[item_indices] = metadata.categories
        self.variant_groups[item_indices] = metadata.variant_groups
        self.has_categories |= bool(metadata.categories.any())
        self.has_variants |= bool(metadata.variant_groups.any())
        self._external_ids[item_indices] = metadata.external_ids
        self._external_id_bytes += sum(
            map(sys.getsizeof, compress(metadata.external_ids or (), ~self._was_known[item_indices]))
        )
        self._was_known[item_indices] |= metadata.is_known
        self.has_metadata[item_indices] = True

    def put_attributes(self, item_indices: Array, item_attributes: Sequence[ItemAttributes]) -> None:
        self.attributes[item_indices] = np.fromiter(item_attributes, object, len(item_attributes))
        self._attribute_bytes += sum(attributes.byte_count for attributes in item_attributes)
        is_in_catalogue = np.array([attributes is not EMPTY_ATTRIBUTES for attributes in item_attributes], bool)
        self.attribute_indices[item_indices] = (
            self._next_attribute_index - 1 + is_in_catalogue.cumsum()
        ) * is_in_catalogue
        self._next_attribute_index += int(is_in_catalogue.sum())
        self.has_attributes[item_indices] = True

    def put_rows(self, item_indices: Array, rows: SimilarityRows) -> None:
        lists = [rows.swing, rows.coclick, rows.orders]
        neighbour_indices = [self.assign_indices(get_column(neighbours.values, "item")) for neighbours in lists]
        self.buyer_counts[item_indices] = rows.buyer_counts
        self.sketches[item_indices] = rows.sketches
        self.neighbour_lists.put_rows(item_indices, lists, neighbour_indices)

    def put_sketches(self, item_ids: Array, sketches: Array) -> None:
        """Replace the sketches of those `item_ids` that are cached, without invalidating their rows."""
        item_indices = self._id_map.find_indices(item_ids)
        self.sketches[item_indices[item_indices >= 0]] = sketches[item_indices >= 0]

    def get_external_ids(self, item_ids: Array) -> list[Any]:
        """Return each item's external id, or None if its metadata is not loaded."""
        item_indices = self._id_map.find_indices(item_ids)
        is_loaded = (item_indices >= 0) & self.has_metadata[item_indices]
        external_ids = np.empty(len(item_ids), object)
        external_ids[is_loaded] = self._external_ids[item_indices[is_loaded]]
        return external_ids.tolist()
