"""Cosine similarities between the TF-IDF vectors of a visitor's interests and those of other items."""

from typing import Any

import numpy as np

from ..core.jit import Array, compile_inline, compile_with_gil, kernel
from ..core.ragged import Ragged
from ..core.simd import load_vector, prefetch_row, store_vector
from ..pipeline.batch import Batch
from ..store.inverted_index import ContentVectors
from ..store.position_maps import PositionMaps, assign_position, reset_positions

MAX_WEIGHTINGS = 16
_WEIGHTINGS = np.dtype([("lanes", np.float32, MAX_WEIGHTINGS)])
_PREFETCH_DISTANCE, _PREFETCH_BYTES = 6, 128


def has_interest_content(batch: Batch) -> bool:
    """Load the interests' vectors, and return whether any has a term. Call it through `batch.shared`."""
    inverted_index, item_indices = batch.store.inverted_index, batch.users.interest_item_indices
    return (
        bool(inverted_index.log_size) and count_terms(item_indices, inverted_index.load_vectors(item_indices).spans) > 0
    )


def compute_interest_shares(batch: Batch) -> Array:
    """Return each interest's weight as a fraction of its request's total. Call it through `batch.shared`."""
    return _compute_shares(*batch.users.interests)


def compute_content_similarity(batch: Batch, item_indices: Ragged, interest_weights: Array | None = None) -> Array:
    """Return [item, weighting]: Σ over the request's interests of `interest_weights[interest, weighting]` × cosine.

    There can be up to MAX_WEIGHTINGS weightings. The default is one, `compute_interest_shares`.
    """
    interest_weights = batch.shared(compute_interest_shares)[:, None] if interest_weights is None else interest_weights
    weighting_count = interest_weights.shape[1]
    if not batch.shared(has_interest_content):
        return np.zeros((len(item_indices.values), weighting_count), np.float32)
    vectors = batch.store.inverted_index.load_vectors(item_indices.values)
    cosines = _compute_cosines(
        *item_indices,
        batch.users.interest_item_indices,
        batch.users.interests.offsets,
        np.ascontiguousarray(interest_weights, np.float32),
        vectors,
        batch.helper(PositionMaps).get_term_positions(),
    )
    return cosines["lanes"][:, :weighting_count]


@compile_with_gil
def _compute_shares(interests: Array, offsets: Array) -> Array:
    shares = np.empty(len(interests), np.float32)
    for query_index in range(len(offsets) - 1):
        total_weight = 0.0
        for index in range(offsets[query_index], offsets[query_index + 1]):
            total_weight += interests[index]["weight"]
        for index in range(offsets[query_index], offsets[query_index + 1]):
            shares[index] = interests[index]["weight"] / total_weight
    return shares


@compile_with_gil
def count_terms(item_indices: Array, spans: Array) -> int:
    term_count = 0
    for item_index in item_indices:
        term_count += np.int64(spans[item_index, 1] - spans[item_index, 0])
    return int(term_count)


@compile_inline
def _compute_tf_idf(term: Any, log_counts: Array, log_size: float) -> Any:
    log_count = log_counts[term["term"]]
    weight = term["weight"] * max(np.float32(log_size) - log_count, np.float32(0))
    return np.float32(0) if term["only_if_shared"] & (log_count == 0) else weight


@kernel
def build_content_profile(
    interest_item_indices: Array, interest_weights: Array, vectors: ContentVectors, term_positions: Array
) -> tuple[Array, Array]:
    """Sum the interests' unit vectors under each weighting of `interest_weights[interest, weighting]`.

    Return the term indices and their sums, both by position. Position 0 has no term, and sums of 0. The caller must
    reset `term_positions`.
    """
    terms, spans, log_counts, log_size = vectors
    term_indices = np.zeros(count_terms(interest_item_indices, spans) + 1, np.int32)
    sums, weightings = np.zeros(len(term_indices), _WEIGHTINGS), np.zeros(1, _WEIGHTINGS)
    term_count = 0
    for interest_index, item_index in enumerate(interest_item_indices):
        squared_norm = np.float32(1e-9)
        for index in range(spans[item_index, 0], spans[item_index, 1]):
            squared_norm += _compute_tf_idf(terms[index], log_counts, log_size) ** 2
        for weighting_index in range(interest_weights.shape[1]):
            weightings[0]["lanes"][weighting_index] = interest_weights[interest_index, weighting_index]
        scaled_weightings = load_vector(weightings[0]["lanes"]) / np.sqrt(squared_norm)
        for index in range(spans[item_index, 0], spans[item_index, 1]):
            position, term_count = assign_position(term_positions, term_indices, term_count, terms[index]["term"])
            term_sums, weight = sums[position]["lanes"], _compute_tf_idf(terms[index], log_counts, log_size)
            store_vector(term_sums, load_vector(term_sums) + weight * scaled_weightings)
    return term_indices[: term_count + 1], sums


@kernel
def _compute_cosines(
    item_indices: Array,
    offsets: Array,
    interest_item_indices: Array,
    interest_offsets: Array,
    interest_weights: Array,
    vectors: ContentVectors,
    term_positions: Array,
) -> Array:
    terms, spans, log_counts, log_size = vectors
    out = np.empty(len(item_indices), _WEIGHTINGS)
    for query_index in range(len(offsets) - 1):
        start, stop = interest_offsets[query_index], interest_offsets[query_index + 1]
        term_indices, sums = build_content_profile(
            interest_item_indices[start:stop], interest_weights[start:stop], vectors, term_positions
        )
        for row_index in range(offsets[query_index], offsets[query_index + 1]):
            next_item_index = item_indices[min(row_index + _PREFETCH_DISTANCE, len(item_indices) - 1)]
            prefetch_row(terms, spans[np.uint32(next_item_index), 0], _PREFETCH_BYTES)
            item_index = np.uint32(item_indices[row_index])
            squared_norm, products = np.float32(1e-9), load_vector(sums[0]["lanes"])
            for index in range(spans[item_index, 0], spans[item_index, 1]):
                weight = _compute_tf_idf(terms[index], log_counts, log_size)
                squared_norm += weight * weight
                products += weight * load_vector(sums[term_positions[terms[index]["term"]]]["lanes"])
            store_vector(out[row_index]["lanes"], products * (np.float32(1) / np.sqrt(squared_norm)))
        reset_positions(term_positions, term_indices[1:])
    return out
