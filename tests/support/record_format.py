"""Writes `tests/formats/N` from a local stack of the installed release, on a simulated shop.

Run `python tests/support/record_format.py N` with that release's interpreter, and with the oldest supported
`redis-server` on PATH, so that every later Redis can load the snapshot.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import msgspec
import redis
from harness import ROOT, T0, wait_until

from swingstream.app.http.client import ApiClient
from swingstream.app.local.stack import LocalStack
from swingstream.batch.archive.archive import Archive
from swingstream.batch.backfill import backfill_events, backfill_items
from swingstream.batch.dataset import Dataset
from swingstream.batch.experiments.report import ReportQuery, build_report
from swingstream.batch.simulated_shop import simulate_shop
from swingstream.batch.training import train
from swingstream.models.core.clock import DAY_MS, MINUTE_MS
from swingstream.streams.config import Settings
from swingstream.streams.registry import ModelRegistry
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.item import validate_item
from swingstream.streams.schema.tables import to_event_table, to_events
from swingstream.streams.state.client.redis_state import RedisState

SCENARIOS = {
    "home": {
        "n": 12,
        "max_per": {"category": 6},
        "pin": [{"item_id": "elm-tent", "position": 0, "until": "2130-06-30"}],
        "arms": {
            "plain": {"share": 0.4},
            "2": {"share": 0.25, "model": "recall"},
            "cheap-first": {"share": 0.35, "boost": [{"where": {"price": {"lt": 30}}, "by": 2}]},
        },
    },
    "product page": {"strategy": "similar", "n": 8},
}
VISITORS = [{"user_id": f"shopper-{index}"} for index in range(30)] + [
    {"session_id": f"visit-{index}"} for index in range(30)
]
REQUESTS = [
    {"user_id": "shopper-1"},
    {"session_id": "visit-1199"},
    {"recent": ["elm-tent", "elm-lantern"], "filter": {"price": {"lt": 30}}},
    {"query": "camera bag"},
]


def dump_redis(client):
    """Return the commands that rebuild every key, because Redis cannot load a dump from a later version."""

    def build_commands(key):
        match client.type(key):
            case b"string":
                return [["SET", key, client.get(key)]]
            case b"set":
                return [["SADD", key, *client.smembers(key)]]
            case b"hash":
                return [["HSET", key, *sum(client.hgetall(key).items(), ())]]
            case b"zset":
                return [["ZADD", key, *sum((pair[::-1] for pair in client.zrange(key, 0, -1, withscores=True)), ())]]
            case b"stream":
                return [["XADD", key, entry, *sum(fields.items(), ())] for entry, fields in client.xrange(key)]
        raise ValueError(f"unsupported type of {key}")

    return [command for key in sorted(client.keys()) if not key.endswith(b"roles") for command in build_commands(key)]


def publish_models(shop, updates, settings):
    """Train a model with pre-ranking, which training itself selects only on a much larger log."""
    train.MIN_EXAMPLES_TO_TUNE_BUDGET, train.MAX_RELATIVE_LOSS = 0, 1
    train.CANDIDATE_BUDGETS = [budget for budget in train.CANDIDATE_BUDGETS if budget.finalists]
    registry = ModelRegistry(settings.dir)
    version = registry.publish_model(
        *train.train_model(Dataset.from_tables([to_event_table(shop.events)], updates), settings)
    )
    registry.activate_version(version)
    registry.pin_version(version)
    registry.record_requested_versions([version])


def send_traffic(client, shop):
    """Store the scenarios, request a list for each visitor, and let some of them click and buy. Return the arms."""
    for name, body in (SCENARIOS | {"retired": {"n": 3}}).items():
        client.call_api("PUT", f"/v1/scenarios/{name}", body)
    client.call_api("DELETE", "/v1/scenarios/retired")
    client.call_api(
        "POST", "/v1/items", [{"item_id": "elm-stove", "deleted": True}, {"item_id": "elm-mouse", "price": 5}]
    )
    events = [
        *shop.events[-200:],
        Event("elm-tent", T0 - DAY_MS, "leaver"),
        Event("elm-whisk", T0, "picky", type="hide"),
    ]
    arms = []
    for index, visitor in enumerate(VISITORS):
        result = client.call_api(
            "POST", "/v1/recommend", {"scenario": "home", "timestamp": T0 - 2 * MINUTE_MS, **visitor}
        )
        arms.append([visitor, result["arm"]])
        event = {"item_id": result["items"][1]["item_id"], "timestamp": T0 - MINUTE_MS, **visitor}
        events += [event | {"request_id": result["request_id"]}, event | {"type": "purchase", "value": 10}][: index % 3]
    client.call_api("POST", "/v1/events", msgspec.to_builtins(events))
    client.call_api("DELETE", "/v1/users", user_id="leaver")
    return arms


def record_format(format_version, directory):
    output_directory, shop = ROOT / "tests/formats" / format_version, simulate_shop(T0, session_count=1200)
    output_directory.mkdir()
    updates = [validate_item(dict(item), [T0 - 4 * DAY_MS, 0], None) for item in shop.items]
    settings = Settings(dir=directory, prefix=f"format{format_version}", port=0, click_results=False, partitions=2)
    publish_models(shop, updates, settings)
    with LocalStack(settings, DAY_MS) as stack:
        client, state, archive = ApiClient(stack.settings, stack.url), RedisState(stack.settings), Archive(directory)
        backfill_items(updates, state, archive)
        backfill_events([to_event_table(shop.events[-800:-200])], state, archive)
        expected = {"arms": send_traffic(client, shop), "scenarios": SCENARIOS}

        def count_pending():
            status = client.call_api("GET", "/v1/status")
            report = build_report(settings, ReportQuery("home"))
            list_count = sum(arm["lists"] for arm in report["arms"].values())
            return sum(status["lags"].values()) + status["stale_rows"] + len(VISITORS) - list_count

        # The report raises NotFoundError until its scenario is archived.
        wait_until(lambda: any(record.name == "home" for record in archive.data_directory.read_scenarios()))
        wait_until(lambda: count_pending() == 0)
        expected["events"] = [event for table in archive.iter_events() for event in to_events(table)]
        expected["update_count"] = archive.count_updates()
        expected["report"] = build_report(settings, ReportQuery("home"))
        expected["click_through"] = client.call_api("GET", "/v1/status")["click_through"]
        commands = dump_redis(redis.Redis.from_url(stack.settings.redis, protocol=2))
        expected["results"] = [[request, client.call_api("POST", "/v1/recommend", request)] for request in REQUESTS]

    (output_directory / "redis.msgpack").write_bytes(msgspec.msgpack.encode(commands))
    (output_directory / "expected.json").write_text(json.dumps(msgspec.to_builtins(expected)))
    for name in ("history", "models"):
        shutil.copytree(directory / name, output_directory / name, ignore=shutil.ignore_patterns(".*"))
    with tarfile.open(output_directory / "servers.tar.xz", "w:xz") as servers:
        for name in ("kafka", "redis"):
            servers.add(directory / name, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        record_format(sys.argv[1], Path(name))
