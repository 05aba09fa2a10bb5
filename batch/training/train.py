"""Trains a DMR on a log without label leakage.

The log is split by time:

    | earlier events ........................ | ranking examples ... | validation | held out |
                                            split

1. The user-to-item network learns from the events before the split.
2. The pipeline replays the later examples, with that network among its channels, and the whole model
   learns to rank the recalled candidates. The auxiliary loss still uses events before the split. The
   pre-ranking network is then distilled from the model.
3. The item embeddings are fine-tuned on the events since the split.
4. The finished model is scored on the held-out examples, as are recall order and any champion. If its lists
   are almost the same with a smaller candidate budget, it keeps that budget.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ...models.core.clock import MIN_TIME_MS, get_wall_clock_ms
from ...models.core.jit import Array
from ...models.core.ragged import to_id_array
from ...models.executor.pipeline import Pipeline
from ...models.query import Query, Task
from ...models.ranking.config import extract_pipeline_settings
from ...models.ranking.dmr import DMR
from ...models.ranking.ranker import Ranker, choose_device
from ...models.recall.fusion import fit_channel_weights
from ...models.store.offline import OfflineStore
from ...models.training import pre_ranking, ranking, retrieval
from ...models.training.samples import LabelledLists, SampleBuffer, compute_sampled_width, sample_negatives
from ...streams.config import Settings
from ...streams.schema.messages import RECALL_ORDER
from ...streams.system import configure_malloc_thresholds
from ..dataset import Dataset
from ..metrics import find_first_click_ranks
from ..progress import show_progress
from .budget import CANDIDATE_BUDGETS, MIN_EXAMPLES_TO_TUNE_BUDGET, choose_budget
from .gate import compare_models
from .plan import InsufficientDataError, TrainingPlan, make_plan
from .replay_examples import LIVE_REFRESH_INTERVAL_MS
from .vocabulary import choose_vocabularies

log = logging.getLogger(__name__)

GATE_K = 20
MIN_BUDGET_SHARE = 0.05
MIN_TRAINING_LISTS = 20
ROW_DRIFT = 0.1  # a similarity row is recomputed once this share of its users has changed
AUXILIARY_EXAMPLES, AUXILIARY_NEGATIVES = 128, 512


class TrainedModel(NamedTuple):
    """A trained ranker and its training report."""

    ranker: Ranker
    report: dict[str, Any]


def train_model(
    dataset: Dataset,
    settings: Settings,
    refresh_interval: int | None = LIVE_REFRESH_INTERVAL_MS,
    champions: Mapping[str, Ranker] | None = None,
    min_held_out_time: int = MIN_TIME_MS,
) -> TrainedModel:
    """Train a ranker on `dataset`, and compare it with `champions` and recall order.

    `refresh_interval` is the maximum age of the similarity rows, in milliseconds. Held-out examples start no earlier
    than `min_held_out_time`, so that `champions` have not trained on them.
    """
    rng = np.random.default_rng(settings.seed)
    torch.manual_seed(settings.seed)
    torch.set_flush_denormal(True)  # the optimiser state of rare items decays to denormals, which are slow
    configure_malloc_thresholds()
    interactions = dataset.build_interaction_index(settings)
    plan = make_plan(dataset, interactions, settings, refresh_interval, min_held_out_time, rng)
    held_out_start = int(plan.examples.times[plan.held_out_indices[0]])
    store = dataset.build_store(interactions, ROW_DRIFT)
    categories = store.get_categories(interactions.item_ids)
    early_vocabulary, final_vocabulary = choose_vocabularies(
        dataset, interactions, categories, (plan.split_time, held_out_start), settings
    )
    pipeline = Pipeline(store, settings)
    # Tuning the candidate budget needs enough held-out examples, and impression lists do not measure recall.
    can_tune_budget = len(plan.held_out_indices) >= MIN_EXAMPLES_TO_TUNE_BUDGET and not plan.examples.has_impressions
    config = pipeline.stages.build_model_config(
        settings.without,
        plan.examples.has_impressions,
        items=len(final_vocabulary.items),
        terms=len(final_vocabulary.terms),
        tasks=plan.tasks,
        first_pass_features=pipeline.stages.pre_ranking_features if can_tune_budget else (),
        context_features=settings.context_feature,
        item_features=settings.item_feature,
        settings=extract_pipeline_settings(settings),
    )
    ranker = Ranker(DMR(config), early_vocabulary, choose_device(settings.device))
    model = ranker.model
    match_trainer = retrieval.MatchTrainer(ranker, interactions, categories, rng)

    # The embeddings' training budget grows with the share of later clicks that they cover, which is low for news.
    clicked = dataset.encoded.events["item"][plan.examples.first_row_indices[plan.training_indices]]
    coverage = float((ranker.get_item_indices(clicked) > 0).mean())
    budget_share = max(coverage**4, MIN_BUDGET_SHARE) if config.supports_retrieval else 0
    earlier_examples, epochs = match_trainer.select_examples(MIN_TIME_MS, plan.split_time, budget_share)
    log.info("training the match network on %s events", f"{len(earlier_examples):,}")
    with show_progress("Match network", 1) as advance:
        match_trainer.fit(earlier_examples, epochs, model.get_match_parameters(), retrieval.LEARNING_RATE, advance)

    if not plan.examples.has_impressions:
        _fit_channel_weights(plan, dataset.build_store(interactions, ROW_DRIFT), ranker, settings)
    log.info("replaying %s cases", f"{len(plan.training_indices) + len(plan.validation_indices):,}")
    training_samples, validation_samples = (
        collect_samples(plan, example_indices, pipeline, store, ranker, settings)
        for example_indices in (plan.training_indices, plan.validation_indices)
    )
    if training_samples.size < MIN_TRAINING_LISTS or not validation_samples.size:
        raise InsufficientDataError(
            "recall found too few of the clicked items for a ranker to learn from: use a longer log"
        )

    def compute_auxiliary_loss() -> torch.Tensor:
        examples = rng.choice(earlier_examples, AUXILIARY_EXAMPLES)
        return settings.auxiliary_weight * match_trainer.compute_loss(examples, AUXILIARY_NEGATIVES)

    log.info("training the ranker on %s lists", f"{training_samples.size:,}")
    with show_progress("Ranker", 1) as advance:
        validation_loss = ranking.train_ranker(
            model,
            training_samples,
            validation_samples,
            plan.examples.has_impressions,
            compute_auxiliary_loss if len(earlier_examples) else None,
            rng,
            advance,
        )
    if can_tune_budget:
        pre_ranking.train_pre_ranker(model, training_samples, rng)
    ranker.reload_weights()
    list_count = training_samples.size
    del training_samples, validation_samples

    if len(earlier_examples):
        ranker.set_vocabulary(final_vocabulary)
        later_examples, _ = match_trainer.select_examples(plan.split_time, held_out_start, budget_share / 2)
        with show_progress("Catching up", 1) as advance:
            match_trainer.fine_tune_embeddings(later_examples, earlier_examples, advance)
    budget_rankers = {budget: ranker.copy_with_budget(budget) for budget in CANDIDATE_BUDGETS if can_tune_budget}
    rankers = {"new": ranker, RECALL_ORDER: None, **(champions or {})}
    lists, clicked_items = _rank_held_out_examples(plan, pipeline, store, {**rankers, **budget_rankers})
    if budget := choose_budget(lists["new"], {budget: lists[budget] for budget in budget_rankers}):
        ranker, lists["new"] = budget_rankers[budget], lists[budget]
    scores = {name: _compute_reciprocal_ranks(lists[name], clicked_items) for name in rankers}
    visitors = dataset.encoded.visitor_ids[plan.examples.first_row_indices[plan.held_out_indices]]
    report = {
        "created": get_wall_clock_ms(),
        "trained_until": held_out_start,
        "objective": "impressions" if plan.examples.has_impressions else "clicks",
        "tasks": plan.tasks,
        "events": len(dataset.times),
        "lists": list_count,
        "shortlist": min(ranker.config.shortlist or settings.max_candidates, settings.max_candidates),
        "finalists": ranker.config.finalists,
        "validation_loss": round(validation_loss, 4),
        "held_out_cases": len(plan.held_out_indices),
        "mrr": {name: round(float(reciprocal_ranks.mean()), 5) for name, reciprocal_ranks in scores.items()},
        "comparisons": {
            name: compare_models(scores["new"], reciprocal_ranks, visitors)
            for name, reciprocal_ranks in scores.items()
            if name != "new"
        },
    }
    return TrainedModel(ranker, report)


def _fit_channel_weights(plan: TrainingPlan, store: OfflineStore, ranker: Ranker, settings: Settings) -> None:
    pipeline = Pipeline(store, settings)
    ranks = [
        pipeline.prepare_batch(batch.queries, ranker).get_channel_ranks(
            to_id_array(clicked_items[0] for clicked_items in batch.clicked)
        )
        for batch in plan.examples.replay_batches(
            store, plan.calibration_indices, plan.refresh_interval, plan.split_time, GATE_K, allow_seen=True
        )
    ]
    ranker.model.channel_weights.copy_(
        torch.tensor(fit_channel_weights(pipeline.stages.channels, np.concatenate(ranks)))
    )
    ranker.reload_weights()


def collect_samples(
    plan: TrainingPlan,
    example_indices: Array,
    pipeline: Pipeline,
    store: OfflineStore,
    ranker: Ranker,
    settings: Settings,
) -> SampleBuffer:
    """Replay `example_indices` and their anchored examples through `pipeline`, and return the ranker's samples."""
    has_impressions = plan.examples.has_impressions
    rng = np.random.default_rng(settings.seed)
    width = (
        min(plan.examples.max_list_length, settings.max_candidates)
        if has_impressions
        else compute_sampled_width(settings.max_candidates)
    )
    samples = SampleBuffer(len(example_indices) + len(plan.anchored_examples), width)

    def add_samples(queries: list[Query], target_items: list[list[int]]) -> None:
        prepared = pipeline.prepare_batch(queries, ranker)
        assert prepared.behaviours and prepared.candidates
        items = prepared.shortlist.items.to_padded(prepared.shortlist.items.values, prepared.candidates.items.shape[1])
        clicked = np.array(
            [
                np.isin(item_row, targets) if len(targets) != 1 else item_row == targets[0]
                for item_row, targets in zip(items, target_items, strict=True)
            ]
        )
        weights = (items != 0).astype(np.float32) if has_impressions else sample_negatives(items != 0, clicked, rng)
        samples.add_lists(LabelledLists(prepared.behaviours, prepared.candidates, weights, clicked))

    with show_progress("Replaying", len(example_indices)) as advance:
        # Seen items are always recalled, so that one model serves requests with and without allow_seen.
        for batch in plan.examples.replay_batches(
            store, example_indices, plan.refresh_interval, plan.split_time, GATE_K, allow_seen=True
        ):
            add_samples(batch.queries, batch.clicked)
            by_task: dict[Task, list[tuple[Query, list[int]]]] = defaultdict(list)
            for row_index, source_query in zip(
                plan.examples.first_row_indices[batch.example_indices].tolist(), batch.queries, strict=True
            ):
                if example := plan.anchored_examples.get(row_index):
                    query = Query(
                        time=source_query.time,
                        context=source_query.context,
                        strategy=example.strategy,
                        anchors=[example.anchor],
                    )
                    by_task[query.task].append((query, example.clicked))
            for task, labelled_queries in by_task.items():
                if task in plan.tasks:
                    add_samples([query for query, _ in labelled_queries], [clicked for _, clicked in labelled_queries])
            advance(len(batch.example_indices))
    return samples


def _rank_held_out_examples(
    plan: TrainingPlan, pipeline: Pipeline, store: OfflineStore, rankers: Mapping[Any, Ranker | None]
) -> tuple[dict[Any, list[Array]], list[list[int]]]:
    """Return the held-out examples' CANDIDATE lists under each of `rankers`, and their clicked items."""
    lists: dict[Any, list[Array]] = {key: [] for key in rankers}
    clicked_items = []
    for batch in plan.examples.replay_batches(
        store, plan.held_out_indices, plan.refresh_interval, plan.split_time, GATE_K, allow_seen=False
    ):
        for key, ranker in rankers.items():
            lists[key] += [ranking[:GATE_K] for ranking in pipeline.recommend_batch(batch.queries, ranker)]
        clicked_items += batch.clicked
    return lists, clicked_items


def _compute_reciprocal_ranks(lists: list[Array], clicked_items: list[list[int]]) -> Array:
    ranks = find_first_click_ranks([ranking["item"] for ranking in lists], clicked_items)
    return np.where(ranks > 0, 1 / np.maximum(ranks, 1), 0)
