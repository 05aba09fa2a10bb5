"""Every request option, through the code that Kafka and HTTP share, on a real Redis."""

import pytest
from harness import T0, parse_request
from live_site import InProcessSite

from swingstream.batch.readers.events import read_events
from swingstream.batch.readers.items import read_items
from swingstream.models.catalogue.tokenizer import tokenize_text
from swingstream.models.ranking.ranker import CandidateBudget
from swingstream.streams.registry import ModelRegistry
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import encode_table
from swingstream.streams.serving.diagnostics import trace_request
from swingstream.streams.state.histories.writer import HistoryWriter
from swingstream.streams.state.items.catalogue_writer import update_items


@pytest.fixture(autouse=True)
def disable_index_lag(monkeypatch):
    monkeypatch.setattr("swingstream.streams.state.online_store.INDEX_REFRESH_SECONDS", 0)


@pytest.fixture
def site(site, request):
    """Yield the site, and check that the same model is still active after the test."""
    yield site
    assert site.get_result().model.startswith(request.node.callspec.params["site"])


def test_results_follow_visitor_through_login_purchase_and_sell_out(site, shop):
    categories = {item["item_id"]: item["category"] for item in shop.items}
    home = site.get_result(session_id="visit")
    assert len(home.items) == 20 and {item.channel for item in home.items} == {"trending"}

    site.add_click("elm-tent")
    site.add_click("elm-sleeping-bag")
    after_views = site.recommend_item_ids(session_id="visit", n=10)
    assert {categories[item] for item in after_views} == {"camping"} and not {"elm-tent", "elm-sleeping-bag"} & set(
        after_views
    )
    product_page = site.get_result(session_id="visit", anchors=["elm-camera"], n=5).items
    assert {(categories[item.item_id], item.trigger) for item in product_page} == {("photography", "elm-camera")}

    # Logging in changes nothing that the visitor sees.
    assert site.recommend_item_ids(user_id="ann", session_id="visit", n=10) == after_views
    site.add_click("elm-sleeping-bag", "ann", event_type="cart")
    cart = site.recommend_item_ids(
        user_id="ann", session_id="visit", anchors=["elm-sleeping-bag"], filter={"price": {"lte": 40}}, n=5
    )
    prices = {item["item_id"]: item["price"] for item in shop.items}
    assert len(cart) == 5 and all(prices[item] <= 40 for item in cart)
    site.add_click("elm-sleeping-bag", "ann", event_type="purchase")

    def get_repeated_items(allowed):
        return {"elm-tent", "elm-sleeping-bag"} & set(
            site.recommend_item_ids(user_id="ann", session_id="visit", allow_seen=allowed, n=200)
        )

    assert [get_repeated_items(allowed) for allowed in (False, ["click"], ["purchase"])] == [
        set(),
        {"elm-tent"},
        {"elm-sleeping-bag"},
    ]
    assert get_repeated_items(True) == {"elm-tent", "elm-sleeping-bag"}
    assert "elm-sleeping-bag" not in site.recommend_item_ids(
        session_id="visit", n=500
    )  # the session id alone resolves to the user's purchase

    search_ids = site.recommend_item_ids(user_id="ann", session_id="visit", query="sleeping mat", n=12)
    assert all("sleeping-mat" in item for item in search_ids[:8]) and all(
        "sleeping-bag" in item for item in search_ids[8:]
    )
    site.upsert_items({"item_id": search_ids[0], "available": False})
    for request in (
        {},
        {"query": "mat"},
        {"anchors": ["elm-tent"]},
        {"candidates": search_ids},
        {"allow_seen": True},
        {"exclude": after_views},
    ):
        assert search_ids[0] not in site.recommend_item_ids(user_id="ann", session_id="visit", n=1000, **request)
    assert search_ids[0] not in dict(site.recommender.items.read_similar_items("elm-sleeping-bag", 200))
    site.upsert_items({"item_id": search_ids[0], "available": True})
    assert search_ids[0] in site.recommend_item_ids(query="mat")


def test_paging_covers_catalogue_without_duplicates(site, shop):
    served_ids = []
    while page := site.recommend_item_ids(recent=["elm-tent"], exclude=served_ids, n=50):
        served_ids += page
    assert sorted([*served_ids, "elm-tent"]) == sorted(item["item_id"] for item in shop.items)


def test_recent_items_count_once_before_and_after_ingestion(site):
    before_ingestion = site.get_result(session_id="visit", recent=["elm-kettle"], n=5).items
    assert {item.trigger for item in before_ingestion} == {"elm-kettle"}
    site.add_click("elm-kettle")
    assert site.get_result(session_id="visit", recent=["elm-kettle"]).items == site.get_result(session_id="visit").items


def test_caller_candidates_are_reranked_or_merged(site):
    candidates = ["elm-whisk", "never-heard-of", "elm-lantern", "elm-sleeping-bag"]
    reordered = site.recommend_item_ids(recent=["elm-tent"], candidates=candidates, only_candidates=True)
    assert sorted(reordered) == sorted(candidates) and reordered.index("elm-sleeping-bag") < reordered.index(
        "elm-whisk"
    )
    mixed = site.recommend_item_ids(query="helmet", candidates=candidates)
    assert set(candidates) < set(mixed) and sum("helmet" in item for item in mixed) == 8 == len(mixed) - 4


def test_max_per_caps_attribute_and_fills_list(site, shop):
    items = {item["item_id"]: item for item in shop.items}
    served_items = [
        items[item_id]
        for item_id in site.recommend_item_ids(recent=["elm-tent"], max_per={"category": 2, "brand": 3}, n=16)
    ]
    assert len(served_items) == 16
    assert (
        max(
            sum(other[name] == item[name] for other in served_items) - cap
            for item in served_items
            for name, cap in (("category", 2), ("brand", 3))
        )
        <= 0
    )


def test_request_selects_model(site):
    assert site.get_result(model="recall").model == "recall"
    assert "there is no model '../x'" in site.get_result(model="../x").error


def test_items_report_channel_and_trigger(new_state):
    items = [{"item_id": name, "category": "c"} for name in ("a", "sibling")] + [{"item_id": "worded", "title": "word"}]
    events = [
        Event(item, T0 + 20 * index + step, f"u{index}")
        for index in range(2)
        for step, item in enumerate(["a", *[f"{index}-{number}" for number in range(11)], "far"])
    ]
    site = InProcessSite(new_state(), items, [*events, Event("lonely", T0, "other")])
    site.add_click("a")
    sources = {
        item.item_id: (item.channel, item.trigger)
        for item in site.get_result(session_id="visit", candidates=["own"], allow_seen=True, n=99).items
    }
    assert [sources[item] for item in ("far", "0-0", "lonely", "own", "sibling")] == [
        ("swing", "a"),
        ("coclick", "a"),
        ("trending", None),
        ("candidates", None),
        ("category", "a"),
    ]
    site.ingest_events(
        [Event(f"busy{index}", site.now, f"busy{index}-{number}") for index in range(10) for number in range(3)]
    )
    site.add_click("lonely", session="second")
    second_items = site.get_result(session_id="second", allow_seen=True, n=99).items
    assert [(item.channel, item.trigger) for item in second_items if item.item_id == "lonely"] == [("seen", "lonely")]
    assert site.get_result(query="word").items[0].channel == "text"


def test_event_types_weight_triggers(new_state):
    events = [Event(item, T0 + step, user) for user in "ab" for step, item in enumerate((user, f"after-{user}"))]
    events += [Event("a", T0 + 5, "me", type="purchase"), Event("b", T0 + 6, "me")]
    assert InProcessSite(new_state(), events=events).recommend_item_ids(user_id="me")[0] == "after-a"
    assert (
        InProcessSite(new_state(type_weight={"purchase": 0.1}), events=events).recommend_item_ids(user_id="me")[0]
        == "after-b"
    )


def test_short_list_is_expanded_from_top_items(new_state, monkeypatch):
    monkeypatch.setattr(
        "swingstream.models.signals.indexes.MAX_ITEMS_PER_TERM", 1
    )  # simulates a catalogue far larger than the index depth
    monkeypatch.setattr("swingstream.streams.state.items.online_catalogue.POOL_SIZE_PER_RANK", 1)
    items = [{"item_id": name, "colour": "red"} for name in "bcd"] + [{"item_id": "hit", "colour": "red"}]
    events = [Event(item, T0 + step, pair) for pair in ("ab", "bc", "cd") for step, item in enumerate(pair)]
    site = InProcessSite(new_state(), items, events + [Event("hit", T0 + 9, f"u{index}") for index in range(5)])
    served_items = site.get_result(anchors=["a"], filter={"colour": "red"}).items
    assert {item.item_id: item.trigger for item in served_items}.items() >= {"b": "a", "c": "b", "d": "c"}.items()


def test_query_filters_triggers_when_configured(new_state, shop):
    site = InProcessSite(new_state(query_filters="triggers"), shop.items, shop.events)
    served_items = site.get_result(recent=["elm-tent", "elm-camera"], query="tent", n=30).items
    assert {item.trigger for item in served_items} == {"elm-tent", None} and any(
        "tent" not in item.item_id for item in served_items
    )


def test_search_matches_chinese_titles(new_state):
    titles = {"1": "红色连衣裙", "2": "蓝色连衣裙夏季", "3": "红色运动鞋", "4": "牛仔裤"}
    site = InProcessSite(new_state(), [{"item_id": item, "title": title} for item, title in titles.items()])
    assert site.recommend_item_ids(query="红色连衣裙") == ["1", "2", "3"]
    assert (
        site.recommend_item_ids(query="裤"),
        site.recommend_item_ids(query="帽子"),
        site.recommend_item_ids(query="?!"),
    ) == (["4"], [], [])


def test_search_is_personalised_on_online_retail(new_state, data):
    state = new_state()
    updates = read_items(data / "online-retail/items.parquet", state.settings)
    titles = {update.external_id: update.fields.get("title", "") for update in updates}
    update_items(state, updates)
    for table in read_events(data / "online-retail/events.parquet", state.settings):
        HistoryWriter(state).add_events(encode_table(table.slice(len(table) - 20_000)))
    site = InProcessSite(state)
    first_page = site.recommend_item_ids(session_id="s", query="teacup", n=3)
    assert len(first_page) == 3 and all("teacup" in tokenize_text(titles[item]) for item in first_page)
    # A later page follows the clicks on earlier ones.
    pages = [
        site.recommend_item_ids(query="bag", recent=[item], exclude=first_page, n=5) for item in ("20725", "85099B")
    ]
    assert sum("LUNCH" in titles[item] for item in pages[0]) > sum("LUNCH" in titles[item] for item in pages[1])
    assert sum("JUMBO" in titles[item] for item in pages[1]) >= 3


@pytest.mark.parametrize("event_type", ["not_interested", "dislike", "remove_from_cart"])
def test_negative_events_do_not_promote_item(new_state, event_type):
    events = [
        Event(item, T0 + index, f"u{index}", type=event_type) for index in range(100) for item in ("rejected", "liked")
    ]
    site = InProcessSite(new_state(), [{"item_id": "rejected"}], [*events, Event("liked", T0, "fan")])
    assert (
        site.recommend_item_ids() == ["liked", "rejected"]
        and site.recommender.items.read_similar_items("liked", 5) == []
    )


def test_disliked_item_is_hidden_from_visitor_in_every_request(site):
    site.add_click("elm-tent", "ann")
    site.add_click("elm-sleeping-bag", "ann", event_type="dislike")
    site.add_click("elm-lantern", "ann", event_type="remove_from_cart")
    for request in ({}, {"allow_seen": True}, {"candidates": ["elm-sleeping-bag"]}, {"query": "elm"}):
        item_ids = site.recommend_item_ids(user_id="ann", n=1000, **request)
        assert "elm-sleeping-bag" not in item_ids and "elm-lantern" in item_ids
    assert {item.trigger for item in site.get_result(user_id="ann").items} <= {"elm-tent", None}
    assert "elm-sleeping-bag" in site.recommend_item_ids(user_id="bob", recent=["elm-tent"])


def test_last_recent_item_is_strongest_trigger(new_state):
    events = [Event(item, T0 + step, user) for user in "ab" for step, item in enumerate((user, f"after-{user}"))]
    site = InProcessSite(new_state(), events=events)
    assert [site.recommend_item_ids(recent=list(recent))[0] for recent in ("aba", "bab", "ab")] == [
        "after-a",
        "after-b",
        "after-b",
    ]


def test_search_ranks_by_matching_word_count(site, shop):
    query_words = {"willow", "sleeping", "bag", "coffee", "elm"}
    titles = {item["item_id"]: item["title"] for item in shop.items}
    item_ids = site.recommend_item_ids(recent=["alder-espresso-machine"], query=" ".join(query_words), n=150)
    match_counts = [len(query_words.intersection(tokenize_text(titles[item]))) for item in item_ids]
    assert match_counts == sorted(match_counts, reverse=True) and set(match_counts) == {1, 2, 3}


def test_embedding_match_trigger_is_most_attended_behaviour(new_state, shop, trained):
    site = InProcessSite(new_state(), shop.items)  # without clicks, only the embedding channel recalls items
    ModelRegistry(site.state.settings.dir).publish_model(*trained)
    site.recommender.models.reload_active_model()
    site.add_click("elm-tent", event_type="purchase")  # the trigger with the highest weight
    site.add_click("elm-camera")
    behaviours = trace_request(site.recommender, parse_request(b'{"session_id": "visit"}'), 5)["behaviours"]
    attended = max(behaviours, key=lambda behaviour: behaviour[1])[0]
    served_items = site.get_result(session_id="visit", n=40).items
    assert {item.trigger for item in served_items if item.channel == "match"} == {attended} == {"elm-camera"}


def test_candidate_budget_limits_ranking_except_for_boosts(new_state, shop, trained):
    state = new_state()
    ranker, report = trained
    ModelRegistry(state.settings.dir).publish_model(ranker.copy_with_budget(CandidateBudget(30, None, 0.5)), report)
    site = InProcessSite(state, shop.items, shop.events)
    explained_ids = [item["item_id"] for item in shop.items[:100]]

    def get_max_rank(**fields):
        item_traces = site.get_result(recent=["elm-tent"], explain=explained_ids, **fields).explain
        return max(trace.rank for trace in item_traces if trace.rank is not None)

    assert get_max_rank() < 30 < get_max_rank(n=40) < 60
    assert get_max_rank(boost=[{"where": {"category": "camping"}, "by": 2}]) > 30
    assert ranker.config.shortlist is None


def test_threads_give_same_results_and_drop_unavailable_item(new_state, shop):
    site = InProcessSite(new_state(threads=3), shop.items, shop.events)
    requests = [
        site.parser.parse_request(b'{"recent": ["%b"]}' % item["item_id"].encode()) for item in shop.items[:100]
    ]
    batch_results = site.recommender.recommend_batch(requests)
    assert batch_results == [site.recommender.recommend_batch([request])[0] for request in requests]
    unavailable_id = batch_results[0].items[0].item_id
    site.upsert_items({"item_id": unavailable_id, "available": False})
    assert unavailable_id not in {
        item.item_id for result in site.recommender.recommend_batch(requests) for item in result.items
    }
