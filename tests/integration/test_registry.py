import pytest
import torch
from harness import T0, parse_request, wait_until
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from swingstream.streams.monitoring.health import HealthReporter
from swingstream.streams.refresh.refresher import drain_stale_rows
from swingstream.streams.registry import ModelError, ModelRegistry
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import encode_events
from swingstream.streams.serving.recommender import Recommender
from swingstream.streams.state.histories.writer import HistoryWriter


def set_later_format(path):
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    save_file(load_file(path), path, metadata | {"format": "99"})


CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "changed weight": lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4"),
    "not a model": lambda path: path.write_text("hello"),
    "missing": lambda path: path.unlink(),
    "later format": set_later_format,
}


@pytest.fixture
def state(new_state):
    state = new_state()
    HistoryWriter(state).add_events(encode_events([Event("a", T0, "u"), Event("b", T0 + 1, "u")]))
    drain_stale_rows(state)
    return state


def get_serving_model(recommender):
    (result,) = recommender.recommend_batch([parse_request(b'{"recent": ["a"]}')])
    assert [item.item_id for item in result.items] == ["b"]
    return result.model


def test_model_round_trips_through_its_file(tmp_path, trained):
    loaded = ModelRegistry(tmp_path).load_model(ModelRegistry(tmp_path).publish_model(*trained), "cpu")
    assert loaded.config == trained.ranker.config
    torch.testing.assert_close(
        (loaded.model.state_dict(), loaded.vocabulary),
        (trained.ranker.model.state_dict(), trained.ranker.vocabulary),
        check_device=False,
        atol=0,
        rtol=0,
    )


def test_workers_follow_publish_and_rollback(state, trained):
    registry, recommender = ModelRegistry(state.settings.dir), Recommender(state)
    assert get_serving_model(recommender) == "recall"
    for change, version in (
        (lambda: registry.publish_model(*trained), "dmr-1"),
        (lambda: registry.publish_model(*trained), "dmr-2"),
        (registry.roll_back, "dmr-1"),
        (registry.roll_back, "recall"),
    ):
        assert change() == version
        wait_until(lambda version=version: get_serving_model(recommender) == version)


@pytest.mark.parametrize("damage", CORRUPTIONS)
def test_previous_model_is_served_when_newest_file_is_damaged(state, trained, damage):
    registry = ModelRegistry(state.settings.dir)
    registry.publish_model(*trained)
    CORRUPTIONS[damage](state.settings.dir / "models" / f"{registry.publish_model(*trained)}.safetensors")
    with pytest.raises(ModelError):
        registry.load_model("dmr-2", "cpu")
    assert get_serving_model(Recommender(state)) == "dmr-1"


@pytest.mark.parametrize("fault", ["device error", "NaN weights"])
def test_model_failure_falls_back_to_recall_order(state, trained, fault):
    ModelRegistry(state.settings.dir).publish_model(*trained)
    recommender = Recommender(state)
    assert get_serving_model(recommender) == "dmr-1"
    ranker = recommender.models.active_model[1]

    def raise_device_error(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    if fault == "device error":
        ranker.engine.score_candidates = raise_device_error
    else:
        ranker.model.mean.fill_(float("nan"))
        ranker.reload_weights()
    assert get_serving_model(recommender) == get_serving_model(recommender) == "recall"


def test_unreadable_model_is_reported_and_retried(state, trained, monkeypatch):
    monkeypatch.setattr("swingstream.streams.serving.model_loader.INITIAL_BACKOFF_SECONDS", 0.1)
    path = state.settings.dir / "models" / f"{ModelRegistry(state.settings.dir).publish_model(*trained)}.safetensors"
    original_content = path.read_bytes()
    path.write_bytes(b"")
    recommender, health = Recommender(state), HealthReporter("score", state)
    recommender.models.report_health(health)
    assert health.details["model"] == get_serving_model(recommender) == "recall"
    assert "recall ranks in place of dmr-1: model dmr-1 can't be loaded" in health.faults["model"]
    path.write_bytes(original_content)
    wait_until(lambda: get_serving_model(recommender) == "dmr-1")
    recommender.models.report_health(health)
    assert (health.details["model"], health.faults["model"]) == ("dmr-1", None)
