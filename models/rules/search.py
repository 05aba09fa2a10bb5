"""Search rules: filter candidates by query words, and rank those with more matching words first."""

from itertools import pairwise

import numpy as np

from ..core.jit import Array, kernel
from ..core.ragged import Ragged
from ..pipeline.batch import Batch, Recalled
from ..pipeline.stage import Filter, Reranker
from ..query import Query
from ..signals.query_words import count_query_words

MIN_RELEVANCE_BONUS = 20.0
MIN_TIER_GAP = 0.1  # the minimum score margin over any title with fewer matching words


class OnlyCandidatesFilter(Filter):
    """Keeps only the caller's candidates if the request sets `only_candidates`."""

    name = "only_candidates"

    def applies(self, query: Query) -> bool:
        return query.only_candidates

    def apply(self, batch: Batch, recalled: Recalled) -> None:
        is_restricted = np.repeat([query.only_candidates for query in batch.queries], recalled.candidates.lengths)
        recalled.passed &= recalled.from_caller | ~is_restricted


class QueryWordFilter(Filter):
    """Sets each candidate's relevance. With `--query-filters results`, also removes those with no query word."""

    name = "query"

    def applies(self, query: Query) -> bool:
        return query.search is not None

    def apply(self, batch: Batch, recalled: Recalled) -> None:
        word_counts = np.array([-1 if query.search is None else len(query.search.words) for query in batch.queries])
        match_counts = count_query_words(batch, Ragged(recalled.slots, recalled.candidates.offsets))
        should_filter = batch.settings.query_filters == "results"
        _set_relevance(
            *recalled.candidates, recalled.passed, recalled.from_caller, match_counts, word_counts, should_filter
        )


@kernel
def _set_relevance(
    candidates: Array,
    offsets: Array,
    passed: Array,
    from_caller: Array,
    match_counts: Array,
    word_counts: Array,
    should_filter: bool,
) -> None:
    """`word_counts` is -1 for a request without a query."""
    for query_index, word_count in enumerate(word_counts):
        for row_index in range(offsets[query_index], offsets[query_index + 1]):
            if word_count >= 0 and passed[row_index]:
                relevance = 1 if from_caller[row_index] else match_counts[row_index] / max(word_count, 1)
                candidates[row_index]["relevance"] = relevance
                passed[row_index] = relevance > 0 or not should_filter


class QueryRelevanceReranker(Reranker):
    """Sorts by the fraction of query words in the title, and then by score."""

    name = "query"

    def applies(self, query: Query) -> bool:
        return query.search is not None

    def rerank(self, batch: Batch, recalled: Recalled, lists: list[Array]) -> None:
        for query_index, ranking in enumerate(lists):
            if ranking["relevance"].any():
                levels, scores = sorted(set(ranking["relevance"].tolist())), ranking["score"].tolist()
                min_relevance_gap = min((higher - lower for lower, higher in pairwise(levels)), default=1)
                bonus = max(MIN_RELEVANCE_BONUS, (max(scores) - min(scores) + MIN_TIER_GAP) / min_relevance_gap)
                ranking["score"] += ranking["relevance"] * bonus
                lists[query_index] = ranking.take((-ranking["score"]).argsort(kind="stable"))
