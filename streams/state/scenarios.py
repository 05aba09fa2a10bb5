"""Reads and writes scenarios in Redis. A deletion is stored as a tombstone, so an older record can't undo it."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from ..checkpoints import OffsetRanges
from ..schema.scenario_record import ScenarioRecord
from .client.redis_state import RedisState
from .client.retry import TRANSIENT_ERRORS
from .client.scripts import ScriptCall
from .client.shards import HOME_SHARD

SAVE_DEADLINE_MS = 5000  # shorter than the socket timeout


class UnknownOutcomeError(Exception):
    """The connection to Redis failed during a save, which may or may not have been applied."""


def store_scenarios(
    state: RedisState, records: Sequence[ScenarioRecord], offset_ranges: OffsetRanges | None = None
) -> None:
    """Store each of `records` that is newer than the stored one. Calls are idempotent and commutative."""
    for record in records:
        is_stored = False
        while not is_stored:
            encoded_record = state.run_command("HGET", state.get_key("scenarios"), record.name)
            is_stored = bool(
                encoded_record and _decode_record(encoded_record).ordering_key >= record.ordering_key
            ) or _replace_record(state, encoded_record or b"", record)
    if offset_ranges:
        state.run_script("write_scenario", json.dumps(offset_ranges))


def save_revision(
    state: RedisState, name: str, build_record: Callable[[ScenarioRecord | None], ScenarioRecord]
) -> ScenarioRecord:
    """Atomically replace the record of `name` with `build_record(current record)`, and return the new record.

    After any exception but `UnknownOutcomeError`, the scenario is unchanged.
    """
    while True:
        encoded_record, server_time = state.run_script("read_scenario", name)
        record = build_record(_decode_record(encoded_record) if encoded_record else None)
        try:
            if _replace_record(state, encoded_record, record, server_time + SAVE_DEADLINE_MS):
                return record
        except TRANSIENT_ERRORS:
            if not _is_saved(state, record):
                raise
            return record


def _is_saved(state: RedisState, record: ScenarioRecord) -> bool:
    try:
        return record in read_revisions(state, record.name)
    except TRANSIENT_ERRORS as error:
        raise UnknownOutcomeError from error


def _replace_record(state: RedisState, expected: bytes, record: ScenarioRecord, *deadline: int) -> bool:
    args = "{}", record.name, expected, msgspec.json.encode(record), *deadline
    call = ScriptCall("write_scenario", HOME_SHARD, [state.get_key(f"revisions:{record.name}")], args)
    return bool(state.send_commands([call])[0])


def read_unsent_records(state: RedisState) -> list[ScenarioRecord]:
    """Return the saved records that may be neither in Kafka nor in the event archive."""
    return list(map(_decode_record, state.run_command("HKEYS", state.get_key("unsent_scenarios"))))


def mark_records_sent(state: RedisState, records: Sequence[ScenarioRecord]) -> None:
    if records:
        state.run_command("HDEL", state.get_key("unsent_scenarios"), *map(msgspec.json.encode, records))


def read_scenario(state: RedisState, name: str) -> ScenarioRecord | None:
    encoded_record = state.run_command("HGET", state.get_key("scenarios"), name)
    return _decode_record(encoded_record) if encoded_record else None


def read_revisions(state: RedisState, name: str) -> list[ScenarioRecord]:
    """Return the scenario's latest revisions, which may not have reached the event archive yet."""
    current, earlier = state.send_commands(
        [("HGET", state.get_key("scenarios"), name), ("LRANGE", state.get_key(f"revisions:{name}"), 0, -1)]
    )
    return [_decode_record(encoded_record) for encoded_record in (*earlier, current) if encoded_record]


def read_scenario_bodies(state: RedisState) -> dict[str, dict[str, Any]]:
    """Return the body of each scenario that is not deleted, by name."""
    records = sorted(
        map(_decode_record, state.run_command("HVALS", state.get_key("scenarios"))), key=lambda record: record.name
    )
    return {record.name: record.body for record in records if record.body is not None}


def _decode_record(encoded_record: bytes) -> ScenarioRecord:
    return msgspec.json.decode(encoded_record, type=ScenarioRecord)
