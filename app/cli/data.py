"""Commands that process a complete log."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import click

from ...models.config import GraphSettings
from ...streams.config import ConnectionSettings, ReadSettings, Settings
from .inputs import read_event_tables, read_item_updates
from .options import (
    OUTPUT_PATH_TYPE,
    add_settings_options,
    impressions_option,
    items_option,
    json_option,
    log_argument,
    print_output,
)
from .tuning import freeze_gc_objects

spark_option = click.option("--spark", metavar="MASTER", help="Run on Spark, such as spark://host:7077 or local[4].")


@click.command()
@log_argument
@items_option
@impressions_option
@click.option("--rate", type=click.FloatRange(0, min_open=True), help="Events a second. Default: no limit.")
@json_option
@add_settings_options(ReadSettings, ConnectionSettings)
def replay(
    settings: Settings, log: str, items: str | None, impressions: str | None, rate: float | None, as_json: bool
) -> None:
    """Send a LOG to Kafka."""
    from ...batch.publish import send_events, send_items
    from ...streams.kafka.cluster import KafkaCluster

    updates = read_item_updates(settings, items, log, impressions)
    item_count = len({update.external_id for update in updates})
    cluster = KafkaCluster(replace(settings, source_topic=None))  # a mapping for a topic also reads its export
    cluster.create_topics()
    producer = cluster.create_producer(linger_ms=0 if rate else 5)
    send_items(producer, settings.get_topic_name("items"), updates)
    event_count = send_events(
        producer, settings.get_topic_name("events"), read_event_tables(settings, log, impressions), rate
    )
    producer.close()
    print_output(
        as_json, f"Sent {event_count:,} events and {item_count:,} items.", events=event_count, items=item_count
    )


@click.command()
@log_argument
@click.option("--out", type=OUTPUT_PATH_TYPE, required=True, help="Parquet file to write.")
@spark_option
@json_option
@add_settings_options(ReadSettings, GraphSettings)
def swing(settings: Settings, log: str, out: Path, spark: str | None, as_json: bool) -> None:
    """Compute every item's Swing neighbours over a LOG."""
    from ...batch.spark.session import open_spark_session
    from ...batch.spark.swing import run_spark_swing
    from ...batch.swing import write_swing

    if spark:
        with open_spark_session(spark) as session:
            pair_count = run_spark_swing(session, log, out, settings)
    else:
        pair_count = write_swing(read_event_tables(settings, log, None, context=False), out, settings)
        freeze_gc_objects()
    print_output(as_json, f"Wrote {pair_count:,} pairs to {out}.", pairs=pair_count)


@click.command()
@log_argument
@items_option
@impressions_option
@spark_option
@json_option
@add_settings_options(ReadSettings, ConnectionSettings, GraphSettings)
def backfill(
    settings: Settings, log: str, items: str | None, impressions: str | None, spark: str | None, as_json: bool
) -> None:
    """Add a LOG to the history and load its state straight into Redis. Idempotent, and safe while streaming."""
    from ...batch.archive.archive import Archive
    from ...batch.backfill import backfill_events, backfill_items
    from ...batch.progress import show_progress
    from ...batch.spark.backfill import run_spark_backfill
    from ...batch.spark.session import open_spark_session
    from ...streams.refresh.refresher import drain_stale_rows
    from ...streams.state.client.redis_state import RedisState
    from ...streams.state.client.retry import call_with_retry
    from ...streams.state.recovery.pairing import pair_directory
    from ...streams.state.recovery.startup import open_state

    state = RedisState(settings)
    updates = read_item_updates(settings, items, log, impressions)
    item_count = len({update.external_id for update in updates})
    open_state(state)
    pair_directory(state)
    archive = Archive(settings.dir)
    backfill_items(updates, state, archive)
    with show_progress("Loading events", None):
        event_count = backfill_events(read_event_tables(settings, None if spark else log, impressions), state, archive)
        if spark:
            with open_spark_session(spark) as session:
                event_count += run_spark_backfill(session, log, settings)
    with show_progress("Computing rows", None):
        call_with_retry(lambda: drain_stale_rows(state))
    text = f"Loaded {event_count:,} events and {item_count:,} items."
    window_start = state.read_window_start()
    outside_window_count, retained_count = (
        (0, 0)
        if window_start is None
        else archive.count_backfilled_before(window_start, window_start - settings.retention_past_window_ms)
    )
    if window_start is not None and outside_window_count:
        text += (
            f"\n{outside_window_count:,} backfilled events are before "
            f"{datetime.fromtimestamp(window_start / 1000, UTC):%Y-%m-%d}, where"
            f" --window starts, so similarity leaves them out. "
            f"{retained_count:,} of them are known users' within --memory."
        )
    print_output(
        as_json,
        text,
        events=event_count,
        items=item_count,
        outside_window=outside_window_count,
        remembered=retained_count,
    )


COMMANDS = (replay, swing, backfill)
