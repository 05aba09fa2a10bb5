"""The transactional outbox, which propagates history changes to the shards of the affected items and sessions.

A message stays in the outbox of the visitors' shard until every target shard has applied it. Delivery is idempotent, so
any process may repeat it.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np

from ....models.core.clock import SECOND_MS, get_wall_clock_ms
from ....models.core.jit import Array
from ....models.core.ragged import Ragged, get_column, to_id_array
from ....models.graph.history_diff import (
    CHECK_ITEM_USER,
    LINK_SESSION,
    OPERATION,
    UNLINK_SESSION,
    HistoryDiff,
    diff_histories,
)
from ...checkpoints import OffsetRanges
from ..client.codec import DEFAULT_METADATA_PREFIX, pack_ids, split_bytes, to_postings, unpack_histories
from ..client.redis_state import RedisState
from ..client.scripts import ScriptCall
from ..client.shards import HOME_SHARD, ID_BUCKET_COUNT
from ..client.splitting import count_partitions

REDELIVERY_DELAY_MS = 5 * SECOND_MS
ENTRIES_PER_READ = 8
_NO_INDICES = to_id_array(())
_LOGIN = np.dtype([("session", ">i8"), ("user", ">i8"), ("linked", "?")])


class OutboxMessage(NamedTuple):
    """The updates to item and session keys that a change of histories requires."""

    steps: Array  # of OPERATION
    stale_ids: Array  # items to flag as dirty, including all that have a step or an external id
    urgent_ids: Array = to_id_array(())
    external_ids: Mapping[int, str] = {}  # by hashed id, for items that may be new


def merge_messages(messages: Sequence[OutboxMessage]) -> OutboxMessage:
    """Return one message with the effect of delivering `messages` in order."""
    if len(messages) == 1:
        return messages[0]
    return OutboxMessage(
        Ragged.of([message.steps for message in messages], OPERATION).values,
        np.unique(np.concatenate([message.stale_ids for message in messages])),
        np.unique(np.concatenate([message.urgent_ids for message in messages])),
        dict(chain.from_iterable(message.external_ids.items() for message in messages)),
    )


def encode_outbox_entry(visitor_ids: Array, steps: Array, external_ids: Mapping[int, str]) -> bytes:
    """Return a serialised outbox entry. It omits the stale ids, which are many and derivable from the histories."""
    return msgspec.msgpack.encode((visitor_ids.tobytes(), steps.tobytes(), external_ids))


def get_login_keys(state: RedisState, shard: int, session_ids: Array) -> list[bytes]:
    """Return the key of the hash that stores the user of each session."""
    return state.shards.get_keys("l:", shard, session_ids % ID_BUCKET_COUNT)


def deliver_message(state: RedisState, message: OutboxMessage) -> dict[int, int]:
    """Apply `message` to its target shards. Return the version of the new dirty flags, by shard."""
    steps, stale_ids, urgent_ids, external_ids = message
    shards = state.shards
    is_user_update = steps["action"] == CHECK_ITEM_USER
    user_updates, logins = steps[is_user_update], steps[~is_user_update]
    user_updates = user_updates.take(np.argsort(user_updates["id"]))
    updated_ids, starts = np.unique(user_updates["id"], return_index=True)
    packed_updates = split_bytes(
        to_postings(user_updates["time"], user_updates["visitor"]), np.append(starts, len(user_updates))
    )
    packed_logins = np.empty(len(logins), _LOGIN)
    packed_logins["session"], packed_logins["user"] = logins["id"], logins["visitor"]
    packed_logins["linked"] = logins["action"] == LINK_SESSION

    named_ids, session_ids = to_id_array(external_ids), get_column(logins, "id")
    # Partition by id, so that an item's updates and dirty flag are atomic, and a session's logins stay in order.
    partition_count = count_partitions(2 * (len(updated_ids) + len(named_ids)) + len(session_ids), shards.count)
    partition_maps = [
        dict(shards.group_by_shard(ids, partition_count))
        for ids in (stale_ids, urgent_ids, updated_ids, named_ids, session_ids)
    ]
    scripts = []
    for partition in sorted(partition_maps[0].keys() | partition_maps[-1].keys()):
        shard = partition % shards.count
        stale_indices, urgent_indices, updated_indices, named_indices, login_indices = (
            partition_map.get(partition, _NO_INDICES) for partition_map in partition_maps
        )
        keys = shards.get_keys("q:", shard, updated_ids[updated_indices]) + shards.get_keys(
            "n:", shard, named_ids[named_indices]
        )
        args = [
            pack_ids(stale_ids[stale_indices]),
            pack_ids(urgent_ids[urgent_indices]),
            packed_logins[login_indices].tobytes(),
            len(updated_indices),
        ]
        args += [packed_updates[index] for index in updated_indices.tolist()]
        args += [
            DEFAULT_METADATA_PREFIX + external_ids[item_id].encode() for item_id in named_ids[named_indices].tolist()
        ]
        scripts.append(
            ScriptCall("deliver_outbox", shard, keys + get_login_keys(state, shard, session_ids[login_indices]), args)
        )
    return {script.shard: int(version) for script, version in zip(scripts, state.send_commands(scripts), strict=True)}


def build_resync_message(state: RedisState, visitor_ids: Array) -> HistoryDiff:
    """Return the changes that writing the visitors' current histories for the first time would produce."""
    histories = unpack_histories(state.read_guarded_values("u:", visitor_ids))
    return diff_histories(visitor_ids, Ragged(histories.values[:0], np.zeros_like(histories.offsets)), histories)


def redeliver_messages(state: RedisState, min_age_ms: int = REDELIVERY_DELAY_MS) -> int:
    """Deliver a batch of outbox entries whose writers have died or stalled. Return the number of entries."""
    max_entry_id = f"{get_wall_clock_ms() - min_age_ms}" if min_age_ms else "+"
    outbox_keys = [state.get_key("outbox", shard) for shard in state.shards]
    replies = state.send_commands(
        [("XRANGE", key, "-", max_entry_id, "COUNT", ENTRIES_PER_READ) for key in outbox_keys]
    )
    for key, entries in zip(outbox_keys, replies, strict=True):
        for entry_id, fields in entries:
            packed_visitor_ids, packed_steps, external_ids = msgspec.msgpack.decode(fields[b""])
            steps, current_changes = (
                np.frombuffer(packed_steps, OPERATION).copy(),
                build_resync_message(state, np.frombuffer(packed_visitor_ids, np.int64).copy()),
            )
            # A link may have been removed or restored since: unlink all, then link from the current histories.
            is_user_update = steps["action"] == CHECK_ITEM_USER
            steps["action"][~is_user_update] = UNLINK_SESSION
            stale_ids = np.unique(
                np.concatenate([current_changes.stale_ids, steps["id"][is_user_update], to_id_array(external_ids)])
            )
            link_steps = current_changes.operations[current_changes.operations["action"] == LINK_SESSION]
            deliver_message(
                state,
                OutboxMessage(Ragged.of([steps, link_steps], OPERATION).values, stale_ids, external_ids=external_ids),
            )
            state.send_commands([build_finish_events_call(state), ("XDEL", key, entry_id)])
    return sum(map(len, replies))


def build_finish_events_call(
    state: RedisState,
    offset_ranges: OffsetRanges | None = None,
    clock_entries: bytes = b"",
    traffic_sample: bytes = b"",
    growth_json: str = "{}",
) -> ScriptCall:
    """Return the script call that completes a write of histories, on the home shard."""
    args = (
        json.dumps(offset_ranges or {}),
        state.serialize_write_ids(),
        clock_entries,
        state.settings.clock_users,
        traffic_sample,
        growth_json,
    )
    return ScriptCall("finish_events", HOME_SHARD, (), args)
