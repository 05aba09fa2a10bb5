import json
from types import SimpleNamespace

import msgspec
import pytest
from harness import parse_request

from swingstream.models.core.clock import DAY_MS, HOUR_MS, get_wall_clock_ms
from swingstream.models.errors import UserError
from swingstream.streams.config import ReadSettings, Settings
from swingstream.streams.ingest.decoded_batch import DecodedBatch, RecordDecoder
from swingstream.streams.schema.decode import decode_events, decode_items
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.messages import MAX_ARRAY_LENGTH, MAX_CANDIDATES, MAX_RECORD_BYTES, MAX_RESULT_COUNT
from swingstream.streams.schema.requests import build_error_result

VALID_EVENT = {"item_id": "a", "user_id": "u"}


@pytest.mark.parametrize(
    ("sent_id", "text"),
    [
        (7, "7"),
        (7.0, "7"),
        (2**63 + 1, "9223372036854775809"),
        (10**30, "1" + "0" * 30),
        ("007", "007"),
        (" a ", " a "),
    ],
)
def test_ids_are_converted_to_text(sent_id, text):
    assert decode_events(
        json.dumps({"item_id": sent_id, "session_id": sent_id}).encode(), 5, ReadSettings()
    ).messages == [Event(text, 5, None, text)]


@pytest.mark.parametrize(
    ("element", "reason"),
    [
        ({"user_id": "u"}, "item_id"),
        ({"item_id": "a"}, "user_id or a session_id"),
        (VALID_EVENT | {"item_id": ""}, "item_id is empty"),
        (VALID_EVENT | {"item_id": True}, "item_id"),
        (VALID_EVENT | {"item_id": 1e30}, "lost digits"),
        (VALID_EVENT | {"item_id": "x" * 1025}, "longer than 1024"),
        (VALID_EVENT | {"timestamp": "2099-01-01"}, "a day ahead"),
        (VALID_EVENT | {"timestamp": -5}, "since 1970"),
        (VALID_EVENT | {"timestamp": 10**400}, "since 1970"),
        (VALID_EVENT | {"timestamp": "07:01"}, "neither"),
        (VALID_EVENT | {"timestamp": "10:" + "9" * 30}, "neither"),
        (VALID_EVENT | {"timestamp": "2021-01-29 07:01 CST"}, "neither"),
        (VALID_EVENT | {"timestamp": "01/02/2021"}, "--date-order"),
        (VALID_EVENT | {"context": {"a": json.loads("[" * 20 + "]" * 20)}}, "nested"),
        (None, "object"),
        ([VALID_EVENT], "object"),
    ],
)
def test_invalid_element_is_rejected_without_affecting_others(element, reason):
    decoded = decode_events(json.dumps([VALID_EVENT, element, VALID_EVENT]).encode(), 5, ReadSettings())
    assert len(decoded.messages) == 2 and [rejection.element for rejection in decoded.rejected] == [1]
    assert reason in decoded.rejected[0].reason and json.dumps(element).startswith(decoded.rejected[0].input)


@pytest.mark.parametrize(
    "record",
    [
        None,
        b"",
        b"{",
        b"\xff\xfe",
        b'{"item_id":"\xff","user_id":1}',
        b"[" * 100_000,
        b" " * (MAX_RECORD_BYTES + 1),
        json.dumps([0] * (MAX_ARRAY_LENGTH + 1)).encode(),
    ],
    ids=range(8),
)
def test_malformed_record_is_rejected_entirely(record):
    for decoded in (
        decode_events(record, 5, ReadSettings()),
        decode_items(record.replace(b"user_id", b"x") if record else record, 5, 0, None),
    ):
        assert not decoded.messages and [rejection.element for rejection in decoded.rejected] == [None]


def test_later_update_in_same_record_has_higher_version():
    first, second = decode_items(
        b'[{"item_id":1,"available":true},{"item_id":1,"available":"no"}]', 5, 0, None
    ).messages
    assert second.version > first.version and second.fields == {"available": False}


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"n": MAX_RESULT_COUNT + 1},
        {"candidates": list(range(MAX_CANDIDATES + 1))},
        {"filters": {}},
        {"only_candidates": True},
        {"strategy": "similar"},
        {"explore": 2},
        {"filter": {"a": {"like": 1}}},
    ],
)
def test_invalid_request_error_echoes_request_and_user_ids(options):
    record = json.dumps({"request_id": 7, "user_id": "u", **options}).encode()
    with pytest.raises((UserError, msgspec.ValidationError)):
        parse_request(record)
    assert (build_error_result(record, "why").request_id, build_error_result(record, "why").user_id) == ("7", "u")


def decode_record(topic, value, timestamp, decoder=None):
    decoded, record = (
        DecodedBatch(),
        SimpleNamespace(topic=f"swingstream.{topic}", partition=0, offset=0, timestamp=timestamp),
    )
    record.value = json.dumps(value).encode()
    (decoder or RecordDecoder(Settings(), print)).decode_record(decoded, record)
    return decoded


def test_future_record_time_is_not_used_as_default_timestamp():
    decoded = decode_record("events", [VALID_EVENT, VALID_EVENT | {"timestamp": 5}], get_wall_clock_ms() + 365 * DAY_MS)
    assert [event.timestamp for event in decoded.events] == [5000]
    assert b"its record's time is more than a day ahead" in decoded.rejections[0]


@pytest.mark.parametrize("future_clock", ["update", "record"])
def test_future_update_does_not_block_later_update(future_clock):
    decoder, now, future_time = RecordDecoder(Settings(), print), get_wall_clock_ms(), get_wall_clock_ms() + 8 * HOUR_MS
    first = {"item_id": "a", "available": True} | ({"timestamp": future_time} if future_clock == "update" else {})
    (early,) = decode_record("items", first, now if "timestamp" in first else future_time, decoder).updates
    (later,) = decode_record("items", {"item_id": "a", "available": False}, get_wall_clock_ms() + 1, decoder).updates
    assert early.version[0] <= later.version[0] <= get_wall_clock_ms() + 1
