"""Commands that train, evaluate and choose models."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from ...models.config import GraphSettings, RecallSettings, TrainSettings
from ...models.errors import UserError
from ...streams.config import ConnectionSettings, ReadSettings, Settings
from .inputs import read_event_tables, read_item_updates
from .options import (
    OUTPUT_PATH_TYPE,
    DurationType,
    add_settings_options,
    impressions_option,
    items_option,
    json_option,
    log_argument,
    print_output,
)
from .scenarios import read_scenario_file
from .startup import initialize_role, install_stop_handlers


@click.command()
@click.argument("log", required=False)
@items_option
@impressions_option
@click.option("--every", type=DurationType(), help="Role: keep the history, and retrain on it this often.")
@json_option
@add_settings_options(ReadSettings, TrainSettings, ConnectionSettings, GraphSettings, RecallSettings)
def train(
    settings: Settings, log: str | None, items: str | None, impressions: str | None, every: int | None, as_json: bool
) -> None:
    """Train a model on a LOG and put it in service.

    Without a LOG, train on the history, and publish the model unless it scores worse than the one in service.
    """
    from ...batch.dataset import Dataset
    from ...batch.training.promotion import retrain_model, train_on_log
    from ...batch.training.scheduler import run_trainer

    if every is not None and log is not None:
        raise UserError("--every trains on the history: add the log to it with `swingstream backfill`")
    if every is not None:
        return run_trainer(*initialize_role(settings, "train"), every, install_stop_handlers())
    if log is None:
        outcome, reason, report = retrain_model(settings)
    else:
        dataset = Dataset.from_tables(
            read_event_tables(settings, log, impressions), read_item_updates(settings, items, log, impressions)
        )
        outcome, reason, report = train_on_log(dataset, settings)
    text = f"Published {report['version']}. {reason}." if outcome == "published" else f"Training {outcome}: {reason}."
    if log is not None and report["comparisons"]["recall"]["verdict"] == "worse":
        text += "\n`swingstream models --rollback` takes it out of service."
    print_output(as_json, text, outcome=outcome, reason=reason, **report)


@click.command()
@log_argument
@items_option
@impressions_option
@click.option("--test-from", metavar="TIME", help="Start of the test part. Default: the log's last tenth.")
@click.option("--test-to", metavar="TIME", help="End of the test part.")
@click.option("--test", metavar="LOG2", help="A later log to test on.")
@click.option(
    "--refresh", default="live", show_default=True, metavar="live|1h|never", help="How often rows are rebuilt."
)
@click.option("--allow-seen", is_flag=True, help="Items already seen may be recommended.")
@click.option("-k", "--k", type=click.IntRange(1, 1000), default=20, show_default=True, help="List length.")
@click.option("--max-cases", type=click.IntRange(1), help="Test on a random sample of this size.")
@click.option("--compare/--no-compare", default=True, help="Compare live with hourly and daily refresh.")
@click.option(
    "--scenario",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file of scenarios, as for `scenarios --apply`. The cases are replayed under each arm.",
)
@click.option("--predictions", type=OUTPUT_PATH_TYPE, help="Parquet file for every case's list.")
@click.option("--html", type=OUTPUT_PATH_TYPE, help="File for a report with plots.")
@json_option
@add_settings_options(ReadSettings, TrainSettings, GraphSettings, RecallSettings)
def evaluate(settings: Settings, log: str, refresh: str, html: Path | None, as_json: bool, **parameters: Any) -> None:
    """Train on the earlier part of a LOG, and replay the later part through the serving pipeline."""
    from ...batch.evaluation.evaluate import EvaluationConfig, run_evaluation
    from ...batch.evaluation.report import print_report, write_html
    from ...batch.evaluation.split import split_by_log, split_by_time
    from ...batch.training.replay_examples import LIVE_REFRESH_INTERVAL_MS

    refresh_interval_ms = (
        {"live": LIVE_REFRESH_INTERVAL_MS, "never": None}[refresh]
        if refresh in ("live", "never")
        else max(DurationType()(refresh), 1)
    )
    config = EvaluationConfig(
        refresh_interval_ms,
        parameters["k"],
        parameters["allow_seen"],
        parameters["max_cases"],
        parameters["compare"],
        parameters["predictions"],
        parameters["scenario"] and read_scenario_file(parameters["scenario"]),
    )
    tables = read_event_tables(settings, log, parameters["impressions"])
    updates = read_item_updates(settings, parameters["items"], log, parameters["impressions"])
    if parameters["test"] and (parameters["test_from"] or parameters["test_to"]):
        raise UserError("give either --test or --test-from, not both")
    if parameters["test"]:
        dataset, test_mask = split_by_log(tables, read_event_tables(settings, parameters["test"], None), updates)
    else:
        dataset, test_mask = split_by_time(
            tables, updates, parameters["test_from"], parameters["test_to"], settings.date_order
        )
    report = run_evaluation(dataset, test_mask, settings, config)
    click.echo(json.dumps(report)) if as_json else print_report(report)
    if html:
        write_html(report, log, html)


@click.command()
@click.option("--rollback", is_flag=True, help="Go back to the model that was in service before, and pin it there.")
@click.option("--use", metavar="VERSION", help="Put a version, or `recall`, in service, and pin it there.")
@click.option("--pin", metavar="VERSION", help="Never delete this version.")
@click.option("--unpin", metavar="VERSION", help="Let training replace or delete this version again.")
@json_option
@add_settings_options(ConnectionSettings)
def models(
    settings: Settings, rollback: bool, use: str | None, pin: str | None, unpin: str | None, as_json: bool
) -> None:
    """List the model versions with their held-out MRR@20, or change the one in service."""
    from ...streams.registry import ModelRegistry

    registry = ModelRegistry(settings.dir)
    if use:
        registry.activate_version(use)
    elif rollback:
        registry.roll_back()
    if pin:
        registry.pin_version(pin)
    if unpin:
        registry.unpin_version(unpin)
    lines = [f"In service: {registry.get_active_version()}"]
    if pinned_version := registry.get_pinned_version():
        lines[0] += f", pinned. New models wait until `swingstream models --unpin {pinned_version}`."
    for model in registry.describe_versions():
        description = model.get("error")
        if description is None:
            baseline_scores = ", ".join(f"{name} {score:.4f}" for name, score in model["mrr"].items() if name != "new")
            created_at = datetime.fromtimestamp(model["created"] / 1000, UTC)
            description = (
                f"{created_at:%Y-%m-%d %H:%M} UTC  {model['events']:>11,} events  "
                f"MRR {model['mrr']['new']:.4f} ({baseline_scores})"
            )
        if model["pinned"]:
            description += "  pinned"
        lines.append(f"{'*' if model['in_service'] else ' '} {model['version']:<8} {description}")
    print_output(
        as_json,
        "\n".join(lines),
        in_service=registry.get_active_version(),
        pinned=pinned_version,
        models=registry.describe_versions(),
    )


COMMANDS = (train, evaluate, models)
