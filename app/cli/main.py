"""The `swingstream` command. Each subcommand imports its dependencies lazily, so that `--help` is fast."""

import logging
import sys

import click

from ...models.errors import UserError
from ...streams.errors import describe_error
from . import audience, data, inspection, items, models, query, recommend, roles, scenarios, state
from .tuning import configure_process


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="swingstream")
def cli() -> None:
    """A real-time session recommender. Start with `swingstream demo`.

    Settings come from flags, SWINGSTREAM_* variables or swingstream.toml, in that order.
    """


for module in (roles, data, inspection, items, models, recommend, audience, query, scenarios, state):
    for command in module.COMMANDS:
        cli.add_command(command)


def main() -> None:
    configure_process()
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("swingstream").setLevel(logging.INFO)
    # The Kafka clients log every reconnection attempt. The roles log each outage once instead.
    for logger_name in ("kafka", "aiokafka"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    try:
        cli(prog_name="swingstream")
    except Exception as error:
        if isinstance(error, UserError | OSError):
            click.echo(f"Error: {error}", err=True)
        elif (service := type(error).__module__.partition(".")[0]) in ("redis", "kafka"):
            advice = f"Check --{service}, or start `swingstream up`."
            click.echo(f"Error: {service.title()} failed: {describe_error(error).rstrip('.')}. {advice}", err=True)
        else:
            raise
        sys.exit(2 if isinstance(error, UserError) else 1)
