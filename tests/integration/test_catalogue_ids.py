"""Search, variants' aliases, the catalogue-only mode and listing, on a real Redis."""

from pathlib import Path

import pytest
from harness import T0
from live_site import InProcessSite
from state_checks import read_stored_item

from swingstream.batch.readers.events import read_events
from swingstream.batch.readers.items import read_items
from swingstream.models.catalogue.conditions import Conditions
from swingstream.models.catalogue.entry import CATALOGUE_ONLY_ID
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import to_events
from swingstream.streams.state.items import listing
from swingstream.streams.state.items.catalogue_writer import update_items
from swingstream.streams.state.lookup import read_stored_items

INPUTS_DIRECTORY = Path(__file__).parents[1] / "inputs"


def load_site(state, log_name, *feed_names):
    for name in feed_names:
        updates = read_items(INPUTS_DIRECTORY / name, state.settings)
        update_items(state, [update._replace(version=[0, *update.version[1:]]) for update in updates])
    tables = read_events(INPUTS_DIRECTORY / log_name, state.settings)
    return InProcessSite(state, events=[event for table in tables for event in to_events(table)])


def test_search_folds_letters_skips_stop_words_and_completes_the_last_word(new_state):
    site = load_site(
        new_state(shards=3), "clicks.csv", "search-letters.csv", "search-stop-words.csv", "search-prefix.csv"
    )
    site.upsert_items(*({"item_id": title, "title": title} for title in ("Back brace", "Vitamin A", "Vitamin D")))
    expected_results = {
        "kirmizi": ["dotless-i"],
        "lozko": ["stroke-l"],
        "rod": ["stroke-o"],
        "den": ["stroke-d"],
        "leash for dogs": ["leash"],
        "for the": [],
        "backp": ["backpack"],
        "backp ": [],
        "backp leash": ["leash"],
        "back": ["Back brace", "backpack"],
        "vitamin a": ["Vitamin A", "Vitamin D"],
    }
    results = {query: site.recommend_item_ids(query=query) for query in expected_results}
    assert results == expected_results


def test_parent_id_has_its_variants_attributes_and_availability(new_state):
    site = load_site(new_state(), "variants-parent-clicks.csv", "variants-feed.csv")
    assert site.recommend_item_ids(recent=["sock"]) == []
    site.upsert_items({"item_id": "boot-42", "available": True})
    assert site.recommend_item_ids(recent=["sock"], filter={"size": 42}) == ["boot"]
    assert site.recommend_item_ids(recent=["sock"], filter={"size": 41}) == []
    assert read_stored_item(site.state, "sock").attributes["size"] in (["S", "M"], ["M", "S"])
    site.upsert_items({"item_id": "boot-42", "item_group_id": "other"})
    assert "boot" not in site.recommend_item_ids(recent=["sock"])


def test_catalogued_parent_follows_its_variants_stock(new_state, tmp_path):
    (tmp_path / "feed.csv").write_text(
        "ID,Name,In stock?,Regular price,Parent\nvest,Vest,1,,\nvest-s,Vest S,0,10,vest\n"
    )
    site = load_site(new_state(), "clicks.csv", tmp_path / "feed.csv")
    for stock, expected_ids in ((0, []), (1, ["vest"]), (0, [])):
        site.upsert_items({"item_id": "vest-s", "in stock?": stock})
        assert site.recommend_item_ids(candidates=["vest"], filter={"available": True, "price": 10}) == expected_ids
        assert read_stored_item(site.state, "vest").available == bool(stock)
    site.upsert_items({"item_id": "vest-s", "regular price": 12})
    assert read_stored_item(site.state, "vest").attributes["price"] == 12


def test_sku_counts_as_its_product(new_state):
    site = load_site(new_state(), "shopify-sku-clicks.csv", "shopify-sold-out.csv")
    jackets = {"RJ-S", "RJ-M", "rain-jacket"}
    assert len(jackets.intersection(site.recommend_item_ids(recent=["CB-1"], filter={"brand": "Elm"}))) == 1
    assert not jackets.intersection(site.recommend_item_ids(recent=["RJ-S"]))
    site.upsert_items({"item_id": "rain-jacket", "status": "archived"})
    assert not jackets.intersection(site.recommend_item_ids(recent=["CB-1"]))


def test_catalogue_only_mode_hides_other_ids_but_not_aliases(new_state):
    events = [Event(item, T0, None, str(session)) for session in range(5) for item in ("tent", "spam", "sock")]
    site = InProcessSite(new_state(), [{"item_id": "tent"}, {"item_id": "sock-s", "item_group_id": "sock"}], events)
    requests = [{"anchors": ["tent"]}, {"strategy": "trending"}, {"candidates": ["spam", "made-up"]}]
    assert all("spam" in site.recommend_item_ids(**request) for request in requests)
    site.upsert_items({"item_id": CATALOGUE_ONLY_ID, "available": False})
    served_ids = {item for request in requests for item in site.recommend_item_ids(**request)}
    assert {"tent", "sock"} <= served_ids <= {"tent", "sock", "sock-s"}
    assert [item for item, _ in site.recommender.items.read_similar_items("tent", 5)] == ["sock"]
    site.upsert_items({"item_id": CATALOGUE_ONLY_ID, "deleted": True})
    assert "spam" in site.recommend_item_ids(anchors=["tent"])


@pytest.mark.parametrize("shards", [1, 5])
def test_pages_list_each_matching_item_once(new_state, shards, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_SIZE", 5)
    items = [{"item_id": index, "size": index % 40, "stock": index % 2} for index in range(300)]
    site = InProcessSite(
        new_state(shards=shards), [*items, {"item_id": CATALOGUE_ONLY_ID}], [Event("clicked", T0, "u")]
    )
    site.upsert_items({"item_id": 0, "deleted": True})
    for item_filter, expected_ids in (
        (None, range(1, 300)),
        ({"size": 7}, range(7, 300, 40)),
        ({"available": True}, range(1, 300, 2)),
    ):
        listed_ids, cursor = [], 0
        while cursor is not None:
            page, cursor = listing.find_catalogue_items(
                site.state, item_filter and Conditions.from_mapping(item_filter), cursor, 7
            )
            listed_ids += [int(item.item_id) for item in read_stored_items(site.state, page)]
        assert sorted(listed_ids) == list(expected_ids)
