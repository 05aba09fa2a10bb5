"""Impressions grouped by visitor, without duplicates."""

import numpy as np

from ..core.clock import MAX_TIME_MS
from ..core.jit import Array, kernel
from ..core.ragged import Ragged, find_sorted_indices, gather_spans
from ..core.records import IMPRESSION_RECORD

MAX_IMPRESSIONS = 400  # of one visitor


class ImpressionIndex:
    """Sorts the `time` and `item` of `events` by `visitor_ids`, then by time and item."""

    def __init__(self, visitor_ids: Array, events: Array) -> None:
        order = np.lexsort((events["item"], events["time"], visitor_ids))
        visitor_ids, times, item_ids = visitor_ids[order], events["time"][order], events["item"][order]
        is_distinct = np.ones(len(order), bool)
        is_distinct[1:] = (np.diff(visitor_ids) | np.diff(times) | np.diff(item_ids)) != 0
        self._times = times[is_distinct]
        self._records = np.empty(len(self._times), IMPRESSION_RECORD)
        self._records["time"], self._records["item"] = self._times, item_ids[is_distinct]
        self.visitor_ids, starts = np.unique(visitor_ids[is_distinct], return_index=True)
        self._offsets = np.append(starts, len(self._times))

    def read_latest(self, visitor_ids: Array, cutoff_times: Array | None = None) -> Ragged:
        """Return each visitor's latest `MAX_IMPRESSIONS` before its cutoff time, oldest first."""
        if cutoff_times is None:
            cutoff_times = np.full(len(visitor_ids), MAX_TIME_MS)
        visitor_indices = find_sorted_indices(self.visitor_ids, visitor_ids)
        return gather_spans(self._records, _find_spans(self._times, self._offsets, visitor_indices, cutoff_times))


@kernel
def _find_spans(times: Array, offsets: Array, visitor_indices: Array, cutoff_times: Array) -> Array:
    spans = np.zeros((len(visitor_indices), 2), np.int64)
    for list_index, visitor_index in enumerate(visitor_indices):
        if visitor_index >= 0:
            start = offsets[visitor_index]
            stop = start + np.searchsorted(times[start : offsets[visitor_index + 1]], cutoff_times[list_index])
            spans[list_index, 0], spans[list_index, 1] = max(start, stop - MAX_IMPRESSIONS), stop
    return spans
