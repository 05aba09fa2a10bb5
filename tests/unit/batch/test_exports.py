"""Logs and catalogues in the formats that shops export. The files in tests/inputs are synthetic."""

import bz2
import gzip
import json
import logging
import shutil
import tomllib
import zipfile
from pathlib import Path

import openpyxl
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from swingstream.app.cli.main import cli
from swingstream.batch.readers.bad_rows import BadRowTracker
from swingstream.batch.readers.events import read_events
from swingstream.batch.readers.items import read_items
from swingstream.batch.readers.users import read_users
from swingstream.models.catalogue.availability import list_unavailability_causes
from swingstream.models.catalogue.known_fields import resolve_aliases
from swingstream.models.errors import UserError
from swingstream.streams.config import ReadSettings
from swingstream.streams.schema.decode import decode_events, decode_items
from swingstream.streams.schema.field_mapping import FieldMapping
from swingstream.streams.schema.tables import to_events

INPUTS_DIRECTORY = Path(__file__).parents[2] / "inputs"
EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"
EXPECTED_CLICKS = [
    (user, item, (start + 60 * index) * 1000)
    for user, start in (("71", 1710366600), ("72", 1710367200))
    for index, item in enumerate(["503", "501", "502"])
]


def read_input_events(name, bad_rows=None, **settings):
    tables = read_events(INPUTS_DIRECTORY / name, ReadSettings(**settings), bad_rows=bad_rows)
    return sorted((event for table in tables for event in to_events(table)), key=lambda event: event.timestamp)


def read_input_items(name, bad_rows=None, logs=(), should_resolve=False, **settings):
    merged = {}
    for update in read_items(INPUTS_DIRECTORY / name, ReadSettings(**settings), bad_rows, logs):
        merged.setdefault(update.external_id, {}).update(update.fields)
    return {
        external_id: resolve_aliases(fields).fields if should_resolve else fields
        for external_id, fields in merged.items()
    }


def read_example_settings(name):
    settings = tomllib.loads((EXAMPLES_DIRECTORY / f"{name}.toml").read_text())
    return {name: value for name, value in settings.items() if name != "source_topic"}


def to_click_tuples(events):
    return [
        ((event.user_id or event.session_id).lstrip("s"), event.item_id, event.timestamp // 1000 * 1000)
        for event in events
    ]


DEFAULT_SETTINGS_FILES = """ok.csv null-word.csv null-backslash.csv float-ids.csv gmt-offset.csv
compact-minute.csv compact-time.csv
hive-type mixed-folder event-type-header.csv typed.inter spaces.txt clicks.xlsx clicks.csv.zip array-indented.json
array-row-a-line.json go-time.csv js-time.csv dwell-neg.csv session-lists.parquet"""
SETTINGS_BY_FILE = {
    "no-header.csv": {"header": ("user_id,item_id,category,type,timestamp",)},
    "no-header-clicks.dat": {"header": ("session_id", "timestamp", "item_id", "category")},
    "tabs.data": {"header": ("user_id,item_id,rating,timestamp",)},
    "double-colon.dat": {"header": ("user_id,item_id,rating,timestamp",)},
    "json-cell.csv": {"column": {"item_id": "properties.product_id"}},
    "date-and-time.csv": {"column": {"timestamp": "concat(' ', date, time)"}},
    "log-movie-id.csv": {"column": {"item_id": "movieId"}},
    "mistyped-column.jsonl": {"column": {"user_id": "customer"}},
    "names-case.csv": {"event_type": {"view": "click"}},
    "session-events.jsonl": {
        "column": {"session_id": "session", "item_id": "events[].aid", "timestamp": "events[].ts"}
    },
}


@pytest.mark.parametrize("name", [*DEFAULT_SETTINGS_FILES.split(), *SETTINGS_BY_FILE])
def test_every_file_format_gives_same_events(name):
    bad_rows = BadRowTracker()
    assert to_click_tuples(read_input_events(name, bad_rows, **SETTINGS_BY_FILE.get(name, {}))) == EXPECTED_CLICKS
    assert bad_rows.rejected_count == (name == "float-ids.csv")  # one id is empty, which made the others floats


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("excel-sci-ids.csv", {}, "lost digits"),
        ("mistyped-column.jsonl", {"column": {"user_id": "custmer"}}, "no custmer column"),
        ("json-cell.csv", {"column": {"item_id": "properties.prodct_id"}}, "no properties.prodct_id column"),
        ("json-cell.csv", {}, "no item_id column"),
        ("behaviours-header.tsv", {}, "no item_id column"),
        ("date-and-time.csv", {}, r"concat\(' ', date, time\)"),
        ("null-na.csv", {}, "--column timestamp=eventdate"),
        ("no-header.csv", {"header": ("user_id,item_id",)}, "5 cells"),
        *[
            (name, {}, "--header a,b,c")
            for name in ("no-header.csv", "tabs.data", "behaviours.tsv", "double-colon.dat")
        ],
    ],
)
def test_unreadable_file_error_names_cause(name, settings, message):
    with pytest.raises(UserError, match=message):
        read_input_events(name, **settings)


def test_null_literals_are_not_visitor_ids():
    events = read_input_events("null-na.csv", column={"timestamp": "eventdate"})
    assert {(event.user_id, event.session_id) for event in events} == {(None, "71"), (None, "72")}
    records = [{"item_id": "NA", "user_id": literal, "session_id": "s"} for literal in ("undefined", "null", "NULL")]
    decoded = decode_events(
        json.dumps([*records, {"item_id": "a", "session_id": "undefined"}]).encode(), 1, ReadSettings()
    )
    assert [(event.item_id, event.user_id) for event in decoded.messages] == [("NA", None)] * 3
    assert "needs a user_id or a session_id" in decoded.rejected[0].reason


def test_unbalanced_quote_loses_no_rows(tmp_path):
    assert len(read_input_events("open-quote.tsv")) == 20
    for delimiter, titles in (
        ("\t", ['"Best tent', "Stove", 'Pan 12"']),
        (",", ['"Best tent', "Stove", "Mat"]),
        (",", ['"Best" tent', '12" pan', "Mat"]),
    ):
        rows = [("item_id", "title"), *zip("abc", titles, strict=True)]
        (tmp_path / "items.csv").write_text("".join(delimiter.join(row) + "\n" for row in rows))
        assert [fields["title"] for fields in read_input_items(tmp_path / "items.csv").values()] == titles


def test_backslash_escaped_quotes_and_mixed_line_endings_are_read(tmp_path):
    (tmp_path / "items.csv").write_bytes(b'item_id,title\r\na,"The \\"Elm\\", green"\nb,Mat\r\n')
    assert read_input_items(tmp_path / "items.csv") == {"a": {"title": 'The "Elm", green'}, "b": {"title": "Mat"}}


def test_numeric_dates_are_parsed():
    assert {event.timestamp for event in read_input_events("date-number.jsonl")} == {1710115200000, 1710201600000}


def test_hive_partition_directories_become_columns():
    assert [event.type for event in read_input_events("hive-type")] == ["purchase", "click", "impression"] * 2


def test_delta_table_is_rejected(tmp_path):
    (tmp_path / "_delta_log").mkdir()
    shutil.copy(INPUTS_DIRECTORY / "uuid-ids.parquet", tmp_path)
    for source in (tmp_path, tmp_path / "*.parquet"):
        with pytest.raises(UserError, match="Delta table"):
            read_input_events(source)


def test_log_names_skipped_files_omitted_events_and_likely_type_column(caplog, tmp_path):
    shutil.copy(INPUTS_DIRECTORY / "event-type-header.csv", tmp_path)
    (tmp_path / "README.md").write_text("Our clicks")
    with caplog.at_level(logging.INFO):
        read_input_events(tmp_path)
        assert read_input_events("names-case.csv", event_type={"buy": "purchase"}) == []
    assert all(text in caplog.text for text in ("--column type=EVENT_TYPE", "README.md", "'View' (6)"))


def test_parallel_lists_are_paired():
    column = SETTINGS_BY_FILE["session-events.jsonl"]["column"] | {"type": "events[].type"}
    events = read_input_events(
        "session-events.jsonl", column=column, event_type={"orders": "purchase", "carts": "cart"}
    )
    assert [(event.item_id, event.type) for event in events] == [("503", "purchase"), ("502", "cart")] * 2
    mapping = FieldMapping(ReadSettings())
    uneven = decode_events(b'{"user_id": 1, "item_id": [1, 2], "timestamp": [5]}', 1, ReadSettings(), mapping)
    assert "timestamp lists 1 values for 2 items" in uneven.rejected[0].reason
    order = decode_events(b'{"user_id": 1, "item_id": [1, 2], "value": 30}', 1, ReadSettings(), mapping)
    assert [event.value for event in order.messages] == [15, 15]


@pytest.mark.parametrize("name", ["behaviours.tsv", "behaviours-header.tsv"])
def test_list_cell_gives_one_event_per_item(name):
    column = {"item_id": "history", "timestamp": "time"}
    events = read_input_events(
        name, header=("id,user_id,time,history,impressions",), column=column, list_column={"history": " "}
    )
    assert [(event.user_id, event.item_id) for event in events] == [
        (user, item) for user in ("U71", "U72") for item in ("N501", "N502")
    ]


def test_uuids_are_read_as_text():
    assert read_input_events("uuid-ids.parquet")[0].item_id == "007dc000-0000-0000-0000-0000000000c8"


def test_compression_is_detected_from_content(tmp_path):
    (tmp_path / "1710366600.gz").write_bytes(gzip.compress((INPUTS_DIRECTORY / "array-indented.json").read_bytes()))
    (tmp_path / "log.bz2").write_bytes(bz2.compress((INPUTS_DIRECTORY / "ok.csv").read_bytes()))
    with zipfile.ZipFile(tmp_path / "days.zip", "w") as archive:
        for name in ("day1.csv", "day2.csv.zip"):
            archive.write(INPUTS_DIRECTORY / "mixed-folder" / name, name)
    assert [to_click_tuples(read_input_events(path)) for path in tmp_path.iterdir()] == [EXPECTED_CLICKS] * 3


def test_every_workbook_sheet_is_read(tmp_path, caplog):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Exported for the board"])
    for rows in (EXPECTED_CLICKS[:3], EXPECTED_CLICKS[3:]):
        sheet = workbook.create_sheet()
        for row in [("User ID", "Item ID", "Timestamp"), *(list(map(int, row)) for row in rows)]:
            sheet.append(row)
    workbook.save(tmp_path / "log.xlsx")
    assert to_click_tuples(read_input_events(tmp_path / "log.xlsx")) == EXPECTED_CLICKS
    assert "sheet 1" in caplog.text


def test_invalid_optional_field_is_dropped_and_counted():
    bad_rows = BadRowTracker()
    assert [event.dwell for event in read_input_events("dwell-neg.csv", bad_rows)] == [None, 12, None] * 2
    assert bad_rows.omitted.fields == {"dwell": 2}
    decoded = decode_events(
        b'{"user_id": 1, "item_id": 2, "dwell": -1, "value": "a lot", "context": 5}', 1, ReadSettings()
    )
    assert len(decoded.messages) == 1 and decoded.omitted.fields == {"dwell": 1, "value": 1, "context": 1}
    decoded = decode_items((INPUTS_DIRECTORY / "nested-item.json").read_bytes(), 1, 0, None)
    assert decoded.messages[0].fields == {"available": False} and decoded.omitted.fields == {"labels": 1}
    bad_rows = BadRowTracker()
    assert len(read_input_items("nested-catalogue.jsonl", bad_rows, item_column={"item_id": "parent_asin"})) == 3
    assert bad_rows.omitted.fields == {"images": 2, "details": 2}


def test_json_nan_is_read_as_missing(tmp_path):
    (tmp_path / "log").write_text(json.dumps({"user_id": float("nan"), "session_id": 1, "item_id": 2, "timestamp": 3}))
    assert to_click_tuples(read_input_events(tmp_path)) == [("1", "2", 3000)]


def test_unknown_fields_are_reported():
    decoded = decode_events((INPUTS_DIRECTORY / "camel-case-event.json").read_bytes(), 1, ReadSettings())
    assert decoded.omitted.fields == {"userId": 1, "eventType": 1}


def test_prices_are_normalised_to_numbers():
    assert [fields["price"] for fields in read_input_items("merchant-feed.tsv").values()] == ["39.00", "45.00", "95.00"]
    assert [fields["price"] for fields in read_input_items("price-one-na.csv").values()] == ["49.00", "19.00", "N/A"]
    sent_fields = {
        "price": "1.200,50 EUR",
        "was": "$1,300",
        "rrp": "1.400 €",
        "size": "EUR 42",
        "title": "$5",
        "note": "$5 off",
    }
    (update,) = decode_items(json.dumps({"item_id": "a"} | sent_fields).encode(), 1, 0, None).messages
    assert update.fields == sent_fields | {"price": "1200.50", "was": "1300", "rrp": "1400"}


def test_availability_spellings_are_parsed():
    assert [fields["available"] for fields in read_input_items("available-tf.csv").values()] == [True, False]
    assert [fields.get("available") for fields in read_input_items("available-empty.csv").values()] == [
        True,
        False,
        None,
    ]
    spellings = ["in_stock", "Out of stock", "https://schema.org/InStock", "maybe"]
    decoded = decode_items(
        json.dumps([{"item_id": 1, "available": spelling} for spelling in spellings]).encode(), 1, 0, None
    )
    assert [update.fields["available"] for update in decoded.messages] == [True, False, True]
    assert "'maybe'" in decoded.rejected[0].reason and "out_of_stock" in decoded.rejected[0].reason


def test_rows_of_same_item_are_merged(tmp_path, caplog):
    assert read_input_items("long-properties.csv") == {
        "501": {"categoryid": "40", "available": False, "790": "n1200.000"},
        "502": {"categoryid": "41", "available": True},
    }
    (tmp_path / "items.csv").write_text("item_id,title,size\na,Tee,S\na,Tee,M\n")
    assert read_input_items(tmp_path / "items.csv")["a"]["size"] == "M" and "'size' (1)" in caplog.text


def test_list_column_is_split_when_configured(caplog, tmp_path):
    assert read_input_items("pipe-lists.csv")["v1"]["genres"] == "Action|Comedy" and "--list-column" in caplog.text
    assert read_input_items("pipe-lists.csv", list_column={"genres": "|"})["v1"]["genres"] == ["Action", "Comedy"]
    (tmp_path / "items.csv").write_text("""item_id,tags\na,"['x y', 'z']"\n""")
    assert read_input_items(tmp_path / "items.csv", list_column={"tags": ","})["a"]["tags"] == ["x y", "z"]


def test_log_and_catalogue_map_ids_separately_and_reject_mistyped_columns():
    logs = [INPUTS_DIRECTORY / "log-movie-id.csv"]
    column = {"item_id": "movieId", "stars": "rating"}
    assert list(read_input_items("merchant-feed.tsv", logs=logs, column=column)) == ["m1", "m2", "m3"]
    assert list(read_input_items("merchant-feed.tsv", logs=logs, column=column, item_column={"item_id": "brand"})) == [
        "Fir"
    ]
    for mistyped in (
        {"column": column | {"title": "titel"}},
        {"column": column, "item_column": {"category": "prodct_type"}},
    ):
        with pytest.raises(UserError, match=r"no (titel|prodct_type) column"):
            read_input_items("merchant-feed.tsv", logs=logs, **mistyped)


@pytest.mark.parametrize("content", ["71\n72\n71\n", "name;User ID\nAnn;71\nBo;72\nCy;NULL\n", '[71, {"userId": 72}]'])
def test_user_file_formats_give_unique_ids(tmp_path, content):
    (tmp_path / "users.txt").write_text(content)
    assert read_users(tmp_path / "users.txt", ReadSettings()) == ["71", "72"]


def test_shopify_example_reads_product_export():
    items = read_input_items("shop-products.csv", should_resolve=True, **read_example_settings("shopify"))
    tee = items["elm-tee"]
    assert (tee["option1 value"], tee["price"], tee["tags"]) == (
        ["S", "M", "L"],
        ["19.00", "24.00"],
        ["summer", "cotton"],
    )
    assert [name for name, fields in items.items() if list_unavailability_causes(fields)] == ["elm-cap"]


def test_merchant_example_reads_feed():
    items = read_input_items("merchant-feed.tsv", should_resolve=True, **read_example_settings("merchant")).values()
    assert [(not list_unavailability_causes(fields), fields["category"]) for fields in items] == [
        (True, "Wear > Jackets"),
        (False, "Wear > Jackets"),
        (True, "Wear > Vests"),
    ]


def test_ga4_example_reads_json_and_parquet_identically(tmp_path):
    pq.write_table(pyarrow.json.read_json(INPUTS_DIRECTORY / "export-000000000000"), tmp_path / "export")
    bad_rows = BadRowTracker()
    events = read_input_events("export-000000000000", bad_rows, **read_example_settings("ga4"))
    assert events == read_input_events(tmp_path / "export", **read_example_settings("ga4"))
    assert sorted((event.session_id[:2], event.item_id) for event in events) == sorted(
        click[:2] for click in EXPECTED_CLICKS
    )
    assert bad_rows.rejected_count == 0


_ACTION = "unstruct_event_com_snowplowanalytics_snowplow_ecommerce_snowplow_ecommerce_action_1"
_LINES = [{"price": 10, "quantity": 2}, {"price": "5.5"}]


def make_order_lines(name):
    return [line | {name: item} for line, item in zip(_LINES, "ab", strict=True)]


ORDERS = {
    "segment": {"event": "Order Completed", "anonymousId": "s", "properties": {"products": make_order_lines("sku")}},
    "ga4": {"event_name": "purchase", "user_pseudo_id": "s", "items": make_order_lines("item_id")},
    "snowplow": {
        _ACTION: {"type": "transaction"},
        "domain_userid": "s",
        "contexts_com_snowplowanalytics_snowplow_ecommerce_product_1": make_order_lines("id"),
    },
}
NON_ITEM_EVENTS = {
    "segment": {"type": "page"},
    "ga4": {"event_name": "page_view"},
    "snowplow": {"event_name": "page_ping"},
}


@pytest.mark.parametrize("name", ORDERS)
def test_tracker_order_gives_one_purchase_per_line(name, tmp_path):
    record = json.dumps([ORDERS[name], NON_ITEM_EVENTS[name]]).encode()
    decoded = decode_events(record, 1, ReadSettings(), FieldMapping(ReadSettings(**read_example_settings(name))))
    purchases = [(event.session_id, event.item_id, event.type, event.value) for event in decoded.messages]
    assert purchases == [("s", "a", "purchase", 20), ("s", "b", "purchase", 5.5)]
    assert not decoded.rejected and not decoded.omitted.fields and sum(decoded.omitted.events.values()) == 1


def test_segment_example_reads_gzip_with_sku_only(tmp_path):
    rows = [
        {"event": "Product Viewed", "userId": user, "timestamp": time, "properties": {"sku": item}}
        for user, item, time in EXPECTED_CLICKS
    ]
    (tmp_path / "1710366600.a1.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    assert to_click_tuples(read_input_events(tmp_path, **read_example_settings("segment"))) == EXPECTED_CLICKS


@pytest.mark.parametrize(
    ("name", "file_name", "expected_refund"),
    [("ga4", "ga4-refund.jsonl", ("T-1", None, 39)), ("segment", "segment-cancelled.jsonl", ("1001", "USD", 149))],
)
def test_tracker_refund_has_its_order_and_value(name, file_name, expected_refund):
    purchase, *_, refund = read_input_events(file_name, **read_example_settings(name))
    assert (refund.type, refund.order_id, refund.currency, refund.value) == ("refund", *expected_refund)
    assert purchase.order_id == refund.order_id


def test_segment_refund_without_products_has_the_orders_total(tmp_path):
    row = {"event": "Order Refunded", "userId": "u", "timestamp": 1, "properties": {"order_id": 7, "total": 30}}
    (tmp_path / "refund.jsonl").write_text(json.dumps(row))
    (refund,) = read_input_events(tmp_path, **read_example_settings("segment"))
    assert (refund.type, refund.order_id, refund.value) == ("refund", "7", 30)


def test_snowplow_example_reads_mobile_sessions():
    events = read_input_events("snowplow-mobile.jsonl", **read_example_settings("snowplow"))
    assert (len(events), len({event.session_id for event in events})) == (6, 3)


def test_null_expression_does_not_fall_back_to_the_fields_own_column():
    events = read_input_events("null-expression.jsonl", column={"user_id": "customer.id || customer.email"})
    assert [event.user_id for event in events] == [None] * 6


def test_formatted_order_total_is_shared_among_its_items():
    events = read_input_events("order-total.jsonl", column={"item_id": "sku", "value": "total"})
    assert [event.value for event in events] == [10] * 6


def test_header_option_works_below_a_title():
    events = read_input_events("preamble-no-header.csv", header=("session_id,item_id,timestamp",))
    assert [event.item_id for event in events] == ["tent", "stove"] * 3


@pytest.mark.parametrize(("file_name", "cause"), [("encrypted.zip", "is encrypted"), ("deflate64.zip", "is deflate64")])
def test_unreadable_zip_names_the_cause(file_name, cause):
    with pytest.raises(UserError, match=cause):
        read_input_events(file_name)


def test_inspect_summarises_log_and_suggests_working_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        f"{'robot' if index % 3 == 0 else index},m{index % 4 + 1},{1710366600 + index},{'buy' if index < 9 else 'View'}"
        for index in range(90)
    ]
    Path("log.csv").write_text("\n".join(["Customer ID,Product ID,Event Time,action", *rows, "1,m1,soon,View"]))
    arguments = ["inspect", "log.csv", "--items", str(INPUTS_DIRECTORY / "merchant-feed.tsv")]
    text = CliRunner().invoke(cli, arguments, catch_exceptions=False).stdout
    for expected in ("90 events", "2024-03-13 21:50:00", "'robot' has 33%", "3 of 4 clicked", "1  timestamp …"):
        assert expected in text
    Path("swingstream.toml").write_text(text[text.index("# Suggested") :])
    inspection = json.loads(CliRunner().invoke(cli, [*arguments, "--json"], catch_exceptions=False).stdout)
    assert inspection["types"] == {"view": {"events": 81, "weight": 1}, "purchase": {"events": 9, "weight": 3}}
    assert inspection["catalogue"]["available"] == 2 and len(inspection["warnings"]) == 1
    assert {path.name for path in tmp_path.iterdir()} == {"log.csv", "swingstream.toml"}
