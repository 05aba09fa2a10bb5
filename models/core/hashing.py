"""Hashed ids: 63-bit hashes of text, which every process computes identically without coordination.

The hash is SipHash-1-3, keyed by a namespace. It is a kernel so that a whole column is hashed outside the GIL.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from .jit import Array, compile_with_gil, kernel
from .ragged import compute_offsets
from .text_cache import cache_short_texts
from .type_names import normalise_event_type

NO_ID = 0
ITEM_NAMESPACE, USER_NAMESPACE, SESSION_NAMESPACE, TERM_NAMESPACE, TYPE_NAMESPACE = range(5)
# Stored hashes use this namespace. Request ids are never compared with session ids.
REQUEST_NAMESPACE = SESSION_NAMESPACE

_INITIAL_STATE = np.frombuffer(b"somepseudorandomlygeneratedbytes", ">u8").astype(np.uint64)


@cache_short_texts(1 << 15)
def hash_item_id(text: str) -> int:
    return _compute_siphash(ITEM_NAMESPACE, text.encode())


def hash_user_id(text: str | None) -> int:
    return NO_ID if text is None else _compute_siphash(USER_NAMESPACE, text.encode())


def hash_session_id(text: str | None) -> int:
    return NO_ID if text is None else _compute_siphash(SESSION_NAMESPACE, text.encode())


def hash_request_id(text: str | None) -> int:
    return NO_ID if text is None else _compute_siphash(REQUEST_NAMESPACE, text.encode())


def term_key(field: str, value: str) -> int:
    """Return the term (hashed id) of a title word, an attribute value or a context field value."""
    return _compute_siphash(TERM_NAMESPACE, f"{len(field)}:{field}{value}".encode())


def compute_term_keys(field: str, values: Iterable[str]) -> Array:
    """Return the `term_key` of each value."""
    prefix = f"{len(field)}:{field}"
    return hash_texts([prefix + value for value in values], TERM_NAMESPACE)


def hash_texts(texts: Iterable[str | None], namespace: int) -> Array:
    """Return the hashed id of each text, from one kernel call. An empty text has the id `NO_ID`."""
    encoded_texts = [(text or "").encode() for text in texts]
    offsets = compute_offsets(list(map(len, encoded_texts)))
    hashed_ids = hash_packed_texts(namespace, np.frombuffer(b"".join(encoded_texts), np.uint8), offsets)
    return np.where(offsets[1:] > offsets[:-1], hashed_ids, NO_ID)


@lru_cache(maxsize=1024)
def hash_event_type(name: str) -> int:
    """Return the hash of an event type, truncated to the 31 bits that a stored event has for it."""
    return _compute_siphash(TYPE_NAMESPACE, normalise_event_type(name).encode()) >> 32 or 1


@kernel
def hash_packed_texts(namespace: int, texts: Array, offsets: Array) -> Array:
    """Return the hashed ids of the concatenated UTF-8 `texts`, which `offsets` delimits."""
    hashed_ids = np.empty(len(offsets) - 1, np.int64)
    for text_index in range(len(hashed_ids)):
        hashed_ids[text_index] = _compute_siphash(namespace, texts[offsets[text_index] : offsets[text_index + 1]])
    return hashed_ids


@compile_with_gil
def _compute_siphash(namespace: int, text: Any) -> Any:
    key = np.uint64(namespace)
    v0 = _INITIAL_STATE[0] ^ key
    v1 = _INITIAL_STATE[1]
    v2 = _INITIAL_STATE[2] ^ key
    v3 = _INITIAL_STATE[3]
    for start in range(0, len(text) + 1, 8):
        word = np.uint64(len(text) << 56 if start + 8 > len(text) else 0)
        for byte_index in range(start, min(start + 8, len(text))):
            word |= np.uint64(text[byte_index]) << np.uint64(8 * (byte_index - start))
        v0, v1, v2, v3 = _apply_sip_round(v0, v1, v2, v3 ^ word)
        v0 ^= word
    v2 ^= np.uint64(255)
    for _ in range(3):
        v0, v1, v2, v3 = _apply_sip_round(v0, v1, v2, v3)
    # The sign bit is dropped so that Redis, which compares bytes, orders ids as numpy does.
    return max(np.int64((v0 ^ v1 ^ v2 ^ v3) >> np.uint64(1)), 1)


@kernel
def _apply_sip_round(v0: Any, v1: Any, v2: Any, v3: Any) -> tuple[Any, Any, Any, Any]:
    def rotate_left(word: Any, bit_count: int) -> Any:
        return word << np.uint64(bit_count) | word >> np.uint64(64 - bit_count)

    v0 = v0 + v1
    v2 = v2 + v3
    v1 = rotate_left(v1, 13) ^ v0
    v3 = rotate_left(v3, 16) ^ v2
    v0 = rotate_left(v0, 32) + v3
    v2 = v2 + v1
    return v0, rotate_left(v1, 17) ^ v2, rotate_left(v2, 32), rotate_left(v3, 21) ^ v0
