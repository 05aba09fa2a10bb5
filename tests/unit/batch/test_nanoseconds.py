"""Parquet with nanosecond columns is read identically with and without pandas."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq

NANOSECONDS = 1_772_445_600_123_456_789
EXPECTED_TIME = "2026-03-02T10:00:00.123456"
TIMESTAMP = pa.timestamp("ns")
BLOCK_PANDAS = """
import sys
class PandasBlocker:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, PandasBlocker())
"""
READ_FILES = """
import json
from pathlib import Path
from swingstream.batch.readers.chunk_reader import _read_parquet
from swingstream.batch.readers.events import read_events
from swingstream.batch.readers.items import read_items
from swingstream.streams.config import ReadSettings
events = [
    event for name in ("flat", "nested") for table in read_events(f"{name}.parquet", ReadSettings())
    for event in table.to_pylist()
]
(update,) = read_items("items.parquet", ReadSettings())
record, _ = next(next(_read_parquet(Path("items.parquet"), "items", None, 100)).iter_records())
print(json.dumps([events, update.fields, record]))
"""


def test_nanosecond_columns_are_read_as_microseconds(tmp_path, monkeypatch, capsys):
    flat = {
        "item_id": ["tent"],
        "published": pa.array([NANOSECONDS], pa.timestamp("ns", "UTC")),
        "opens": pa.array([3_600_000_001_001], pa.time64("ns")),
        "delay": pa.array([1_500_000_001], pa.duration("ns")),
    }
    nested = {
        "restocks": pa.array([[NANOSECONDS]], pa.list_(TIMESTAMP)),
        "sales": pa.array([[{"start": NANOSECONDS}]], pa.list_(pa.struct([("start", TIMESTAMP)]), 1)),
        "launches": pa.array([[("eu", NANOSECONDS)]], pa.map_(pa.string(), TIMESTAMP)),
    }
    event = {"session_id": ["s"], "timestamp": pa.array([NANOSECONDS], TIMESTAMP)}
    for name, columns in {"flat": flat | event, "nested": flat | nested | event, "items": flat | nested}.items():
        pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
    monkeypatch.chdir(tmp_path)
    exec(READ_FILES, {})
    output = capsys.readouterr().out
    assert subprocess.check_output([sys.executable, "-c", BLOCK_PANDAS + READ_FILES], text=True) == output

    events, attributes, record = json.loads(output)
    scalars = {"published": f"{EXPECTED_TIME}Z", "opens": "01:00:00.000001", "delay": "PT1.5S"}
    timestamps_and_contexts = [(event["timestamp"], json.loads(event["context"])) for event in events]
    assert timestamps_and_contexts == [(NANOSECONDS // 10**6, scalars)] * 2
    assert attributes == scalars | {"restocks": [EXPECTED_TIME]}
    assert (record["sales"], record["launches"]) == ([{"start": EXPECTED_TIME}], {"eu": EXPECTED_TIME})
