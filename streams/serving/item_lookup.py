"""Reads single items from the store: their external ids, attributes and Swing neighbours."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...models.core.hashing import NO_ID, hash_item_id
from ...models.core.jit import Array
from ...models.core.ragged import to_id_array
from ...models.store.base import FeatureStore
from ...models.store.neighbour_lists import SWING
from ..schema.requests import ParsedRequest

MAX_TERMS, ITEMS_PER_TERM, MAX_MATCHES = 8, 5000, 20


class ItemLookup:
    """Item reads on a store that bypass the pipeline."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store

    def get_external_ids(self, hashed_ids: Array, requests: Sequence[ParsedRequest] = ()) -> list[Any]:
        """Return the external ids of `hashed_ids`. Each item must have cached metadata, or occur in `requests`."""
        cached_ids = self._store.item_table.get_external_ids(hashed_ids)
        if cached_ids.count(None) == np.count_nonzero(hashed_ids == NO_ID):
            return cached_ids
        ids_from_requests = {
            hashed_id: external_id for request in requests for hashed_id, external_id in request.external_ids.items()
        }
        return [
            external_id or ids_from_requests.get(hashed_id)
            for external_id, hashed_id in zip(cached_ids, hashed_ids.tolist(), strict=True)
        ]

    def read_similar_items(self, item_id: str, count: int) -> list[tuple[str, float]]:
        """Return the first `count` available items of the item's Swing list, with their scores."""
        store, item_table = self._store, self._store.item_table
        store.sync_caches()
        (item_index,) = store.load_item_rows(to_id_array([hash_item_id(item_id)]))
        neighbours = item_table.get_neighbours(item_index, SWING)
        item_indices = store.load_item_metadata(neighbours["item"])
        neighbours = neighbours[item_table.is_known[item_indices] & ~item_table.is_unavailable[item_indices]][:count]
        return list(zip(item_table.get_external_ids(neighbours["item"]), neighbours["score"].tolist(), strict=True))

    def find_items_with_terms(self, terms: Sequence[int]) -> list[str]:
        """Return the external ids of some items that are indexed under all of the first `MAX_TERMS` of `terms`."""
        if not terms:
            return []
        self._store.sync_caches()
        item_ids = reduce(np.intersect1d, self._store.popular(terms[:MAX_TERMS], ITEMS_PER_TERM))[:MAX_MATCHES]
        self._store.load_item_metadata(item_ids)
        return list(filter(None, self.get_external_ids(item_ids)))

    def read_attributes(self, item_ids: list[str]) -> list[dict[str, Any] | None]:
        """Return each item's attributes, or None if it is neither in the catalogue nor in the event window."""
        store, hashed_ids = self._store, to_id_array(map(hash_item_id, item_ids))
        store.sync_caches()
        item_indices = store.load_item_metadata(hashed_ids)
        pairs = zip(store.entries(hashed_ids), store.item_table.is_known[item_indices].tolist(), strict=True)
        return [attributes.fields if is_known else None for attributes, is_known in pairs]
