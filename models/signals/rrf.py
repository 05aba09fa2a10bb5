"""Reciprocal rank fusion (RRF): the score that a channel gives to the item at each rank."""

from typing import Any

from ..core.jit import kernel

RANK_DAMPING = 10.0


@kernel
def compute_rrf_score(weight: Any, rank: Any) -> float:
    return weight / (RANK_DAMPING + rank)
