"""Traces one request through the pipeline: its triggers, each channel's candidates, and DMR's attention weights."""

from typing import Any

import numpy as np

from ...models.core.jit import Array
from ...models.core.records import NEGATIVE
from ...models.errors import UserError
from ..schema.requests import ParsedRequest
from .recommender import Recommender

MAX_ITEMS_PER_CHANNEL, MAX_NEGATIVE_ITEMS = 8, 50


def trace_request(recommender: Recommender, request: ParsedRequest, max_triggers: int) -> dict[str, Any]:
    """Return the intermediate results of the pipeline for `request`, as a JSON-compatible dict."""
    if request.lists:
        raise UserError("a trace is of one list, so the request can't have lists")
    (outcome,) = recommender.scenarios.apply_scenarios([request._replace(should_record_impressions=False)])
    if isinstance(outcome, UserError):
        raise outcome
    request = outcome
    version, ranker = recommender.models.get_model(request.model)
    prepared = recommender.pipeline.prepare_batch([request.query], ranker)
    users, encoding, recalled = prepared.batch.users, prepared.batch.encoding, prepared.recalled

    def get_external_ids(item_ids: Array) -> list[str]:
        recommender.store.load_item_metadata(item_ids)
        return [external_id or "(expired)" for external_id in recommender.items.get_external_ids(item_ids, [request])]

    channels = {}
    for channel_name, ranks in zip(recommender.pipeline.stages.channel_names, recalled.ranks.T, strict=True):
        candidate_indices = np.flatnonzero(recalled.passed & (ranks > 0))
        if len(candidate_indices):
            top_indices = candidate_indices[np.argsort(ranks[candidate_indices])[:MAX_ITEMS_PER_CHANNEL]]
            top_item_ids = recalled.items[top_indices]
            channels[channel_name] = {"count": len(candidate_indices), "items": get_external_ids(top_item_ids)}
    triggers = users.interests.values[:max_triggers]
    behaviours = users.behaviours.values
    attention = encoding.attention[0].tolist() if encoding else [None] * len(behaviours)
    events = recommender.store.read_histories([request.query], invalidate=False).values
    negative_ids = np.setdiff1d(events["item"][events["role"] == NEGATIVE], users.history.values["item"])
    return {
        "model": version,
        "time": int(users.times[0]),
        "triggers": list(zip(get_external_ids(triggers["item"]), triggers["weight"].tolist(), strict=True)),
        "behaviours": list(
            zip(get_external_ids(behaviours["item"]), attention, behaviours["time"].tolist(), strict=False)
        ),
        "negatives": get_external_ids(negative_ids[:MAX_NEGATIVE_ITEMS]),
        "channels": channels,
    }
