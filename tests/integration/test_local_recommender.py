import pandas as pd
import polars as pl
import pytest
from live_site import InProcessSite

from swingstream.batch import LocalRecommender, local_recommender
from swingstream.batch.swing import swing
from swingstream.streams.registry import ModelRegistry
from swingstream.streams.schema.tables import to_event_table


def test_data_frames_give_the_results_of_the_running_system(shop, trained, new_state, monkeypatch):
    monkeypatch.setattr(local_recommender, "train_model", lambda *_: trained)  # the shop's model, trained once per run
    events, state = to_event_table(shop.events), new_state()
    ModelRegistry(state.settings.dir).publish_model(*trained)
    site = InProcessSite(state, shop.items, shop.events)
    requests = [
        {"user_id": "shopper-1", "fields": ["title"]},
        {"query": "elm te", "filter": {"price": {"gt": 130}}},
        {
            "lists": [{"anchors": ["elm-tent"], "strategy": "together"}, {"recent": ["elm-tent"], "explain": True}],
            "n": 5,
        },
    ]
    for event_frame, item_frame in (
        (events.to_pandas().iloc[::-1], pd.DataFrame(shop.items)),
        (pl.from_arrow(events).with_columns(pl.col("item_id").cast(pl.Categorical)), pl.DataFrame(shop.items)),
        (events, shop.items),
    ):
        recommender = LocalRecommender().fit(event_frame, item_frame)
        for request in requests:
            request |= {"timestamp": shop.events[-1].timestamp + 3_600_000}
            results = recommender.recommend(**request), site.get_result(**request)
            local_items, served_items = (
                [(item.item_id, item.attributes) for part in result.lists or [result] for item in part.items]
                for result in results
            )
            assert local_items == served_items != []
    vectors = recommender.get_item_vectors()
    assert len(vectors) == len(trained.ranker.vocabulary.items) and "elm-tent" in vectors["item_id"].to_pylist()
    assert sum(value**2 for value in vectors["vector"][0].as_py()) == pytest.approx(1, abs=1e-3)


def test_small_log_is_served_in_recall_order():
    users, items = ["ann", "ann", "bob", "bob"], ["tent", "stove", "tent", "stove"]
    recommender = LocalRecommender(column={"item_id": "sku"})
    with pytest.raises(ValueError, match="call fit first"):
        recommender.recommend()
    result = recommender.fit(pd.DataFrame({"user_id": users, "sku": items})).recommend(recent=["tent"])
    assert (result.model, [item.item_id for item in result.items]) == ("recall", ["stove"])
    assert recommender.get_swing_pairs().sort_by("item_id") == swing(users, items).sort_by("item_id")
    with pytest.raises(ValueError, match="unknown field `size`"):
        recommender.recommend(size=3)
