"""Data that a release stored must open without loss in every later release.

`tests/formats/N` holds what a release of format N stored for simulated events. Never change those files.
`tests/support/record_format.py` writes the directory of a new format.
"""

import json
import shutil
from itertools import count
from pathlib import Path

import msgspec
import pytest
from harness import T0, parse_request
from live_site import InProcessSite
from local_servers import RedisServer
from state_checks import assert_equals_batch, generate_random_events, read_stored_item, run_until_crash

from swingstream.batch.archive.archive import Archive
from swingstream.batch.experiments.report import ReportQuery, build_report
from swingstream.models.core.clock import HOUR_MS, get_wall_clock_ms
from swingstream.models.core.hashing import hash_item_id, hash_user_id
from swingstream.streams.refresh.refresher import drain_stale_rows
from swingstream.streams.registry import ModelRegistry
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.experiments import build_revision, list_experiments
from swingstream.streams.schema.tables import encode_events, to_events
from swingstream.streams.serving.recommender import Recommender
from swingstream.streams.state.histories.writer import HistoryWriter
from swingstream.streams.state.items.listing import iter_catalogue_ids
from swingstream.streams.state.recovery.checkpoint_store import CheckpointStore
from swingstream.streams.state.recovery.startup import open_state
from swingstream.streams.state.scenarios import read_revisions, read_scenario_bodies, save_revision
from swingstream.streams.state.statistics.attribution import read_click_through_counts, record_clicks
from swingstream.streams.state.statistics.sizes import count_stale_rows

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
REQUESTS = [b'{"user_id": "u1"}', b'{"session_id": "s2-2"}', b'{"query": "thing 3", "filter": {"size": {"lt": 9}}}']


def get_result_scores(state):
    results = Recommender(state).recommend_batch([parse_request(request) for request in REQUESTS])
    assert all(result.model == "dmr-1" and result.items for result in results)
    return [{item.item_id: item.score for item in result.items} for result in results]


def restore_format(format_number, new_state, before_upgrade=lambda client: None):
    """Return the opened state, its archive, and the results that the release recorded."""
    state, directory = new_state(prefix=f"format{format_number}"), FORMATS_DIRECTORY / str(format_number)
    state.reset_state()
    shutil.copytree(directory, state.settings.dir, dirs_exist_ok=True)
    for command in msgspec.msgpack.decode((directory / "redis.msgpack").read_bytes()):
        state.connection.client.execute_command(*command)
    before_upgrade(state.connection.client)
    open_state(state)
    return state, Archive(state.settings.dir), json.loads((directory / "expected.json").read_text())


def test_format_2_state_and_archive_open_without_loss(new_state):
    state, archive, expected = restore_format(2, new_state)
    events = [event for table in archive.iter_events() for event in to_events(table)]
    assert events == msgspec.convert(expected["events"], list[Event])
    assert (
        len(archive.read_updates()) == expected["update_count"]
        and hash_user_id("leaver") in archive.read_forgotten_ids()
    )
    offsets = json.loads((FORMATS_DIRECTORY / "2/history/offsets.json").read_text())["offsets"]
    assert {
        name: checkpoint.offset for name, checkpoint in archive.data_directory.read_kafka_checkpoints().items()
    } == offsets
    assert not CheckpointStore(state).detect_data_loss({}, archive.data_directory)
    assert read_click_through_counts(state) == expected["click_through"]
    report = build_report(state.settings, ReportQuery("home"))
    for name, arm in expected["report"]["arms"].items():
        assert all(report["arms"][name][count] == arm[count] for count in ("visitors", "lists", "clicks", "revenue"))
    assert_equals_batch(state, events)
    later_events = generate_random_events(100, 1, users=20, items=15)
    HistoryWriter(state).add_events(encode_events([*later_events, Event("i1", T0, "leaver")]))
    drain_stale_rows(state)
    assert_equals_batch(state, events + later_events)


def test_format_2_catalogue_gains_listing_prefixes_and_derived_availability(new_state):
    def add_format_2_attribute(client):
        (key,) = (key for key in client.keys("format2:*c:*") if key.endswith(hash_item_id("elm-tent").to_bytes(8)))
        client.set(key, json.dumps(json.loads(client.get(key)) | {"stock_status": [[2 * T0, 0], "outofstock"]}))

    state, archive, _ = restore_format(2, new_state, add_format_2_attribute)
    listed_count = sum(map(len, iter_catalogue_ids(state)))
    deleted_ids = {update.external_id for update in archive.read_updates() if update.fields.get("deleted")}
    assert listed_count == len({update.external_id for update in archive.read_updates()} - deleted_ids)
    item_ids = InProcessSite(state).recommend_item_ids(query="ten", n=100)
    assert item_ids and "elm-tent" not in item_ids


def test_format_2_model_keeps_pins_pre_ranking_and_scores(new_state):
    state, _, expected = restore_format(2, new_state)
    registry, site = ModelRegistry(state.settings.dir), InProcessSite(state)
    assert registry.get_pinned_version() == "dmr-1" and registry.describe_versions()[0]["pinned"]
    assert registry.load_model("dmr-1", "cpu").config.finalists == 48
    for request, expected_result in expected["results"]:
        result = site.get_result(**request)
        expected_scores = {item["item_id"]: item["score"] for item in expected_result["items"]}
        assert result.model == "dmr-1"
        # Items with equal content similarity may take each other's channel rank, which is a feature.
        assert {item.item_id: item.score for item in result.items} == pytest.approx(expected_scores, abs=0.02)


def test_format_2_visitors_keep_their_arms(new_state):
    state, archive, expected = restore_format(2, new_state)
    archived = {record.name: record.body for record in archive.data_directory.read_scenarios()}
    assert read_scenario_bodies(state) == expected["scenarios"] and archived == expected["scenarios"] | {
        "retired": None
    }
    site = InProcessSite(state)
    assert [[visitor, site.get_result(scenario="home", **visitor).arm] for visitor, _ in expected["arms"]] == expected[
        "arms"
    ]
    assert len({arm for _, arm in expected["arms"]}) == 3

    # Saving it again, with its keys in another order, continues the experiment.
    (experiment,) = list_experiments(read_revisions(state, "home"))
    body = expected["scenarios"]["home"]
    body |= {"n": 5, "arms": dict(sorted(body["arms"].items()))}
    save_revision(state, "home", lambda current: build_revision("home", body, current, get_wall_clock_ms()))
    site = InProcessSite(state)
    assert all(site.get_result(scenario="home", **visitor).arm == arm for visitor, arm in expected["arms"])
    assert list_experiments(read_revisions(state, "home")) == [experiment] and experiment.design.control == "plain"


def test_format_1_opens_without_loss(new_state):
    state, archive, expected = restore_format(1, new_state)
    assert get_result_scores(state) == [pytest.approx(scores, abs=1e-3) for scores in expected["answers"]]
    events = [event for table in archive.iter_events() for event in to_events(table)]
    assert events == msgspec.convert(expected["events"], list[Event])
    assert len(archive.read_updates()) == 12 and archive.read_forgotten_ids().tolist() == [hash_user_id("leaver")]
    assert not CheckpointStore(state).detect_data_loss({}, archive.data_directory)
    later_events = generate_random_events(100, 1, users=20, items=15)
    HistoryWriter(state).add_events(encode_events([*later_events, Event("i1", T0, "leaver")]))
    drain_stale_rows(state)
    assert_equals_batch(state, events + later_events)


def test_format_1_upgrade_removes_dislikes_and_keeps_click_through(new_state):
    state = new_state(prefix="negatives")
    saved = msgspec.msgpack.decode((FORMATS_DIRECTORY / "1/redis-with-negatives.msgpack").read_bytes())
    for command in saved["commands"]:
        state.connection.client.execute_command(*command)
    client = state.connection.client
    client.zadd("negatives:shown_until", dict.fromkeys(client.hkeys("negatives:shown"), get_wall_clock_ms() + HOUR_MS))
    open_state(state)
    assert count_stale_rows(state)
    record_clicks(state, [Event("i1", T0, "u", request_id="shown by format 1")])
    assert {row["channel"]: (row["shown"], row["clicked"]) for row in read_click_through_counts(state)} == {
        None: (2, 2),
        "coclick": (2, 1),
        "candidates": (2, 1),
    }
    drain_stale_rows(state)
    assert_equals_batch(state, msgspec.convert(saved["events"], list[Event]))
    assert not count_stale_rows(state)


@pytest.fixture
def empty_redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server.url


def test_upgrade_resumes_after_crash_at_any_round_trip(new_state, empty_redis):
    state = new_state(prefix="format1", redis=empty_redis)
    client, format_directory = state.connection.client, FORMATS_DIRECTORY / "1"
    events = msgspec.convert(json.loads((format_directory / "expected.json").read_text())["events"], list[Event])
    for round_trip_count in count(step=3):
        state.reset_state()
        for command in msgspec.msgpack.decode((format_directory / "redis.msgpack").read_bytes()):
            client.execute_command(*command)
        if not run_until_crash(state, round_trip_count, lambda: open_state(state)):
            break
        client.delete("format1:{upgrader}")  # simulates the expiry of the upgrade lock
        open_state(state)
        HistoryWriter(state).add_events(encode_events([Event("i1", T0, "leaver")]))
        drain_stale_rows(state)
        assert_equals_batch(state, events)
        assert read_stored_item(state, "i2").attributes == {
            "title": "Thing 2",
            "category": 2,
            "size": 2,
            "available": False,
        }
        assert client.keys("format1:[^{]*") == [b"format1:shape"] and CheckpointStore(state).get_applied_checkpoints()
    assert round_trip_count > 30
