"""An item's attributes, and the last-write-wins merge of its updates."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..core.clock import DAY_MS
from ..core.hashing import NO_ID, hash_item_id, term_key
from ..core.jit import Array
from ..core.text_cache import cache_short_texts
from ..core.type_names import normalise_name
from .availability import VARIANTS_IN_STOCK_FIELD, find_roles, get_role, is_in_stock, list_unavailability_causes
from .content import extract_content_terms
from .known_fields import COMMON_NAMES, VARIANT_PRICE_FIELD, collect_prices, list_skus, resolve_aliases
from .tokenizer import UNAVAILABLE_TITLE_FIELD, StemFunction, compute_title_terms
from .values import (
    MAX_INDEXED_VALUE_LENGTH,
    AttributeValue,
    as_date,
    as_number,
    as_text,
    as_time,
    fold_field_names,
    to_value_list,
)

# Maps each field name to (version, value). A version is a list of integers that starts with the update's time.
VersionedFields = dict[str, tuple[list[int], AttributeValue]]

RangeKind = Literal["number", "date"]
RANGE_PARSERS: dict[RangeKind, Callable[[Any], float | None]] = {"number": as_number, "date": as_date}
ALL_ITEMS_TERM = 1  # the term under which the whole catalogue is indexed
# While the catalogue has an item with this id, ids that it lacks are not served. As an item, the mode is ordered,
# archived and rebuilt with the updates that it belongs to.
CATALOGUE_ONLY_ID = "swingstream:catalogue-only"
PRESENCE_FIELD = "   "  # the `field` argument of `term_key` for attribute names
VALUES_PER_FEATURE = 4
MAX_ATTRIBUTES = 1024
# Bounds on the absolute value of the epoch time. Redis stores the time as a double.
MIN_PUBLISHED_MS, MAX_PUBLISHED_MS = DAY_MS, 1 << 53
# Limits on an item's index entries, which Redis must rewrite whenever its popularity or availability changes.
MAX_INDEXED_WORDS, MAX_INDEXED_VALUES = 512, 1024
# Has the version of the last deletion, which drops every older field. Attribute names are case-folded, so none collides
# with it.
_TOMBSTONE_FIELD = "Cleared"
_PROTECTED_FIELDS = ("title", "category", "available", "deleted", _TOMBSTONE_FIELD)


class EncodedFields(NamedTuple):
    """The model inputs that `encode_features` returns."""

    terms: list[int]
    numbers: list[float]


_NO_FIELDS = EncodedFields([], [])


class ItemUpdate(NamedTuple):
    """One catalogue record: a versioned, partial update of an item's attributes."""

    external_id: str
    version: list[int]
    fields: Mapping[str, AttributeValue]


def merge_update(
    stored_fields: VersionedFields, version: list[int], fields: Mapping[str, AttributeValue]
) -> VersionedFields:
    """Return `stored_fields` merged with an update. The result is independent of the order of updates.

    The newest value of each field wins. Beyond `MAX_ATTRIBUTES`, the oldest attributes are dropped.
    """
    newer_fields = {
        name: (version, value)
        for name, value in fields.items()
        if name not in stored_fields or (version, repr(value)) > (stored_fields[name][0], repr(stored_fields[name][1]))
    }
    merged = stored_fields | newer_fields
    if fields.get("deleted") is True and version > merged.get(_TOMBSTONE_FIELD, ([],))[0]:
        merged[_TOMBSTONE_FIELD] = version, None
    if _TOMBSTONE_FIELD in merged:
        merged = {
            name: versioned_value
            for name, versioned_value in merged.items()
            if versioned_value[0] >= merged[_TOMBSTONE_FIELD][0]
        }
    if len(merged) > MAX_ATTRIBUTES:
        for _, name in sorted((merged[name][0], name) for name in merged.keys() - _PROTECTED_FIELDS)[:-MAX_ATTRIBUTES]:
            del merged[name]
    return merged


def to_updates(external_id: str, versioned_fields: VersionedFields) -> list[ItemUpdate]:
    """Return updates whose merge equals `versioned_fields`."""
    fields = (
        (version, {"deleted": True} if field == _TOMBSTONE_FIELD else {field: value})
        for field, (version, value) in versioned_fields.items()
    )
    return [ItemUpdate(external_id, version, update_fields) for version, update_fields in fields] or [
        ItemUpdate(external_id, [0], {})
    ]


def is_update_superseded(stored_fields: VersionedFields, update: ItemUpdate) -> bool:
    """Return whether a newer update has set any field of `update` to a different value."""
    return any(
        name in stored_fields and stored_fields[name][0] > update.version and stored_fields[name][1] != value
        for name, value in update.fields.items()
    )


def trim_to_size(versioned_fields: VersionedFields, sizes: Mapping[str, int], max_size: int) -> VersionedFields:
    """Return `versioned_fields` without its oldest attributes, so that the remaining `sizes` fit `max_size`."""
    retained_fields = dict(versioned_fields)
    size = sum(sizes.values())
    for _, name in sorted((versioned_fields[name][0], name) for name in versioned_fields.keys() - _PROTECTED_FIELDS):
        if size <= max_size:
            break
        size -= sizes[name]
        del retained_fields[name]
    return retained_fields


def encode_features(fields: Mapping[str, AttributeValue], names: tuple[str, ...]) -> EncodedFields:
    """Encode each of the fields `names` as model inputs: `VALUES_PER_FEATURE` terms and one number."""
    terms: list[int] = []
    numbers: list[float] = []
    fields = fold_field_names(fields) if names else fields
    for name in map(str.casefold, names):
        values = to_value_list(fields.get(name))[:VALUES_PER_FEATURE]
        terms += [term_key(name, as_text(value)) for value in values]
        terms += [NO_ID] * (VALUES_PER_FEATURE - len(values))
        numbers.append(max(-1e30, min((as_number(values[0]) if values else None) or 0.0, 1e30)))
    return EncodedFields(terms, numbers)


def compute_alias_term(alias_id: Any) -> Any:
    """Return the term that indexes the items which list a hashed id, or each of an array, as their group or SKU."""
    return alias_id ^ (1 << 62)


@cache_short_texts(1024)
def compute_presence_term(name: str) -> int:
    """Return the term that indexes the items which have the attribute `name`, or NO_ID if it is too common for one."""
    is_common = normalise_name(name) in COMMON_NAMES or name in ("available", "deleted") or get_role(name)
    return NO_ID if is_common else term_key(PRESENCE_FIELD, name)


class ItemAttributes:
    """An item's attributes. An item that is known only from events has none."""

    def __init__(
        self, versioned_fields: VersionedFields | None = None, stem: StemFunction = str, byte_count: int = 0
    ) -> None:
        """`byte_count` estimates the memory that a cache frees by evicting the entry."""
        self.stem = stem
        self.byte_count = byte_count
        versioned_fields = versioned_fields or {}
        self.fields, self._alias_names = resolve_aliases(
            {field: value for field, (_, value) in versioned_fields.items() if value is not None}
        )
        self._versioned_fields = versioned_fields if VARIANTS_IN_STOCK_FIELD in self.fields else None
        self._is_withdrawn = bool(find_roles(tuple(versioned_fields))) and _is_withdrawn(versioned_fields)
        if self._is_withdrawn:
            self.fields["available"] = False
        self.is_available = self.fields.get("available", True) is True and not self.fields.get("deleted")
        self.category = self.get_first_term("category")
        self._encoded_names: tuple[str, ...] = ()
        self._encoded = _NO_FIELDS

    @property
    def is_in_stock(self) -> bool:
        return is_in_stock(self.fields | {"available": None}) if self._is_withdrawn else self.is_available

    def apply_variants(self, variants: Collection["ItemAttributes"]) -> "ItemAttributes":
        """Return a parent's attributes with the current stock and prices of its `variants`."""
        if (stored_fields := self._versioned_fields) is None:
            return self
        summary = {
            VARIANTS_IN_STOCK_FIELD: any(variant.is_in_stock for variant in variants),
            VARIANT_PRICE_FIELD: collect_prices(variant.fields for variant in variants),
        }
        current_fields = {name: (stored_fields[name][0], summary[name]) for name in summary if name in self.fields}
        return ItemAttributes(stored_fields | current_fields, self.stem, self.byte_count)

    def _get_first_text(self, name: str) -> str:
        return as_text(next(iter(to_value_list(self.fields.get(name))), ""))

    def get_first_term(self, name: str) -> int:
        return term_key(name, text) if (text := self._get_first_text(name)) else NO_ID

    def get_variant_group(self, variant_field: str) -> int:
        """Return the hashed id of the item's product, which equals that of an item whose id is the group's name."""
        return hash_item_id(text) if (text := self._get_first_text(variant_field.casefold())) else NO_ID

    def list_alias_ids(self, variant_field: str) -> list[int]:
        """Return the other hashed ids under which events may name this item: its product's, and its SKUs."""
        alias_ids = [
            self.get_variant_group(variant_field),
            *map(hash_item_id, list_skus(self.fields)[:MAX_INDEXED_VALUES]),
        ]
        return list(filter(None, alias_ids))

    def get_encoded_features(self, names: tuple[str, ...]) -> EncodedFields:
        if self._encoded_names != names:
            self._encoded_names = names
            self._encoded = encode_features(self.fields, names)
        return self._encoded

    @property
    def title(self) -> str:
        return " ".join(map(as_text, to_value_list(self.fields.get("title"))))

    @property
    def published(self) -> int | None:
        """The attribute `published` in epoch milliseconds, if it is a time. It is often a flag, such as 1."""
        time = as_time(self.fields.get("published"))
        return int(time) if time is not None and MIN_PUBLISHED_MS < abs(time) < MAX_PUBLISHED_MS else None

    @property
    def words(self) -> frozenset[int]:
        return compute_title_terms(self.title, self.stem)

    @cached_property
    def content(self) -> Array:
        return extract_content_terms(self.fields, self.stem, self._alias_names)

    def compute_ranges(self) -> dict[tuple[RangeKind, str], tuple[float, float]]:
        """Return the minimum and maximum of each attribute's numbers, and of its dates."""
        ranges: dict[tuple[RangeKind, str], tuple[float, float]] = {}
        for name, value in sorted(self.fields.items()):
            for kind, parse_value in RANGE_PARSERS.items():
                if numbers := [number for number in map(parse_value, to_value_list(value)) if number is not None]:
                    ranges[kind, name] = min(numbers), max(numbers)
        return ranges

    def compute_index_terms(self, variant_field: str) -> list[int]:
        """Return the index terms under which a search, a filter, content recall or an alias finds this item."""
        return sorted({*self._compute_attribute_terms(), *map(compute_alias_term, self.list_alias_ids(variant_field))})

    def _compute_attribute_terms(self) -> Iterable[int]:
        if not self.is_available:
            return sorted(compute_title_terms(self.title, self.stem, UNAVAILABLE_TITLE_FIELD))[:MAX_INDEXED_WORDS]
        texts_by_name = {
            name: [
                text
                for element in to_value_list(value)[:MAX_INDEXED_VALUES]
                if len(text := as_text(element)) <= MAX_INDEXED_VALUE_LENGTH
            ]
            for name, value in self.fields.items()
            if name not in ("title", "available", "deleted")
        }
        attribute_terms = set()
        remaining_budget = MAX_INDEXED_VALUES
        # Short lists go first and long ones share the remaining budget, so that no list displaces the others.
        for attribute_index, name in enumerate(
            sorted(texts_by_name, key=lambda name: (len(texts_by_name[name]), name))
        ):
            texts = texts_by_name[name][: max(remaining_budget // (len(texts_by_name) - attribute_index), 1)]
            attribute_terms.update(term_key(name, text) for text in texts)
            if self.fields[name] not in ("", []) and (presence_term := compute_presence_term(name)):
                attribute_terms.add(presence_term)
            remaining_budget -= len(texts)
        return attribute_terms.union(
            sorted(self.words)[:MAX_INDEXED_WORDS], self.content["term"].tolist(), [ALL_ITEMS_TERM]
        )


def _is_withdrawn(versioned_fields: VersionedFields) -> bool:
    """Return whether a stock or publication attribute makes the item unavailable, and is newer than `available`."""
    version, flag = versioned_fields.get("available", ([], None))
    causes = list_unavailability_causes({name: value for name, (_, value) in versioned_fields.items()})
    return any(flag is None or versioned_fields[name][0] > version for name, _ in causes)


EMPTY_ATTRIBUTES = ItemAttributes()
