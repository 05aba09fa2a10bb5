"""Boosts, pins and explanations, on a simulated shop."""

import math

import pytest
from harness import T0
from live_site import InProcessSite

from swingstream.models.core.clock import DAY_MS

ANCHORED_REQUESTS = [{"strategy": strategy, "anchors": ["elm-tent"]} for strategy in ("next", "similar", "together")]
LIST_REQUESTS = [
    {},
    *ANCHORED_REQUESTS,
    {"strategy": "again"},
    {"strategy": "trending"},
    {"strategy": "new"},
    {"query": "tent"},
]
BUYER = {"user_id": "buyer", "model": None}


@pytest.fixture
def site(site):
    for item in ("elm-whisk", "elm-apron", "elm-kettle", "elm-mouse"):
        site.add_click(item, "buyer", event_type="purchase")
    for item in ("elm-tent", "elm-lantern", "elm-backpack", "elm-compost", "elm-trowel"):
        site.add_click(item, "camper", "trip", "purchase")
    return site


def get_scores(result):
    return {item.item_id: item.score for item in result.items}


def test_pin_takes_its_position_in_every_strategy(site):
    for list_request in LIST_REQUESTS:
        unpinned_ids = site.recommend_item_ids(n=4, **BUYER, **list_request)
        pins = [{"item_id": "willow-flash", "position": 2}, {"item_id": unpinned_ids[1], "position": 0}]
        items = site.get_result(n=4, pin=pins, **BUYER, **list_request).items
        assert [item.item_id for item in items[:3]] == [unpinned_ids[1], unpinned_ids[0], "willow-flash"], list_request
        assert items[2].channel == "pin" and sorted(items, key=lambda item: -item.score) == items


def test_pin_respects_filter_availability_and_period(site):
    def is_pinned_first(pin=(), **request):
        return site.recommend_item_ids(pin=[{"item_id": "willow-flash", **dict(pin)}], **request)[0] == "willow-flash"

    assert is_pinned_first() and is_pinned_first(filter={"brand": "Willow"}) and is_pinned_first(max_per={"brand": 1})
    assert not is_pinned_first(filter={"brand": "Elm"}) and not is_pinned_first(exclude=["willow-flash"])
    assert not is_pinned_first(candidates=["elm-tent"], only_candidates=True) and not is_pinned_first({"position": 20})
    day = {"from": "2020-09-13", "until": "2020-09-13"}
    assert [is_pinned_first(day, timestamp=T0 + days * DAY_MS) for days in (-1, 0, 1)] == [
        False,
        True,
        False,
    ] and not is_pinned_first(day)
    assert (
        sum(
            "willow" in item
            for item in site.recommend_item_ids(pin=[{"item_id": "willow-flash"}], max_per={"brand": 1})
        )
        == 1
    )
    site.upsert_items({"item_id": "willow-flash", "available": False})
    assert not is_pinned_first()
    result = site.get_result(pin=[{"item_id": "typo"}])
    assert "typo" not in get_scores(result) and result.warnings == ["pin: there is no item 'typo'"]


def test_pins_keep_positions_when_short_list_is_filled(new_state):
    site = InProcessSite(new_state(), [{"item_id": name, "title": name} for name in "abcdefgh"])
    pins = [{"item_id": "b", "position": 4}, {"item_id": "c", "position": 4}, {"item_id": "b", "position": 6}]
    assert site.recommend_item_ids(anchors=["a"], pin=pins, n=7)[4:6] == ["b", "c"]
    assert site.recommend_item_ids(anchors=["a"], strategy="together", pin=pins) == ["b", "c"]


def test_boost_multiplies_odds_in_every_strategy(site):
    for list_request in LIST_REQUESTS[:-1]:
        unboosted = site.get_result(n=3, **BUYER, **list_request)
        item = unboosted.items[-1]
        site.upsert_items({"item_id": item.item_id, "margin": 9})
        unboosted = site.get_result(n=3, **BUYER, **list_request)
        boosts = [{"where": {"margin": {"gt": 5}}, "by": by} for by in (100, 5)]
        boosts.append({"where": {"margin": 9}, "by": 0.001, "until": "2020-01-01"})
        top_item = site.get_result(n=3, boost=boosts, **BUYER, **list_request).items[0]
        base_score = get_scores(unboosted)[item.item_id]
        expected = 500 * base_score if unboosted.model == "recall" else base_score + math.log(500)
        assert (top_item.item_id, top_item.score) == (item.item_id, pytest.approx(expected, rel=0.01)), list_request
        assert site.recommend_item_ids(n=1, boost=[{"where": {"margin": 9}, "by": 1e-6}], **BUYER, **list_request) != [
            item.item_id
        ]
        site.upsert_items({"item_id": item.item_id, "margin": None})
        assert get_scores(site.get_result(n=3, boost=boosts, **BUYER, **list_request))[item.item_id] == pytest.approx(
            base_score, abs=1e-3
        )


def test_explain_reports_rank_or_dropping_stage(site):
    site.upsert_items({"item_id": "birch-whisk", "available": False})
    request = {"filter": {"brand": {"ne": "Maple"}}, "n": 5, **BUYER}
    top_ids = site.recommend_item_ids(**request | {"n": 8})
    explained_ids = [top_ids[2], top_ids[7], "elm-whisk", "birch-whisk", "maple-whisk", "nothing"]
    result = site.get_result(explain=explained_ids, **request)
    assert list(get_scores(result)) == top_ids[:5] and [trace.item_id for trace in result.explain] == explained_ids
    assert [(trace.position, trace.dropped_by, trace.rank) for trace in result.explain] == [
        (2, None, 2),
        (None, "ranker", 7),
        (None, "seen_or_excluded", None),
        (None, "available", None),
        (None, "filter", None),
        (None, "recall", None),
    ]
    assert result.explain[0].score == result.items[2].score and result.items[2].channel in result.explain[0].channels
    capped = site.get_result(
        anchors=["elm-tent"], n=3, max_per={"category": 1}, explain=site.recommend_item_ids(anchors=["elm-tent"], n=2)
    )
    assert [trace.dropped_by for trace in capped.explain] == [None, "max_per"]
    for recent_id in ("elm-tent", "elm-whisk", "birch-camera"):  # these results stay short after the fallback passes
        request = {"recent": [recent_id], "max_per": {"category": 2}, "n": 50}
        traces = site.get_result(explain=site.recommend_item_ids(recent=[recent_id], n=60), **request).explain
        assert {trace.dropped_by for trace in traces if (trace.rank or 0) < 50} == {None, "max_per"}
    for list_request in LIST_REQUESTS:
        (trace,) = site.get_result(
            explain=site.recommend_item_ids(**BUYER, **list_request)[1:2], **BUYER, **list_request
        ).explain
        assert trace.position == 1, list_request
