"""Chooses the cheapest candidate budget whose lists are almost those of the full model.

Hit rates on a few thousand examples vary more than the budgets differ, so they would make the choice random. The *lost
probability* varies a tenth as much: it is the model's own probability of the items that a budget drops from its list.
"""

from collections.abc import Mapping

import numpy as np

from ...models.core.hashmap import is_member
from ...models.core.jit import Array
from ...models.ranking.ranker import CandidateBudget

# The cheapest first.
CANDIDATE_BUDGETS = (
    CandidateBudget(shortlist=64, finalists=None, pool_share=1 / 32),
    CandidateBudget(shortlist=None, finalists=48, pool_share=1 / 8),
    CandidateBudget(shortlist=None, finalists=96, pool_share=1),
)
MIN_EXAMPLES_TO_TUNE_BUDGET = 500
# Other items replace the dropped ones, so the hit rate falls by a quarter of this or less.
MAX_LOST_PROBABILITY = 0.04


def choose_budget(
    full_lists: list[Array], budget_lists: Mapping[CandidateBudget, list[Array]]
) -> CandidateBudget | None:
    """Return the first acceptable budget, or None. Each list has the CANDIDATE records of one held-out example."""
    for budget, lists in budget_lists.items():
        if np.mean(list(map(_compute_lost_probability, full_lists, lists, strict=True))) <= MAX_LOST_PROBABILITY:
            return budget
    return None


def _compute_lost_probability(full_list: Array, budget_list: Array) -> float:
    """Return the share of the softmax over the scores of `full_list` that belongs to items not in `budget_list`."""
    if not len(full_list):
        return 0
    odds = np.exp(full_list["score"] - full_list["score"].max())
    return float(odds[~is_member(full_list["item"], budget_list["item"])].sum() / odds.sum())
