"""DMR compared with torch-rechub's DIN on trivago's impressions. The last fifth by time is the test split.

DIN receives the same tensors as DMR, both behaviours and dense features. It trains on the same lists, and its best
epoch on the same validation lists is selected.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DIN

from swingstream.batch.evaluation.evaluate import EvaluationConfig, run_evaluation
from swingstream.batch.evaluation.split import split_by_time
from swingstream.batch.metrics import compute_click_metrics
from swingstream.batch.readers.events import read_events, read_impressions
from swingstream.batch.training.plan import TrainingPlan
from swingstream.batch.training.replay_examples import (
    LIVE_REFRESH_INTERVAL_MS,
    ReplayExamples,
    compute_session_positions,
)
from swingstream.batch.training.train import collect_samples
from swingstream.models.executor.pipeline import Pipeline
from swingstream.models.ranking.dmr import DMR
from swingstream.models.training import ranking
from swingstream.models.training.samples import SampleBuffer
from swingstream.streams.config import Settings

SETTINGS = Settings(context_feature=("platform", "city", "device"), item_feature=("price",))
CATEGORICAL_FEATURES, EMBEDDING_WIDTH = ("platform", "city", "device", "price"), 16


class DINBaseline(torch.nn.Module):
    """DIN with dense features, which it does not support itself, concatenated to the input of its MLP."""

    def __init__(self, dmr: DMR) -> None:
        super().__init__()
        self.mean, self.scale, config = dmr.mean, dmr.scale, dmr.config
        target = [SparseFeature("item", config.items + 1, EMBEDDING_WIDTH)]
        history = [SequenceFeature("history", config.items + 1, EMBEDDING_WIDTH, pooling="concat", shared_with="item")]
        features = [SparseFeature(name, config.terms + 1, EMBEDDING_WIDTH) for name in CATEGORICAL_FEATURES]
        self.din = DIN(features, history, target, {"dims": [64, 32]}, {"dims": [32]})
        first_layer = self.din.mlp.mlp[0]
        self.din.mlp.mlp[0] = torch.nn.Linear(first_layer.in_features + config.dense_width, first_layer.out_features)
        self.din.mlp.register_forward_pre_hook(lambda _, inputs: torch.cat([inputs[0], self.dense], dim=1))

    def forward(self, samples: SampleBuffer, row_indices: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        behaviours, candidates, weights, clicked = samples.get_batch(row_indices, torch.device("cpu"))
        list_indices, is_shown = weights.nonzero()[:, 0], weights > 0
        terms = torch.cat([behaviours.context[list_indices, ::4], candidates.terms[is_shown][:, :1]], dim=1)
        inputs = {
            "item": candidates.items[is_shown],
            "history": behaviours.items[list_indices],
            **dict(zip(CATEGORICAL_FEATURES, terms.T, strict=True)),
        }
        self.dense = (candidates.dense[is_shown] - self.mean) * self.scale
        return self.din(inputs).logit(1e-7), clicked[is_shown]


def predict_logits(baseline: DINBaseline, samples: SampleBuffer) -> tuple[np.ndarray, np.ndarray]:
    with torch.no_grad():
        parts = [baseline.eval()(samples, row_indices) for row_indices in np.array_split(np.arange(samples.size), 40)]
    logits, clicked = (torch.cat(tensors).numpy() for tensors in zip(*parts, strict=True))
    return logits, clicked


def train_baseline(dmr: DMR, training: SampleBuffer, validation: SampleBuffer) -> DINBaseline:
    """Train DIN with early stopping, and return it with the weights of the lowest validation loss."""
    baseline, random, checkpoints = DINBaseline(dmr), np.random.default_rng(0), []
    optimiser = torch.optim.Adam(baseline.parameters(), 3e-3, weight_decay=1e-4)
    while len(checkpoints) < 3 or min(checkpoints[-2:], key=lambda checkpoint: checkpoint[0]) is min(
        checkpoints, key=lambda checkpoint: checkpoint[0]
    ):
        for row_indices in np.array_split(random.permutation(training.size), training.size // 32):
            logits, clicked = baseline.train()(training, row_indices)
            optimiser.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(logits, clicked.float()).backward()
            optimiser.step()
        logits, clicked = predict_logits(baseline, validation)
        checkpoints.append(
            (np.logaddexp(0, np.where(clicked, -logits, logits)).mean(), copy.deepcopy(baseline.state_dict()))
        )
    baseline.load_state_dict(min(checkpoints, key=lambda checkpoint: checkpoint[0])[1])
    return baseline


def run(data_directory: Path, work_directory: Path) -> Iterator[str]:
    impression_tables = list(read_impressions(data_directory / "trivago/impressions.parquet", SETTINGS))
    test_start_time = int(np.quantile(impression_tables[0]["timestamp"].to_numpy(), 0.8))
    dataset, test_mask = split_by_time(
        [*read_events(data_directory / "trivago/events.parquet", SETTINGS), *impression_tables],
        [],
        str(test_start_time),
        None,
        None,
    )
    config = EvaluationConfig(max_cases=100, compare_refresh=False)
    # The spies only record the arguments of the real functions.
    with (
        mock.patch.object(ranking, "train_ranker", wraps=ranking.train_ranker) as fit_spy,
        mock.patch("swingstream.batch.training.train.collect_samples", wraps=collect_samples) as collect_spy,
    ):
        dmr_metrics = run_evaluation(dataset, test_mask, SETTINGS, config)["impressions"]
    ablated_metrics = run_evaluation(dataset, test_mask, replace(SETTINGS, without=("impressions",)), config)[
        "impressions"
    ]
    baseline = train_baseline(*fit_spy.call_args.args[:3])

    examples, store = (
        ReplayExamples.from_impressions(dataset, SETTINGS, test_mask),
        dataset.build_store(dataset.build_interaction_index(SETTINGS)),
    )
    example_indices = np.arange(len(examples))
    plan, ranker = (
        TrainingPlan(
            examples,
            example_indices,
            example_indices,
            example_indices,
            example_indices,
            int(dataset.times[test_mask].min()),
            LIVE_REFRESH_INTERVAL_MS,
        ),
        collect_spy.call_args.args[4],
    )
    test_samples = collect_samples(plan, example_indices, Pipeline(store, SETTINGS), store, ranker, SETTINGS)
    list_lengths = test_samples.get_batch(example_indices, torch.device("cpu"))[2].count_nonzero(dim=1).numpy()
    din_metrics = compute_click_metrics(
        *predict_logits(baseline, test_samples),
        np.repeat(compute_session_positions(dataset, SETTINGS)[0][examples.first_row_indices], list_lengths),
    )
    yield (
        f"test from {test_start_time}: {dmr_metrics['impressions']:,} impressions for DMR, "
        f"{list_lengths.sum():,} for DIN"
    )
    for name, scores in (
        ("DMR", dmr_metrics),
        ("DMR without earlier impressions", ablated_metrics),
        ("DIN", {name: estimate._asdict() for name, estimate in din_metrics.items()}),
    ):
        yield f"{name}: " + ", ".join(
            f"{metric_name} {scores[metric_name]['value']:.4f} ± {scores[metric_name]['margin']:.4f}"
            for metric_name in din_metrics
        )
