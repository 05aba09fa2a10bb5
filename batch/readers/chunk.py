"""The unit in which readers pass on a file's rows."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from ...streams.schema.field_mapping import FieldMapping
from .bad_rows import RowLocator

RECORDS_PER_CHUNK = 50_000


class Chunk(NamedTuple):
    """Consecutive rows of one file."""

    rows: Any  # an Arrow table, or a list of JSON values
    start_row: int  # the number of rows before these
    locate_row: Callable[[int], str]  # maps a row index in the file to a location for messages

    @property
    def column_names(self) -> list[str]:
        if isinstance(self.rows, pa.Table):
            return self.rows.column_names
        return list({name: None for row in self.rows[:1000] if isinstance(row, dict) for name in row})

    def iter_records(self, row_indices: list[int] | None = None) -> Iterator[tuple[Any, RowLocator]]:
        """Yield each record with its locator. A table's empty rows and null cells are omitted."""
        if isinstance(self.rows, list):
            yield from (
                (row, partial(self.locate_row, self.start_row + row_index)) for row_index, row in enumerate(self.rows)
            )
            return
        table = self.rows if row_indices is None else self.rows.take(pa.array(row_indices, pa.int64()))
        records = chain.from_iterable(map(_to_records, table.to_batches(RECORDS_PER_CHUNK)))
        for row_index, record in zip(row_indices or range(len(table)), records, strict=True):
            for value in record.values():
                if not isinstance(value, str) or value.strip():
                    yield record, partial(self.locate_row, self.start_row + row_index)
                    break

    def iter_field_values(self, mapping: FieldMapping, field: str) -> Iterable[Any]:
        """Return the values of the mapped `field`. A table's are distinct."""
        column_name = mapping.get_source_columns(self.column_names).get(field)
        if field not in mapping.find_path_fields(self.column_names):
            return self.iter_column_values(column_name) if column_name else ()
        records = (record for record, _ in self.iter_records() if isinstance(record, dict))
        return (mapping.map_fields(record)[0].get(field) for record in records)

    def iter_column_values(self, column_name: str) -> Iterable[Any]:
        if isinstance(self.rows, list):
            return (row.get(column_name) for row in self.rows if isinstance(row, dict))
        column = self.rows[column_name]
        return () if pa.types.is_nested(column.type) else column.unique().to_pylist()


def _to_records(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Return the rows of `batch` as JSON objects, without nulls and NaNs."""
    records = batch.to_pylist(maps_as_pydicts="lossy")
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        for row_index in np.flatnonzero(column.is_null(nan_is_null=True)).tolist():
            records[row_index].pop(name, None)
    return records if all(map(pa.types.is_string, batch.schema.types)) else msgspec.to_builtins(records)
