"""A store that caches across batches must answer like one that reads everything from Redis."""

import json
import random

import msgspec
import numpy as np
import pytest
from live_site import InProcessSite

from swingstream.models.core.hashing import hash_item_id
from swingstream.models.core.ragged import Ragged
from swingstream.models.core.records import CANDIDATE
from swingstream.models.executor.pipeline import Pipeline
from swingstream.models.store.item_table import ItemTable
from swingstream.streams.serving.item_encoder import ItemEncoder
from swingstream.streams.state.online_store import OnlineStore


def generate_request(rng, shop, events):
    event, item = rng.choice(events), rng.choice(shop.items)
    fields = rng.choice(
        [
            {},
            {"recent": [item["item_id"]], "allow_seen": True},
            {"anchors": [item["item_id"]], "strategy": rng.choice(["next", "similar", "together"])},
            {"query": item["title"]},
            {"filter": {"price": {"lte": rng.choice([30, 90])}}},
            {"boost": [{"where": {"price": {"gt": 50}}, "by": 5}], "max_per": {"brand": 4}},
            {"candidates": [f"unknown {rng.random()}" for _ in range(100)], "n": 150},  # these fill the item table
        ]
    )
    return {"user_id": event.user_id, "session_id": event.session_id, **fields}


@pytest.mark.parametrize("seed", range(2))
def test_cached_results_equal_uncached_results_under_updates_and_eviction(new_state, shop, trained, monkeypatch, seed):
    monkeypatch.setattr("swingstream.streams.state.online_store.INDEX_REFRESH_SECONDS", 0)
    monkeypatch.setattr("swingstream.models.store.item_table.MIN_ITEMS_TO_CHECK", 0)
    rng, events = random.Random(seed), shop.events[:2000]
    site = InProcessSite(new_state(), shop.items, events)
    with monkeypatch.context() as patch:
        patch.setattr(ItemTable, "from_megabytes", lambda _: ItemTable(max_items=700, max_neighbours=30_000))
        store = OnlineStore(site.state)
    cached_pipeline = Pipeline(store, site.state.settings)
    for step in range(25):
        new_events = shop.events[len(events) : len(events) + rng.choice([0, 1, 30])]
        events += new_events
        site.ingest_events(new_events)
        for item in rng.sample(shop.items, rng.choice([0, 0, 3])):
            other_item = rng.choice(shop.items)
            field = rng.choice(["price", "title", "category"])
            # The counts of an item's former terms are corrected only if its vector is cached.
            store.sync_caches()
            store.inverted_index.load_vectors(store.load_item_metadata(np.array([hash_item_id(item["item_id"])])))
            site.upsert_items({"item_id": item["item_id"], field: other_item[field], "available": rng.random() < 0.6})
        requests = [json.dumps(generate_request(rng, shop, events)).encode() for _ in range(6)]
        ranker = rng.choice([trained.ranker, None])
        cached_rankings, uncached_rankings = (
            pipeline.recommend_batch([site.parser.parse_request(request).query for request in requests], ranker)
            for pipeline in (cached_pipeline, Pipeline(OnlineStore(site.state), site.state.settings))
        )
        for request, actual, expected in zip(requests, cached_rankings, uncached_rankings, strict=True):
            assert actual.tolist() == expected.tolist(), (step, request)
    assert 2 < store.item_table.generation < 15


def test_encoded_items_decode_to_their_ids_and_rounded_scores(new_state):
    external_ids = ["a", 'quote " and \\ and \n', "商品", "x" * 1024]
    site = InProcessSite(new_state(), [{"item_id": external_id} for external_id in external_ids])
    store, rng = site.recommender.store, np.random.default_rng(0)
    candidates = np.zeros(200, CANDIDATE)
    item_names, trigger_names = (rng.choice(np.array(names, object), 200) for names in (external_ids, [None, "a"]))
    candidates["item"] = list(map(hash_item_id, item_names))
    candidates["trigger"] = [hash_item_id(name) if name else 0 for name in trigger_names]
    candidates["score"] = rng.choice([-1, 0, 1], 200) * 10 ** rng.uniform(-7, 12, 200)
    candidates["channel"] = rng.integers(2, size=200)
    store.load_item_metadata(candidates["item"])
    encoder = ItemEncoder(store, site.recommender.items, ["swing", "né"])
    lists = list(map(msgspec.json.decode, encoder.encode_rankings(Ragged(candidates, np.array([0, 0, 1, 200])), [])))
    assert list(map(len, lists)) == [0, 1, 199]
    assert lists[1] + lists[2] == [
        {
            "item_id": item,
            "score": pytest.approx(round(score, 5), rel=1e-12),
            "channel": ["swing", "né"][channel],
            "trigger": trigger,
        }
        for item, trigger, (score, channel) in zip(
            item_names, trigger_names, candidates[["score", "channel"]].tolist(), strict=True
        )
    ]
