"""Encodes the items of results as JSON, from fragments that are encoded once per item."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from ...models.core.jit import Array, compile_inline, kernel
from ...models.core.ragged import Ragged
from ...models.core.records import CANDIDATE
from ...models.store.base import FeatureStore
from ...models.store.ragged_buffer import RaggedBuffer
from ..schema.requests import ParsedRequest
from ..state.client.codec import unpack_lists
from .attribute_encoder import AttributeEncoder
from .item_lookup import ItemLookup

SCORE_DIGITS = 5
_SCORE_SCALE, _MAX_SCALED_SCORE, _MAX_SCORE_BYTES = 10**SCORE_DIGITS, 1e18, 21
_BYTE = np.dtype(np.uint8)
_OPENING, _SCORE_KEY, _NULL = (np.frombuffer(text, _BYTE) for text in (b'{"item_id":', b',"score":', b"null"))
_OPEN_BRACKET, _CLOSE_BRACKET, _CLOSE_BRACE, _COMMA, _MINUS, _POINT, _ZERO = b"[]},-.0"


class ItemEncoder:
    """Encodes rankings as JSON arrays of `ResultItem`. Creating those objects would cost as much as recall."""

    def __init__(self, store: FeatureStore, item_lookup: ItemLookup, channel_names: Sequence[str]) -> None:
        self._item_table, self._item_lookup = store.item_table, item_lookup
        self._channels = unpack_lists(
            [b',"channel":%b,"trigger":' % msgspec.json.encode(name) for name in channel_names], _BYTE
        )
        self._attribute_encoder = AttributeEncoder(store)
        self._clear()
        self.encode_rankings(Ragged.of([np.zeros(0, CANDIDATE)], CANDIDATE), ())  # loads the kernels

    def _clear(self) -> None:
        self._generation = self._item_table.generation
        self._encoded_ids = RaggedBuffer(_BYTE)  # by item index

    def encode_rankings(self, rankings: Ragged, requests: Sequence[ParsedRequest]) -> list[msgspec.Raw]:
        """Return one JSON array for each list of CANDIDATE records in `rankings`."""
        candidates = rankings.values
        item_indices = self._item_table.assign_indices(np.concatenate([candidates["item"], candidates["trigger"]]))
        self._load_encoded_ids(item_indices, requests)
        encoded_ids = self._encoded_ids
        members = self._attribute_encoder.encode_members(
            Ragged(item_indices[: len(candidates)], rankings.offsets), requests
        )
        buffer, offsets = _write_arrays(
            *rankings, item_indices, encoded_ids.values, encoded_ids.spans, *self._channels, *members
        )
        text = buffer.tobytes()
        return [msgspec.Raw(text[start:stop]) for start, stop in pairwise(offsets.tolist())]

    def _load_encoded_ids(self, item_indices: Array, requests: Sequence[ParsedRequest]) -> None:
        table = self._item_table
        if self._generation != table.generation or self._encoded_ids.value_count > table.max_derived_bytes:
            self._clear()
        self._encoded_ids.reserve_rows(table.size)
        missing_indices = _find_missing(item_indices, self._encoded_ids.is_loaded, table.is_known)
        if len(missing_indices):
            missing_indices = np.unique(missing_indices)
            external_ids = self._item_lookup.get_external_ids(table.item_ids[missing_indices], requests)
            self._encoded_ids.put_rows(
                missing_indices, unpack_lists(list(map(msgspec.json.encode, external_ids)), _BYTE)
            )
            self._encoded_ids.invalidate_rows(missing_indices[[text is None for text in external_ids]])


@kernel
def _find_missing(item_indices: Array, is_loaded: Array, is_known: Array) -> Array:
    """Return the items to encode. An unknown item has an external id only while a request contains it."""
    out, output_count = np.empty(len(item_indices), np.int32), 0
    for item_index in item_indices:
        if item_index >= 0 and not (is_loaded[item_index] and is_known[item_index]):
            out[output_count] = item_index
            output_count += 1
    return out[:output_count]


@compile_inline
def _write_bytes(out: Array, position: int, source: Array, start: Any, stop: Any) -> int:
    for offset in range(stop - start):
        out[np.uint64(position + offset)] = source[np.uint64(start + offset)]
    return position + stop - start


@compile_inline
def _write_score(out: Array, position: int, score: float) -> int:
    """Write `score` with SCORE_DIGITS decimal places, and return the next position."""
    magnitude = abs(np.float64(score)) * _SCORE_SCALE
    digits = np.uint64(np.rint(magnitude) if magnitude < _MAX_SCALED_SCORE else _MAX_SCALED_SCORE)
    out[position] = _MINUS
    start = position + (score < 0)
    point, integer_part = start + 1, digits // np.uint64(_SCORE_SCALE)
    while integer_part := integer_part // np.uint64(10):
        point += 1
    for index in range(point + SCORE_DIGITS, start - 1, -1):
        if index != point:
            out[np.uint64(index)], digits = np.uint64(_ZERO) + digits % np.uint64(10), digits // np.uint64(10)
    out[point] = _POINT
    return point + SCORE_DIGITS + 1


@kernel
def _write_arrays(
    candidates: Array,
    offsets: Array,
    item_indices: Array,
    encoded_ids: Array,
    id_spans: Array,
    channels: Array,
    channel_offsets: Array,
    members: Array,
    member_spans: Array,
) -> tuple[Array, Array]:
    """Return the concatenated arrays and their offsets. `item_indices` has all items, and then all triggers."""
    capacity = (
        len(members) + 2 * len(offsets) + len(candidates) * (len(_OPENING) + len(_SCORE_KEY) + _MAX_SCORE_BYTES + 2)
    )
    for candidate in candidates:
        capacity += channel_offsets[candidate["channel"] + 1] - channel_offsets[candidate["channel"]]
    for item_index in item_indices:
        capacity += np.int64(id_spans[item_index, 1] - id_spans[item_index, 0]) if item_index >= 0 else len(_NULL)
    out, out_offsets, position = np.empty(capacity, np.uint8), np.zeros(len(offsets), np.int64), 0
    for list_index in range(len(offsets) - 1):
        out[position] = _OPEN_BRACKET
        position += 1
        for row_index in range(offsets[list_index], offsets[list_index + 1]):
            item, trigger = item_indices[row_index], item_indices[len(candidates) + row_index]
            channel = candidates[row_index]["channel"]
            position = _write_bytes(out, position, _OPENING, 0, len(_OPENING))
            position = _write_bytes(
                out, position, encoded_ids, np.int64(id_spans[item, 0]), np.int64(id_spans[item, 1])
            )
            position = _write_bytes(out, position, _SCORE_KEY, 0, len(_SCORE_KEY))
            position = _write_score(out, position, candidates[row_index]["score"])
            position = _write_bytes(out, position, channels, channel_offsets[channel], channel_offsets[channel + 1])
            if trigger >= 0:
                start, stop = np.int64(id_spans[trigger, 0]), np.int64(id_spans[trigger, 1])
                position = _write_bytes(out, position, encoded_ids, start, stop)
            else:
                position = _write_bytes(out, position, _NULL, 0, len(_NULL))
            position = _write_bytes(out, position, members, member_spans[row_index, 0], member_spans[row_index, 1])
            out[position], out[position + 1] = _CLOSE_BRACE, _COMMA
            position += 2
        position -= offsets[list_index] < offsets[list_index + 1]  # overwrite the last comma
        out[position] = _CLOSE_BRACKET
        out_offsets[list_index + 1] = position = position + 1
    return out[:position], out_offsets
