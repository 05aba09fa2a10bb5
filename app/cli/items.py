"""The `items` command."""

import click

from ...models.errors import UserError
from ...streams.config import ConnectionSettings, ReadSettings, Settings
from .options import add_settings_options, json_option, print_output


@click.command()
@click.argument("feed")
@click.option("--replace", is_flag=True, help="Delete the items that FEED lacks, and serve only the catalogue's items.")
@click.option("--force", is_flag=True, help="With --replace: even if that deletes over half, or FEED has bad rows.")
@click.option("--dry-run", is_flag=True, help="Print the changes, and send nothing.")
@json_option
@add_settings_options(ReadSettings, ConnectionSettings)
def items(settings: Settings, feed: str, replace: bool, force: bool, dry_run: bool, as_json: bool) -> None:
    """Send what has changed in the catalogue FEED to a running system."""
    from ...batch.catalogue_sync import CatalogueSync
    from ...batch.readers.items import open_catalogue
    from ...streams.kafka.cluster import KafkaCluster
    from ...streams.state.client.redis_state import RedisState
    from ...streams.state.recovery.startup import open_state

    state, cluster = RedisState(settings), KafkaCluster(settings)
    open_state(state)
    with open_catalogue(feed, settings) as catalogue:
        summary = CatalogueSync(state, cluster, catalogue).run_sync(replace, force, dry_run)
    lines = ["Dry run: nothing was sent."] if dry_run else []
    for outcome, count in summary.counts.items():
        examples = [repr(external_id[:60]) for external_id in summary.examples.get(outcome, ())]
        listing = f": {', '.join(examples)}{', …' if count > len(examples) else ''}" if examples else ""
        lines.append(f"{count:,} {outcome}{listing}")
    print_output(as_json, "\n".join(lines), **summary.counts, examples=summary.examples, dry_run=dry_run)
    if summary.error:
        raise UserError(summary.error)


COMMANDS = (items,)
