"""Matches the words of a request's query against items' titles."""

import numpy as np

from ..catalogue.attribute_columns import TITLE_WORDS_COLUMN
from ..catalogue.tokenizer import SearchText
from ..core.hashmap import compute_table_size, probe_slot
from ..core.jit import Array, kernel
from ..core.ragged import Ragged
from ..pipeline.batch import Batch
from ..store.base import FeatureStore
from ..store.column_cache import AttributeColumnCache
from ..store.position_maps import PositionMaps

# A complete word counts as 1. A stop word counts only beside another match, as in "vitamin a".
COMPLETION_WEIGHT, STOP_WORD_WEIGHT = 0.5, 0.25
_TABLE_SIZE_FACTOR = 16  # most lookups miss, and in a sparse hash table they rarely need a second probe
_NO_MATCH, _WORD, _STOP_WORD, _LAST_WORD, _COMPLETION = range(5)


def list_search_terms(store: FeatureStore, search: SearchText) -> list[int]:
    """Return the terms of which a matching title has at least one."""
    return [*search.words, *store.attribute_cache.complete_word(search.prefix)]


def count_query_words(batch: Batch, item_indices: Ragged) -> Array:
    """Return a weighted float32 count for each of `item_indices`, which has one list per request."""
    kinds_by_query = [_classify_terms(batch.store, query.search) if query.search else {} for query in batch.queries]
    terms = Ragged.from_ids([list(kinds) for kinds in kinds_by_query])
    term_kinds = np.array([kind for kinds in kinds_by_query for kind in kinds.values()], np.uint8)
    is_searched = np.repeat(terms.lengths > 0, item_indices.lengths)  # other requests need no titles
    searched_items = item_indices.filter_values(is_searched)
    distinct_indices, title_indices = batch.helper(PositionMaps).find_distinct_items(searched_items.values)
    titles = batch.helper(AttributeColumnCache).create_column_reader(distinct_indices)(TITLE_WORDS_COLUMN)
    counts = np.zeros(len(is_searched), np.float32)
    counts[is_searched] = _count_matches(title_indices, searched_items.offsets, *titles, *terms, term_kinds)
    return counts


def match_query_words(batch: Batch, item_indices: Ragged) -> Array:
    """Return whether each item's title contains a word of its request's query; True if the request has no query."""
    has_no_query = np.repeat([query.search is None for query in batch.queries], item_indices.lengths)
    return has_no_query | (count_query_words(batch, item_indices) > 0)


def _classify_terms(store: FeatureStore, search: SearchText) -> dict[int, int]:
    return (
        dict.fromkeys(store.attribute_cache.complete_word(search.prefix), _COMPLETION)
        | dict.fromkeys(search.stop_words, _STOP_WORD)
        | dict.fromkeys(search.words, _WORD)
        | dict.fromkeys(search.words[-1:] if search.prefix else (), _LAST_WORD)
    )


@kernel
def _count_matches(
    title_indices: Array,
    offsets: Array,
    title_words: Array,
    title_offsets: Array,
    terms: Array,
    term_offsets: Array,
    term_kinds: Array,
) -> Array:
    counts = np.zeros(len(title_indices), np.float32)
    for query_index in range(len(offsets) - 1):
        start, stop = term_offsets[query_index], term_offsets[query_index + 1]
        keys = np.zeros(_TABLE_SIZE_FACTOR * compute_table_size(stop - start), np.int64)
        kinds = np.zeros(len(keys), np.uint8)
        for term_index in range(start, stop):
            slot = probe_slot(keys, terms[term_index])
            keys[slot], kinds[slot] = terms[term_index], term_kinds[term_index]
        for row_index in range(offsets[query_index], offsets[query_index + 1]):
            title_index = title_indices[row_index]
            word_count = stop_word_count = 0
            last_word_weight = 0.0
            for word_index in range(title_offsets[title_index], title_offsets[title_index + 1]):
                kind = kinds[probe_slot(keys, title_words[np.uint64(word_index)])]
                word_count += kind == _WORD
                stop_word_count += kind == _STOP_WORD
                if kind >= _LAST_WORD:
                    last_word_weight = max(last_word_weight, 1.0 if kind == _LAST_WORD else COMPLETION_WEIGHT)
            if word_count or last_word_weight:
                counts[row_index] = word_count + last_word_weight + STOP_WORD_WEIGHT * min(stop_word_count, 1)
    return counts
