"""Reports how a log and a catalogue would be parsed, with warnings about likely mistakes. It loads no data."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import duckdb
import pyarrow as pa

from ..models.catalogue.entry import ItemAttributes, ItemUpdate, VersionedFields, merge_update
from ..models.catalogue.values import as_text
from ..models.core.clock import DAY_MS
from ..models.graph.user_history import compute_window_start
from ..streams.config import Settings
from ..streams.schema.column_suggestions import detect_list_columns, suggest_event_columns, suggest_item_columns
from ..streams.schema.event import MESSAGE_FIELDS, NULL_ID_VALUES
from ..streams.schema.event_names import describe_unknown_types, is_unknown_type
from ..streams.schema.field_mapping import FieldMapping
from ..streams.schema.tables import EVENT_SCHEMA
from ..streams.schema.timestamps import format_utc_time
from .readers.bad_rows import BadRowTracker
from .readers.chunk_reader import ChunkReader
from .readers.delimited import MissingHeaderError
from .readers.events import read_events
from .readers.files import find_files
from .readers.id_check import IdColumnError
from .readers.items import build_catalogue_mapping, read_items

_ID_FIELDS = ("item_id", "user_id", "session_id")
# An id that reaches these thresholds is probably a bot or a placeholder.
OUTLIER_MIN_SHARE, OUTLIER_MEAN_FACTOR, OUTLIER_MIN_EVENTS = 0.05, 5, 20
MIN_PLAUSIBLE_TIMESTAMP_MS = 631_152_000_000  # 1990
MAX_REPORTED_TYPES = 30


@dataclass
class Inspection:
    """The result of the `inspect` command. The field names are its JSON keys."""

    columns: dict[str, str]  # the source column of each event field in the log
    events: int
    ids: dict[str, dict[str, Any]]
    first: str | None
    last: str | None
    types: dict[str, dict[str, float]]
    bad_rows: dict[str, int]  # by reason
    skipped: dict[str, int]
    ignored_fields: dict[str, int]
    catalogue: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)
    suggested: dict[str, Any] = field(default_factory=dict)  # suggested values of settings


def inspect_log(source: str, items_source: str | None, user_settings: Settings) -> Inspection:
    """Inspect the log `source` and the catalogue `items_source`. Unmapped fields are read from similar column names."""
    column_names = _read_column_names(source, ChunkReader(user_settings, FieldMapping(user_settings), BadRowTracker()))
    mapped_columns = FieldMapping(user_settings).get_source_columns(column_names)
    paths = {name: user_settings.column[name] for name in FieldMapping(user_settings).find_path_fields(column_names)}
    guessed_columns = {
        field_name: name
        for field_name, name in suggest_event_columns(column_names).items()
        if field_name not in mapped_columns
        and (name not in mapped_columns.values() or (field_name == "session_id" and "user_id" not in mapped_columns))
    }
    settings = replace(user_settings, column=guessed_columns | user_settings.column)
    bad_rows = BadRowTracker()
    selected_columns = [*_ID_FIELDS, "timestamp", "type"]
    tables = [EVENT_SCHEMA.empty_table(), *read_events(source, settings, False, bad_rows)]
    with duckdb.connect() as db:
        db.register("events", pa.concat_tables(table.select(selected_columns) for table in tables))
        event_count, first_time, last_time = db.sql(
            "SELECT count(*), min(timestamp), max(timestamp) FROM events"
        ).fetchall()[0]
        types = db.sql(
            f"SELECT type, count(*) AS n FROM events GROUP BY ALL ORDER BY n DESC, type LIMIT {MAX_REPORTED_TYPES}"
        )
        inspection = Inspection(
            columns={
                field_name: name
                for field_name, name in (settings.column | mapped_columns | paths).items()
                if field_name in MESSAGE_FIELDS
            },
            events=event_count,
            ids={name: _compute_id_statistics(db, name) for name in _ID_FIELDS},
            first=_format_time(first_time),
            last=_format_time(last_time),
            types={
                name: {"events": type_count, "weight": settings.get_type_weight(name)}
                for name, type_count in types.fetchall()
            },
            bad_rows=dict(bad_rows.reasons.most_common(10)),
            skipped={**bad_rows.omitted.events, **bad_rows.omitted.skipped},
            ignored_fields=dict(bad_rows.omitted.fields),
        )
        inspection.warnings += [
            f"{field_name} was taken from {name}, which is a guess"
            for field_name, name in guessed_columns.items()
            if field_name not in user_settings.column
        ]
        inspection.warnings += (
            _iter_warnings(db, inspection, first_time, settings) if event_count else ["the log has no events"]
        )
        if items_source:
            settings = _inspect_catalogue(db, inspection, items_source, settings, source)
    inspection.suggested = _build_suggested_settings(settings)
    return inspection


def _read_column_names(source: str, chunk_reader: ChunkReader) -> list[str]:
    try:
        return next((chunk.column_names for path in find_files(source) for chunk in chunk_reader.iter_chunks(path)), [])
    except MissingHeaderError as error:
        if "item_id" in chunk_reader.mapping.columns or "item_id" not in suggest_event_columns(error.first_line):
            raise
        return list(error.first_line)


def _format_time(timestamp_ms: int | None) -> str | None:
    return None if timestamp_ms is None else format_utc_time(timestamp_ms)


def _compute_id_statistics(db: Any, column_name: str) -> dict[str, Any]:
    counts_query = f"SELECT {column_name} AS id, count(*) AS n FROM events WHERE id IS NOT NULL GROUP BY id"
    distinct_count, event_count, top_id, top_id_count = db.sql(
        f"SELECT count(*), coalesce(sum(n), 0), arg_max(id, (n, id)), coalesce(max(n), 0) FROM ({counts_query})"
    ).fetchall()[0]
    return {"distinct": distinct_count, "events": event_count, "busiest": top_id, "its_events": top_id_count}


def _iter_warnings(db: Any, inspection: Inspection, first_time: int, settings: Settings) -> Iterator[str]:
    def query_count(query: str) -> int:
        return db.sql(query).fetchall()[0][0] or 0

    for name, stats in inspection.ids.items():
        mean = stats["events"] / max(stats["distinct"], 1)
        is_outlier = (
            stats["its_events"] >= OUTLIER_MIN_SHARE * inspection.events
            and stats["its_events"] > OUTLIER_MEAN_FACTOR * mean
        )
        if stats["its_events"] >= OUTLIER_MIN_EVENTS and (is_outlier or stats["its_events"] >= 0.3 * inspection.events):
            share = stats["its_events"] / inspection.events
            yield f"{name} {stats['busiest'][:60]!r} has {share:.0%} of all events: is it a robot, or a placeholder?"
    for (item,) in db.execute(
        "SELECT DISTINCT item_id FROM events WHERE item_id IN ?", [sorted(NULL_ID_VALUES)]
    ).fetchall():
        yield f"{item!r} counts as an item, but may stand for none"
    if (
        query_count(r"SELECT count(*) FROM events WHERE regexp_matches(item_id, '^(\w*\d\w*[ ,;|])+\w*\d\w*$')")
        > inspection.events / 2
    ):
        yield "most item ids look like lists: set their delimiter with --list-column"
    if query_count("SELECT count(DISTINCT coalesce(user_id, session_id)) FROM events") == inspection.events:
        yield "no visitor has two events, so nothing can be learnt: is the user or session column the right one?"
    if first_time < MIN_PLAUSIBLE_TIMESTAMP_MS:
        yield f"the times start at {inspection.first}: are they counted from something other than 1970?"
    if query_count(f"SELECT count(*) FROM events WHERE timestamp % {DAY_MS} != 0") == 0:
        yield "every time is midnight, so the order of a day's events is unknown"
    latest_times = db.sql(
        "SELECT max(timestamp) AS time FROM events WHERE type != 'impression' "
        f"GROUP BY user_id, if(user_id IS NULL, session_id, NULL) ORDER BY time DESC LIMIT {settings.clock_users}"
    ).fetchnumpy()["time"]
    window_start = compute_window_start(latest_times, settings)
    if old_count := query_count(f"SELECT count(*) FROM events WHERE timestamp < {window_start}"):
        yield f"{old_count / inspection.events:.0%} of the events are older than --window, and no part of similarity"
    type_names = (name for (name,) in db.sql("SELECT DISTINCT type FROM events ORDER BY type").fetchall())
    if unknown_types := [name for name in type_names if is_unknown_type(name, settings.type_weights)]:
        yield describe_unknown_types(unknown_types)


def _inspect_catalogue(db: Any, inspection: Inspection, items_source: str, settings: Settings, source: str) -> Settings:
    """Fill in `inspection.catalogue`, and return `settings` with the column mappings that the catalogue needs."""
    mapping = build_catalogue_mapping(settings)
    try:
        _read_column_names(
            items_source, ChunkReader(replace(settings, header=settings.item_header), mapping, BadRowTracker())
        )
    except MissingHeaderError as error:
        if "item_id" in settings.item_column or not (guess := suggest_event_columns(error.first_line).get("item_id")):
            raise
        settings = replace(settings, item_column=settings.item_column | {"item_id": guess})
        inspection.warnings.append(f"the catalogue's item_id was taken from {guess}, which is a guess")
    bad_rows = BadRowTracker()
    try:
        updates = read_items(items_source, settings, bad_rows, [source])
    except IdColumnError as error:
        inspection.warnings.append(str(error))
        settings = replace(settings, item_column=settings.item_column | {"item_id": error.column_name})
        return _inspect_catalogue(db, inspection, items_source, settings, source)
    inspection.warnings += bad_rows.omitted.unparsed.values()
    catalogue = _build_catalogue(updates)
    groups = (entry.fields.get(settings.variant_field.casefold()) for entry in catalogue.values())
    known_ids = [*catalogue, *(as_text(group) for group in groups if group is not None)]
    db.register("catalogue", pa.table({"item_id": pa.array(known_ids, pa.string())}))
    clicked_query = "SELECT DISTINCT item_id FROM events"
    missing_query = f"SELECT count(*), min(item_id) FROM ({clicked_query}) ANTI JOIN catalogue USING (item_id)"
    unknown_count, example = db.sql(missing_query).fetchall()[0]
    known_count = inspection.ids["item_id"]["distinct"] - unknown_count
    inspection.catalogue = {
        "items": len(catalogue),
        "available": sum(attributes.is_available for attributes in catalogue.values()),
        "clicked_items_known": known_count,
        "attributes": sorted({name for attributes in catalogue.values() for name in attributes.fields}),
        "bad_rows": dict(bad_rows.reasons.most_common(10)),
        "ignored_fields": dict(bad_rows.omitted.fields),
    }
    if unknown_count > known_count and catalogue:
        examples = f"the log has {example[:60]!r}, and the catalogue {next(iter(catalogue))[:60]!r}"
        inspection.warnings.append(f"the catalogue lacks most clicked items: {examples}")
    return replace(
        settings,
        item_column=suggest_item_columns(updates) | settings.item_column,
        list_column=dict.fromkeys(detect_list_columns(updates), "|") | settings.list_column,
    )


def _build_catalogue(updates: list[ItemUpdate]) -> dict[str, ItemAttributes]:
    merged: dict[str, VersionedFields] = {}
    for external_id, stamp, fields in updates:
        merged[external_id] = merge_update(merged.get(external_id, {}), stamp, fields)
    return {external_id: ItemAttributes(stamped_fields) for external_id, stamped_fields in merged.items()}


def _build_suggested_settings(settings: Settings) -> dict[str, Any]:
    values = {
        "encoding": settings.encoding if settings.encoding != "utf-8" else None,
        "date_order": settings.date_order,
        "header": settings.header_names,
        "item_header": list(settings.item_header),
        "column": settings.column,
        "item_column": settings.item_column,
        "list_column": settings.list_column,
        "event_type": settings.event_type,
        "min_rating": settings.min_rating,
    }
    return {name: value for name, value in values.items() if value}
