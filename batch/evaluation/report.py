"""Renders an evaluation report as tables, for the terminal and for an HTML page with plots."""

import io
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import rich.table
from rich.console import Console

from ...streams.system import write_file_atomically

METHOD_LABELS = {
    "dmr": "DMR",
    "blend": "Unranked blend",
    "swing": "Swing alone",
    "coclick": "Co-click alone",
    "content": "Content alone",
    "trending": "Trending",
}
METHOD_COLOURS = dict(
    zip(METHOD_LABELS, ("#0b6bcb", "#6b7280", "#d97706", "#059669", "#db2777", "#9333ea"), strict=True)
)
REFRESH_MODES = ("live", "hourly", "daily")


class ReportTable(NamedTuple):
    """One section of the report. `report.html` reads its fields by name."""

    title: str
    note: str
    header: list[str]
    rows: list[list[str]]
    plot: Callable[[Any, dict[str, Any]], None] | None = None


def _format_estimate(estimate: dict[str, float], digits: int = 2) -> str:
    return f"{estimate['value']:.{digits}f} ± {estimate['margin']:.{digits}f}"


def build_tables(report: dict[str, Any]) -> list[ReportTable]:
    k = report["k"]
    tables = [
        ReportTable(
            "Next click",
            f"{report['cases']:,} cases among {report['catalogue']:,} items. Percent, with 95% intervals.",
            ["Method", f"HR@{k}", f"MRR@{k}", f"NDCG@{k}", "Coverage"],
            [
                [METHOD_LABELS[name], *map(_format_estimate, scores.values()), f"{report['coverage'][name]:.1f}"]
                for name, scores in report["methods"].items()
            ],
            _plot_hit_rates,
        ),
        ReportTable(
            "Recall",
            "How often the clicked item was recalled. The shortlist is what DMR ranked.",
            ["Channel", "Percent of cases"],
            [[name, _format_estimate(estimate)] for name, estimate in report["recall"].items()],
            _plot_recall,
        ),
    ]
    rows = [
        [
            name,
            f"{segment['cases']:,}",
            _format_estimate(segment["dmr"]["hr"]),
            _format_estimate(segment["dmr"]["mrr"]),
            _format_estimate(segment["blend"]["hr"]),
        ]
        for name, segment in report["parts"].items()
    ]
    note = "Never-clicked items had no interest before the test began."
    tables.append(ReportTable("Kinds of case", note, ["Cases of", "Number", f"HR@{k}", f"MRR@{k}", "Blend's HR"], rows))
    if arms := report.get("scenarios"):
        rows = [
            [
                " / ".join(filter(None, (arm["scenario"], arm["arm"]))) or "No rules",
                f"{arm['mean_length']:.1f} of {arm['n']}",
                *(_format_estimate(arm[metric]) for metric in ("hr", "mrr")),
                f"{arm['coverage']:.1f}",
                "" if arm["mean_price"] is None else f"{arm['mean_price']:,.2f}",
            ]
            for arm in arms
        ]
        note = "The same cases under each arm, at its own list length. A log can't show what a rule makes visitors do."
        tables.append(ReportTable("Scenarios", note, ["Arm", "Items", "HR", "MRR", "Coverage", "Mean price"], rows))
    if pages := report.get("product_pages"):
        rows = [
            [
                METHOD_LABELS[name],
                _format_estimate(scores["precision"]),
                "" if scores["flooding"] is None else f"{scores['flooding']:.1f}",
            ]
            for name, scores in pages["methods"].items()
        ]
        note = (
            "Precision: the percent of a page's ten items that are in its anchor's order, "
            f"over {pages['orders']:,} orders. "
            f"Flooding: the percent of {pages['pages']:,} selling items' pages that show the most listed item."
        )
        tables.append(ReportTable("Product pages", note, ["Method", "Precision", "Flooding"], rows))
    if refresh := report.get("refresh"):
        rows = [
            [
                METHOD_LABELS[method],
                name,
                _format_estimate(refresh[name][method]["hr"]),
                _format_estimate(refresh[name][method]["mrr"]),
            ]
            for method in refresh["live"]
            for name in REFRESH_MODES
        ]
        note = f"{refresh['cases']:,} cases. Rows and popularity are that stale; the model stays the one trained live."
        tables.append(
            ReportTable("What real time buys", note, ["Method", "Refresh", f"HR@{k}", f"MRR@{k}"], rows, _plot_refresh)
        )
    if impressions := report.get("impressions"):
        note = f"{impressions['impressions']:,} impressions in {impressions['lists']:,} lists."
        tables.append(
            ReportTable(
                "Impressions",
                note,
                ["AUC", "Log loss"],
                [[_format_estimate(impressions["auc"], 4), _format_estimate(impressions["log_loss"], 4)]],
            )
        )
    return tables


def print_report(report: dict[str, Any]) -> None:
    console = Console()
    for section in build_tables(report):
        table = rich.table.Table(*section.header)
        for row in section.rows:
            table.add_row(*row)
        console.print(f"\n[bold]{section.title}[/bold]. {section.note}", table, sep="\n", highlight=False)


def write_html(report: dict[str, Any], source: str, path: Path) -> None:
    from matplotlib.figure import Figure

    def render_plot(table: ReportTable) -> str:
        if table.plot is None:
            return ""
        figure = Figure(figsize=(6, 3.2), layout="constrained")
        svg = io.StringIO()
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        table.plot(axes, report)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return svg.getvalue()[svg.getvalue().index("<svg") :]

    template = jinja2.Template(
        (files("swingstream.batch.evaluation") / "report.html").read_text("utf-8"), autoescape=True
    )
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(
            template.render(source=source, sections=[(table, render_plot(table)) for table in build_tables(report)]),
            "utf-8",
        )


def _plot_hit_rates(axes: Any, report: dict[str, Any]) -> None:
    for name, curve in report["hit_curves"].items():
        axes.plot(range(1, len(curve) + 1), curve, label=METHOD_LABELS[name], color=METHOD_COLOURS[name])
    axes.set(xlabel="List length", ylabel="Hit rate, %", ylim=(0, None))
    axes.locator_params(axis="x", integer=True)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _plot_recall(axes: Any, report: dict[str, Any]) -> None:
    estimates = report["recall"]
    values, margins = ([estimate[key] for estimate in estimates.values()] for key in ("value", "margin"))
    axes.barh(list(estimates), values, xerr=margins, color=METHOD_COLOURS["dmr"])
    axes.set(xlabel="Cases whose clicked item was recalled, %", xlim=(0, 100))
    axes.invert_yaxis()


def _plot_refresh(axes: Any, report: dict[str, Any]) -> None:
    refresh = report["refresh"]
    for bar_offset, method in enumerate(refresh["live"], -1):
        values, margins = ([refresh[name][method]["mrr"][key] for name in REFRESH_MODES] for key in ("value", "margin"))
        bar_positions = [mode_index + bar_offset / 4 for mode_index in range(len(REFRESH_MODES))]
        axes.bar(bar_positions, values, 0.25, yerr=margins, label=METHOD_LABELS[method], color=METHOD_COLOURS[method])
    axes.set(xticks=range(len(REFRESH_MODES)), xticklabels=REFRESH_MODES, ylabel=f"MRR@{report['k']}, %")
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
