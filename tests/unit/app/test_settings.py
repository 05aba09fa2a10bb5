import json
import subprocess
import sys
from dataclasses import fields

import click
import pytest
from click.testing import CliRunner
from harness import ROOT

from swingstream.app.cli.main import cli
from swingstream.app.cli.options import add_settings_options
from swingstream.app.settings import build_environment
from swingstream.batch.readers.bad_rows import BadRowTracker
from swingstream.batch.readers.events import read_events
from swingstream.models.core.clock import HOUR_MS
from swingstream.streams.config import ReadSettings, Settings
from swingstream.streams.schema.decode import decode_events
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.field_mapping import FieldMapping
from swingstream.streams.schema.tables import to_events


def parse_settings(*flags, env=None):
    command = click.command()(add_settings_options()(lambda settings: settings))
    return (
        CliRunner()
        .invoke(command, list(map(str, flags)), env=env, standalone_mode=False, catch_exceptions=False)
        .return_value
    )


def test_flags_override_environment_which_overrides_config_file(tmp_path):
    (tmp_path / "s.toml").write_text(
        'alpha1 = 1\nalpha2 = 1.5\nbeta = 1\nwindow = "2h"\nclick-results = false\n[type_weight]\ncart = 4\n'
    )
    settings = parse_settings(
        "--config", tmp_path / "s.toml", "--beta", "3", env={"SWINGSTREAM_ALPHA1": "2", "SWINGSTREAM_BETA": "2"}
    )
    assert (settings.alpha1, settings.alpha2, settings.beta, settings.window) == (2, 1.5, 3, 2 * HOUR_MS)
    assert (settings.click_results, settings.type_weight) == (False, {"cart": 4})


def test_settings_round_trip_through_environment():
    custom_settings = Settings(
        window=1500,
        column={"item_id": "a, b = c"},
        without=("swing-match",),
        click_results=False,
        attribution=0,
        api_key="k",
        variant_field="",
        event_type={"*": ""},
    )
    for settings in (Settings(), custom_settings):
        assert parse_settings(env=build_environment(settings)) == settings


def test_help_shows_boolean_flag_defaults():
    help_text = " ".join(CliRunner().invoke(cli, ["up", "--help"], terminal_width=300).output.split())
    assert "[default: no-dashboard-events]" in help_text and "[default: click-results]" in help_text


def test_docs_list_every_setting():
    page = (ROOT / "docs/settings.md").read_text()
    assert [field.name for field in fields(Settings) if f"`--{field.name.replace('_', '-')}`" not in page] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--host", "0.0.0.0"], "SWINGSTREAM_API_KEY"),
        (["up", "--host", "0.0.0.0"], "SWINGSTREAM_API_KEY"),
        (["swing", "missing.csv", "--out", "x.parquet"], "no such file"),
        (["swing", "missing.csv", "--out", "x.parquet", "--neighbours", "0"], "--neighbours must be at least 1"),
        (["swing", "missing.csv", "--out", "x.parquet", "--window", "soon"], "no duration"),
        (["models", "--rollback"], "nothing to roll back"),
    ],
)
def test_cli_errors_name_remedy_without_traceback(tmp_path, arguments, message):
    process = subprocess.run(
        [sys.executable, "-m", "swingstream.app", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 2 and message in process.stderr and "Traceback" not in process.stderr


def test_segment_events_decode_identically_from_topic_and_log(tmp_path):
    settings = parse_settings("--config", ROOT / "examples/segment.toml")
    common = {
        "type": "track",
        "anonymousId": "a1",
        "timestamp": "2021-01-29T07:01:00.000Z",
        "context": {"locale": "en-GB"},
    }
    calls = [
        common | {"event": "Product Viewed", "userId": None, "properties": {"product_id": "p1"}},
        common
        | {
            "event": "Order Completed",
            "userId": "u1",
            "properties": {"products": [{"product_id": "p1"}, {"product_id": 2}]},
        },
        common | {"event": "Coupon Entered", "properties": {}},
        common | {"type": "page"},
        common | {"event": "Product Added", "properties": {}},
    ]
    context, time = {"locale": "en-GB", "device": None}, 1611903660000
    expected = [
        Event("p1", time, None, "a1", context=context),
        *(Event(item, time, "u1", "a1", "purchase", context=context) for item in ("p1", "2")),
    ]
    decoded = decode_events(json.dumps(calls).encode(), 0, ReadSettings(), FieldMapping(settings))
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, calls)))
    bad_rows = BadRowTracker()
    logged_events = [
        event
        for table in read_events(tmp_path / "log.jsonl", settings, bad_rows=bad_rows)
        for event in to_events(table)
    ]
    assert (
        (decoded.messages, sum(decoded.omitted.events.values()), len(decoded.rejected))
        == (logged_events, sum(bad_rows.omitted.events.values()), bad_rows.rejected_count)
        == (expected, 2, 1)
    )


def test_cli_import_defers_numpy_until_threads_are_set():
    script = "import sys, swingstream.app.cli.main; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
