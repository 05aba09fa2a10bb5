"""One model's quality on Diginetica's test cases, with the history stored, as in `evaluate`, and sent as `recent`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from swingstream.batch.evaluation.split import split_by_log
from swingstream.batch.metrics import compute_ranking_metrics, find_first_click_ranks
from swingstream.batch.readers.events import read_events
from swingstream.batch.training.replay_examples import ReplayExamples, compute_session_positions
from swingstream.models.core.hashing import NO_ID
from swingstream.models.executor.pipeline import Pipeline
from swingstream.streams.config import Settings
from swingstream.streams.registry import ModelRegistry

from .measure import run_command

CASE_COUNT, K = 20_000, 20


def run(data_directory: Path, work_directory: Path) -> Iterator[str]:
    settings, model_directory = Settings(), work_directory / "diginetica-checkout"
    logs = [data_directory / f"diginetica/{part}.parquet" for part in ("train", "test")]
    if not model_directory.exists():
        run_command("train", logs[0], "--dir", model_directory)
    ranker = ModelRegistry(model_directory).load_model("dmr-1", "cpu")
    dataset, test_mask = split_by_log(read_events(logs[0], settings), read_events(logs[1], settings), [])
    sessions, positions = compute_session_positions(dataset, settings)
    examples = ReplayExamples.from_clicks(dataset, np.flatnonzero(test_mask & (positions > 0)))
    indices = np.sort(np.random.default_rng(0).permutation(len(examples))[:CASE_COUNT])
    store = dataset.build_store(dataset.build_interaction_index(settings))
    pipeline, test_start = Pipeline(store, settings), int(dataset.times[test_mask].min())
    lists: dict[str, list[np.ndarray]] = defaultdict(list)
    clicked = []
    for batch in examples.replay_batches(store, indices, None, test_start, K, True):
        prepared = pipeline.prepare_batch(batch.queries, ranker)
        cases = list(zip(batch.queries, prepared.batch.users.history.lists(), strict=True))
        queries_by_name = {
            "stored, at the next click": batch.queries,
            "stored, right after the last click": [
                replace(query, time=int(history["time"][0]) + 1) for query, history in cases
            ],
            "recent": [
                replace(query, user=NO_ID, session=NO_ID, recent=history["item"][::-1].tolist())
                for query, history in cases
            ],
        }
        for name, queries in queries_by_name.items():
            lists[name] += [ranking["item"].copy() for ranking in pipeline.recommend_batch(queries, ranker)]
        clicked += batch.clicked
    for name, method_lists in lists.items():
        ranks = find_first_click_ranks(method_lists, clicked)
        metrics = compute_ranking_metrics(ranks, sessions[examples.first_row_indices[indices]], K)
        yield f"{name}: HR@{K} {metrics['hr'].value:.2f}, MRR@{K} {metrics['mrr'].value:.2f}"
