"""The `inspect` command."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click
import tomli_w

from ...models.config import GraphSettings
from ...streams.config import ReadSettings, Settings
from .options import CONFIG_FILE, add_settings_options, items_option, json_option, log_argument

if TYPE_CHECKING:
    from ...batch.inspection import Inspection


@click.command()
@log_argument
@items_option
@json_option
@add_settings_options(ReadSettings, GraphSettings)
def inspect(settings: Settings, log: str, items: str | None, as_json: bool) -> None:
    """Show how a LOG would be read, and what looks wrong with it. Nothing is loaded."""
    from ...batch.inspection import inspect_log

    inspection = inspect_log(log, items, settings)
    click.echo(json.dumps(asdict(inspection)) if as_json else "\n".join(_format_inspection(inspection)))


def _format_inspection(inspection: Inspection) -> Iterator[str]:
    yield f"{inspection.events:,} events" + (
        f", from {inspection.first} to {inspection.last}" if inspection.events else ""
    )
    yield "\nColumns"
    for field, column in inspection.columns.items():
        yield f"  {field:<13}{column}"
    yield "\nIds"
    for field, statistics in inspection.ids.items():
        if statistics["distinct"]:
            most_frequent_text = f"the busiest is {statistics['busiest'][:60]!r}, with {statistics['its_events']:,}"
            yield (
                f"  {field:<13}{statistics['distinct']:,} on "
                f"{statistics['events'] / inspection.events:.0%} of the events; {most_frequent_text}"
            )
        else:
            yield f"  {field:<13}none"
    yield "\nTypes"
    for name, statistics in inspection.types.items():
        yield f"  {name[:60]:<19} {statistics['events']:>12,}  weight {statistics['weight']:g}"
    reason_counts_by_title = {
        "Rows dropped": inspection.bad_rows,
        "Events skipped": inspection.skipped,
        "Values dropped": inspection.ignored_fields,
    }
    if catalogue := inspection.catalogue:
        yield f"\nCatalogue\n  {catalogue['items']:,} items, of which {catalogue['available']:,} are available"
        yield (
            f"  It knows {catalogue['clicked_items_known']:,} of "
            f"{inspection.ids['item_id']['distinct']:,} clicked items"
        )
        yield f"  Attributes: {', '.join(catalogue['attributes'][:50]) or 'none'}"
        reason_counts_by_title |= {
            "Its rows dropped": catalogue["bad_rows"],
            "Its values dropped": catalogue["ignored_fields"],
        }
    for title, reason_counts in reason_counts_by_title.items():
        if reason_counts:
            yield f"\n{title}"
            yield from (f"  {count:>10,}  {reason}" for reason, count in list(reason_counts.items())[:20])
    yield "\nTo check" if inspection.warnings else "\nNothing looks wrong."
    yield from (f"  - {warning}" for warning in inspection.warnings)
    if inspection.suggested:
        yield f"\n# Suggested {CONFIG_FILE}\n{tomli_w.dumps(inspection.suggested)}".rstrip()
    else:
        yield f"\nNo {CONFIG_FILE} is needed."


COMMANDS = (inspect,)
