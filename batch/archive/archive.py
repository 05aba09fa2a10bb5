"""The event archive: every event, catalogue update and erasure, as Parquet. Redis can be rebuilt from it.

events/stream-<time>.parquet             from Kafka
events/backfill-<digest>-<rows>.parquet  from `backfill`
items/...                                the same two kinds
lists/stream-<time>.parquet              the lists served through scenarios
scenarios.json                           the scenarios' revisions
reports.json                             the reports of ended experiments whose rows have expired
forgotten.parquet                        hashed ids of forgotten users and their sessions
forgotten-replica.parquet                a second copy of them
offsets.json                             the archive's checkpoint in each Kafka stream
id.txt                                   the id that pairs this directory with the state in Redis
damaged/...                              files that failed verification

Readers raise DamagedFileError for a damaged file.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from ...models.catalogue.entry import ItemUpdate
from ...models.core.clock import MIN_TIME_MS
from ...models.core.hashing import NO_ID
from ...models.core.jit import Array
from ...streams.checksum import DamagedFileError, Scope
from ...streams.data_directory import DataDirectory
from ...streams.quarantine import Quarantine, list_marked_paths
from ...streams.schema.messages import ServedList
from ...streams.schema.tables import EVENT_SCHEMA, EncodedEvents, encode_table
from ...streams.system import create_directory, remove_file
from .forgotten import ForgottenIdStore
from .parquet import ROW_GROUP_SIZE, open_archive_file, write_archive_file

VISITOR_FILE_KINDS = ("events", "lists")  # files whose rows have a timestamp, a user_key and a session_key
FILE_KINDS = ("items", *VISITOR_FILE_KINDS)
LISTS_SCHEMA = pa.schema(
    [(name, pa.string() if name in ("scenario", "arm") else pa.int64()) for name in ServedList.__struct_fields__]
)
SMALL_FILE_BYTES, COMPACTION_FILE_COUNT = 8 << 20, 32
_MERGE_BATCH_SIZE = 1 << 14


class RetentionCutoffs(NamedTuple):
    """The timestamps before which events expire, for anonymous visitors and for known users."""

    anonymous_visitors: int = MIN_TIME_MS
    known_users: int = MIN_TIME_MS

    def compute_expired_mask(self, table: pa.Table) -> Array:
        cutoffs = np.where(table["user_key"].to_numpy() == NO_ID, self.anonymous_visitors, self.known_users)
        return table["timestamp"].to_numpy() < cutoffs


class Archive:
    """Reads and writes the files in the `history` subdirectory of a data directory."""

    def __init__(self, directory: Path, on_lock_wait: Callable[[], object] = lambda: None) -> None:
        """Open the archive. `on_lock_wait` is called every second while another process holds the lock."""
        self.data_directory = DataDirectory(directory)
        self._root = directory / "history"
        create_directory(self._root)
        self.forgotten_ids = ForgottenIdStore(self._root)
        # Held while files are removed, and by readers that need a consistent set of files.
        self._lock = FileLock(self._root / ".lock")
        self._on_lock_wait = on_lock_wait

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        while True:
            with suppress(Timeout):
                self._lock.acquire(timeout=1)
                break
            self._on_lock_wait()
        try:
            yield
        finally:
            self._lock.release()

    def list_files(self, *kinds: str) -> list[Path]:
        return sorted(path for kind in kinds for path in (self._root / kind).glob("*.parquet"))

    def list_directories(self) -> list[Path]:
        return [self._root, *(self._root / kind for kind in FILE_KINDS)]

    def _write_file(self, path: Path, tables: Iterable[pa.Table]) -> None:
        write_archive_file(path, map(_upgrade_schema, tables))

    def quarantine_file(self, error: DamagedFileError) -> bool:
        """Quarantine a damaged events, items or lists file. Return False for any other file."""
        if error.path.parent not in (self._root / kind for kind in FILE_KINDS):
            return False
        with self.acquire_lock():
            Quarantine(self._root).move_file(error)
        return True

    def read_intact_files[Result](self, read: Callable[[], Result]) -> Result:
        """Call `read` under the lock, and retry after quarantining each damaged file that it finds."""
        with self.acquire_lock():
            while True:
                try:
                    return read()
                except DamagedFileError as error:
                    if not self.quarantine_file(error):
                        raise

    def list_restored_files(self) -> list[Path]:
        """Return the quarantined files that exist again. None is merged until the trainer has accepted it."""
        return [path for kind in FILE_KINDS for path in list_marked_paths(self._root / kind) if path.exists()]

    def _list_mergeable_files(self, kind: str) -> list[Path]:
        return sorted(set(self.list_files(kind)).difference(self.list_restored_files()))

    def _make_file_path(self, kind: str, file_name: str | None) -> Path:
        return self._root / kind / f"{file_name or f'stream-{time.time_ns()}'}.parquet"

    def add_events(self, table: pa.Table, encoded: EncodedEvents, file_name: str | None = None) -> None:
        """Write `table` with its hashed user and session ids, so that erasure need not hash every id again."""
        if len(table):
            table_with_ids = table.append_column("user_key", [encoded.user_ids]).append_column(
                "session_key", [encoded.events["session"].copy()]
            )
            self._write_file(self._make_file_path("events", file_name), [table_with_ids])

    def add_items(self, updates: Sequence[ItemUpdate], file_name: str | None = None) -> None:
        if updates:
            json_updates = [msgspec.json.encode(update).decode() for update in updates]
            self._write_file(self._make_file_path("items", file_name), [pa.table({"update": json_updates})])

    def add_lists(self, lists: Sequence[ServedList]) -> None:
        if lists:
            table = pa.table(list(zip(*map(msgspec.structs.astuple, lists), strict=True)), schema=LISTS_SCHEMA)
            remaining_rows = table.filter(
                pa.array(~compute_visitor_mask(self.read_forgotten_ids(), *_get_user_and_session_ids(table)))
            )
            if len(remaining_rows):
                self._write_file(self._make_file_path("lists", None), [remaining_rows])

    def iter_events(
        self,
        limit: int | None = None,
        latest_first: bool = False,
        get_cutoffs: Callable[[], RetentionCutoffs] = RetentionCutoffs,
    ) -> Iterator[pa.Table]:
        """Yield tables of events in archive order, omitting forgotten visitors.

        With `limit`, read only the latest files that contain that many events. `get_cutoffs` is called before each
        file.
        """
        forgotten_ids = self.read_forgotten_ids()
        event_count = 0
        paths = []
        for path in sorted(self.list_files("events"), key=lambda path: -self.read_time_range(path)[1]):
            if limit is None or event_count < limit:
                paths.append(path)
                event_count += _count_rows(path)
        for path in paths if latest_first else sorted(paths):
            cutoffs = get_cutoffs()
            if self.read_time_range(path)[1] < cutoffs.known_users:
                continue
            for table in _read_batches(path, ROW_GROUP_SIZE):
                drop_mask = compute_visitor_mask(
                    forgotten_ids, *_get_user_and_session_ids(table)
                ) | cutoffs.compute_expired_mask(table)
                yield table.filter(pa.array(~drop_mask)).select(EVENT_SCHEMA.names)

    def count_events(self) -> int:
        return sum(map(_count_rows, self.list_files("events")))

    def read_updates(self) -> list[ItemUpdate]:
        return list(self._iter_updates(self.list_files("items")))

    def _iter_updates(self, paths: Iterable[Path], scope: Scope = "cached") -> Iterator[ItemUpdate]:
        for path in paths:
            with open_archive_file(path, scope) as file:
                for batch in file.iter_batches(_MERGE_BATCH_SIZE):
                    yield from (ItemUpdate(*msgspec.json.decode(text)) for text in batch["update"].to_pylist())

    def read_time_range(self, path: Path) -> tuple[int, int]:
        """Return the minimum and maximum timestamp in `path`, from its Parquet statistics."""
        with open_archive_file(path, "metadata") as file:
            metadata, column_index = file.metadata, file.schema_arrow.get_field_index("timestamp")
            group_statistics = [
                metadata.row_group(group_index).column(column_index).statistics
                for group_index in range(metadata.num_row_groups)
            ]
            return min(statistics.min for statistics in group_statistics), max(
                statistics.max for statistics in group_statistics
            )

    def read_forgotten_ids(self) -> Array:
        return self.forgotten_ids.read_ids()

    def add_forgotten_ids(self, visitor_ids: Array) -> Array:
        """Record `visitor_ids` as forgotten, and return those that were not recorded before."""
        if not len(visitor_ids):
            return visitor_ids
        with self.acquire_lock():
            stored_ids = self.read_forgotten_ids()
            new_ids = np.setdiff1d(visitor_ids, np.append(stored_ids, NO_ID))
            if len(new_ids):
                self.forgotten_ids.write_ids(np.concatenate([stored_ids, new_ids]))
        return new_ids

    def read_user_and_session_ids(self, path: Path) -> tuple[Array, Array]:
        return _get_user_and_session_ids(_read_table(path, ["user_key", "session_key"]))

    def remove_rows(self, path: Path, compute_drop_mask: Callable[[pa.Table], Array]) -> None:
        """Rewrite `path` without the rows that `compute_drop_mask` selects. Delete the file if no row remains."""
        with self.acquire_lock():
            table = _read_table(path, scope="full")
            remaining_rows = table.filter(pa.array(~compute_drop_mask(table)))
            if not len(remaining_rows):
                remove_file(path)
            elif len(remaining_rows) < len(table):
                self._write_file(path, [remaining_rows])

    def remove_visitors(self, path: Path, forgotten_ids: Array) -> None:
        self.remove_rows(path, lambda table: compute_visitor_mask(forgotten_ids, *_get_user_and_session_ids(table)))

    def remove_expired_rows(self, cutoffs: RetentionCutoffs) -> None:
        for path in self.list_files(*VISITOR_FILE_KINDS):
            if (
                self.read_time_range(path)[0] < cutoffs.anonymous_visitors
                and cutoffs.compute_expired_mask(_read_table(path, ["timestamp", "user_key"])).any()
            ):
                self.remove_rows(path, cutoffs.compute_expired_mask)

    def replace_updates(self, transform: Callable[[Iterator[ItemUpdate]], list[ItemUpdate]]) -> None:
        """Replace the catalogue updates with the result of `transform`, which receives them roughly in time order.

        A crash can leave duplicate updates, which are harmless.
        """
        with self.acquire_lock():
            paths = sorted(
                self._list_mergeable_files("items"),
                key=lambda path: [update.version for update in islice(self._iter_updates([path]), 1)],
            )
            self.add_items(transform(self._iter_updates(paths, "full")))
            for path in paths:
                if path.name.startswith("backfill"):  # its name identifies a stream that Redis must have applied
                    self._write_file(path, [pa.table({"update": pa.array([], pa.string())})])
                else:
                    path.unlink()

    def count_updates(self) -> int:
        return sum(map(_count_rows, self.list_files("items")))

    def count_backfilled_before(self, cutoff_time: int, retention_start: int) -> tuple[int, int]:
        """Count the backfilled events before `cutoff_time`: all, and those of known users since `retention_start`."""
        older_count = retained_count = 0
        with self.acquire_lock():
            for path in self.list_files("events"):
                if path.name.startswith("backfill") and self.read_time_range(path)[0] < cutoff_time:
                    times, users = (
                        column.to_numpy() for column in _read_table(path, ["timestamp", "user_key"]).columns
                    )
                    older_count += int(np.count_nonzero(times < cutoff_time))
                    retained_count += int(
                        np.count_nonzero((times < cutoff_time) & (times >= retention_start) & (users != NO_ID))
                    )
        return older_count, retained_count

    def compact_files(self) -> None:
        """Merge small files into the first of them, which preserves their order."""
        for kind in FILE_KINDS:
            small_paths = [
                path
                for path in self._list_mergeable_files(kind)
                if path.name.startswith("stream") and path.stat().st_size < SMALL_FILE_BYTES
            ]
            if len(small_paths) >= COMPACTION_FILE_COUNT:
                with self.acquire_lock():
                    self._write_file(small_paths[0], self._iter_row_groups(small_paths[:COMPACTION_FILE_COUNT]))
                    for path in small_paths[1:COMPACTION_FILE_COUNT]:
                        path.unlink()

    def _iter_row_groups(self, paths: Iterable[Path]) -> Iterator[pa.Table]:
        """Yield the rows of `paths` one row group at a time, so that memory use is independent of the output size."""
        tables: list[pa.Table] = []
        for path in paths:
            for table in _read_batches(path, _MERGE_BATCH_SIZE, "full", use_threads=False):
                tables.append(table)
                if sum(map(len, tables)) >= _MERGE_BATCH_SIZE:
                    yield pa.concat_tables(tables)
                    tables = []
        if tables:
            yield pa.concat_tables(tables)


def _count_rows(path: Path) -> int:
    with open_archive_file(path, "metadata") as file:
        return file.metadata.num_rows


def _read_table(path: Path, columns: list[str] | None = None, scope: Scope = "cached") -> pa.Table:
    """Read `path`. Rows that will be rewritten need `scope="full"`, or corrupt data could get a valid checksum."""
    with open_archive_file(path, scope) as file:
        return file.read(columns)


def _read_batches(path: Path, row_count: int, scope: Scope = "cached", use_threads: bool = True) -> Iterator[pa.Table]:
    with open_archive_file(path, scope) as file:
        for batch in file.iter_batches(row_count, use_threads=use_threads):
            yield _upgrade_schema(pa.Table.from_batches([batch]))


def _upgrade_schema(table: pa.Table) -> pa.Table:
    """Add, as nulls, the columns that the events or lists of an earlier format lack."""
    schema = EVENT_SCHEMA if "item_id" in table.column_names else LISTS_SCHEMA if "arm" in table.column_names else ()
    for index, field in enumerate(schema):
        if field.name not in table.column_names:
            table = table.add_column(index, field, pa.nulls(len(table), field.type))
    return table


def _get_user_and_session_ids(table: pa.Table) -> tuple[Array, Array]:
    return table["user_key"].to_numpy(), table["session_key"].to_numpy()


def compute_visitor_mask(visitor_ids: Array, user_ids: Array, session_ids: Array) -> Array:
    """Return a mask of the rows whose visitor (the user, or else the session) is in `visitor_ids`."""
    return np.isin(np.where(user_ids == NO_ID, session_ids, user_ids), visitor_ids)


def drop_forgotten_events(table: pa.Table, archive: Archive) -> tuple[pa.Table, EncodedEvents]:
    """Return the events of `table` that may be stored, and record the sessions of forgotten users as forgotten."""
    encoded = encode_table(table)
    archive.add_forgotten_ids(encoded.events["session"][np.isin(encoded.user_ids, archive.read_forgotten_ids())])
    keep_mask = ~compute_visitor_mask(archive.read_forgotten_ids(), encoded.user_ids, encoded.events["session"])
    return (table, encoded) if keep_mask.all() else (table.filter(pa.array(keep_mask)), encoded.select_rows(keep_mask))


def make_backfill_name(content: Sequence[bytes], row_count: int) -> str:
    """Return a file name derived from `content`, so that a repeated backfill replaces its own files."""
    return f"backfill-{blake2b(b''.join(content), digest_size=12).hexdigest()}-{row_count}"
