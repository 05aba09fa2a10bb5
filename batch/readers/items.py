"""Reads a catalogue into validated updates. Bad rows are counted, reported and dropped."""

import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, cast

from ...models.catalogue.availability import find_roles
from ...models.catalogue.entry import ItemUpdate
from ...models.catalogue.known_fields import SKU_NAMES, find_names, resolve_field
from ...models.core.clock import get_wall_clock_ms
from ...models.core.type_names import normalise_name
from ...models.errors import UserError
from ...streams.config import DateOrder, ReadSettings
from ...streams.schema.column_suggestions import ITEM_SAMPLE_SIZE, iter_catalogue_suggestions
from ...streams.schema.event import EVENT_FIELDS
from ...streams.schema.field_mapping import FieldMapping, normalise_column_name
from ...streams.schema.item import is_date_field, validate_item
from ...streams.schema.messages import ItemMessage
from ..progress import show_progress
from .bad_rows import BadRowTracker
from .chunk_reader import ChunkReader
from .files import find_files, get_modification_time
from .id_check import check_id_column
from .products import ProductAssembler, list_linked_names
from .records import iter_chunks_with_date_order, validate_records
from .sale_periods import remove_inactive_sale_price
from .spool import UpdateSpool

log = logging.getLogger(__name__)

_LONG_FORMAT_COLUMNS = [{name, "value"} for name in ("property", "attribute", "key")]  # one row per attribute
_ID_COLUMNS = ("id", "handle", "url_handle", "sku")
_TOTAL_ID_PATTERN = re.compile(
    "(grand|sub)?total(s|e|general|geral)?|sum(me|ma)?|gesamt(summe)?|totaal|итого|合計|合计"
)
ROWS_PER_TABLE = 20_000  # a catalogue's rows are large


def build_catalogue_mapping(settings: ReadSettings) -> FieldMapping:
    """Return the catalogue's field mapping: --item-column, plus the --column entries that also apply to items."""
    shared_columns = {
        field: name
        for field, name in settings.column.items()
        if field in ("item_id", "timestamp") or field not in EVENT_FIELDS
    }
    catalogue_settings = replace(settings, column=shared_columns | settings.item_column)
    return FieldMapping(catalogue_settings, ItemMessage.__struct_fields__, {"item_id": _ID_COLUMNS})


def read_items(
    source: str | Path, settings: ReadSettings, bad_rows: BadRowTracker | None = None, logs: Iterable[str] = ()
) -> list[ItemUpdate]:
    """Return the updates in `source`. A --column that it lacks is an error, unless one of `logs` has that column."""
    logs = list(logs)
    with open_catalogue(source, settings, bad_rows, logs) as catalogue:
        updates = [update for item_updates in catalogue.iter_item_updates() for update in item_updates]
    if logs and "item_id" not in settings.item_column and catalogue.sku_columns:
        check_id_column(updates, catalogue.sku_columns, logs[0], settings)
    return sorted(updates, key=lambda update: update.version[-1])  # in file order


@contextmanager
def open_catalogue(
    source: str | Path, settings: ReadSettings, bad_rows: BadRowTracker | None = None, logs: Iterable[str] = ()
) -> Iterator[CatalogueFile]:
    """Read and validate all of `source`."""
    with tempfile.TemporaryFile() as spool_file:
        catalogue = CatalogueFile(settings, bad_rows or BadRowTracker(), UpdateSpool(spool_file))
        catalogue.read_source(source, logs)
        yield catalogue
        catalogue.log_notes(str(source))


class CatalogueFile:
    """The validated rows of a catalogue."""

    def __init__(self, settings: ReadSettings, bad_rows: BadRowTracker, spool: UpdateSpool) -> None:
        self.bad_rows = bad_rows
        self.item_ids = spool
        self.attribute_names: set[str] = set()  # including the columns whose cells are all empty
        self.sku_columns: list[str] = []
        self._settings = settings
        self._mapping = build_catalogue_mapping(settings)
        self._chunk_reader = ChunkReader(
            replace(settings, header=settings.item_header), self._mapping, bad_rows, rows_per_table=ROWS_PER_TABLE
        )
        self._assembler = ProductAssembler(spool)
        self.iter_item_updates, self.log_notes = self._assembler.iter_item_updates, self._assembler.log_notes
        # If one file is both the log and the catalogue, its event columns are not item attributes.
        self._log_columns = {name for field, name in settings.column.items() if field not in self._mapping.columns}
        self._row_numbers = count()
        self._start_time = get_wall_clock_ms()

    def read_source(self, source: str | Path, logs: Iterable[str]) -> None:
        with show_progress("Reading the catalogue", None):
            for path in find_files(source):
                for update in _drop_total_row(self._iter_rows(path), path):
                    self._assembler.add_row(update)
            self._assembler.link_variants()
        self.attribute_names.update(list_linked_names(self.attribute_names))
        if self.item_ids:
            self._check_mapped_columns(source, logs)
        self.bad_rows.log_summary(str(source), self.item_ids.row_count)
        sample = [self.item_ids.read_updates(external_id)[0] for external_id in islice(self.item_ids, ITEM_SAMPLE_SIZE)]
        for warning in iter_catalogue_suggestions(sample):
            log.warning("%s: %s", source, warning)

    def _check_mapped_columns(self, source: str | Path, logs: Iterable[str]) -> None:
        item_columns = self._settings.item_column
        missing_fields = [
            field for field in self._mapping.list_unmatched_fields() if field != "timestamp" or field in item_columns
        ]
        log_mapping = FieldMapping(self._settings)
        for path in (find_files(log_source)[0] for log_source in logs if missing_fields):
            for chunk in islice(ChunkReader(self._settings, log_mapping, BadRowTracker()).iter_chunks(path), 1):
                log_mapping.matched_fields.update(
                    log_mapping.get_source_columns(chunk.column_names), log_mapping.find_path_fields(chunk.column_names)
                )
        for field in missing_fields:
            if field in item_columns or field not in log_mapping.matched_fields:
                raise UserError(
                    f"{source} has no {self._mapping.columns[field]} column, from which {field} was to be read"
                )

    def _iter_rows(self, path: Path) -> Iterator[ItemUpdate]:
        modification_time = get_modification_time(path)
        for chunk, date_order in iter_chunks_with_date_order(self._chunk_reader, path, is_date_column=is_date_field):
            column_names = tuple(self._mapping.list_unmapped_columns(chunk.column_names))
            mapped_fields = (*self._mapping.columns, *self._mapping.get_source_columns(chunk.column_names))
            self.attribute_names.update(map(str.casefold, (*column_names, *mapped_fields)))
            self.sku_columns = find_names(column_names, SKU_NAMES)
            trackers = [name for name, role in find_roles(column_names) if role == "tracking"]
            validate = partial(self._validate_row, modification_time, date_order, trackers)
            yield from validate_records(chunk.iter_records(), validate, self.bad_rows)
            for message in self.bad_rows.omitted.ambiguities.values():
                raise UserError(f"{path}: {message}")

    def _validate_row(
        self, default_time: int, date_order: DateOrder | None, tracker_columns: list[str], record: Any
    ) -> list[ItemUpdate]:
        if not isinstance(record, dict):
            raise UserError("expected a JSON object")
        mapped_fields, attributes = self._mapping.map_fields(record)
        for name in self._log_columns:
            attributes.pop(name, None)
        if len(attributes) == 2 and set(map(normalise_column_name, attributes)) in _LONG_FORMAT_COLUMNS:
            name, value = (attributes[key] for key in sorted(attributes, key=normalise_column_name))
            attributes = {str(name): value}
        for name in tracker_columns:  # Shopify leaves the tracker empty for a variant whose quantity is not tracked
            if name not in record and any(role == "quantity" for _, role in find_roles(tuple(record))):
                attributes[name] = "none"
        if self._settings.item_column.get("item_id") and _is_image_row(record):
            return []
        arrival_key = [default_time, 0, next(self._row_numbers)]
        update = validate_item(attributes | mapped_fields, arrival_key, date_order, omitted=self.bad_rows.omitted)
        remove_inactive_sale_price(cast(dict[str, Any], update.fields), self._start_time)
        return [update]


def _is_image_row(record: dict[str, Any]) -> bool:
    """Return whether `record` only adds an image to a product. In Shopify's export, such a row has no SKU."""
    return len(record) > 1 and all(re.search("handle|image", name, re.IGNORECASE) for name in record)


def _drop_total_row(updates: Iterator[ItemUpdate], path: Path) -> Iterator[ItemUpdate]:
    """Yield `updates`, except a last row in which a spreadsheet sums its columns."""
    previous_update = None
    for update in updates:
        if previous_update:
            yield previous_update
        previous_update = update
    if previous_update is None:
        return
    is_untitled = resolve_field(previous_update.fields, "title") is None
    if is_untitled and _TOTAL_ID_PATTERN.fullmatch(normalise_name(previous_update.external_id)):
        log.warning("%s: left out the last row, %r, which looks like a total", path, previous_update.external_id)
    else:
        yield previous_update
