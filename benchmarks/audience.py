"""The time of `swingstream audience` on a simulated history of a million users."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from role_system import RoleSystem

from swingstream.batch.archive.archive import Archive
from swingstream.streams.schema.tables import EVENT_SCHEMA, encode_without_external_ids

from .kinds import SMALL_ITEM_COUNT
from .measure import run_command
from .servers import start_servers
from .simulated import generate_shop

USER_COUNT, EVENTS_PER_USER = 1_000_000, 10


def run(data_directory: Path, work_directory: Path) -> Iterator[str]:
    log_path, items_path = generate_shop(work_directory, SMALL_ITEM_COUNT)
    shop, random = pq.read_table(log_path, columns=["item_id", "timestamp", "type"]), np.random.default_rng(0)
    with start_servers() as settings, RoleSystem(**settings) as system:
        environment = system.build_environment()
        run_command("backfill", log_path, "--items", items_path, env=environment)
        for _ in range(EVENTS_PER_USER):  # only the event archive gets these events, since it alone is scanned
            events = shop.take(random.integers(len(shop), size=USER_COUNT))
            columns = dict(zip(events.column_names, events.columns, strict=True)) | {"user_id": np.arange(USER_COUNT)}
            table = pa.table({name: columns.get(name, pa.nulls(USER_COUNT)) for name in EVENT_SCHEMA.names})
            table = table.cast(EVENT_SCHEMA)
            Archive(system.settings.dir).add_events(table, encode_without_external_ids(table))
        for item_count, user_count in ((1, 10_000), (100, USER_COUNT)):
            arguments = *range(0, 50 * item_count, 50), "-n", user_count, "--out", work_directory / "audience.parquet"
            results = [run_command("audience", *arguments, "--json", env=environment) for _ in range(3)]
            yield f"{item_count} items, {json.loads(results[0].output)['users']:,} users written: {sorted(results)[1]}"
