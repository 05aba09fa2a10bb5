"""Caches complete posting lists and attribute ranges, to find every item that may match a filter."""

from collections.abc import Sequence
from threading import Lock
from typing import TypeGuard

import numpy as np

from ..catalogue.clauses import (
    ITEM_ID_FIELD,
    AnchorCondition,
    Clause,
    Comparison,
    Disjunction,
    Existence,
    MembershipCondition,
)
from ..catalogue.conditions import MAX_TERMS_PER_CONDITION, Conditions
from ..catalogue.entry import ALL_ITEMS_TERM, RangeKind, compute_presence_term
from ..catalogue.tokenizer import TITLE_FIELD
from ..catalogue.values import MAX_INDEXED_VALUE_LENGTH, to_epoch_ms
from ..core.hashing import ITEM_NAMESPACE, compute_term_keys, hash_texts
from ..core.jit import Array
from ..core.ragged import find_sorted_indices, to_id_array
from .catalogue_index import CatalogueIndex

_LIST_OVERHEAD_BYTES = 320
MAX_CHANGED_ITEMS = 2000
MAX_UNFILTERED_ITEMS = 256  # testing this many items costs less than reading another index
MAX_SCANNED_WORDS, MAX_COMPLETIONS, MAX_CACHED_PREFIXES = 500, 16, 10_000
_UNINDEXED_ATTRIBUTES = ("title", "available", "deleted")


class AttributeCache:
    """A changed item is a candidate for every filter, so a change does not require reloading any index."""

    def __init__(self, catalogue: CatalogueIndex, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._catalogue = catalogue
        self._load_lock = Lock()
        self.clear()

    def clear(self) -> None:
        self._posting_lists: dict[int, Array] = {}  # sorted
        self._ranges: dict[tuple[RangeKind, str], Array] = {}  # sorted by item id
        self._attribute_exists: dict[tuple[str, RangeKind | None], bool] = {}
        self._completions: dict[str, list[int]] = {}
        self._changed_item_ids = to_id_array(())
        self._byte_count = 0

    def invalidate_items(self, item_ids: Array) -> None:
        self._attribute_exists = {key: True for key, exists in self._attribute_exists.items() if exists}
        self._completions = {}
        if self._byte_count:
            self._changed_item_ids = np.union1d(self._changed_item_ids, item_ids)
        if len(self._changed_item_ids) > MAX_CHANGED_ITEMS:
            self.clear()

    def has_attribute(self, name: str, kind: RangeKind | None = None) -> bool:
        """Return whether any item ever had the attribute `name`, with a value of `kind` if that is given."""
        with self._load_lock:
            if (name, kind) not in self._attribute_exists:
                if len(self._attribute_exists) > MAX_CHANGED_ITEMS:
                    self._attribute_exists.clear()
                self._attribute_exists[name, kind] = self._catalogue.has_attribute(name, kind)
            return self._attribute_exists[name, kind]

    def complete_word(self, prefix: str) -> list[int]:
        """Return the terms of the most frequent title words that start with `prefix`, or none if it is empty."""
        if (terms := self._completions.get(prefix)) is None:
            words = self._catalogue.read_title_words(prefix, MAX_SCANNED_WORDS) if prefix else ()
            all_terms = np.unique(compute_term_keys(TITLE_FIELD, map(self._catalogue.stem, words)))
            if len(all_terms) > MAX_COMPLETIONS:
                all_terms = all_terms[np.argsort(-self._catalogue.count_term_items(all_terms), kind="stable")]
            if len(self._completions) > MAX_CACHED_PREFIXES:
                self._completions = {}
            terms = self._completions[prefix] = all_terms[:MAX_COMPLETIONS].tolist()
        return terms

    def find_candidates(self, conditions: Conditions, words: Sequence[int] | None, now: int, limit: int) -> Array:
        """Return up to `limit` item ids that may match, and all changed ones. The caller must still test each item."""
        with self._load_lock:
            if self._byte_count > self._max_bytes:
                self.clear()
            item_ids = self._search_indexes(conditions.clauses, None if words is None else self._read_union(words), now)
            return np.concatenate([item_ids[:limit], self._changed_item_ids])

    def _search_indexes(self, clauses: Sequence[Clause], item_ids: Array | None, now: int) -> Array:
        """Return a sorted superset of the `item_ids` that match `clauses`. None stands for the whole catalogue."""
        for clause in sorted(filter(_is_indexed, clauses), key=_estimate_cost):
            if item_ids is not None and len(item_ids) <= MAX_UNFILTERED_ITEMS:
                break
            if isinstance(clause, Disjunction):
                item_ids = _compute_union([self._search_indexes(part, item_ids, now) for part in clause.alternatives])
                continue
            matching_ids = (
                self._find_by_comparison(clause, now) if isinstance(clause, Comparison) else self._find_by_value(clause)
            )
            must_match = isinstance(clause, Comparison) or clause.is_required
            if item_ids is None and must_match:
                item_ids = matching_ids
            else:
                item_ids = self._read_union([ALL_ITEMS_TERM]) if item_ids is None else item_ids
                item_ids = item_ids[(find_sorted_indices(matching_ids, item_ids) >= 0) == must_match]
        return self._read_union([ALL_ITEMS_TERM]) if item_ids is None else item_ids

    def _find_by_value(self, condition: MembershipCondition | Existence) -> Array:
        if isinstance(condition, Existence):
            return self._read_union([compute_presence_term(condition.name)])
        if condition.name == ITEM_ID_FIELD:
            return np.unique(hash_texts(filter(None, condition.texts), ITEM_NAMESPACE))
        item_ids = self._read_union(compute_term_keys(condition.name, condition.texts).tolist())
        if condition.is_required and (numbers := condition.numbers):
            ranges = self._load_ranges("number", condition.name)
            is_equal = np.isin(ranges["least"], numbers) | np.isin(ranges["greatest"], numbers)
            item_ids = _compute_union([item_ids, ranges["item"][is_equal]])
        return item_ids

    def _find_by_comparison(self, condition: Comparison, now: int) -> Array:
        bound_field = "greatest" if condition.is_lower_bound else "least"
        ranges = self._load_ranges(condition.kind, condition.name)
        matching_id_lists = [ranges["item"][condition.compute_pass_mask(ranges[bound_field], now)]]
        if condition.kind == "date" and len(ranges := self._load_ranges("number", condition.name)):
            matching_id_lists.append(ranges["item"][condition.compute_pass_mask(to_epoch_ms(ranges[bound_field]), now)])
        return _compute_union(matching_id_lists)

    def _read_union(self, terms: Sequence[int]) -> Array:
        """Return the sorted union of the posting lists of `terms`."""
        if missing_terms := list(set(terms) - self._posting_lists.keys()):
            for term, item_ids in zip(
                missing_terms, self._catalogue.read_posting_lists(to_id_array(missing_terms)), strict=True
            ):
                self._posting_lists[term] = self._track_size(np.sort(item_ids))
        return _compute_union([self._posting_lists[term] for term in terms])

    def _load_ranges(self, kind: RangeKind, name: str) -> Array:
        if (kind, name) not in self._ranges:
            ranges = self._catalogue.read_ranges(kind, name)
            self._ranges[kind, name] = self._track_size(ranges.take(np.argsort(ranges["item"])))
        return self._ranges[kind, name]

    def _track_size(self, array: Array) -> Array:
        self._byte_count += array.nbytes + _LIST_OVERHEAD_BYTES
        return array


type _IndexedClause = MembershipCondition | Comparison | Existence | Disjunction


def _is_indexed(clause: Clause) -> TypeGuard[_IndexedClause]:
    if isinstance(clause, Comparison | Disjunction):
        return True
    if isinstance(clause, AnchorCondition) or clause.name in _UNINDEXED_ATTRIBUTES:
        return False
    if isinstance(clause, Existence):
        return bool(compute_presence_term(clause.name))
    if clause.name == ITEM_ID_FIELD:
        return True
    is_short = len(clause.values) <= MAX_TERMS_PER_CONDITION
    return is_short and all(len(text) <= MAX_INDEXED_VALUE_LENGTH for text in clause.texts)


def _estimate_cost(clause: _IndexedClause) -> tuple[int, int]:
    """Return a sort key that orders first the conditions that read the least and exclude the most."""
    if isinstance(clause, MembershipCondition):
        return 0 if clause.is_required else 2, len(clause.values)
    return 1, 0


def _compute_union(id_lists: Sequence[Array]) -> Array:
    return id_lists[0] if len(id_lists) == 1 else np.unique(np.concatenate([to_id_array(()), *id_lists]))
