"""Implements the request's `explain`: traces selected items through the stages."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..core.hashmap import is_member
from ..core.jit import Array
from ..pipeline.batch import Batch, Recalled, Shortlist
from ..pipeline.stage import Rescorer
from ..query import NOT_RECALLED, ItemTrace, Query

RANKER_STAGE_NAME = "ranker"


class Tracer:
    """Records the item traces of one pipeline pass over a batch."""

    def __init__(self, queries: Sequence[Query]) -> None:
        self._queries = queries
        self._item_traces = {
            query_index: {item_id: ItemTrace() for item_id in query.item_traces}
            for query_index, query in enumerate(queries)
            if query.item_traces
        }

    def record_recall(self, recalled: Recalled) -> None:
        for query_index, item_traces in self._item_traces.items():
            row_indices = recalled.passing(query_index)
            for row_index in row_indices[is_member(recalled.items[row_indices], item_traces)].tolist():
                item_trace = item_traces[int(recalled.items[row_index])]
                ranks = zip(recalled.channels, recalled.ranks[row_index].tolist(), strict=True)
                item_trace.channels = {channel.name: rank - 1 for channel, rank in ranks if rank}
                item_trace.dropped_by = None

    def record_stage(self, stage_name: str, get_remaining_items: Callable[[int], Array]) -> None:
        """Attribute newly dropped items to `stage_name`. `get_remaining_items` maps a query index to item ids."""
        for query_index, item_traces in self._item_traces.items():
            item_ids = get_remaining_items(query_index)
            remaining_ids = set(item_ids[is_member(item_ids, item_traces)].tolist())
            for item_id, item_trace in item_traces.items():
                item_trace.dropped_by = None if item_id in remaining_ids else item_trace.dropped_by or stage_name

    def record_ranking(self, rankings: Sequence[Array]) -> None:
        for query_index, item_traces in self._item_traces.items():
            for rank, (item_id, score) in enumerate(rankings[query_index][["item", "score"]].tolist()):
                if item_id in item_traces:
                    item_traces[item_id].rank, item_traces[item_id].score = rank, score
        self.record_reranking(RANKER_STAGE_NAME, rankings)

    def record_rescoring(self, stage: Rescorer, batch: Batch, shortlist: Shortlist) -> None:
        for query_index, item_traces in self._item_traces.items():
            if stage.applies(batch.queries[query_index]):
                effects = stage.describe_effects(batch, shortlist, query_index)
                for item_id, phrases in zip(shortlist.items.get_row(query_index).tolist(), effects, strict=False):
                    if item_id in item_traces:
                        item_traces[item_id].effects += phrases

    def record_reranking(self, stage_name: str, rankings: Sequence[Array]) -> None:
        for query_index, item_traces in self._item_traces.items():
            for position, item_id in enumerate(rankings[query_index]["item"].tolist()):
                if item_trace := item_traces.get(item_id):
                    if stage_name != RANKER_STAGE_NAME and position != item_trace.position:
                        origin = "" if item_trace.position is None else f" from position {item_trace.position}"
                        item_trace.effects.append(f"the rule {stage_name} moved it{origin} to {position}")
                    item_trace.position = position
        self.record_stage(stage_name, lambda query_index: rankings[query_index]["item"][: self._queries[query_index].n])

    def merge_traces(self) -> None:
        """Copy this pass's traces to the queries."""
        for query_index, item_traces in self._item_traces.items():
            self._queries[query_index].item_traces.update(item_traces)


def merge_fallback_traces(query: Query, fallback_query: Query, is_used: bool) -> None:
    """Update the traces of `query` from a fallback pass. `is_used` is whether that pass's ranking became the result."""
    replaces_ranking = is_used and fallback_query.leading_results is None
    for item_id, item_trace in fallback_query.item_traces.items():
        was_recalled = query.item_traces[item_id].dropped_by != NOT_RECALLED
        if item_trace.dropped_by is None:
            is_better_trace = is_used and (replaces_ranking or query.item_traces[item_id].dropped_by is not None)
        else:
            is_better_trace = not was_recalled or (replaces_ranking and item_trace.dropped_by != NOT_RECALLED)
        if is_better_trace:
            query.item_traces[item_id] = item_trace


def finish_item_traces(query: Query, ranking: Array, trace_filters: Callable[[Query], Tracer]) -> None:
    """Complete the item traces of `query` from its final `ranking`.

    `trace_filters` runs a query through the channels and the filters.
    """
    positions = {item_id: position for position, item_id in enumerate(ranking["item"].tolist())}
    # Most channels skip unavailable or filtered items. The filter's name explains that better than "recall".
    unrecalled_traces = {
        item_id: ItemTrace()
        for item_id, item_trace in query.item_traces.items()
        if item_trace.dropped_by == NOT_RECALLED
    }
    if unrecalled_traces and not query.only_candidates:
        trace_filters(replace(query, candidates=list(unrecalled_traces), item_traces=unrecalled_traces)).merge_traces()
    for item_id, item_trace in query.item_traces.items():
        item_trace.position = positions.get(item_id)
        item_trace.dropped_by = None if item_id in positions else item_trace.dropped_by or RANKER_STAGE_NAME
        if item_id in unrecalled_traces and unrecalled_traces[item_id].dropped_by:
            item_trace.dropped_by = unrecalled_traces[item_id].dropped_by
