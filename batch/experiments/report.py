"""Builds the report of one experiment, or of a scenario's whole traffic, and stores reports before they expire."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...models.catalogue.values import as_time, extend_to_end_of_day
from ...models.core.clock import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, get_wall_clock_ms
from ...models.errors import UserError
from ...streams.config import Settings
from ...streams.data_directory import DataDirectory
from ...streams.schema.experiments import Experiment, group_by_scenario, list_experiments
from ...streams.schema.scenario_record import ScenarioRecord
from ...streams.schema.timestamps import to_millis
from .comparison import METRIC_LABELS, compare_arms
from .statistics import OUTCOME_COLUMNS, REVENUE, compute_interval, has_sample_ratio_mismatch
from .totals import PRIOR_PERIOD_MS, ListSelection, ScenarioTotals, query_totals

ALL_TRAFFIC = "all"  # as an experiment id, it selects all of a scenario's lists; it then also names the only arm
SETTLING_PERIOD_MS = HOUR_MS  # after an experiment's end, until its report may be stored


class NotFoundError(UserError):
    """Neither the event archive nor the caller has a record of the scenario or the experiment."""


class ReportQuery(NamedTuple):
    """The parameters of a report. An empty one has its default."""

    scenario: str
    experiment: str | None = None  # by default the latest
    since: str | None = None
    until: str | None = None
    currency: str | None = None


REPORT_PARAMETERS = ("scenario", "experiment", "from", "to", "currency")  # the HTTP names of `ReportQuery`'s fields


def build_report(
    settings: Settings, query: ReportQuery, recent_revisions: Sequence[ScenarioRecord] = ()
) -> dict[str, Any]:
    """Return the report that `query` describes. `recent_revisions` may be newer than the archive's."""
    data_directory = DataDirectory(settings.dir)
    revisions = [
        record for record in (*data_directory.read_scenarios(), *recent_revisions) if record.name == query.scenario
    ]
    if not revisions:
        raise NotFoundError(f"the history has no scenario {query.scenario[:80]!r}")
    experiments = list_experiments(revisions)
    experiment = _find_experiment(experiments, query)
    if experiment and (report := data_directory.read_final_reports().get(_get_report_key(experiment))):
        if query.since or query.until or query.currency:
            report["warnings"].append("Its events have expired, so this is its stored report, for the whole period.")
        return report
    start = _parse_time(query.since, settings) if query.since else MIN_TIME_MS
    stop = int(extend_to_end_of_day(query.until, _parse_time(query.until, settings))) if query.until else MAX_TIME_MS
    if start >= stop:
        raise UserError("the report's start must lie before its end")
    selection = ListSelection(query.scenario, [ALL_TRAFFIC], start=start, stop=stop)
    if experiment:
        selection = _select_experiment(selection, experiment, is_first=experiment is experiments[-1])
    currency = query.currency.strip().upper() if query.currency else None
    totals = query_totals(settings, selection, experiment.start if experiment else MIN_TIME_MS, currency)
    report = {"scenario": query.scenario, "from": start if query.since else None, "to": stop if query.until else None}
    report |= _summarise_totals(totals, experiment)
    report["warnings"] = list(_iter_warnings(totals, experiment, settings))
    return report


def store_final_reports(settings: Settings, send_heartbeat: Callable[[], None], expiry_time: int) -> None:
    """Store the report of each ended experiment that needs rows from before `expiry_time`."""
    data_directory = DataDirectory(settings.dir)
    stored_keys = data_directory.read_final_reports().keys()
    for name, revisions in group_by_scenario(data_directory.read_scenarios()).items():
        for experiment in list_experiments(revisions):
            is_settled = experiment.end and experiment.end + SETTLING_PERIOD_MS < get_wall_clock_ms()
            key = _get_report_key(experiment)
            if is_settled and experiment.start - PRIOR_PERIOD_MS < expiry_time and key not in stored_keys:
                data_directory.add_final_report(key, build_report(settings, ReportQuery(name, experiment.id)))
                send_heartbeat()


def _get_report_key(experiment: Experiment) -> str:
    return f"{experiment.record.name}/{experiment.id}"


def _find_experiment(experiments: Sequence[Experiment], query: ReportQuery) -> Experiment | None:
    if not query.experiment:
        return next(iter(experiments), None)
    if query.experiment == ALL_TRAFFIC:
        return None
    for experiment in experiments:
        if experiment.id == query.experiment:
            return experiment
    choices = ", ".join([*(experiment.id for experiment in experiments[:5]), ALL_TRAFFIC])
    raise NotFoundError(
        f"the scenario {query.scenario!r} has no experiment {query.experiment[:80]!r}; it has {choices}"
    )


def _select_experiment(selection: ListSelection, experiment: Experiment, is_first: bool) -> ListSelection:
    """Narrow `selection` to `experiment`. Lists of version 1 have no experiment id, so time tells them apart."""
    shares = experiment.shares
    return selection._replace(
        arms=list(shares),
        experiment=experiment.design.id,
        start=selection.start if experiment.design.id or is_first else max(selection.start, experiment.start),
        stop=min(selection.stop, experiment.end or MAX_TIME_MS),
        is_split_uneven=max(shares.values()) > 1.05 * min(shares.values()),
    )


def _parse_time(text: str, settings: Settings) -> int:
    """Parse `text` to epoch milliseconds. Unlike an event's timestamp, it may be in the future."""
    time = as_time(text)
    return (
        int(min(time, MAX_TIME_MS - DAY_MS)) if time is not None and time > 0 else to_millis(text, settings.date_order)
    )


def _summarise_totals(totals: ScenarioTotals, experiment: Experiment | None) -> dict[str, Any]:
    summary: dict[str, Any] = {"experiment": None, "currency": totals.currency or None}
    if experiment:
        description = experiment.to_json_object()
        summary |= {"experiment": description.pop("id"), **description}
        summary |= compare_arms(totals.arms, experiment.design.primary_metric, has_ended=bool(experiment.end))
    else:
        summary |= {"arms": {}, "verdict": "no experiment", "summary": "These figures compare no arms."}
    summary["arms"] = {
        arm: {
            "share": experiment.shares[arm] if experiment else None,
            "visitors": moments.visitor_count,
            **dict(zip(OUTCOME_COLUMNS[:REVENUE], map(round, moments.sums.tolist()), strict=False)),
            "revenue": round(float(moments.sums[REVENUE]), 6),
            "revenue_by_currency": {
                currency: round(revenues.get(arm, 0), 6) for currency, revenues in totals.revenues.items()
            },
            **{metric: compute_interval(moments, metric)._asdict() for metric in METRIC_LABELS},
            **summary["arms"].get(arm, {}),
        }
        for arm, moments in totals.arms.items()
    }
    return summary


def _iter_warnings(totals: ScenarioTotals, experiment: Experiment | None, settings: Settings) -> Iterator[str]:
    if other_currencies := [currency or "no currency" for currency in totals.revenues if currency != totals.currency]:
        yield (
            f"Revenue covers only the orders in {totals.currency or 'no currency'}. "
            f"Those in {', '.join(other_currencies[:10])} are counted separately."
        )
    if totals.two_arm_count:
        yield f"{_format_visitor_count(totals.two_arm_count)} seen in two arms, and left out of the comparison."
    if totals.reassigned_count:
        yield (
            f"{_format_visitor_count(totals.reassigned_count)} assigned the same arm twice, as separate sessions. "
            "With unequal shares they would bias the comparison, so they are left out too."
        )
    if not experiment:
        return
    counts, shares = [moments.visitor_count for moments in totals.arms.values()], experiment.shares
    if has_sample_ratio_mismatch(counts, list(shares.values())):
        details = ", ".join(
            f"{arm} has {count / sum(counts):.1%} for {shares[arm]:.1%}"
            for arm, count in zip(shares, counts, strict=True)
        )
        yield f"The split of visitors is not the one that was set: {details}. Don't trust the verdict."
    if (experiment.end or get_wall_clock_ms()) - experiment.start > max(settings.history_age, settings.window):
        yield "The experiment is longer than --history-age, so its first anonymous visitors may have expired."


def _format_visitor_count(count: int) -> str:
    return "1 visitor was" if count == 1 else f"{count:,} visitors were"
