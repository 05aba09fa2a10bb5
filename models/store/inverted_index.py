"""The inverted index: items' TF-IDF vectors and their terms' posting lists, cached until the catalogue changes."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..catalogue.entry import ALL_ITEMS_TERM
from ..core.clock import HOUR_MS, MIN_TIME_MS
from ..core.hashmap import IdMap
from ..core.jit import Array
from ..core.ragged import Ragged, get_column, grow_with_zeros, to_id_array
from .catalogue_index import CatalogueIndex
from .item_table import ItemTable
from .ragged_buffer import RaggedBuffer

ITEMS_PER_TERM = 256  # only the most popular, so that a request's cost is independent of the catalogue's size
MAX_POSTING_AGE_MS = HOUR_MS  # a truncated posting list is reloaded after this time
MAX_CHANGED_ITEMS = 2000  # above this, clearing the index costs less than invalidating each item
NEIGHBOURS_PER_VALUE = 4  # sizes the index in proportion to the item table
# Like CONTENT_TERM, but with a term index instead of the term's hashed id.
TERM_WEIGHT = np.dtype([("term", "u4"), ("weight", "f4"), ("only_if_shared", "?")], align=True)


class ContentVectors(NamedTuple):
    """The vectors as kernels read them. A term's IDF is `log_size` minus its entry in `log_counts`."""

    terms: Array  # TERM_WEIGHT records
    spans: Array  # the start and stop in `terms`, by item index
    log_counts: Array  # by term index: the log of the term's item count, which is 0 if no two items share it
    log_size: float  # the log of 1 + the catalogue's size


class InvertedIndex:
    """Assigns each term a *term index*. Vectors are stored by item index, and posting lists contain item indices."""

    def __init__(
        self,
        item_table: ItemTable,
        catalogue: CatalogueIndex,
        read_popular: Callable[[Sequence[int], int], list[Array]],
    ) -> None:
        self._item_table, self._catalogue, self._read_popular = item_table, catalogue, read_popular
        self.clear()

    def clear(self) -> None:
        self._generation = self._item_table.generation
        self._term_map = IdMap()
        self.term_count = 0
        self._vectors = RaggedBuffer(TERM_WEIGHT)
        self.postings = RaggedBuffer(np.uint32)  # by term index
        self._log_counts = np.zeros(1024, np.float32)
        self._postings_expired_at = MIN_TIME_MS
        vars(self).pop("log_size", None)

    @cached_property
    def log_size(self) -> float:
        return math.log(1 + self._catalogue.count_term_items(to_id_array([ALL_ITEMS_TERM]))[0])

    def evict_expired(self, now: int) -> None:
        """Clear the index if it is full or the item table was cleared, and expire truncated lists as of `now`."""
        value_count = self._vectors.value_count + self.postings.value_count
        is_full = value_count > self._item_table.max_neighbours // NEIGHBOURS_PER_VALUE
        if is_full or self._generation != self._item_table.generation:
            self.clear()
        if abs(now - self._postings_expired_at) > MAX_POSTING_AGE_MS:
            self._postings_expired_at = now
            self.postings.invalidate_rows(np.flatnonzero(np.diff(self.postings.spans) == ITEMS_PER_TERM))

    def invalidate_items(self, item_ids: Array) -> None:
        """Invalidate the vectors of `item_ids`, and the posting lists and counts of their former and current terms.

        An item's former terms are unknown if its vector is not loaded. They then keep counting the item, which changes
        their IDF slightly, and keep listing it, which is harmless because every match is rescored.
        """
        if len(item_ids) > MAX_CHANGED_ITEMS or not self.term_count:
            return self.clear()
        vars(self).pop("log_size", None)
        item_indices = self._item_table.find_indices(item_ids)
        self._vectors.reserve_rows(self._item_table.size)
        spans = self._vectors.spans[item_indices[self._vectors.is_loaded[item_indices]]].tolist()
        former_indices = [self._vectors.values["term"][start:stop] for start, stop in spans]
        self._vectors.invalidate_rows(item_indices)
        current_indices = self._term_map.find_indices(get_column(self._catalogue.read_content(item_ids).values, "term"))
        term_indices = np.unique(np.concatenate([*former_indices, current_indices[current_indices >= 0]]))
        self.postings.invalidate_rows(term_indices)
        self._update_log_counts(term_indices)

    def load_vectors(self, item_indices: Array) -> ContentVectors:
        """Load the vectors of `item_indices`, and return all loaded vectors."""
        with self._item_table.lock:
            if len(missing_indices := self._vectors.find_missing_rows(item_indices, self._item_table.size)):
                content = self._catalogue.read_content(self._item_table.item_ids[missing_indices])
                terms = np.zeros(len(content.values), TERM_WEIGHT)
                terms["term"] = self._term_map.add_ids(get_column(content.values, "term"))
                terms["weight"], terms["only_if_shared"] = content.values["weight"], content.values["only_if_shared"]
                self._update_log_counts(np.arange(self.term_count, self._term_map.size))
                self.term_count = self._term_map.size
                self._vectors.put_rows(missing_indices, Ragged(terms, content.offsets))
            return ContentVectors(self._vectors.values, self._vectors.spans, self._log_counts, self.log_size)

    def load_postings(self, term_indices: Array) -> None:
        with self._item_table.lock:
            if len(missing_indices := self.postings.find_missing_rows(term_indices, self.term_count)):
                id_lists = self._read_popular(self._term_map.ids[missing_indices].tolist(), ITEMS_PER_TERM)
                item_ids, offsets = Ragged.of(list(map(np.sort, id_lists)), np.int64)
                self.postings.put_rows(missing_indices, Ragged(self._item_table.assign_indices(item_ids), offsets))

    def _update_log_counts(self, term_indices: Array) -> None:
        self._log_counts = grow_with_zeros(self._log_counts, self._term_map.size)
        if len(term_indices):
            self._log_counts[term_indices] = np.log(
                np.maximum(self._catalogue.count_term_items(self._term_map.ids[term_indices]), 1)
            )
