"""Reads a log into validated events. Bad rows are counted, reported and dropped."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from ...models.catalogue.values import fold_field_names
from ...models.config import IMPRESSION
from ...models.errors import UserError
from ...streams.config import ReadSettings
from ...streams.schema.column_suggestions import suggest_event_columns
from ...streams.schema.decode import parse_mapped_events
from ...streams.schema.event import EVENT_FIELDS
from ...streams.schema.event_names import describe_unknown_types, is_unknown_type
from ...streams.schema.field_mapping import FieldMapping
from ...streams.schema.tables import EVENT_SCHEMA, to_event_table
from ...streams.schema.timestamps import AmbiguousDateError
from .bad_rows import BadRowTracker
from .chunk import RECORDS_PER_CHUNK, Chunk
from .chunk_reader import ChunkReader
from .columns import validate_columns
from .files import find_files, get_modification_time
from .ratings import infer_min_rating
from .records import iter_chunks_with_date_order, validate_records

log = logging.getLogger(__name__)

# JSON omits empty fields, so a --column counts as missing only after this many events.
MAX_EVENTS_TO_FIND_COLUMN = 1_000_000


def read_events(
    source: str | Path, settings: ReadSettings, with_context: bool = True, bad_rows: BadRowTracker | None = None
) -> Iterator[pa.Table]:
    """Yield tables in the archive's schema. Columns that map to no event field become the events' context."""
    reader = LogReader(settings, with_context, bad_rows or BadRowTracker())
    tables = (table for path in find_files(source) for table in reader.iter_tables(path))
    buffered_tables: list[pa.Table] = []  # so that a mistyped --column fails before any table is yielded
    while (
        reader.list_missing_fields()
        and reader.valid_row_count < MAX_EVENTS_TO_FIND_COLUMN
        and (table := next(tables, None)) is not None
    ):
        buffered_tables.append(table)
    if reader.column_names and (missing_fields := reader.list_missing_fields()):
        raise reader.build_missing_column_error(source, missing_fields[0])
    while buffered_tables:
        yield buffered_tables.pop(0)
    yield from tables
    reader.chunk_reader.bad_rows.log_summary(str(source), reader.valid_row_count)
    if unknown_types := sorted(name for name in reader.type_names if is_unknown_type(name, settings.type_weights)):
        log.warning("%s: %s", source, describe_unknown_types(unknown_types))


def read_impressions(source: str | Path, settings: ReadSettings) -> Iterator[pa.Table]:
    """Yield served lists as impression events, whose context has `click`, `position` and the other columns."""
    for table in read_events(source, replace(settings, event_type={})):
        first_context = msgspec.json.decode(table["context"][0].as_py() or "{}") if len(table) else {"click": 0}
        if "click" not in fold_field_names(first_context):
            raise UserError(f"{source} has no click column: name it with --column click=NAME")
        yield table.set_column(EVENT_SCHEMA.get_field_index("type"), "type", pa.repeat(IMPRESSION, len(table)))


class LogReader:
    """Reads a log's files into tables of validated events, and tracks which mapped columns have occurred."""

    def __init__(self, settings: ReadSettings, with_context: bool, bad_rows: BadRowTracker) -> None:
        self._mapping = FieldMapping(settings)
        self._settings = settings
        self._with_context = with_context
        self.chunk_reader = ChunkReader(settings, self._mapping, bad_rows)
        self.column_names: list[str] = []  # of the latest chunk
        self.valid_row_count = 0
        self.type_names: set[str] = set()

    def list_missing_fields(self) -> list[str]:
        """Return the fields whose --column has not occurred, except optional fields mapped to a nested path."""
        columns = self._mapping.columns
        unmatched = (
            set(self._mapping.list_unmatched_fields()) - self._mapping.get_source_columns(self.column_names).keys()
        )
        return [
            name
            for name, field in EVENT_FIELDS.items()
            if name in unmatched and not (field.is_optional and "." in columns[name])
        ]

    def build_missing_column_error(self, source: str | Path, field: str) -> UserError:
        expected_column = self._mapping.columns.get(field, "user_id or session_id" if field == "user_id" else field)
        suggested_column = suggest_event_columns(self.column_names).get(field, "NAME")
        quoted_column = f'"{suggested_column}"' if " " in suggested_column else suggested_column
        return UserError(
            f"{source} has no {expected_column} column; it has {', '.join(self.column_names[:100])}. "
            f"Name the right one, as in --column {field}={quoted_column}"
        )

    def iter_tables(self, path: Path, row_group: int | None = None) -> Iterator[pa.Table]:
        for chunk, date_order in iter_chunks_with_date_order(self.chunk_reader, path, row_group):
            if self._settings.min_rating is None and (min_rating := infer_min_rating(path, chunk, self._mapping)):
                self._settings = replace(self._settings, min_rating=min_rating)
            settings = replace(self._settings, date_order=date_order)
            for table in self._validate_chunk(path, self._ensure_timestamps(path, chunk), settings):
                self.valid_row_count += len(table)
                self.type_names.update(table["type"].unique().to_pylist())
                yield table

    def _ensure_timestamps(self, path: Path, chunk: Chunk) -> Chunk:
        """Check the columns of `chunk`. If it has no timestamps, add the file's mtime plus each row's index."""
        has_new_columns = chunk.column_names != self.column_names
        self.column_names = chunk.column_names
        fields = {
            *self._mapping.get_source_columns(self.column_names),
            *self._mapping.find_path_fields(self.column_names),
        }
        guesses = {
            field: name for field, name in suggest_event_columns(self.column_names).items() if field not in fields
        }
        if not isinstance(chunk.rows, list):
            required_fields = [
                "item_id",
                next((field for field in ("session_id", "order_id") if field in fields), "user_id"),
                *self.list_missing_fields(),
            ]
            for field in (field for field in required_fields if field not in fields):
                raise self.build_missing_column_error(path, field)
        if has_new_columns and "type" in guesses and "type" not in self._mapping.columns:
            message = "%s: the events have no type, but %s looks like the type. If so, add --column type=%s"
            log.warning(message, path, guesses["type"], guesses["type"])
        if "timestamp" in fields or "timestamp" in self._mapping.columns or not self.column_names:
            return chunk
        if "timestamp" in guesses:
            raise self.build_missing_column_error(path, "timestamp")
        if has_new_columns:
            log.warning("%s has no timestamp column, so its rows are taken to be in time order", path)
        times = (get_modification_time(path) + chunk.start_row + np.arange(len(chunk.rows))).tolist()
        if not isinstance(chunk.rows, list):
            return chunk._replace(rows=chunk.rows.append_column("timestamp", pa.array(times)))
        pairs = zip(times, chunk.rows, strict=True)
        return chunk._replace(rows=[{"timestamp": time} | row if isinstance(row, dict) else row for time, row in pairs])

    def _validate_chunk(self, path: Path, chunk: Chunk, settings: ReadSettings) -> Iterator[pa.Table]:
        bad_rows = self.chunk_reader.bad_rows
        recheck_indices = None  # None selects every row
        if isinstance(chunk.rows, pa.Table) and self._is_flat(chunk.rows):
            try:
                table, recheck_indices = validate_columns(
                    chunk.rows, self._mapping, settings, self._with_context, bad_rows.omitted
                )
            except AmbiguousDateError as error:
                raise UserError(f"{path}: {error}") from error
            yield table
        validate = partial(
            parse_mapped_events,
            mapping=self._mapping,
            default_time=None,
            settings=settings,
            omitted=bad_rows.omitted,
        )
        events = validate_records(chunk.iter_records(recheck_indices), validate, bad_rows)
        while event_batch := list(islice(events, RECORDS_PER_CHUNK)):
            yield to_event_table(event_batch)

    def _is_flat(self, table: Any) -> bool:
        nested_flags = (
            pa.types.is_nested(field.type) or self._mapping.is_list_column(field.name) for field in table.schema
        )
        return not any(nested_flags) and not self._mapping.find_path_fields(table.column_names)
