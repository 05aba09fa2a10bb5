"""Guesses the meaning of a file's columns. The guesses are only shown as suggestions, and never affect reading."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ...models.catalogue.entry import ItemUpdate
from .field_mapping import normalise_column_name

_ITEM_NOUNS = "item|product|article|movie|book|track|song|video|content|news|listing|variant|stock"
_FIELD_PATTERNS = {  # patterns of normalised column names, most likely first
    "item_id": [
        f"({_ITEM_NOUNS})(id|code|no)",
        f".*({_ITEM_NOUNS})id",
        "sku|.*asin|isbn|ean|gtin|aid|handle",
        _ITEM_NOUNS,
    ],
    "user_id": ["(user|customer|member|account|client|reviewer|visitor)(id|no|key)?", "uid"],
    "session_id": ["(session|visit|anonymous|invoice|order|basket|userpseudo)(id|no)?", "sid"],
    "timestamp": [".*(timestamp|tstamp|datetime|epoch).*", ".*date", ".*time", "ts|.+ts|.+edat|when|.*(time|date).*"],
    "type": ["(event|action|behaviou?r|interaction)(type|name)?"],
}
_NON_TIMESTAMP_PATTERN = re.compile("(dwell|watch|play|view|read|engagement)time|candidate|update|validate")
_NON_LIST_FIELDS = ("title", "description", "configurable_variations")
ITEM_SAMPLE_SIZE = 1000


def suggest_event_columns(column_names: Sequence[str]) -> dict[str, str]:
    """Return a suggested --column value for each event field that one of `column_names` resembles."""
    original_names = {
        normalise_column_name(name): name
        for name in column_names
        if not _NON_TIMESTAMP_PATTERN.fullmatch(normalise_column_name(name))
    }
    suggestions = {}
    for field, patterns in _FIELD_PATTERNS.items():
        matches = [name for pattern in patterns for key, name in original_names.items() if re.fullmatch(pattern, key)]
        if field == "timestamp":  # exclude names such as `posts` and `seat`, which also end in "ts" and "at"
            matches = [
                name for name in matches if re.search(r"(?i:time|date|tstamp|epoch|when|(\b|_)(ts|at)$)|At$", name)
            ]
        if matches:
            suggestions[field] = matches[0]
    if "date" in original_names and "time" in original_names:
        suggestions["timestamp"] = f"concat(' ', {original_names['date']}, {original_names['time']})"
    return suggestions


def suggest_item_columns(updates: Sequence[ItemUpdate]) -> dict[str, str]:
    """Return a suggested --item-column value for each built-in field that `updates` have under another name."""
    original_names = {
        normalise_column_name(name): name for update in updates[:ITEM_SAMPLE_SIZE] for name in update.fields
    }
    aliases_by_field = {
        "title": ("headline",),
        "category": ("categoryid", "genres"),
    }
    matches_by_field = {
        field: [original_names[alias] for alias in aliases if alias in original_names]
        for field, aliases in aliases_by_field.items()
    }
    return {field: matches[0] for field, matches in matches_by_field.items() if matches and field not in original_names}


def detect_list_columns(updates: Sequence[ItemUpdate]) -> list[str]:
    """Return the attributes whose values appear to be lists separated by `|`."""
    sample = updates[:ITEM_SAMPLE_SIZE]
    counts = Counter(
        name
        for update in sample
        for name, value in update.fields.items()
        if isinstance(value, str) and re.search(r"\w\|\w", value) and name not in _NON_LIST_FIELDS
    )
    return [name for name, count in counts.items() if count >= len(sample) / 10]


def iter_catalogue_suggestions(updates: Sequence[ItemUpdate]) -> Iterator[str]:
    """Yield messages that suggest flags for reading the catalogue."""
    for name in detect_list_columns(updates):
        yield f"{name} seems to hold lists. If so, add --list-column '{name}=|'"
