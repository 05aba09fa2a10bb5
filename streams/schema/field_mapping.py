"""Maps records with other field names, nesting or event names to swingstream's messages."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from ...models.core.text_cache import cache_short_texts
from ...models.core.type_names import normalise_event_type
from ...models.errors import UserError
from ..config import ReadSettings
from .amounts import parse_amount
from .crawlers import USER_AGENT_NAMES
from .event import EVENT_FIELDS, INPUT_ONLY_FIELDS, MESSAGE_FIELDS
from .messages import MAX_ARRAY_LENGTH, MAX_RECORD_BYTES
from .omitted import OmissionCounts
from .paths import evaluate_path, extract_path_names

# Other names of event fields. A RecBole file has the suffix `-list`.
_EVENT_FALLBACK_NAMES = {name: (f"{name}-list",) for name in EVENT_FIELDS} | {
    "order_id": ("order_number", "order_no", "invoice", "invoice_no", "invoice_id", "invoice_number", "transaction_id"),
    "quantity": ("qty", "qty_ordered", "lineitem_quantity"),
    "price": ("unit_price", "item_price", "lineitem_price"),
    "rating": ("stars", "star_rating", "user_rating", "overall"),
    "order_status": ("financial_status", "status"),
    "user_agent": USER_AGENT_NAMES,
}
# Snowplow's BigQuery loader adds the revision and addition of a schema's version to the name of its column.
_VERSIONED_NAME_PATTERN = re.compile(r"((?:contexts|unstruct_event)_\w+_\d+)_\d+_\d+")


@cache_short_texts(4096)
def normalise_column_name(name: str) -> str:
    """Normalise `name`, so that `Item ID`, `itemId` and `item_id` are equal."""
    return "".join(character for character in name.casefold() if character not in " _-\t\xa0")


@lru_cache(64)
def _find_versioned_names(column_names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return each of `column_names` that has a full schema version, with its name in a JMESPath."""
    return [(name, match[1]) for name in column_names if (match := _VERSIONED_NAME_PATTERN.fullmatch(name))]


def split_cell(text: str, separator: str) -> list[str]:
    """Split `text` at `separator`. It may be plain, such as `a|b`, or a list in JSON or Python syntax."""
    is_list_literal = text.startswith("[") and text.endswith("]")
    values = (
        value.strip(" \"'" if is_list_literal else " ")
        for value in (text[1:-1] if is_list_literal else text).split(separator)
    )
    return list(filter(None, values))


class FieldMapping:
    """Applies --column, --event-type and --list-column to records.

    `fallback_names` gives a field other names, for records that have neither the mapped name nor the field's own.
    """

    def __init__(
        self,
        settings: ReadSettings,
        fields: Iterable[str] = MESSAGE_FIELDS,
        fallback_names: Mapping[str, Iterable[str]] = _EVENT_FALLBACK_NAMES,
    ) -> None:
        self.columns = settings.column
        self._event_types = {name.strip().casefold(): event_type for name, event_type in settings.event_type.items()}
        self._separators = {
            normalise_column_name(name): separator or " " for name, separator in settings.list_column.items()
        }
        self._candidate_names = {
            field: [name for name in (settings.column.get(field), field, *fallback_names.get(field, ())) if name]
            for field in (*fields, *settings.column)
        }
        self._find_sources_cached = lru_cache(64)(self._find_source_columns)  # most records have the same columns
        self.matched_fields: set[str] = set()  # the fields whose --column has matched a record

    def get_source_columns(self, column_names: Iterable[str]) -> dict[str, str]:
        """Map each field that can be read directly from one of `column_names` to that column."""
        return self._find_sources_cached(tuple(column_names))

    def _find_source_columns(self, column_names: tuple[str, ...]) -> dict[str, str]:
        normalised_names = {normalise_column_name(name): name for name in column_names}
        self.matched_fields.update(
            field for field, name in self.columns.items() if normalise_column_name(name) in normalised_names
        )
        source_columns = {}
        for field, candidate_names in self._candidate_names.items():
            for name in candidate_names:
                if source := name if name in column_names else normalised_names.get(normalise_column_name(name)):
                    source_columns.setdefault(field, source)
        if "order_id" not in source_columns and "order_status" not in self.columns:
            source_columns.pop("order_status", None)
        return source_columns

    def find_path_fields(self, column_names: Collection[str]) -> list[str]:
        """Return the fields whose --column is not in `column_names`, but may be a JMESPath into one of them."""
        normalised_names = set(map(normalise_column_name, column_names))
        paths = {
            field: path for field, path in self.columns.items() if normalise_column_name(path) not in normalised_names
        }
        names = [*column_names, *(name for _, name in _find_versioned_names(tuple(column_names)))]
        return [field for field, path in paths.items() if not extract_path_names(path).isdisjoint(names)]

    def is_list_column(self, column_name: str) -> bool:
        return normalise_column_name(column_name) in self._separators

    def list_unmatched_fields(self) -> list[str]:
        """Return the fields whose --column has matched no record, except for paths with `||` alternatives."""
        return [field for field, path in self.columns.items() if field not in self.matched_fields and "||" not in path]

    def list_unmapped_columns(self, column_names: Collection[str]) -> list[str]:
        """Return the `column_names` that map to no field, which are kept as extra fields.

        If `context` is mapped, that mapping selects the extra fields, and the result is empty.
        """
        mapped_columns = self.get_source_columns(column_names).values()
        return [] if "context" in self.columns else [name for name in column_names if name not in mapped_columns]

    def has_event_type(self, event_name: str) -> bool:
        """Return whether --event-type has an entry or a wildcard for `event_name`."""
        return event_name.strip().casefold() in self._event_types or "*" in self._event_types

    def map_event_type(self, event_name: str) -> str | None:
        """Return the event type for `event_name`, "" if it has none, or None if such events are skipped."""
        if not self._event_types:
            return event_name.strip() and normalise_event_type(event_name)
        event_type = self._event_types.get(event_name.strip().casefold(), self._event_types.get("*"))
        return normalise_event_type(event_type) if event_type else None

    def map_fields(self, record: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the mapped fields of `record`, and its unmapped top-level fields."""
        if self._separators:
            record = record | {
                name: split_cell(value, self._separators[normalise_column_name(name)])
                for name, value in record.items()
                if isinstance(value, str) and self.is_list_column(name)
            }
        column_names = tuple(record)
        source_columns = self._find_sources_cached(column_names)
        mapped_fields = {field: record[name] for field, name in source_columns.items()}
        path_record = record
        if self.columns and (versioned_names := _find_versioned_names(column_names)):
            path_record = record | {name: record[column] for column, name in versioned_names if record[column]}
        for field, path in self.columns.items():
            if normalise_column_name(source_columns.get(field, "")) == normalise_column_name(path):
                continue
            if (value := evaluate_path(path, path_record)) is not None:
                mapped_fields[field] = value
                self.matched_fields.add(field)
            elif field in mapped_fields and not extract_path_names(path).isdisjoint(record):
                del mapped_fields[field]  # the path is null in this record, so the field's own name does not apply
        unmapped_fields = {} if "context" in self.columns else record.copy()
        for name in source_columns.values():
            unmapped_fields.pop(name, None)
        return mapped_fields, unmapped_fields

    def map_events(self, record: Any, omitted: OmissionCounts) -> list[dict[str, Any]]:
        """Convert `record` to one event message per item. Skipped events are counted in `omitted`."""
        if not isinstance(record, dict):
            raise UserError("expected a JSON object")
        mapped_fields, unmapped_fields = self.map_fields(record)
        message: dict[str, Any] = {field: mapped_fields.pop(field) for field in EVENT_FIELDS if field in mapped_fields}
        message |= {field: mapped_fields[field] for field in INPUT_ONLY_FIELDS if field in mapped_fields}
        extra_fields = {
            name: value for name, value in unmapped_fields.items() if not isinstance(value, dict | list)
        } | {
            name: value
            for name, value in mapped_fields.items()
            if name in self.columns or not isinstance(value, dict | list)
        }
        if extra_fields and isinstance(message.get("context") or {}, dict):
            message["context"] = extra_fields | (message.get("context") or {})
        if isinstance(message.get("type"), list):
            return [
                item_message
                for item_message in _expand_items(message, omitted)
                if self._set_type(item_message, omitted)
            ]
        return _expand_items(message, omitted) if self._set_type(message, omitted) else []

    def _set_type(self, message: dict[str, Any], omitted: OmissionCounts) -> bool:
        """Map the type of `message` in place. Return False, and count it in `omitted`, if the event is skipped."""
        event_name = "" if message.get("type") is None else str(message["type"])
        message["type"] = self.map_event_type(event_name)
        if message["type"] is None:
            omitted.events[event_name] += 1
        return message["type"] is not None


def _expand_items(message: dict[str, Any], omitted: OmissionCounts) -> list[dict[str, Any]]:
    """Expand `message` into one message per item. Other list fields are matched to the items by index."""
    list_fields = {field: values for field, values in message.items() if isinstance(values, list)}
    if not list_fields:
        return [message]
    item_ids = list_fields.get("item_id", [message.get("item_id")])
    if not 0 < len(item_ids) <= MAX_ARRAY_LENGTH:
        raise UserError(f"item_id must list between 1 and {MAX_ARRAY_LENGTH:,} items")
    if len(item_ids) * len(repr(message.get("context"))) > 10 * MAX_RECORD_BYTES:
        raise UserError("the context is too large to be repeated for so many items")
    for field in [field for field, values in list_fields.items() if len(values) != len(item_ids)]:
        if not MESSAGE_FIELDS[field].is_optional:
            raise UserError(f"{field} lists {len(list_fields[field]):,} values for {len(item_ids):,} items")
        omitted.fields[field] += 1
        list_fields[field] = [None] * len(item_ids)
    # An order's total is divided, so that it counts once.
    if (total_value := parse_amount(message.get("value"), "value")) is not None:
        message = message | {"value": total_value / len(item_ids)}
    return [message | dict(zip(list_fields, values, strict=True)) for values in zip(*list_fields.values(), strict=True)]
