"""Builds a result's `explain` from the pipeline's item traces."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...models.core.jit import Array
from ...models.query import ItemTrace, Query
from ..schema.messages import MAX_EXPLAINED_ITEMS, Explained
from ..schema.requests import ParsedRequest
from .item_encoder import SCORE_DIGITS

MAX_EFFECTS = 10  # per item. The last ones are kept, because a pin overrides the boosts before it
_DROP_REASONS = {
    "recall": "no channel recalled it",
    "available": "it is unavailable or unknown",
    "seen_or_excluded": "it is seen, excluded, an anchor, or in an earlier list of the page",
    "only_candidates": "it is not among the candidates",
    "query": "its title has no word of the query",
    "filter": "it fails the filter",
    "frequency_cap": "it was shown too often without a click",
    "together": "it was never bought with an anchor",
    "variants": "another variant of its product is seen or listed",
    "max_per": "max_per allows no more items like it",
    "shortlist": "too many items came before it in recall order",
    "ranker": "other items scored higher",
}


def rank_requests(requests: list[ParsedRequest], rank_queries: Callable[[Sequence[Query]], list[Array]]) -> list[Array]:
    """Return the rankings of `requests`. One with `explain: true` is replaced in place by one that traces its items."""
    indices = [index for index, request in enumerate(requests) if request.should_explain_result]
    for index, ranking in zip(
        indices, rank_queries([requests[index].query for index in indices]) if indices else (), strict=True
    ):
        item_traces = {item_id: ItemTrace() for item_id in ranking["item"][:MAX_EXPLAINED_ITEMS].tolist()}
        requests[index] = requests[index]._replace(query=replace(requests[index].query, item_traces=item_traces))
    return rank_queries([request.query for request in requests])


def build_explanation(external_id: str, trace: ItemTrace) -> Explained:
    if trace.dropped_by:
        reason = _DROP_REASONS.get(trace.dropped_by, f"the stage {trace.dropped_by} removed it")
        outcome = f"{external_id} is not listed, because {reason}"
    else:
        outcome = f"{external_id} is at position {trace.position}"
    channels = " and ".join(sorted(trace.channels, key=trace.channels.__getitem__))
    effects = trace.effects
    if (omitted_count := len(effects) - MAX_EFFECTS) > 1:
        effects = [f"{omitted_count} more rules applied to it", *effects[-MAX_EFFECTS:]]
    clauses = [outcome, *([f"{channels} recalled it"] if channels else []), *effects]
    score = trace.score and round(trace.score, SCORE_DIGITS)
    return Explained(
        external_id,
        trace.position,
        trace.dropped_by,
        trace.rank,
        score,
        trace.channels,
        effects,
        "; ".join(clauses) + ".",
    )
