"""Features from the triggers' neighbour lists."""

import numpy as np

from ..core.jit import Array, kernel
from ..core.simd import prefetch_row
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.stage import FeatureGroup
from ..signals.feature_records import SHARE_SCALE
from ..signals.triggers import select_triggers
from ..store.neighbour_lists import COCLICK, LIST_TYPES, SPANS_BYTES, NeighbourColumns
from ..store.position_maps import PositionMaps, find_hits, reset_positions, set_positions

_SUM_NAMES = ("share", "raw", "support", "triggers", "last_share", "last_support", "strongest")
_SHARE, _RAW, _SUPPORT, _TRIGGERS, _LAST_SHARE, _LAST_SUPPORT, _STRONGEST = range(len(_SUM_NAMES))
_FEATURE_COUNT = len(LIST_TYPES) * len(_SUM_NAMES) + 1
COUNT_SCALE = np.float32(10)
SECOND_HOP_SOURCE_COUNT, SECOND_HOP_NEIGHBOUR_COUNT = 64, 32
_PREFETCH_DISTANCE, _SECOND_HOP_BYTES = 6, 4 * SECOND_HOP_NEIGHBOUR_COUNT + 64


class TriggerListFeatures(FeatureGroup):
    """The candidate's score and support in each type of neighbour list, summed over the triggers."""

    name = "trigger_lists"
    is_cheap = True
    features = (
        *(f"{channel}_{name}" for channel in ("swing", "coclick", "orders") for name in _SUM_NAMES),
        "coclick_second_hop",
    )

    def compute(self, batch: Batch, shortlist: Shortlist) -> Array:
        triggers = batch.shared(select_triggers)
        return _compute_features(
            *shortlist.item_indices,
            shortlist.ranks[:, [channel.name for channel in shortlist.channels].index("coclick")].copy(),
            *triggers.lists,
            triggers.item_indices,
            batch.store.item_table.neighbour_lists.columns,
            batch.helper(PositionMaps).get_item_positions(),
        )


@kernel
def _compute_features(
    item_indices: Array,
    offsets: Array,
    coclick_ranks: Array,
    triggers: Array,
    trigger_offsets: Array,
    trigger_item_indices: Array,
    columns: NeighbourColumns,
    positions: Array,
) -> Array:
    out = np.zeros((len(item_indices), _FEATURE_COUNT), np.float32)
    for query_index in range(len(offsets) - 1):
        rows = slice(offsets[query_index], offsets[query_index + 1])
        trigger_rows = slice(trigger_offsets[query_index], trigger_offsets[query_index + 1])
        if trigger_rows.start < trigger_rows.stop:
            set_positions(positions, item_indices[rows])
            _add_trigger_lists(
                out[rows], triggers[trigger_rows], trigger_item_indices[trigger_rows], columns, positions
            )
            _add_second_hop(out[rows], item_indices[rows], coclick_ranks[rows], columns, positions)
            reset_positions(positions, item_indices[rows])
    return out


@kernel
def _add_trigger_lists(
    out: Array, triggers: Array, trigger_item_indices: Array, columns: NeighbourColumns, positions: Array
) -> None:
    """Add up the entries of the triggers' lists. `positions` has each candidate's row in `out`, plus 1."""
    spans, neighbour_indices, scores, supports = columns
    hits = np.empty(len(out) + 1, np.uint32)
    for trigger_index, item_index in enumerate(trigger_item_indices):
        weight, is_last = triggers[trigger_index]["weight"], np.float32(triggers[trigger_index]["steps"] == 1)
        for list_type in range(len(LIST_TYPES)):
            span = spans[item_index, list_type]
            hit_count = find_hits(neighbour_indices, span["start"], span["stop"], positions, hits, 0)
            scale, base = np.float32(SHARE_SCALE) / span["normaliser"], list_type * len(_SUM_NAMES)
            for hit_index in range(hit_count):
                index = hits[hit_index]
                row = np.uint32(positions[neighbour_indices[index]] - 1)
                share, support = scale * scores[index], COUNT_SCALE * supports[index]
                out[row, base + _SHARE] += weight * share
                out[row, base + _RAW] += weight * COUNT_SCALE * scores[index]
                out[row, base + _SUPPORT] += weight * support
                out[row, base + _TRIGGERS] += COUNT_SCALE
                out[row, base + _LAST_SHARE] += is_last * share
                out[row, base + _LAST_SUPPORT] += is_last * support
                out[row, base + _STRONGEST] = max(out[row, base + _STRONGEST], weight * share)


@kernel
def _add_second_hop(
    out: Array, item_indices: Array, coclick_ranks: Array, columns: NeighbourColumns, positions: Array
) -> None:
    """Write each candidate's co-click similarity to the top co-click candidates."""
    spans, neighbour_indices, scores, _ = columns
    shares = np.zeros(len(out) + 1, np.float32)  # by position
    for row in range(len(out)):
        is_source = (coclick_ranks[row] > 0) & (coclick_ranks[row] <= SECOND_HOP_SOURCE_COUNT)
        shares[row + 1] = np.float32(is_source) * out[row, COCLICK * len(_SUM_NAMES) + _SHARE]
        prefetch_row(spans, item_indices[row], SPANS_BYTES)
    for row in range(len(out)):
        next_start = spans[np.uint32(item_indices[min(row + _PREFETCH_DISTANCE, len(out) - 1)]), COCLICK]["start"]
        prefetch_row(neighbour_indices, next_start, _SECOND_HOP_BYTES)
        prefetch_row(scores, next_start, _SECOND_HOP_BYTES)
        span, total_score = spans[np.uint32(item_indices[row]), COCLICK], np.float32(0)
        for index in range(span["start"], min(np.uint32(span["start"] + SECOND_HOP_NEIGHBOUR_COUNT), span["stop"])):
            total_score += shares[positions[neighbour_indices[index]]] * scores[index]
        out[row, -1] = COUNT_SCALE * total_score / span["normaliser"] if total_score > 0 else 0
