"""Merges the channels' lists by reciprocal rank fusion: an item's score is Σ weight / (RANK_DAMPING + rank)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.jit import Array, kernel
from ..core.ragged import Ragged, to_id_array
from ..core.records import CANDIDATE
from ..core.sorting import select_top_positive
from ..pipeline.batch import Batch, IndexedOffers, Offers, Recalled
from ..pipeline.stage import Channel
from ..signals.rrf import compute_rrf_score
from ..store.position_maps import PositionMaps, assign_position, reset_positions

HIT_RANK_CUTOFF = 30
MAX_RANK = np.iinfo(np.int16).max
_ENTRY_MASK = 2**32 - 1
MIN_WEIGHT = 1e-9  # every candidate needs a positive score


class ChannelColumns(NamedTuple):
    """Arrays by channel index."""

    weights: Array
    default_weights: Array
    from_caller: Array
    is_supplement: Array


class RankFusion:
    """Weighted reciprocal rank fusion over a fixed sequence of channels."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels
        self._default_weights = np.array([channel.weight for channel in channels], np.float32)
        self._learnt_weights: tuple[Mapping[str, float], Array] | None = None  # the latest model's
        self._from_caller = np.array([channel.from_caller for channel in channels])
        self._is_supplement = np.array([channel.is_supplement for channel in channels])

    def get_weights(self, learnt_channel_weights: Mapping[str, float] | None) -> Array:
        """Return each channel's weight, or the defaults if `learnt_channel_weights` is None.

        A learnable channel that the model lacks gets 0, so that the model ranks lists like those it was trained on.
        """
        if learnt_channel_weights is None:
            return self._default_weights
        if not self._learnt_weights or self._learnt_weights[0] is not learnt_channel_weights:
            weights = [
                learnt_channel_weights.get(channel.name, channel.weight if channel.min_weight is None else 0)
                for channel in self._channels
            ]
            self._learnt_weights = learnt_channel_weights, np.array(weights, np.float32)
        return self._learnt_weights[1]

    def fuse_channels(
        self, batch: Batch, channel_outputs: Mapping[int, Offers | IndexedOffers], weights: Array
    ) -> Recalled:
        """Merge `channel_outputs`, which is keyed by channel index."""
        item_table = batch.store.item_table
        channel_outputs = channel_outputs or {0: Offers(Ragged.of([to_id_array(())] * len(batch.queries), np.int64))}
        index_lists, trigger_lists, offset_lists = [], [], []
        for output in channel_outputs.values():
            (items, offsets), trigger_ids = output
            index_lists.append(
                item_table.assign_indices(np.asarray(items, np.int64)) if type(output) is Offers else items
            )
            trigger_lists.append(np.zeros(len(items), np.int64) if trigger_ids is None else trigger_ids)
            offset_lists.append(offsets)
            # The kernel has no bounds checks.
            if len(offsets) != len(batch.queries) + 1 or not offsets[-1] == len(items) == len(trigger_lists[-1]):
                raise ValueError("a channel must return one list per request, and one trigger per item")
        candidates, offsets, item_ids, item_indices, ranks, from_caller, passed = _fuse_rankings(
            to_id_array(channel_outputs),
            np.concatenate(index_lists, dtype=np.int32),
            np.concatenate(trigger_lists, dtype=np.int64),
            np.array(offset_lists),
            ChannelColumns(weights, self._default_weights, self._from_caller, self._is_supplement),
            item_table.item_ids,
            batch.helper(PositionMaps).get_item_positions(),
        )
        batch.store.load_metadata_by_index(item_indices)
        return Recalled(Ragged(candidates, offsets), item_ids, item_indices, ranks, self._channels, from_caller, passed)


def fit_channel_weights(channels: Sequence[Channel], clicked_item_ranks: Array) -> list[float]:
    """Weight each channel by how often it ranked the clicked item within HIT_RANK_CUTOFF.

    `clicked_item_ranks` is [example, channel]. The weights favour, for example, `trending` on a news site and `match`
    in a shop.
    """
    hit_counts = ((clicked_item_ranks > 0) & (clicked_item_ranks <= HIT_RANK_CUTOFF)).sum(axis=0) + 1
    max_hit_count = max(
        hit_count for hit_count, channel in zip(hit_counts, channels, strict=True) if channel.min_weight is not None
    )
    return [
        channel.weight if channel.min_weight is None else max(hit_count / max_hit_count, channel.min_weight)
        for hit_count, channel in zip(hit_counts, channels, strict=True)
    ]


@kernel
def _fuse_rankings(
    channel_indices: Array,
    item_indices: Array,
    trigger_ids: Array,
    offsets: Array,
    channels: ChannelColumns,
    item_ids: Array,
    positions: Array,
) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
    """Fuse the concatenated outputs of `channel_indices`, and return the arrays of `Recalled`.

    Each row of `offsets` splits one output by request. An *entry* is an index into `item_indices`.
    """
    entry_count, query_count = len(item_indices), offsets.shape[1] - 1
    out, out_offsets = np.empty(entry_count, CANDIDATE), np.zeros(query_count + 1, np.int64)
    out_ids, out_indices = np.empty(entry_count, np.int64), np.empty(entry_count, np.int32)
    ranks, from_caller = np.zeros((entry_count, len(channels.weights)), np.int16), np.zeros(entry_count, np.bool_)
    capacity = 0
    for query_index in range(query_count):
        query_entry_count = 0
        for output_index in range(len(offsets)):
            query_entry_count += offsets[output_index, query_index + 1] - offsets[output_index, query_index]
        capacity = max(capacity, query_entry_count + 1)
    candidates, scores = np.empty(capacity, np.int32), np.zeros(capacity, np.float32)
    # For each position: its last channel plus 1, and its entry with the highest score, which determines its channel and
    # trigger. That key has the score's bits above the inverted entry, so the first of equal entries wins.
    last_channels, best_keys = np.zeros(capacity, np.int32), np.zeros(capacity, np.int64)
    entry_channels, entry_ranks = np.empty(entry_count, np.uint16), np.empty(entry_count, np.int16)
    bounds = np.empty((len(channel_indices), 2), np.uint32)
    output_count = 0
    for query_index in range(query_count):
        candidate_count = output_start = 0
        for output_index, channel_index in enumerate(channel_indices):
            start = np.uint32(output_start + offsets[output_index, query_index])
            stop = np.uint32(min(output_start + offsets[output_index, query_index + 1], start + MAX_RANK))
            bounds[output_index, 0], bounds[output_index, 1] = start, stop
            output_start += offsets[output_index, -1]
            weight = max(channels.weights[channel_index], MIN_WEIGHT)
            default_weight, is_supplement = (
                channels.default_weights[channel_index],
                channels.is_supplement[channel_index],
            )
            for entry in range(start, stop):
                entry_channels[entry], entry_ranks[entry] = channel_index, 0
                if item_indices[entry] < 0:  # NO_ID
                    continue
                position, candidate_count = assign_position(positions, candidates, candidate_count, item_indices[entry])
                if last_channels[position] != channel_index + 1:
                    entry_ranks[entry] = rank = np.int64(entry - start) + 1
                    unit_score = compute_rrf_score(0.0 if is_supplement and last_channels[position] else 1.0, rank)
                    last_channels[position] = channel_index + 1
                    scores[position] += weight * unit_score
                    # Attribution uses the default weights, so that a high learnt weight does not dominate it.
                    key = np.int64(np.float32(default_weight * unit_score).view(np.int32)) << 32 | _ENTRY_MASK - entry
                    best_keys[position] = max(best_keys[position], key)
        for position in select_top_positive(scores[: candidate_count + 1], candidate_count):
            best_entry, item_index = np.uint32(~best_keys[position]), np.uint32(candidates[position])
            candidate = out[np.uint32(output_count)]
            candidate["item"] = out_ids[np.uint32(output_count)] = item_ids[item_index]
            candidate["trigger"], candidate["channel"] = trigger_ids[best_entry], entry_channels[best_entry]
            candidate["score"], candidate["relevance"] = scores[position], 0
            out_indices[np.uint32(output_count)] = item_index
            output_count += 1
            positions[item_index] = output_count
        for output_index, channel_index in enumerate(channel_indices):
            is_from_caller = channels.from_caller[channel_index]
            for entry in range(bounds[output_index, 0], bounds[output_index, 1]):
                if entry_ranks[entry]:
                    row_index = np.uint32(positions[np.uint32(item_indices[entry])] - 1)
                    ranks[row_index, np.uint32(channel_index)] = entry_ranks[entry]
                    from_caller[row_index] |= is_from_caller
        reset_positions(positions, candidates[1 : candidate_count + 1])
        for position in range(candidate_count + 1):
            scores[position] = last_channels[position] = best_keys[position] = 0
        out_offsets[query_index + 1] = output_count
    rows = slice(output_count)
    passed = np.ones(output_count, np.bool_)
    return out[rows], out_offsets, out_ids[rows], out_indices[rows], ranks[rows], from_caller[rows], passed
