"""Compares a feed with the catalogue in Redis, and sends the differences to Kafka."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import msgspec
import numpy as np

from ..models.catalogue.availability import get_role
from ..models.catalogue.entry import CATALOGUE_ONLY_ID, ItemUpdate, VersionedFields, merge_update
from ..models.core.hashing import ITEM_NAMESPACE, hash_texts
from ..models.core.jit import Array
from ..models.errors import UserError
from ..streams.checkpoints import Checkpoint, count_unread_records, find_latest_generations
from ..streams.kafka.cluster import KafkaCluster
from ..streams.state.client.codec import unpack_item_metadata
from ..streams.state.client.redis_state import RedisState
from ..streams.state.items.listing import iter_catalogue_ids
from ..streams.state.recovery.checkpoint_store import CheckpointStore, require_intact_catalogue
from .progress import show_progress
from .publish import send_item_messages
from .readers.items import CatalogueFile

ITEMS_PER_READ = 2000
MAX_DELETED_FRACTION = 0.5
MAX_EXAMPLES = 10
INGEST_TIMEOUT_SECONDS = 60  # without progress
_VALUE_DECODER = msgspec.json.Decoder(dict[str, tuple[msgspec.Raw, Any]])  # leaves the versions encoded


@dataclass
class SyncSummary:
    """The numbers of items by outcome, and the first ids of each."""

    counts: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("added", "changed", "deleted", "unchanged"), 0)
    )
    examples: dict[str, list[str]] = field(default_factory=lambda: {"added": [], "changed": [], "deleted": []})
    error: str | None = None

    def record_item(self, outcome: str, external_id: str) -> None:
        self.counts[outcome] += 1
        if self.counts[outcome] <= MAX_EXAMPLES and outcome in self.examples:
            self.examples[outcome].append(external_id)


class CatalogueSync:
    """One run of the `items` command."""

    def __init__(self, state: RedisState, cluster: KafkaCluster, feed: CatalogueFile) -> None:
        self._state, self._cluster, self._feed = state, cluster, feed
        self._topic = state.settings.get_topic_name("items")
        self._summary = SyncSummary()

    def run_sync(self, should_replace: bool, should_force: bool, is_dry_run: bool) -> SyncSummary:
        """Send the feed's changes, and return once Redis has them."""
        self._wait_for_ingest("Waiting for earlier updates")
        require_intact_catalogue(CheckpointStore(self._state).find_lost_streams())
        messages = self._iter_messages(self._plan_deletions(should_force, is_dry_run) if should_replace else None)
        if is_dry_run:
            for _ in messages:
                pass
        else:
            producer = self._cluster.create_producer(linger_ms=5)
            send_item_messages(producer, self._topic, messages)
            producer.close()
            self._wait_for_ingest("Applying")
        return self._summary

    def _plan_deletions(self, should_force: bool, is_dry_run: bool) -> Array | None:
        """Return the hashed ids of the items that the feed lacks, or None if it must not replace the catalogue."""
        stored_ids = np.concatenate([np.zeros(0, np.int64), *iter_catalogue_ids(self._state, page_size=10_000)])
        missing_ids = stored_ids[~np.isin(stored_ids, hash_texts(self._feed.item_ids, ITEM_NAMESPACE))]
        if should_force:
            return missing_ids
        if not self._feed.item_ids or len(missing_ids) > MAX_DELETED_FRACTION * len(stored_ids):
            self._summary.error = (
                f"the feed has {len(self._feed.item_ids):,} items, and would delete {len(missing_ids):,} of the "
                f"catalogue's {len(stored_ids):,}. Nothing was sent. If that is intended, add --force"
            )
            if not is_dry_run:
                raise UserError(self._summary.error)
        elif self._feed.bad_rows.rejected_count:
            self._summary.error = (
                "the feed has bad rows, whose items would be lost, so it updates the catalogue but does not replace "
                "it. Correct those rows, or add --force"
            )
            return None
        return missing_ids

    def _iter_messages(self, deleted_ids: Array | None) -> Iterator[dict[str, Any]]:
        feed_names = self._feed.attribute_names
        if any(map(get_role, feed_names)):  # the feed states availability, so it also ends an earlier override
            feed_names = feed_names | {"available"}
        if deleted_ids is not None and "price" in feed_names:  # XML and JSON omit the sale price once no item has one
            feed_names = feed_names | {"sale_price", "sale_price_effective_date"}
        with show_progress("Comparing", len(self._feed.item_ids)) as advance:
            for update_lists in batched(self._feed.iter_item_updates(), ITEMS_PER_READ, strict=False):
                external_ids = [updates[0].external_id for updates in update_lists]
                for updates, stored in zip(update_lists, self._read_stored_fields(external_ids), strict=True):
                    outcome, fields = _compare_item(_get_final_fields(updates), stored, feed_names)
                    self._summary.record_item(outcome, updates[0].external_id)
                    if outcome != "unchanged":
                        yield {**fields, "item_id": updates[0].external_id}
                advance(len(update_lists))
        if deleted_ids is None:
            return
        for start in range(0, len(deleted_ids), ITEMS_PER_READ):
            stored_metadata = self._state.read_guarded_values("n:", deleted_ids[start : start + ITEMS_PER_READ])
            for external_id in filter(None, unpack_item_metadata(stored_metadata).external_ids or ()):
                self._summary.record_item("deleted", external_id)
                yield {"item_id": external_id, "deleted": True}
        (stored_mode,) = self._read_stored_fields([CATALOGUE_ONLY_ID])
        if stored_mode is None or stored_mode.get("deleted"):
            yield {"item_id": CATALOGUE_ONLY_ID, "available": False, "deleted": False}

    def _read_stored_fields(self, external_ids: Sequence[str]) -> Iterator[dict[str, Any] | None]:
        for stored in self._state.read_guarded_values("c:", hash_texts(external_ids, ITEM_NAMESPACE)):
            yield None if stored is None else _get_values(_VALUE_DECODER.decode(stored))

    def _wait_for_ingest(self, description: str) -> None:
        """Wait until Redis has every record that the items topic has now."""
        epochs = self._cluster.fetch_partition_epochs([self._topic])
        earliest_offsets, end_offsets = (self._cluster.fetch_offsets(epochs, latest=flag) for flag in (False, True))

        def count_unread() -> int:
            checkpoints = CheckpointStore(self._state).get_applied_checkpoints()
            streams = find_latest_generations(checkpoints)
            unread_counts = (
                count_unread_records(
                    checkpoints[streams[partition].name] if partition in streams else Checkpoint(),
                    *(epoch.topic_id, earliest_offsets[partition], end_offsets[partition]),
                )
                for partition, epoch in epochs.items()
            )
            return sum(max(count, 0) for count in unread_counts)

        unread_count, progress_time = count_unread(), time.monotonic()
        with show_progress(description, unread_count) as advance:
            while unread_count:
                if time.monotonic() > progress_time + INGEST_TIMEOUT_SECONDS:
                    raise UserError(f"`ingest` has not read {unread_count:,} records of {self._topic}: is it running?")
                time.sleep(0.1)
                if read_count := unread_count - count_unread():
                    unread_count, progress_time = unread_count - read_count, time.monotonic()
                    advance(read_count)


def _get_values(versioned_fields: Mapping[str, tuple[Any, Any]]) -> dict[str, Any]:
    return {name: value for name, (_, value) in versioned_fields.items()}


def _get_final_fields(updates: Sequence[ItemUpdate]) -> Any:
    if len(updates) == 1:
        return updates[0].fields
    versioned_fields: VersionedFields = {}
    for update in updates:
        versioned_fields = merge_update(versioned_fields, update.version, update.fields)
    return {name: value for name, value in _get_values(versioned_fields).items() if name == name.casefold()}


def _compare_item(
    fields: dict[str, Any], stored_fields: dict[str, Any] | None, feed_names: Collection[str]
) -> tuple[str, dict[str, Any]]:
    """Return the outcome for an item of the feed, and the fields to send. An empty cell removes its attribute."""
    is_stored = stored_fields is not None and not stored_fields.get("deleted")
    if fields.get("deleted"):
        return "deleted" if is_stored else "unchanged", {"deleted": True}
    if stored_fields is None or not is_stored:
        return "added", fields if stored_fields is None else fields | {"deleted": False}
    if fields == stored_fields:
        return "unchanged", fields
    removed_fields = {
        name: None
        for name in stored_fields.keys() - fields.keys()
        if name in feed_names and stored_fields[name] is not None
    }
    return (
        "changed" if removed_fields or not fields.items() <= stored_fields.items() else "unchanged",
        fields | removed_fields,
    )
