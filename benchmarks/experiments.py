"""The experiment report on simulated shoppers: its error rates and power, and its duration on a large experiment."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import NormalDist, median

import numpy as np
from simulated_experiment import write_experiment
from simulated_looks import iter_daily_moments

from swingstream.batch.experiments.comparison import METRIC_LABELS, compare_metric
from swingstream.batch.experiments.statistics import ALPHA, ArmMoments, compute_difference_margin, estimate_metric
from swingstream.streams.schema.scenario_record import Metric

from .measure import run_command

TREATMENT_SHARES = (0.5, 0.1, 0.05)
NULL_RUN_COUNT, NULL_VISITOR_COUNT = 1000, 12_000
POWER_RUN_COUNT, POWER_VISITOR_COUNT = 200, 30_000
POWER_LIFTS: dict[Metric, float] = {"click_through": 0.07, "orders_per_visitor": 0.25, "revenue_per_visitor": 0.5}
# A fixed-horizon test of all three metrics, with each arm's own variance and the Bonferroni correction.
FIXED_CRITICAL_VALUE = NormalDist().inv_cdf(1 - ALPHA / len(METRIC_LABELS) / 2)


def is_fixed_test_significant(arms: Mapping[str, ArmMoments], metric: Metric) -> bool:
    control, treatment = (estimate_metric(arm, metric) for arm in arms.values())
    return abs(treatment.value - control.value) > compute_difference_margin(control, treatment, FIXED_CRITICAL_VALUE)


def has_verdict(looks: list[dict[str, ArmMoments]], metric: Metric, verdicts: tuple[str, ...]) -> bool:
    return any(compare_metric(arms["a"], arms["b"], metric, ALPHA).verdict in verdicts for arms in looks)


def measure_false_verdicts(treatment_share: float) -> str:
    rng, counts = np.random.default_rng(0), Counter[str]()
    for _ in range(NULL_RUN_COUNT):
        looks = list(iter_daily_moments(rng, NULL_VISITOR_COUNT, treatment_share))
        counts.update(
            {label: has_verdict(looks, metric, ("better", "worse")) for metric, label in METRIC_LABELS.items()}
        )
        counts["fixed test, read once"] += any(is_fixed_test_significant(looks[-1], metric) for metric in METRIC_LABELS)
    rates = ", ".join(f"{label} {count / NULL_RUN_COUNT:.1%}" for label, count in counts.items())
    return f"false verdicts with {treatment_share:.0%} in the treatment: {rates}"


def measure_power(metric: Metric, lift: float) -> str:
    rng, detected_count, fixed_count = np.random.default_rng(0), 0, 0
    for _ in range(POWER_RUN_COUNT):
        looks = list(iter_daily_moments(rng, POWER_VISITOR_COUNT, 0.5, lift=lift))
        detected_count += has_verdict(looks, metric, ("better",))
        fixed_count += is_fixed_test_significant(looks[-1], metric)
    return (
        f"power for {lift:+.0%} in {METRIC_LABELS[metric]}: {detected_count / POWER_RUN_COUNT:.0%}; "
        f"fixed test, read once: {fixed_count / POWER_RUN_COUNT:.0%}"
    )


def measure_duration(work_directory: Path, visitor_count: int) -> str:
    experiment_directory = work_directory / f"experiment-{visitor_count}"
    if not experiment_directory.exists():
        write_experiment(experiment_directory, "home", visitor_count, 0)
    results = [run_command("report", "home", "--dir", experiment_directory, "--json") for _ in range(3)]
    list_count = sum(arm["lists"] for arm in json.loads(results[0].output)["arms"].values())
    median_seconds, peak_gib = median(result.seconds for result in results), max(result.peak_gib for result in results)
    return f"`report` on {list_count:,} lists: median {median_seconds:.1f} s, peak {peak_gib:.1f} GiB"


def run(data_directory: Path, work_directory: Path) -> Iterator[str]:
    yield from map(measure_false_verdicts, TREATMENT_SHARES)
    yield from (measure_power(metric, lift) for metric, lift in POWER_LIFTS.items())
    yield from (measure_duration(work_directory, visitor_count) for visitor_count in (200_000, 2_000_000))
