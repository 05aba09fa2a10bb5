"""Detects a file's format, and reads its rows in chunks."""

import io
import logging
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError

from ...models.errors import UserError
from ...streams.config import ReadSettings
from ...streams.schema.field_mapping import FieldMapping, normalise_column_name
from .arrow_types import normalise_types
from .bad_rows import BadRowTracker
from .chunk import Chunk
from .columns import normalise_cells
from .files import WORKBOOK_SUFFIXES, parse_hive_partitions, unpack_file
from .json_text import decode_json_texts, read_json_document, replace_lone_surrogates
from .xml_feed import iter_xml_records

log = logging.getLogger(__name__)

ROWS_PER_TABLE, XML_RECORDS_PER_CHUNK = 1 << 20, 10_000
_XML_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*<(\?xml|!|rss\b|feed\b|\w+>\s*<)")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_READ_ERRORS = (
    pa.ArrowException,
    OSError,
    UnicodeError,
    LookupError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    NotImplementedError,
    CalamineError,
    ParseError,
)


def read_magic_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


@dataclass(frozen=True)
class ChunkReader:
    """Reads Parquet, JSON, XML, delimited text, workbooks and zip archives as chunks."""

    settings: ReadSettings
    mapping: FieldMapping
    bad_rows: BadRowTracker
    key_field: str = "item_id"  # the field whose column identifies the header line
    rows_per_table: int | None = None  # by default, `ROWS_PER_TABLE`

    def iter_chunks(self, path: Path, row_group: int | None = None, display_name: str = "") -> Iterator[Chunk]:
        """Yield the chunks of `path`, or of one Parquet `row_group`. `display_name` replaces `path` in messages."""
        display_name = display_name or str(path)
        try:
            with tempfile.TemporaryDirectory() as temporary_directory:
                if read_magic_bytes(path) == b"PK\x03\x04" or path.suffix.lower() in WORKBOOK_SUFFIXES:
                    chunks = self._read_packed_file(path, display_name, Path(temporary_directory))
                elif read_magic_bytes(path) == b"PAR1" or path.suffix == ".parquet":
                    chunks = _read_parquet(path, display_name, row_group, self.rows_per_table or ROWS_PER_TABLE)
                else:
                    chunks = self._read_text_file(path, display_name, Path(temporary_directory) / "plain")
                yield from (_add_constant_columns(chunk, parse_hive_partitions(path)) for chunk in chunks)
        except Exception as error:
            if not isinstance(error, _READ_ERRORS) and "duckdb" not in type(error).__module__:
                raise
            advice = " (name its encoding with --encoding, such as cp1252 or utf-16)" if "utf" in str(error) else ""
            reason = re.sub(r' in file "[^"]*"', "", str(error))  # DuckDB names the temporary copy
            raise UserError(f"{display_name} can't be read: {reason}{advice}") from error

    def _read_packed_file(self, path: Path, display_name: str, output_directory: Path) -> Iterator[Chunk]:
        from .delimited import MissingHeaderError

        is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
        chunk_reader = replace(self, settings=replace(self.settings, encoding="utf-8")) if is_workbook else self
        files = unpack_file(path, output_directory)
        failures = []
        for file in files:
            try:
                yield from chunk_reader.iter_chunks(
                    file,
                    display_name=f"{display_name}, {file.stem if is_workbook else file.relative_to(output_directory)}",
                )
            except MissingHeaderError as error:  # such as a sheet of notes
                failures.append(error)
        if len(failures) == sum(file.stat().st_size > 0 for file in files) > 0:
            raise failures[0]
        for error in failures:
            log.warning("left out: %s", error)

    def _open_text(self, path: Path) -> io.TextIOWrapper:
        encoding = "utf-8-sig" if self.settings.encoding == "utf-8" else self.settings.encoding
        return io.TextIOWrapper(_open_decompressed(path), encoding)

    def _read_text_file(self, path: Path, display_name: str, utf8_path: Path) -> Iterator[Chunk]:
        with _open_decompressed(path) as stream:
            is_xml = _XML_PATTERN.match(stream.read(1000))
        if is_xml:
            yield from _read_xml(path, display_name)
            return
        with self._open_text(path) as text:
            first_lines = list(islice(text, 100))
        first_line = next((line.strip() for line in first_lines if line.strip()), "")
        is_json = first_line.startswith(("{", "[")) and not {".csv", ".tsv"} & set(path.suffixes)
        is_json |= bool({".jsonl", ".ndjson"} & set(path.suffixes))
        if is_json and not (first_line == "{" or (first_line.startswith("[") and not first_line.endswith("]"))):
            with self._open_text(path) as text:
                yield from decode_json_texts(text, f"{display_name}, line", self.bad_rows)
        elif first_line:
            # DuckDB lacks some encodings and compressions, and rejects mixed line endings, so it reads a copy.
            with self._open_text(path) as text, utf8_path.open("w", encoding="utf-8") as copy:
                if is_json:
                    copy.writelines(map(replace_lone_surrogates, text))
                else:
                    shutil.copyfileobj(text, copy, 1 << 20)
            yield from (
                read_json_document(utf8_path, display_name, self.bad_rows)
                if is_json
                else self._read_delimited(utf8_path, display_name, first_lines)
            )

    def _read_delimited(self, path: Path, display_name: str, first_lines: list[str]) -> Iterator[Chunk]:
        from .delimited import MissingHeaderError, find_header, read_rows  # importing DuckDB is slow

        def is_header(cells: list[str]) -> bool:
            return self.key_field in self.mapping.get_source_columns(
                cells
            ) or self.key_field in self.mapping.find_path_fields(cells)

        try:
            header = find_header(first_lines, is_header, self.settings.header_names)
        except MissingHeaderError as error:
            advice = (
                f"Name it with --column {self.key_field}=NAME or, if the file has no header, each with --header a,b,c"
            )
            error.args = (
                f"{display_name} has no {self.mapping.columns.get(self.key_field, self.key_field)} column: "
                f"{error}. {advice}",
            )
            raise
        if len(set(map(normalise_column_name, header.column_names))) < len(header.column_names):
            raise UserError(f"{display_name}, line {header.line_count}: two columns have the same name")
        start_row = 0
        for table, locate_row in read_rows(
            path, display_name, header, self.rows_per_table or ROWS_PER_TABLE, self.bad_rows
        ):
            yield Chunk(normalise_cells(table, self.mapping, header.delimiter), start_row, locate_row)
            start_row += len(table)


def _open_decompressed(path: Path) -> Any:
    magic_bytes = read_magic_bytes(path)
    compression = next((codec for magic, codec in _COMPRESSIONS.items() if magic_bytes.startswith(magic)), None)
    return pa.input_stream(path, compression)


def _read_xml(path: Path, display_name: str) -> Iterator[Chunk]:
    start_row = 0
    with _open_decompressed(path) as stream:
        for records in batched(iter_xml_records(stream), XML_RECORDS_PER_CHUNK, strict=False):
            yield Chunk(list(records), start_row, lambda row_index: f"{display_name}, item {row_index + 1}")
            start_row += len(records)
    if not start_row:
        raise UserError(f"{display_name} is XML, but has no item, entry or product elements")


def _read_parquet(path: Path, display_name: str, row_group: int | None, row_count: int) -> Iterator[Chunk]:
    file = pq.ParquetFile(path, coerce_int96_timestamp_unit="us")
    start_row = sum(file.metadata.row_group(group_index).num_rows for group_index in range(row_group or 0))
    for batch in file.iter_batches(row_count, None if row_group is None else [row_group]):
        yield Chunk(
            normalise_types(pa.Table.from_batches([batch])),
            start_row,
            lambda row_index: f"{display_name}, row {row_index + 1}",
        )
        start_row += len(batch)


def _add_constant_columns(chunk: Chunk, values: dict[str, str | None]) -> Chunk:
    rows = chunk.rows
    if isinstance(rows, list):
        return chunk._replace(rows=[values | row if values and isinstance(row, dict) else row for row in rows])
    for name in (name for name in values if name not in chunk.column_names):
        rows = rows.append_column(name, pa.repeat(pa.scalar(values[name], pa.string()), len(rows)))
    return chunk._replace(rows=rows)
