"""Simulated events, and checks of the state in Redis against the batch result."""

from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import count

import numpy as np
from harness import T0

from swingstream.batch.dataset import Dataset
from swingstream.models.core.hashing import hash_item_id
from swingstream.models.core.ragged import to_id_array
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import to_event_table
from swingstream.streams.state.client.codec import unpack_item_metadata, unpack_rows
from swingstream.streams.state.lookup import read_stored_items


def generate_random_events(count, seed=0, users=300, items=80, span=1000, start=T0):
    """Return simulated events with few distinct times, so that ties are common."""

    random = np.random.default_rng(seed)
    columns = random.integers(users, size=count), random.zipf(1.3, count) % items, random.integers(span, size=count)
    return [
        Event(
            f"i{item}",
            start + 1000 * second,
            f"u{user}" if user % 4 else None,
            f"s{user}-{second * 3 // span}",
            "cart" if second % 7 == 0 else "purchase" if second % 7 == 1 else "click",
        )
        for user, item, second in zip(*(column.tolist() for column in columns), strict=True)
    ]


def scan_stored_keys(state, pattern="*"):
    """Return the keys of all shards that match `pattern`."""
    return [
        key
        for primary in state.connection.list_primaries()
        for key in primary.scan_iter(f"{state.settings.prefix}:{{*}}{pattern}", 10_000)
        if fnmatchcase(key.partition(b"}")[2], pattern.encode())
    ]


def read_external_ids(state):
    return unpack_item_metadata([state.run_command("GET", key) for key in scan_stored_keys(state, "n:*")]).external_ids


def assert_equals_batch(state, events, since=None):
    """Assert that every stored similarity row, with its sketch, equals the batch job's result for `events`."""
    interactions = Dataset.from_tables(
        [to_event_table(events)] if isinstance(events, list) else [events]
    ).build_interaction_index(state.settings)
    expected = interactions.compute_rows(
        interactions.item_ids, interactions.compute_final_window_start() if since is None else since
    )
    actual = unpack_rows(state.read_values("r:", interactions.item_ids))
    for expected_lists, actual_lists in zip(expected[:3], actual[:3], strict=True):
        assert actual_lists.offsets.tolist() == expected_lists.offsets.tolist()
        assert (actual_lists.values["item"] == expected_lists.values["item"]).all()
        np.testing.assert_allclose(actual_lists.values["score"], expected_lists.values["score"], rtol=1e-6)
    assert (actual.sketches == expected.sketches).all() and (actual.buyer_counts == expected.buyer_counts).all()
    live_ids = set(interactions.item_ids[expected.sketches[:, 0] > 0].tolist())
    assert {int.from_bytes(key[-8:]) for key in scan_stored_keys(state, "r:*")} == live_ids
    return expected


class SimulatedCrashError(Exception):
    """Simulates the death of a process."""

    pass


def run_until_crash(state, round_trip_index, action):
    """Run `action` until it crashes during Redis round trip `round_trip_index`. Return the unsent commands."""
    send, round_trip_indices, unsent_commands = state.send_commands, count(), []

    def send_or_crash(commands):
        if next(round_trip_indices) < round_trip_index:
            return send(commands)
        send(commands[1::2])
        unsent_commands.extend(commands[::2])
        raise SimulatedCrashError

    state.send_commands = send_or_crash
    with suppress(SimulatedCrashError):
        action()
    del state.send_commands
    return unsent_commands


def read_stored_item(state, item_id):
    return next(iter(read_stored_items(state, to_id_array([hash_item_id(item_id)]))), None)
