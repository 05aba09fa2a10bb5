"""Checks that a log and a catalogue name items by the same ids."""

from collections.abc import Iterable, Sequence
from itertools import islice

from ...models.catalogue.entry import ItemUpdate
from ...models.catalogue.values import as_text, to_value_list
from ...models.errors import UserError
from ...streams.config import ReadSettings
from ...streams.schema.field_mapping import FieldMapping
from .bad_rows import BadRowTracker
from .chunk import RECORDS_PER_CHUNK
from .chunk_reader import ChunkReader
from .files import find_files


class IdColumnError(UserError):
    """The log names items by the catalogue's column `column_name`, which is not its column of ids."""

    def __init__(self, column_name: str) -> None:
        super().__init__(
            f"the log names items by the catalogue's {column_name} column, not by its ids: "
            f"add --item-column 'item_id={column_name}'"
        )
        self.column_name = column_name


def check_id_column(
    updates: Sequence[ItemUpdate], sku_columns: Iterable[str], log_source: str, settings: ReadSettings
) -> None:
    """Raise `IdColumnError` if the log's first rows name more items by one of `sku_columns` than by their ids."""
    mapping = FieldMapping(settings)
    chunk_reader = ChunkReader(settings, mapping, BadRowTracker(), rows_per_table=RECORDS_PER_CHUNK)
    log_ids = {
        as_text(external_id)
        for chunk in islice(chunk_reader.iter_chunks(find_files(log_source)[0]), 1)
        for value in chunk.iter_field_values(mapping, "item_id")
        for external_id in to_value_list(value)
    }
    id_match_count = len(log_ids.intersection(update.external_id for update in updates))
    for name in sku_columns:
        skus = (as_text(sku) for update in updates for sku in to_value_list(update.fields.get(name.casefold())))
        if len(log_ids.intersection(skus)) > id_match_count:
            raise IdColumnError(name)
