"""Compares an experiment's arms with its control: their lifts, a verdict, and the visitors that it still needs."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ...streams.schema.scenario_record import Metric
from .statistics import (
    ALPHA,
    ArmMoments,
    Interval,
    compute_critical_value,
    compute_difference_margin,
    compute_effective_size,
    compute_lift,
    estimate_adjusted_metrics,
)

METRIC_LABELS: dict[Metric, str] = {
    "click_through": "click-through",
    "orders_per_visitor": "orders per visitor",
    "revenue_per_visitor": "revenue per visitor",
}
MIN_VISITORS, MIN_EFFECTIVE_SIZE = 100, 40  # below these, the normal approximation is not trusted
NEGLIGIBLE_LIFT = 0.05
_GROWTH_FACTORS = np.geomspace(1.05, 1e6, 300).tolist()  # the multiples of the current sample that are tried

type Verdict = Literal["better", "worse", "too early", "no difference"]
_PRIORITY_ORDER: tuple[Verdict, ...] = ("better", "worse", "too early", "no difference")


class MetricComparison(NamedTuple):
    """One metric of a treatment arm, compared with the control."""

    lift: Interval
    verdict: Verdict
    growth_factor: float | None = None  # the multiple of the current sample that a verdict probably needs


def compare_metric(control: ArmMoments, treatment: ArmMoments, metric: Metric, alpha: float) -> MetricComparison:
    min_visitor_count = min(control.visitor_count, treatment.visitor_count)
    effective_size = compute_effective_size(control, treatment, metric)
    if not (min_visitor_count and effective_size):
        return MetricComparison(Interval(None, None, None), "too early")
    control_estimate, treatment_estimate = estimate_adjusted_metrics([control, treatment], metric)
    critical_value = compute_critical_value(effective_size, alpha)
    lift = compute_lift(control_estimate, treatment_estimate, critical_value)
    difference = treatment_estimate.value - control_estimate.value
    min_growth_factor = max(MIN_VISITORS / min_visitor_count, MIN_EFFECTIVE_SIZE / effective_size)
    if min_growth_factor > 1:
        lift = Interval(lift.value, None, None)
    elif abs(difference) > compute_difference_margin(control_estimate, treatment_estimate, critical_value):
        return MetricComparison(lift, "better" if difference > 0 else "worse")
    elif lift.low is not None and lift.high is not None and max(-lift.low, lift.high) < NEGLIGIBLE_LIFT:
        return MetricComparison(lift, "no difference")

    # If the difference stays as it is, this margin gives one of the verdicts.
    required_margin = max(abs(difference), NEGLIGIBLE_LIFT * control_estimate.value - abs(difference))
    standard_error = compute_difference_margin(control_estimate, treatment_estimate, 1)
    sufficient_factors = (
        factor
        for factor in _GROWTH_FACTORS
        if factor >= min_growth_factor
        and compute_critical_value(effective_size * factor, alpha) * standard_error <= required_margin * factor**0.5
    )
    return MetricComparison(lift, "too early", next(sufficient_factors, None))


def compare_arms(arms: Mapping[str, ArmMoments], primary_metric: Metric, has_ended: bool = False) -> dict[str, Any]:
    """Compare each of `arms` with the first. The probability of any false verdict, at any time, is at most `ALPHA`.

    Return the report's `verdict`, `summary` and `visitors_needed`, and under `arms` each treatment's own fields.
    """
    control, *treatments = arms
    arm_fields, sentences, growth_factors = {}, [], []
    for arm in treatments:
        comparisons = {
            metric: compare_metric(arms[control], arms[arm], metric, ALPHA / len(treatments))
            for metric in METRIC_LABELS
        }
        primary = comparisons[primary_metric]
        lifts = {metric: comparison.lift._asdict() for metric, comparison in comparisons.items()}
        arm_fields[arm] = {"lift": lifts, "verdict": primary.verdict}
        sentences.append(_describe_comparison(arm, control, METRIC_LABELS[primary_metric], primary, has_ended))
        if primary.verdict == "better":
            sentences += (
                f"However, its {METRIC_LABELS[metric]} is significantly lower."
                for metric in METRIC_LABELS
                if comparisons[metric].verdict == "worse"
            )
        growth_factors += filter(None, [primary.growth_factor])
    verdict = min((fields["verdict"] for fields in arm_fields.values()), key=_PRIORITY_ORDER.index)
    visitors_needed = None
    if growth_factors and not has_ended:
        additional_count = (min(growth_factors) - 1) * sum(moments.visitor_count for moments in arms.values())
        visitors_needed = round(float(f"{additional_count:.2g}"))
        sentences.append(f"If the difference stays as it is, a verdict needs about {visitors_needed:,} more visitors.")
    return {"arms": arm_fields, "verdict": verdict, "summary": " ".join(sentences), "visitors_needed": visitors_needed}


def _describe_comparison(arm: str, control: str, label: str, comparison: MetricComparison, has_ended: bool) -> str:
    if comparison.verdict == "too early":
        return f"It {'ended' if has_ended else 'is'} too early to tell {arm} from {control} in {label}."
    if comparison.verdict == "no difference":
        return f"{arm} is within {NEGLIGIBLE_LIFT:.0%} of {control} in {label}."
    change = "up from zero" if comparison.lift.value is None else f"{comparison.lift.value:+.1%}"
    return f"{arm} is {comparison.verdict} than {control}: {label} {change}."
