"""Removes the sale prices of a catalogue's rows outside their periods, which shop systems export beside them."""

from typing import Any

from ...models.catalogue.known_fields import SALE_PRICE_NAMES, find_names
from ...models.catalogue.values import as_time, extend_to_end_of_day

_START_NAMES = ("datesalepricestarts", "specialpricefromdate", "specialfromdate")
_END_NAMES = ("datesalepriceends", "specialpricetodate", "specialtodate")
_INTERVAL_NAMES = ("salepriceeffectivedate",)  # Google Merchant's `START/END`


def remove_inactive_sale_price(fields: dict[str, Any], now: int) -> None:
    """Remove the sale price from the validated `fields`, in place, if its period excludes the time `now`."""
    names = tuple(fields)
    if not (sale_price_names := find_names(names, SALE_PRICE_NAMES)):
        return
    start, end, interval = (
        next((fields[name] for name in find_names(names, known_names)), None)
        for known_names in (_START_NAMES, _END_NAMES, _INTERVAL_NAMES)
    )
    if isinstance(interval, str):
        start, _, end = map(str.strip, interval.partition("/"))
    start_time, end_time = as_time(start), as_time(end)
    if (start_time and now < start_time) or (end_time and now > extend_to_end_of_day(end, end_time)):
        for name in sale_price_names:
            del fields[name]
