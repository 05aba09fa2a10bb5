"""The `audience` command."""

from pathlib import Path

import click

from ...streams.config import Settings
from .options import OUTPUT_PATH_TYPE, add_settings_options, json_option, print_output


@click.command()
@click.argument("item_ids", metavar="ITEM...", nargs=-1, required=True)
@click.option("--out", type=OUTPUT_PATH_TYPE, default="audience.parquet", show_default=True, help="The Parquet file.")
@click.option("-n", "--n", type=click.IntRange(1), default=10_000, show_default=True, help="The most users to list.")
@json_option
@add_settings_options()
def audience(settings: Settings, item_ids: tuple[str, ...], out: Path, n: int, as_json: bool) -> None:
    """Write the known users who are most likely to want these items, and have not bought or disliked them."""
    from ...batch.audience import write_audience
    from ...streams.state.client.redis_state import RedisState
    from ...streams.state.recovery.startup import open_state

    state = RedisState(settings)
    open_state(state)
    user_count = write_audience(state, item_ids, n, out)
    print_output(as_json, f"Wrote {user_count:,} users to {out}.", users=user_count)


COMMANDS = (audience,)
