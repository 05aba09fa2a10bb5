"""Derives attributes from variants: those of an alias, which is a group's id or a SKU, and a parent's."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from ..catalogue.entry import EMPTY_ATTRIBUTES, ItemAttributes, compute_alias_term
from ..catalogue.values import as_text, to_value_list
from ..core.jit import Array
from ..core.ragged import Ragged
from .catalogue_index import CatalogueIndex

MAX_VARIANTS = 250  # that are read for one product
_UNMERGED_FIELDS = ("title", "description", "url", "image_url", "available", "deleted")

type AttributeReader = Callable[[Array], Sequence[ItemAttributes]]


class AliasAttributes(ItemAttributes):
    """The attributes of an alias: those of the items that list it, of which any available one makes it available."""

    def __init__(self, item_ids: Sequence[int], variants: Sequence[ItemAttributes]) -> None:
        available_variants = [variant for variant in variants if variant.is_available]
        first_variant, *other_variants = available_variants or variants
        fields = dict(first_variant.fields)
        for name in {name for variant in other_variants for name in variant.fields}.difference(_UNMERGED_FIELDS):
            value_lists = (to_value_list(variant.fields.get(name)) for variant in (first_variant, *other_variants))
            values = list({as_text(value): value for values in value_lists for value in values}.values())
            fields[name] = values[0] if len(values) == 1 else values
        super().__init__(
            {name: ([0], value) for name, value in (fields | {"available": bool(available_variants)}).items()},
            first_variant.stem,
            sum(variant.byte_count for variant in variants),
        )
        self.owner_id = item_ids[0]


def resolve_alias_attributes(
    item_ids: Array, catalogue: CatalogueIndex, read_attributes: AttributeReader
) -> dict[int, AliasAttributes]:
    """Return the attributes of those `item_ids` that are aliases, by their index in `item_ids`."""
    return {
        index: AliasAttributes(list(variants), list(variants.values()))
        for index, variants in _read_variants(item_ids, catalogue, read_attributes).items()
    }


def resolve_parent_attributes(
    item_ids: Array, catalogue: CatalogueIndex, read_attributes: AttributeReader
) -> dict[int, ItemAttributes]:
    """Return the attributes of items that are in their own group, with the stock and prices of the group's others."""
    parents = {}
    for index, variants in _read_variants(item_ids, catalogue, read_attributes).items():
        if (parent := variants.pop(int(item_ids[index]), None)) and 0 < len(variants) < MAX_VARIANTS - 1:
            parents[index] = parent.apply_variants(variants.values())
    return parents


def _read_variants(
    item_ids: Array, catalogue: CatalogueIndex, read_attributes: AttributeReader
) -> dict[int, dict[int, ItemAttributes]]:
    """Return the attributes of the items that list each of `item_ids`, by its index and their hashed ids."""
    posting_lists = catalogue.read_posting_lists(compute_alias_term(item_ids))
    id_lists = {index: np.sort(ids)[:MAX_VARIANTS] for index, ids in enumerate(posting_lists) if len(ids)}
    if not id_lists:
        return {}
    attributes = iter(read_attributes(Ragged.of(list(id_lists.values()), np.int64).values))
    variant_maps = {
        index: dict(zip(ids.tolist(), islice(attributes, len(ids)), strict=True)) for index, ids in id_lists.items()
    }
    return {index: variants for index, variants in variant_maps.items() if EMPTY_ATTRIBUTES not in variants.values()}
