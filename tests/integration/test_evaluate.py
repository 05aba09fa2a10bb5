import numpy as np
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from swingstream.batch.dataset import Dataset
from swingstream.batch.evaluation.evaluate import EvaluationConfig, run_evaluation
from swingstream.batch.evaluation.report import build_tables, write_html
from swingstream.batch.evaluation.split import split_by_time
from swingstream.batch.training.plan import InsufficientDataError
from swingstream.batch.training.replay_examples import ReplayExamples
from swingstream.batch.training.train import train_model
from swingstream.models.catalogue.entry import ItemUpdate
from swingstream.models.core.clock import HOUR_MS
from swingstream.models.core.hashing import hash_item_id
from swingstream.models.errors import UserError
from swingstream.models.executor.pipeline import Pipeline
from swingstream.streams.config import Settings
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import to_event_table


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr("swingstream.models.training.ranking.MIN_STEPS", 200)
    monkeypatch.setattr("swingstream.models.training.ranking.MAX_EPOCHS", 1)
    monkeypatch.setattr("swingstream.models.training.retrieval.MAX_EPOCHS", 2)


def evaluate_events(events, start, updates=(), settings=None, **config):
    split = split_by_time([to_event_table(events)], updates, str(start), None, None)
    return run_evaluation(*split, settings or Settings(), EvaluationConfig(**{"compare_refresh": False} | config))


def test_dmr_outperforms_recall_order_on_simulated_shop(trained):
    assert trained.report["mrr"]["new"] > 1.1 * trained.report["mrr"]["recall"]


@pytest.mark.parametrize("interval", [120_000, None])
def test_changing_later_events_changes_no_earlier_prediction(shop, shop_dataset, tmp_path, interval):
    events = shop.events[:4000]
    start, changed_from = events[3400].timestamp, events[3700].timestamp
    changed_events = [
        replace(event, item_id=events[index].item_id) if event.timestamp >= changed_from else event
        for index, event in enumerate(events[::-1])
    ][::-1]
    predictions = []
    for log in (events, changed_events):
        evaluate_events(log, start, shop_dataset.updates, interval=interval, predictions=tmp_path / "lists.parquet")
        predictions.append(pq.read_table(tmp_path / "lists.parquet").to_pylist())
    positions, unchanged_count = {}, 0
    for event in events:
        position = positions[event.session_id] = positions.get(event.session_id, -1) + 1
        if position and start <= event.timestamp <= changed_from:  # includes the first changed click's example
            assert (predictions[0][unchanged_count]["session_id"], predictions[0][unchanged_count]["position"]) == (
                event.session_id,
                position,
            )
            unchanged_count += 1
    assert (
        unchanged_count > 200
        and predictions[0][:unchanged_count] == predictions[1][:unchanged_count]
        and predictions[0][unchanged_count:] != predictions[1][unchanged_count:]
    )


def test_example_sampling_is_not_biased_towards_busy_hours(shop, tmp_path):
    events = shop.events[:3400]
    start = events[-1].timestamp + HOUR_MS
    for index in range(400):
        for kind, interval in (("quiet", index), ("busy", 400 + index // 8)):
            events += [
                Event(events[index + step].item_id, start + 120_000 * interval + step, None, f"{kind}{index}")
                for step in (0, 1)
            ]
    evaluate_events(events, start, max_cases=200, predictions=tmp_path / "lists.parquet")
    sessions = pq.read_table(tmp_path / "lists.parquet")["session_id"].to_pylist()
    assert len(sessions) == 200 and np.mean(
        [session_id.startswith("busy") for session_id in sessions]
    ) == pytest.approx(0.5, abs=0.1)


def test_training_on_random_events_shows_no_label_leakage():
    """A feature that had seen its label would make the validation loss far lower than chance."""
    rng = np.random.default_rng(0)
    events = [
        Event(f"i{rng.integers(150)}", 1_600_000_000_000 + 5000 * index, None, f"s{index // 5}")
        for index in range(6000)
    ]
    report = evaluate_events(events, events[5000].timestamp, allow_seen=True)
    assert report["training"]["validation_loss"] > np.log(150) - 0.15
    assert report["methods"]["dmr"]["hr"]["value"] == pytest.approx(100 * 20 / 150, abs=4)


def test_one_model_ranks_alike_in_evaluation_and_with_recent(site, shop, shop_dataset, trained):
    now, recent = shop.events[-1].timestamp + HOUR_MS, ["elm-lantern", "elm-tent", "elm-tent"]
    clicks = [Event(item, now + index, None, "visit") for index, item in enumerate([*recent, "next"])]
    dataset = Dataset.from_tables([to_event_table(shop.events + clicks)], shop_dataset.updates)
    store = dataset.build_store(dataset.build_interaction_index(Settings()))
    examples = ReplayExamples.from_clicks(dataset, np.array([len(dataset.times) - 1]))
    (batch,) = examples.replay_batches(store, np.array([0]), None, now, 20, True)
    request = {"recent": recent, "timestamp": now + 3, "allow_seen": True}
    served = site.get_result(**request)
    ranker = None if served.model == "recall" else trained.ranker
    (ranking,) = Pipeline(store, Settings()).recommend_batch(batch.queries, ranker)
    assert [hash_item_id(item.item_id) for item in served.items] == ranking["item"].tolist()
    assert [item.score for item in served.items] == pytest.approx(ranking["score"].tolist(), abs=1e-3)
    site.ingest_events(clicks[:-1])
    assert site.get_result(**request, session_id="visit").items == site.get_result(**request).items


def test_scenarios_are_replayed_with_their_rules(shop, shop_dataset, trained, monkeypatch):
    monkeypatch.setattr("swingstream.batch.evaluation.evaluate.train_model", lambda *_: trained)
    arms = {"all": {"share": 0.5}, "cheap": {"share": 0.5, "filter": {"price": {"lte": 30}}}}
    scenarios = {"home": {"arms": arms}, "upsell": {"n": 4, "filter": {"price": {"gt": {"anchor": "price"}}}}}
    report = evaluate_events(shop.events, shop.events[-300].timestamp, shop_dataset.updates, scenarios=scenarios)
    plain, unchanged, cheap, upsell = report["scenarios"]
    assert plain["hr"] == unchanged["hr"] == report["methods"]["dmr"]["hr"]
    assert cheap["hr"]["value"] < plain["hr"]["value"] and cheap["coverage"] < plain["coverage"]
    assert cheap["mean_price"] <= 30 < plain["mean_price"] < upsell["mean_price"] and 0 < upsell["mean_length"] <= 4
    assert "home / cheap" in [row[0] for table in build_tables(report) for row in table.rows]


def test_model_learns_that_shown_items_are_clicked_less():
    # Simulated: a visitor's second list repeats three items, and only its new ones are clicked.
    rng, events = np.random.default_rng(0), []
    for index in range(600):
        item_ids = rng.choice(60, 7, replace=False)
        for step, shown_ids in enumerate((item_ids[:5], item_ids[2:])):
            time = 1_600_000_000_000 + 10_000 * index + 1000 * step
            events += [
                Event(f"i{item_id}", time, None, f"s{index}", "impression", None, f"r{index}-{step}")
                for item_id in rng.permutation(shown_ids)
            ]
        events += [
            Event(f"i{item_id}", time + 500, None, f"s{index}", request_id=f"r{index}-1") for item_id in item_ids[5:]
        ]
    assert evaluate_events(events, events[-1500].timestamp)["impressions"]["auc"]["value"] > 0.65  # the best is 0.69


def test_report_compares_live_hourly_and_daily_refresh(tmp_path):
    # Simulated news site: the set of stories changes every half hour.
    rng = np.random.default_rng(0)
    events = [
        Event(f"story{index // 180}-{rng.integers(12)}", 1_600_000_000_000 + 10_000 * index, None, f"s{index // 3}")
        for index in range(5400)
    ]
    report = evaluate_events(events, events[4320].timestamp, compare_refresh=True)
    hit_rates = {name: report["refresh"][name]["dmr"]["hr"]["value"] for name in ("live", "hourly", "daily")}
    assert hit_rates["live"] > 50 and max(hit_rates["hourly"], hit_rates["daily"]) < 10
    assert (
        evaluate_events(events, events[4320].timestamp, interval=HOUR_MS // 6)["methods"]["blend"]["hr"]["value"]
        < report["methods"]["blend"]["hr"]["value"]
    )
    write_html(report, "<b>log</b>", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") == 3 and "&lt;b&gt;log" in page


@pytest.mark.parametrize("labelled_by", ["column", "request_id"])
def test_model_learns_configured_features_from_impressions(labelled_by):
    # Simulated: phones pick the cheapest of five, and desktops the most expensive.
    rng, events = np.random.default_rng(0), []
    for index in range(2500):
        time, device, prices = (
            1_600_000_000_000 + 1000 * index,
            str(rng.choice(["phone", "desktop"])),
            rng.permutation(5).tolist(),
        )
        for position, price in enumerate(prices):
            item, clicked = f"i{rng.integers(40)}-{position}", price == (0 if device == "phone" else 4)
            context = {"device": device, "price": 10.5 + 20 * price} | (
                {"click": int(clicked)} if labelled_by == "column" else {}
            )
            events.append(Event(item, time, None, f"s{index // 2}", "impression", None, f"r{index}", context))
            events += [Event(item, time, None, f"s{index // 2}", request_id=f"r{index}")] * clicked
    start = 1_600_000_000_000 + 2_100_000
    assert (
        evaluate_events(events, start, settings=Settings(context_feature=("device",), item_feature=("price",)))[
            "impressions"
        ]["auc"]["value"]
        > 0.97
    )
    # The click has the same timestamp as its impression, and must not leak into the features.
    assert evaluate_events(events, start)["impressions"]["auc"]["value"] == pytest.approx(0.5, abs=0.05)


def test_report_covers_product_pages_never_clicked_items_and_event_types(tmp_path):
    # Simulated: an order has three of a range's six items, and the last range is launched for the test.
    rng, events = np.random.default_rng(0), []
    for index in range(1500):
        range_number = 20 if index >= 1480 else rng.integers(20)
        items = [f"range{range_number}-{item_number}" for item_number in rng.choice(6, 3, replace=False)]
        order_time = 1_600_000_000_000 + HOUR_MS * index // 10
        events += [Event(item, order_time + 1, None, f"s{index}", "purchase") for item in items]
    updates = [
        ItemUpdate(f"range{range_number}-{index}", [0], {"title": f"range{range_number} thing{index}"})
        for range_number in range(21)
        for index in range(6)
    ]
    report = evaluate_events(events, events[3 * 1300].timestamp, updates)
    assert {name: part["cases"] for name, part in report["parts"].items()} == {
        "never-clicked items": 40,
        "type purchase": 400,
    }
    pages = report["product_pages"]
    assert (pages["orders"], pages["pages"]) == (200, 120) and set(report["training"]["tasks"]) == {
        "next",
        "anchors",
        "together",
    }
    assert pages["methods"]["dmr"]["precision"]["value"] > 16  # the maximum is 20: two relevant items out of ten
    write_html(report, "log", tmp_path / "report.html")
    assert all(title in (tmp_path / "report.html").read_text() for title in ("Product pages", "never-clicked items"))


def test_training_errors_name_missing_data_or_feature(shop_dataset):
    with pytest.raises(InsufficientDataError, match="needs 200"):
        train_model(shop_dataset.filter_events(np.arange(len(shop_dataset.times)) < 100), Settings())
    with pytest.raises(UserError, match="no event or item has the feature 'colour'"):
        train_model(shop_dataset, Settings(item_feature=("colour",)))
