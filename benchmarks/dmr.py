"""DMR's forward pass, compared with a reference that runs the same weights on one row per candidate.

Requires only the dependencies of `models/`.
"""

from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from reference_dmr import compute_reference_scores, create_random_ranker, generate_random_inputs

from swingstream.models.core.sorting import select_top_k_per_row
from swingstream.models.ranking.inputs import Behaviours, Candidates
from swingstream.models.ranking.ranker import Ranker
from swingstream.models.ranking.torch_engine import TORCH_THREAD_COUNTS

from .measure import measure_median_seconds

CANDIDATE_COUNT, BEHAVIOUR_COUNT, TOP_K = 200, 50, 20


def rank_with_engine(ranker: Ranker, behaviours: Behaviours, candidates: Candidates) -> np.ndarray:
    """Return the indices of the `TOP_K` best candidates per request. Inputs and output are in host memory."""
    scores = ranker.engine.score_candidates(ranker.engine.encode_user(behaviours), candidates)
    return select_top_k_per_row(
        scores, np.full(len(scores), CANDIDATE_COUNT), np.full(len(scores), TOP_K)
    ).values.reshape(-1, TOP_K)


def rank_with_reference(ranker: Ranker, behaviours: Behaviours, candidates: Candidates) -> np.ndarray:
    return compute_reference_scores(ranker, behaviours, candidates).topk(TOP_K).indices.cpu().numpy()


def measure_ranking(
    rank_candidates: Callable[..., np.ndarray], ranker: Ranker, batches: list[Any]
) -> tuple[float, np.ndarray]:
    """Return the median seconds per batch of `rank_candidates`, and its output for all `batches`."""
    batch_cycle, repeat_count = cycle(batches), max(200 // len(batches[0][0].items), 20)
    seconds = measure_median_seconds(lambda: rank_candidates(ranker, *next(batch_cycle)), repeat_count)
    return seconds, np.concatenate([rank_candidates(ranker, *batch) for batch in batches])


def run(data_directory: Path, work_directory: Path) -> Iterator[str]:
    for device, batch_sizes in (("cpu", (1, 32)), ("cuda", (1, 16, 64, 256, 1024))):
        if device == "cuda" and not torch.cuda.is_available():
            yield "GPU: none here, not measured"
            continue
        torch.set_num_threads(TORCH_THREAD_COUNTS[device])
        ranker = create_random_ranker(40_000, device)
        for batch_size in batch_sizes:
            # Use several batches, so that none stays in a cache.
            batches = [
                generate_random_inputs(ranker, [BEHAVIOUR_COUNT] * batch_size, CANDIDATE_COUNT) for _ in range(4)
            ]
            (seconds, actual), (baseline_seconds, expected) = (
                measure_ranking(rank_candidates, ranker, batches)
                for rank_candidates in (rank_with_engine, rank_with_reference)
            )
            yield (
                f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, {batch_size} requests: "
                f"{1000 * seconds:.2f} ms, {batch_size * CANDIDATE_COUNT / seconds / 1e6:.2f} M candidates/s; "
                f"plain {1000 * baseline_seconds:.2f} ms, {baseline_seconds / seconds:.1f}x; of the top {TOP_K}, "
                f"{np.mean(list(map(np.isin, actual, expected))):.1%} alike, {(actual == expected).mean():.1%} in place"
            )
