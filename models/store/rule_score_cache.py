"""Caches each rule's item scores until the item attributes change, since many requests repeat the same rules."""

from collections.abc import Callable, Hashable

import numpy as np

from ..core.jit import Array
from ..core.ragged import Ragged
from .base import FeatureStore
from .derived_cache import DerivedCache

MAX_RULE_SCORE_BYTES = 128_000_000  # few rules recur, so a larger cache would mostly hold single-use scores


class RuleScoreCache:
    """A per-thread cache of rule scores. Get it with `batch.helper`."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._columns = DerivedCache(store.item_table, min(store.item_table.max_derived_bytes, MAX_RULE_SCORE_BYTES))

    def get_scores(self, rule_key: Hashable, item_indices: Array, compute_scores: Callable[[Array], Array]) -> Array:
        """Return one score per item, calling `compute_scores` for missing or stale entries.

        Calls with equal `rule_key` must pass equivalent `compute_scores` functions.
        """

        def compute_values(new_indices: Array) -> Ragged:
            return Ragged(compute_scores(new_indices), np.arange(len(new_indices) + 1))

        return self._columns.read_values(
            rule_key, np.float64, self._store.load_attributes_by_index(item_indices), compute_values
        ).values
