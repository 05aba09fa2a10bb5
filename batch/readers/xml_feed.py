"""Reads the products of an XML feed, such as Google Merchant's RSS 2.0 and Atom."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, iterparse

_RECORD_TAGS = ("item", "entry", "product")
_MERCHANT_NAMESPACE = "{http://base.google.com/ns/1.0}"


def iter_xml_records(stream: Any) -> Iterator[dict[str, Any]]:
    """Yield the fields of each outermost record element. A repeated field is a list."""
    ancestors: list[Element] = []
    record = None
    for event, element in iterparse(stream, ("start", "end")):
        if event == "start":
            if record is None and _get_local_name(element) in _RECORD_TAGS:
                record = element
            ancestors.append(element)
            continue
        ancestors.pop()
        if element is record:
            yield _to_fields(element)
            record = None
            if ancestors:
                ancestors[-1].remove(element)  # so that memory use is independent of the feed's size


def _get_local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2].casefold()


def _to_fields(record: Element) -> dict[str, Any]:
    """Merchant's fields take precedence over those of RSS and Atom. Nested fields, such as shipping, are omitted."""
    value_lists: tuple[dict[str, list[str]], ...] = defaultdict(list), defaultdict(list)
    for element in record:
        if not len(element) and (text := (element.text or "").strip() or element.get("href")):
            value_lists[element.tag.startswith(_MERCHANT_NAMESPACE)][_get_local_name(element)].append(text)
    return {
        name: values[0] if len(values) == 1 else values for name, values in (value_lists[0] | value_lists[1]).items()
    }
