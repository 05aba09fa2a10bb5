"""Pinning and retention of model versions."""

from reference_dmr import create_random_ranker

from swingstream.streams.data_directory import DataDirectory
from swingstream.streams.registry import ModelRegistry
from swingstream.streams.schema.scenario_record import ScenarioRecord


def test_rollback_stays_active_until_unpinned(tmp_path):
    registry, ranker = ModelRegistry(tmp_path), create_random_ranker(5)
    for _ in range(2):
        registry.publish_model(ranker, {})
    registry.roll_back()
    assert (registry.publish_model(ranker, {}), registry.get_active_version()) == ("dmr-3", "dmr-1")
    registry.unpin_version("dmr-1")
    assert (registry.publish_model(ranker, {}), registry.get_active_version()) == ("dmr-4", "dmr-4")


def test_old_versions_are_deleted_unless_pinned_or_recently_requested(tmp_path, monkeypatch):
    monkeypatch.setattr("swingstream.streams.registry.RETAINED_VERSION_COUNT", 1)
    registry, ranker = ModelRegistry(tmp_path), create_random_ranker(5)
    registry.pin_version(registry.publish_model(ranker, {}))
    registry.record_requested_versions([registry.publish_model(ranker, {})])
    for _ in range(3):
        registry.publish_model(ranker, {})
    assert registry.list_versions() == ["dmr-1", "dmr-2", "dmr-4", "dmr-5"]
    monkeypatch.setattr("swingstream.streams.registry.REQUESTED_VERSION_RETENTION_MS", 0)
    registry.publish_model(ranker, {})
    assert registry.list_versions() == ["dmr-1", "dmr-5", "dmr-6"]


def test_model_referenced_by_arm_is_retained(tmp_path, monkeypatch):
    monkeypatch.setattr("swingstream.streams.registry.RETAINED_VERSION_COUNT", 1)
    registry, ranker = ModelRegistry(tmp_path), create_random_ranker(3)
    DataDirectory(tmp_path).add_scenarios([ScenarioRecord("s", 1, {"arms": {"a": {"share": 1, "model": "dmr-1"}}})])
    for _ in range(5):
        registry.publish_model(ranker, {})
    assert registry.list_versions() == ["dmr-1", "dmr-4", "dmr-5"]
    DataDirectory(tmp_path).add_scenarios([ScenarioRecord("s", 2, None)])
    registry.publish_model(ranker, {})
    assert "dmr-1" not in registry.list_versions()
