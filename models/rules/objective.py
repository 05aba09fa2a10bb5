"""Ranks by expected purchases or revenue instead of clicks."""

import numpy as np

from ..catalogue.attribute_columns import PRICE_COLUMN
from ..core.jit import Array
from ..errors import UserError
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.stage import Rescorer
from ..query import Option, Query
from ..store.base import FeatureStore
from ..store.column_cache import AttributeColumnCache
from .boost import MAX_LOG_ODDS, MIN_FIELD_VALUE, impute_log_factors


def _parse_objective(objective: str) -> str | None:
    if objective not in ("click", "purchase", "revenue"):
        raise UserError(f"objective must be click, purchase or revenue, not {objective[:60]!r}")
    return None if objective == "click" else objective


OBJECTIVE = Option("objective", str, "What to rank for: click, purchase or revenue.", _parse_objective)
# A rate is smoothed with as many users of the next wider group as would make this many purchases.
PRIOR_PURCHASE_COUNT = 3


class ObjectiveRescorer(Rescorer):
    """Multiplies an item's odds of a click by its conversion rate and, for revenue, by its price."""

    name = "objective"
    option = OBJECTIVE

    def warnings(self, store: FeatureStore, query: Query) -> list[str]:
        if OBJECTIVE.of(query) == "revenue" and not store.attribute_cache.has_attribute("price", "number"):
            return ["objective: no item has a number in 'price', so revenue ranks as purchase does"]
        return []

    def odds(self, batch: Batch, shortlist: Shortlist) -> Array:
        objectives = np.array([query.options.get(OBJECTIVE, "click") for query in batch.queries])
        query_indices = shortlist.items.compute_row_indices()
        item_table, item_indices = batch.store.item_table, batch.store.load_rows_by_index(shortlist.slots)
        user_counts = batch.store.count_row_users(item_indices)
        odds = compute_relative_rates(
            item_table.buyer_counts[item_indices], user_counts, item_table.categories[item_indices], query_indices
        )
        if (is_revenue := objectives == "revenue").any():
            prices = batch.helper(AttributeColumnCache).create_column_reader(item_indices)(PRICE_COLUMN)
            log_prices = np.log(prices.get_first_values().clip(min=MIN_FIELD_VALUE)).clip(max=MAX_LOG_ODDS)
            log_prices = impute_log_factors(log_prices, prices.lengths > 0, query_indices)
            odds *= np.where(is_revenue[query_indices], np.exp(log_prices), 1)
        return np.where((objectives == "click")[query_indices], 1, odds).astype(np.float32)

    def describe_effects(self, batch: Batch, shortlist: Shortlist, query_index: int) -> list[list[str]]:
        odds = shortlist.items._replace(values=self.odds(batch, shortlist)).get_row(query_index)
        objective = OBJECTIVE.of(batch.queries[query_index])
        return [[f"the objective {objective} multiplied its odds by {factor:.3g}"] for factor in odds.tolist()]


def compute_relative_rates(buyer_counts: Array, user_counts: Array, categories: Array, query_indices: Array) -> Array:
    """Return each candidate's conversion rate, divided by that of all candidates of its request.

    An item's rate is smoothed towards that of the request's candidates in its category, and that towards the rate of
    all of them. Without any purchase, every result is 1.
    """

    def sum_by_group(values: Array, group_indices: Array) -> Array:
        return np.bincount(group_indices, values)[group_indices]

    def smooth_rates(buyers: Array, users: Array, prior_rates: Array) -> Array:
        return (buyers + PRIOR_PURCHASE_COUNT) / (users + PRIOR_PURCHASE_COUNT / prior_rates)

    total_buyers, total_users = (sum_by_group(counts, query_indices) for counts in (buyer_counts, user_counts))
    overall_rates = total_buyers.clip(min=1) / total_users.clip(min=1)
    category_indices = np.unique(categories + query_indices, return_inverse=True)[1]  # categories are random hashes
    category_rates = smooth_rates(
        sum_by_group(buyer_counts, category_indices), sum_by_group(user_counts, category_indices), overall_rates
    )
    return np.where(total_buyers > 0, smooth_rates(buyer_counts, user_counts, category_rates) / overall_rates, 1.0)
