"""Simulates shoppers over the days of an experiment, and gives each arm's statistics at the end of every day."""

import numpy as np

from swingstream.batch.experiments.statistics import COLUMNS, OUTCOME_COLUMNS, ArmMoments
from swingstream.batch.experiments.totals import clip_covariates

RETURNING_SHARE = 0.5  # of the shoppers, who were active before the experiment
PRIOR_DAY_COUNT = 28


def iter_daily_moments(rng, visitor_count, treatment_share, day_count=30, lift=0.0):
    """Yield `{"a": moments, "b": moments}` for each day. Arm b has a relative `lift` in clicks, orders and revenue.

    Shoppers arrive evenly, and come back at their own rates. Order values are log-normal with a sigma of 1.2.
    """
    visit_rates, click_rates = rng.gamma(0.5, 0.2, visitor_count), rng.beta(1.2, 12, visitor_count)
    order_rates, log_spends = rng.beta(1, 12, visitor_count), rng.normal(3, 0.8, visitor_count)
    is_treated = rng.random(visitor_count) < treatment_share

    def simulate_visits(indices, visit_counts, click_factors):
        lists = visit_counts + rng.poisson(2 * visit_counts)
        clicks = rng.binomial(lists, np.minimum(click_rates[indices] * click_factors, 1))
        orders = rng.binomial(clicks, order_rates[indices])
        buyers = np.repeat(np.arange(len(indices)), orders)
        return lists, clicks, orders, np.bincount(buyers, rng.lognormal(log_spends[indices][buyers], 0.9), len(indices))

    columns = np.zeros((len(COLUMNS), visitor_count))
    prior_visits = rng.poisson(visit_rates * PRIOR_DAY_COUNT) * (rng.random(visitor_count) < RETURNING_SHARE)
    lists, clicks, orders, revenue = simulate_visits(np.arange(visitor_count), prior_visits, 1)
    columns[len(OUTCOME_COLUMNS) :] = lists, clicks, lists + clicks + orders, orders, revenue
    clip_covariates(columns)
    for day in range(day_count):
        earlier_count, arrived_count = (visitor_count * days // day_count for days in (day, day + 1))
        visit_counts = (rng.random(arrived_count) < visit_rates[:arrived_count]).astype(int)
        visit_counts[earlier_count:] = 1
        indices = np.flatnonzero(visit_counts)
        columns[: len(OUTCOME_COLUMNS), indices] += simulate_visits(
            indices, visit_counts[indices], 1 + lift * is_treated[indices]
        )
        arrived, is_in_b = columns[:, :arrived_count], is_treated[:arrived_count]
        yield {
            "a": ArmMoments.from_columns(arrived.compress(~is_in_b, axis=1)),
            "b": ArmMoments.from_columns(arrived.compress(is_in_b, axis=1)),
        }
