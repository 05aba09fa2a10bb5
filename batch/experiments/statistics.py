"""Estimates and always-valid intervals. The visitor is the independent unit.

The intervals are asymptotic confidence sequences (Waudby-Smith et al., arXiv 2103.06476): they hold at all times at
once, so a report can be read every day. CUPED (Deng et al., WSDM 2013) removes the variance that the visitors' activity
before the experiment explains.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from ...models.core.jit import Array
from ...streams.schema.scenario_record import Metric

ALPHA = 0.05
SAMPLE_RATIO_ALPHA = 0.001
# The sequence is narrowest at this effective sample size, where it is 1.55 times as wide as a fixed-horizon interval.
OPTIMAL_SAMPLE_SIZE, _OPTIMAL_MIXTURE_RATIO = 1000, 8.2
MIN_COVARIATE_VISITORS = 100  # a covariate that fewer visitors have would overfit

OUTCOME_COLUMNS = ("lists", "clicks", "orders", "revenue")
COVARIATE_COLUMNS = ("prior_lists", "prior_clicks", "prior_events", "prior_purchases", "prior_revenue")
COLUMNS = (*OUTCOME_COLUMNS, *COVARIATE_COLUMNS)
LISTS, CLICKS, ORDERS, REVENUE = range(len(OUTCOME_COLUMNS))
METRIC_COLUMNS: dict[Metric, int] = {
    "click_through": CLICKS,
    "orders_per_visitor": ORDERS,
    "revenue_per_visitor": REVENUE,
}


class Estimate(NamedTuple):
    """A metric's point estimate and sampling variance."""

    value: float
    variance: float  # of `value`, not of the individual visitors


class Interval(NamedTuple):
    """A value with its confidence interval. The field names are JSON keys, and None means undefined."""

    value: float | None
    low: float | None
    high: float | None


class ArmMoments(NamedTuple):
    """The sufficient statistics of one arm's visitors. Arrays are indexed like `COLUMNS`."""

    visitor_count: int
    sums: Array
    covariances: Array
    nonzero_counts: Array

    @classmethod
    def from_columns(cls, columns: Array) -> Self:
        """`columns` has the shape [column, visitor]."""
        visitor_count = columns.shape[1]
        sums = columns.sum(axis=1)
        covariances = (columns @ columns.T - np.outer(sums, sums) / max(visitor_count, 1)) / max(visitor_count - 1, 1)
        return cls(visitor_count, sums, covariances, np.count_nonzero(columns, axis=1))

    @property
    def means(self) -> Array:
        return self.sums / max(self.visitor_count, 1)

    def linearise_metric(self, metric: Metric) -> tuple[float, Array]:
        """Return the metric's value, and its gradient with respect to `means` for the delta method."""
        column, gradient = METRIC_COLUMNS[metric], np.zeros(len(COLUMNS))
        value, gradient[column] = self.means[column], 1
        if column == CLICKS and self.visitor_count:
            value /= self.means[LISTS]
            gradient[LISTS] = -value
            gradient /= self.means[LISTS]
        return float(value), gradient

    def compute_variance(self, gradient: Array) -> float:
        """Return the variance, among visitors, of the sum of their columns weighted by `gradient`."""
        return max(float(gradient @ self.covariances @ gradient), 0)


NO_VISITORS = ArmMoments.from_columns(np.zeros((len(COLUMNS), 0)))


def estimate_metric(arm: ArmMoments, metric: Metric) -> Estimate:
    value, gradient = arm.linearise_metric(metric)
    return Estimate(value, arm.compute_variance(gradient) / max(arm.visitor_count, 1))


def estimate_adjusted_metrics(arms: Sequence[ArmMoments], metric: Metric) -> list[Estimate]:
    """Return the CUPED estimate of each of `arms`, which must all have visitors.

    An arm's variance is at least the pooled one. A small arm that has missed the rare large orders has a low mean and
    a low variance of its own, and would otherwise be called worse.
    """
    counts = np.array([arm.visitor_count for arm in arms])
    values, gradients = zip(*(arm.linearise_metric(metric) for arm in arms), strict=True)
    is_covariate = np.sum([arm.nonzero_counts for arm in arms], axis=0) >= MIN_COVARIATE_VISITORS
    is_covariate[: len(OUTCOME_COLUMNS)] = False
    coefficients = np.zeros(len(COLUMNS))
    if is_covariate.any():
        covariances = np.average([arm.covariances for arm in arms], 0, counts)[is_covariate]
        coefficients[is_covariate] = np.linalg.lstsq(
            covariances[:, is_covariate], covariances @ np.average(gradients, 0, counts)
        )[0]
    pooled_means = np.average([arm.means for arm in arms], 0, counts)
    variances = [arm.compute_variance(gradient - coefficients) for arm, gradient in zip(arms, gradients, strict=True)]
    pooled_variance = float(np.average(variances, 0, counts))
    return [
        Estimate(
            value - float(coefficients @ (arm.means - pooled_means)), max(variance, pooled_variance) / arm.visitor_count
        )
        for arm, value, variance in zip(arms, values, variances, strict=True)
    ]


def compute_effective_size(control: ArmMoments, treatment: ArmMoments, metric: Metric) -> float:
    """Return the number of visitors with a non-zero value that an even split of equal precision would have."""
    visitor_count = max(control.visitor_count + treatment.visitor_count, 1)
    nonzero_count = (control.nonzero_counts + treatment.nonzero_counts)[METRIC_COLUMNS[metric]]
    return float(nonzero_count) * 4 * control.visitor_count * treatment.visitor_count / visitor_count**2


def compute_critical_value(effective_size: float, alpha: float = ALPHA) -> float:
    """Return the half-width, in standard errors, of the two-sided normal mixture confidence sequence."""
    ratio = _OPTIMAL_MIXTURE_RATIO * max(effective_size, 1) / OPTIMAL_SAMPLE_SIZE
    return math.sqrt((1 + 1 / ratio) * math.log((1 + ratio) / alpha**2))


def compute_interval(arm: ArmMoments, metric: Metric) -> Interval:
    value, variance = estimate_metric(arm, metric)
    margin = compute_critical_value(arm.nonzero_counts[METRIC_COLUMNS[metric]]) * math.sqrt(variance)
    return Interval(value, max(value - margin, 0), value + margin) if margin else Interval(value, None, None)


def compute_difference_margin(control: Estimate, treatment: Estimate, critical_value: float) -> float:
    return critical_value * math.sqrt(control.variance + treatment.variance)


def compute_lift(control: Estimate, treatment: Estimate, critical_value: float) -> Interval:
    """Return treatment / control - 1 with Fieller's interval. It excludes 0 iff the difference exceeds its margin."""
    if control.value <= 0:
        return Interval(None, None, None)
    value = treatment.value / control.value - 1
    denominator = control.value**2 - critical_value**2 * control.variance
    if denominator <= 0:  # the control's interval includes 0
        return Interval(value, None, None)
    margin = critical_value * math.sqrt(treatment.value**2 * control.variance + denominator * treatment.variance)
    low, high = ((control.value * treatment.value + sign * margin) / denominator - 1 for sign in (-1, 1))
    return Interval(value, max(low, -1), high)


def has_sample_ratio_mismatch(counts: Sequence[int], shares: Sequence[float]) -> bool:
    """Return whether any of the arms' visitor `counts` deviates significantly from the configured `shares`."""
    total, critical_value = sum(counts), NormalDist().inv_cdf(1 - SAMPLE_RATIO_ALPHA / len(counts) / 2)
    probabilities = (share / sum(shares) for share in shares)
    return any(
        abs(count - total * probability) - 0.5 > critical_value * math.sqrt(total * probability * (1 - probability))
        for count, probability in zip(counts, probabilities, strict=True)
    )
