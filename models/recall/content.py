"""Content-based recall, which also finds items that have no clicks.

The channel merges the posting lists of the visitor's highest-weighted terms, and computes exact cosines for the best
matches. It also scores the newest items, which the truncated posting list of a common term would omit.
"""

import numpy as np

from ..core.hashing import NO_ID
from ..core.jit import Array, compile_with_gil, kernel
from ..core.ragged import Ragged
from ..core.sorting import select_top_positive
from ..pipeline.batch import Batch, IndexedOffers
from ..pipeline.stage import Channel
from ..query import ANCHOR_TASKS
from ..signals.content_similarity import (
    build_content_profile,
    compute_content_similarity,
    compute_interest_shares,
    has_interest_content,
)
from ..signals.trends import TrendCache
from ..signals.triggers import match_interest_titles
from ..store.inverted_index import ITEMS_PER_TERM, ContentVectors
from ..store.position_maps import PositionMaps, assign_position, reset_positions

MAX_SEARCH_TERMS = 24
CONTENT_DEPTH, OVERFETCH_FACTOR = 150, 2
DEEP_CONTENT_DEPTH = 1000
NEWEST_ITEM_COUNT = 64
MAX_ATTRIBUTED_TRIGGERS = 3
UNSHARED_TERM_WEIGHT = 0.05


class ContentChannel(Channel):
    """Recalls the items whose TF-IDF vectors are similar to those of the visitor's interests."""

    name = "content"
    tasks = ("next", *ANCHOR_TASKS)
    weight = 0.7
    min_weight = 0.25

    def recall(self, batch: Batch) -> IndexedOffers | None:
        if not batch.shared(has_interest_content):
            return None
        shares, interests = batch.shared(compute_interest_shares), batch.users.interests
        if batch.settings.query_filters == "triggers":
            shares = shares * match_interest_titles(batch)
        candidates = _find_candidates(batch, shares)
        cosines = compute_content_similarity(batch, candidates, _build_weightings(shares, interests.offsets))
        depths = batch.depths(CONTENT_DEPTH, DEEP_CONTENT_DEPTH)
        item_indices, offsets, trigger_ids = _select_top_items(*candidates, cosines, depths, *interests)
        return IndexedOffers(Ragged(item_indices, offsets), trigger_ids)


def _find_candidates(batch: Batch, shares: Array) -> Ragged:
    """Return the item indices of the best matches in the posting lists, and of the newest items."""
    inverted_index, position_maps, users = batch.store.inverted_index, batch.helper(PositionMaps), batch.users
    vectors = inverted_index.load_vectors(users.interest_item_indices)
    term_indices, weights, term_offsets = _select_top_terms(
        users.interest_item_indices, users.interests.offsets, shares, vectors, position_maps.get_term_positions()
    )
    inverted_index.load_postings(term_indices)
    newest_indices = batch.helper(TrendCache).get_index_cache().get_newest_items(NEWEST_ITEM_COUNT)
    return Ragged(
        *_search_posting_lists(
            term_indices,
            weights,
            term_offsets,
            inverted_index.postings.values,
            inverted_index.postings.spans,
            OVERFETCH_FACTOR * batch.depths(CONTENT_DEPTH, DEEP_CONTENT_DEPTH // OVERFETCH_FACTOR),
            newest_indices,
            position_maps.get_item_positions(),
        )
    )


@compile_with_gil
def _build_weightings(shares: Array, offsets: Array) -> Array:
    """Return `shares`, and then each of the first interests alone: their cosines identify an item's trigger."""
    weightings = np.zeros((len(shares), 1 + MAX_ATTRIBUTED_TRIGGERS), np.float32)
    for query_index in range(len(offsets) - 1):
        for rank, index in enumerate(range(offsets[query_index], offsets[query_index + 1])):
            weightings[index, 0] = shares[index]
            if rank < MAX_ATTRIBUTED_TRIGGERS:
                weightings[index, 1 + rank] = shares[index]
    return weightings


@kernel
def _select_top_terms(
    interest_item_indices: Array, offsets: Array, shares: Array, vectors: ContentVectors, term_positions: Array
) -> tuple[Array, Array, Array]:
    """Return each request's top terms, and each term's contribution to the dot product of an item that has it."""
    top_terms = np.empty(MAX_SEARCH_TERMS * len(offsets), np.int32)
    weights, term_offsets = np.empty(len(top_terms), np.float32), np.zeros(len(offsets), np.int64)
    output_count = 0
    for query_index in range(len(offsets) - 1):
        start, stop = offsets[query_index], offsets[query_index + 1]
        term_indices, sums = build_content_profile(
            interest_item_indices[start:stop], shares[start:stop].reshape(stop - start, 1), vectors, term_positions
        )
        reset_positions(term_positions, term_indices[1:])
        contributions = np.zeros(len(term_indices), np.float32)
        for position in range(1, len(term_indices)):
            log_count = vectors.log_counts[term_indices[position]]
            # A term with one item probably matches only the interest itself, unless that item is unavailable.
            sharing_weight = 1.0 if log_count > 0 else UNSHARED_TERM_WEIGHT
            contributions[position] = sums[position]["lanes"][0] * (vectors.log_size - log_count) * sharing_weight
        for position in select_top_positive(contributions, MAX_SEARCH_TERMS):
            top_terms[output_count], weights[output_count] = term_indices[position], contributions[position]
            output_count += 1
        term_offsets[query_index + 1] = output_count
    return top_terms[:output_count], weights[:output_count], term_offsets


@kernel
def _search_posting_lists(
    term_indices: Array,
    weights: Array,
    offsets: Array,
    postings: Array,
    spans: Array,
    depths: Array,
    newest_indices: Array,
    positions: Array,
) -> tuple[Array, Array]:
    out = np.empty(depths.sum() + len(depths) * len(newest_indices) + 1, np.int32)
    out_offsets = np.zeros(len(offsets), np.int64)
    candidates = np.empty(MAX_SEARCH_TERMS * ITEMS_PER_TERM + 1, np.int32)
    scores = np.empty(len(candidates), np.float32)
    output_count = 0
    for query_index, depth in enumerate(depths):
        scores[: (offsets[query_index + 1] - offsets[query_index]) * ITEMS_PER_TERM + 1] = 0
        candidate_count = 0
        for term_position in range(offsets[query_index], offsets[query_index + 1]):
            term_index, weight = term_indices[term_position], weights[term_position]
            for index in range(spans[term_index, 0], spans[term_index, 1]):
                position, candidate_count = assign_position(positions, candidates, candidate_count, postings[index])
                scores[position] += weight
        top_positions = select_top_positive(scores[: candidate_count + 1], depth)
        for position in top_positions:
            out[output_count], scores[np.uint32(position)] = candidates[np.uint32(position)], -1  # marks it as selected
            output_count += 1
        for item_index in newest_indices[: len(newest_indices) if candidate_count else 0]:
            out[output_count] = item_index
            output_count += scores[positions[np.uint32(item_index)]] >= 0
        reset_positions(positions, candidates[1 : candidate_count + 1])
        out_offsets[query_index + 1] = output_count
    return out[:output_count], out_offsets


@kernel
def _select_top_items(
    item_indices: Array, offsets: Array, cosines: Array, depths: Array, interests: Array, interest_offsets: Array
) -> tuple[Array, Array, Array]:
    out, trigger_ids = np.empty(len(item_indices), np.int32), np.empty(len(item_indices), np.int64)
    out_offsets, total_cosines = np.zeros(len(offsets), np.int64), np.empty(len(cosines), np.float32)
    for row_index in range(len(cosines)):
        total_cosines[row_index] = cosines[row_index, 0]
    output_count = 0
    for query_index, depth in enumerate(depths):
        start, stop = offsets[query_index], offsets[query_index + 1]
        for candidate_index in select_top_positive(total_cosines[start:stop], depth):
            row_index, closest_index = np.uint32(start + candidate_index), 0
            max_cosine = cosines[row_index, 1]
            for interest_index in range(1, MAX_ATTRIBUTED_TRIGGERS):
                cosine = cosines[row_index, 1 + interest_index]
                closest_index = interest_index if cosine > max_cosine else closest_index
                max_cosine = max(cosine, max_cosine)
            trigger_id = interests[interest_offsets[query_index] + closest_index]["item"]
            out[output_count], trigger_ids[output_count] = item_indices[row_index], trigger_id if max_cosine else NO_ID
            output_count += 1
        out_offsets[query_index + 1] = output_count
    return out[:output_count], out_offsets, trigger_ids[:output_count]
