"""Recall, fusion and the filters, over a log in memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from reference_dmr import create_random_ranker
from reference_features import compute_normaliser, compute_reference_interests
from reference_swing import build_interaction_index
from small_shop import START_TIME_MS, build_pipeline, generate_event_tuples

from swingstream.models.catalogue.tokenizer import parse_search_text
from swingstream.models.config import GraphSettings, RecallSettings
from swingstream.models.core.hashing import hash_item_id
from swingstream.models.core.ragged import Ragged, to_id_array
from swingstream.models.executor.threads import ThreadedPipeline
from swingstream.models.graph.popularity import USER_COUNT_COLUMN
from swingstream.models.pipeline.batch import Offers
from swingstream.models.pipeline.options import EXCLUDE, FILTER
from swingstream.models.query import Query
from swingstream.models.ranking.ranker import CandidateBudget
from swingstream.models.recall.candidates import CallerCandidatesChannel
from swingstream.models.recall.embedding import EmbeddingChannel
from swingstream.models.recall.fusion import RankFusion, fit_channel_weights
from swingstream.models.recall.neighbours import SwingChannel
from swingstream.models.recall.trending import TrendingChannel
from swingstream.models.rules.boost import BOOST
from swingstream.models.rules.diversity import MAX_PER
from swingstream.models.store.neighbour_lists import COCLICK, SWING
from swingstream.models.store.offline import OfflineStore
from swingstream.models.store.offline_catalogue import OfflineCatalogue

ITEMS = {
    f"i{index}": {
        "title": f"{'red' if index % 2 else 'blue'} {'tent' if index % 3 else 'stove'}",
        "category": index % 4,
        "price": index,
    }
    for index in range(45)
}
ITEMS["i2"]["available"] = False
EXTERNAL_IDS = {hash_item_id(name): name for name in [*ITEMS, "foreign"]}


@pytest.fixture(scope="module")
def pipeline():
    return build_pipeline(generate_event_tuples(0), ITEMS)


def recommend_item_ids(pipeline, **fields):
    (candidates,) = pipeline.recommend_batch([Query(**{"n": 100} | fields)], None)
    return [EXTERNAL_IDS[item] for item in candidates["item"].tolist()]


def hash_item_ids(*names):
    return list(map(hash_item_id, names))


def parse_option(option, value):
    return {option: option.parse(value)}


@pytest.mark.parametrize(("channel", "list_kind"), [("swing", SWING), ("coclick", COCLICK)])
def test_neighbours_are_ranked_by_weighted_normalised_score(pipeline, channel, list_kind):
    recent = hash_item_ids("i5", "i1", "i9")
    recalled = pipeline.prepare_batch([Query(recent=recent)], None).recalled
    scores = {}
    for trigger, weight, _ in compute_reference_interests(
        [(item, START_TIME_MS + index, True) for index, item in enumerate(recent)][::-1]
    ):
        neighbours = pipeline.store.item_table.get_neighbours(
            pipeline.store.load_item_rows(to_id_array([trigger]))[0], list_kind
        ).tolist()
        for item, score, _ in neighbours:
            scores[item] = scores.get(item, 0) + weight * score / compute_normaliser(neighbours)
    ranks = recalled.ranks[:, pipeline.stages.channel_names.index(channel)]
    ranked_items = recalled.items[ranks > 0][np.argsort(ranks[ranks > 0])].tolist()
    assert len(scores) > 10 and [scores[item] for item in ranked_items] == pytest.approx(sorted(scores.values())[::-1])


def test_fusion_sums_reciprocal_ranks_and_attributes_strongest_channel(pipeline):
    rng, channels = np.random.default_rng(0), [stage for stage in pipeline.stages.channels if not stage.is_supplement]
    batch = pipeline.prepare_batch([Query()] * 5, None).batch
    for _ in range(30):
        weights = rng.uniform(0.1, 1, len(channels)).astype(np.float32)
        offers = {}
        for channel_index in sorted(rng.choice(len(channels), 3, replace=False).tolist()):
            items = Ragged.of([rng.integers(1, 20, rng.integers(12)) for _ in batch.queries], np.int64)
            offers[channel_index] = Offers(items, 100 * items.values + channel_index)
        recalled = RankFusion(channels).fuse_channels(batch, offers, weights)
        for query_index, candidates in enumerate(recalled.candidates.lists()):
            ranks = {}
            for channel_index, channel_output in offers.items():
                for rank, item in enumerate(channel_output.items.get_row(query_index).tolist(), 1):
                    ranks.setdefault(item, {}).setdefault(channel_index, rank)
            scores = {
                item: sum(weights[channel_index] / (10 + rank) for channel_index, rank in item_ranks.items())
                for item, item_ranks in ranks.items()
            }
            assert dict(candidates[["item", "score"]].tolist()) == pytest.approx(scores)
            assert (np.diff(candidates["score"]) <= 0).all()
            for item, trigger, channel in candidates[["item", "trigger", "channel"]].tolist():
                rrf_scores = {
                    channel_index: channels[channel_index].weight / (10 + rank)
                    for channel_index, rank in ranks[item].items()
                }
                assert (
                    rrf_scores[channel] == pytest.approx(max(rrf_scores.values())) and trigger == 100 * item + channel
                )


def test_channel_weights_follow_top_rank_hit_rate():
    channels = [SwingChannel(), EmbeddingChannel(), TrendingChannel(), CallerCandidatesChannel()]
    ranks = np.array([[1, 30, 31, 1]] * 49 + [[2, 0, 0, 1]] * 50 + [[0, 0, 0, 1]] * 50)
    assert fit_channel_weights(channels, ranks) == [1, 0.5, TrendingChannel.min_weight, CallerCandidatesChannel.weight]


def test_channels_without_learnt_weight_are_disabled():
    fusion = RankFusion([SwingChannel(), TrendingChannel(), CallerCandidatesChannel()])
    assert fusion.get_weights({"swing": 0.5}).tolist() == [0.5, 0, 2]


def test_trending_ranks_by_recent_users():
    events = [
        (user, item, minute)
        for item, user_count, minute in (("i1", 3, 0), ("i3", 2, 20_000))
        for user in range(1, user_count + 1)
    ]
    assert recommend_item_ids(build_pipeline(events)) == ["i3", "i1"]


def test_filters_drop_unavailable_seen_excluded_and_unmatched_items(pipeline):
    available_ids = set(ITEMS) - {"i2"}
    seen_ids = {item for user, item, *_ in generate_event_tuples(0) if user == 1}
    assert (
        set(recommend_item_ids(pipeline)) == set(recommend_item_ids(pipeline, user=1, allow_seen=True)) == available_ids
    )
    assert set(recommend_item_ids(pipeline, user=1)) == available_ids - seen_ids
    assert set(recommend_item_ids(pipeline, anchors=hash_item_ids("i1"), allow_seen=True)) == available_ids - {"i1"}
    assert set(recommend_item_ids(pipeline, options=parse_option(EXCLUDE, ["i1", "i3"]))) == available_ids - {
        "i1",
        "i3",
    }
    assert set(recommend_item_ids(pipeline, options=parse_option(FILTER, {"price": {"lt": 4}}))) == {"i0", "i1", "i3"}
    assert set(recommend_item_ids(pipeline, candidates=hash_item_ids("foreign", "i2", "i4"), only_candidates=True)) == {
        "foreign",
        "i4",
    }


def test_rerankers_order_by_query_match_and_cap_attributes(pipeline):
    titles = [ITEMS[name]["title"] for name in recommend_item_ids(pipeline, search=parse_search_text("red stove"))]
    assert titles[:7] == ["red stove"] * 7 and set(titles[7:]) == {"red tent", "blue stove"}
    capped_ids = recommend_item_ids(pipeline, options=parse_option(MAX_PER, {"Category": 2}))
    assert sorted(ITEMS[name]["category"] for name in capped_ids) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_shortlist_adds_caller_candidates_beyond_max_candidates():
    pipeline = build_pipeline(generate_event_tuples(0), ITEMS, max_candidates=5)
    caller_candidates = hash_item_ids(*(f"i{index}" for index in range(30, 40)))
    shortlist = pipeline.prepare_batch([Query(n=1, candidates=caller_candidates)], None).shortlist.items.values.tolist()
    assert len(shortlist) == 15 and set(caller_candidates) < set(shortlist)


def make_varied_queries():
    return [
        Query(user=1, allow_seen=True),
        Query(),
        Query(search=parse_search_text("tent"), n=5),
        Query(search=parse_search_text("?"), n=5),
        Query(user=2, options=parse_option(MAX_PER, {"category": 1}) | parse_option(EXCLUDE, ["i1"])),
        Query(anchors=hash_item_ids("i1"), options=parse_option(FILTER, {"category": 1})),
        Query(candidates=hash_item_ids("i3"), only_candidates=True),
    ]


def test_threads_with_shared_cache_match_single_thread(pipeline):
    queries = [replace(query, user=user) for user in range(1, 20) for query in make_varied_queries()]
    expected = [result.tolist() for result in pipeline.recommend_batch(queries, None)]
    for _ in range(5):
        threaded = ThreadedPipeline(build_pipeline(generate_event_tuples(0), ITEMS).store, RecallSettings(), 4)
        assert [result.tolist() for result in threaded.recommend_batch(queries, None)] == expected
        assert all(thread_pipeline.meter.drain_totals() for thread_pipeline in threaded.pipelines)


def test_pre_ranking_keeps_top_and_caller_candidates_without_changing_scores(pipeline):
    names = pipeline.stages.pre_ranking_features
    full_ranker = create_random_ranker(10, first_pass_features=names)
    budget_ranker = full_ranker.copy_with_budget(CandidateBudget(None, 20, 1))
    query = Query(user=1, allow_seen=True, candidates=hash_item_ids("i40", "foreign"))
    full_batch, pre_ranked_batch = (pipeline.prepare_batch([query], ranker) for ranker in (full_ranker, budget_ranker))
    pre_ranking_features = full_batch.candidates.dense[0][
        :, [full_ranker.config.features.index(name) for name in names]
    ]
    ranked_items = full_batch.shortlist.items.values[
        np.argsort(-full_ranker.model.first_pass(torch.from_numpy(pre_ranking_features)).detach().numpy()[:, 0])
    ].tolist()
    recalled_items = [item for item in ranked_items if item not in query.candidates]
    assert len(recalled_items) > 40 and set(pre_ranked_batch.shortlist.items.values.tolist()) == {
        *recalled_items[:20],
        *query.candidates,
    }
    scores = dict(pipeline.recommend_batch([replace(query, n=50)], full_ranker)[0][["item", "score"]].tolist())
    assert all(
        score == pytest.approx(scores[item], abs=1e-4)
        for item, _, score, *_ in pipeline.rank_batch(pre_ranked_batch)[0].tolist()
    )
    boost = parse_option(BOOST, [{"where": {"category": 1}, "by": 2}])
    assert len(pipeline.prepare_batch([replace(query, options=boost)], budget_ranker).shortlist.rows) == len(
        ranked_items
    )


def test_offline_row_is_recomputed_only_beyond_drift_threshold():
    events = [(user, hash_item_id(item), START_TIME_MS + user) for user in range(1, 41) for item in "ab"]
    events += [(user, hash_item_id(item), START_TIME_MS + 100 + user) for user in range(41, 51) for item in "ac"]
    interactions = build_interaction_index(events, GraphSettings())

    def has_new_neighbour(drift, new_user_count):
        store = OfflineStore(interactions, OfflineCatalogue(), drift)
        for time in (START_TIME_MS + 100, START_TIME_MS + 141 + new_user_count):
            store.advance_to(time)
            (item_index,) = store.load_item_rows(to_id_array(hash_item_ids("a")))
        assert store.item_table.sketches[item_index, USER_COUNT_COLUMN] == 40 + new_user_count
        return hash_item_id("c") in store.item_table.get_neighbours(item_index, SWING)["item"]

    assert [has_new_neighbour(0, 2), has_new_neighbour(0.1, 2), has_new_neighbour(0.1, 10)] == [True, False, True]


def test_filters_and_caps_equal_reference_implementation():
    rng = np.random.default_rng(0)
    items = {
        name: {"tags": rng.integers(6, size=rng.integers(4)).tolist(), "size": index % 3}
        for index, name in enumerate(ITEMS)
    }
    pipeline = build_pipeline(generate_event_tuples(0), items)
    ranked_ids = recommend_item_ids(pipeline)
    for condition, predicate in [
        ([1, "2"], lambda tags: {1, 2} & set(tags)),
        ({"not_in": [1, 2.0]}, lambda tags: not {1, 2} & set(tags)),
        ({"all": [0, 3]}, lambda tags: {0, 3} <= set(tags)),
        ({"gt": 3, "lte": 1}, lambda tags: tags and max(tags) > 3 and min(tags) <= 1),
    ]:
        expected = {name for name in items if predicate(items[name]["tags"])}
        assert (
            expected
            and set(recommend_item_ids(pipeline, options=parse_option(FILTER, {"tags": condition}))) == expected
        )
    selected_ids = []
    for name in ranked_ids:
        tags = [tag for item_id in selected_ids for tag in set(items[item_id]["tags"])]
        sizes = [items[item_id]["size"] for item_id in selected_ids]
        if sizes.count(items[name]["size"]) < 4 and all(tags.count(tag) < 2 for tag in items[name]["tags"]):
            selected_ids.append(name)
    assert recommend_item_ids(pipeline, n=8, options=parse_option(MAX_PER, {"tags": 2, "size": 4})) == selected_ids[:8]


def test_result_is_independent_of_batch(pipeline):
    queries = make_varied_queries()
    batch_results = pipeline.recommend_batch(queries, None)
    assert [result.tolist() for result in batch_results] == [
        pipeline.recommend_batch([query], None)[0].tolist() for query in queries
    ]
