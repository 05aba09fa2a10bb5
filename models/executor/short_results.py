"""Fallback passes for results that have fewer than `n` items."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..core.hashmap import is_member
from ..core.jit import Array
from ..query import ItemTrace, Query
from ..rules.explore import EXPLORE
from ..rules.pin import get_pinned_positions
from .tracer import merge_fallback_traces

MAX_EXPANSIONS, MAX_EXPANSION_TRIGGERS = 2, 20


def fill_short_results(
    queries: Sequence[Query], rankings: list[Array], run_pass: Callable[[list[Query]], list[Array]]
) -> None:
    """Extend the short `rankings` in place. `queries` must share one task; `run_pass` reruns the pipeline."""

    def retry_short_queries(
        query_indices: Iterable[int], build_fallback_query: Callable[[Query, Array], Query]
    ) -> list[int]:
        """Return the indices of the queries whose rankings grew."""
        short_indices = (
            query_index
            for query_index in query_indices
            if len(rankings[query_index]) < queries[query_index].n and not queries[query_index].only_candidates
        )
        fallback_queries = {
            query_index: replace(
                build_fallback_query(queries[query_index], rankings[query_index]),
                item_traces={item_id: ItemTrace() for item_id in queries[query_index].item_traces},
            )
            for query_index in short_indices
        }
        new_rankings = (
            dict(zip(fallback_queries, run_pass(list(fallback_queries.values())), strict=True))
            if fallback_queries
            else {}
        )
        extended_indices = [
            query_index for query_index in new_rankings if len(new_rankings[query_index]) > len(rankings[query_index])
        ]
        for query_index, fallback_query in fallback_queries.items():
            merge_fallback_traces(queries[query_index], fallback_query, query_index in extended_indices)
        for query_index in extended_indices:
            rankings[query_index] = new_rankings[query_index]
        return extended_indices

    task, all_indices = queries[0].task, range(len(queries))
    if task in ("next", "anchors"):
        growing_indices: Iterable[int] = all_indices
        for _ in range(MAX_EXPANSIONS):
            growing_indices = retry_short_queries(growing_indices, _build_expansion_query)
    if task in ("anchors", "trending"):
        retry_short_queries(all_indices, _build_trending_query)


def _build_expansion_query(query: Query, ranking: Array) -> Query:
    """Return a fallback query that adds the top items of `ranking` as triggers."""
    return replace(query, is_fallback_query=True, extra_triggers=ranking["item"][:MAX_EXPANSION_TRIGGERS].tolist())


def _build_trending_query(query: Query, ranking: Array) -> Query:
    """Return a fallback query that appends trending items to `ranking`."""
    options = {option: value for option, value in query.options.items() if option is not EXPLORE}
    ranking = ranking[~is_member(ranking["item"], get_pinned_positions(query))]  # the next pass reinserts them
    return replace(query, is_fallback_query=True, strategy="trending", leading_results=ranking, options=options)


def append_to_listed_items(query: Query, ranking: Array) -> Array:
    """Append `ranking` to the items listed by earlier passes, and offset its scores in place to follow theirs."""
    if query.leading_results is None or not len(query.leading_results):
        return ranking
    if len(ranking):
        ranking["score"] += query.leading_results["score"].min() - 2 * ranking["score"].max()
    return np.concatenate([query.leading_results, ranking])
