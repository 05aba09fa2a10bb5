"""Migrates a state of format 1, whose keys were not sharded, to the current format.

Every step is idempotent and deletes what it has migrated. The migration therefore needs little extra memory, and the
next process resumes an interrupted one. The old rows are served until refreshers have recomputed them.
"""

import re
from collections.abc import Iterator
from itertools import chain

import numpy as np

from ....models.catalogue.entry import to_updates
from ....models.core.records import EVENT, NEIGHBOUR
from ....models.graph.history_diff import OPERATION
from ....models.graph.popularity import SKETCH_WIDTH
from ....models.graph.rows import SimilarityRows
from ..client.codec import TAG_BYTES, TOMBSTONE, unpack_ids, unpack_item_metadata, unpack_lists
from ..client.redis_state import RedisState
from ..client.shards import HOME_SHARD
from ..histories.outbox import OutboxMessage, deliver_message
from ..histories.writer import HistoryWriter
from ..items.catalogue_writer import unpack_attributes, update_items
from ..items.row_writer import write_rows
from ..statistics.attribution import get_attribution_shard

PAGE_SIZE = 500
_FORMAT_1_CHANNELS = (
    b"swing",
    b"coclick",
    b"match",
    b"trending",
    b"category",
    b"seen",
    b"text",
    b"candidates",
)  # by index
_OBSOLETE_KEY_NAMES = [
    *("rows", "terms", "levels", "oldest", "latest", "floor", "mark_count", "urgent", "later", "leased"),
    *("item_changes", "set_changes", "epoch", "roles", *(f"busy:{rank}" for rank in range(1, 7))),
]
_FORMAT_1_ROW_HEADER = np.dtype([("sketch", "<i8", SKETCH_WIDTH), ("swing", "<i8")])


def get_unsharded_key(state: RedisState, name: str) -> bytes:
    return f"{state.settings.prefix}:{name}".encode()


def migrate_format_1(state: RedisState) -> Iterator[object]:
    """Yield after each page of work."""
    steps = (
        _delete_derived_keys,
        _rename_keys,
        _migrate_click_through,
        _migrate_catalogue,
        _migrate_rows,
        _migrate_histories,
    )
    for step in steps:
        yield from step(state)
    state.run_command("UNLINK", *(get_unsharded_key(state, name) for name in _OBSOLETE_KEY_NAMES))


def _drain_hash(state: RedisState, name: str) -> Iterator[dict[bytes, bytes]]:
    """Yield the pages of the format 1 hash `name`, deleting each when the caller requests the next."""
    key, cursor = get_unsharded_key(state, name), None
    while cursor != 0:
        cursor, page = state.run_command("HSCAN", key, cursor or 0, "COUNT", PAGE_SIZE)
        if page:
            yield page
            state.run_command("HDEL", key, *page)


def _drain_keys(state: RedisState, pattern: str) -> Iterator[list[bytes]]:
    """Yield pages of the format 1 keys that match `pattern`, deleting each when the caller requests the next."""
    cursor = None
    while cursor != 0:
        cursor, keys = state.run_command(
            "SCAN", cursor or 0, "MATCH", get_unsharded_key(state, pattern), "COUNT", 2 * PAGE_SIZE
        )
        yield keys
        if keys:
            state.run_command("UNLINK", *keys)


def _delete_derived_keys(state: RedisState) -> Iterator[object]:
    """Delete posting lists, indexes and logins. This runs first, and frees more memory than the new state needs."""
    return _drain_keys(state, "[htl]:*")


def _rename_keys(state: RedisState) -> Iterator[None]:
    shards = {
        "clock": HOME_SHARD,
        "offsets": HOME_SHARD,
        "lost": HOME_SHARD,
        "traffic": HOME_SHARD,
        "shown_until": get_attribution_shard(state),
    }
    for name, shard in shards.items():
        if state.run_command("EXISTS", get_unsharded_key(state, name)):
            state.run_command("RENAME", get_unsharded_key(state, name), state.get_key(name, shard))
        yield


def _migrate_click_through(state: RedisState) -> Iterator[None]:
    """Migrate the attribution hashes, replacing format 1's channel numbers with channel names."""
    outcomes_key, shown_key = (state.get_key(name, get_attribution_shard(state)) for name in ("outcomes", "shown"))
    for page in _drain_hash(state, "outcomes"):
        renamed_fields = (
            re.sub(rb"(?<=\|)\d(?=\|)", lambda match: _FORMAT_1_CHANNELS[int(match[0])], field) for field in page
        )
        state.run_command("HSET", outcomes_key, *chain.from_iterable(zip(renamed_fields, page.values(), strict=True)))
        yield
    for page in _drain_hash(state, "shown"):
        results = (result.replace(b"|", b"|%b|" % b",".join(_FORMAT_1_CHANNELS), 1) for result in page.values())
        state.run_command("HSET", shown_key, *chain.from_iterable(zip(page, results, strict=True)))
        yield


def _migrate_catalogue(state: RedisState) -> Iterator[None]:
    for page in _drain_hash(state, "cards"):
        external_ids = (
            unpack_item_metadata(state.run_command("HMGET", get_unsharded_key(state, "labels"), *page)).external_ids
            or ()
        )
        items = zip(map(str, external_ids), map(unpack_attributes, page.values()), strict=True)
        update_items(
            state,
            [update for external_id, stamped_fields in items for update in to_updates(external_id, stamped_fields)],
        )
        yield


def _migrate_rows(state: RedisState) -> Iterator[None]:
    """Migrate the rows and the items' external ids. The rows are left dirty."""
    for page in _drain_hash(state, "labels"):
        item_ids = unpack_ids(b"".join(page))
        external_ids = dict(
            zip(item_ids.tolist(), map(str, unpack_item_metadata(list(page.values())).external_ids or ()), strict=True)
        )
        shard_versions = deliver_message(
            state, OutboxMessage(np.zeros(0, OPERATION), item_ids, external_ids=external_ids)
        )
        stored_rows = state.run_command("HMGET", get_unsharded_key(state, "rows"), *page)
        item_ids = item_ids[np.fromiter(stored_rows, bool)]
        fencing_tokens = np.array([shard_versions[shard] for shard in state.shards.get_shard(item_ids).tolist()], float)
        write_rows(state, item_ids, fencing_tokens, _unpack_format_1_rows(list(filter(None, stored_rows))))
        yield


def _unpack_format_1_rows(stored_rows: list[bytes]) -> SimilarityRows:
    header_bytes = _FORMAT_1_ROW_HEADER.itemsize
    headers = np.frombuffer(b"".join(row[:header_bytes] for row in stored_rows), _FORMAT_1_ROW_HEADER)
    neighbours = unpack_lists([row[header_bytes:] for row in stored_rows], NEIGHBOUR)
    is_swing = neighbours.compute_column_indices() < headers["swing"][neighbours.compute_row_indices()]
    orders = neighbours.filter_values(np.zeros(len(neighbours.values), bool))
    return SimilarityRows(
        neighbours.filter_values(is_swing),
        neighbours.filter_values(~is_swing),
        orders,
        headers["sketch"],
        np.zeros(len(headers), np.int64),
    )


def _migrate_histories(state: RedisState) -> Iterator[None]:
    writer = HistoryWriter(state)
    for keys in _drain_keys(state, "u:*"):
        visitor_ids, stored_histories = (
            unpack_ids(b"".join(key[-8:] for key in keys)),
            state.run_command("MGET", *keys) if keys else [],
        )
        if TOMBSTONE in stored_histories:
            writer.erase_visitors(visitor_ids[np.array([history == TOMBSTONE for history in stored_histories])])
        writer.restore_histories(
            visitor_ids, unpack_lists([(history or b"")[TAG_BYTES:] for history in stored_histories], EVENT)
        )
        yield
