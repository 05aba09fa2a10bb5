"""The item table's neighbour lists, in a ring buffer that evicts its oldest segment when full."""

from typing import NamedTuple

import numpy as np

from ..core.jit import Array, compile_inline, kernel
from ..core.ragged import Ragged, grow_with_zeros
from ..core.simd import prefetch_row

LIST_TYPES = SWING, COCLICK, ORDERS = 0, 1, 2
# The location of one list. Dividing its scores by `normaliser` gives shares. `normaliser` is the sum of the scores plus
# NORMALISER_SMOOTHING times the lowest, so that a single accidental neighbour does not get the whole share.
SPAN = np.dtype([("start", "u4"), ("stop", "u4"), ("normaliser", "f4"), ("total_support", "f4")])
SPANS_BYTES = len(LIST_TYPES) * SPAN.itemsize
MAX_NEIGHBOURS = 2**31  # keeps positions, including the overflow, within 32 bits
NORMALISER_SMOOTHING = 3.0
PREFETCH_BYTES = 256  # of a longer list, the processor prefetches the rest by itself
# In a smaller buffer, reclaiming stale rows does not justify reloading the live ones.
MIN_NEIGHBOURS_TO_CHECK = 250_000
SEGMENT_COUNT = 8  # a full ring buffer is freed one segment at a time
GROWTH_HEADROOM = 0.25  # extra fraction allocated to a row that has exceeded its capacity, as it may grow again
OVERFLOW_HEADROOM = 0.5  # extra fraction for the batch that fills the table
CHECK_GROWTH_FACTOR = 1.06  # the live fraction is recomputed whenever the table has grown by this factor
MIN_LIVE_FRACTION = 0.25


class NeighbourColumns(NamedTuple):
    """The arrays that kernels read. `spans[item_index, list_type]` locates a list in the other three.

    An item's lists are adjacent, in the order of LIST_TYPES.
    """

    spans: Array
    item_indices: Array
    scores: Array
    supports: Array


class NeighbourLists:
    """Stores each item's Swing, co-click and order lists, with the neighbours as item indices."""

    def __init__(self, item_capacity: int, max_neighbours: int) -> None:
        self._capacity = min(max_neighbours - max_neighbours % SEGMENT_COUNT, MAX_NEIGHBOURS)
        # Preallocated, because growing would stall a request. Untouched pages use no physical memory.
        buffer_length = int(self._capacity * (1 + OVERFLOW_HEADROOM))
        self.columns = NeighbourColumns(
            np.zeros((item_capacity, len(LIST_TYPES)), SPAN),
            *(np.empty(buffer_length, dtype) for dtype in (np.uint32, np.float32, np.float32)),
        )
        self.is_loaded = np.zeros(item_capacity, bool)
        self.row_capacities = np.zeros(item_capacity, np.int64)  # in neighbours, by item index
        self.clear(0)

    def clear(self, item_count: int) -> None:
        self.is_loaded[:item_count] = False
        self.row_capacities[:item_count] = 0
        self._write_position = 0
        self._free_until = self._capacity
        self._next_check_size = MIN_NEIGHBOURS_TO_CHECK

    def reserve_items(self, item_count: int) -> None:
        self.columns = self.columns._replace(spans=grow_with_zeros(self.columns.spans, item_count))
        self.is_loaded = grow_with_zeros(self.is_loaded, item_count)
        self.row_capacities = grow_with_zeros(self.row_capacities, item_count)

    def limit_memory(self, item_count: int) -> None:
        """Clear the buffer if it is mostly stale, and evict its oldest segment if it is full."""
        if self._write_position > self._next_check_size:
            self._next_check_size = self._write_position * CHECK_GROWTH_FACTOR
            live_count = self.row_capacities[:item_count] @ self.is_loaded[:item_count]
            if live_count < MIN_LIVE_FRACTION * self._write_position:
                self.clear(item_count)
        if self._write_position >= self._capacity:
            self._evict_oldest_segment(item_count)

    def _evict_oldest_segment(self, item_count: int) -> None:
        """Evict the rows in the oldest segment, and those that overflowed the end of the ring buffer."""
        self._write_position = self._free_until % self._capacity
        self._free_until = self._write_position + self._capacity // SEGMENT_COUNT
        starts = self.columns.spans["start"][:item_count, SWING]
        stops = starts + self.row_capacities[:item_count]
        evicted_indices = np.flatnonzero(
            (stops > self._write_position) & (starts < self._free_until) | (stops > self._capacity)
        )
        self.is_loaded[evicted_indices] = False
        self.row_capacities[evicted_indices] = 0

    def put_rows(self, item_indices: Array, lists: list[Ragged], neighbour_indices: list[Array]) -> None:
        """Store the rows of `item_indices`.

        For each of LIST_TYPES, `lists` has the NEIGHBOUR records, and `neighbour_indices` their item indices.
        """
        max_length = int(sum(map(len, neighbour_indices)) * (1 + GROWTH_HEADROOM))
        if self._write_position + max_length > self._free_until:
            # Write past the end, since the current batch may read any row.
            self._write_position = max(self._write_position, self._capacity)
            spans, *buffers = self.columns
            self.columns = NeighbourColumns(
                spans, *(grow_with_zeros(buffer, self._write_position + max_length) for buffer in buffers)
            )
        values, offsets = zip(*lists, strict=True)
        self._write_position = _write_rows(
            self.columns,
            self._write_position,
            self.row_capacities,
            item_indices,
            values,
            tuple(neighbour_indices),
            offsets,
        )
        self.is_loaded[item_indices] = True


@compile_inline
def prefetch_lists(columns: NeighbourColumns, item_index: int) -> None:
    """Start loading the neighbours and scores of an item's Swing and co-click lists into the CPU cache."""
    for list_type in (SWING, COCLICK):
        prefetch_row(columns.item_indices, columns.spans[item_index, list_type]["start"], PREFETCH_BYTES)
        prefetch_row(columns.scores, columns.spans[item_index, list_type]["start"], PREFETCH_BYTES)


@kernel
def count_neighbours(spans: Array, offsets: Array, item_indices: Array) -> Array:
    """Return the total length of the lists of each group of `item_indices`, which `offsets` delimits."""
    counts = np.zeros(len(offsets) - 1, np.int64)
    for group_index in range(len(counts)):
        for item_index in item_indices[offsets[group_index] : offsets[group_index + 1]]:
            counts[group_index] += np.int64(spans[item_index, ORDERS]["stop"] - spans[item_index, SWING]["start"])
    return counts


@kernel
def _write_rows(
    columns: NeighbourColumns,
    write_position: int,
    row_capacities: Array,
    item_indices: Array,
    lists: tuple[Array, ...],
    neighbour_indices: tuple[Array, ...],
    offsets: tuple[Array, ...],
) -> int:
    """Write each row in place if it fits, or else at `write_position`. Return the next write position."""
    for row_index, item_index in enumerate(item_indices):
        row_length = 0
        for bounds in offsets:
            row_length += bounds[row_index + 1] - bounds[row_index]
        position = np.int64(columns.spans[item_index, SWING]["start"])
        if row_length > row_capacities[item_index]:
            position = write_position
            row_capacities[item_index] = (
                int(row_length * (1 + GROWTH_HEADROOM)) if row_capacities[item_index] else row_length
            )
            write_position += int(row_capacities[item_index])
        for list_type in range(len(lists)):
            span, neighbours, indices = (
                columns.spans[item_index, list_type],
                lists[list_type],
                neighbour_indices[list_type],
            )
            span["start"] = position
            total_score = lowest_score = total_support = 0.0
            for index in range(offsets[list_type][row_index], offsets[list_type][row_index + 1]):
                columns.item_indices[position] = indices[index]
                columns.scores[position] = lowest_score = neighbours[index]["score"]
                columns.supports[position] = neighbours[index]["support"]
                total_score += lowest_score
                total_support += neighbours[index]["support"]
                position += 1
            span["stop"] = position
            span["normaliser"] = total_score + NORMALISER_SMOOTHING * lowest_score
            span["total_support"] = total_support
    return write_position
