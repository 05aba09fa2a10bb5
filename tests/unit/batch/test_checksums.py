"""Reading a stored file returns its original content or raises an error that names the file."""

import json
import os
import shutil
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
from file_damage import damage_file, generate_corruptions
from harness import T0
from reference_dmr import create_random_ranker
from state_checks import generate_random_events

from swingstream.batch.archive.archive import COMPACTION_FILE_COUNT, Archive, drop_forgotten_events
from swingstream.batch.archive.backup import create_backup
from swingstream.batch.archive.sql import query_archive
from swingstream.batch.training.promotion import retrain_model
from swingstream.models.catalogue.entry import ItemUpdate
from swingstream.models.core.ragged import to_id_array
from swingstream.models.errors import UserError
from swingstream.streams import checksum, small_files
from swingstream.streams.checkpoints import Checkpoint
from swingstream.streams.checksum import DamagedFileError
from swingstream.streams.config import Settings
from swingstream.streams.registry import ModelRegistry
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.scenario_record import ScenarioRecord
from swingstream.streams.schema.tables import to_event_table

FORMATS_DIRECTORY = Path(__file__).parents[2] / "formats"
EVENTS_FILE = "history/events/stream-1.parquet"
READERS = {
    EVENTS_FILE: lambda directory: [table.to_pylist() for table in Archive(directory).iter_events()],
    "history/items/stream-1.parquet": lambda directory: Archive(directory).read_updates(),
    "history/forgotten.parquet": lambda directory: Archive(directory).read_forgotten_ids().tolist(),
    "history/offsets.json": lambda directory: Archive(directory).data_directory.read_kafka_checkpoints(),
    "history/scenarios.json": lambda directory: Archive(directory).data_directory.read_scenarios(),
    "history/id.txt": lambda directory: Archive(directory).data_directory.read_id(),
    "models/pins.json": lambda directory: ModelRegistry(directory)._read_pins(),
    "models/in-service.txt": lambda directory: ModelRegistry(directory)._read_served_versions(),
    "models/dmr-1.safetensors": lambda directory: ModelRegistry(directory).load_model("dmr-1", "cpu").config,
}


def add_events(archive, events, name=None):
    archive.add_events(*drop_forgotten_events(to_event_table(events), archive), name)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    archive, registry = Archive(directory), ModelRegistry(directory)
    add_events(archive, generate_random_events(100), "stream-1")
    archive.add_items([ItemUpdate("tent", [T0, 0], {"title": "Tent"})], "stream-1")
    archive.add_forgotten_ids(to_id_array([7, 8]))
    archive.data_directory.ensure_id()
    archive.data_directory.write_kafka_checkpoints({"events:t:0": Checkpoint(100, "a:99:1")})
    archive.data_directory.add_scenarios([ScenarioRecord("home", T0, {"n": 12})])
    registry.publish_model(create_random_ranker(5), {"trained_until": T0})
    registry.activate_version("dmr-1")
    return directory


@pytest.fixture
def directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "data")


def assert_corruptions_are_detected(path, read_file, flip_count, truncation_count):
    expected = read_file()
    for content in generate_corruptions(path.read_bytes(), flip_count, truncation_count):
        path.write_bytes(content)
        try:
            assert read_file() == expected
        except UserError as error:
            assert f"{path} is damaged" in str(error)


@pytest.mark.parametrize("name", READERS)
def test_bit_flip_or_truncation_raises_error_naming_file(directory, name):
    (directory / "history/forgotten-replica.parquet").unlink()
    assert_corruptions_are_detected(directory / name, lambda: READERS[name](directory), 250, 50)


def test_duckdb_queries_verify_checksums(directory):
    def read_rows():
        return query_archive(directory, lambda db: db.execute("FROM events ORDER BY ALL").fetchall())

    assert len(read_rows()) == 100
    assert_corruptions_are_detected(directory / EVENTS_FILE, read_rows, 20, 3)


def test_changed_training_report_is_detected_without_reading_weights(directory):
    path = directory / "models/dmr-1.safetensors"
    path.write_bytes(path.read_bytes().replace(str(T0).encode(), str(T0 + 1).encode()))
    assert f"{path} is damaged" in ModelRegistry(directory).describe_versions()[0]["error"]


def test_checksummed_files_are_readable_by_standard_tools(directory):
    path = directory / EVENTS_FILE
    assert pq.read_table(path, page_checksum_verification=True).num_rows == 100
    assert duckdb.execute("SELECT count(item_id) FROM read_parquet(?)", [str(path)]).fetchall() == [(100,)]
    assert json.loads((directory / "history/offsets.json").read_text())["offsets"] == {"events:t:0": 100}


def test_id_equal_to_checksum_placeholder_is_stored(tmp_path):
    archive = Archive(tmp_path)
    add_events(archive, [Event(checksum.PLACEHOLDER, T0, "u")])
    archive.data_directory.add_scenarios([ScenarioRecord(checksum.PLACEHOLDER, T0, {})])
    assert (
        next(archive.iter_events())["item_id"].to_pylist()
        == [archive.data_directory.read_scenarios()[0].name]
        == [checksum.PLACEHOLDER]
    )


def test_large_file_is_rehashed_only_after_change(directory, monkeypatch):
    hashed_sections, hash_data = [], checksum._hash_data
    monkeypatch.setattr(checksum, "MIN_CACHED_BYTES", 1000)
    monkeypatch.setattr(checksum, "_hash_data", lambda *args: hashed_sections.append(args[1]) or hash_data(*args))
    for _ in range(3):
        READERS[EVENTS_FILE](directory)
    assert sum(len(section) >= 1000 for section in hashed_sections) == 1
    damage_file(directory / EVENTS_FILE)
    with pytest.raises(DamagedFileError, match="checksum"):
        READERS[EVENTS_FILE](directory)


def test_compaction_rejects_damaged_file(tmp_path):
    archive = Archive(tmp_path)
    for index in range(COMPACTION_FILE_COUNT):
        add_events(archive, [Event("a", T0 + index, "u")])
    damage_file(archive.list_files("events")[5])
    with pytest.raises(DamagedFileError):
        archive.compact_files()
    assert len(archive.list_files("events")) == COMPACTION_FILE_COUNT


def test_later_format_is_rejected_but_not_reported_as_damage(directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(small_files, "FORMAT", 3)
        (directory / "history/offsets.json").unlink()
        Archive(directory).data_directory.write_kafka_checkpoints({})
    with pytest.raises(UserError, match="has format 3") as raised:
        Archive(directory).data_directory.read_kafka_checkpoints()
    assert not isinstance(raised.value, DamagedFileError)


def test_training_quarantines_damaged_file_and_continues(directory):
    damage_file(directory / EVENTS_FILE)
    assert retrain_model(Settings(dir=directory)).outcome == "skipped"  # too few events, rather than an error
    assert (directory / "history/damaged/events/stream-1.parquet").exists() and not Archive(directory).list_files(
        "events"
    )


def test_stale_forgotten_file_does_not_restore_users(directory):
    archive, path = Archive(directory), directory / "history/forgotten.parquet"
    older_content = path.read_bytes()
    archive.add_forgotten_ids(to_id_array([3]))
    path.write_bytes(older_content)
    assert archive.read_forgotten_ids().tolist() == [7, 8, 3]
    damage_file(path)
    archive.add_forgotten_ids(to_id_array([4]))
    assert pq.read_table(path)["owner"].to_pylist() == [7, 8, 3, 4]
    assert (directory / "history/damaged/forgotten.parquet").exists()


def test_damaged_registry_files_lose_no_model_and_reuse_no_version(directory, monkeypatch):
    monkeypatch.setattr("swingstream.streams.registry.RETAINED_VERSION_COUNT", 1)
    registry, ranker = ModelRegistry(directory), create_random_ranker(5)
    registry.publish_model(ranker, {})
    damage_file(directory / "models/in-service.txt")
    assert registry.get_active_version() == "dmr-1"  # the pinned version, not the newest
    damage_file(directory / "models/pins.json")
    damage_file(directory / "models/dmr-2.safetensors")
    registry.quarantine_if_damaged("dmr-2")
    assert [registry.publish_model(ranker, {}) for _ in range(3)] == ["dmr-3", "dmr-4", "dmr-5"]
    assert registry.list_versions() == ["dmr-1", "dmr-3", "dmr-4", "dmr-5"] and registry.get_active_version() == "dmr-5"
    assert sorted(os.listdir(directory / "models/damaged")) == ["dmr-2.safetensors", "in-service.txt", "pins.json"]


@pytest.mark.parametrize("name", [*READERS, "history/forgotten-replica.parquet"])
def test_backup_fails_and_names_damaged_file(directory, tmp_path, name):
    damage_file(directory / name)
    with pytest.raises(DamagedFileError) as raised:
        create_backup(directory, tmp_path / "backup")
    assert raised.value.path == directory / name and os.listdir(tmp_path) == ["data"]


@pytest.mark.parametrize("format_number", ["1", "2"])
def test_backup_verifies_files_of_earlier_releases(tmp_path, format_number):
    directory = shutil.copytree(FORMATS_DIRECTORY / format_number, tmp_path / "data")
    create_backup(directory, tmp_path / "backup")
    assert READERS[EVENTS_FILE](tmp_path / "backup") == READERS[EVENTS_FILE](directory)
    path = Archive(directory).list_files("events")[0]
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DamagedFileError, match=path.name):
        create_backup(directory, tmp_path / "second")


@pytest.fixture
def disk_operations(monkeypatch):
    """Record each fsync as ("sync", inode), and each rename as ("rename", destination)."""
    operations, fsync, replace = [], os.fsync, Path.replace
    monkeypatch.setattr(os, "fsync", lambda fd: operations.append(("sync", os.fstat(fd).st_ino)) or fsync(fd))
    monkeypatch.setattr(Path, "replace", lambda path, to: operations.append(("rename", to)) or replace(path, to))
    return operations


def test_new_file_and_its_directories_are_synced_in_order(tmp_path, disk_operations):
    add_events(Archive(tmp_path), generate_random_events(5), "stream-1")
    path = tmp_path / EVENTS_FILE
    syncs = [("sync", synced.stat().st_ino) for synced in (tmp_path, tmp_path / "history", path, path.parent)]
    assert disk_operations == [*syncs[:3], ("rename", path), syncs[3]]


def test_backup_is_synced_before_rename(directory, tmp_path, disk_operations):
    backup = tmp_path / "backup"
    create_backup(directory, backup)
    assert disk_operations[-2:] == [("rename", backup), ("sync", tmp_path.stat().st_ino)]
    assert {("sync", path.stat().st_ino) for path in (backup, *backup.rglob("*"))} <= set(disk_operations[:-2])
