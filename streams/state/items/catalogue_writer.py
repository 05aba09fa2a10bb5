"""Writes catalogue updates to Redis. Writes are idempotent and commutative, so any process may repeat them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ....models.catalogue.entry import (
    EMPTY_ATTRIBUTES,
    MAX_INDEXED_WORDS,
    ItemAttributes,
    ItemUpdate,
    RangeKind,
    VersionedFields,
    is_update_superseded,
    merge_update,
    trim_to_size,
)
from ....models.catalogue.tokenizer import list_completions
from ....models.core.hashing import hash_item_id, term_key
from ....models.core.ragged import to_id_array
from ....models.store.catalogue_index import RANGE
from ...checkpoints import OffsetRanges
from ..client.codec import encode_id_keys, pack_ids, pack_item_metadata, unpack_ids
from ..client.redis_state import RedisState
from ..client.scripts import ScriptCall
from ..client.splitting import merge_scripts
from .row_writer import publish_invalidations

# Redis is single-threaded, so a long write would delay requests.
ITEMS_PER_WRITE, TERMS_PER_WRITE = 200, 10_000
MAX_ITEM_BYTES = 8_000_000
ALIAS_ATTRIBUTE_ID = 1  # is in the set of attributes once any item has had an alias


class _ItemWrite(NamedTuple):
    """The keys and arguments of write_catalogue.lua for one item."""

    keys: list[bytes]
    args: list[Any]
    new_attribute_ids: list[int]  # the attribute names and value kinds that are new to the item
    alias_ids: list[int]  # before and after the write. Their metadata depends on this item
    outdated_count: int  # updates with a field that is older than the stored one


def update_items(
    state: RedisState,
    updates: Sequence[ItemUpdate],
    offset_ranges: OffsetRanges | None = None,
    should_reindex: bool = False,
) -> int:
    """Apply `updates`. Return how many of them had a field that is older than the stored one.

    `should_reindex` writes every index entry of the items, for entries that an earlier format derived differently.
    """
    updates_by_item: dict[int, list[ItemUpdate]] = defaultdict(list)
    for update in updates:
        updates_by_item[hash_item_id(update.external_id)].append(update)
    pending_ids = list(updates_by_item)
    outdated_counts = {}
    while pending_ids:
        ids = to_id_array(pending_ids[-ITEMS_PER_WRITE:])
        writes: dict[int, _ItemWrite] = {}
        remaining_key_count = TERMS_PER_WRITE
        # Read the attributes before the terms: either the terms match them, or the compare-and-set fails.
        for item_id, stored_attributes, stored_terms in zip(
            ids.tolist(), state.read_values("c:", ids), state.read_values("x:", ids), strict=True
        ):
            if remaining_key_count > 0:
                writes[item_id] = _build_item_write(
                    state, item_id, updates_by_item[item_id], stored_attributes, stored_terms, should_reindex
                )
                remaining_key_count -= len(writes[item_id].keys)
        pending_ids[-len(ids) :] = ids[len(writes) :].tolist()
        pending_ids += _send_writes(state, writes)
        outdated_counts |= {item_id: write.outdated_count for item_id, write in writes.items()}
    if offset_ranges:
        publish_invalidations(state, to_id_array(()), to_id_array(()), offset_ranges)
    return sum(outdated_counts.values())


def _send_writes(state: RedisState, writes: Mapping[int, _ItemWrite]) -> list[int]:
    """Send `writes`. Return the ids of the items that changed concurrently and need a retry."""
    if attribute_ids := {attribute_id for write in writes.values() for attribute_id in write.new_attribute_ids}:
        state.run_command("SADD", state.get_key("attributes"), *encode_id_keys(to_id_array(attribute_ids)))
    scripts = (
        ScriptCall("write_catalogue", state.shards.get_shard(item_id), write.keys, write.args)
        for item_id, write in writes.items()
    )
    conflicts = state.send_commands(merge_scripts(scripts))
    changed_ids = set(writes).union(*(write.alias_ids for write in writes.values()))
    publish_invalidations(state, row_ids=to_id_array(()), item_ids=to_id_array(changed_ids))
    return unpack_ids(b"".join(conflicts)).tolist()


def _build_item_write(
    state: RedisState,
    item_id: int,
    updates: Sequence[ItemUpdate],
    stored_attributes: bytes | None,
    stored_terms: bytes | None,
    should_reindex: bool,
) -> _ItemWrite:
    stamped_fields = old_stamped_fields = unpack_attributes(stored_attributes)
    outdated_count = 0
    for update in updates:
        if is_update_superseded(stamped_fields, update):
            outdated_count += 1
        stamped_fields = merge_update(stamped_fields, update.version, update.fields)
    if len(encoded := msgspec.json.encode(stamped_fields)) > MAX_ITEM_BYTES:
        sizes = {field: len(msgspec.json.encode({field: value})) for field, value in stamped_fields.items()}
        stamped_fields = trim_to_size(stamped_fields, sizes, MAX_ITEM_BYTES)
        encoded = msgspec.json.encode(stamped_fields)
    old_attributes, new_attributes = ItemAttributes(old_stamped_fields), ItemAttributes(stamped_fields, state.stem)
    indexed_attributes = EMPTY_ATTRIBUTES if should_reindex else old_attributes
    variant_field = state.settings.variant_field
    old_terms, new_terms = (
        set(unpack_ids((stored_terms or b"")[1:]).tolist()),
        new_attributes.compute_index_terms(variant_field),
    )
    removed_terms, added_terms = old_terms.difference(new_terms), set(new_terms) - old_terms
    attribute_ids, changed_ranges = _diff_attributes(item_id, indexed_attributes, new_attributes)
    alias_ids = [*old_attributes.list_alias_ids(variant_field), *new_attributes.list_alias_ids(variant_field)]
    attribute_ids += [ALIAS_ATTRIBUTE_ID] if alias_ids else []
    title_words = list_completions(new_attributes.title) if new_attributes.title != indexed_attributes.title else []

    shard_prefix, packed_id = state.get_key("", state.shards.get_shard(item_id)), item_id.to_bytes(8)
    keys = [shard_prefix + key_prefix + packed_id for key_prefix in (b"c:", b"n:", b"v:", b"x:", b"r:")]
    keys += [shard_prefix + b"t:" + term.to_bytes(8) for term in (*removed_terms, *added_terms)]
    keys += [shard_prefix + b"a:" + attribute_id.to_bytes(8) for attribute_id in changed_ranges]
    metadata = pack_item_metadata(updates[0].external_id, new_attributes, variant_field)
    if new_attributes.fields.get("deleted"):
        date_argument = "deleted"
    elif new_attributes.published is not None:
        date_argument = f"={new_attributes.published}"
    else:
        date_argument = _get_first_seen_time(
            {} if old_attributes.fields.get("deleted") else old_stamped_fields, updates
        )
    args = [
        packed_id,
        metadata,
        stored_attributes or b"",
        encoded,
        new_attributes.content.tobytes(),
        pack_ids(to_id_array(new_terms)),
        " ".join(title_words[:MAX_INDEXED_WORDS]),
        date_argument,
    ]
    return _ItemWrite(
        keys,
        [*args, len(removed_terms), len(added_terms), len(changed_ranges), *changed_ranges.values()],
        attribute_ids,
        alias_ids,
        outdated_count,
    )


def _get_first_seen_time(stamped_fields: VersionedFields, updates: Sequence[ItemUpdate]) -> int | str:
    """Return the earliest time of `updates`, or "" if a stored field is at least as old."""
    first_time = min(update.version[0] for update in updates)
    return "" if any(stamp[0] <= first_time for stamp, _ in stamped_fields.values()) else first_time


def _diff_attributes(
    item_id: int, old_attributes: ItemAttributes, new_attributes: ItemAttributes
) -> tuple[list[int], dict[int, bytes]]:
    """Return the `hash_attribute` ids that are new to the item, and its changed ranges. A removed range is b""."""
    old_ranges, new_ranges = old_attributes.compute_ranges(), new_attributes.compute_ranges()
    new_attribute_ids = [hash_attribute(name) for name in new_attributes.fields.keys() - old_attributes.fields.keys()]
    new_attribute_ids += [hash_attribute(name, kind) for kind, name in new_ranges.keys() - old_ranges.keys()]
    old_indexed_ranges, new_indexed_ranges = (
        old_ranges if old_attributes.is_available else {},
        new_ranges if new_attributes.is_available else {},
    )
    return new_attribute_ids, {
        hash_attribute(name, kind): np.array((item_id, *new_indexed_ranges[kind, name]), RANGE).tobytes()
        if (kind, name) in new_indexed_ranges
        else b""
        for kind, name in old_indexed_ranges.keys() | new_indexed_ranges.keys()
        if old_indexed_ranges.get((kind, name)) != new_indexed_ranges.get((kind, name))
    }


def hash_attribute(name: str, kind: RangeKind | None = None) -> int:
    """Return the hashed id of the attribute `name`, or of its values of one `kind`."""
    return term_key(name, kind or "")


def unpack_attributes(stored_attributes: bytes | None) -> VersionedFields:
    return msgspec.json.decode(stored_attributes) if stored_attributes else {}
