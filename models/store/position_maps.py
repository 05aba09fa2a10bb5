"""Scratch arrays that replace hash tables in kernels."""

from typing import Any

import numpy as np

from ..core.jit import Array, compile_inline, kernel
from ..core.ragged import grow_with_zeros
from .base import FeatureStore


class PositionMaps:
    """Maps item indices, or term indices, to positions from 1 in a kernel's working set. Get it with `batch.helper`.

    A kernel must reset to 0 every entry that it sets. Get a map after loading all data that the kernel reads, because a
    load may assign new indices.
    """

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._item_positions, self._term_positions = np.zeros((2, 0), np.uint32)

    def get_item_positions(self) -> Array:
        self._item_positions = grow_with_zeros(self._item_positions, self._store.item_table.size)
        return self._item_positions

    def find_distinct_items(self, item_indices: Array) -> tuple[Array, Array]:
        """Return the distinct `item_indices` in order of first appearance, and the offset of each index among them."""
        return _find_distinct(item_indices, self.get_item_positions())

    def get_term_positions(self) -> Array:
        self._term_positions = grow_with_zeros(self._term_positions, self._store.inverted_index.term_count)
        return self._term_positions


@compile_inline
def assign_position(positions: Array, members: Array, member_count: int, index: int) -> tuple[Any, int]:
    """Add `index` to the set `members[1 : member_count + 1]`, without a branch. Return its position and the count."""
    unsigned_index = np.uint32(index)
    position = positions[unsigned_index]
    member_count += int(position == 0)
    position = np.uint32(member_count) if position == 0 else position
    positions[unsigned_index], members[position] = position, index
    return position, member_count


@compile_inline
def find_hits(indices: Array, start: int, stop: int, positions: Array, hits: Array, hit_count: int) -> int:
    """Append to `hits` the offsets of the distinct `indices[start:stop]` that have a position. Return its new length.

    `hits` needs room for one more element, because the loop is branchless.
    """
    unsigned_count = np.uint64(hit_count)
    for offset in range(start, stop):
        hits[unsigned_count] = offset
        unsigned_count += np.uint64(positions[indices[offset]] > 0)
    return np.int64(unsigned_count)  # type: ignore[return-value]


@compile_inline
def set_positions(positions: Array, indices: Array) -> None:
    for offset in range(len(indices)):
        positions[np.uint32(indices[offset])] = offset + 1


@compile_inline
def reset_positions(positions: Array, indices: Array) -> None:
    for offset in range(len(indices)):
        positions[np.uint32(indices[offset])] = 0


@kernel
def _find_distinct(indices: Array, positions: Array) -> tuple[Array, Array]:
    members, member_count, offsets = np.empty(len(indices) + 1, np.int32), 0, np.empty(len(indices), np.int64)
    for row_index in range(len(indices)):
        position, member_count = assign_position(positions, members, member_count, indices[row_index])
        offsets[row_index] = np.int64(position) - 1
    reset_positions(positions, members[1 : member_count + 1])
    return members[1 : member_count + 1], offsets
