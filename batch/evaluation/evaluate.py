"""Trains on the earlier part of a log, and replays the later part through the serving pipeline."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...models.core.clock import DAY_MS, HOUR_MS
from ...models.core.hashing import hash_item_id
from ...models.core.jit import Array
from ...models.core.ragged import Ragged, find_sorted_indices, to_id_array
from ...models.errors import UserError
from ...models.executor.pipeline import Pipeline
from ...models.graph.interaction_index import InteractionIndex
from ...models.pipeline.batch import Recalled
from ...models.ranking.ranker import Ranker
from ...streams.config import Settings
from ...streams.system import write_file_atomically
from ..dataset import Dataset
from ..metrics import compute_click_metrics, compute_ranking_metrics, estimate_mean, find_first_click_ranks
from ..progress import show_progress
from ..readers.columns import pc
from ..training.replay_examples import LIVE_REFRESH_INTERVAL_MS, ReplayExamples, compute_session_positions
from ..training.train import train_model
from .product_pages import evaluate_product_pages
from .scenarios import ReplayedArm, parse_arms, replay_arms

log = logging.getLogger(__name__)

BASELINE_CHANNELS = ("swing", "coclick", "content", "trending")
REFRESH_INTERVALS_MS = {"live": LIVE_REFRESH_INTERVAL_MS, "hourly": HOUR_MS, "daily": DAY_MS}
REFRESH_COMPARISON_EXAMPLE_COUNT = 30_000
NEVER_CLICKED = "never-clicked items"
MAX_TYPES_REPORTED = 10


@dataclass(frozen=True)
class EvaluationConfig:
    """The options of the `evaluate` command. `interval` is the refresh interval in milliseconds."""

    interval: int | None = LIVE_REFRESH_INTERVAL_MS  # None freezes similarity rows and popularity at the test's start
    k: int = 20
    allow_seen: bool = False
    max_cases: int | None = None
    compare_refresh: bool = True
    predictions: Path | None = None
    scenarios: Mapping[str, dict[str, Any]] | None = None  # their bodies, by name


class ReplayResult(NamedTuple):
    """The ranks, recall hits and lists from replaying click examples."""

    ranks: dict[str, Array]  # per method, the rank of the clicked item; 0 is a miss
    recalled: dict[str, Array]  # per channel, whether it recalled the clicked item
    lists: dict[str, Ragged]


def run_evaluation(dataset: Dataset, test_mask: Array, settings: Settings, config: EvaluationConfig) -> dict[str, Any]:
    """Train on the events before the first one in `test_mask`, evaluate on `test_mask`, and return the report."""
    arms = [] if config.scenarios is None else parse_arms(config.scenarios, settings, config.k, config.allow_seen)
    sessions, positions = compute_session_positions(dataset, settings)
    examples = ReplayExamples.from_clicks(dataset, np.flatnonzero(test_mask & (positions > 0)))
    if not len(examples):
        raise UserError("the test part has no click that follows another in its session")
    test_start = int(dataset.times[test_mask].min())
    ranker, training_report = train_model(dataset.filter_events(dataset.times < test_start), settings, config.interval)

    interactions = dataset.build_interaction_index(settings)
    evaluator = _Evaluator(dataset, interactions, ranker, settings, config, test_start)
    rng = np.random.default_rng(settings.seed)
    # Sample uniformly. Sampling whole snapshots, as training does, is faster but biased towards busy hours.
    example_indices = np.sort(rng.permutation(len(examples))[: config.max_cases])
    log.info("testing on %s cases", f"{len(example_indices):,}")
    replay = evaluator.evaluate_clicks(examples, example_indices, config.interval)
    row_indices = examples.first_row_indices[example_indices]
    if not len(replay.lists["content"].values):  # the catalogue has no usable content
        del replay.ranks["content"], replay.lists["content"]
    if config.predictions:
        _write_predictions(config.predictions, dataset, row_indices, positions, replay.lists["dmr"])

    catalogue_size = len(
        {*interactions.item_ids.tolist(), *(hash_item_id(update.external_id) for update in dataset.updates)}
    )
    k = config.k
    example_sessions = sessions[row_indices]
    report: dict[str, Any] = {
        "cases": len(example_indices),
        "k": k,
        "refresh_seconds": config.interval and config.interval / 1000,
        "catalogue": catalogue_size,
        "training": training_report,
        "methods": {
            name: _serialize_estimates(compute_ranking_metrics(ranks, example_sessions, k))
            for name, ranks in replay.ranks.items()
        },
        "coverage": {name: 100 * len(np.unique(lists.values)) / catalogue_size for name, lists in replay.lists.items()},
        "hit_curves": {
            name: [100 * float(((ranks > 0) & (ranks <= cutoff)).mean()) for cutoff in range(1, k + 1)]
            for name, ranks in replay.ranks.items()
        },
        "recall": _serialize_estimates(
            {name: estimate_mean(100.0 * hit, example_sessions) for name, hit in replay.recalled.items()}
        ),
    }
    report["parts"] = {
        name: {"cases": int(segment_mask.sum())}
        | {
            method: _serialize_estimates(
                compute_ranking_metrics(replay.ranks[method][segment_mask], example_sessions[segment_mask], k)
            )
            for method in ("dmr", "blend")
        }
        for name, segment_mask in _compute_segment_masks(dataset, row_indices, test_start, settings).items()
    }
    if arms:
        report["scenarios"] = evaluator.evaluate_arms(arms, examples, example_indices, example_sessions, catalogue_size)
    store = dataset.build_store(interactions)
    store.advance_to(test_start)
    if pages := evaluate_product_pages(
        dataset, test_mask, Pipeline(store, settings), {"dmr": ranker, "blend": None}, settings
    ):
        report["product_pages"] = pages
    if config.compare_refresh and config.interval == LIVE_REFRESH_INTERVAL_MS:
        sample_indices = np.sort(rng.permutation(len(example_indices))[:REFRESH_COMPARISON_EXAMPLE_COUNT])
        refresh_report: dict[str, Any] = {"cases": len(sample_indices)}
        report["refresh"] = refresh_report
        for name, refresh_interval in REFRESH_INTERVALS_MS.items():
            live_ranks = {method: ranks[sample_indices] for method, ranks in replay.ranks.items()}
            ranks = (
                live_ranks
                if refresh_interval == LIVE_REFRESH_INTERVAL_MS
                else evaluator.evaluate_clicks(examples, example_indices[sample_indices], refresh_interval).ranks
            )
            refresh_report[name] = {
                method: _serialize_estimates(
                    compute_ranking_metrics(ranks[method], example_sessions[sample_indices], k)
                )
                for method in ("dmr", "blend", "swing")
            }
    impression_examples = ReplayExamples.from_impressions(dataset, settings, test_mask)
    if len(impression_examples) and training_report["objective"] == "impressions":
        report["impressions"] = evaluator.evaluate_impressions(impression_examples, sessions)
    return report


def _compute_segment_masks(
    dataset: Dataset, row_indices: Array, test_start: int, settings: Settings
) -> dict[str, Array]:
    """Return masks over the examples: one for items without a click before `test_start`, and one per event type."""
    events = dataset.encoded.events
    clicked_items = np.unique(
        events["item"][(dataset.times < test_start) & dataset.encoded.compute_interest_mask(settings)]
    )
    segment_masks = {NEVER_CLICKED: find_sorted_indices(clicked_items, events["item"][row_indices]) < 0}
    types = dataset.texts["type"].take(row_indices).to_numpy()
    segment_masks |= {f"type {name}": types == name for name, _ in Counter(types).most_common(MAX_TYPES_REPORTED)}
    return {name: mask for name, mask in segment_masks.items() if mask.any()}


def _serialize_estimates(estimates: dict[str, Any]) -> dict[str, dict[str, float]]:
    return {name: estimate._asdict() for name, estimate in estimates.items()}


@dataclass
class _Evaluator:
    """Replays test examples through the pipeline with a trained ranker."""

    dataset: Dataset
    interactions: InteractionIndex
    ranker: Ranker
    settings: Settings
    config: EvaluationConfig
    test_start: int

    def evaluate_clicks(
        self, examples: ReplayExamples, example_indices: Array, refresh_interval: int | None
    ) -> ReplayResult:
        store = self.dataset.build_store(self.interactions)
        k = self.config.k
        pipeline = Pipeline(store, self.settings)
        lists: dict[str, list[Array]] = {name: [] for name in ("dmr", "blend", *BASELINE_CHANNELS)}
        has_learnt_weight = np.array([channel.min_weight is not None for channel in pipeline.stages.channels])
        recall_hits: list[Array] = []
        clicked: list[list[int]] = []
        with show_progress("Testing", len(example_indices)) as advance:
            for batch in examples.replay_batches(
                store, example_indices, refresh_interval, self.test_start, k, self.config.allow_seen
            ):
                prepared = pipeline.prepare_batch(batch.queries, self.ranker)
                lists["dmr"] += [
                    ranking["item"].copy() for ranking in pipeline.recommend_batch(batch.queries, self.ranker, prepared)
                ]
                for name, method_lists in _build_baseline_lists(
                    prepared.recalled, pipeline.stages.channel_names, k
                ).items():
                    lists[name] += method_lists.lists()
                target_items = to_id_array(clicked_items[0] for clicked_items in batch.clicked)
                recall_hits.append(
                    np.column_stack(
                        [
                            prepared.get_channel_ranks(target_items)[:, has_learnt_weight] > 0,
                            prepared.is_shortlisted(target_items),
                        ]
                    )
                )
                clicked += batch.clicked
                advance(len(batch.example_indices))
        return ReplayResult(
            {name: find_first_click_ranks(method_lists, clicked) for name, method_lists in lists.items()},
            dict(
                zip(
                    (*compress(pipeline.stages.channel_names, has_learnt_weight), "shortlist"),
                    np.concatenate(recall_hits).T,
                    strict=True,
                )
            ),
            {name: Ragged.of(method_lists, np.int64) for name, method_lists in lists.items()},
        )

    def evaluate_arms(
        self,
        arms: Sequence[ReplayedArm],
        examples: ReplayExamples,
        example_indices: Array,
        sessions: Array,
        catalogue_size: int,
    ) -> list[dict[str, Any]]:
        store = self.dataset.build_store(self.interactions)
        batches = examples.replay_batches(store, example_indices, self.config.interval, self.test_start, 1, False)
        clicked = self.dataset.encoded.events["item"][examples.first_row_indices[example_indices], None].tolist()
        log.info("replaying the cases under %s arms", len(arms))
        results = replay_arms(arms, batches, store, self.ranker, self.settings)
        return [
            {"scenario": arm.scenario, "arm": arm.arm, "n": arm.template.n, "mean_price": mean_price}
            | {
                "coverage": 100 * len(np.unique(lists.values)) / catalogue_size,
                "mean_length": float(lists.lengths.mean()),
            }
            | _serialize_estimates(
                compute_ranking_metrics(find_first_click_ranks(lists.lists(), clicked), sessions, arm.template.n)
            )
            for arm, (lists, mean_price) in zip(arms, results, strict=True)
        ]

    def evaluate_impressions(self, examples: ReplayExamples, sessions: Array) -> dict[str, Any]:
        store = self.dataset.build_store(self.interactions)
        pipeline = Pipeline(store, self.settings)
        logits, clicked = [], []
        for batch in examples.replay_batches(
            store, np.arange(len(examples)), self.config.interval, self.test_start, 1, True
        ):
            for ranking, clicked_items in zip(
                pipeline.recommend_batch(batch.queries, self.ranker), batch.clicked, strict=True
            ):
                logits.append(ranking["score"])
                clicked.append(np.isin(ranking["item"], clicked_items))
        example_sessions = np.repeat(sessions[examples.first_row_indices], list(map(len, logits)))
        scores = compute_click_metrics(np.concatenate(logits), np.concatenate(clicked), example_sessions)
        return {"lists": len(examples), "impressions": len(example_sessions), **_serialize_estimates(scores)}


def _build_baseline_lists(recalled: Recalled, channels: list[str], k: int) -> dict[str, Ragged]:
    """Return the top `k` candidates that passed the filters, in fused recall order and in each baseline channel's."""
    items = Ragged(recalled.items, recalled.candidates.offsets)
    baselines = {"blend": items.filter_values(recalled.passed)}
    for name in BASELINE_CHANNELS:
        ranks = recalled.ranks[:, channels.index(name)]
        keep_mask = recalled.passed & (ranks > 0)
        channel_items = items.filter_values(keep_mask)
        baselines[name] = channel_items._replace(
            values=channel_items.values[np.lexsort((ranks[keep_mask], channel_items.compute_row_indices()))]
        )
    return {name: lists.filter_values(lists.compute_column_indices() < k) for name, lists in baselines.items()}


def _write_predictions(path: Path, dataset: Dataset, row_indices: Array, positions: Array, lists: Ragged) -> None:
    external_ids = dataset.collect_external_ids()
    items = pa.array([external_ids[item] for item in lists.values.tolist()], pa.string())
    texts = dataset.texts.take(row_indices)
    table = {
        "session_id": pc.coalesce(texts["session_id"], texts["user_id"]),
        "position": positions[row_indices],
        "items": pa.ListArray.from_arrays(lists.offsets.astype(np.int32), items),
    }
    with write_file_atomically(path) as temporary_path:
        pq.write_table(pa.table(table), temporary_path)
