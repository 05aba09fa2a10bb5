"""Joins the rows of a catalogue file that describe one item, and links variants with their parents."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ...models.catalogue.availability import VARIANTS_IN_STOCK_FIELD, get_role, is_in_stock, list_unavailability_causes
from ...models.catalogue.entry import ItemUpdate
from ...models.catalogue.known_fields import (
    GROUP_FIELD,
    SKU_NAMES,
    VARIANT_PRICE_FIELD,
    collect_prices,
    find_aliases,
    find_names,
    list_skus,
    resolve_field,
)
from ...models.catalogue.values import as_text, to_value_list
from .bad_rows import format_counts
from .spool import UpdateSpool

log = logging.getLogger(__name__)

_VARIANT_LIST_FIELD = "configurable_variations"  # Magento's, such as `sku=A,color=Red|sku=B,color=Blue`
# The columns of Shopify's export that describe one variant, not its product.
_VARIANT_NAME_PATTERN = re.compile(r"^variant|^option\d value|barcode|compare.at|cost per item|^weight")
_LANGUAGE_NAMES = ("lang", "language", "languagecode", "locale", "contentlanguage")
Fields = dict[str, Any]


def list_linked_names(attribute_names: Collection[str]) -> list[str]:
    """Return the attributes that linking may add to a feed with `attribute_names`."""
    has_groups = GROUP_FIELD in find_aliases(tuple(attribute_names)) or GROUP_FIELD in attribute_names
    can_link = has_groups or _VARIANT_LIST_FIELD in attribute_names
    return [GROUP_FIELD, VARIANT_PRICE_FIELD, VARIANTS_IN_STOCK_FIELD] if can_link else []


class ProductAssembler:
    """Collects the rows of a catalogue, and then yields each item's updates."""

    def __init__(self, spool: UpdateSpool) -> None:
        self._spool = spool
        self._parent_ids: dict[str, str] = {}
        self._variant_ids: dict[str, list[str]] = defaultdict(list)  # by the group that their rows name
        self._untitled_ids: set[str] = set()  # of variants
        self._ids_by_sku: dict[str, str] = {}
        self._first_translations: dict[str, tuple[str, Any]] = {}  # each SKU's item id and language
        self._translation_columns: tuple[str, str] | None = None
        self._overwrite_counts: Counter[str] = Counter()

    def add_row(self, update: ItemUpdate) -> None:
        external_id, _, fields = update
        if fields.get("store_view_code") and external_id in self._spool:  # Magento's overrides for one language
            return
        self._spool.append_update(update)
        if group := _get_group(fields):
            self._variant_ids[group].append(external_id)
            if resolve_field(fields, "title") is None:
                self._untitled_ids.add(external_id)
        else:
            self._index_skus(external_id, fields)
        if variant_list := fields.get(_VARIANT_LIST_FIELD):
            self._variant_ids[external_id] += re.findall(r"(?:^|\|)sku=([^,|]+)", as_text(variant_list))

    def _index_skus(self, external_id: str, fields: Any) -> None:
        for sku in list_skus(fields):
            language_names = find_names(tuple(fields), _LANGUAGE_NAMES)
            self._ids_by_sku[sku] = external_id
            if language_names and not self._translation_columns:
                translation = external_id, fields[language_names[0]]
                first_id, first_language = self._first_translations.setdefault(sku, translation)
                if first_id != translation[0] and first_language != translation[1]:
                    self._translation_columns = language_names[0], find_names(tuple(fields), SKU_NAMES)[0]

    def link_variants(self) -> None:
        """Resolve the groups, once all rows are added."""
        variants_by_group, self._variant_ids = self._variant_ids, {}
        for group, variant_ids in variants_by_group.items():
            parent_id = self._resolve_id(group)
            # An item that has a group is a variant itself, even if a group has its id.
            if parent_id in self._spool and _get_group(self._read_fields(parent_id)) is None:
                resolved_ids = dict.fromkeys(map(self._resolve_id, variant_ids))
                self._variant_ids[parent_id] = [key for key in resolved_ids if key in self._spool and key != parent_id]
                self._parent_ids |= dict.fromkeys(self._variant_ids[parent_id], parent_id)
            elif self._untitled_ids:  # in Shopify's export, only the first variant has the product's attributes
                self._parent_ids |= dict.fromkeys(self._untitled_ids.intersection(variant_ids[1:]), variant_ids[0])

    def _resolve_id(self, id_or_sku: str) -> str:
        return id_or_sku if id_or_sku in self._spool else self._ids_by_sku.get(id_or_sku, id_or_sku)

    def iter_item_updates(self) -> Iterator[list[ItemUpdate]]:
        """Yield the updates of each item, in the order of the items' first rows."""
        for external_id in self._spool:
            updates = self._read_updates(external_id, self._overwrite_counts)
            if external_id in self._parent_ids or external_id in self._variant_ids:
                fields = _join_fields(updates)
                linked_fields = (
                    self._inherit_fields(fields, self._parent_ids[external_id])
                    if external_id in self._parent_ids
                    else self._summarise_variants(external_id, fields)
                )
                updates[-1] = updates[-1]._replace(fields={**updates[-1].fields, **linked_fields})
            yield updates

    def log_notes(self, source: str) -> None:
        if self._overwrite_counts:
            message = "%s: where an item has several rows, the last one's value stands: %s"
            log.warning(message, source, format_counts(self._overwrite_counts))
        if self._translation_columns:
            language_name, sku_name = self._translation_columns
            log.warning(
                "%s: items that differ in %s share a %s, so they look like translations of one product. To list "
                "only one of them, run with --variant-field %s, and give requests a filter on %s",
                *(source, language_name, sku_name, sku_name, language_name),
            )

    def _read_fields(self, external_id: str) -> Fields:
        return _join_fields(self._read_updates(external_id, Counter()))

    def _read_updates(self, external_id: str, overwrite_counts: Counter[str]) -> list[ItemUpdate]:
        updates = self._spool.read_updates(external_id)
        return updates if len(updates) == 1 else _merge_variant_rows(updates, overwrite_counts)

    def _inherit_fields(self, fields: Fields, parent_id: str) -> Fields:
        """Return the parent's attributes that a variant lacks, and those that withdraw the parent from the shop."""
        is_parent_an_item = parent_id in self._variant_ids
        parent_fields = self._read_fields(parent_id)
        uninherited_names = {_VARIANT_LIST_FIELD, "available", *find_names(tuple(parent_fields), SKU_NAMES)}
        if not is_parent_an_item:
            uninherited_names.update(filter(_VARIANT_NAME_PATTERN.search, parent_fields))
        if resolve_field(fields, "price") is not None:
            uninherited_names.update(["price", *find_aliases(tuple(parent_fields)).get("price", ())])
        inherited_fields = {
            name: value
            for name, value in parent_fields.items()
            if name not in fields and name not in uninherited_names and not get_role(name)
        }
        causes = list_unavailability_causes(parent_fields)
        inherited_fields |= {name: parent_fields[name] for name, role in causes if role == "publication"}
        return inherited_fields | ({GROUP_FIELD: parent_id} if is_parent_an_item else {})

    def _summarise_variants(self, parent_id: str, fields: Fields) -> Fields:
        """Return whether any variant is in stock and, if the parent has no price, the variants' prices."""
        variants = [self._read_fields(variant_id) for variant_id in self._variant_ids[parent_id]]
        if not variants:
            return {}
        summary: Fields = {GROUP_FIELD: parent_id, VARIANTS_IN_STOCK_FIELD: any(map(is_in_stock, variants))}
        if resolve_field(fields, "price") is None and (prices := collect_prices(variants)) is not None:
            summary[VARIANT_PRICE_FIELD] = prices
        return summary


def _get_group(fields: Mapping[str, Any]) -> str | None:
    group = resolve_field(fields, GROUP_FIELD)
    return group if isinstance(group, str) else as_text(next(iter(to_value_list(group)), "")) or None


def _join_fields(updates: Sequence[ItemUpdate]) -> Fields:
    return {name: value for update in updates for name, value in update.fields.items()}


def _merge_variant_rows(updates: list[ItemUpdate], overwrite_counts: Counter[str]) -> list[ItemUpdate]:
    """A row without a title adds its values to an earlier row that has one, and the same timestamp."""
    fields_by_time: dict[int, Fields] = defaultdict(dict)
    merged_updates = []
    for update in updates:
        earlier_fields, fields = fields_by_time[update.version[0]], dict(update.fields)
        is_variant = "title" in earlier_fields and "title" not in fields
        for name in (name for name, value in update.fields.items() if earlier_fields.get(name, value) != value):
            if is_variant and name not in ("available", "deleted") and fields[name] not in (None, "", []):
                fields[name] = list(dict.fromkeys(to_value_list(earlier_fields[name]) + to_value_list(fields[name])))
            else:
                overwrite_counts[name] += 1
        earlier_fields |= fields
        merged_updates.append(update._replace(fields=fields))
    return merged_updates
