"""The interface of the catalogue's indexes, which Redis and an in-memory log implement."""

from abc import ABC, abstractmethod

import numpy as np

from ..catalogue.entry import RangeKind
from ..catalogue.tokenizer import StemFunction
from ..core.jit import Array
from ..core.ragged import Ragged

RANGE = np.dtype([("item", "<i8"), ("least", "<f8"), ("greatest", "<f8")])
# `explored` counts the results in which `explore` has included the item.
NEW_ITEM = np.dtype([("item", "i8"), ("added", "i8"), ("explored", "i8")])


class CatalogueIndex(ABC):
    """Unavailable items have only content, alias terms and the terms of `UNAVAILABLE_TITLE_FIELD`."""

    stem: StemFunction
    variant_field: str

    @abstractmethod
    def read_content(self, item_ids: Array) -> Ragged:
        """Return each item's weighted terms, as CONTENT_TERM records."""

    @abstractmethod
    def count_term_items(self, terms: Array) -> Array:
        """Return the length of each term's posting list."""

    @abstractmethod
    def read_posting_lists(self, terms: Array) -> list[Array]:
        """Return all item ids of each term."""

    @abstractmethod
    def read_ranges(self, kind: RangeKind, name: str) -> Array:
        """Return a RANGE record for every item whose attribute `name` has values of `kind`."""

    @abstractmethod
    def has_attribute(self, name: str, kind: RangeKind | None = None) -> bool:
        """Return whether any item ever had the attribute `name`, with a value of `kind` if that is given."""

    @abstractmethod
    def has_aliases(self) -> bool:
        """Return whether any item ever had a variant group or a SKU."""

    @abstractmethod
    def read_title_words(self, prefix: str, limit: int) -> list[str]:
        """Return the first `limit` words with `prefix`, in alphabetical order, that any title has ever had."""

    @abstractmethod
    def read_newest_items(self, limit: int) -> Array:
        """Return up to `limit` NEW_ITEM records, newest first. Some of the items may be unavailable."""
