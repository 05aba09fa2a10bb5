from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from reference_dmr import create_random_ranker
from reference_features import compute_reference_features
from small_shop import BUYERS, START_TIME_MS, build_pipeline, generate_event_tuples

from swingstream.models.core.clock import MINUTE_MS
from swingstream.models.core.hashing import hash_item_id
from swingstream.models.core.ragged import Ragged, to_id_array
from swingstream.models.errors import UserError
from swingstream.models.executor.stages import load_stages
from swingstream.models.query import Query
from swingstream.models.ranking.dmr import DMR
from swingstream.models.ranking.ranker import Ranker
from swingstream.models.store.neighbour_lists import COCLICK, ORDERS, SWING

ITEMS = {
    f"i{index}": {"title": f"a{index % 3} b{index % 8} c{index}"} | ({"category": index % 5} if index % 7 else {})
    for index in range(45)
}
ITEM_IDS = to_id_array(map(hash_item_id, ITEMS))


def create_ranker(**config):
    ranker = create_random_ranker(len(ITEMS), **config)
    ranker.set_vocabulary(ranker.vocabulary._replace(items=ITEM_IDS, pool=ITEM_IDS))
    return ranker


def get_raw_features(prepared):
    return np.expm1(prepared.candidates.dense.astype(float))


@pytest.mark.parametrize("seed", range(3))
def test_every_feature_equals_reference_value(seed):
    events, ranker = generate_event_tuples(seed), create_ranker()
    pipeline = build_pipeline(events, ITEMS, BUYERS)
    now = pipeline.store.cutoff_time
    queries = [Query(user=user, session=1000 * user, allow_seen=True) for user in (*range(1, 9), 99)]
    prepared = pipeline.prepare_batch(queries, ranker)

    item_table = pipeline.store.item_table
    item_indices = dict(zip(ITEM_IDS.tolist(), pipeline.store.load_item_rows(ITEM_IDS).tolist(), strict=True))
    lists = {
        name: {
            item: item_table.get_neighbours(item_index, list_kind).tolist() for item, item_index in item_indices.items()
        }
        for name, list_kind in (("swing", SWING), ("coclick", COCLICK), ("orders", ORDERS))
    }
    # Events with equal timestamps are ordered as in the stored history.
    log = sorted(
        {
            (START_TIME_MS + minute * MINUTE_MS, hash_item_id(item), session, user)
            for user, item, minute, session in events
        }
    )
    latest = {(item, user): time for time, item, _, user in log}
    user_times = defaultdict(list)
    for (item, _), time in latest.items():
        user_times[item].append(time)
    categories = {hash_item_id(name): str(fields["category"]) for name, fields in ITEMS.items() if "category" in fields}
    titles = {hash_item_id(name): dict.fromkeys(fields["title"].split(), 1) for name, fields in ITEMS.items()}
    for item, category in categories.items():
        titles[item][category] = 0.8
    buyers = Counter(hash_item_id(item) for user, item in {event[:2] for event in events} if user in BUYERS)

    names = [name.removesuffix("@1") for name in ranker.config.features]
    rows = Ragged(prepared.shortlist.ranks, prepared.shortlist.items.offsets)
    for query, items, query_ranks, dense in zip(
        queries, prepared.shortlist.items.lists(), rows.lists(), get_raw_features(prepared), strict=True
    ):
        behaviours = [
            (item, time, session == query.session) for time, item, session, user in log[::-1] if user == query.user
        ]
        ranks = {
            item: dict(zip(pipeline.stages.channel_names, row, strict=True))
            for item, row in zip(items.tolist(), query_ranks.tolist(), strict=True)
        }
        for item, values in zip(items.tolist(), dense, strict=False):
            expected = compute_reference_features(
                item, now, behaviours, ranks, lists, user_times, categories, titles, buyers
            )
            assert dict(zip(names, values, strict=True)) == pytest.approx(expected, rel=1e-4, abs=1e-4)
    unused = [
        name
        for name, deviation in zip(names, get_raw_features(prepared).std(axis=(0, 1)), strict=True)
        if deviation == 0
    ]
    assert unused == ["position", "task_anchors", "task_similar", "task_together"]


def test_model_gets_its_configured_features_in_order():
    pipeline, full_ranker = build_pipeline(generate_event_tuples(0), ITEMS), create_ranker()
    feature_indices = [40, 3, 17]
    config = replace(
        full_ranker.config, features=tuple(full_ranker.config.features[index] for index in feature_indices)
    )
    subset_ranker = Ranker(DMR(config), full_ranker.vocabulary._replace(pool=ITEM_IDS[:0]), full_ranker.device)
    full_ranker.set_vocabulary(subset_ranker.vocabulary)
    actual, expected = (
        get_raw_features(pipeline.prepare_batch([Query(user=1)], ranker)) for ranker in (subset_ranker, full_ranker)
    )
    assert actual.tolist() == expected[..., feature_indices].tolist()


def test_model_with_unknown_channel_or_feature_version_is_rejected():
    with pytest.raises(UserError, match="needs the channel nearby, the feature users@2:"):
        load_stages(()).require_registered(["swing", "nearby"], ["users@1", "users@2"])


def test_logged_impression_supplies_position_and_attributes():
    impressions = {hash_item_id("i1"): {"position": 3, "price": 9}, hash_item_id("i2"): {"position": 0}}
    ranker = create_ranker(item_features=("price",))
    pipeline = build_pipeline(generate_event_tuples(0), {"i1": {"price": 1}, "i2": {"price": 2}})
    prepared = pipeline.prepare_batch(
        [Query(candidates=list(impressions), only_candidates=True, impression_attributes=impressions)], ranker
    )
    columns = [ranker.config.features.index("position@1"), -1]
    features = dict(
        zip(
            prepared.shortlist.items.values.tolist(),
            get_raw_features(prepared)[0][:, columns].round(3).tolist(),
            strict=True,
        )
    )
    assert features == {hash_item_id("i1"): [3, 9], hash_item_id("i2"): [0, 2]}
