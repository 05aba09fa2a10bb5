"""Session features."""

import numpy as np

from ..core.clock import MIN_TIME_MS, MINUTE_MS
from ..core.jit import Array, kernel
from ..graph.popularity import (
    FIRST_RANK_COLUMN,
    OLDEST_TIME_COLUMN,
    SKETCH_RANKS,
    USER_COUNT_COLUMN,
    estimate_users_after,
)
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.stage import FeatureGroup
from ..signals.feature_records import build_feature_dtype

_FEATURE_NAMES = (
    # Users during the period of the trigger's recent users: high if both items were only popular at the same time.
    "users_with_trigger",
    "users_before_last_visit",  # low for an item that is too new for the visitor to have skipped
    "behaviours",
    "session_behaviours",
    "distinct_items",
    "visitor_idle",  # in whole minutes
    "trigger_users",
    "usual_users",  # the geometric mean over the visitor's items
)
_FEATURE_DTYPE = build_feature_dtype(*_FEATURE_NAMES)
RECENT_TRIGGER_USER_COUNT = 256  # this many of the trigger's latest users count as recent
_TRIGGER_SKETCH_COLUMN = FIRST_RANK_COLUMN + SKETCH_RANKS.tolist().index(RECENT_TRIGGER_USER_COUNT)


class SessionFeatures(FeatureGroup):
    """Statistics of the visitor's session, and the candidate's user counts before and during recent activity."""

    name = "visit"
    features = _FEATURE_NAMES

    def compute(self, batch: Batch, shortlist: Shortlist) -> Array:
        users = batch.users
        return _compute_features(
            shortlist.slots,
            shortlist.items.offsets,
            users.times,
            *users.behaviours,
            users.interest_item_indices,
            users.interests.offsets,
            batch.store.item_table.sketches,
        )


@kernel
def _compute_features(
    item_indices: Array,
    offsets: Array,
    times: Array,
    behaviours: Array,
    behaviour_offsets: Array,
    interest_item_indices: Array,
    interest_offsets: Array,
    sketches: Array,
) -> Array:
    out = np.zeros(len(item_indices), _FEATURE_DTYPE)
    for query_index, now in enumerate(times):
        events = behaviours[behaviour_offsets[query_index] : behaviour_offsets[query_index + 1]]
        query_item_indices = interest_item_indices[interest_offsets[query_index] : interest_offsets[query_index + 1]]
        if not len(query_item_indices):
            continue
        session_event_count = 0
        last_visit_time = MIN_TIME_MS
        for event in events:
            if event["in_session"]:
                session_event_count += 1
            else:
                last_visit_time = max(last_visit_time, event["time"])
        log_user_sum = 0.0
        for item_index in query_item_indices:
            log_user_sum += np.log(1.0 + sketches[item_index, USER_COUNT_COLUMN])
        mean_user_count = np.exp(log_user_sum / len(query_item_indices))
        trigger_sketch = sketches[query_item_indices[0]]
        has_enough_users = trigger_sketch[USER_COUNT_COLUMN] >= RECENT_TRIGGER_USER_COUNT
        trigger_start_time = trigger_sketch[_TRIGGER_SKETCH_COLUMN if has_enough_users else OLDEST_TIME_COLUMN]
        if not trigger_sketch[USER_COUNT_COLUMN]:
            trigger_start_time = now
        for row_index in range(offsets[query_index], offsets[query_index + 1]):
            features = out[row_index]
            item_index = item_indices[row_index]
            features["users_with_trigger"] = estimate_users_after(sketches, item_index, trigger_start_time)
            features["users_before_last_visit"] = sketches[item_index, USER_COUNT_COLUMN] - estimate_users_after(
                sketches, item_index, last_visit_time
            )
            features["behaviours"] = len(events)
            features["session_behaviours"] = session_event_count
            features["distinct_items"] = len(query_item_indices)
            features["visitor_idle"] = max(now - events[0]["time"], 0) // MINUTE_MS
            features["trigger_users"] = trigger_sketch[USER_COUNT_COLUMN]
            features["usual_users"] = mean_user_count
    return out
