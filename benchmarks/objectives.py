"""What each `objective` does for purchases: on Retailrocket's buyers, and in a simulated shop with known rates."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from swingstream.batch import LocalRecommender
from swingstream.batch.evaluation.scenarios import parse_arms, replay_arms
from swingstream.batch.evaluation.split import split_by_time
from swingstream.batch.metrics import compute_ranking_metrics, find_first_click_ranks
from swingstream.batch.readers.events import read_events
from swingstream.batch.training.replay_examples import (
    LIVE_REFRESH_INTERVAL_MS,
    ReplayExamples,
    compute_session_positions,
)
from swingstream.batch.training.train import train_model
from swingstream.models.config import PURCHASE
from swingstream.models.core.hashing import hash_event_type
from swingstream.streams.config import Settings

from .simulated import START_TIME_MS

OBJECTIVES, MODELS = ("click", "purchase", "revenue"), ("dmr", "recall")
CATEGORY_COUNT, CATEGORY_SIZE, SESSION_COUNT, SESSION_LENGTH, LIST_LENGTH = 20, 50, 30_000, 4, 10


def measure_retailrocket(data_directory: Path) -> Iterator[str]:
    """A case is the first interest in an item within a session. Those of items that the session bought are reported."""
    settings = Settings()
    tables = read_events(data_directory / "retailrocket-buyers/events.parquet", settings)
    dataset, test_mask = split_by_time(tables, [], None, None, None)
    test_start, events = int(dataset.times[test_mask].min()), dataset.encoded.events
    ranker = train_model(dataset.filter_events(~test_mask), settings).ranker
    sessions, positions = compute_session_positions(dataset, settings)
    pairs, time_order = events["item"] ^ sessions, np.argsort(dataset.times, kind="stable")
    row_indices = time_order[np.unique(pairs[time_order], return_index=True)[1]]
    examples = ReplayExamples.from_clicks(dataset, row_indices[(test_mask & (positions > 0))[row_indices]])
    row_indices = examples.first_row_indices
    is_bought = np.isin(pairs[row_indices], pairs[events["type"] == hash_event_type(PURCHASE)])
    bodies = {
        f"{model} {objective}": {"objective": objective, "model": "recall" if model == "recall" else None}
        for model in MODELS
        for objective in OBJECTIVES[:2]
    }
    arms, store = (
        parse_arms(bodies, settings, 20, False)[1:],
        dataset.build_store(dataset.build_interaction_index(settings)),
    )
    batches = examples.replay_batches(store, np.arange(len(examples)), LIVE_REFRESH_INTERVAL_MS, test_start, 20, False)
    for arm, result in zip(arms, replay_arms(arms, batches, store, ranker, settings), strict=True):
        ranks = find_first_click_ranks(result.lists.lists(), events["item"][row_indices, None].tolist())
        for name, mask in (("bought", is_bought), ("all", np.ones(len(ranks), bool))):
            hit_rate = compute_ranking_metrics(ranks[mask], sessions[row_indices][mask], 20)["hr"]
            yield f"{arm.scenario}, {mask.sum():,} {name} cases: HR@20 {hit_rate.value:.1f} ± {hit_rate.margin:.1f}"


def measure_simulated_shop() -> Iterator[str]:
    """A session clicks within one category by popularity, and buys each clicked item at that item's own rate."""
    random = np.random.default_rng(0)
    shape = CATEGORY_COUNT, CATEGORY_SIZE
    click_shares = random.dirichlet(np.ones(CATEGORY_SIZE), CATEGORY_COUNT)
    rates, prices = random.beta(1, 12, shape).ravel(), random.lognormal(3.5, 0.8, shape).round(2).ravel()
    categories = random.integers(CATEGORY_COUNT, size=SESSION_COUNT)
    item_ids = np.concatenate(
        [
            category * CATEGORY_SIZE + random.choice(CATEGORY_SIZE, SESSION_LENGTH, False, click_shares[category])
            for category in categories
        ]
    )
    rows = np.append(np.arange(len(item_ids)), np.flatnonzero(random.random(len(item_ids)) < rates[item_ids]))
    is_purchase = np.arange(len(rows)) >= len(item_ids)
    events = {
        "item_id": item_ids[rows],
        "session_id": rows // SESSION_LENGTH,
        "timestamp": START_TIME_MS + 5000 * rows + is_purchase,
        "type": np.where(is_purchase, PURCHASE, "click"),
    }
    catalogue = {
        "item_id": np.arange(len(prices)),
        "price": prices,
        "category": np.arange(len(prices)) // CATEGORY_SIZE,
    }
    recommender = LocalRecommender().fit(pa.table(events), pa.table(catalogue))
    for model in MODELS:
        for objective in OBJECTIVES:
            totals = []
            for seen_id in item_ids[: 1000 * SESSION_LENGTH : SESSION_LENGTH].tolist():
                result = recommender.recommend(recent=[seen_id], n=LIST_LENGTH, model=model, objective=objective)
                listed_ids = np.array([int(item.item_id) for item in result.items or ()])
                clicks = click_shares.ravel()[listed_ids] * (listed_ids // CATEGORY_SIZE == seen_id // CATEGORY_SIZE)
                totals.append([clicks.sum(), clicks @ rates[listed_ids], clicks @ (rates * prices)[listed_ids]])
            click_total, purchase_total, revenue = 100 * np.mean(totals, axis=0)
            yield (
                f"simulated, {model}, {objective}: per 100 next clicks, the list has {click_total:.1f}, "
                f"{purchase_total:.2f} purchases and revenue {revenue:.0f}"
            )


def run(data_directory: Path, work_directory: Path) -> Iterator[str]:
    yield from measure_retailrocket(data_directory)
    yield from measure_simulated_shop()
