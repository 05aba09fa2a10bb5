"""Finds the header of a CSV or TSV file, and reads its rows as text with DuckDB."""

import csv
import glob
import mmap
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from ...models.errors import UserError
from .bad_rows import BadRowTracker

_DELIMITERS = (",", ";", "\t", "|", "::")
_DOUBLED_QUOTES, _BACKSLASH_QUOTES, _NO_QUOTES = ('"', '"'), ('"', "\\"), ("", "")  # (quote, escape) characters


class MissingHeaderError(UserError):
    """No header was found. `first_line` has the cells of the file's first non-empty line."""

    first_line: tuple[str, ...] = ()


class Header(NamedTuple):
    """The layout of a delimited file."""

    line_count: int  # lines before the first data row
    delimiter: str
    column_names: list[str]
    has_space_after_delimiter: bool = False


def find_header(lines: list[str], is_header: Callable[[list[str]], bool], default_names: list[str]) -> Header:
    """Return the first of `lines` that satisfies `is_header`, since titles may precede the header.

    If no line does, use `default_names` as the column names.
    """

    def split_cells(line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line.replace(delimiter, delimiter[0])], delimiter=delimiter[0], skipinitialspace=True))
        return [re.sub(r":(token|float)(_seq)?$", "", cell.strip()) for cell in cells]  # strip RecBole's type suffixes

    first_line = next(line for line in lines if line.strip())
    delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in "".join(lines)] or [",", " "]
    for line_number, line in enumerate(lines, 1):
        for delimiter in (delimiter for delimiter in (*delimiters, ",") if is_header(split_cells(line, delimiter))):
            names = [
                name or f"column {column_index + 1}" for column_index, name in enumerate(split_cells(line, delimiter))
            ]
            return Header(line_number, delimiter, names, f"{delimiter} " in line)
    for delimiter in (*delimiters, " ") if len(default_names) > 1 else ():
        is_row = [len(split_cells(line, delimiter)) == len(default_names) for line in lines]
        if is_row[lines.index(first_line)] or 2 * sum(is_row) > len(lines):  # titles may precede the rows too
            return Header(is_row.index(True), delimiter, default_names)
    if len(default_names) == 1 and not any(delimiter in first_line for delimiter in _DELIMITERS):
        return Header(0, ",", default_names)
    best_delimiter = max(delimiters, key=lambda delimiter: len(split_cells(first_line, delimiter)))
    error = MissingHeaderError(
        f"its first line is {first_line.strip()[:300]!r}, with {len(split_cells(first_line, best_delimiter))} cells"
    )
    error.first_line = tuple(split_cells(first_line, best_delimiter))
    raise error


def _scan_csv(db: Any, path: Path, header: Header, quoting: tuple[str, str], select_list: str) -> Any:
    options = "auto_detect = false, header = false, store_rejects = true"
    options += ", columns = ?, skip = ?, delim = ?, quote = ?, escape = ?, hive_partitioning = false"
    types = {f"c{column_index}": "VARCHAR" for column_index in range(len(header.column_names))}
    parameters = [glob.escape(str(path)), types, header.line_count, header.delimiter, *quoting]
    return db.sql(f"SELECT {select_list} FROM read_csv(?, {options})", params=parameters)


def _detect_quoting(path: Path, header: Header) -> tuple[str, str]:
    """Return the (quote, escape) pair for `path`.

    A stray quote absorbs the following rows, so if quoting causes errors, the pair that yields the most rows is used.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(b'"', content.find(b"\n") if header.line_count else 0) < 0:
            return _DOUBLED_QUOTES
    row_counts = dict.fromkeys([_DOUBLED_QUOTES, _BACKSLASH_QUOTES, _NO_QUOTES], 0)
    for quoting in row_counts:
        with suppress(duckdb.InvalidInputException), duckdb.connect() as db:
            row_counts[quoting] = _scan_csv(db, path, header, quoting, "count(*)").fetchall()[0][0]
            quote_errors = db.sql("FROM reject_errors WHERE error_type != 'MISSING COLUMNS' LIMIT 1").fetchall()
            if not quote_errors and header.delimiter != "\t":  # most TSV writers use no quoting
                break
    return max(row_counts, key=row_counts.__getitem__)


def read_rows(
    path: Path, display_name: str, header: Header, batch_size: int, bad_rows: BadRowTracker
) -> Iterator[tuple[Any, Callable[[int], str]]]:
    """Yield tables of `batch_size` rows, each with a function that maps a row index in the file to its location."""
    quoting = _detect_quoting(path, header)
    column_count = len(header.column_names)

    def locate_row(row_index: int, is_counted: Callable[[list[str]], bool]) -> str:
        # DuckDB counts rows, not lines, so the line number is looked up for the few rows that are reported.
        csv.field_size_limit(1 << 30)
        with path.open(encoding="utf-8") as text:
            lines = (line.replace("::", ":") for line in islice(text, header.line_count, None))
            reader = csv.reader(lines, delimiter=header.delimiter[0], quotechar=quoting[0] or None)
            end_lines = (header.line_count + reader.line_num for cells in reader if is_counted(cells))
            return f"{display_name}, line {next(islice(end_lines, row_index, None), '?')}"

    cell_sql = "COLUMNS(*)" if quoting != _NO_QUOTES else r"""regexp_replace(COLUMNS(*), '^"(.*)"$', '\1')"""
    cell_sql = f"trim({cell_sql})" if header.has_space_after_delimiter else cell_sql
    with duckdb.connect() as db:
        db.execute("SET enable_progress_bar = false")
        rows = _scan_csv(db, path, header, quoting, rf"if({cell_sql} IN ('', 'NULL', '\N'), NULL, {cell_sql})")
        for batch in rows.to_arrow_reader(batch_size):
            table = pa.table(batch.columns, header.column_names)
            yield (
                table,
                lambda row_index: locate_row(
                    row_index, lambda cells: len(cells) >= column_count and not any(cells[column_count:])
                ),
            )
        rejects = db.sql("SELECT DISTINCT ON (line) line, error_type, csv_line FROM reject_errors ORDER BY line")
        for line, error_type, text in rejects.fetchall():
            if text.strip(f'{header.delimiter} \t"'):
                cell_summary = f"{len(text.split(header.delimiter))} cells under {column_count} columns"
                reason = cell_summary if error_type.endswith("COLUMNS") else f"a quote is not closed, in {text[:60]!r}"
                row_index = line - header.line_count - 1
                bad_rows.add(
                    lambda row_index=row_index: locate_row(row_index, lambda _: True),
                    reason,
                    len(text.strip().splitlines()),
                )
