"""Divergence between Kafka, Redis and the event archive is repaired or reported."""

import os
import shutil
import signal
import time
from dataclasses import replace

import msgspec
import pytest
from harness import T0, wait_until
from local_servers import KafkaServer, RedisServer
from role_system import TrafficSystem
from state_checks import assert_equals_batch, read_stored_item

from swingstream.batch.archive.archive import Archive
from swingstream.batch.backfill import backfill_items
from swingstream.models.catalogue.entry import ItemUpdate
from swingstream.streams.checkpoints import (
    Checkpoint,
    compute_required_offsets,
    count_unarchived_records,
    count_unread_records,
)
from swingstream.streams.kafka.checkpointed_consumer import CHECK_INTERVAL_SECONDS
from swingstream.streams.kafka.topics import encode_json_arrays
from swingstream.streams.schema.event import Event
from swingstream.streams.state.client.redis_state import RedisState
from swingstream.streams.state.client.retry import UnavailableError
from swingstream.streams.state.online_store import OnlineStore
from swingstream.streams.state.recovery.checkpoint_store import CheckpointStore

WRITER_ROLES = ("ingest", "refresh", "train")


def test_required_offsets_exclude_records_that_kafka_redelivers():
    archived = {"events:t:0": Checkpoint(9), "events:t:0:1": Checkpoint(4), "items:backfill-a-7": Checkpoint(7)}
    assert compute_required_offsets({"events:t:0:1": Checkpoint(2)}, archived) == {
        "events:t:0": 9,
        "events:t:0:1": 2,
        "items:backfill-a-7": 7,
    }


def test_unarchived_count_covers_only_ended_generations():
    applied = {"events:t:0": Checkpoint(9, "a:8:1"), "events:t:1": Checkpoint(9), "events:t:2": Checkpoint(9, "b:8:1")}
    archived = {"events:t:0": Checkpoint(5, "a:4:1"), "events:t:0:1": Checkpoint()}
    archived |= {"events:t:2": Checkpoint(5, "a:4:1"), "events:t:2:1": Checkpoint()}  # from another topic's backup
    assert count_unarchived_records(applied, archived) == {"events:t:0": 4}


def test_checkpoint_from_other_topic_generation_is_ignored():
    checkpoints = (
        Checkpoint(5, "a:4:1"),
        Checkpoint(5),
        Checkpoint(5, "b:4:1"),
        Checkpoint(50, "a:49:1"),
        Checkpoint(),
    )
    assert [count_unread_records(checkpoint, "a", 2, 10) for checkpoint in checkpoints] == [5, 5, 8, 8, 8]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    with RedisServer(directory) as redis, KafkaServer(directory) as kafka:
        yield redis, kafka, directory


def create_system(servers, directory, **settings):
    return TrafficSystem(
        directory, kafka=servers[1].address, redis=servers[0].url, without_role=("score", "serve"), **settings
    )


@pytest.fixture(scope="module")
def system(servers, tmp_path_factory):
    with create_system(servers, tmp_path_factory.mktemp("system")) as system:
        yield system.start_roles(*WRITER_ROLES)


def assert_stores_consistent(system):
    system.wait_for_archive()
    system.wait_until_drained()
    assert_equals_batch(system.state, system.events)
    assert set(map(repr, system.read_archived_events())) == set(map(repr, system.events))
    system.wait_until_healthy()
    assert all(child.is_running for child in system.children.values())


def send_signal_to_roles(system, signal_number):
    for child in system.children.values():
        child.process.send_signal(signal_number)


def test_every_compression_codec_reaches_redis_and_archive(system):
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        producer = system.cluster.create_producer(compression_type=codec)
        producer.send(system.settings.get_topic_name("events"), msgspec.json.encode(system.generate_traffic())).get()
        producer.close()
    assert_stores_consistent(system)


def test_only_committed_transactions_are_applied_and_leave_no_lag(system):
    producer = system.cluster.create_producer(transactional_id="shop")
    producer.init_transactions()
    for index in range(60):
        producer.begin_transaction()
        should_abort = index % 3 == 2
        for record in encode_json_arrays(
            [Event("aborted", T0, "u1")] if should_abort else system.generate_traffic(10), 5
        ):
            producer.send(system.settings.get_topic_name("events"), record).get()
        producer.abort_transaction() if should_abort else producer.commit_transaction()
    producer.close()
    assert_stores_consistent(system)
    end_offsets = system.cluster.fetch_offsets(
        system.cluster.list_partitions([system.settings.get_topic_name("events")])
    )
    wait_until(
        lambda: all(
            system.cluster.fetch_committed_offsets("ingest")[partition].offset == end_offset
            for partition, end_offset in end_offsets.items()
        )
    )


def test_added_partition_is_consumed(system):
    topic = system.settings.get_topic_name("events")
    partition_count = len(system.cluster.list_partitions([topic]))
    with system.open_admin_client() as admin:
        admin.create_partitions({topic: partition_count + 1})
    wait_until(lambda: len(system.cluster.list_partitions([topic])) > partition_count)
    system.reconnect_producer()
    system.producer.send(topic, msgspec.json.encode(system.generate_traffic()), partition=partition_count).get()
    assert_stores_consistent(system)


@pytest.mark.parametrize("record_count", [2, 300], ids=["shorter", "longer"])
def test_recreated_topic_is_consumed_from_start_and_later_redis_loss_is_detected(system, record_count):
    system.send_events(system.generate_traffic(200), 10)
    assert_stores_consistent(system)
    send_signal_to_roles(system, signal.SIGSTOP)
    time.sleep(CHECK_INTERVAL_SECONDS)  # in production, a recreated topic takes longer to pass the old end offset
    system.recreate_topic("events")
    system.send_events(system.generate_traffic(record_count), 1)
    assert system.get_status()["lag"] == record_count
    send_signal_to_roles(system, signal.SIGCONT)
    assert_stores_consistent(system)
    if record_count == 2:
        system.state.connection.client.flushall()
        assert_stores_consistent(system)


def test_truncated_and_refilled_partition_is_detected(system, servers):
    _, kafka, directory = servers
    topic = system.settings.get_topic_name("events")
    segment_sizes = {path: path.stat().st_size for path in directory.glob(f"kafka/data/{topic}-?/*.log")}
    system.send_events(system.generate_traffic(200), 10)
    assert_stores_consistent(system)
    send_signal_to_roles(system, signal.SIGSTOP)
    kafka.kill()
    for path, size in segment_sizes.items():
        os.truncate(path, size)
    kafka.restart_server()
    wait_until(system.cluster.is_reachable)
    system.reconnect_producer()
    for partition in system.cluster.list_partitions([topic]):
        for record in encode_json_arrays(system.generate_traffic(100), 2):
            system.producer.send(topic, record, partition=partition.partition).get()
    send_signal_to_roles(system, signal.SIGCONT)
    assert_stores_consistent(system)


def simulate_retention(system):
    with system.open_admin_client() as admin:
        admin.delete_records(
            system.cluster.fetch_offsets(system.cluster.list_partitions([system.settings.get_topic_name("events")]))
        )


def test_archive_restores_records_expired_before_ingest(system):
    system.stop_roles("ingest")
    assert "ingest: not running" in system.get_health_problems()
    system.send_events(system.generate_traffic(200), 10)
    system.wait_for_archive()
    simulate_retention(system)
    system.start_roles("ingest")
    assert_stores_consistent(system)


def test_flushed_redis_is_unavailable_until_catalogue_is_rebuilt(system):
    backfill_items([ItemUpdate("i1", [1], {"available": False})], system.state, Archive(system.settings.dir))
    system.stop_roles("train")
    unshared_settings = replace(system.settings, dir=system.settings.dir / "not shared")
    store = OnlineStore(type(system.state)(unshared_settings))
    store.sync_caches()
    system.state.connection.client.flushall()
    with pytest.raises(UnavailableError):
        store.sync_caches()
    system.send_events(system.generate_traffic())
    system.start_roles("train")
    assert_stores_consistent(system)
    store.sync_caches()
    assert not read_stored_item(system.state, "i1").available


def test_reset_rebuilds_state_without_kafka_records_or_offsets(system):
    system.send_records("items", {"item_id": "i2", "available": False})
    system.send_events(system.generate_traffic())
    assert_stores_consistent(system)
    system.stop_roles(*WRITER_ROLES)
    simulate_retention(system)
    with system.open_admin_client() as admin:
        wait_until(
            lambda: (
                admin.delete_groups([system.settings.get_topic_name("ingest")])
                and not system.cluster.fetch_ingest_checkpoints()
            )
        )
    assert system.run_cli("reset", "--yes").returncode == 0
    system.state = RedisState(system.settings)  # the old client would report its last writes as lost
    system.checkpoint_store = CheckpointStore(system.state)
    assert not system.checkpoint_store.get_applied_checkpoints()
    system.start_roles("ingest", "refresh").send_events(system.generate_traffic())
    system.start_roles("train")
    assert_stores_consistent(system)
    assert not read_stored_item(system.state, "i2").available


def test_backup_restores_on_new_kafka_and_redis(system, kafka, redis_url, tmp_path):
    system.send_records("items", {"item_id": "i3", "available": False})
    system.send_events(system.generate_traffic())
    assert_stores_consistent(system)
    assert system.run_cli("backup", tmp_path / "backup").returncode == 0
    settings = {"prefix": system.settings.prefix, "without_role": ("score", "serve")}
    with TrafficSystem(tmp_path / "backup", kafka=kafka.address, redis=redis_url, **settings) as restored:
        restored.events = list(system.events)
        restored.send_events(restored.generate_traffic(), 2)
        restored.start_roles(*WRITER_ROLES)
        assert_stores_consistent(restored)
        assert not read_stored_item(restored.state, "i3").available


def test_commands_reject_copied_or_unpaired_data_directory(system, tmp_path, redis_url):
    system.send_events(system.generate_traffic())
    assert_stores_consistent(system)
    shutil.copytree(system.settings.dir, tmp_path / "copy", ignore=shutil.ignore_patterns(".partial-*"))
    (tmp_path / "other").mkdir()
    (tmp_path / "log.csv").write_text("user_id,item_id,timestamp\nu,i,1600000000\n")
    for arguments, overrides, expected_message in (
        (["reset", "--yes"], {"dir": tmp_path / "copy"}, "may be a copy"),
        (["reset", "--yes"], {"dir": tmp_path / "other"}, "belongs to another data directory"),
        (["backfill", tmp_path / "log.csv"], {"dir": tmp_path / "other"}, "belongs to another data directory"),
        (
            ["backfill", tmp_path / "log.csv"],
            {"redis": redis_url, "prefix": "elsewhere"},
            "is locked by a trainer with no heartbeat",
        ),
    ):
        result = system.run_cli(*arguments, **overrides)
        assert result.returncode == 2 and expected_message in result.stderr
    assert_equals_batch(system.state, system.events)


def test_unarchived_record_loss_is_reported(servers, tmp_path):
    with create_system(servers, tmp_path, partitions=1) as system:
        topic = system.settings.get_topic_name("events")
        system.start_roles("ingest", "train").wait_for_archive()
        system.stop_roles("train")
        system.send_events(system.generate_traffic(30), 1)
        wait_until(lambda: system.get_status()["lag"] == 0)
        simulate_retention(system)
        system.start_roles("train")
        wait_until(lambda: f"30 records of events:{topic}:0 were removed by retention" in system.get_health_problems())

        system.wait_for_archive()
        system.children["train"].wait_and_kill(0)
        system.send_events(system.generate_traffic(7), 1)
        wait_until(lambda: system.get_status()["lag"] == 0)
        system.recreate_topic("events", 1)
        system.start_roles("train")
        wait_until(lambda: f"7 records of events:{topic}:0 were lost by Kafka" in system.get_health_problems())

        # Simulate the permanent loss of the data directory, and adopt a new one.
        system.stop_roles("train")
        assert system.run_cli("adopt", "--yes", dir=tmp_path / "new").returncode == 0
        assert "belongs to another data directory" in system.get_health_problems()
