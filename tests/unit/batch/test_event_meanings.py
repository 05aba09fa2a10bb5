"""What trackers' event names, placeholders, ratings and order lines mean, in files and in messages alike."""

import json
import logging
import tomllib
import zipfile
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from swingstream.app.cli.main import cli
from swingstream.batch.readers.events import read_events
from swingstream.models.errors import UserError
from swingstream.streams.config import ReadSettings
from swingstream.streams.schema.decode import decode_events
from swingstream.streams.schema.event import serialize_event
from swingstream.streams.schema.tables import to_events

INPUTS_DIRECTORY = Path(__file__).parents[2] / "inputs"
CLICK = {"item_id": "a", "session_id": "s", "timestamp": 1_700_000_000_000}


def read_log(name, **settings):
    return [
        event for table in read_events(INPUTS_DIRECTORY / name, ReadSettings(**settings)) for event in to_events(table)
    ]


def post_events(records, **settings):
    return decode_events(msgspec.json.encode(records), 1, ReadSettings(**settings)).messages


def run_command(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.parametrize("name", ["crawlers.csv", "ratings.csv", "negative-quantity.csv", "unknown-types.csv"])
def test_only_shoppers_interests_count(name):
    interests = [event.item_id for event in read_log(name) if ReadSettings().get_type_weight(event.type) > 0]
    assert interests == ["tent", "stove"] * 3


@pytest.mark.parametrize(
    ("expected_weight", "names"),
    [
        (1, "view_item,select_item,Product Viewed,product_view,list_click,add_to_wishlist,page_view,clickout"),
        (2, "add_to_cart,addToCart,ADD-TO-BASKET,Product Added,product_added_to_cart,begin_checkout"),
        (3, "Order Completed,checkout_completed,orders/paid,transaction,buy"),
        (0, "removeFromCart,Product Removed,product_removed_from_cart,view_item_list,Product List Viewed,list_view"),
        (-1, "Order Refunded,Order Cancelled,refunds/create,thumbs_down,notInterested,downvote"),
        (None, "view_cart,Cart Viewed,Product Removed from Wishlist,add_payment_info,checkout_step,trns_error"),
    ],
)
def test_standard_event_names_have_their_weights(expected_weight, names):
    for name in names.split(","):
        weights = [ReadSettings().get_type_weight(event.type) for event in post_events([CLICK | {"type": name}])]
        assert weights == ([] if expected_weight is None else [expected_weight]), name


def test_name_with_a_weight_of_its_own_is_kept():
    assert post_events([CLICK | {"type": "View_Cart"}], type_weight={"view_cart": 0.5})[0].type == "view_cart"


def test_order_export_keeps_guests_apart_and_skips_cancelled_orders(tmp_path):
    (tmp_path / "orders.csv").write_text(
        "order_number,user_id,item_id,status,user_agent\n"
        "1,0,a,completed,\n2,,b,completed,\n3,ann,c,cancelled,\n4,ann,d,completed,python-requests/2.31\n"
    )
    assert [(event.item_id, event.user_id, event.session_id) for event in read_log(tmp_path / "orders.csv")] == [
        ("a", None, "order:1"),
        ("b", None, "order:2"),
        ("d", "ann", None),
    ]


def test_shopify_order_export_has_valued_purchases(tmp_path):
    (tmp_path / "orders.csv").write_text(
        "Name,Financial Status,Created at,Lineitem quantity,Lineitem price,Lineitem sku\n"
        "#1,paid,2026-03-02 10:00:00 -0500,2,9.50,a\n#2,refunded,2026-03-02 11:00:00 -0500,1,5,b\n"
    )
    mapping = tomllib.loads((INPUTS_DIRECTORY.parents[1] / "examples/shopify-orders.toml").read_text())
    (event,) = read_log(tmp_path / "orders.csv", **mapping)
    assert (event.item_id, event.type, event.order_id, event.value) == ("a", "purchase", "#1", 19)


def test_placeholders_are_no_users_but_zero_alone_is_one():
    assert {event.user_id for event in read_log("placeholder-users.csv")} == {None}
    assert post_events([{"item_id": "a", "user_id": 0}])[0].user_id == "0"


@pytest.mark.parametrize(
    ("ratings", "expected_dislikes"), [([1, 1], []), ([0, 1], [0]), ([0, 2, 3, 5], [2]), ([4, 5, 10], [4])]
)
def test_scale_of_ratings_is_inferred_from_a_file(ratings, expected_dislikes, tmp_path):
    pq.write_table(pa.Table.from_pylist([CLICK | {"rating": rating} for rating in ratings]), tmp_path / "log")
    events = read_log(tmp_path / "log")
    assert [event.context["rating"] for event in events if event.type == "dislike"] == expected_dislikes


def test_unknown_scale_of_ratings_names_the_option(tmp_path):
    (tmp_path / "log.jsonl").write_text(json.dumps(CLICK | {"rating": 80}))
    with pytest.raises(UserError, match=r"rating goes up to 80.*--min-rating"):
        read_log(tmp_path / "log.jsonl")
    assert read_log(tmp_path / "log.jsonl", min_rating=90)[0].type == "dislike"


def test_order_lines_are_purchases():
    inspection = json.loads(run_command("inspect", INPUTS_DIRECTORY / "order-lines.csv", "--json"))
    assert inspection["types"] == {"purchase": {"events": 6, "weight": 3}}
    assert [event.value for event in read_log("order-lines.csv", **inspection["suggested"])] == [149, 78] * 3


@pytest.mark.parametrize(("clock_users", "is_cut"), [(500, False), (3, True)])
def test_inspect_and_swing_agree_on_the_window(clock_users, is_cut, tmp_path, caplog):
    arguments = INPUTS_DIRECTORY / "window-report.csv", "--clock-users", clock_users
    with caplog.at_level(logging.INFO):
        assert f"Wrote {2 if is_cut else 4} pairs" in run_command("swing", *arguments, "--out", tmp_path / "pairs")
    assert (
        ("6 events are older" in caplog.text) == ("50% of the events" in run_command("inspect", *arguments)) == is_cut
    )


def test_snowplow_columns_may_have_full_versions():
    mapping = tomllib.loads((INPUTS_DIRECTORY.parents[1] / "examples/snowplow.toml").read_text())
    events = read_log("snowplow-versioned-columns.jsonl", column=mapping["column"], event_type=mapping["event_type"])
    assert [(event.item_id, event.type) for event in events] == [("tent", "click"), ("stove", "click")] * 3


def test_damaged_record_or_archive_gives_no_traceback(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps([CLICK, CLICK | {"dwell": 7}], indent=1).replace(": 7", ": nan"))
    assert len(read_log(tmp_path / "log.json")) == 1
    content = (INPUTS_DIRECTORY / "clicks.csv.zip").read_bytes()
    with zipfile.ZipFile(tmp_path / "log.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log", content)
    content = (tmp_path / "log.zip").read_bytes()
    (tmp_path / "log.zip").write_bytes(content[:33] + b"\xff" * 4 + content[37:])
    with pytest.raises(UserError, match="can't be read"):
        read_log(tmp_path / "log.zip")


def test_truncated_emoji_loses_no_record(tmp_path):
    (tmp_path / "log.json").write_text((INPUTS_DIRECTORY / "lone-surrogate.json").read_text().replace("\n", ""))
    assert len(read_log("lone-surrogate.json")) == len(read_log(tmp_path / "log.json")) == 7


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "user_id": st.sampled_from([None, "0", "-1", "Guest", "u"]),
                "session_id": st.sampled_from([None, "s"]),
                "type": st.sampled_from([None, "click", "Order Completed", "rating", "view_cart", "other"]),
                "order_id": st.sampled_from([None, "o"]),
                "order_status": st.sampled_from([None, "paid", "wc-cancelled"]),
                "quantity": st.sampled_from([None, -2, 0, 3]),
                "price": st.sampled_from([None, "$1,200.50", "0"]),
                "rating": st.sampled_from([None, 0, 2, 5]),
                "user_agent": st.sampled_from([None, "okhttp/4.9", "Googlebot/2.1"]),
            }
        ),
        max_size=12,
    )
)
def test_columns_messages_and_replay_give_same_events(tmp_path_factory, rows):
    records = [CLICK | row | {"item_id": str(index)} for index, row in enumerate([{}, *rows])]
    path = tmp_path_factory.getbasetemp() / "meanings.parquet"
    pq.write_table(pa.table({name: [record.get(name) for record in records] for name in records[-1]}), path)
    file_events, expected_events = read_log(path, min_rating=3), post_events(records)
    replayed_events = post_events(list(map(serialize_event, file_events)), min_rating=10)
    for events in (file_events, replayed_events):
        assert [msgspec.structs.replace(event, context=None) for event in events] == expected_events
