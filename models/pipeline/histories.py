"""Kernels that turn stored events into each request's history and behaviour sequence, both newest first."""

import numpy as np

from ..config import MAX_BEHAVIOURS
from ..core.clock import MIN_TIME_MS, MINUTE_MS
from ..core.hashing import NO_ID
from ..core.hashmap import compute_table_size, probe_slot
from ..core.jit import Array, kernel
from ..core.ragged import Ragged
from ..core.records import BEHAVIOUR, EVENT

SESSION_GAP_MS = 30 * MINUTE_MS  # the longest pause within a session, where a session id is missing


def extract_behaviours(histories: Ragged, session_ids: Array, times: Array) -> Ragged:
    """Return the BEHAVIOUR records of visitors who have one history each."""
    paired_offsets = np.concatenate([[0], np.repeat(histories.offsets[1:], 2)])
    events, offsets = merge_histories(histories.values, paired_offsets, session_ids)
    return Ragged(*select_latest_behaviours(events, offsets, session_ids, times))


@kernel
def merge_histories(events: Array, offsets: Array, session_ids: Array) -> tuple[Array, Array]:
    """Merge each query's two event lists, newest first. From the second, take only events of the query's session."""
    out, out_offsets = np.empty(len(events), EVENT), np.zeros(len(session_ids) + 1, np.int64)
    selected_indices = np.empty(len(events), np.int64)
    output_count = 0
    for query_index, session_id in enumerate(session_ids):
        selected_count = 0
        for event_index in range(offsets[2 * query_index + 2] - 1, offsets[2 * query_index] - 1, -1):
            if event_index < offsets[2 * query_index + 1] or events[event_index]["session"] == session_id:
                # Insertion sort, since the events are mostly in order already.
                insert_index = selected_count
                while (
                    insert_index > 0
                    and events[selected_indices[insert_index - 1]]["time"] < events[event_index]["time"]
                ):
                    selected_indices[insert_index] = selected_indices[insert_index - 1]
                    insert_index -= 1
                selected_indices[insert_index] = event_index
                selected_count += 1
        for event_index in selected_indices[:selected_count]:
            out[output_count] = events[event_index]
            output_count += 1
        out_offsets[query_index + 1] = output_count
    return out[:output_count], out_offsets


@kernel
def find_effective_events(events: Array, offsets: Array, weights: Array) -> Array:
    """Return whether each event is in effect.

    A negative cancels its item's interests up to its own time, and a later interest cancels the negative.
    """
    is_effective = np.zeros(len(events), np.bool_)
    for query_index in range(len(offsets) - 1):
        start, stop = offsets[query_index], offsets[query_index + 1]
        keys = np.zeros(compute_table_size(stop - start), np.int64)
        interest_times, negative_times = np.full(len(keys), MIN_TIME_MS), np.full(len(keys), MIN_TIME_MS)
        for event_index in range(start, stop):
            if weights[event_index] != 0:
                slot = probe_slot(keys, events[event_index]["item"])
                keys[slot] = events[event_index]["item"]
                latest_times = interest_times if weights[event_index] > 0 else negative_times
                latest_times[slot] = max(latest_times[slot], events[event_index]["time"])
        for event_index in range(start, stop):
            slot, time = probe_slot(keys, events[event_index]["item"]), events[event_index]["time"]
            is_effective[event_index] = (
                time > negative_times[slot] if weights[event_index] > 0 else time >= interest_times[slot]
            )
    return is_effective


@kernel
def merge_recent_clicks(
    events: Array,
    offsets: Array,
    recent_ids: Array,
    recent_offsets: Array,
    session_ids: Array,
    times: Array,
    click_type: int,
) -> tuple[Array, Array]:
    """Make `recent_ids` (oldest first) the latest clicks of each history, without duplicating ingested clicks."""
    out, out_offsets = np.zeros(len(events) + len(recent_ids), EVENT), np.zeros(len(offsets), np.int64)
    output_count = 0
    for query_index, now in enumerate(times):
        history, clicked_ids = (
            events[offsets[query_index] : offsets[query_index + 1]],
            recent_ids[recent_offsets[query_index] : recent_offsets[query_index + 1]],
        )
        is_in_session = _mask_session_events(history[: 4 * len(clicked_ids)], session_ids[query_index], now)
        ingested_count = 0
        while ingested_count < len(is_in_session) and is_in_session[ingested_count]:
            ingested_count += 1
        copied_count = new_click_count = 0
        unmatched_count = 0  # copied repeats of the current item that `recent` has not named yet
        for item_id in clicked_ids[::-1]:
            if unmatched_count and history[copied_count - 1]["item"] == item_id:
                unmatched_count -= 1
                continue
            first_copy_index = copied_count
            if copied_count == ingested_count or history[copied_count]["item"] != item_id:
                out[output_count]["item"], out[output_count]["session"], out[output_count]["type"] = (
                    item_id,
                    session_ids[query_index],
                    click_type,
                )
                if copied_count:
                    out[output_count]["time"] = out[output_count - 1]["time"] - 1
                else:
                    new_click_count += 1
                output_count += 1
            while copied_count < ingested_count and history[copied_count]["item"] == item_id:
                out[output_count] = history[copied_count]
                output_count += 1
                copied_count += 1
            unmatched_count = max(copied_count - first_copy_index - 1, 0)
        start_time = max(now - new_click_count, history[0]["time"] if len(history) else 0)
        for click_index in range(new_click_count):
            out[out_offsets[query_index] + click_index]["time"] = start_time + new_click_count - click_index
        for event in history[copied_count:]:
            out[output_count] = event
            output_count += 1
        out_offsets[query_index + 1] = output_count
    return out[:output_count], out_offsets


@kernel
def replace_with_anchors(
    events: Array,
    offsets: Array,
    anchor_ids: Array,
    anchor_offsets: Array,
    session_ids: Array,
    times: Array,
    click_type: int,
) -> tuple[Array, Array]:
    """Replace the history of each request that has anchors with simultaneous clicks on them."""
    out, out_offsets = np.zeros(len(events) + len(anchor_ids), EVENT), np.zeros(len(offsets), np.int64)
    output_count = 0
    for query_index, now in enumerate(times):
        for anchor_index in range(anchor_offsets[query_index], anchor_offsets[query_index + 1]):
            click = out[output_count]
            click["item"], click["time"] = anchor_ids[anchor_index], now
            click["session"], click["type"] = session_ids[query_index], click_type
            output_count += 1
        if output_count == out_offsets[query_index]:
            for event_index in range(offsets[query_index], offsets[query_index + 1]):
                out[output_count] = events[event_index]
                output_count += 1
        out_offsets[query_index + 1] = output_count
    return out[:output_count], out_offsets


@kernel
def _mask_session_events(events: Array, session_id: int, now: int) -> Array:
    is_in_session = np.empty(len(events), np.bool_)
    for event_index, event in enumerate(events):
        if session_id != NO_ID and event["session"] != NO_ID:
            is_in_session[event_index] = event["session"] == session_id
        else:
            is_in_session[event_index] = now - event["time"] <= SESSION_GAP_MS
            now = event["time"] if is_in_session[event_index] else now
    return is_in_session


@kernel
def select_latest_behaviours(events: Array, offsets: Array, session_ids: Array, times: Array) -> tuple[Array, Array]:
    out = np.empty(len(session_ids) * MAX_BEHAVIOURS, BEHAVIOUR)
    out_offsets = np.zeros(len(offsets), np.int64)
    output_count = 0
    for query_index, session_id in enumerate(session_ids):
        latest_events = events[offsets[query_index] : offsets[query_index + 1]][:MAX_BEHAVIOURS]
        for event_index, is_in_session in enumerate(
            _mask_session_events(latest_events, session_id, times[query_index])
        ):
            event = latest_events[event_index]
            behaviour = out[output_count]
            behaviour["time"], behaviour["item"] = event["time"], event["item"]
            behaviour["type"], behaviour["dwell"] = event["type"], event["dwell"]
            behaviour["in_session"] = is_in_session
            output_count += 1
        out_offsets[query_index + 1] = output_count
    return out[:output_count], out_offsets
