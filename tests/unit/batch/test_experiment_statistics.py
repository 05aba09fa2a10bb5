"""The error rates and intervals of experiment reports, on simulated visitors."""

import numpy as np
import pytest
from simulated_experiment import write_experiment
from simulated_looks import iter_daily_moments

from swingstream.batch.experiments.comparison import compare_arms, compare_metric
from swingstream.batch.experiments.report import ReportQuery, build_report
from swingstream.batch.experiments.statistics import (
    ALPHA,
    COLUMNS,
    ORDERS,
    ArmMoments,
    estimate_adjusted_metrics,
    estimate_metric,
    has_sample_ratio_mismatch,
)
from swingstream.streams.config import Settings


def test_report_detects_simulated_lift(tmp_path):
    write_experiment(tmp_path, "home", 60_000, seed=0, lift=0.1)
    report = build_report(Settings(dir=tmp_path, history_age=10**13), ReportQuery("home"))
    assert report["verdict"] == "better" and "b is better than a: click-through +" in report["summary"]
    assert all(lift["low"] < 0.1 < lift["high"] for lift in report["arms"]["b"]["lift"].values())
    assert not report["warnings"] and report["visitors_needed"] is None


@pytest.mark.parametrize("treatment_share", [0.5, 0.05])
def test_repeated_looks_at_identical_arms_rarely_give_a_verdict(treatment_share):
    rng, false_count = np.random.default_rng(0), 0
    for _ in range(100):
        looks = iter_daily_moments(rng, 20_000, treatment_share, day_count=8)
        verdicts = {compare_metric(*arms.values(), "revenue_per_visitor", ALPHA).verdict for arms in looks}
        false_count += not verdicts.isdisjoint({"better", "worse"})
    assert false_count <= 5


def test_intervals_cover_the_lift_at_every_look():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(100):
        looks = iter_daily_moments(rng, 8000, 0.5, day_count=8, lift=0.2)
        lifts = [compare_metric(*arms.values(), "click_through", ALPHA).lift for arms in looks]
        covered_count += all(lift.low < 0.2 < lift.high for lift in lifts)
    assert covered_count >= 95


def test_cuped_removes_an_imbalance_in_prior_activity_and_its_variance():
    rng, arms = np.random.default_rng(0), []
    for mean_prior_purchases in (1, 1.2):
        columns = np.zeros((len(COLUMNS), 5000))
        columns[COLUMNS.index("prior_purchases")] = prior_purchases = rng.poisson(mean_prior_purchases, 5000)
        columns[ORDERS] = prior_purchases + rng.poisson(0.1, 5000)
        arms.append(ArmMoments.from_columns(columns))
    control, treatment = estimate_adjusted_metrics(arms, "orders_per_visitor")
    assert treatment.value == pytest.approx(control.value, abs=0.02)
    assert control.variance < 0.12 * estimate_metric(arms[0], "orders_per_visitor").variance


def test_estimated_number_of_visitors_suffices_for_a_verdict():
    *_, arms = iter_daily_moments(np.random.default_rng(0), 2000, 0.5, day_count=3, lift=0.1)
    report = compare_arms(arms, "click_through")
    assert report["verdict"] == "too early" and f"{report['visitors_needed']:,} more visitors" in report["summary"]

    def get_verdict(factor):
        larger_arms = {
            name: arm._replace(
                visitor_count=arm.visitor_count * factor,
                sums=arm.sums * factor,
                nonzero_counts=arm.nonzero_counts * factor,
            )
            for name, arm in arms.items()
        }
        return compare_arms(larger_arms, "click_through")["verdict"]

    growth_factor = 1 + report["visitors_needed"] / 2000
    assert get_verdict(0.8 * growth_factor) == "too early" != get_verdict(1.2 * growth_factor)


def test_sample_ratio_mismatch_is_detected():
    assert has_sample_ratio_mismatch([1000, 1000], [0.4, 0.6]) and not has_sample_ratio_mismatch(
        [810, 1190], [0.4, 0.6]
    )
