"""Encodes the attributes that a request's `fields` names. Each item's JSON is cached until the item changes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import msgspec
import numpy as np

from ...models.core.jit import Array
from ...models.core.ragged import Ragged
from ...models.store.base import FeatureStore
from ...models.store.derived_cache import DerivedCache
from ..schema.requests import ParsedRequest
from ..state.client.codec import unpack_lists

MAX_ATTRIBUTE_BYTES = 16_000  # per item; the largest attributes are left out until the others fit


class AttributeEncoder:
    """Provides the `attributes` member of each result item."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._cache = DerivedCache(store.item_table, store.item_table.max_derived_bytes)

    def encode_members(self, item_indices: Ragged, requests: Sequence[ParsedRequest]) -> tuple[Array, Array]:
        """Return JSON bytes, and each item's (start, stop) in them. `item_indices` has one list per request."""
        spans = np.zeros((len(item_indices.values), 2), np.int64)
        masks: dict[tuple[str, ...], Array] = defaultdict(lambda: np.zeros(len(requests), bool))
        for request_index, request in enumerate(requests):
            if request.fields:
                masks[request.fields][request_index] = True
        parts, byte_count = [np.zeros(0, np.uint8)], 0
        for names, mask in masks.items():
            row_indices = np.flatnonzero(mask.repeat(item_indices.lengths))
            indices = self._store.load_attributes_by_index(item_indices.values.take(row_indices))
            values, offsets = self._cache.read_values(
                hash(names), np.uint8, indices, partial(self._encode_items, names)
            )
            spans[row_indices, 0], spans[row_indices, 1] = byte_count + offsets[:-1], byte_count + offsets[1:]
            parts.append(values)
            byte_count += len(values)
        return parts[-1] if len(parts) <= 2 else np.concatenate(parts), spans

    def _encode_items(self, names: tuple[str, ...], item_indices: Array) -> Ragged:
        members = []
        for entry in self._store.item_table.attributes[item_indices].tolist():
            attributes = {name: entry.fields[name.casefold()] for name in names if name.casefold() in entry.fields}
            while len(encoded := msgspec.json.encode(attributes)) > MAX_ATTRIBUTE_BYTES:
                del attributes[max(attributes, key=lambda name, values=attributes: len(repr(values[name])))]
            members.append(b',"attributes":' + encoded)
        return unpack_lists(members, np.dtype(np.uint8))
