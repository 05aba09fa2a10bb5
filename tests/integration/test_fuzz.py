"""Seeded fuzzing: a record is either rejected with a reason, or passes through all later processing."""

import json
import random

import msgspec
import pytest
from harness import T0, parse_request

from swingstream.batch.archive.archive import Archive, drop_forgotten_events
from swingstream.models.core.clock import DAY_MS, get_wall_clock_ms
from swingstream.models.errors import UserError
from swingstream.streams.config import ReadSettings
from swingstream.streams.kafka.topics import encode_rejection
from swingstream.streams.refresh.refresher import drain_stale_rows
from swingstream.streams.schema.decode import decode_events, decode_items
from swingstream.streams.schema.event import serialize_event
from swingstream.streams.schema.requests import build_error_result
from swingstream.streams.schema.tables import encode_events, to_event_table
from swingstream.streams.schema.timestamps import to_millis
from swingstream.streams.serving.recommender import Recommender
from swingstream.streams.state.histories.writer import HistoryWriter
from swingstream.streams.state.items.catalogue_writer import update_items
from swingstream.streams.state.statistics.sizes import read_state_sizes

TIME_PARTS = [
    *("2021", "01", "29", "7", "0", "13", "9" * 30, "1e400", "nan", "inf", "٣", "²", "Jan", "Fri", "AM", "UTC", "CST"),
    *"-/.:+TZ ,hms\0",
]
EDGE_CASE_VALUES = [
    *(None, True, 0, -1, 1.5, 2**63, 10**400, 1e308, -1e308, 1e-320, "", " ", "a", "7", "ß" * 1000, "\0", "\ud800"),
    *("nan", "1e999", "10:" + "9" * 30, [], [None], [[]], ["a", 1], {}, {"": {}}, {"lte": 1e308}, {"in": []}),
]
EVENT = {"item_id": "a", "user_id": "u", "session_id": "s", "timestamp": T0, "type": "cart", "dwell": 1}
EVENT |= {"request_id": "r", "context": {"device": "phone"}}
ITEM = {"item_id": "a", "timestamp": T0, "title": "Tent", "category": "c", "available": True, "price": 1}
REQUEST = {"request_id": "r", "user_id": "u", "session_id": "s", "n": 5, "timestamp": T0, "context": {"a": 1}}
REQUEST |= {"recent": ["a"], "anchors": ["a"], "query": "tent", "candidates": ["a"], "filter": {"price": {"lte": 5}}}
REQUEST |= {"exclude": ["b"], "allow_seen": ["cart"], "max_per": {"category": 1}, "strategy": "next", "explore": 0.5}


def generate_mutated_records(message, count):
    rng = random.Random(0)

    def replace_random_value(value):
        if not value or not isinstance(value, dict | list) or rng.random() < 0.2:
            return rng.choice(EDGE_CASE_VALUES)
        copy = value.copy()
        key = rng.choice(list(value)) if isinstance(value, dict) else 0
        copy[key] = replace_random_value(value[key])
        return copy

    for _ in range(count):
        record = bytearray(json.dumps(replace_random_value(message)).encode())
        if rng.random() < 0.3:
            record[rng.randrange(len(record))] = rng.randrange(256)
        yield bytes(record)


def get_accepted_messages(decoded):
    assert len(decoded.messages) + len(decoded.rejected) <= 2
    for rejection in decoded.rejected:
        assert rejection.reason and json.loads(encode_rejection(rejection, "topic"))["reason"] == rejection.reason
    return decoded.messages


def test_any_text_parses_as_timestamp_or_raises_user_error():
    rng, parsed_count = random.Random(0), 0
    for _ in range(20_000):
        text = "".join(rng.choices(TIME_PARTS, k=rng.randint(1, 9)))
        try:
            assert 0 <= to_millis(text, rng.choice([None, "day-first"])) <= get_wall_clock_ms() + DAY_MS
            parsed_count += 1
        except UserError as error:
            assert "timestamp" in str(error)
    assert parsed_count > 100


def test_accepted_events_reach_redis_archive_and_triggers(new_state):
    state = new_state()
    events = [
        event
        for record in generate_mutated_records(EVENT, 3000)
        for event in get_accepted_messages(decode_events(record, T0, ReadSettings()))
    ]
    HistoryWriter(state).add_events(encode_events(events))
    drain_stale_rows(state)
    archive = Archive(state.settings.dir)
    archive.add_events(*drop_forgotten_events(to_event_table(events), archive))
    assert archive.count_events() == len(events) > 500
    triggers = [
        decode_events(msgspec.json.encode(serialize_event(event)), T0, ReadSettings()).messages for event in events
    ]
    assert triggers == [[event] for event in events]


@pytest.fixture
def state_with_items(new_state):
    state = new_state()
    records = enumerate(generate_mutated_records(ITEM, 2000))
    updates = [
        update for offset, record in records for update in get_accepted_messages(decode_items(record, T0, offset, None))
    ]
    # Each update gets a unique id, since the last one would otherwise overwrite the others.
    updates = [update._replace(external_id=f"i{index}") for index, update in enumerate(updates)]
    update_items(state, updates)
    return state, updates


def test_accepted_items_reach_redis_and_archive(state_with_items):
    state, updates = state_with_items
    archive = Archive(state.settings.dir)
    archive.add_items(updates)
    assert archive.read_updates() == updates and read_state_sizes(state).item_count == len(updates) > 300


def test_every_request_gets_items_or_error(state_with_items):
    requests = []
    for record in generate_mutated_records(REQUEST, 1200):
        try:
            requests.append(parse_request(record))
        except Exception:
            assert json.loads(msgspec.json.encode(build_error_result(record, "why")))["error"] == "why"
    results = Recommender(state_with_items[0]).recommend_batch(requests)
    assert len(results) > 150 and [result.error for result in results if result.items is None] == []
