"""The `recommend` command: one list from the running system, or a list for each of many users."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from ...models.config import Strategy
from ...models.errors import UserError
from ...streams.config import Settings
from .options import OUTPUT_PATH_TYPE, add_settings_options, json_option, print_output, url_option
from .tuning import configure_role_process

if TYPE_CHECKING:
    from ..http.client import ApiClient


def _create_json_option(flag: str, example: str) -> Any:
    return click.option(flag, type=json.loads, metavar="JSON", help=f"Such as {example}.")


def _create_item_option(*declarations: str, about: str) -> Any:
    return click.option(*declarations, multiple=True, metavar="ITEM", help=f"{about} Can be repeated.")


@click.command()
@click.option("--user-id", "--user")
@click.option("--session-id", "--session")
@click.option("--users", metavar="FILE|all", help="A list for each of these users, or of all in the history.")
@click.option("--out", type=OUTPUT_PATH_TYPE, help="The Parquet file for those lists.")
@click.option("--preview", is_flag=True, help="With --users: the lists don't count as shown.")
@click.option("-n", "--n", type=int, help="How many items. Default: 20.")
@click.option("--scenario", help="A stored scenario.")
@click.option("--strategy", type=click.Choice(get_args(Strategy)), help="What the list is for. Default: next.")
@_create_item_option("--recent", about="An item just clicked.")
@_create_item_option("--anchor", "--anchors", "anchors", about="The list is about this item, not the history.")
@click.option("--query", help="Words that results must have in their titles.")
@_create_item_option("--candidate", "--candidates", "candidates", about="A candidate item that you supply.")
@click.option("--only-candidates", is_flag=True, default=None, help="Reorder them, and add nothing.")
@_create_json_option("--filter", '{"price": {"lte": 50}}')
@_create_json_option("--max-per", '{"category": 3}')
@_create_json_option("--boost", '[{"where": {"brand": "Elm"}, "by": 2}]')
@_create_json_option("--pin", '[{"item_id": "x", "position": 0}]')
@click.option("--objective", help="click, purchase or revenue.")
@_create_json_option("--frequency-cap", '{"count": 3, "period": "1d"}')
@click.option("--impression-discount/--no-impression-discount", default=None, help="Demote items that were shown.")
@_create_json_option("--lists", '[{"scenario": "a"}, {"scenario": "b"}]')
@click.option("--explore", type=float, metavar="SHARE", help="The fraction of the list for new items.")
@_create_item_option("--exclude", about="An item to leave out.")
@click.option("--allow-seen", is_flag=True, default=None, help="Seen items may be recommended.")
@click.option("--allow-seen-type", "seen_types", multiple=True, metavar="TYPE", help="--allow-seen for one event type.")
@_create_item_option("--explain", about="Trace this item through the pipeline.")
@click.option(
    "--field", "--fields", "fields", multiple=True, metavar="NAME", help="An attribute to show. Can be repeated."
)
@click.option("--model", help="A version, or `recall`.")
@_create_json_option("--context", '{"device": "phone"}')
@click.option("--timestamp", metavar="TIME")
@click.option("--request-id")
@_create_json_option("--request", '{"n": 5}: any fields, those of a --plugin too')
@url_option
@json_option
@add_settings_options()
def recommend(
    settings: Settings,
    url: str | None,
    as_json: bool,
    users: str | None,
    out: Path | None,
    preview: bool,
    seen_types: tuple[str, ...],
    request: Any,
    **parameters: Any,
) -> None:
    """Show the ranked list for a user or session, or write the lists of many --users."""
    from ..http.client import ApiClient

    if not isinstance(request or {}, dict):
        raise UserError("--request must be a JSON object")
    if (users is None) != (out is None):
        raise UserError("--users and --out go together")
    if preview and not users:
        raise UserError("--preview needs --users")
    parameters["allow_seen"] = parameters["allow_seen"] or seen_types
    request_fields = (request or {}) | {name: value for name, value in parameters.items() if value not in (None, ())}
    if users and out:
        return _write_user_lists(settings, users, request_fields, out, preview, as_json)
    client = ApiClient(settings, url)
    result = client.call_api("POST", "/v1/recommend", request_fields)
    click.echo(json.dumps(result) if as_json else "\n".join(_format_result(result, client)))


def _write_user_lists(
    settings: Settings, users: str, request_fields: dict[str, Any], output_path: Path, is_preview: bool, as_json: bool
) -> None:
    from ...batch.readers.users import read_users
    from ...batch.user_lists import drop_forgotten_users, list_archived_users, write_user_lists
    from ...streams.state.client.redis_state import RedisState
    from ...streams.state.client.retry import UnavailableError
    from ...streams.state.recovery.startup import open_state

    if single_request_fields := request_fields.keys() & {"user_id", "session_id", "request_id", "explain", "lists"}:
        raise UserError(f"--{min(single_request_fields).replace('_', '-')} is for one request, not for --users")
    external_user_ids = list_archived_users(settings.dir) if users == "all" else read_users(users, settings)
    state = RedisState(settings)
    open_state(state)
    requested_count, external_user_ids = len(external_user_ids), drop_forgotten_users(state, external_user_ids)
    configure_role_process("score", settings)
    try:
        row_count, warnings = write_user_lists(state, external_user_ids, request_fields, output_path, is_preview)
    except UnavailableError as error:
        raise UserError(f"{error}: try again later") from error
    if len(external_user_ids) < requested_count:
        warnings.append(f"Left out {requested_count - len(external_user_ids):,} forgotten users.")
    text = "\n".join([f"Wrote {row_count:,} items for {len(external_user_ids):,} users to {output_path}.", *warnings])
    print_output(as_json, text, users=len(external_user_ids), rows=row_count, warnings=warnings)


def _format_result(result: dict[str, Any], client: ApiClient) -> Iterator[str]:
    if "lists" in result:
        for list_result in result["lists"]:
            yield from [list_result["error"]] if "error" in list_result else _format_result(list_result, client)
        return
    labels = client.fetch_item_labels(item["item_id"] for item in result["items"])
    scenario_text = "".join(f", {name} {result[name]}" for name in ("scenario", "arm") if name in result)
    yield f"Ranked by {result['model']}{scenario_text}"
    for item in result["items"]:
        reason = ", from ".join(filter(None, (item["channel"], item["trigger"])))
        attributes = f"  {json.dumps(item['attributes'], ensure_ascii=False)}" if "attributes" in item else ""
        yield f"{item['score']:9.4f}  {labels[item['item_id']]}  ({reason}){attributes}"
    yield from (explanation["sentence"] for explanation in result.get("explain", ()))
    yield from result.get("warnings", ())


COMMANDS = (recommend,)
