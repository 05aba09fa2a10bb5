"""An item's content vector: weighted terms for its title words, description words and attribute values."""

import re
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from ..core.hashing import term_key
from ..core.jit import Array
from .tokenizer import DESCRIPTION_FIELD, TITLE_FIELD, StemFunction, tokenize_text
from .values import MAX_INDEXED_VALUE_LENGTH, AttributeValue, as_boolean, as_date, as_number, as_text, to_value_list

# `only_if_shared` is set for attribute values: a unique value, such as a bar code, is uninformative. A unique word
# still counts.
CONTENT_TERM = np.dtype([("term", "<i8"), ("weight", "<f4"), ("only_if_shared", "?")])
MAX_TITLE_WORDS, MAX_DESCRIPTION_WORDS, MAX_VALUES = 40, 40, 24
MAX_TEXT_LENGTH = 1000
DESCRIPTION_WEIGHT, VALUE_WEIGHT = 0.35, 0.8
_MARKUP_PATTERN = re.compile(r"<[^<>]*>|&\w+;")


def extract_content_terms(
    fields: Mapping[str, AttributeValue], stem: StemFunction, alias_names: Container[str]
) -> Array:
    """Return the `CONTENT_TERM` records of the attributes `fields`, of which `alias_names` are duplicates."""

    def tokenize_value(value: AttributeValue) -> list[str]:
        text = " ".join(map(as_text, to_value_list(value)[:MAX_TEXT_LENGTH]))[:MAX_TEXT_LENGTH]
        return tokenize_text(_MARKUP_PATTERN.sub(" ", text), stem)

    title_words = tokenize_value(fields.get("title"))[:MAX_TITLE_WORDS]
    description_words = [word for word in tokenize_value(fields.get("description")) if word not in title_words]
    del description_words[MAX_DESCRIPTION_WORDS:]
    records = [(term_key(TITLE_FIELD, word), 1.0, False) for word in title_words]
    records += [(term_key(DESCRIPTION_FIELD, word), DESCRIPTION_WEIGHT, False) for word in description_words]
    # Select values round-robin, so that one long list cannot displace the other attributes.
    values = [
        (value_index, name, element)
        for name, value in fields.items()
        if name not in ("title", "description", "url", "image_url") and name not in alias_names
        for value_index, element in enumerate(to_value_list(value)[:MAX_VALUES])
        if name == "category" or _is_categorical(element)
    ]
    values.sort(key=lambda value: value[:2])
    terms = dict.fromkeys(term_key(name, as_text(element)) for _, name, element in values[:MAX_VALUES])
    records += [(term, VALUE_WEIGHT, True) for term in terms]
    # A single term, such as a category, would give all items that have it a similarity of 1.
    return np.array(records if title_words or len(records) > 1 else [], CONTENT_TERM)


def _is_categorical(value: Any) -> bool:
    """Return whether `value` is a short label. Equal prices, dates or stock levels do not imply similar items."""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_INDEXED_VALUE_LENGTH:
        return False
    return as_number(value) is None and as_date(value) is None and as_boolean(value) is None
