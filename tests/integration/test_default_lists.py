"""Results of ordinary requests under the default settings."""

import json

import pytest
from harness import parse_request
from live_site import InProcessSite

from swingstream.batch.user_lists import drop_forgotten_users
from swingstream.models.core.clock import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, get_wall_clock_ms
from swingstream.models.core.hashing import hash_user_id
from swingstream.models.core.ragged import to_id_array
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import encode_events
from swingstream.streams.state.client.retry import UnavailableError
from swingstream.streams.state.histories.writer import HistoryWriter

ITEMS = [{"item_id": name, "title": name} for name in ("tent", "stove", "lantern")]


@pytest.fixture(autouse=True)
def disable_index_lag(monkeypatch):
    monkeypatch.setattr("swingstream.streams.state.online_store.INDEX_REFRESH_SECONDS", 0)


def make_clicks(item, count, age):
    """Return one click in each of `count` sessions, a second apart; the latest is `age` milliseconds old."""
    latest = get_wall_clock_ms() - age
    return [Event(item, latest - index * SECOND_MS, None, f"{item}-{age}-{index}") for index in reversed(range(count))]


def test_search_and_only_candidates_allow_seen_items_by_default(new_state):
    site = InProcessSite(new_state(), ITEMS)
    site.add_click("tent")
    reranking = {"candidates": ["tent", "stove"], "only_candidates": True}
    assert site.recommend_item_ids(session_id="visit", query="tent") == ["tent"]
    assert sorted(site.recommend_item_ids(session_id="visit", **reranking)) == ["stove", "tent"]
    assert site.recommend_item_ids(session_id="visit", query="tent", allow_seen=False) == []
    assert site.recommend_item_ids(session_id="visit", **reranking, allow_seen=False) == ["stove"]
    assert "tent" not in site.recommend_item_ids(session_id="visit")


@pytest.mark.parametrize("age", [10 * DAY_MS, HOUR_MS * 30, -HOUR_MS, -20 * HOUR_MS])
@pytest.mark.parametrize("item", ["old", "rare", "unknown"])
def test_old_or_future_events_do_not_change_trending(new_state, age, item):
    site = InProcessSite(new_state(), events=make_clicks("old", 60, 10 * DAY_MS))
    site.ingest_events(make_clicks("rare", 2, MINUTE_MS) + make_clicks("hot", 40, 0))
    assert site.recommend_item_ids(strategy="trending") == ["hot", "rare", "old"]
    traffic_time = site.recommender.store.traffic_time
    site.ingest_events([Event(item, get_wall_clock_ms() - age - index, None, "wrong clock") for index in range(15)])
    assert [name for name in site.recommend_item_ids(strategy="trending") if name != "unknown"] == [
        "hot",
        "rare",
        "old",
    ]
    assert site.recommender.store.traffic_time == traffic_time
    assert age > 0 or "unknown" not in site.recommend_item_ids(strategy="trending") + site.recommend_item_ids(
        strategy="new"
    )


def test_traffic_time_follows_live_events_during_log_replay(new_state):
    site = InProcessSite(new_state(), events=make_clicks("a", 15, HOUR_MS))
    for _ in range(8):
        site.ingest_events(make_clicks("live", 1, 0) + make_clicks("replayed", 50, 10 * DAY_MS))
    site.recommend_item_ids()
    assert site.recommender.store.traffic_time > get_wall_clock_ms() - 5 * MINUTE_MS


@pytest.mark.parametrize(("old_count", "old_age", "fresh_count"), [(300, 2 * DAY_MS, 200), (500, HOUR_MS, 15)])
def test_trending_adapts_within_minutes_at_low_traffic(new_state, old_count, old_age, fresh_count):
    site = InProcessSite(new_state(), events=make_clicks("old", old_count, old_age))
    site.ingest_events(make_clicks("fresh", fresh_count, 0))
    assert site.recommend_item_ids(strategy="trending") == ["fresh", "old"]


def test_two_recent_clicks_do_not_displace_bestseller_at_low_traffic(new_state):
    site = InProcessSite(
        new_state(), events=[click for hours in range(100) for click in make_clicks("best", 1, hours * HOUR_MS)]
    )
    site.ingest_events(make_clicks("chance", 2, 0))
    assert site.recommend_item_ids(strategy="trending", timestamp=get_wall_clock_ms()) == ["best", "chance"]


@pytest.mark.parametrize("negative_type", ["refund", "return", "dislike"])
def test_negative_event_cancels_earlier_interests_in_same_item(new_state, negative_type):
    def get_triggers():
        return {item.trigger for item in site.get_result(user_id="ann").items}

    site = InProcessSite(new_state(), ITEMS)
    for user in ("bob", "eve"):
        site.add_click("tent", user, user)
        site.add_click("stove", user, user)
    site.add_click("tent", "ann", event_type="purchase")
    assert "tent" in get_triggers()
    site.add_click("tent", "ann", event_type=negative_type)
    assert "tent" not in get_triggers() and "tent" not in site.recommend_item_ids(user_id="ann", allow_seen=True)
    site.add_click("tent", "ann", event_type="purchase")
    assert "tent" in get_triggers() and site.recommend_item_ids(user_id="ann", strategy="again") == ["tent"]
    assert "tent" in site.recommend_item_ids(user_id="ann", allow_seen=True)


def test_new_strategy_orders_by_published_date_or_first_record(new_state):
    site = InProcessSite(new_state())
    for item_id, published in [("2020", "2020-12-01"), ("2019", 20190101), ("flag", 1), ("scheduled", "2130-01-01")]:
        site.upsert_items({"item_id": item_id, "published": published})
    assert site.recommend_item_ids(strategy="new") == ["2020", "flag", "2019"]  # the records are from September 2020
    site.upsert_items({"item_id": "2019", "published": "2021-01-01"})
    site.ingest_events([Event(item, site.now - 900 * DAY_MS, None, "wrong clock") for item in ("2020", "flag")])
    assert site.recommend_item_ids(strategy="new") == ["2019", "2020", "flag"]


def test_backfilled_events_date_items_that_were_exported_later(new_state):
    site = InProcessSite(new_state(), ITEMS)
    events = [Event("tent", site.now - DAY_MS, "ann"), Event("stove", site.now - 2 * DAY_MS, "ann")]
    HistoryWriter(site.state).add_events(encode_events(events), is_live=False)
    site.ingest_events([])
    assert site.recommend_item_ids(strategy="new") == ["lantern", "tent", "stove"]


@pytest.mark.parametrize("second_request", [{"strategy": "new"}, {"strategy": "trending", "n": 1000}])
def test_item_update_between_batch_passes_keeps_external_ids(new_state, monkeypatch, second_request):
    site = InProcessSite(new_state(), ITEMS)
    rank_batch = site.recommender.pipeline.rank_batch

    def rank_and_update(prepared):
        site.upsert_items(*ITEMS)
        return rank_batch(prepared)

    monkeypatch.setattr(site.recommender.pipeline, "rank_batch", rank_and_update)
    requests = [{"query": "tent"}, second_request | {"exclude": ["tent"]}, {"strategy": "again"}]
    results = site.recommender.recommend_batch([parse_request(json.dumps(request).encode()) for request in requests])
    assert [{item.item_id for item in result.items} for result in results] == [{"tent"}, {"stove", "lantern"}, set()]


@pytest.mark.parametrize("until", [20991231, "20991231", 209912312359, "2099-12-31"])
def test_rule_period_accepts_compact_dates(new_state, until):
    site = InProcessSite(new_state(), ITEMS)
    assert site.get_result(pin=[{"item_id": "stove", "from": 20200101, "until": until}]).items[0].channel == "pin"
    last_day = {"pin": [{"item_id": "stove", "until": 20200913}]}
    assert site.get_result(**last_day, timestamp="2020-09-13T23:59Z").items[0].channel == "pin"
    assert site.get_result(**last_day, timestamp="2020-09-14T00:00Z").items[0].channel != "pin"


def test_forgotten_users_get_no_batch_list(new_state):
    state = new_state()
    HistoryWriter(state).erase_visitors(to_id_array([hash_user_id("leaver")]))
    assert drop_forgotten_users(state, ["ann", "leaver", "bob"]) == ["ann", "bob"]


def test_explored_items_are_discarded_when_redis_rejects_impressions(new_state, monkeypatch):
    def reject_write(*_):
        raise UnavailableError("Redis is full")

    site = InProcessSite(new_state(), [{"item_id": index} for index in range(50)])
    monkeypatch.setattr("swingstream.streams.serving.impression_recorder.record_impressions", reject_write)
    result = site.get_result(n=4, explore=0.5)
    assert site.recommender.impressions._explored_item_ids
    site.recommender.impressions.record_served_results([result])
    assert not site.recommender.impressions._explored_item_ids
