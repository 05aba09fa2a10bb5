import gzip
import json
import os
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from swingstream.batch.readers.bad_rows import BadRowTracker
from swingstream.batch.readers.events import read_events, read_impressions
from swingstream.batch.readers.items import read_items
from swingstream.models.errors import UserError
from swingstream.streams.config import ReadSettings
from swingstream.streams.schema.decode import decode_events
from swingstream.streams.schema.event import EVENT_FIELDS, Event
from swingstream.streams.schema.field_mapping import FieldMapping
from swingstream.streams.schema.tables import to_events

CLEAN_CSV = 'user_id,item_id,timestamp,shop\n007,NA,1611903660,a\nu2,"A/V, 商品",1611903661,b\n'
EVENTS = [
    Event("NA", 1611903660000, "007", context={"shop": "a"}),
    Event("A/V, 商品", 1611903661000, "u2", context={"shop": "b"}),
]
FILE_VARIANTS = {
    "clean.csv": CLEAN_CSV.encode(),
    "semicolons.csv": CLEAN_CSV.replace(",", ";").replace("; ", ", ").encode(),
    "tabs.tsv": CLEAN_CSV.replace(",", "\t").replace("\t ", ", ").encode(),
    "bom-and-crlf.csv": CLEAN_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "header-case.csv": CLEAN_CSV.replace("user_id,item_id,timestamp", "User ID,ItemId,TIMESTAMP ").encode(),
    "empty-rows.csv": CLEAN_CSV.replace(",a\n", ",a\n\n,,,\n  \n").encode() + b"\n\n",
    "title.csv": b"Clicks by item_id\nExported today,,,\n\n" + CLEAN_CSV.encode(),
    "spaced.csv": b"user_id, item_id, timestamp, shop\n007, NA, 1611903660, a\n"
    + 'u2,"A/V, 商品", 1611903661, b'.encode(),
    "no-last-newline.CSV": CLEAN_CSV.strip().encode(),
    "zipped.csv.gz": gzip.compress(CLEAN_CSV.encode()),
    "lines.jsonl": b'\xef\xbb\xbf{"user_id":"007","item_id":"NA","timestamp":1611903660,"shop":"a"}\r\n\r\n'
    + '[{"user_id":"u2","item_id":"A/V, 商品","timestamp":"2021-01-29T07:01:01Z","context":{"shop":"b"}}]'.encode(),
}


def read_log(path, bad_rows=None, **settings):
    return [
        event for table in read_events(path, ReadSettings(**settings), bad_rows=bad_rows) for event in to_events(table)
    ]


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="log.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_give_same_events_as_clean_csv(write_file, name):
    bad_rows = BadRowTracker()
    assert read_log(write_file(FILE_VARIANTS[name], name), bad_rows) == EVENTS and bad_rows.rejected_count == 0


def test_non_utf8_file_requires_encoding_option(write_file):
    path = write_file(CLEAN_CSV.encode("utf-16"))
    with pytest.raises(UserError, match="--encoding"):
        read_log(path)
    assert read_log(path, encoding="utf-16") == EVENTS


def test_directories_and_globs_skip_hidden_and_marker_files(write_file, tmp_path):
    for name in ("a.csv", "b.csv", "_SUCCESS", ".hidden.csv"):
        write_file(CLEAN_CSV, name)
    assert read_log(tmp_path) == read_log(tmp_path / "[ab].csv") == EVENTS * 2


@pytest.mark.parametrize(
    ("timestamp", "offset_ms"),
    [
        (1611903660, 0),
        (1611903660.123, 123),
        (1611903660.001, 1),
        (1611903660123, 123),
        (1611903660123999, 123),
        (1611903660123456789, 123),
        ("1611903660123", 123),
        ("2021-01-29T07:01:00", 0),
        ("2021-01-29 07:01:00.123Z", 123),
        ("2021-01-29T09:01:00+02:00", 0),
        ("29-01-2021 07:01", 0),
        ("1/29/2021 7:01 AM", 0),
        ("29.01.2021 07:01:00", 0),
        ("2021/01/29 07:01", 0),
        (202101290701, 0),
        ("20210129070100", 0),
        ("20210129", -(7 * 60 + 1) * 60_000),
        ("Fri Jan 29 2021 15:01:00 GMT+0800", 0),
        ("Fri Jan 29 2021 02:01:00 GMT-0500 (Eastern Standard Time)", 0),
        ("Fri Jan 29 07:01:00 +0000 2021", 0),
        ("2021-01-29 15:01:00 UTC+8", 0),
        ("2021-01-29 12:31 GMT+05:30", 0),
        ("2021-01-29 08:01:00.123456789 +0100 CET m=+0.004", 123),
        ("2021-01-29 10:01:00 +0300 +03", 0),
        ("2021-01-29T08:01+01:00[Europe/Paris]", 0),
        ("2021-01-29T07:01:00Z[UTC]", 0),
        ("2021-01-29 07:01:00 UTC", 0),
        ("Fri, 29 Jan 2021 08:01:00 +0100", 0),
    ],
)
def test_timestamp_parses_identically_in_every_log_format_and_record(write_file, tmp_path, timestamp, offset_ms):
    record = {"user_id": "u", "item_id": "i", "timestamp": timestamp}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "log.parquet")
    paths = (
        write_file(f'user_id,item_id,timestamp\nu,i,"{timestamp}"\n'),
        write_file(json.dumps(record), "log.jsonl"),
        tmp_path / "log.parquet",
    )
    event_lists = [*map(read_log, paths), decode_events(json.dumps(record).encode(), 0, ReadSettings()).messages]
    assert event_lists == [[Event("i", 1611903660000 + offset_ms, "u")]] * 4


def test_date_order_is_inferred_from_column_or_set_by_option(write_file):
    ambiguous_csv = "user_id,item_id,timestamp\nu,i,01-02-2021 00:00\n"
    with pytest.raises(UserError, match="--date-order day-first"):
        read_log(write_file(ambiguous_csv))
    february, january = (int(datetime(2021, *date, tzinfo=UTC).timestamp() * 1000) for date in ((2, 1), (1, 2)))
    assert read_log(write_file(ambiguous_csv), date_order="month-first")[0].timestamp == january
    assert read_log(write_file(ambiguous_csv + "u,i,13-02-2021 00:00\n"))[0].timestamp == february
    with pytest.raises(UserError, match="both day-first and month-first"):
        read_log(write_file(ambiguous_csv + "u,i,13-02-2021\nu,i,02-13-2021\n"))


def test_typed_parquet_columns_are_converted(tmp_path):
    columns = {
        "user_id": [17850.0, float("nan")],
        "session_id": pa.array([2**63 + 1, 5], pa.uint64()),
        "item_id": pa.array(["a", "b"]).dictionary_encode(),
        "timestamp": pa.array([1611903660123456] * 2, pa.timestamp("us", "Asia/Tokyo")),
    }
    pq.write_table(pa.table(columns), tmp_path / "log.parquet")
    assert read_log(tmp_path / "log.parquet") == [
        Event("a", 1611903660123, "17850", str(2**63 + 1)),
        Event("b", 1611903660123, None, "5"),
    ]


def test_bad_rows_are_counted_and_reported_with_line_number(write_file):
    rows = [
        "title",
        "user_id,item_id,timestamp",
        'u,"two\nlines",1',
        "",
        "u,,2",
        "u,i",
        "u,i,soon",
        ",i,3",
        "u,i,2099-01-01",
        "u,last,4",
    ]
    bad_rows = BadRowTracker()
    assert [event.item_id for event in read_log(write_file("\n".join(rows)), bad_rows)] == ["two\nlines", "last"]
    examples_by_line = {int(example.split("line ")[1].split(":")[0]): example for example in bad_rows.examples}
    expected = {6: "item_id", 7: "2 cells", 8: "'soon'", 9: "user_id or a session_id", 10: "a day ahead"}
    assert bad_rows.rejected_count == 5 and all(reason in examples_by_line[line] for line, reason in expected.items())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "--column item_id=NAME"),
        ("item_id,timestamp\n1,2\n", "no user_id or session_id column"),
        ("user_id,item_id,InvoiceDate\n1,2,3\n", "--column timestamp=InvoiceDate"),
        ("user_id,item_id,timestamp\n1,2,44225.29\n", "a spreadsheet's day number"),
        ("user_id,item_id,timestamp\n1,2,never\n", "No row could be used"),
    ],
)
def test_unusable_log_error_names_remedy(write_file, content, message):
    with pytest.raises(UserError, match=message):
        read_log(write_file(content))


@pytest.mark.parametrize("content", ["user_id,item_id,timestamp", "user_id,item_id,timestamp\n\n"])
def test_empty_log_has_no_events(write_file, content):
    assert read_log(write_file(content)) == []


def test_file_of_zero_bytes_is_an_error(write_file):
    with pytest.raises(UserError, match="is empty"):
        read_log(write_file(""))


def test_rows_without_timestamps_keep_file_order(write_file):
    first, second = read_log(write_file("user_id,item_id\nu,b\nu,a\n"))
    assert second.timestamp == first.timestamp + 1


def test_catalogue_rows_become_item_updates(write_file):
    path = write_file("SKU;Title;Price;Available\n007;Tent;12.5;FALSE\n8;Mat;;yes\n;no id;1;\n")
    bad_rows = BadRowTracker()
    updates = read_items(path, ReadSettings(column={"item_id": "sku"}), bad_rows)
    assert [(update.external_id, update.fields) for update in updates] == [
        ("007", {"title": "Tent", "price": "12.5", "available": False}),
        ("8", {"title": "Mat", "available": True}),
    ]
    assert "line 4" in bad_rows.examples[0]


@pytest.mark.parametrize(
    ("delimiter", "cell", "expected"),
    [
        (",", "$1,200.5", "1200.5"),
        (",", "1,200", "1200"),
        (";", "1,200", "1.200"),
        (";", "1\xa0200,5 €", "1200.5"),
        (";", "1.200,5", "1200.5"),
        (",", "１２．５", "12.5"),
        (",", "S,M", "S,M"),
    ],
)
def test_spreadsheet_number_formats_are_normalised(write_file, delimiter, cell, expected):
    path = write_file(delimiter.join(["item_id", "title", f'PRICE\n"{cell}"', f'"{cell}"', f'"{cell}"']))
    assert [(update.external_id, update.fields) for update in read_items(path, ReadSettings())] == [
        (cell, {"title": cell, "price": expected})
    ]


def test_catalogue_version_is_file_modification_time(write_file):
    path = write_file("item_id,available\na,true\n")
    os.utime(path, (1_600_000_000, 1_600_000_000))
    assert read_items(path, ReadSettings())[0].version[0] == 1_600_000_000_000


def test_impressions_require_click_column(write_file):
    with pytest.raises(UserError, match="no click column"):
        list(read_impressions(write_file(CLEAN_CSV), ReadSettings()))


def test_public_logs_are_read_in_original_format(data):
    globo = read_log(
        data / "as-published/globo.csv", column={"item_id": "click_article_id", "timestamp": "click_timestamp"}
    )
    assert (globo[0].item_id, globo[0].timestamp, globo[2].user_id) == ("157541", 1506826828020, "1")
    columns = {"item_id": "StockCode", "user_id": "CustomerID", "session_id": "InvoiceNo", "timestamp": "InvoiceDate"}
    retail = read_log(data / "as-published/online-retail.csv", column=columns)
    assert (retail[0].item_id, retail[0].timestamp, retail[0].quantity) == ("85123A", 1291191960000, 6)
    for events, name in ((globo, "globo"), (retail, "online-retail")):
        assert len(events) == len((data / f"as-published/{name}.csv").read_text().splitlines()) - 1


@pytest.mark.parametrize("negative", [-1, "\N{MINUS SIGN}1", "(1)", "1-"])
def test_negative_quantity_is_a_return_in_every_file_format(tmp_path, negative):
    rows = [("purchase", negative, "usd "), ("cart", -1, ""), ("purchase", 2, "EUR")]
    (tmp_path / "log.csv").write_text(
        "item_id,user_id,Order ID,type,Quantity,Currency\n" + "".join("a,u,7,{},{},{}\n".format(*row) for row in rows)
    )
    records = [
        {"item_id": "a", "user_id": "u", "order_id": 7, "type": name, "quantity": quantity, "currency": code, "x": []}
        for name, quantity, code in rows
    ]
    (tmp_path / "log.json").write_text(json.dumps(records))
    for name in ("log.csv", "log.json"):
        fields = [(event.type, event.currency, event.order_id) for event in read_log(tmp_path / name)]
        assert fields == [("return", "USD", "7"), ("cart", None, "7"), ("purchase", "EUR", "7")]


def test_event_type_ignores_case_and_surrounding_spaces(tmp_path):
    spellings = {"Impression": "impression", " CART ": "cart", " ": "click"}
    (tmp_path / "log.csv").write_text("item_id,user_id,type\n" + "".join(f"a,u,{spelling}\n" for spelling in spellings))
    (table,) = read_events(tmp_path / "log.csv", ReadSettings())
    record = json.dumps([{"item_id": "a", "user_id": "u", "type": spelling} for spelling in spellings]).encode()
    decoded_types = [event.type for event in decode_events(record, 0, ReadSettings()).messages]
    assert table["type"].to_pylist() == decoded_types == list(spellings.values())


def test_column_and_record_validation_agree_on_every_field(tmp_path):
    edge_case_values = [
        "",
        " ",
        "a",
        "7",
        "-1",
        "1.5",
        "1e400",
        "ß" * 1000,
        "x" * 1025,
        "2099-01-01",
        "2021-01-29",
        "1611903616",
    ]
    for field in EVENT_FIELDS.keys() - {"context"}:
        records = [
            {"item_id": "i", "user_id": "u", "timestamp": "1611903660", field: value} for value in edge_case_values
        ]
        records = [record for record in records if record["timestamp"]]  # only Kafka has a fallback time
        pq.write_table(pa.Table.from_pylist(records), tmp_path / "log.parquet")
        decoded_events = decode_events(
            json.dumps(records).encode(), 0, ReadSettings(), FieldMapping(ReadSettings())
        ).messages
        assert sorted(read_log(tmp_path / "log.parquet"), key=repr) == sorted(decoded_events, key=repr), field
