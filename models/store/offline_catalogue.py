"""The catalogue of a log at a point in time, with an inverted index of its words and attributes."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from functools import cached_property

import numpy as np

from ..catalogue.content import CONTENT_TERM
from ..catalogue.entry import EMPTY_ATTRIBUTES, ItemAttributes, ItemUpdate, RangeKind, VersionedFields, merge_update
from ..catalogue.known_fields import GROUP_FIELD
from ..catalogue.tokenizer import StemFunction, list_completions
from ..core.hashing import hash_item_id
from ..core.jit import Array
from ..core.ragged import Ragged, to_id_array
from .catalogue_index import NEW_ITEM, RANGE, CatalogueIndex


class OfflineCatalogue(CatalogueIndex):
    """An in-memory catalogue that replays `updates` in event time."""

    def __init__(
        self, updates: Sequence[ItemUpdate] = (), stem: StemFunction = str, variant_field: str = GROUP_FIELD
    ) -> None:
        self.stem, self.variant_field = stem, variant_field
        self._attribute_names: set[str] = set()
        self._has_aliases = False
        self.item_attributes: dict[int, ItemAttributes] = {}
        self._stamped_fields: dict[str, VersionedFields] = {}
        self._posting_lists: dict[int, set[int]] = defaultdict(set)
        self._pending_updates: list[ItemUpdate] = []
        # A catalogue is usually exported after the log, so an item's first update applies from the log's start.
        first_times: dict[str, int] = {}
        for update in sorted(updates, key=lambda update: update.version):
            if first_times.setdefault(update.external_id, update.version[0]) == update.version[0]:
                self._apply_update(hash_item_id(update.external_id), update)
            else:
                self._pending_updates.append(update)
        self._pending_updates.reverse()
        added_items = sorted(
            ((time, hash_item_id(external_id)) for external_id, time in first_times.items()), reverse=True
        )
        self._newest_items = np.array([(item_id, time, 0) for time, item_id in added_items], NEW_ITEM)
        self._stamped_fields = {
            update.external_id: self._stamped_fields[update.external_id] for update in self._pending_updates
        }

    def copy_for_replay(self) -> "OfflineCatalogue":
        """Return a catalogue that advances independently. Item attributes are immutable, so they are shared."""
        if not self._pending_updates:
            return self
        catalogue_copy = copy(self)
        catalogue_copy.item_attributes = self.item_attributes.copy()
        catalogue_copy._stamped_fields = self._stamped_fields.copy()
        catalogue_copy._pending_updates = self._pending_updates.copy()
        catalogue_copy._posting_lists = defaultdict(
            set, {term: item_ids.copy() for term, item_ids in self._posting_lists.items()}
        )
        return catalogue_copy

    def advance_to(self, time: int) -> tuple[Array, set[int]]:
        """Apply the updates before `time`. Return their item and alias ids, and the terms whose items changed."""
        item_ids = []
        changed_terms = set[int]()
        while self._pending_updates and self._pending_updates[-1].version[0] < time:
            update = self._pending_updates.pop()
            item_id = hash_item_id(update.external_id)
            item_ids += self.item_attributes[item_id].list_alias_ids(self.variant_field)
            changed_terms |= self._apply_update(item_id, update)
            item_ids += [item_id, *self.item_attributes[item_id].list_alias_ids(self.variant_field)]
        return to_id_array(item_ids), changed_terms

    def get_posting_list(self, term: int) -> Array:
        return to_id_array(self._posting_lists.get(term, ()))

    def read_posting_lists(self, terms: Array) -> list[Array]:
        return list(map(self.get_posting_list, terms.tolist()))

    def read_content(self, item_ids: Array) -> Ragged:
        return Ragged.of(
            [self.item_attributes.get(item_id, EMPTY_ATTRIBUTES).content for item_id in item_ids.tolist()], CONTENT_TERM
        )

    def count_term_items(self, terms: Array) -> Array:
        return to_id_array(len(self._posting_lists.get(term, ())) for term in terms.tolist())

    def read_ranges(self, kind: RangeKind, name: str) -> Array:
        item_ranges = (
            (item_id, attributes.compute_ranges().get((kind, name)))
            for item_id, attributes in self.item_attributes.items()
            if attributes.is_available
        )
        return np.array([(item_id, *bounds) for item_id, bounds in item_ranges if bounds], RANGE)

    def has_attribute(self, name: str, kind: RangeKind | None = None) -> bool:
        if kind:
            return any((kind, name) in attributes.compute_ranges() for attributes in self.item_attributes.values())
        return name in self._attribute_names

    def has_aliases(self) -> bool:
        return self._has_aliases

    @cached_property
    def _title_words(self) -> list[str]:
        return sorted({word for entry in self.item_attributes.values() for word in list_completions(entry.title)})

    def read_title_words(self, prefix: str, limit: int) -> list[str]:
        start = bisect_left(self._title_words, prefix)
        return [word for word in self._title_words[start : start + limit] if word.startswith(prefix)]

    def read_newest_items(self, limit: int) -> Array:
        return self._newest_items[:limit]

    def _apply_update(self, item_id: int, update: ItemUpdate) -> set[int]:
        previous_terms = set(
            self.item_attributes[item_id].compute_index_terms(self.variant_field)
            if item_id in self.item_attributes
            else ()
        )
        self._stamped_fields[update.external_id] = merge_update(
            self._stamped_fields.get(update.external_id, {}), update.version, update.fields
        )
        self.item_attributes[item_id] = ItemAttributes(self._stamped_fields[update.external_id], self.stem)
        self._attribute_names.update(self.item_attributes[item_id].fields)
        self._has_aliases = self._has_aliases or bool(self.item_attributes[item_id].list_alias_ids(self.variant_field))
        vars(self).pop("_title_words", None)
        changed_terms = previous_terms.symmetric_difference(
            self.item_attributes[item_id].compute_index_terms(self.variant_field)
        )
        for term in changed_terms:
            self._posting_lists[term] ^= {item_id}
        return changed_terms
