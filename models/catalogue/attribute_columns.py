"""Item attributes as ragged numeric columns, which filters, boosts and search read."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from ..core.hashing import compute_term_keys
from ..core.ragged import Ragged, compute_offsets, to_id_array
from .entry import ItemAttributes
from .values import as_number, as_text, as_time, to_value_list


class AttributeColumn(NamedTuple):
    """Identifies a column: an attribute's values as terms, numbers or dates, or the terms of the title's words.

    A "presence" column has one number for each item that has the attribute.
    """

    kind: Literal["term", "number", "date", "presence", "word", "id"]
    name: str

    @property
    def dtype(self) -> type:
        return np.float64 if self.kind in ("number", "date", "presence") else np.int64

    def extract_values(self, entries: Sequence[ItemAttributes]) -> Ragged:
        """Return one row of column values for each item of `entries`."""
        if self.kind == "word":
            return Ragged.of([to_id_array(entry.words) for entry in entries], np.int64)
        attributes: list[Any] = [
            entry.is_available if self.name == "available" else entry.fields.get(self.name) for entry in entries
        ]
        if self.kind == "presence":
            offsets = compute_offsets([any(value != "" for value in to_value_list(values)) for values in attributes])
            return Ragged(np.zeros(offsets[-1]), offsets)
        if any(type(attribute) is list for attribute in attributes):
            lists = list(map(to_value_list, attributes))
            if self.kind == "term":
                lists = [list(dict.fromkeys(map(as_text, values))) for values in lists]
            values, offsets = list(chain.from_iterable(lists)), compute_offsets(list(map(len, lists)))
        else:
            values = [attribute for attribute in attributes if attribute is not None]
            offsets = compute_offsets([attribute is not None for attribute in attributes])
        if self.kind == "term":
            return Ragged(compute_term_keys(self.name, map(as_text, values)), offsets)
        numbers = np.array(list(map(as_number if self.kind == "number" else as_time, values)), np.float64)
        return Ragged(numbers, offsets).filter_values(~np.isnan(numbers))  # None has become NaN


PRICE_COLUMN = AttributeColumn("number", "price")
TITLE_WORDS_COLUMN = AttributeColumn("word", "title")
ITEM_ID_COLUMN = AttributeColumn("id", "item_id")  # hashed ids, which are not extracted from the attributes
ColumnReader = Callable[[AttributeColumn], Ragged]  # returns a column's values for a fixed list of items
