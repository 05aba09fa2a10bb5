"""The read interface that serving, training and evaluation share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from ..catalogue.availability import VARIANTS_IN_STOCK_FIELD
from ..catalogue.entry import CATALOGUE_ONLY_ID, EMPTY_ATTRIBUTES, ItemAttributes
from ..config import GraphSettings
from ..core.clock import MAX_TIME_MS
from ..core.hashing import NO_ID, hash_item_id
from ..core.jit import Array
from ..core.ragged import Ragged, are_all_set, to_id_array
from ..graph.popularity import USER_COUNT_COLUMN
from ..graph.rows import SimilarityRows
from ..query import Query
from .aliases import AliasAttributes, resolve_alias_attributes, resolve_parent_attributes
from .attribute_cache import AttributeCache
from .catalogue_index import CatalogueIndex
from .inverted_index import InvertedIndex
from .item_table import ItemMetadata, ItemTable

# A user's latest events are searched for sessions, whose anonymous events also count as that user's.
MAX_LINKED_EVENTS, MAX_LINKED_SESSIONS = 100, 8


class FeatureStore(ABC):
    """Batched, cached reads of histories, similarity rows and item attributes, from Redis or an in-memory log."""

    cutoff_time: int = MAX_TIME_MS  # similarity rows contain only events before this time
    max_users_per_row: int = GraphSettings.max_users_per_item
    traffic_time: int = 0  # event time of the current traffic
    version: int = 0  # increases when `get_trending_candidates` or `popular` may return different items

    def __init__(self, catalogue: CatalogueIndex, item_table: ItemTable | None = None) -> None:
        self.catalogue = catalogue
        self.item_table = item_table or ItemTable()
        self.inverted_index = InvertedIndex(self.item_table, catalogue, self.popular)
        self.attribute_cache = AttributeCache(catalogue, self.item_table.max_derived_bytes)

    def _clear_caches(self) -> None:
        for cache in (self.item_table, self.inverted_index, self.attribute_cache):
            cache.clear()
        for name in ("is_catalogue_only", "_has_aliases"):
            vars(self).pop(name, None)

    @cached_property
    def is_catalogue_only(self) -> bool:
        """Whether ids that the catalogue lacks are unavailable."""
        (attributes,) = self._read_item_attributes(to_id_array([hash_item_id(CATALOGUE_ONLY_ID)]))
        return attributes is not EMPTY_ATTRIBUTES and not attributes.fields.get("deleted")

    @cached_property
    def _has_aliases(self) -> bool:
        return self.catalogue.has_aliases()

    def _limit_memory(self) -> None:
        """Evict data from full caches. This may invalidate all indices, so call it only between batches."""
        self.item_table.limit_memory()
        self.inverted_index.evict_expired(self.traffic_time)

    def _invalidate_items(self, item_ids: Array) -> None:
        if hash_item_id(CATALOGUE_ONLY_ID) in item_ids:
            return self._clear_caches()
        vars(self).pop("_has_aliases", None)
        self.item_table.invalidate_items(item_ids)
        self.inverted_index.invalidate_items(item_ids)
        self.attribute_cache.invalidate_items(item_ids)

    def sync_caches(self) -> None:
        """Invalidate the cached values that have changed, and update `traffic_time`."""
        self.read_histories(())

    @abstractmethod
    def read_histories(self, queries: Sequence[Query], invalidate: bool = True) -> Ragged:
        """Return two event lists per query and, if `invalidate`, evict the cached values that have changed.

        The caches only grow until the next invalidation, so loaded values stay valid, also across threads.

        The first list holds the user's events, and the anonymous events of the query's session and of the user's latest
        sessions. The second holds the events of the session's user, if the query has no user.
        """

    @abstractmethod
    def read_impressions(self, visitor_ids: Array, cutoff_times: Array) -> Ragged:
        """Return each visitor's latest distinct impressions before its cutoff time, as IMPRESSION_RECORD lists."""

    @abstractmethod
    def count_items(self) -> int:
        """Return the approximate number of items in the catalogue or the window."""

    @abstractmethod
    def get_trending_candidates(self, before: int) -> Array:
        """Return, for each indexed sketch rank, the items that most recently reached it before the time `before`."""

    @abstractmethod
    def popular(self, terms: Sequence[int], limit: int) -> list[Array]:
        """Return the hashed ids of each term's `limit` most popular items, ordered by (popularity bucket, id)."""

    @abstractmethod
    def _read_rows(self, item_ids: Array) -> SimilarityRows: ...

    @abstractmethod
    def _read_item_metadata(self, item_ids: Array) -> ItemMetadata: ...

    @abstractmethod
    def _read_item_attributes(self, item_ids: Array) -> Sequence[ItemAttributes]: ...

    def read_metadata(self, item_ids: Array) -> ItemMetadata:
        """Return the metadata of `item_ids`, bypassing the item table. An alias has that of the items that list it."""
        metadata = self._read_item_metadata(item_ids)
        parents = self._resolve_parents(item_ids, metadata.variant_groups == item_ids)
        if metadata.is_in_catalogue.all() and not parents:
            return metadata
        is_unavailable, categories, groups = (
            column.copy() for column in (metadata.is_unavailable, metadata.categories, metadata.variant_groups)
        )
        is_unavailable[~metadata.is_in_catalogue] = self.is_catalogue_only
        is_unavailable[list(parents)] = [not parent.is_available for parent in parents.values()]
        for index, alias in self._resolve_aliases(item_ids, ~metadata.is_in_catalogue).items():
            is_unavailable[index], categories[index] = not alias.is_available, alias.category
            groups[index] = alias.get_variant_group(self.catalogue.variant_field) or alias.owner_id
        return metadata._replace(is_unavailable=is_unavailable, categories=categories, variant_groups=groups)

    def read_attributes(self, item_ids: Array) -> list[ItemAttributes]:
        """Return the attributes of `item_ids`, bypassing the item table."""
        entries = list(self._read_item_attributes(item_ids))
        is_missing = np.array([entry is EMPTY_ATTRIBUTES for entry in entries], bool)
        is_parent = np.array([VARIANTS_IN_STOCK_FIELD in entry.fields for entry in entries], bool)
        derived_entries = self._resolve_aliases(item_ids, is_missing) | self._resolve_parents(item_ids, is_parent)
        return [derived_entries.get(index, entry) for index, entry in enumerate(entries)]

    def _resolve_parents(self, item_ids: Array, is_parent: Array) -> dict[int, ItemAttributes]:
        if not (is_parent.any() and self.attribute_cache.has_attribute(VARIANTS_IN_STOCK_FIELD)):
            return {}
        indices = np.flatnonzero(is_parent)
        parents = resolve_parent_attributes(item_ids[indices], self.catalogue, self._read_item_attributes)
        return {int(indices[index]): parent for index, parent in parents.items()}

    def _resolve_aliases(self, item_ids: Array, is_missing: Array) -> dict[int, AliasAttributes]:
        if not (is_missing.any() and self._has_aliases):
            return {}
        indices = np.flatnonzero(is_missing)
        aliases = resolve_alias_attributes(item_ids[indices], self.catalogue, self._read_item_attributes)
        return {int(indices[index]): alias for index, alias in aliases.items()}

    def load_item_metadata(self, item_ids: Array) -> Array:
        """Load the metadata of `item_ids` into the item table, and return their item indices."""
        return self.load_metadata_by_index(self.item_table.assign_indices(item_ids))

    def load_item_rows(self, item_ids: Array) -> Array:
        """Load the metadata and similarity rows of `item_ids` into the item table, and return their item indices."""
        return self.load_rows_by_index(self.load_item_metadata(item_ids))

    def get_product_ids(self, item_indices: Array) -> Array:
        """Return each item's variant group or, without one, its id. The items' metadata must be loaded."""
        variant_groups = self.item_table.variant_groups.take(item_indices)
        return np.where(variant_groups == NO_ID, self.item_table.item_ids.take(item_indices), variant_groups)

    def count_row_users(self, item_indices: Array) -> Array:
        """Return the number of users from whom each item's loaded row and buyer count were computed."""
        return np.minimum(self.item_table.sketches[item_indices, USER_COUNT_COLUMN], self.max_users_per_row)

    def entries(self, item_ids: Array) -> Array:
        """Return the item attributes of each hashed id in `item_ids`."""
        item_indices = self.load_attributes_by_index(self.item_table.assign_indices(item_ids))
        return self.item_table.attributes[item_indices]

    def load_metadata_by_index(self, item_indices: Array) -> Array:
        """Load the metadata of `item_indices`, and return `item_indices`."""
        table = self.item_table
        return self._load_missing(item_indices, lambda: table.has_metadata, self.read_metadata, table.put_metadata)

    def load_rows_by_index(self, item_indices: Array) -> Array:
        """Load the similarity rows of `item_indices`, and return `item_indices`."""
        table = self.item_table
        return self._load_missing(
            item_indices, lambda: table.neighbour_lists.is_loaded, self._read_rows, table.put_rows
        )

    def load_attributes_by_index(self, item_indices: Array) -> Array:
        """Load the item attributes of `item_indices`, and return `item_indices`."""
        table = self.item_table
        return self._load_missing(
            item_indices, lambda: table.has_attributes, self.read_attributes, table.put_attributes
        )

    def _load_missing[Values](
        self,
        item_indices: Array,
        get_loaded_flags: Callable[[], Array],
        read_values: Callable[[Array], Values],
        put_values: Callable[[Array, Values], None],
    ) -> Array:
        if not are_all_set(get_loaded_flags(), item_indices):
            with self.item_table.lock:  # another thread may load the same items, or replace the flags, until then
                missing_indices = np.unique(item_indices[~get_loaded_flags().take(item_indices)])
                if len(missing_indices):
                    put_values(missing_indices, read_values(self.item_table.item_ids[missing_indices]))
        return item_indices

    def get_sketches(self, item_ids: Array) -> Array:
        item_indices = self.load_item_rows(item_ids)
        return self.item_table.sketches[item_indices]


def resolve_history_owners(
    queries: Sequence[Query], user_histories: Ragged, session_user_ids: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Return the visitors whose histories form the lists of `read_histories`, and each list's offset among them.

    `user_histories` holds the history of each query's user. `session_user_ids` holds the user of each query's session,
    if the query has no user.
    """
    visitor_ids: list[int] = []
    list_offsets = [0]
    session_ids, history_offsets = user_histories.values["session"], user_histories.offsets.tolist()
    for query_index, query in enumerate(queries):
        start, stop = history_offsets[query_index : query_index + 2]
        if start < stop:
            latest_ids = dict.fromkeys(session_ids[start:stop][::-1][:MAX_LINKED_EVENTS].tolist())
            linked_ids = [session_id for session_id in latest_ids if session_id not in (NO_ID, query.session)]
            visitor_ids += linked_ids[:MAX_LINKED_SESSIONS]
        visitor_ids += query.session, query.user, session_user_ids[query_index]
        list_offsets += len(visitor_ids) - 1, len(visitor_ids)
    return visitor_ids, list_offsets
