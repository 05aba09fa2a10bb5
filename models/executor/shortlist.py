"""Selects the shortlist, the finalists and the top-scored candidates."""

import numpy as np

from ..core.jit import Array, compile_with_gil, kernel
from ..core.ragged import Ragged
from ..core.records import CANDIDATE
from ..core.sorting import select_top_k_per_row
from ..pipeline.batch import Batch, Recalled, Shortlist


def select_shortlist(batch: Batch, recalled: Recalled) -> Shortlist:
    """Select all of the caller's candidates, and the first other ones by search relevance and then recall order."""
    row_indices, offsets = _select_rows(
        *recalled.candidates, recalled.passed, recalled.from_caller, batch.shortlist_sizes
    )
    return _build_shortlist(recalled, row_indices, offsets)


def select_finalists(batch: Batch, recalled: Recalled, shortlist: Shortlist, scores: Array) -> tuple[Shortlist, Array]:
    """Select all of the caller's candidates, and the other ones with the highest pre-ranking `scores`.

    Return them with their indices in `shortlist`.
    """
    items, from_caller = shortlist.items, recalled.from_caller.take(shortlist.rows)
    finalist_counts = batch.finalist_counts + items.count_per_row(from_caller)
    top_indices = select_top_k_per_row(
        np.where(items.to_padded(from_caller), np.inf, scores), items.lengths, finalist_counts
    )
    shortlist_indices = np.sort(top_indices.values + items.offsets[:-1].repeat(top_indices.lengths))
    return _build_shortlist(recalled, shortlist.rows.take(shortlist_indices), top_indices.offsets), shortlist_indices


def _build_shortlist(recalled: Recalled, row_indices: Array, offsets: Array) -> Shortlist:
    items = Ragged(recalled.items.take(row_indices), offsets)
    ranks, scores = recalled.ranks.take(row_indices, axis=0), recalled.candidates.values["score"][row_indices]
    return Shortlist(items, recalled.slots.take(row_indices), ranks, recalled.channels, scores, row_indices)


def select_top_candidates(candidates: Array, shortlist: Shortlist, scores: Array, lengths: Array) -> Ragged:
    """Return each request's top `lengths` candidates with their `scores`, which are [request, shortlist index]."""
    top_indices = select_top_k_per_row(scores, shortlist.items.lengths, lengths)
    return Ragged(
        _gather_scored_candidates(candidates, shortlist.rows, shortlist.items.offsets, scores, *top_indices),
        top_indices.offsets,
    )


@kernel
def _select_rows(
    candidates: Array, offsets: Array, passed: Array, from_caller: Array, limits: Array
) -> tuple[Array, Array]:
    row_indices, row_offsets = np.empty(len(passed) + 1, np.int64), np.zeros(len(offsets), np.int64)
    is_selected = np.zeros(len(passed), np.bool_)
    output_count = 0
    for query_index, remaining_count in enumerate(limits):
        query_rows = range(np.uint32(offsets[query_index]), np.uint32(offsets[query_index + 1]))
        relevance = np.float32(np.inf)
        while relevance > 0:
            previous_relevance, relevance = relevance, np.float32(0)
            for row_index in query_rows:
                if relevance < candidates[row_index]["relevance"] < previous_relevance and passed[row_index]:
                    relevance = candidates[row_index]["relevance"]
            for row_index in query_rows:
                is_eligible = passed[row_index] & (candidates[row_index]["relevance"] == relevance)
                is_selected[row_index] |= is_eligible & (from_caller[row_index] | (remaining_count > 0))
                remaining_count -= is_eligible & ~from_caller[row_index]
        for row_index in query_rows:
            row_indices[np.uint64(output_count)] = row_index
            output_count += is_selected[row_index]
        row_offsets[query_index + 1] = output_count
    return row_indices[:output_count], row_offsets


@compile_with_gil
def _gather_scored_candidates(
    candidates: Array, row_indices: Array, row_offsets: Array, scores: Array, top_indices: Array, offsets: Array
) -> Array:
    out = np.empty(len(top_indices), CANDIDATE)
    for query_index in range(len(scores)):
        for output_index in range(offsets[query_index], offsets[query_index + 1]):
            out[output_index] = candidates[row_indices[row_offsets[query_index] + top_indices[output_index]]]
            out[output_index]["score"] = scores[query_index, top_indices[output_index]]
    return out
