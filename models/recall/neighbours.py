"""The item-to-item channels. An item's score is Σ over triggers of trigger weight × its share of the trigger's list."""

import numpy as np

from ..core.jit import Array, kernel
from ..core.ragged import Ragged
from ..core.sorting import select_top_positive
from ..pipeline.batch import Batch, IndexedOffers
from ..pipeline.stage import Channel
from ..query import ANCHOR_TASKS
from ..signals.triggers import select_triggers
from ..store.neighbour_lists import (
    COCLICK,
    LIST_TYPES,
    ORDERS,
    SWING,
    NeighbourColumns,
    count_neighbours,
    prefetch_lists,
)
from ..store.position_maps import PositionMaps, assign_position, reset_positions

DEEP_NEIGHBOUR_DEPTH = 10_000
_TRIGGER_RANK_MASK = 127  # a request has at most 50 interests and 20 extra triggers


class SwingChannel(Channel):
    """Recalls the triggers' Swing neighbours."""

    name = "swing"
    tasks = ("next", *ANCHOR_TASKS)
    min_weight = 0.3

    def recall(self, batch: Batch) -> IndexedOffers:
        return batch.shared(_recall_neighbours)[SWING]


class CoclickChannel(Channel):
    """Recalls the triggers' co-click neighbours."""

    name = "coclick"
    tasks = ("next", *ANCHOR_TASKS)
    min_weight = 0.3

    def recall(self, batch: Batch) -> IndexedOffers:
        return batch.shared(_recall_neighbours)[COCLICK]


class OrdersChannel(Channel):
    """Recalls the items that were bought in the same order as a trigger."""

    name = "orders"
    tasks = ("next", "anchors", "together")

    def recall(self, batch: Batch) -> IndexedOffers:
        return batch.shared(_recall_neighbours)[ORDERS]


def _recall_neighbours(batch: Batch) -> list[IndexedOffers]:
    """Return the outputs of all three channels. Their lists overlap heavily, so they share one set of positions."""
    triggers = batch.shared(select_triggers)
    item_indices, trigger_ids, offsets = _select_top_neighbours(
        batch.store.item_table.neighbour_lists.columns,
        *triggers.lists,
        triggers.item_indices,
        batch.depths(batch.settings.max_candidates, DEEP_NEIGHBOUR_DEPTH),
        batch.helper(PositionMaps).get_item_positions(),
    )
    return [
        IndexedOffers(Ragged(item_indices[list_type, :count], offsets[list_type]), trigger_ids[list_type, :count])
        for list_type, count in enumerate(offsets[:, -1].tolist())
    ]


@kernel
def _select_top_neighbours(
    columns: NeighbourColumns,
    triggers: Array,
    offsets: Array,
    trigger_item_indices: Array,
    depths: Array,
    positions: Array,
) -> tuple[Array, Array, Array]:
    """Return the item indices, trigger ids and offsets of the top neighbours, with one row for each list type."""
    spans, neighbour_indices, neighbour_scores, _ = columns
    neighbour_counts = count_neighbours(spans, offsets, trigger_item_indices)
    output_capacity = max_count = 0
    for query_index, depth in enumerate(depths):
        output_capacity += min(neighbour_counts[query_index], depth)
        max_count = max(max_count, neighbour_counts[query_index])
    out = np.empty((len(LIST_TYPES), output_capacity), np.int32)
    out_trigger_ids, out_offsets = np.empty(out.shape, np.int64), np.zeros((len(LIST_TYPES), len(offsets)), np.int64)
    candidates, scores = np.empty(max_count + 1, np.int32), np.zeros((len(LIST_TYPES), max_count + 1), np.float32)
    # The bits of each candidate's largest contribution, of which the lowest are replaced with the trigger's rank.
    best_triggers = np.zeros(scores.shape, np.int32)
    for query_index, depth in enumerate(depths):
        start, candidate_count = offsets[query_index], 0
        for trigger_index in range(start, offsets[query_index + 1]):
            prefetch_lists(columns, trigger_item_indices[min(trigger_index + 1, len(triggers) - 1)])
            for list_type in range(len(LIST_TYPES)):
                span = spans[trigger_item_indices[trigger_index], list_type]
                weight, scale = triggers[trigger_index]["weight"], np.float32(1) / span["normaliser"]
                for index in range(span["start"], span["stop"]):
                    position, candidate_count = assign_position(
                        positions, candidates, candidate_count, neighbour_indices[index]
                    )
                    contribution = np.float32(weight * (neighbour_scores[index] * scale))
                    scores[list_type, position] += contribution
                    key = contribution.view(np.int32) & ~_TRIGGER_RANK_MASK | trigger_index - start
                    best_triggers[list_type, position] = max(best_triggers[list_type, position], key)
        reset_positions(positions, candidates[1 : candidate_count + 1])
        for list_type in range(len(LIST_TYPES)):
            output_count = out_offsets[list_type, query_index]
            for position in select_top_positive(scores[list_type, : candidate_count + 1], depth):
                trigger = triggers[start + (best_triggers[list_type, position] & _TRIGGER_RANK_MASK)]
                out[list_type, output_count] = candidates[position]
                out_trigger_ids[list_type, output_count] = trigger["item"]
                output_count += 1
            out_offsets[list_type, query_index + 1] = output_count
            for position in range(candidate_count + 1):
                scores[list_type, position] = best_triggers[list_type, position] = 0
    return out, out_trigger_ids, out_offsets
