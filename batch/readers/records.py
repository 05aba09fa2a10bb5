"""Date order detection and record validation, shared by the log and catalogue readers."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from ...models.errors import UserError
from ...streams.config import DateOrder
from ...streams.schema.decode import format_rejection_reason
from ...streams.schema.timestamps import AmbiguousDateError, infer_date_order
from .bad_rows import BadRowTracker, RowLocator
from .chunk import Chunk
from .chunk_reader import ChunkReader


def iter_chunks_with_date_order(
    chunk_reader: ChunkReader,
    path: Path,
    row_group: int | None = None,
    is_date_column: Callable[[str], bool] = lambda _: False,
) -> Iterator[tuple[Chunk, DateOrder | None]]:
    """Yield each chunk of `path` with the date order: --date-order if set, or else inferred from the file's dates."""

    def iter_timestamp_texts(chunk: Chunk) -> Iterable[str]:
        date_columns = map(chunk.iter_column_values, filter(is_date_column, chunk.column_names))
        return map(str, chain(chunk.iter_field_values(chunk_reader.mapping, "timestamp"), *date_columns))

    date_order: DateOrder | None = chunk_reader.settings.date_order
    is_order_resolved = date_order is not None
    for chunk in chunk_reader.iter_chunks(path, row_group):
        sample_size = None if any(map(is_date_column, chunk.column_names)) else 100  # such columns are often sparse
        sample = [] if is_order_resolved else iter_timestamp_texts(chunk._replace(rows=chunk.rows[:sample_size]))
        if any(re.match(r"\s*\d{1,2}[-/.]\d{1,2}[-/.]", text) for text in sample):
            all_chunks = replace(chunk_reader, bad_rows=BadRowTracker()).iter_chunks(path)
            detected_orders: set[DateOrder] = {
                detected_order
                for scanned_chunk in all_chunks
                for text in iter_timestamp_texts(scanned_chunk)
                if (detected_order := infer_date_order(text))
            }
            if len(detected_orders) > 1:
                raise UserError(f"{path} has both day-first and month-first dates: choose with --date-order")
            date_order = next(iter(detected_orders), None)
            is_order_resolved = True
        yield chunk, date_order


def validate_records(
    records: Iterable[tuple[Any, RowLocator]], validate: Callable[[Any], list[Any]], bad_rows: BadRowTracker
) -> Iterator[Any]:
    """Yield the values that `validate` returns for each of `records`, and add the failures to `bad_rows`."""
    for record, locate_row in records:
        try:
            yield from validate(record)
        except AmbiguousDateError as error:
            raise UserError(f"{locate_row()}: {error}") from error
        except Exception as error:
            bad_rows.add(locate_row, format_rejection_reason(error))
