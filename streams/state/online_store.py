"""The pipeline's feature store over Redis. Item data is cached until Redis publishes an invalidation."""

import time
from collections.abc import Iterable, Sequence

from ...models.catalogue.entry import EMPTY_ATTRIBUTES, ItemAttributes
from ...models.core.clock import MAX_TIME_MS, get_wall_clock_ms
from ...models.core.jit import Array
from ...models.core.ragged import Ragged, to_id_array
from ...models.graph.rows import SimilarityRows
from ...models.query import Query
from ...models.store.base import FeatureStore
from ...models.store.item_table import ItemMetadata, ItemTable
from ..checkpoints import Checkpoints
from ..data_directory import DataDirectory
from ..system import get_memory_limit_mb
from .client.codec import unpack_ids, unpack_item_metadata, unpack_rows
from .client.redis_state import RedisState
from .histories.impressions import read_impressions
from .histories.reader import InvalidationBatch, read_query_histories
from .histories.traffic_time import unpack_traffic_time
from .items.catalogue_writer import unpack_attributes
from .items.online_catalogue import OnlineCatalogue
from .recovery.checkpoint_store import CheckpointStore, require_intact_catalogue

CACHE_MEMORY_FRACTION = 1 / 8  # of the memory, unless --cache-mb is given
INDEX_REFRESH_SECONDS = 0.8  # how long trending and the term index may lag


class OnlineStore(FeatureStore):
    """The feature store that serving uses."""

    def __init__(self, state: RedisState, item_table: ItemTable | None = None) -> None:
        cache_mb = state.settings.cache_mb or int(get_memory_limit_mb() * CACHE_MEMORY_FRACTION)
        self._indexes = OnlineCatalogue(state)
        super().__init__(self._indexes, item_table or ItemTable.from_megabytes(cache_mb))
        self.max_users_per_row = state.settings.max_users_per_item
        self._state = state
        self._checkpoint_store = CheckpointStore(state)
        self._data_directory = DataDirectory(state.settings.dir)
        # As of the last catalogue change. A lower offset in Redis means that it has lost catalogue updates.
        self._applied_checkpoints: Checkpoints = {}
        self._last_change_id = b""
        self._index_refresh_time, self._is_index_stale = 0.0, False

    def read_histories(self, queries: Sequence[Query], invalidate: bool = True) -> Ragged:
        histories, invalidations = read_query_histories(
            self._state, queries, self._last_change_id
        )  # one round trip for both
        lost_streams = self._apply_invalidations(invalidations) if invalidate else invalidations.lost_streams
        require_intact_catalogue(lost_streams)
        if invalidate:
            self._update_traffic_time(invalidations.traffic_sample)
        return histories

    def read_impressions(self, visitor_ids: Array, cutoff_times: Array) -> Ragged:
        return read_impressions(self._state, visitor_ids, cutoff_times)

    def _apply_invalidations(self, invalidations: InvalidationBatch) -> Iterable[str]:
        """Evict the cached values that have changed. Return the streams of which Redis has lost records."""
        self._limit_memory()
        lost_streams = invalidations.lost_streams
        if invalidations.row_ids is None:  # the change log was trimmed past the last batch, or the state was replaced
            self._clear_caches()
            self.version += 1
            lost_streams = self._checkpoint_store.detect_data_loss(self._applied_checkpoints, self._data_directory)
            self._applied_checkpoints = self._checkpoint_store.get_applied_checkpoints()
        elif invalidations.row_ids or invalidations.item_ids:
            self.item_table.invalidate_rows(unpack_ids(invalidations.row_ids))
            self._is_index_stale = True
            if invalidations.item_ids:
                # Load each shard's last write id, so that reading from a rolled-back shard raises an error.
                self._state.load_write_ids()
                self._invalidate_items(unpack_ids(invalidations.item_ids))
                self._applied_checkpoints = self._checkpoint_store.get_applied_checkpoints()
        self._last_change_id = invalidations.last_change_id
        if self._is_index_stale and time.monotonic() > self._index_refresh_time + INDEX_REFRESH_SECONDS:
            self._index_refresh_time = time.monotonic()
            self._is_index_stale = False
            self.version += 1
        return lost_streams

    def _update_traffic_time(self, packed_sample: bytes) -> None:
        self.traffic_time = min(unpack_traffic_time(packed_sample, MAX_TIME_MS), get_wall_clock_ms())

    def count_items(self) -> int:
        counts = self._state.send_commands(
            [("GET", self._state.get_key("items", shard)) for shard in self._state.shards]
        )
        return sum(int(count or 0) for count in counts)

    def get_trending_candidates(self, before: int) -> Array:
        return self._indexes.get_trending_candidates(before)

    def popular(self, terms: Sequence[int], limit: int) -> list[Array]:
        return self._indexes.popular(to_id_array(terms), limit)

    def _read_rows(self, item_ids: Array) -> SimilarityRows:
        return unpack_rows(self._state.read_values("r:", item_ids))

    def _read_item_metadata(self, item_ids: Array) -> ItemMetadata:
        return unpack_item_metadata(self._state.read_guarded_values("n:", item_ids))

    def _read_item_attributes(self, item_ids: Array) -> list[ItemAttributes]:
        return [
            ItemAttributes(unpack_attributes(stored_attributes), self._state.stem, _estimate_bytes(stored_attributes))
            if stored_attributes
            else EMPTY_ATTRIBUTES
            for stored_attributes in self._state.read_guarded_values("c:", item_ids)
        ]


def _estimate_bytes(stored_attributes: bytes) -> int:
    """Estimate the memory of decoded item attributes. A list element becomes an object, however short its JSON is."""
    return 500 + len(stored_attributes) + 30 * stored_attributes.count(b",")
