"""Deduplicates variants: items that share a value of --variant-field are one product."""

import numpy as np

from ..core.hashing import NO_ID
from ..core.hashmap import compute_table_size, probe_slot
from ..core.jit import Array, kernel
from ..pipeline.batch import Batch, Recalled
from ..pipeline.options import collect_excluded_items
from ..pipeline.stage import Filter
from ..query import Query


class VariantFilter(Filter):
    """Keeps one variant of each product, or none if any of its variants is seen or excluded."""

    name = "variants"

    def applies(self, query: Query) -> bool:
        return query.impression_attributes is None

    def apply(self, batch: Batch, recalled: Recalled) -> None:
        if not batch.store.item_table.has_variants:
            return
        variant_groups = batch.store.item_table.variant_groups.take(recalled.slots)
        excluded_items = batch.shared(collect_excluded_items)
        item_indices = batch.store.load_item_metadata(excluded_items.values)
        excluded_groups = batch.store.item_table.variant_groups.take(item_indices)
        if variant_groups.any() or excluded_groups.any():
            # An item without a group may be the parent that a group is named after.
            _deduplicate_variants(
                recalled.passed,
                *recalled.candidates,
                batch.store.get_product_ids(recalled.slots),
                batch.store.get_product_ids(item_indices),
                excluded_items.offsets,
            )


@kernel
def _deduplicate_variants(
    passed: Array,
    candidates: Array,
    offsets: Array,
    variant_groups: Array,
    excluded_groups: Array,
    excluded_offsets: Array,
) -> None:
    """Keep each group's variant with the highest search relevance, or in a tie the first in recall order."""
    excluded_marker = -1
    for query_index in range(len(offsets) - 1):
        cell_count = compute_table_size(
            offsets[query_index + 1]
            - offsets[query_index]
            + excluded_offsets[query_index + 1]
            - excluded_offsets[query_index]
        )
        keys, best_rows = np.zeros(cell_count, np.int64), np.full(cell_count, excluded_marker)
        for variant_group in excluded_groups[excluded_offsets[query_index] : excluded_offsets[query_index + 1]]:
            keys[probe_slot(keys, variant_group)] = variant_group
        for row_index in range(offsets[query_index], offsets[query_index + 1]):
            if not passed[row_index]:
                continue
            slot = probe_slot(keys, variant_groups[row_index])
            if keys[slot] == NO_ID:
                keys[slot], best_rows[slot] = variant_groups[row_index], row_index
            elif (
                best_rows[slot] != excluded_marker
                and candidates[row_index]["relevance"] > candidates[best_rows[slot]]["relevance"]
            ):
                passed[best_rows[slot]] = False
                best_rows[slot] = row_index
            else:
                passed[row_index] = False
