"""The names under which shop systems export the attributes that have a meaning."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from ..core.type_names import normalise_name
from .values import AttributeValue, as_number, as_text, to_value_list

GROUP_FIELD = "item_group_id"
VARIANT_PRICE_FIELD = "variant_price"  # the last alias of `price`, so it never hides a parent's own price
SALE_PRICE_NAMES = ("saleprice", "specialprice")
_MERCHANT_FIELDS = (
    *("image_link", "additional_image_link", "sale_price", "product_type", "google_product_category", "age_group"),
    *("size_type", "size_system", "availability_date", *(f"custom_label_{index}" for index in range(5))),
)
# An item that lacks one of these attributes takes it from the first alias that it has. Aliases are normalised names.
_ALIASES = {
    "title": ("name", "productname", "producttitle", "itemname"),
    "description": ("bodyhtml", "productdescription", "shortdescription"),
    "category": ("categories", "producttype", "productcategory", "googleproductcategory"),
    "brand": ("vendor", "brands", "manufacturer"),
    "price": (*SALE_PRICE_NAMES, "regularprice", "variantprice"),
    "url": ("link", "permalink", "producturl"),
    "image_url": ("imageurl", "imagelink", "imagesrc", "productimageurl", "images", "image"),
    GROUP_FIELD: ("itemgroupid", "parent", "parentid", "parentsku", "parentasin", "handle", "urlhandle"),
    **{name: (normalise_name(name),) for name in _MERCHANT_FIELDS},
}
# Most items of a feed that has one of these have a value for it.
COMMON_NAMES = frozenset(
    normalise_name(name)
    for field in ("title", "description", "category", "brand", "price", "url", "image_url")
    for name in (field, *_ALIASES[field])
)
SKU_NAMES = ("sku", "variantsku", "variantid")
_LIST_SEPARATOR_PATTERN = re.compile(r"\s*(?<!\\),\s*")  # WooCommerce escapes a comma within a name


class ResolvedFields(NamedTuple):
    """An item's attributes with those that its aliases give, and the names of the aliases that were used."""

    fields: dict[str, AttributeValue]
    alias_names: frozenset[str]


@lru_cache(256)
def find_names(field_names: tuple[str, ...], known_names: tuple[str, ...]) -> list[str]:
    """Return the `field_names` whose normalised forms are in `known_names`, in the order of `known_names`."""
    normalised_names = {normalise_name(name): name for name in field_names}
    return [normalised_names[name] for name in known_names if name in normalised_names]


@lru_cache(64)
def find_aliases(field_names: tuple[str, ...]) -> dict[str, list[str]]:
    """Return the aliases among `field_names`, by the attribute that they stand for."""
    return {
        name: aliases
        for name, known_names in _ALIASES.items()
        if (aliases := [alias for alias in find_names.__wrapped__(field_names, known_names) if alias != name])
    }


def resolve_aliases(fields: dict[str, AttributeValue]) -> ResolvedFields:
    added_fields, alias_names = {}, []
    for name, aliases in find_aliases(tuple(fields)).items():
        for alias in aliases if fields.get(name) in (None, "") else ():
            if (value := _convert_value(name, alias, fields[alias])) not in (None, "", []):
                added_fields[name] = value
                alias_names.append(alias)
                break
    return ResolvedFields(fields | added_fields if added_fields else fields, frozenset(alias_names))


def resolve_field(fields: Mapping[str, AttributeValue], name: str) -> AttributeValue:
    """Return the attribute `name` as `resolve_aliases` does, or None."""
    if (value := fields.get(name)) not in (None, ""):
        return value
    values = (_convert_value(name, alias, fields[alias]) for alias in find_aliases(tuple(fields)).get(name, ()))
    return next((value for value in values if value not in (None, "", [])), None)


def _convert_value(name: str, alias: str, value: AttributeValue) -> AttributeValue:
    if name == GROUP_FIELD:
        return None if value in (0, "0") else value.removeprefix("id:") if isinstance(value, str) else value
    if alias in ("categories", "images") and isinstance(value, str):
        value = [part.replace("\\,", ",") for part in _LIST_SEPARATOR_PATTERN.split(value) if part]
    return next(iter(to_value_list(value)), None) if name == "image_url" else value


def collect_prices(variants: Iterable[Mapping[str, AttributeValue]]) -> AttributeValue:
    """Return the distinct prices of `variants` in ascending order, the price if there is only one, or None."""
    prices = {price: None for fields in variants for price in to_value_list(resolve_field(fields, "price"))}
    return sorted(prices, key=lambda price: as_number(price) or 0) if len(prices) > 1 else next(iter(prices), None)


def list_skus(fields: Mapping[str, AttributeValue]) -> list[str]:
    names = find_names(tuple(fields), SKU_NAMES)
    return [text for name in names for value in to_value_list(fields[name]) if (text := as_text(value))]
