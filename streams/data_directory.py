"""The files under `--dir` that every role may read: the directory id, checkpoints, scenarios and final reports."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec
from filelock import FileLock, Timeout

from .checkpoints import Checkpoint, Checkpoints
from .checksum import DamagedFileError
from .quarantine import Quarantine
from .schema.experiments import trim_revisions
from .schema.scenario_record import ScenarioRecord
from .small_files import read_json, read_lines, write_json, write_lines
from .system import create_directory, sync_path


class _OffsetsFile(msgspec.Struct):
    offsets: dict[str, int] = {}
    proofs: dict[str, str] = {}
    topics: list[str] = []  # the topics that the trainer archives


class _ScenariosFile(msgspec.Struct):
    scenarios: list[ScenarioRecord] = []


class _ReportsFile(msgspec.Struct):
    reports: dict[str, dict[str, Any]] = {}


class DataDirectory:
    """The `--dir` directory. Its `history` subdirectory is the event archive."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._archive_directory = path / "history"
        self._id_path = self._archive_directory / "id.txt"
        self.scenarios_path = self._archive_directory / "scenarios.json"
        self._reports_path = self._archive_directory / "reports.json"
        self.checkpoints_path = self._archive_directory / "offsets.json"
        self._quarantine = Quarantine(self._archive_directory)

    def list_file_readers(self) -> list[Callable[[], object]]:
        """Return a function for each JSON and text file. It raises DamagedFileError if that file is damaged."""
        return [self.read_id, self.read_kafka_checkpoints, self.read_scenarios, self.read_final_reports]

    def read_id(self) -> str:
        """Return the directory id, which is empty until a command has paired the directory with a Redis state."""
        return "".join(read_lines(self._id_path, r"[0-9a-f]{32}\s*"))

    def ensure_id(self, new_id: str = "") -> str:
        """If the id is missing or damaged, write `new_id`, or by default a random one."""
        create_directory(self._archive_directory)
        with FileLock(self._archive_directory / ".pairing"):
            if self._quarantine.copy_if_damaged(self.read_id) or not self.read_id():
                write_lines(self._id_path, [new_id or uuid4().hex])
                sync_path(self.path.resolve().parent)  # the process that created --dir may not have synced it
        return self.read_id()

    def get_archiver_lock(self) -> FileLock:
        """Return the lock held by the single trainer that writes the event archive."""
        return FileLock(self._archive_directory / ".keeper")

    def has_archiver(self) -> bool:
        if not self._archive_directory.exists():
            return False
        try:
            with self.get_archiver_lock().acquire(timeout=0.2):
                return False
        except Timeout:
            return True

    def read_kafka_checkpoints(self) -> dict[str, Checkpoint]:
        """Return the event archive's checkpoint in each Kafka stream."""
        offsets_file = read_json(self.checkpoints_path, _OffsetsFile)
        return {
            name: Checkpoint(offset, offsets_file.proofs.get(name, "")) for name, offset in offsets_file.offsets.items()
        }

    def read_archived_topics(self) -> list[str]:
        return read_json(self.checkpoints_path, _OffsetsFile).topics

    def write_kafka_checkpoints(self, checkpoints: Checkpoints, topics: Iterable[str] = ()) -> None:
        offsets = {name: checkpoint.offset for name, checkpoint in checkpoints.items()}
        fingerprints = {name: checkpoint.fingerprint for name, checkpoint in checkpoints.items()}
        self._quarantine.copy_if_damaged(self.read_kafka_checkpoints)
        write_json(self.checkpoints_path, _OffsetsFile(offsets, fingerprints, list(topics)))

    def has_archive_files(self) -> bool:
        return any(any(self._archive_directory.glob(pattern)) for pattern in ("events/*.parquet", "items/*.parquet"))

    def read_backfill_checkpoints(self) -> dict[str, Checkpoint]:
        """Return a checkpoint for each backfilled file, whose name ends in its record count."""
        return {
            f"{path.parent.name}:{path.stem}": Checkpoint(int(path.stem.rpartition("-")[2]))
            for kind in ("events", "items")
            for path in (self._archive_directory / kind).glob("backfill-*.parquet")
        }

    def read_archived_checkpoints(self) -> dict[str, Checkpoint]:
        """Return the event archive's checkpoints in the streams from which Redis is built.

        While offsets.json is damaged, the result has only the backfilled files.
        """
        kafka_checkpoints = {}
        with suppress(DamagedFileError):
            kafka_checkpoints = {
                name: checkpoint
                for name, checkpoint in self.read_kafka_checkpoints().items()
                if not name.startswith("lists:")
            }
        return kafka_checkpoints | self.read_backfill_checkpoints()

    def read_scenarios(self) -> list[ScenarioRecord]:
        """Return the revisions of all scenarios, oldest first."""
        return read_json(self.scenarios_path, _ScenariosFile).scenarios

    def add_scenarios(self, records: Sequence[ScenarioRecord]) -> None:
        if records:
            self.write_scenarios([*self.read_scenarios(), *records])

    def write_scenarios(self, records: Sequence[ScenarioRecord]) -> None:
        self._quarantine.copy_if_damaged(self.read_scenarios)
        write_json(self.scenarios_path, _ScenariosFile(trim_revisions(records)))

    def read_final_reports(self) -> dict[str, dict[str, Any]]:
        """Return the stored reports of ended experiments, by `SCENARIO/EXPERIMENT`."""
        return read_json(self._reports_path, _ReportsFile).reports

    def add_final_report(self, key: str, report: dict[str, Any]) -> None:
        self.repair_final_reports()
        write_json(self._reports_path, _ReportsFile(self.read_final_reports() | {key: report}))

    def repair_final_reports(self) -> None:
        """Quarantine a damaged reports.json, and replace it with an empty one."""
        if self._quarantine.copy_if_damaged(self.read_final_reports):
            write_json(self._reports_path, _ReportsFile())
