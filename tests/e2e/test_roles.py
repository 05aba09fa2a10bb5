"""Runs the roles as separate processes against real Kafka and Redis servers."""

import asyncio
import json
from contextlib import closing

import aiokafka
import numpy as np
import pyarrow.parquet as pq
import pytest
import urllib3
from harness import T0, wait_until
from kafka import KafkaAdminClient
from role_system import RoleSystem
from state_checks import assert_equals_batch, read_stored_item, scan_stored_keys

from swingstream.batch.readers.events import read_events
from swingstream.batch.swing import write_swing
from swingstream.models.core.clock import HOUR_MS, get_wall_clock_ms
from swingstream.models.core.hashing import hash_item_id
from swingstream.streams.ingest.faust_app import create_faust_app
from swingstream.streams.kafka.topics import encode_json_arrays
from swingstream.streams.registry import ModelRegistry
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import to_events
from swingstream.streams.state.client.codec import unpack_rows


def test_shuffled_and_duplicated_globo_stream_equals_batch_swing(data, kafka, redis_url, tmp_path):
    small_limits = {
        "max_items_per_user": 5,
        "max_users_per_item": 50,
        "neighbours": 20,
        "max_events_per_user": 4,
        "window": 12 * HOUR_MS,
    }
    with RoleSystem(tmp_path, kafka=kafka.address, redis=redis_url, click_results=False, **small_limits) as system:
        log = next(read_events(data / "globo/events.parquet", system.settings, with_context=False)).slice(0, 120_000)
        random = np.random.default_rng(0)
        rows = random.permutation(np.append(np.arange(len(log)), random.integers(len(log), size=20_000)))
        system.start_roles("ingest", "refresh").send_events(to_events(log.take(rows)))
        system.wait_until_drained()

        expected = assert_equals_batch(system.state, log)
        user_counts = expected.sketches[:, 0]
        # The log is large enough to reach each limit.
        assert user_counts.max() > 50 and user_counts.sum() < 0.9 * len(log) and expected.swing.lengths.max() == 20
        assert system.state.read_window_start() > log["timestamp"][0].as_py()
        write_swing([log], tmp_path / "batch.parquet", system.settings)
        stored_rows = {key[-8:]: system.state.run_command("GET", key) for key in scan_stored_keys(system.state, "r:*")}
        lists = unpack_rows(list(stored_rows.values())).swing.lists()
        streamed_scores = {
            (int.from_bytes(key), neighbour_id): score
            for key, neighbours in zip(stored_rows, lists, strict=True)
            for neighbour_id, score, _ in neighbours.tolist()
        }
        pairs = pq.read_table(tmp_path / "batch.parquet").to_pylist()
        assert streamed_scores == pytest.approx(
            {(hash_item_id(pair["item_id"]), hash_item_id(pair["neighbour_id"])): pair["score"] for pair in pairs},
            rel=1e-4,
        )


@pytest.fixture(scope="module")
def system(kafka, redis_url, tmp_path_factory, shop):
    with RoleSystem(tmp_path_factory.mktemp("roles"), kafka=kafka.address, redis=redis_url) as system:
        system.start_roles("ingest", "refresh", "score").send_records("items", shop.items)
        system.send_events(shop.events)
        system.wait_until_drained()
        yield system


def read_results(system, key):
    return [result for record_key, result in system.read_topic("results") if record_key == key.encode()]


def read_metrics(system, role):
    port = next(
        heartbeat["metrics_port"] for heartbeat in system.get_status()["roles"].values() if heartbeat["role"] == role
    )
    return dict(
        line.rsplit(" ", 1)
        for line in urllib3.request("GET", f"http://127.0.0.1:{port}/metrics").data.decode().splitlines()
        if line[0] != "#"
    )


def test_click_result_includes_triggering_click(system):
    for count, item in enumerate(("elm-tent", "elm-camera"), 1):
        system.send_records("events", {"item_id": item, "session_id": "fresh", "timestamp": T0 + count})
        result = wait_until(lambda count=count: read_results(system, "fresh")[count - 1 :])[0]
        assert (result["cause"], result["session_id"], result["user_id"]) == ("click", "fresh", None)
        assert result["items"][0]["trigger"] == item and item not in [served["item_id"] for served in result["items"]]


def test_only_latest_click_in_burst_is_scored(system):
    system.send_records(
        "events",
        [
            {"item_id": item, "user_id": "hasty", "timestamp": T0 + index}
            for index, item in enumerate(["elm-tent"] * 30 + ["elm-whisk"])
        ],
    )
    assert len(wait_until(lambda: read_results(system, "hasty"))) == 1
    assert float(read_metrics(system, "ingest")['swingstream_clicks_dropped_total{reason="superseded"}']) >= 30


def test_stale_click_is_dropped_and_counted(system):
    name = 'swingstream_clicks_dropped_total{reason="stale"}'
    initial_count = float(read_metrics(system, "score").get(name, 0))
    trigger = b'[{"item_id": "a", "user_id": "late", "timestamp": 1}]'
    system.producer.send(
        system.settings.get_topic_name("triggers"), trigger, timestamp_ms=get_wall_clock_ms() - 60_000
    ).get()
    wait_until(lambda: float(read_metrics(system, "score").get(name, 0)) > initial_count)
    assert not read_results(system, "late")


def test_invalid_records_are_rejected_and_valid_records_are_ingested(system):
    system.send_records(
        "events", b"{oops", None, [{"item_id": "kept", "user_id": "mixed", "timestamp": T0}, {"item_id": "orphan"}]
    )
    system.send_records("items", {"title": "nameless"})
    rejected = wait_until(
        lambda: (
            len(records := system.read_topic("rejected")) >= 4
            and {rejection["input"]: rejection for _, rejection in records}
        )
    )
    assert "user_id or a session_id" in rejected['{"item_id":"orphan"}']["reason"]
    assert (
        rejected['{"item_id":"orphan"}']["origin"].items()
        >= {"topic": system.settings.get_topic_name("events"), "element": 1}.items()
    )
    assert {"{oops", "", '{"title":"nameless"}'} <= rejected.keys()
    system.wait_until_drained()
    assert "kept" in [
        item["item_id"]
        for item in system.request_via_kafka({"user_id": "mixed", "allow_seen": True, "n": 200})["items"]
    ]


def test_invalid_request_produces_error_result(system):
    assert ">= 1 - at `$.n`" in system.request_via_kafka({"n": -1})["error"]
    assert "neither an epoch time" in system.request_via_kafka({"timestamp": "10:" + "9" * 30})["error"]


def test_scorer_reads_every_compression_codec(system):
    codecs = ("gzip", "snappy", "lz4", "zstd")
    for codec in codecs:
        with closing(system.cluster.create_producer(compression_type=codec)) as producer:
            request = {"request_id": codec, "user_id": "packed", "exclude": ["compressible padding text"] * 50}
            producer.send(system.settings.get_topic_name("requests"), json.dumps(request).encode()).get()
    wait_until(lambda: {result["request_id"] for result in read_results(system, "packed")} == set(codecs))


def test_outdated_item_update_is_counted_and_future_timestamp_is_clamped(system):
    updates = [
        {"item_id": "dated", "price": 2, "available": True, "timestamp": get_wall_clock_ms() + 8 * HOUR_MS},
        {"item_id": "dated", "price": 1, "timestamp": T0},
        {"item_id": "dated", "available": False},
    ]
    system.send_records("items", updates[0])
    system.wait_until_drained()
    system.send_records("items", *updates[1:])
    system.wait_until_drained()
    assert read_stored_item(system.state, "dated").attributes == {"price": 2, "available": False}
    wait_until(lambda: read_metrics(system, "ingest")["swingstream_outdated_item_updates_total"] == "1.0")


def test_missing_role_is_reported(system):
    assert system.get_health_problems() == "train: not running; serve: not running"


def test_model_swap_drops_no_request(system, trained, request):
    assert system.request_via_kafka({})["model"] == "recall"
    registry = ModelRegistry(system.settings.dir)
    registry.publish_model(*trained)
    request.addfinalizer(
        lambda: registry.roll_back() and wait_until(lambda: system.request_via_kafka({})["model"] == "recall")
    )
    sent_count = 0

    def send_requests_and_check_swap():
        nonlocal sent_count
        system.send_records(
            "requests",
            *({"request_id": sent_count + index, "user_id": "steady", "recent": ["elm-tent"]} for index in range(20)),
        )
        sent_count += 20
        return any(result["model"] == "dmr-1" for result in read_results(system, "steady"))

    wait_until(send_requests_and_check_swap)
    results = wait_until(lambda: len(received := read_results(system, "steady")) == sent_count and received)
    assert sorted(int(result["request_id"]) for result in results) == list(range(sent_count))
    assert all(len(result["items"]) == 20 for result in results)


def test_click_through_is_counted_by_model_and_channel(system):
    def read_click_counts(channel):
        rows = (
            row for row in system.get_status()["click_through"] if (row["model"], row["channel"]) == ("recall", channel)
        )
        return next((np.array([row["shown"], row["clicked"]]) for row in rows), 0)

    initial_counts = read_click_counts(None), read_click_counts("candidates")
    result = system.request_via_kafka({"model": "recall", "candidates": ["x", "y", "z"], "only_candidates": True})
    click = Event("x", T0, "clicker", request_id=result["request_id"])
    system.send_records(
        "events",
        click,
        click,
        Event("never-shown", T0, "clicker", request_id=result["request_id"]),
        Event("y", T0, "clicker", request_id="unknown"),
        Event("z", T0, "clicker", type="dislike", request_id=result["request_id"]),
    )
    system.wait_until_drained()
    assert (
        (read_click_counts(None) - initial_counts[0]).tolist(),
        (read_click_counts("candidates") - initial_counts[1]).tolist(),
    ) == ([1, 1], [3, 1])


def test_faust_consumer_uses_configured_fetch_wait(system, tmp_path):
    async def get_consumer_fetch_wait_ms():
        app = create_faust_app(system.settings, "unused", tmp_path)
        consumer = app.consumer._thread._create_worker_consumer(app.transport)
        await consumer.stop()
        return consumer._fetch_max_wait_ms

    assert asyncio.run(get_consumer_fetch_wait_ms()) == 100
    assert aiokafka.AIOKafkaConsumer.__module__.startswith("aiokafka.")  # other consumers in the process are unchanged


def test_every_role_and_stage_has_metrics(system):
    system.request_via_kafka({"recent": ["elm-tent"], "filter": {"brand": "Elm"}, "max_per": {"category": 1}})
    for labels in ('kind="channel",stage="swing"', 'kind="filter",stage="filter"', 'kind="reranker",stage="max_per"'):
        for name in (f"swingstream_stage_{unit}_total{{{labels}}}" for unit in ("seconds", "items")):
            wait_until(lambda name=name: float(read_metrics(system, "score").get(name, 0)) > 0)
    for role, name in (
        ("ingest", "swingstream_events_total"),
        ("refresh", "swingstream_rows_refreshed_total"),
        ("score", 'swingstream_role_healthy{role="score"}'),
    ):
        assert float(read_metrics(system, role)[name]) > 0


def test_source_topic_feeds_state_archive_and_periodic_training(kafka, redis_url, tmp_path, shop):
    topic, source_type_names = "their-own.events", {"click": "Viewed", "cart": "Added", "purchase": "Ordered"}
    mapping = {
        "column": {
            "item_id": "lines[].sku",
            "user_id": "who.id",
            "session_id": "visit",
            "timestamp": "at",
            "type": "name",
        },
        "event_type": {name: event_type for event_type, name in source_type_names.items()},
    }
    with closing(KafkaAdminClient(bootstrap_servers=kafka.address)) as admin:
        admin.create_topics([topic], wait_for_metadata=True)
    with RoleSystem(
        tmp_path, kafka=kafka.address, redis=redis_url, source_topic=topic, click_results=False, **mapping
    ) as system:
        events = shop.events[:3000]
        source_events = [
            {
                "name": source_type_names[event.type],
                "lines": [{"sku": event.item_id}],
                "who": {"id": event.user_id},
                "visit": event.session_id,
                "at": event.timestamp,
            }
            for event in events
        ]
        for record in encode_json_arrays([*source_events, {"name": "Signed Up"}], 100):
            system.producer.send(topic, record).get()
        system.start_roles("ingest", "refresh", "train", commands={"train": ["train", "--every", "1s"]})
        system.wait_until_drained()
        assert_equals_batch(system.state, events)
        assert read_metrics(system, "ingest")["swingstream_skipped_total"] == "1.0" and not system.read_topic(
            "rejected"
        )
        wait_until(
            lambda: read_metrics(system, "train")['swingstream_trainings_total{outcome="published"}'] == "1.0", 180
        )
        assert [(model["version"], model["events"]) for model in system.get_status()["models"]] == [
            ("dmr-1", len(events))
        ]
