"""Runs whole-log jobs on Spark. Executors read the log themselves, with this package's reader and kernels."""

import os
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...models.errors import UserError
from ...streams.config import Settings
from ..readers.bad_rows import BadRowTracker
from ..readers.chunk_reader import read_magic_bytes
from ..readers.events import LogReader, read_events
from ..readers.files import find_files

_LAYERS = ("models", "streams", "batch")


@contextmanager
def open_spark_session(master: str) -> Iterator[Any]:
    """Yield a SparkSession on `master` whose executors can import this package."""
    try:
        from pyspark.sql import SparkSession
    except ImportError as error:
        raise UserError("--spark needs the `spark` extra: in a checkout, pip install '.[spark]'") from error
    if master.startswith("local"):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    builder: Any = SparkSession.builder
    spark = builder.master(master).appName("swingstream").config("spark.ui.enabled", "false").getOrCreate()
    try:
        with tempfile.TemporaryDirectory() as temporary_directory:
            spark.sparkContext.addPyFile(_build_package_zip(Path(temporary_directory)))
            yield spark
    finally:
        spark.stop()


def _build_package_zip(output_directory: Path) -> str:
    root = Path(__file__).parents[2]
    with zipfile.ZipFile(output_directory / "swingstream.zip", "w") as archive:
        archive.writestr("swingstream/__init__.py", "")
        for path in (
            path for layer in _LAYERS for pattern in ("*.py", "*.lua") for path in (root / layer).rglob(pattern)
        ):
            archive.write(path, "swingstream" / path.relative_to(root))
    return str(output_directory / "swingstream.zip")


@contextmanager
def map_log_partitions(
    spark: Any,
    source: str,
    settings: Settings,
    with_context: bool,
    schema: str,
    transform: Callable[[pa.Table], pa.Table],
) -> Iterator[Any]:
    """Yield a DataFrame of `transform` applied to each log partition: a Parquet row group, or a whole text file."""
    from pyspark import AccumulatorParam, StorageLevel

    class ListAccumulator(AccumulatorParam[Any]):
        def zero(self, value: Any) -> Any:
            return []

        def addInPlace(self, value1: Any, value2: Any) -> Any:
            return value1 + value2

    if settings.column:
        next(read_events(source, settings, with_context=False), None)  # fails on a --column that matches nothing
    partitions = [
        (path.resolve(), row_group)
        for path in find_files(source)
        for row_group in (range(pq.read_metadata(path).num_row_groups) if read_magic_bytes(path) == b"PAR1" else [None])
    ]
    accumulator = spark.sparkContext.accumulator([], ListAccumulator())

    def read_partitions(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for partition_index in (partition_index for batch in batches for partition_index in batch["id"].to_pylist()):
            path, row_group = partitions[partition_index]
            bad_rows = BadRowTracker()
            valid_row_count = 0
            try:
                for table in LogReader(settings, with_context, bad_rows).iter_tables(path, row_group):
                    valid_row_count += len(table)
                    yield from transform(table).to_batches()
                accumulator.add([(partition_index, (bad_rows, valid_row_count, None))])
            except UserError as error:  # Spark would wrap the message in its own exception
                accumulator.add([(partition_index, (bad_rows, valid_row_count, str(error)))])

    frame = (
        spark.range(0, len(partitions), 1, max(len(partitions), 1))
        .mapInArrow(read_partitions, schema)
        .persist(StorageLevel.DISK_ONLY)
    )
    frame.count()
    all_bad_rows, outcomes = (
        BadRowTracker(),
        dict(accumulator.value).values(),
    )  # by partition, since a task may run twice
    for bad_rows, _, error in outcomes:
        if error:
            raise UserError(error)
        all_bad_rows.merge_counts(bad_rows)
    all_bad_rows.log_summary(source, sum(valid_row_count for _, valid_row_count, _ in outcomes))
    yield frame
    frame.unpersist()
