"""Commands for scenarios and their reports."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from ...models.errors import UserError
from ...streams.config import Settings
from .options import add_settings_options, json_option, url_option
from .query import CommandOutput, require_one_value, wrap_api_command

if TYPE_CHECKING:
    from ..http.client import ApiClient


@click.command()
@click.option(
    "--apply",
    "file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A JSON or TOML file of scenarios by name. None is saved unless all are valid.",
)
@click.option("--prune", is_flag=True, help="With --apply: delete those that the file doesn't have.")
@click.option("--delete", multiple=True, metavar="NAME")
@click.option("--finish", metavar="NAME", help="End this scenario's experiment, and keep the fields of --arm.")
@click.option("--arm")
@click.option("--experiments", metavar="NAME", help="List this scenario's experiments.")
@click.option("--revisions", metavar="NAME", help="List this scenario's revisions.")
@click.option("--restore", metavar="NAME", help="Save this scenario's --revision again.")
@click.option("--revision")
@wrap_api_command
def scenarios(
    client: ApiClient,
    file: Path | None,
    prune: bool,
    delete: tuple[str, ...],
    finish: str | None,
    arm: str | None,
    experiments: str | None,
    revisions: str | None,
    restore: str | None,
    revision: str | None,
) -> CommandOutput:
    """List the scenarios, or change them. With --json, the list is a file for --apply."""
    if prune and not file:
        raise UserError("--prune needs --apply")
    if (finish is None) != (arm is None) or (restore is None) != (revision is None):
        raise UserError("--finish goes together with --arm, and --restore with --revision")
    if sum(map(bool, (file or delete, finish, experiments, revisions, restore))) > 1:
        raise UserError("--finish, --restore, --experiments and --revisions can't be combined with another action")
    if experiments:
        return _list_experiments(client, experiments)
    if revisions:
        return _list_revisions(client, revisions)
    if finish:
        body = client.call_api("POST", f"{_get_scenario_path(finish)}/finish", {"arm": arm})
        return {finish: body}, [f"Finished the experiment of {finish} with {arm}."]
    if restore:
        earlier_ids = _read_running_experiment_ids(client, restore)
        body = client.call_api("POST", f"{_get_scenario_path(restore)}/restore", {"revision": revision})
        changes = _describe_experiment_changes(client, restore, earlier_ids)
        return {restore: body}, [f"Restored revision {revision} of {restore}.", *changes]
    lines = _apply_file(client, file, prune, delete)
    stored_scenarios = client.call_api("GET", "/v1/scenarios")["scenarios"]
    lines += [f"{name}  {json.dumps(body, ensure_ascii=False)}" for name, body in stored_scenarios.items()]
    return stored_scenarios, lines or ["No scenarios. Store some with `swingstream scenarios --apply FILE`."]


def _apply_file(client: ApiClient, file: Path | None, prune: bool, delete: tuple[str, ...]) -> list[str]:
    """Save the changed scenarios of `file`, delete scenarios, and return a message for each change."""
    file_scenarios = read_scenario_file(file) if file else {}
    for name, body in file_scenarios.items():
        if error := client.send_request("PUT", _get_scenario_path(name), body, check=1).get("error"):
            raise UserError(f"{file}, scenario {name}: {error}")
    stored_scenarios = client.call_api("GET", "/v1/scenarios")["scenarios"]
    messages = []
    for name, body in file_scenarios.items():
        if stored_scenarios.get(name) != body:
            earlier_ids = _read_running_experiment_ids(client, name) if name in stored_scenarios else set()
            client.call_api("PUT", _get_scenario_path(name), body)
            messages += f"Saved {name}.", *_describe_experiment_changes(client, name, earlier_ids)
    for name in dict.fromkeys([*delete, *(name for name in stored_scenarios if prune and name not in file_scenarios)]):
        client.call_api("DELETE", _get_scenario_path(name))
        messages.append(f"Deleted {name}.")
    return messages


def _read_running_experiment_ids(client: ApiClient, name: str) -> set[str]:
    experiments = client.call_api("GET", f"{_get_scenario_path(name)}/experiments")["experiments"]
    return {experiment["id"] for experiment in experiments if experiment["end"] is None}


def _describe_experiment_changes(client: ApiClient, name: str, earlier_ids: set[str]) -> list[str]:
    current_ids = _read_running_experiment_ids(client, name)
    return [
        *(f"Ended experiment {experiment_id} of {name}." for experiment_id in earlier_ids - current_ids),
        *(f"Started experiment {experiment_id} of {name}." for experiment_id in current_ids - earlier_ids),
    ]


def _list_experiments(client: ApiClient, name: str) -> CommandOutput:
    from ...batch.experiments.printing import describe_experiment

    response = client.call_api("GET", f"{_get_scenario_path(name)}/experiments")
    return response, list(map(describe_experiment, response["experiments"])) or [f"{name} has had no experiment."]


def _list_revisions(client: ApiClient, name: str) -> CommandOutput:
    from ...streams.schema.timestamps import format_utc_time

    response = client.call_api("GET", f"{_get_scenario_path(name)}/revisions")
    return response, [
        f"{revision['revision']}  {format_utc_time(revision['time'])}  "
        + ("deleted" if revision["scenario"] is None else json.dumps(revision["scenario"], ensure_ascii=False))
        for revision in response["revisions"]
    ]


def _get_scenario_path(name: str) -> str:
    return f"/v1/scenarios/{quote(name, safe='')}"


def read_scenario_file(path: Path) -> dict[str, Any]:
    import msgspec

    try:
        text = path.read_text("utf-8-sig")
        decode: Any = msgspec.toml.decode if path.suffix.lower() == ".toml" else msgspec.json.decode
        return msgspec.to_builtins(decode(text, type=dict[str, dict[str, Any]]))  # converts TOML dates to strings
    except (ValueError, msgspec.MsgspecError) as error:
        raise UserError(
            f"{path} must hold scenarios by name, as JSON or, if it ends in .toml, TOML: {error}"
        ) from error


@click.command()
@click.argument("name", required=False)
@click.option("--scenario", hidden=True)
@click.option("--experiment", metavar="ID|all", help="Default: the latest. `all` is the scenario's whole traffic.")
@click.option("--from", "since", metavar="TIME", help="Narrows the period.")
@click.option("--to", "until", metavar="TIME", help="Narrows the period. A date stands for that whole day.")
@click.option("--currency", help="The currency of the compared revenue. Default: that of the most orders.")
@url_option
@json_option
@add_settings_options()
def report(
    settings: Settings, name: str | None, scenario: str | None, url: str | None, as_json: bool, **parameters: str | None
) -> None:
    """Report on an experiment of the scenario NAME. Reads the history in --dir if it exists, or else calls the API."""
    from ...batch.experiments.printing import print_report
    from ...batch.experiments.report import REPORT_PARAMETERS, NotFoundError, ReportQuery, build_report
    from ..http.client import ApiClient

    query = ReportQuery(require_one_value(name, scenario, name="scenario"), **parameters)
    http_query = {parameter: value or "" for parameter, value in zip(REPORT_PARAMETERS, query, strict=True)}
    if url or not (settings.dir / "history").exists():
        report_data = ApiClient(settings, url).call_api("GET", "/v1/report", **http_query)
    else:
        try:
            report_data = build_report(settings, query)
        except NotFoundError as error:
            try:  # a scenario that was just saved is in Redis before it is in the event archive
                report_data = ApiClient(settings).call_api("GET", "/v1/report", **http_query)
            except UserError:
                raise UserError(f"{settings.dir}: {error}") from None
    click.echo(json.dumps(report_data)) if as_json else print_report(report_data)


COMMANDS = (scenarios, report)
