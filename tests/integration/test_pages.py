"""Pages of several lists, attributes in results, and merchandisers' rules."""

import time

import pytest
from harness import parse_request
from live_site import InProcessSite

from swingstream.models.core.clock import HOUR_MS, MINUTE_MS, get_wall_clock_ms
from swingstream.models.errors import UserError
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.experiments import build_revision
from swingstream.streams.state import online_store
from swingstream.streams.state.scenarios import save_revision
from swingstream.streams.state.suspicious_items import find_suspicious_items


def get_item_ids(result):
    return [item.item_id for item in result.items]


def test_page_lists_no_product_twice_and_reads_the_history_once(site, shop, monkeypatch):
    site.upsert_items(
        *({"item_id": item["item_id"], "item_group_id": item["title"].split(" ", 1)[1]} for item in shop.items)
    )
    arms = {"a": {"share": 0.5}, "b": {"share": 0.5}}
    save_revision(site.state, "box", lambda current: build_revision("box", {"n": 4, "arms": arms}, current, 1))
    site.add_click("elm-lantern")
    outer = {"session_id": "visit", "n": 6, "filter": {"price": {"lte": 100}}, "fields": ["Price", "item_group_id"]}
    lists = [{"anchors": ["elm-tent"]}, {"scenario": "box"}, {"scenario": "none"}, {"filter": {"brand": "Elm"}, "n": 3}]
    expected_first_list = site.get_result(**outer | lists[0])
    reads = []
    read_histories = online_store.read_query_histories
    monkeypatch.setattr(online_store, "read_query_histories", lambda *args: reads.append(1) or read_histories(*args))
    page = site.get_result(**outer, request_id="page", lists=lists)

    assert len(reads) == 1 and page.error is None and page.items is None
    assert [result.request_id for result in page.lists] == [f"page-{index}" for index in range(4)]
    first, second, failed, last = page.lists
    assert first.items == expected_first_list.items and second.arm in arms and "no scenario" in failed.error
    attributes = [item.attributes for result in (first, second, last) for item in result.items]
    groups = {fields["item_group_id"] for fields in attributes}
    assert len(groups) == len(attributes) == 15 and "Lantern" not in groups
    assert max(fields["Price"] for fields in attributes) <= 100 and all("elm-" in item for item in get_item_ids(last))


@pytest.mark.parametrize(
    ("request_json", "message"),
    [
        ('{"lists": [{}, {"user_id": "u"}]}', r"lists\[1\]: user_id belongs to the whole page"),
        ('{"lists": [{"request_id": 1}, {"request_id": 1}]}', "same request_id"),
        ('{"filter": {"$or": []}}', "at least one filter"),
        ('{"filter": {"item_id": {"gt": 1}}}', "opaque"),
        ('{"filter": {"a": {"eq": {"ancor": "a"}}}}', "anchor"),
        ('{"boost": [{"field": "margin"}]}', "either power or half_life"),
        ('{"boost": [{"field": "published", "half_life": "0h"}]}', "half_life must be"),
    ],
)
def test_invalid_page_or_rule_names_the_cause(request_json, message):
    with pytest.raises(UserError, match=message):
        parse_request(request_json.encode())


def test_fields_follow_updates_and_leave_out_what_is_missing_or_huge(site):
    request = {"candidates": ["elm-tent", "unknown"], "only_candidates": True, "fields": ["title", "text", "colour"]}
    assert site.get_result(**request).warnings == ["fields: no item has 'text'", "fields: no item has 'colour'"]
    site.upsert_items({"item_id": "elm-tent", "title": 'Zelt "Größe" 2', "text": "x" * 20_000})
    attributes = {item.item_id: item.attributes for item in site.get_result(**request).items}
    assert attributes == {"elm-tent": {"title": 'Zelt "Größe" 2'}, "unknown": {}}


def test_filters_match_exactly_the_items_that_meet_them(site, shop):
    items = {item["item_id"]: item for item in shop.items}
    site.upsert_items({"item_id": "elm-apron", "badge": "new"}, {"item_id": "elm-camera", "badge": ""})
    anchor = items["elm-lantern"]
    cases = [
        ({"badge": {"exists": True}}, lambda item: item["item_id"] == "elm-apron"),
        ({"item_id": ["elm-tent", "none"]}, lambda item: item["item_id"] == "elm-tent"),
        (
            {"brand": {"anchor": "brand"}, "price": {"gt": {"anchor": "price"}}},
            lambda item: item["brand"] == "Elm" and item["price"] > anchor["price"],
        ),
        ({"brand": {"anchor": "maker"}}, lambda item: False),
        (
            {
                "badge": {"exists": False},
                "$or": [{"brand": "Elm", "price": {"lt": 25}}, {"$or": [{"item_id": "alder-tent"}]}],
            },
            lambda item: (
                item["item_id"] != "elm-apron"
                and ((item["brand"] == "Elm" and item["price"] < 25) or item["item_id"] == "alder-tent")
            ),
        ),
    ]
    for item_filter, is_match in cases:
        expected_ids = {item_id for item_id, item in items.items() if is_match(item)} - {"elm-lantern"}
        assert set(site.recommend_item_ids(anchors=["elm-lantern"], filter=item_filter, n=100)) == expected_ids
    assert "no anchors" in site.get_result(filter=cases[2][0]).warnings[0]


def test_boost_recalls_its_items_on_every_product_page(site, shop):
    boosted_ids = {item["item_id"] for item in shop.items if item["category"] == shop.items[-1]["category"]}
    boost = [{"where": {"category": shop.items[-1]["category"]}, "by": 100}]
    pages = [site.recommend_item_ids(anchors=[item["item_id"]], boost=boost) for item in shop.items[:200:5]]
    assert all(boosted_ids.intersection(page) for page in pages)


def test_boosts_by_number_and_age_are_applied_and_explained(new_state):
    now = get_wall_clock_ms()
    items = [
        {"item_id": "a", "margin": 1, "published": now},
        {"item_id": "b", "margin": 10_000, "published": now - 24 * HOUR_MS},
        {"item_id": "c"},
    ]
    site = InProcessSite(new_state(), items)
    request = {"candidates": ["a", "b", "c"], "only_candidates": True, "explain": True}
    plain_scores = {item.item_id: item.score for item in site.get_result(**request).items}

    def compute_factors(boost):
        result = site.get_result(**request, boost=[boost])
        return [next(item.score for item in result.items if item.item_id == key) / plain_scores[key] for key in "abc"]

    assert compute_factors({"field": "margin", "power": 0.5}) == pytest.approx([1, 100, 10], rel=0.02)
    assert compute_factors({"field": "published", "half_life": "12h"}) == pytest.approx([1, 0.25, 0.5], rel=0.02)
    assert compute_factors({"where": {"item_id": "c"}, "by": 3}) == pytest.approx([1, 1, 3], rel=0.02)
    result = site.get_result(
        **request, boost=[{"field": "margin", "power": 0.5}], pin=[{"item_id": "a", "position": 0}]
    )
    assert [explanation.item_id for explanation in result.explain] == get_item_ids(result) == ["a", "b", "c"]
    assert result.explain[1].sentence == (
        'b is at position 1; candidates recalled it; the boost {"field": "margin"} multiplied its odds by 100; '
        "the rule pin moved it from position 0 to 1."
    )


def test_traffic_from_sessions_that_touch_nothing_else_is_suspicious(new_state):
    now = int(time.time() * 1000)
    events = [Event("pushed", now - index, None, f"fake-{index}") for index in range(60)]
    events += [Event(item, now - index, None, f"real-{index}") for index in range(60) for item in ("hit", f"i{index}")]
    events += [Event("landing", now - index * MINUTE_MS // 2, None, f"bounce-{index}") for index in range(2000)]
    site = InProcessSite(new_state(), events=events)
    assert find_suspicious_items(site.state) == [{"item_id": "pushed", "visitors": 60, "isolated_share": 1}]
