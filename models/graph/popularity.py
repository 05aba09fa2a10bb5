"""Estimates an item's popularity over any time span from a fixed-size sketch.

The *sketch* contains the item's user count, the oldest user's time, and the times of its 1st, 2nd, 3rd, 4th, 6th ...
latest users. A count between two ranks is interpolated. Counts therefore need no update as time passes, and a
redelivered click does not inflate them.
"""

from typing import Any

import numpy as np

from ..core.clock import DAY_MS, HOUR_MS, MINUTE_MS, get_wall_clock_ms
from ..core.jit import Array, compile_inline, kernel

SKETCH_RANKS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, *(2 ** np.arange(9, 21))])
USER_COUNT_COLUMN, OLDEST_TIME_COLUMN, FIRST_RANK_COLUMN = 0, 1, 2
SKETCH_WIDTH = FIRST_RANK_COLUMN + len(SKETCH_RANKS)
SKETCH_BYTES = 8 * SKETCH_WIDTH

POPULARITY_SPANS_MS = np.array([5 * MINUTE_MS, 30 * MINUTE_MS, 2 * HOUR_MS, 8 * HOUR_MS, DAY_MS, 7 * DAY_MS])
# Users whose time exceeds the request time by more than this are excluded, because their clock is wrong.
MAX_CLOCK_SKEW_MS = 10 * MINUTE_MS

# Trending candidates are the items that most recently reached 1, 4, 16 ... users.
INDEXED_RANKS = np.flatnonzero(np.isin(SKETCH_RANKS, [1, 4, 16, 64, 256, 1024]))
POOL_SIZE_PER_RANK = 200


def compute_future_start() -> int:
    """Return the earliest time that counts as future-dated.

    A sketch omits future-dated users, who would take the ranks of the others and distort every interpolated count. An
    item that has no other user keeps them, so that it still has a row.
    """
    return get_wall_clock_ms() + MAX_CLOCK_SKEW_MS


def compute_popularity_bucket(user_counts: Array) -> Array:
    """Return a coarse popularity, which seldom changes. The word and attribute indexes are sorted by it."""
    return np.ceil(4 * np.log2(user_counts + 1.0)).astype(np.int64)


@compile_inline
def estimate_users_after(sketches: Array, item_index: int, time: int) -> float:
    """Estimate the number of the item's users whose time is later than `time`."""
    user_count = sketches[item_index, USER_COUNT_COLUMN]
    if user_count == 0 or sketches[item_index, FIRST_RANK_COLUMN] <= time:
        return 0.0
    if sketches[item_index, OLDEST_TIME_COLUMN] > time:
        return float(user_count)
    rank_index = 1
    while (
        rank_index < len(SKETCH_RANKS)
        and SKETCH_RANKS[rank_index] <= user_count
        and sketches[item_index, FIRST_RANK_COLUMN + rank_index] > time
    ):
        rank_index += 1
    newer_rank = SKETCH_RANKS[rank_index - 1]
    newer_time = sketches[item_index, FIRST_RANK_COLUMN + rank_index - 1]
    older_rank = user_count
    older_time = sketches[item_index, OLDEST_TIME_COLUMN]
    if rank_index < len(SKETCH_RANKS) and SKETCH_RANKS[rank_index] <= user_count:
        older_rank = SKETCH_RANKS[rank_index]
        older_time = sketches[item_index, FIRST_RANK_COLUMN + rank_index]
    return newer_rank + (older_rank - newer_rank - 1) * ((newer_time - time) / (newer_time - older_time))


@kernel
def compute_span_counts(sketches: Array, item_indices: Array, now: int) -> Array:
    """Return each item's user count in each of the `POPULARITY_SPANS_MS` before `now`."""
    counts = np.empty((len(item_indices), len(POPULARITY_SPANS_MS)), np.float32)
    for row_index, item_index in enumerate(item_indices):
        fill_span_counts(sketches, item_index, now, counts[row_index])
    return counts


@kernel
def count_past_users(sketches: Array, now: int) -> Array:
    """Return each item's user count in the window, excluding users whose time is too far ahead of `now`."""
    counts = np.empty(len(sketches), np.float32)
    for item_index in range(len(sketches)):
        counts[item_index] = sketches[item_index, USER_COUNT_COLUMN] - estimate_users_after(
            sketches, item_index, now + MAX_CLOCK_SKEW_MS
        )
    return counts


@compile_inline
def fill_span_counts(sketches: Array, item_index: Any, now: int, counts: Array) -> None:
    future_count = estimate_users_after(sketches, item_index, now + MAX_CLOCK_SKEW_MS)
    for span_index in range(len(POPULARITY_SPANS_MS)):
        counts[span_index] = (
            estimate_users_after(sketches, item_index, now - POPULARITY_SPANS_MS[span_index]) - future_count
        )
