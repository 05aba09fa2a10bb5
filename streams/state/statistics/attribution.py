"""Click attribution: joins served results with the clicks that carry their request_id."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....models.core.hashing import REQUEST_NAMESPACE, hash_item_id, hash_request_id, hash_texts
from ....models.core.jit import Array
from ....models.core.ragged import Ragged, to_id_array
from ....models.core.records import CANDIDATE
from ...schema.event import Event
from ..client.codec import pack_ids
from ..client.redis_state import RedisState

MAX_TRACKED_RESULTS = 100_000
MAX_ITEMS_PER_RESULT = 100
MAX_TRACKED_MODELS = 20
_IMPRESSION = np.dtype([("item", ">i8"), ("channel", "u1")])


# The request id and CANDIDATE records of each result to track, by its model, scenario and arm.
type ServedResults = dict[tuple[str, str | None, str | None], list[tuple[str, Array]]]


def get_attribution_shard(state: RedisState) -> int:
    """Return the middle shard, which keeps this load away from the home shard that every request reads."""
    return state.shards.count // 2


def record_impressions(state: RedisState, results: ServedResults, channels: Sequence[str]) -> Counter[tuple[str, ...]]:
    """Start tracking `results`. Return the number that Redis accepted, by (scenario, arm)."""
    if not (results and state.settings.attribution):
        return Counter()
    args: list[Any] = []
    for (model, scenario, arm), group in results.items():
        request_ids, rankings = zip(*group, strict=True)
        lists = Ragged.of([ranking[:MAX_ITEMS_PER_RESULT] for ranking in rankings], CANDIDATE)
        impressions = np.empty(len(lists.values), _IMPRESSION)
        impressions["item"] = lists.values["item"]
        impressions["channel"] = lists.values["channel"] + ord("0")
        args += model, f";{scenario}/{arm or ''}" if scenario else ""
        args += (
            pack_ids(hash_texts(request_ids, REQUEST_NAMESPACE)),
            bytes(lists.lengths.tolist()),
            impressions.tobytes(),
        )
    stored_counts = state.run_script(
        "record_impressions",
        state.settings.attribution,
        MAX_TRACKED_RESULTS,
        MAX_TRACKED_MODELS,
        sum(map(len, results.values())),
        ",".join(channels),
        *args,
        shard=get_attribution_shard(state),
    )
    counts_by_arm: Counter[tuple[str, ...]] = Counter()
    for (_, scenario, arm), count in zip(results, stored_counts, strict=True):
        if scenario and count:
            counts_by_arm[scenario, arm or ""] += count
    return counts_by_arm


def record_clicks(state: RedisState, interests: Sequence[Event]) -> Counter[tuple[str, ...]]:
    """Attribute `interests` to tracked results. Return the number of attributed clicks, by (scenario, arm)."""
    attributable_events = [event for event in interests if event.request_id is not None]
    if not (attributable_events and state.settings.attribution):
        return Counter()
    pairs = (
        key for event in attributable_events for key in (hash_request_id(event.request_id), hash_item_id(event.item_id))
    )
    return _count_by_arm(
        state.run_script("record_clicks", pack_ids(to_id_array(pairs)), shard=get_attribution_shard(state))
    )


def _count_by_arm(arm_labels: list[bytes]) -> Counter[tuple[str, ...]]:
    return Counter(tuple(label[1:].decode().split("/")) for label in arm_labels if label)


def read_click_through_counts(state: RedisState) -> list[dict[str, Any]]:
    """Return each model's shown and clicked counts: of results (`channel` is None), then of items by channel."""
    totals: dict[tuple[str, str], dict[str, int]] = defaultdict(lambda: {"shown": 0, "clicked": 0})
    for name, count in state.run_command("HGETALL", state.get_key("outcomes", get_attribution_shard(state))).items():
        model, source, outcome = name.decode().split("|")
        totals[model, "" if source == "lists" else source][outcome] = int(count)
    return [
        {"model": model, "channel": channel or None, **counts} for (model, channel), counts in sorted(totals.items())
    ]
