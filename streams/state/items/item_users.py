"""Maintains each item's posting list: its users, with the times of their interests, derived from the histories.

A writer queues a pending user update, which names a visitor to check, on the item's shard. A refresher reads that
visitor's history and corrects the posting list. Pending updates are therefore commutative, and a redundant one is
harmless.
"""

import json
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ....models.core.hashmap import IdMap
from ....models.core.jit import Array
from ....models.core.ragged import Ragged, compute_offsets
from ....models.graph.history_diff import NOT_HELD, find_hold_times
from ....models.graph.popularity import SKETCH_RANKS, SKETCH_WIDTH, compute_future_start
from ..client.codec import POSTING, get_posting_times, pack_records, split_bytes, to_postings, unpack_lists
from ..client.redis_state import RedisState
from ..client.scripts import ScriptCall
from ..client.shards import iter_shard_batches

# Redis is single-threaded, so a long read or write would delay requests.
USER_UPDATES_PER_READ, ITEMS_PER_UPDATE = 20_000, 64
_SKETCH_RANKS_JSON = json.dumps(SKETCH_RANKS.tolist())


class PostingEdits(NamedTuple):
    """The packed `POSTING` records to remove from one item's posting list, and those to add."""

    removals: bytes
    additions: bytes


class ItemUsers(NamedTuple):
    """The latest users and the popularity sketch of each item in a batch."""

    visitor_ids: Array  # distinct hashed ids
    lists: Ragged  # for each item, indices into `visitor_ids`, newest first
    sketches: Array


def read_pending_user_updates(state: RedisState, item_ids: Array, fencing_tokens: Array) -> tuple[Ragged, Array]:
    """Return each item's pending user updates, as `POSTING` records, and the version that they reach.

    If a shard has more than `USER_UPDATES_PER_READ`, only the oldest are returned, and the version is below the fencing
    token.
    """
    shard_groups, byte_limit = state.shards.group_by_shard(item_ids), USER_UPDATES_PER_READ * POSTING.itemsize
    scripts = [
        ScriptCall(
            "read_pending_updates",
            shard,
            state.shards.get_keys("q:", shard, item_ids[indices]),
            [pack_records(fencing_tokens[indices]).tobytes(), byte_limit],
        )
        for shard, indices in shard_groups
    ]
    pending_updates, reached_versions = [b""] * len(item_ids), np.zeros(len(item_ids))
    for (_, indices), (shard_updates, shard_versions) in zip(shard_groups, state.send_commands(scripts), strict=True):
        reached_versions[indices] = np.frombuffer(shard_versions, ">f8")
        for index, packed in zip(indices.tolist(), shard_updates, strict=True):
            pending_updates[index] = packed
    return unpack_lists(pending_updates, POSTING), reached_versions


def compute_posting_edits(
    item_ids: Array, pending_updates: Ragged, read_histories: Callable[[Array], Ragged]
) -> list[PostingEdits]:
    """Return, per item, the edits that make its posting list agree with the updated visitors' histories."""
    visitor_ids, item_indices, visitor_map = (
        pending_updates.values["visitor"].astype(np.int64),
        pending_updates.compute_row_indices(),
        IdMap(),
    )
    visitor_indices = visitor_map.add_ids(visitor_ids).astype(np.int64)
    previous_times, current_times = (
        get_posting_times(pending_updates.values),
        find_hold_times(*read_histories(visitor_map.ids), visitor_indices, item_ids[item_indices]),
    )

    def pack_entries(times: Array, is_selected: Array) -> list[bytes]:
        """Return the distinct selected entries of each item, in ascending order."""
        columns = np.column_stack([item_indices, times, visitor_ids])[is_selected]
        columns = columns[np.lexsort(columns.T[::-1])]
        entry_items, entry_times, entry_visitors = columns[np.diff(columns, axis=0, prepend=-1).any(axis=1)].T
        offsets = np.searchsorted(entry_items, np.arange(len(item_ids) + 1))
        return split_bytes(to_postings(entry_times, entry_visitors), offsets)

    removals = pack_entries(previous_times, (previous_times != NOT_HELD) & (previous_times != current_times))
    return list(map(PostingEdits, removals, pack_entries(current_times, current_times != NOT_HELD), strict=True))


def update_item_users(
    state: RedisState,
    item_ids: Array,
    fencing_tokens: Array,
    update_counts: Array,
    edits: Sequence[PostingEdits],
    on_step: Callable[[], object],
) -> ItemUsers:
    """Apply `edits` to the posting lists, and return the items' latest users.

    `on_step` is called between round trips, so that urgent work need not wait for all of them.
    """
    shards, limit = state.shards, state.settings.max_users_per_item
    records = pack_records(item_ids, fencing_tokens, update_counts.astype(float))
    packed_postings, sketches = [b""] * len(item_ids), [b""] * len(item_ids)
    for shard_batch in iter_shard_batches(shards.group_by_shard(item_ids), ITEMS_PER_UPDATE):
        scripts = []
        for shard, indices in shard_batch:
            keys = zip(
                *(shards.get_keys(key_prefix, shard, item_ids[indices]) for key_prefix in ("h:", "o:", "q:")),
                strict=True,
            )
            args = [
                records[indices].tobytes(),
                limit,
                _SKETCH_RANKS_JSON,
                compute_future_start(),
                *chain.from_iterable(edits[index] for index in indices.tolist()),
            ]
            scripts.append(ScriptCall("update_item_users", shard, list(chain.from_iterable(keys)), args))
        for (_, indices), reply in zip(shard_batch, state.send_commands(scripts), strict=True):
            for reply_index, index in enumerate(indices.tolist()):
                packed_postings[index], sketches[index] = reply[2 * reply_index : 2 * reply_index + 2]
        on_step()
    newest_first_ids = np.frombuffer(b"".join(reversed(packed_postings)), POSTING)["visitor"][::-1].astype(np.int64)
    visitor_map = IdMap()
    lists = Ragged(
        visitor_map.add_ids(newest_first_ids),
        compute_offsets([len(postings) // POSTING.itemsize for postings in packed_postings]),
    )
    padded_sketches = b"".join([sketch.ljust(8 * SKETCH_WIDTH, b"\0") for sketch in sketches])
    return ItemUsers(
        visitor_map.ids, lists, np.frombuffer(padded_sketches, ">f8").reshape(-1, SKETCH_WIDTH).astype(np.int64)
    )


def read_posting_lists(state: RedisState, shard: int, item_ids: Array) -> Ragged:
    """Return the complete posting lists of `item_ids`, which must be in `shard`, as `POSTING` records."""
    keys = zip(*(state.shards.get_keys(key_prefix, shard, item_ids) for key_prefix in ("h:", "o:")), strict=True)
    return unpack_lists(
        state.send_commands([ScriptCall("read_item_users", shard, list(chain.from_iterable(keys)))])[0], POSTING
    )
