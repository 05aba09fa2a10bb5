"""Prints a scenario's report to the terminal."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...streams.schema.timestamps import format_utc_time
from .comparison import METRIC_LABELS


def describe_experiment(experiment: Mapping[str, Any]) -> str:
    """Return one line with the experiment's id, arms, primary metric, period and outcome."""
    arms = ", ".join(f"{name} {arm['share']:.0%}" for name, arm in experiment["arms"].items())
    end = format_utc_time(experiment["end"]) if experiment["end"] else "now"
    period = f"{format_utc_time(experiment['start'])} to {end}"
    outcome = f", finished with {experiment['winner']}" if experiment["winner"] else ""
    return f"{experiment['id']}: {arms}, by {METRIC_LABELS[experiment['primary_metric']]}, {period}{outcome}"


def print_report(report: Mapping[str, Any]) -> None:
    arms = report["arms"]
    table = Table("", *arms)
    for name in ("visitors", "lists", "clicks", "orders"):
        table.add_row(name.capitalize(), *(f"{arm[name]:,}" for arm in arms.values()))
    for currency in next(iter(arms.values()))["revenue_by_currency"] or [""]:
        revenues = (arm["revenue_by_currency"].get(currency, 0) for arm in arms.values())
        table.add_row(Text(f"Revenue {currency}"), *(f"{revenue:,.2f}" for revenue in revenues))
    for metric, title in METRIC_LABELS.items():
        table.add_section()
        format_spec = {"click_through": ".2%", "orders_per_visitor": ".4f"}.get(metric, ",.2f")
        table.add_row(title.capitalize(), *(_format_interval(arm[metric], format_spec) for arm in arms.values()))
        if any("lift" in arm for arm in arms.values()):
            table.add_row(
                "  lift",
                *(_format_interval(arm["lift"][metric], "+.1%") if "lift" in arm else "" for arm in arms.values()),
            )
    console = Console(markup=False, highlight=False)
    title = f"Scenario {report['scenario']}"
    if report["experiment"]:
        title += f", experiment {describe_experiment({'id': report['experiment'], **report})}"
    console.print(f"{title}. Intervals are 95%.")
    console.print(table)
    console.print("\n".join([report["summary"], *(f"Warning: {warning}" for warning in report["warnings"])]))


def _format_interval(interval: Mapping[str, float | None], format_spec: str) -> str:
    if interval["value"] is None:
        return "unknown"
    bounds = (
        "" if interval["low"] is None else f" ({interval['low']:{format_spec}} to {interval['high']:{format_spec}})"
    )
    return f"{interval['value']:{format_spec}}{bounds}"
