"""Validates a table of events column by column: a vectorised equivalent of what `decode` does for one event."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute

from ...models.catalogue.values import as_number, to_epoch_ms
from ...models.config import PURCHASE
from ...models.core.clock import DAY_MS, get_wall_clock_ms
from ...models.core.compact_dates import is_compact_date_range
from ...models.core.ids import MAX_ID_LENGTH, parse_external_id
from ...models.core.jit import Array
from ...streams.config import DateOrder, ReadSettings
from ...streams.schema.amounts import normalise_numbers, strip_currency
from ...streams.schema.crawlers import USER_AGENT_NAMES, is_crawler
from ...streams.schema.event import (
    CRAWLER,
    DISLIKE,
    EVENT_FIELDS,
    GUEST_USER_ID,
    NULL_ID_VALUES,
    ORDER_SESSION_PREFIX,
    PRICED_TYPES,
    RETURN,
    RETURNABLE_TYPES,
    ROUNDED_ID_PATTERN,
    VOID_ORDER,
    is_low_rating,
    parse_event_field,
    parse_nullable_id,
)
from ...streams.schema.event_names import SKIPPED, is_rating_type, is_void_order, resolve_event_type
from ...streams.schema.field_mapping import FieldMapping, normalise_column_name
from ...streams.schema.item import TEXT_FIELDS
from ...streams.schema.messages import Fields, Id, Time
from ...streams.schema.omitted import OmissionCounts
from ...streams.schema.tables import EVENT_SCHEMA
from ...streams.schema.timestamps import ROUNDING_TOLERANCE_MS, AmbiguousDateError, to_millis

pc: Any = pyarrow.compute  # its functions are generated at import time, so the type checker can't see them


_ID_FIELDS = ("item_id", "user_id", "session_id", "request_id", "order_id")


def normalise_cells(table: pa.Table, mapping: FieldMapping, delimiter: str) -> pa.Table:
    """Undo the number formatting of data frames and spreadsheets, such as the id 501.0 or the price 1 200,50."""
    names = table.column_names
    fields = {name: field for field, name in mapping.get_source_columns(names).items()}
    for column_index, name in enumerate(names):
        column = table[name]
        field = fields.get(name, normalise_column_name(name))
        if field in _ID_FIELDS:
            if all(
                pc.all(pc.match_substring_regex(cells, r"^\d+\.0$|^\D*$")).as_py() for cells in (column[:99], column)
            ):
                column = pc.replace_substring_regex(column, r"^(\d+)\.0$", r"\1")
        elif field == "category":
            column = pc.utf8_trim_whitespace(column)
        elif field not in ("timestamp", "type", *TEXT_FIELDS) and not mapping.is_list_column(name):
            texts = column.filter(pc.match_substring_regex(column, r"\pN")).unique()  # skips values like N/A
            if pc.any(pc.match_substring_regex(texts, r"[,'’\p{Sc}\x{a0}\x{202f}０-９]")).as_py():
                # The delimiter disambiguates 1,200: a semicolon delimiter implies a decimal comma.
                numbers = normalise_numbers(map(str, texts), delimiter == ";") or _strip_currencies(texts, field)
                column = pc.coalesce(pa.array(numbers).take(pc.index_in(column, texts)), column) if numbers else column
        table = table.set_column(column_index, name, column)
    return table


def _strip_currencies(texts: Any, field: str) -> list[str] | None:
    """Return `texts` as plain numbers, or None unless all of them are amounts of money."""
    amounts = (strip_currency(str(text), field) for text in texts)
    numbers = list(takewhile(lambda amount: as_number(amount) is not None, amounts))
    return numbers if len(numbers) == len(texts) else None


def validate_columns(
    table: pa.Table, mapping: FieldMapping, settings: ReadSettings, with_context: bool, omitted: OmissionCounts
) -> tuple[pa.Table, list[int]]:
    """Return the valid rows in the archive's schema, and the indices of the rows that `decode` must recheck."""
    sources = mapping.get_source_columns(table.column_names)
    columns = {field: _normalise_column(table[name]) for field, name in sources.items()}
    recheck_mask = np.zeros(len(table), bool)
    output_columns: dict[str, Any] = {field.name: pa.nulls(len(table), field.type) for field in EVENT_SCHEMA}

    def convert_field(field: str, convert: Callable[[Any], Any]) -> None:
        if field in columns:
            output_columns[field] = convert(columns[field])
            if not (failure_count := output_columns[field].null_count - columns[field].null_count):
                return
            if EVENT_FIELDS[field].is_optional and field not in ("context", *_ID_FIELDS, "currency"):
                omitted.fields[field] += failure_count
            else:
                recheck_mask[_to_numpy_mask(pc.and_(output_columns[field].is_null(), columns[field].is_valid()))] = True

    for name, field in EVENT_FIELDS.items():
        if field.parse_value is parse_nullable_id and name in columns:
            columns[name] = _drop_placeholders(columns[name])
        if field.wire_type is Id or name == "type":
            convert_field(name, parse_id_column)
        elif field.wire_type is Time:
            convert_field(name, partial(parse_time_column, date_order=settings.date_order))
        elif field.wire_type is not Fields:
            convert_field(
                name,
                partial(
                    _map_distinct_values,
                    function=partial(parse_event_field, name),
                    result_type=EVENT_SCHEMA.field(name).type,
                ),
            )
    if "order_id" in columns:
        has_no_user = pc.equal(output_columns["user_id"], GUEST_USER_ID).fill_null(True)
        order_sessions = pc.binary_join_element_wise(ORDER_SESSION_PREFIX, output_columns["order_id"], "")
        order_sessions = pc.if_else(has_no_user, pc.utf8_slice_codeunits(order_sessions, 0, MAX_ID_LENGTH), None)
        output_columns["session_id"] = pc.coalesce(output_columns["session_id"], order_sessions)
    is_guest = pc.and_(pc.equal(output_columns["user_id"], GUEST_USER_ID), output_columns["session_id"].is_valid())
    if pc.any(is_guest).as_py():
        output_columns["user_id"] = pc.if_else(is_guest, None, output_columns["user_id"])
    has_no_visitor = pc.and_(output_columns["user_id"].is_null(), output_columns["session_id"].is_null())
    recheck_mask |= (
        _to_numpy_mask(has_no_visitor)
        | _to_numpy_mask(output_columns["item_id"].is_null())
        | _to_numpy_mask(output_columns["timestamp"].is_null())
    )
    type_names = output_columns["type"].fill_null("")
    mapped_types = _map_distinct_values(type_names, mapping.map_event_type, pa.string())
    output_columns["type"] = _map_distinct_values(mapped_types, partial(parse_event_field, "type"), pa.string())
    recheck_mask |= _to_numpy_mask(pc.and_(mapped_types.is_valid(), output_columns["type"].is_null()))
    written_types = output_columns["type"]
    output_columns |= _infer_types_and_values(output_columns, columns, pc.equal(mapped_types, ""), settings)
    if "context" in columns and pa.types.is_string(columns["context"].type):
        pattern = f'"({"|".join("[ _-]?".join(name) for name in USER_AGENT_NAMES)})"'
        has_user_agent = pc.match_substring_regex(columns["context"], pattern, ignore_case=True)
        recheck_mask |= _to_numpy_mask(has_user_agent.fill_null(False))
    skipped_names = pc.if_else(pc.equal(output_columns["type"], SKIPPED), written_types, None)
    if "user_agent" in columns:
        crawler_flags = _map_distinct_values(columns["user_agent"], is_crawler, pa.bool_()).fill_null(False)
        is_priced = pc.is_in(output_columns["type"], pa.array(PRICED_TYPES))
        skipped_names = pc.if_else(pc.and_not(crawler_flags, is_priced), CRAWLER, skipped_names)
    if "order_status" in columns:
        void_flags = _map_distinct_values(columns["order_status"], is_void_order, pa.bool_())
        is_void = pc.and_(void_flags, pc.equal(output_columns["type"], PURCHASE)).fill_null(False)
        skipped_names = pc.if_else(is_void, VOID_ORDER, skipped_names)
    if with_context:
        context_columns = {
            name: _normalise_column(table[name]) for name in mapping.list_unmapped_columns(table.column_names)
        }
        context_columns |= {field: column for field, column in columns.items() if field not in EVENT_FIELDS}
        convert_field("context", lambda column: _map_distinct_values(column, _encode_context_members, pa.string()))
        json_members = [
            _map_distinct_values(column, _make_member_encoder(name), pa.string())
            for name, column in context_columns.items()
        ]
        if json_members or "context" in columns:
            members = pc.binary_join_element_wise(
                "", *json_members, output_columns["context"], ",", null_handling="skip"
            )
            joined = pc.binary_join_element_wise("{", pc.utf8_trim(members, ","), "}", "")
            output_columns["context"] = pc.if_else(pc.equal(joined, "{}"), None, joined)
    skipped_mask = _to_numpy_mask(mapped_types.is_null())
    valid_mask = ~recheck_mask
    for counts, names, mask in (
        (omitted.events, type_names, skipped_mask),
        (omitted.skipped, skipped_names, _to_numpy_mask(skipped_names.is_valid())),
    ):
        for value_count in names.filter(pa.array(mask & valid_mask)).value_counts().to_pylist():
            counts[value_count["values"]] += value_count["counts"]
        valid_mask &= ~mask
    output_table = pa.table(output_columns, EVENT_SCHEMA)
    return output_table if valid_mask.all() else output_table.filter(pa.array(valid_mask)), np.flatnonzero(
        recheck_mask
    ).tolist()


def _drop_placeholders(column: Any) -> Any:
    if pa.types.is_string(column.type):
        return pc.if_else(pc.is_in(column, pa.array(["", *NULL_ID_VALUES])), None, column)
    is_signed = pa.types.is_signed_integer(column.type) or pa.types.is_floating(column.type)
    return pc.if_else(pc.equal(column, -1), None, column) if is_signed else column


def _infer_types_and_values(
    events: dict[str, Any], columns: dict[str, Any], has_no_type: Any, settings: ReadSettings
) -> dict[str, Any]:
    """Return the `type` and `value` columns of `events`, given the input `columns`."""

    def parse_numbers(name: str) -> Any:
        return _map_distinct_values(columns[name], partial(parse_event_field, name), pa.float64())

    types, values = events["type"], events["value"]
    if "type" in columns:
        types = _map_distinct_values(types, lambda name: resolve_event_type(name, settings.type_weights), pa.string())
    if "order_id" in columns:
        types = pc.if_else(pc.and_(has_no_type, events["order_id"].is_valid()), PURCHASE, types)
    is_return = pa.repeat(False, len(types))
    if "quantity" in columns:
        is_return = pc.and_(pc.less(events["quantity"], 0), pc.is_in(types, pa.array(RETURNABLE_TYPES))).fill_null(
            False
        )
    if "rating" in columns:
        is_rating = pc.or_(has_no_type, _map_distinct_values(types, is_rating_type, pa.bool_()))
        is_low = is_low_rating(parse_numbers("rating").to_numpy(zero_copy_only=False), settings.min_rating)
        types = pc.if_else(pc.and_(is_rating, pa.array(is_low)), DISLIKE, types)
    if "quantity" in columns:
        types = pc.if_else(is_return, RETURN, types)
    if "price" in columns:
        unit_counts = pc.if_else(pc.equal(events["quantity"], 0), 1, pc.abs(events["quantity"])).fill_null(1)
        totals = pc.multiply(parse_numbers("price"), unit_counts)
        values = pc.coalesce(values, pc.if_else(pc.is_in(types, pa.array(PRICED_TYPES)), totals, None))
    return {"type": types, "value": values}


def _to_numpy_mask(flags: Any) -> Array:
    return flags.to_numpy(zero_copy_only=False)


def _normalise_column(column: Any) -> Any:
    column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column.type, pa.BaseExtensionType):  # such as UUID
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if pa.types.is_floating(column.type):  # pandas writes a missing value as NaN
        return pc.if_else(column.is_nan(), None, column)
    text_types = (pa.large_string(), pa.string_view(), pa.binary(), pa.null())
    return column.cast(pa.string()) if column.type in text_types or pa.types.is_decimal(column.type) else column


def _map_distinct_values(column: Any, function: Callable[[Any], Any], result_type: pa.DataType) -> Any:
    """Apply `function` to `column`, calling it once per distinct value. The result is null where it raises."""

    def try_convert(value: Any) -> Any:
        try:
            return function(value)
        except AmbiguousDateError:
            raise
        except Exception:
            return None

    encoded = column.dictionary_encode()
    return pa.array(map(try_convert, encoded.dictionary.to_pylist()), result_type).take(encoded.indices)


def parse_id_column(column: Any) -> Any:
    """Return `column` as external ids, with null for invalid values."""
    if pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if pa.types.is_string(column.type):
        lengths = pc.utf8_length(column)
        valid_mask = pc.and_(pc.greater(lengths, 0), pc.less_equal(lengths, MAX_ID_LENGTH))
        if b"+" in bytes(column.buffers()[2] or b""):  # skips the regex for most columns
            valid_mask = pc.and_not(valid_mask, pc.match_substring_regex(column, ROUNDED_ID_PATTERN))
        return column if pc.all(valid_mask).as_py() else pc.if_else(valid_mask, column, None)
    return _map_distinct_values(column, lambda value: parse_external_id(value, "id"), pa.string())


def parse_time_column(column: Any, date_order: DateOrder | None) -> Any:
    """Return `column` as epoch milliseconds, with null for invalid values."""
    if pa.types.is_temporal(column.type):
        zone = getattr(column.type, "tz", None)
        timestamps_ms = column.cast(pa.timestamp("ms", zone), safe=False).cast(pa.int64()).fill_null(-1).to_numpy()
    else:
        numbers = None
        with suppress(pa.ArrowInvalid):
            numbers = column.cast(pa.float64(), safe=False).fill_null(-1).to_numpy()
        valid_numbers = np.zeros(0) if numbers is None else numbers[numbers >= 0]
        low, high = valid_numbers.min(initial=np.inf), valid_numbers.max(initial=-np.inf)
        if numbers is None or is_compact_date_range(low, high):
            return _map_distinct_values(column, lambda text: to_millis(text, date_order), pa.int64())
        if (
            30_000 < low <= high < 60_000 and (valid_numbers % 1).any()
        ):  # read as seconds, all would fall on one day of 1970
            raise AmbiguousDateError(
                f"timestamp {low:.15g} looks like a spreadsheet's day number: save it as a date, like 2021-01-29 07:01"
            )
        timestamps_ms = np.floor(to_epoch_ms(numbers) + ROUNDING_TOLERANCE_MS)
    valid_mask = (timestamps_ms >= 0) & (timestamps_ms <= get_wall_clock_ms() + DAY_MS)
    return pa.array(np.where(valid_mask, timestamps_ms, 0).astype(np.int64), mask=~valid_mask)


def _encode_context_members(text: str) -> str:
    """Validate the JSON object `text` as a context, and return its members without the braces."""
    return msgspec.json.encode(parse_event_field("context", msgspec.json.decode(text)) or {}).decode()[1:-1]


def _make_member_encoder(name: str) -> Callable[[Any], str]:
    return lambda value: msgspec.json.encode({name: value}).decode()[1:-1]
