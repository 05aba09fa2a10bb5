"""Derives an item's availability from its stock and publication attributes, under the names that shop systems use."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal

from ..core.text_cache import MAX_CACHED_LENGTH
from ..core.type_names import normalise_name
from .values import AttributeValue, as_boolean, as_number, as_text, to_value_list

Role = Literal["stock", "publication", "withdrawal", "quantity", "backorders", "tracking"]
VARIANTS_IN_STOCK_FIELD = "variants_in_stock"
_NAMES_BY_ROLE: dict[Role, str] = {
    "stock": "availability stockstatus instock isinstock isavailable availableforsale inventorystatus variantsinstock",
    "publication": "status productstatus poststatus publicationstatus published ispublished publishedononlinestore "
    "active isactive enabled isenabled visible isvisible visibility visibilityincatalog catalogvisibility "
    "productonline purchasable",
    "withdrawal": "outofstock isoutofstock soldout issoldout discontinued isdiscontinued disabled hidden ishidden "
    "archived isarchived isdeleted",  # flags for which true means unavailable
    "quantity": "stock stockquantity stockqty stocklevel stockcount inventory inventoryquantity inventoryqty "
    "inventorycount inventorylevel variantinventoryqty totalinventory qty quantityavailable availablequantity "
    "quantityinstock unitsinstock",
    "backorders": "backorders backordersallowed allowbackorders allowbackorder inventorypolicy variantinventorypolicy "
    "continuesellingwhenoutofstock",
    "tracking": "managestock trackinventory trackquantity inventorytracker variantinventorytracker inventorymanagement",
}
_ROLES_BY_NAME: dict[str, Role] = {name: role for role, names in _NAMES_BY_ROLE.items() for name in names.split()}
AVAILABLE_VALUES = (
    *("in_stock", "preorder", "backorder", "limited_availability", "active", "available", "on_backorder", "presale"),
    *("low_stock", "made_to_order", "available_for_order", "online_only", "publish", "published", "public", "live"),
    *("enabled", "visible", "catalog", "search", "catalog_search", "notify", "continue"),
)
UNAVAILABLE_VALUES = (
    *("out_of_stock", "sold_out", "discontinued", "draft", "archived", "unavailable", "not_available", "not_in_stock"),
    *("no_stock", "temporarily_unavailable", "in_store_only", "sold", "expired", "private", "unpublished", "unlisted"),
    *("pending", "future", "trash", "deleted", "disabled", "inactive", "hidden", "not_visible_individually"),
    *("deny", "none"),
)
_FLAGS_BY_VALUE = {normalise_name(value): value in AVAILABLE_VALUES for value in AVAILABLE_VALUES + UNAVAILABLE_VALUES}


def parse_flag(value: Any) -> bool | None:
    """Like `as_boolean`, but also accept 1.0, which data frames write, and PostgreSQL's t and f."""
    text = as_text(value).strip().casefold().removesuffix(".0")
    return text == "t" if text in ("t", "f") else as_boolean(text)


def parse_availability(value: Any) -> bool | None:
    """Return what a flag or a word such as `in stock` or schema.org's `…/InStock` means, or None if it is unknown."""
    flag = parse_flag(value)
    return _FLAGS_BY_VALUE.get(normalise_name(as_text(value).rpartition("schema.org/")[2])) if flag is None else flag


def get_role(name: str) -> Role | None:
    return _ROLES_BY_NAME.get(normalise_name(name))


@lru_cache(64)
def find_roles(field_names: tuple[str, ...]) -> list[tuple[str, Role]]:
    return [(name, role) for name in field_names if (role := get_role(name))]


def interpret_value(name: str, role: Role, value: Any) -> bool | None:
    """Return whether `value` is in favour of availability, or None if it has no known meaning."""
    return (_interpret_value if len(as_text(value)) > MAX_CACHED_LENGTH else _interpret_cached)(name, role, value)


def _interpret_value(name: str, role: Role, value: Any) -> bool | None:
    number = as_number(value)
    if role == "quantity":
        return parse_availability(value) if number is None else number > 0
    if role == "tracking":  # Shopify names the tracker, or leaves it empty
        return value == "" or parse_availability(value) is False
    if number is not None and (
        role == "stock" or role == "backorders" or number == -1 or normalise_name(name) == "productonline"
    ):
        return number == 1 if role == "publication" else number > 0  # WooCommerce's draft is -1, Magento's disabled 2
    flag = parse_availability(value)
    return None if flag is None else flag != (role == "withdrawal")


_interpret_cached = lru_cache(1024, typed=True)(_interpret_value)


def _iter_flags(fields: Mapping[str, AttributeValue]) -> Iterator[tuple[str, Role, bool]]:
    """Yield the attributes that have a known meaning. A list has one value per variant, of which any one suffices."""
    for name, role in find_roles(tuple(fields)):
        values = to_value_list(fields[name]) or ([""] if role == "tracking" else [])
        flags = {interpret_value(name, role, value) for value in values} - {None}
        if flags:
            yield name, role, True in flags


def list_unavailability_causes(fields: Mapping[str, AttributeValue]) -> list[tuple[str, Role]]:
    """Return the attributes, other than `available` and `deleted`, that make an item unavailable."""
    attribute_flags = list(_iter_flags(fields))
    ignores_quantity = any(flag and role in ("stock", "backorders", "tracking") for _, role, flag in attribute_flags)
    blocking_roles = ("stock", "publication", "withdrawal", *(() if ignores_quantity else ("quantity",)))
    return [(name, role) for name, role, flag in attribute_flags if not flag and role in blocking_roles]


def is_in_stock(fields: Mapping[str, AttributeValue]) -> bool:
    """Return whether a variant with the stored `fields` can be bought, whether or not it is published itself."""
    if (flag := fields.get("available")) is not None:
        return flag is True
    return all(role == "publication" for _, role in list_unavailability_causes(fields))
