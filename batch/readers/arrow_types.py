"""Converts nanosecond columns to microseconds, and string views, which few Arrow kernels accept, to strings.

pyarrow converts nanosecond values to pandas objects if pandas is installed, and otherwise raises for any value that
Python's `datetime` can't hold.
"""

from typing import Any

import pyarrow as pa


def normalise_types(table: pa.Table) -> pa.Table:
    schema = pa.schema(map(_convert_field, table.schema))
    return table if schema == table.schema else table.cast(schema, safe=False)


def _convert_field(field: Any) -> Any:
    return field.with_type(_convert_type(field.type))


def _convert_type(data_type: Any) -> Any:
    if getattr(data_type, "unit", None) == "ns":
        if pa.types.is_timestamp(data_type):
            return pa.timestamp("us", data_type.tz)
        return pa.duration("us") if pa.types.is_duration(data_type) else pa.time64("us")
    if pa.types.is_string_view(data_type):
        return pa.string()
    if pa.types.is_dictionary(data_type):
        return pa.dictionary(data_type.index_type, _convert_type(data_type.value_type), data_type.ordered)
    fields = [data_type.field(index) for index in range(data_type.num_fields)]
    converted_fields = [_convert_field(field) for field in fields]
    if converted_fields == fields:
        return data_type
    if pa.types.is_struct(data_type):
        return pa.struct(converted_fields)
    if pa.types.is_map(data_type):
        return pa.map_(*converted_fields[0].type)
    return pa.large_list(converted_fields[0])
