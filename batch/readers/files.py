"""Finds the files that a path or a glob names, and unpacks archives and workbooks."""

import csv
import glob
import logging
import re
import zipfile
from pathlib import Path
from urllib.parse import unquote

from python_calamine import CalamineWorkbook

from ...models.core.clock import get_wall_clock_ms
from ...models.errors import UserError

log = logging.getLogger(__name__)

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_IGNORED_SUFFIXES = (".md", ".crc", ".html", ".pdf", ".png", ".jpg", ".toml", ".yaml", ".yml", ".py", ".sql", ".sh")
_TABLE_FORMAT_MARKERS = {"Delta": "_delta_log", "Iceberg": "metadata/*.metadata.json", "Hudi": ".hoodie"}


def find_files(source: str | Path) -> list[Path]:
    """Return the sorted data files of `source`, which is a file, a directory or a glob."""
    path = Path(source)
    if path.is_file():
        return _require_content([path], source)
    if path.is_dir():
        # Names that start with "." or "_" are other programs' metadata, such as Spark's _SUCCESS.
        paths = [file for file in path.rglob("*") if not any(part[0] in "._" for part in file.relative_to(path).parts)]
    else:
        paths = list(map(Path, glob.glob(str(source), recursive=True)))
    files = sorted(filter(Path.is_file, paths))
    for directory in {parent for file in files for parent in file.resolve().parents}:
        for table_format in (
            table_format for table_format, marker in _TABLE_FORMAT_MARKERS.items() if any(directory.glob(marker))
        ):
            raise UserError(
                f"{directory} is a {table_format} table, whose files hold old rows too: export it as Parquet"
            )
    if ignored_files := [
        file for file in files if file.suffix.lower() in _IGNORED_SUFFIXES or file.stem.upper() == "README"
    ]:
        log.warning("%s: left out %s", source, ", ".join(file.name for file in ignored_files[:10]))
    if len(ignored_files) == len(files):
        raise UserError(f"{source}: no such file, or no table there")
    return _require_content(sorted(set(files) - set(ignored_files)), source)


def _require_content(files: list[Path], source: str | Path) -> list[Path]:
    if not any(file.stat().st_size for file in files):
        raise UserError(f"{source} is empty")
    return files


def parse_hive_partitions(path: Path) -> dict[str, str | None]:
    """Return the column values encoded in the directory names of `path`, such as `type=click`."""
    pairs = (match.groups() for part in path.resolve().parent.parts if (match := re.fullmatch(r"(\w+)=(.*)", part)))
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for name, value in pairs}


def get_modification_time(path: Path) -> int:
    """Return the mtime of `path` in milliseconds, at most the current time.

    It is the default for missing timestamps because, unlike the wall clock, it is the same on every read.
    """
    return min(int(path.stat().st_mtime * 1000), get_wall_clock_ms())


def unpack_file(path: Path, output_directory: Path) -> list[Path]:
    """Extract a zip's files, or a workbook's sheets as CSV, into `output_directory`. Return their paths."""
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        with zipfile.ZipFile(path) as archive:
            try:
                archive.extractall(output_directory)
            except RuntimeError as error:  # an encrypted member, or an unsupported compression method
                methods = {zipfile.compressor_names.get(info.compress_type, "unknown") for info in archive.infolist()}  # pyright: ignore[reportAttributeAccessIssue]
                is_encrypted = any(info.flag_bits & 1 for info in archive.infolist())
                cause = "it is encrypted" if is_encrypted else f"its compression method is {', '.join(sorted(methods))}"
                raise zipfile.BadZipFile(f"{cause}, so unpack it first") from error
            except ValueError as error:  # an invalid member name
                raise zipfile.BadZipFile(error) from error
        return find_files(output_directory)
    workbook = CalamineWorkbook.from_path(path)
    sheet_paths = [
        output_directory / f"sheet {sheet_index + 1}.csv" for sheet_index in range(len(workbook.sheet_names))
    ]
    for sheet_index, sheet_path in enumerate(sheet_paths):
        with sheet_path.open("w", encoding="utf-8", newline="") as output_file:
            # Every number is a float, of which a spreadsheet keeps 15 digits.
            rows = workbook.get_sheet_by_index(sheet_index, load_merged_cells=False).to_python()
            csv.writer(output_file).writerows(
                [f"{cell:.15g}" if isinstance(cell, float) else cell for cell in row] for row in rows
            )
    return sheet_paths
