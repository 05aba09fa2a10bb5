"""The trainer and `backup` with damaged files and a full disk, on real Kafka and Redis."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event as StopFlag

import pytest
from click.testing import CliRunner
from file_damage import damage_file
from harness import T0, wait_until
from reference_dmr import create_random_ranker
from role_system import RoleSystem
from state_checks import assert_equals_batch, generate_random_events

from swingstream.app.cli.state import backup
from swingstream.app.local.processes import LOOPBACK, find_free_port
from swingstream.batch.archive.archive import Archive, drop_forgotten_events
from swingstream.batch.archive.backup import create_backup
from swingstream.batch.archive.completeness import wait_until_archived
from swingstream.batch.training.scheduler import run_trainer
from swingstream.models.core.hashing import hash_user_id
from swingstream.models.errors import UserError
from swingstream.streams.checkpoints import OffsetRange
from swingstream.streams.config import ROLES, STACK_FILE
from swingstream.streams.data_directory import DataDirectory
from swingstream.streams.ingest.decoded_batch import RecordDecoder
from swingstream.streams.kafka.cluster import KafkaCluster
from swingstream.streams.refresh.refresher import drain_stale_rows
from swingstream.streams.registry import ModelRegistry
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.scenario_record import ScenarioRecord
from swingstream.streams.schema.tables import encode_events, to_event_table
from swingstream.streams.state.client.redis_state import RedisState
from swingstream.streams.state.histories.writer import HistoryWriter
from swingstream.streams.state.recovery.pairing import pair_directory
from swingstream.streams.state.recovery.startup import open_state


@pytest.fixture
def system(kafka, redis_url, tmp_path, monkeypatch):
    monkeypatch.setattr("swingstream.batch.archive.archiver.FLUSH_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("swingstream.batch.archive.archiver.FLUSH_RETRY_DELAY_SECONDS", 0.02)
    monkeypatch.setattr("swingstream.streams.monitoring.health.CHECK_INTERVAL_SECONDS", 0.1)
    settings = {"kafka": kafka.address, "redis": redis_url, "partitions": 1, "without_role": ROLES}
    with RoleSystem(tmp_path / "data", **settings) as system:
        open_state(system.state)
        pair_directory(system.state)
        yield system


@contextmanager
def run_trainer_thread(system):
    """Run the trainer in a thread, and re-raise its exception on exit."""
    stop, state = StopFlag(), RedisState(system.settings)
    pair_directory(state)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_trainer, state, system.cluster, 3_600_000, stop)
        try:
            yield
        finally:
            stop.set()
            future.result(60)


def run_backup_command(system, destination, *options):
    """Invoke the `backup` command, without the system's --prefix unless `options` include it."""
    arguments = [str(destination), "--dir", str(system.settings.dir), "--kafka", system.settings.kafka, *options]
    return CliRunner().invoke(backup, arguments)


def test_damaged_file_is_quarantined_and_reloaded_once_restored(system, tmp_path):
    archive, events = Archive(system.settings.dir), generate_random_events(200)
    for name, part in {"stream-1": events[:100], "stream-2": [*events[100:], Event("i1", T0, "leaver")]}.items():
        archive.add_events(*drop_forgotten_events(to_event_table(part), archive), name)
    path = archive.list_files("events")[1]
    original_content = path.read_bytes()
    path.write_bytes(original_content[: len(original_content) // 2])
    quarantined_path = system.settings.dir / "history/damaged/events/stream-2.parquet"
    system.checkpoint_store.request_rebuild("events")
    system.send_records("forget", {"owners": [hash_user_id("leaver")]})
    with run_trainer_thread(system):
        wait_until(lambda: not system.checkpoint_store.find_lost_streams())
        drain_stale_rows(system.state)
        assert_equals_batch(system.state, events[:100])
        assert system.get_health_problems().count(str(quarantined_path)) == 1
        assert quarantined_path.read_bytes() == original_content[: len(original_content) // 2]
        with pytest.raises(UserError, match="stream-2"):
            create_backup(system.settings.dir, tmp_path / "backup")

        quarantined_path.write_bytes(original_content)
        rebuild_token = system.checkpoint_store.get_rebuild_token()
        quarantined_path.replace(path)
        wait_until(lambda: system.checkpoint_store.get_rebuild_token() != rebuild_token)
        system.wait_until_healthy()
    drain_stale_rows(system.state)
    assert_equals_batch(system.state, events)
    assert hash_user_id("leaver") not in archive.read_user_and_session_ids(path)[0]


def test_damaged_metadata_and_model_files_are_reported_and_regenerated(system):
    directory, events = system.settings.dir, generate_random_events(50)
    archive, registry, scenario = Archive(directory), ModelRegistry(directory), ScenarioRecord("home", T0, {"n": 3})
    registry.pin_version(registry.publish_model(create_random_ranker(5), {}))
    registry.publish_model(create_random_ranker(5), {})
    system.send_events([*events, Event("i1", T0, "leaver")])
    system.send_records("forget", {"owners": [hash_user_id("leaver")]})
    system.send_records("scenarios", scenario)
    with run_trainer_thread(system):
        wait_until_archived(system.settings, 30)
    directory_id, checkpoints = archive.data_directory.read_id(), archive.data_directory.read_kafka_checkpoints()
    small_files = ["history/id.txt", "history/offsets.json", "history/scenarios.json"]
    small_files += ["models/pins.json", "models/in-service.txt"]
    names = [*small_files, "history/forgotten.parquet", "history/forgotten-replica.parquet", "models/dmr-1.safetensors"]
    for name in names:
        damage_file(directory / name)
    problems = system.get_health_problems()
    assert all(f"{directory / name} is damaged" in problems for name in small_files)

    with run_trainer_thread(system):
        quarantined_paths = [str(directory / name.replace("/", "/damaged/")) for name in names]
        wait_until(
            lambda: (problems := system.get_health_problems()) and all(path in problems for path in quarantined_paths)
        )
        wait_until_archived(system.settings, 30)
        for name in ("history", "models"):
            shutil.rmtree(directory / name / "damaged")
        system.wait_until_healthy()
    assert (archive.data_directory.read_id(), archive.data_directory.read_kafka_checkpoints()) == (
        directory_id,
        checkpoints,
    )
    assert (
        archive.data_directory.read_scenarios() == [scenario] and hash_user_id("leaver") in archive.read_forgotten_ids()
    )
    assert set(map(repr, system.read_archived_events())) == set(map(repr, events))
    assert registry.list_versions() == ["dmr-2"] and registry.get_active_version() == "dmr-2"


def test_foreign_directory_with_damaged_id_is_rejected(new_state, tmp_path):
    state, foreign_archive = new_state(dir=tmp_path / "own"), Archive(tmp_path / "other")
    pair_directory(state)
    HistoryWriter(state).add_events(
        encode_events(generate_random_events(5)), {"events:backfill-own-5": OffsetRange(0, 5)}
    )
    foreign_archive.data_directory.ensure_id()
    foreign_archive.add_events(
        *drop_forgotten_events(to_event_table(generate_random_events(5)), foreign_archive), "backfill-other-5"
    )
    damage_file(tmp_path / "other/history/id.txt")
    with pytest.raises(UserError, match=r"id\.txt is damaged.*adopt"):
        pair_directory(new_state(dir=tmp_path / "other", prefix=state.settings.prefix))


def test_full_disk_keeps_health_failing_and_loses_no_records(system, monkeypatch, tmp_path):
    directory, events, failure_count, fsync = system.settings.dir, generate_random_events(200), 0, os.fsync
    expected_problem = f"train: storage error in {directory}: No space left on device"
    decoded_records = []

    def raise_on_event_fsync(descriptor):
        nonlocal failure_count
        if any((directory / "history/events").glob(".partial-*/partial")):
            failure_count += 1
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    system.send_records("items", {"item_id": "tent", "available": False})
    system.send_events(events[:100])
    with run_trainer_thread(system):
        wait_until_archived(system.settings, 30)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", raise_on_event_fsync)
            system.send_records("items", {"item_id": "stove"})
            system.send_events(events[100:150])
            wait_until(lambda: system.get_health_problems() == expected_problem)
            patch.setattr(RecordDecoder, "decode_record", lambda *args: decoded_records.append(args))
            system.send_events(events[150:])
            target_count = failure_count + 20
            while failure_count < target_count:
                assert system.get_health_problems() == expected_problem
            assert not decoded_records  # consumption is paused, so the trainer's memory does not grow
            result = run_backup_command(system, tmp_path / "backup", "--timeout", "0s")
            assert f"2 of {system.settings.get_topic_name('events')}" in str(result.exception)
        assert run_backup_command(system, tmp_path / "backup").exit_code == 0
        system.wait_until_healthy()
    backup_archive = Archive(tmp_path / "backup")
    assert system.read_archived_events() == events and backup_archive.count_events() == len(events)
    assert [update.external_id for update in backup_archive.read_updates()] == ["tent", "stove"]


def test_backup_waits_for_acknowledged_records(system, tmp_path):
    system.send_records("items", {"item_id": "tent", "available": False})
    system.send_records("forget", {"owners": [hash_user_id("leaver")]})
    with run_trainer_thread(system):
        result = run_backup_command(system, tmp_path / "backup", "--prefix", system.settings.prefix)
    assert (result.exit_code, result.stderr) == (0, "")
    backup_archive = Archive(tmp_path / "backup")
    assert backup_archive.read_forgotten_ids().tolist() == [hash_user_id("leaver")] and backup_archive.read_updates()[
        0
    ].fields == {"available": False}
    DataDirectory(system.settings.dir).write_kafka_checkpoints({}, ["another.events"])
    assert "has no topic another.events" in str(run_backup_command(system, tmp_path / "second").exception)


def test_backup_without_kafka_warns_or_fails(tmp_path, monkeypatch):
    directory, create_client = tmp_path / "data", KafkaCluster._create_client
    DataDirectory(directory).ensure_id()
    (directory / STACK_FILE).write_text(json.dumps({"dir": str(directory.resolve())}))  # as a stopped stack leaves it
    monkeypatch.setattr(
        KafkaCluster, "_create_client", lambda *args, **_: create_client(*args, bootstrap_timeout_ms=100)
    )

    def run_backup(name, *options):
        return CliRunner().invoke(backup, [str(tmp_path / name), "--dir", str(directory), *options])

    result = run_backup("stopped")
    assert result.exit_code == 0 and "Kafka was not asked, because the local stack" in result.stderr
    unreachable = ["--kafka", f"{LOOPBACK}:{find_free_port()}"]
    assert "does not answer" in str(run_backup("failed", *unreachable).exception) and not (tmp_path / "failed").exists()
    assert "may lack recent records" in run_backup("forced", *unreachable, "--no-wait").stderr
    assert (
        DataDirectory(tmp_path / "forced").read_id()
        == DataDirectory(tmp_path / "stopped").read_id()
        == DataDirectory(directory).read_id()
    )
