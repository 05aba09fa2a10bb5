import numpy as np

from swingstream.batch.training.budget import CANDIDATE_BUDGETS, choose_budget
from swingstream.models.core.records import CANDIDATE


def build_list(item_ids):
    """Return a list in which the items 1, 2 and 3 have the probabilities 0.9, 0.08 and 0.02."""
    candidates = np.zeros(len(item_ids), CANDIDATE)
    candidates["item"], candidates["score"] = item_ids, np.log([0.9, 0.08, 0.02])[: len(item_ids)]
    return candidates


def test_cheapest_budget_that_keeps_probable_items_is_chosen():
    full_lists = [build_list([1, 2, 3])]

    def choose_among(*id_lists):
        return choose_budget(
            full_lists, dict(zip(CANDIDATE_BUDGETS, ([build_list(ids)] for ids in id_lists), strict=True))
        )

    assert choose_among([1, 2, 9], [1, 2, 3], [1, 2, 3]) == CANDIDATE_BUDGETS[0]
    assert choose_among([1, 3, 9], [2, 1, 9], [1, 2, 3]) == CANDIDATE_BUDGETS[1]
    assert choose_among([], [2, 3], [1, 3]) is None
