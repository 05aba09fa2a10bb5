"""The binary encodings of ids, histories, item metadata and similarity rows in Redis."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any
from zlib import adler32, crc32

import numpy as np
import zstandard

from ....models.catalogue.entry import ItemAttributes
from ....models.core.hashing import NO_ID
from ....models.core.jit import Array
from ....models.core.ragged import Ragged, compute_offsets, gather_spans, to_id_array
from ....models.core.records import NEIGHBOUR
from ....models.graph.popularity import (
    FIRST_RANK_COLUMN,
    OLDEST_TIME_COLUMN,
    SKETCH_RANKS,
    SKETCH_WIDTH,
    USER_COUNT_COLUMN,
    compute_popularity_bucket,
)
from ....models.graph.rows import SimilarityRows
from ....models.store.item_table import ItemMetadata
from ....models.store.packed_events import pack_events, unpack_events

# A stored history starts with a tag: an 8-byte checksum of its events, for compare-and-set.
TAG_BYTES = 8
NO_TAG, TOMBSTONE = bytes(TAG_BYTES), b"FORGOTTN"
# Item metadata is the category, the flags, the variant group if there is one, and the external id.
_METADATA_PREFIX = np.dtype([("category", "<i8"), ("flags", "u1")])
_UNAVAILABLE_FLAG, _HAS_GROUP_FLAG, _IN_CATALOGUE_FLAG = 1, 2, 4
DEFAULT_METADATA_PREFIX = bytes(_METADATA_PREFIX.itemsize)  # for an item that is known only from events
# A row is its popularity bucket (one byte), followed in compressed form by this header, the sketch's times, and the
# neighbours of the Swing, co-click and order lists.
_ROW_HEADER = np.dtype([("times", "<u2"), ("orders", "<u2"), ("swing", "<u4"), ("users", "<u4"), ("buyers", "<u4")])
_ROW_HEADER_WORDS, _NEIGHBOUR_WORDS = _ROW_HEADER.itemsize // 8, NEIGHBOUR.itemsize // 8
_EMPTY_ROW = bytes(_ROW_HEADER.itemsize)
# An entry of an item's posting list, or a pending user update. Its time takes six bytes.
POSTING = np.dtype([("time_high", ">i2"), ("time_low", ">u4"), ("visitor", ">i8")])


def pack_ids(ids: Array) -> bytes:
    return ids.astype(">i8").tobytes()


def unpack_ids(packed: bytes) -> Array:
    return np.frombuffer(packed, ">i8").astype(np.int64)


def encode_id_keys(ids: Array, prefix: bytes = b"") -> list[bytes]:
    """Return one key or field name per id: `prefix`, then the id's 8 big-endian bytes."""
    key_bytes = np.empty((len(ids), len(prefix) + 8), np.uint8)
    key_bytes[:, : len(prefix)] = np.frombuffer(prefix, np.uint8)
    key_bytes[:, len(prefix) :] = ids.astype(">i8").view(np.uint8).reshape(-1, 8)
    return key_bytes.view(f"V{len(prefix) + 8}").ravel().tolist()


def pack_records(*columns: Any) -> Array:
    """Return rows of 8-byte big-endian cells for a script: integer columns as ids, and others as doubles."""
    arrays = [np.asarray(column) for column in columns]
    return np.column_stack(
        [(array.astype(">i8") if array.dtype.kind == "i" else array.astype(">f8")).view("V8") for array in arrays]
    )


def to_postings(times: Array, visitor_ids: Array) -> Array:
    postings = np.empty(len(times), POSTING)
    postings["time_high"], postings["time_low"], postings["visitor"] = times >> 32, times & 0xFFFFFFFF, visitor_ids
    return postings


def get_posting_times(postings: Array) -> Array:
    return postings["time_high"].astype(np.int64) << 32 | postings["time_low"]


def split_bytes(records: Array, offsets: Array) -> list[bytes]:
    """Return the bytes of each slice of `records` that `offsets` delimits."""
    packed = records.tobytes()
    return [packed[start:stop] for start, stop in pairwise((offsets * records.itemsize).tolist())]


def pack_histories(histories: Ragged, indices: Array) -> list[bytes]:
    """Return the tagged encodings of the histories at `indices`. An empty history is b""."""
    packed = split_bytes(*pack_events(histories))
    return [_prepend_tag(packed[index]) for index in indices.tolist()]


def _prepend_tag(packed_events: bytes) -> bytes:
    return (
        (crc32(packed_events) << 32 | adler32(packed_events)).to_bytes(TAG_BYTES) + packed_events
        if packed_events
        else b""
    )


def unpack_lists(parts: Sequence[Any], dtype: np.dtype) -> Ragged:
    """Return the byte strings `parts` as one list of `dtype` records each."""
    sizes = np.fromiter(map(len, parts), np.int64, len(parts))
    return Ragged(np.frombuffer(bytearray().join(parts), dtype), compute_offsets(sizes // dtype.itemsize))


def unpack_histories(stored_values: Sequence[bytes | None]) -> Ragged:
    return unpack_events(unpack_lists([value or b"" for value in stored_values], np.dtype(np.uint8)), TAG_BYTES)


def pack_item_metadata(external_id: str, attributes: ItemAttributes, variant_field: str) -> bytes:
    group = attributes.get_variant_group(variant_field)
    flags = (
        _IN_CATALOGUE_FLAG | (0 if attributes.is_available else _UNAVAILABLE_FLAG) | (_HAS_GROUP_FLAG if group else 0)
    )
    return (
        np.array((attributes.category, flags), _METADATA_PREFIX).tobytes()
        + (group.to_bytes(8) if group else b"")
        + external_id.encode()
    )


def unpack_item_metadata(stored_values: Sequence[bytes | None]) -> ItemMetadata:
    prefix_bytes = _METADATA_PREFIX.itemsize
    prefixes = np.frombuffer(
        b"".join([value[:prefix_bytes] if value else DEFAULT_METADATA_PREFIX for value in stored_values]),
        _METADATA_PREFIX,
    )
    id_offsets = np.where(prefixes["flags"] & _HAS_GROUP_FLAG, prefix_bytes + 8, prefix_bytes).tolist()
    groups = to_id_array(
        int.from_bytes(value[prefix_bytes:start]) if value else NO_ID
        for value, start in zip(stored_values, id_offsets, strict=True)
    )
    external_ids = [
        value[start:].decode() if value else None for value, start in zip(stored_values, id_offsets, strict=True)
    ]
    is_known = np.fromiter(stored_values, bool, len(stored_values))
    is_in_catalogue, is_unavailable = (prefixes["flags"] & flag > 0 for flag in (_IN_CATALOGUE_FLAG, _UNAVAILABLE_FLAG))
    return ItemMetadata(is_known, is_in_catalogue, is_unavailable, prefixes["category"], groups, external_ids)


def pack_rows(rows: SimilarityRows) -> list[bytes]:
    headers, user_counts = np.empty(len(rows.sketches), _ROW_HEADER), rows.sketches[:, USER_COUNT_COLUMN]
    headers["users"], headers["buyers"] = user_counts, rows.buyer_counts
    headers["swing"], headers["orders"] = rows.swing.lengths, rows.orders.lengths
    headers["times"] = FIRST_RANK_COLUMN - OLDEST_TIME_COLUMN + np.searchsorted(SKETCH_RANKS, user_counts, "right")
    is_stored = np.arange(SKETCH_WIDTH - OLDEST_TIME_COLUMN) < headers["times"][:, None]
    times = rows.sketches[:, OLDEST_TIME_COLUMN:][is_stored]
    parts = (
        (headers, np.arange(len(headers) + 1)),
        (times, compute_offsets(headers["times"])),
        rows.swing,
        rows.coclick,
        rows.orders,
    )
    payloads = map(b"".join, zip(*(split_bytes(*part) for part in parts), strict=True))
    compressed_payloads = map(zstandard.ZstdCompressor(level=1).compress, payloads)
    return [
        bucket.to_bytes() + row
        for bucket, row in zip(compute_popularity_bucket(user_counts).tolist(), compressed_payloads, strict=True)
    ]


def unpack_rows(stored_values: Sequence[bytes | None]) -> SimilarityRows:
    decompress = zstandard.ZstdDecompressor().decompress
    words, offsets = unpack_lists(
        [decompress(value[1:]) if value else _EMPTY_ROW for value in stored_values], np.dtype("<i8")
    )
    headers = words[offsets[:-1, None] + np.arange(_ROW_HEADER_WORDS)].view(_ROW_HEADER)[:, 0]
    swing_words, order_words = (headers[name].astype(np.int64) * _NEIGHBOUR_WORDS for name in ("swing", "orders"))
    starts, ends = offsets[:-1] + _ROW_HEADER_WORDS + headers["times"], offsets[1:]
    times, *neighbour_words = (
        gather_spans(words, np.column_stack(section_bounds))
        for section_bounds in pairwise(
            [starts - headers["times"], starts, starts + swing_words, ends - order_words, ends]
        )
    )
    sketches = np.column_stack([headers["users"], times.to_padded(times.values, SKETCH_WIDTH - OLDEST_TIME_COLUMN)])
    swing, coclick, orders = (
        Ragged(word_lists.values.view(NEIGHBOUR), word_lists.offsets // _NEIGHBOUR_WORDS)
        for word_lists in neighbour_words
    )
    return SimilarityRows(swing, coclick, orders, sketches, headers["buyers"].astype(np.int64))
