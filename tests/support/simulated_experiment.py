"""An A/B experiment on simulated shoppers, written directly to an event archive."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swingstream.batch.archive.archive import LISTS_SCHEMA, Archive
from swingstream.models.core.clock import DAY_MS
from swingstream.models.core.hashing import REQUEST_NAMESPACE, USER_NAMESPACE
from swingstream.streams.schema.experiments import build_revision
from swingstream.streams.schema.tables import EVENT_SCHEMA, encode_without_external_ids, hash_column

START_TIME_MS = 1_600_000_000_000
ARMS = {"a": {"share": 0.5}, "b": {"share": 0.5}}


def write_experiment(data_directory, name, visitor_count, seed, lift=0.0, lists_per_visitor=5):
    """Write the experiment, and return its number of result lists.

    Shoppers vary widely in impressions, click rate and spend. Arm b has a relative `lift` in clicks and orders.
    """
    random, archive = np.random.default_rng(seed), Archive(data_directory)
    archive.data_directory.add_scenarios([build_revision(name, {"arms": ARMS}, None, START_TIME_MS)])
    ids = pa.chunked_array([pa.array(random.integers(1 << 62, size=visitor_count)).cast(pa.string())])
    users, is_in_arm_b = hash_column(ids, USER_NAMESPACE), random.random(visitor_count) < 0.5
    click_rates = random.beta(1.2, 8, visitor_count) * (1 + lift * is_in_arm_b)
    visitor_indices = np.repeat(np.arange(visitor_count), random.geometric(1 / lists_per_visitor, visitor_count))
    times = START_TIME_MS + random.integers(7 * DAY_MS, size=len(visitor_indices))
    order = np.argsort(times, kind="stable")  # the default order of ties depends on the CPU
    visitor_indices, times = visitor_indices[order], times[order]
    requests = pa.chunked_array([pa.array(random.integers(1 << 62, size=len(visitor_indices))).cast(pa.string())])
    sessions = users[visitor_indices] ^ (times // (4 * DAY_MS))
    arms = pa.array(list(ARMS)).take(is_in_arm_b[visitor_indices].astype(int))
    columns = [
        times,
        pa.repeat(name, len(visitor_indices)),
        arms,
        users[visitor_indices],
        sessions,
        hash_column(requests, REQUEST_NAMESPACE),
        pa.repeat(START_TIME_MS, len(visitor_indices)),
    ]
    lists = pa.table(columns, schema=LISTS_SCHEMA)
    for start in range(0, len(lists), 300_000):
        archive._write_file(archive._make_file_path("lists", None), [lists.slice(start, 300_000)])

    clicked_rows = np.flatnonzero(random.random(len(visitor_indices)) < click_rates[visitor_indices])
    purchased_rows = clicked_rows[random.random(len(clicked_rows)) < 0.2]
    for rows, event_type, delay_ms in (
        (clicked_rows, "click", 1000),
        (purchased_rows, "purchase", 1000),
        (purchased_rows[::10], "refund", DAY_MS),
        (np.arange(len(visitor_indices)), "view", 1000),
        (np.arange(0, len(visitor_indices), 2), "view", -14 * DAY_MS),
    ):
        event_columns = {
            "user_id": ids.take(visitor_indices[rows]),
            "timestamp": times[rows] + delay_ms,
            "type": pa.repeat(event_type, len(rows)),
        }
        event_columns["item_id"] = pc.cast(pa.array(rows % 1000), pa.string())
        if event_type == "click":
            event_columns["request_id"] = requests.take(rows)
        elif event_type == "purchase":
            event_columns["value"] = random.lognormal(3, 0.8, len(rows))
        table = pa.table(
            {field.name: event_columns.get(field.name, pa.nulls(len(rows))) for field in EVENT_SCHEMA}
        ).cast(EVENT_SCHEMA)
        archive.add_events(table, encode_without_external_ids(table))
    return len(lists)
