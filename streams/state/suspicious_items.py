"""Finds items whose traffic has jumped because of visitors who touch nothing else, as made-up sessions do."""

from typing import Any

import numpy as np

from ...models.core.clock import DAY_MS, MINUTE_MS, get_wall_clock_ms
from ...models.graph.popularity import POPULARITY_SPANS_MS, compute_span_counts
from .client.codec import get_posting_times, unpack_histories, unpack_item_metadata, unpack_rows
from .client.redis_state import RedisState
from .histories.update import read_stored_histories
from .items.item_users import read_posting_lists
from .items.online_catalogue import OnlineCatalogue

RECENT_SPAN_MS = 30 * MINUTE_MS
MIN_RECENT_VISITORS = 30
MIN_GROWTH = 5  # of the visitors in the recent span, over their mean in the rest of the day
MIN_ISOLATED_SHARE = 0.9
MAX_CHECKED_ITEMS, MAX_SAMPLED_VISITORS = 10, 200


def find_suspicious_items(state: RedisState) -> list[dict[str, Any]]:
    """Return the `item_id`, recent `visitors` and `isolated_share` of each such item."""
    now = get_wall_clock_ms()
    item_ids = OnlineCatalogue(state).read_recently_busy_items(now - RECENT_SPAN_MS)
    if not len(item_ids):
        return []
    sketches = unpack_rows(state.read_values("r:", item_ids)).sketches
    counts = dict(
        zip(POPULARITY_SPANS_MS.tolist(), compute_span_counts(sketches, np.arange(len(item_ids)), now).T, strict=True)
    )
    recent_counts = counts[RECENT_SPAN_MS]
    usual_counts = (counts[DAY_MS] - recent_counts) * RECENT_SPAN_MS / (DAY_MS - RECENT_SPAN_MS)
    indices = np.flatnonzero((recent_counts >= MIN_RECENT_VISITORS) & (recent_counts >= MIN_GROWTH * usual_counts))
    suspicious_items = []
    for index in indices[np.argsort(-recent_counts[indices])][:MAX_CHECKED_ITEMS].tolist():
        item_id = item_ids[index : index + 1]
        postings = read_posting_lists(state, int(state.shards.get_shard(item_id[0])), item_id).values
        latest_postings = postings[np.argsort(-get_posting_times(postings))][
            : min(int(recent_counts[index]), MAX_SAMPLED_VISITORS)
        ]
        histories = unpack_histories(read_stored_histories(state, latest_postings["visitor"].astype(np.int64)))
        is_isolated = histories.count_per_row(histories.values["item"] != item_id[0]) == 0
        if len(is_isolated) and is_isolated.mean() >= MIN_ISOLATED_SHARE:
            external_id = next(iter(unpack_item_metadata(state.read_values("n:", item_id)).external_ids or ()))
            share = round(float(is_isolated.mean()), 2)
            suspicious_items.append(
                {"item_id": external_id, "visitors": int(recent_counts[index]), "isolated_share": share}
            )
    return suspicious_items
