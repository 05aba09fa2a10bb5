"""What the attributes of shop systems' feeds mean. The files in tests/inputs are synthetic."""

import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swingstream.batch.readers.items import read_items
from swingstream.models.catalogue.entry import ItemAttributes, merge_update
from swingstream.models.catalogue.values import as_number, as_time
from swingstream.models.errors import UserError
from swingstream.streams.config import ReadSettings
from swingstream.streams.schema.amounts import strip_currency
from swingstream.streams.schema.decode import decode_items

INPUTS_DIRECTORY = Path(__file__).parents[2] / "inputs"
SHOPIFY = tomllib.loads((Path(__file__).parents[3] / "examples/shopify.toml").read_text())


def merge_updates(updates):
    merged = {}
    for external_id, version, fields in updates:
        merged[external_id] = merge_update(merged.get(external_id, {}), version, fields)
    return {external_id: ItemAttributes(fields) for external_id, fields in merged.items()}


def read_feed(name, logs=(), **settings):
    return merge_updates(read_items(INPUTS_DIRECTORY / name, ReadSettings(**settings), logs=logs))


def post_items(*items):
    return decode_items(json.dumps([{"item_id": "a"} | item for item in items]).encode(), 1, 0, None)


@pytest.mark.parametrize(
    ("name", "settings", "expected_available", "expected_unavailable"),
    [
        ("availability-column.csv", {}, "tent lamp", "stove"),
        ("stock-status.json", {}, "kettle tray", "teapot"),
        ("publication-status.csv", {}, "tent", "stove lamp mat"),
        ("quantity-zero.csv", {}, "tent lamp mat", "stove"),
        ("woocommerce-products.csv", {}, "101 110 111 112", "102 103 104 105"),
        ("magento-products.csv", {}, "RUG-1 THROW", "VASE-1 CLOCK-1 THROW-R THROW-B"),
        ("shopify-current.csv", SHOPIFY, "fleece-vest", "trail-cap"),
        ("shopify-sold-out.csv", SHOPIFY, "rain-jacket belt gift-card", "sun-hat"),
        ("shopify-sold-out.csv", {"item_column": {"item_id": "Variant SKU"}}, "RJ-M CB-1 GC-1", "RJ-S SH-S SH-M"),
        ("shopify-unlisted.csv", {}, "scarf", "sample"),
        ("merchant-feed.xml", {}, "tent", "stove"),
        ("total-row.csv", {}, "tent stove", ""),
    ],
)
def test_feed_gives_ids_and_availability(name, settings, expected_available, expected_unavailable):
    expected = dict.fromkeys(expected_available.split(), True) | dict.fromkeys(expected_unavailable.split(), False)
    assert {item_id: item.is_available for item_id, item in read_feed(name, **settings).items()} == expected


@pytest.mark.parametrize(
    ("updates", "expected"),
    [
        ([{"stock": 0}, {"stock": 3}], True),
        ([{"stock": 3, "status": "draft"}, {"stock": 4}], False),
        ([{"stock": 0, "available": True}], True),
        ([{"available": True}, {"inStock": False}], False),
        ([{"available": False}, {"stock": 9}], False),
        ([{"qty": 0, "is_in_stock": 1}], True),
        ([{"inventory_quantity": 0, "inventory_management": None}], True),
        ([{"sold_out": True}], False),
        ([{"availability": "https://schema.org/OutOfStock"}], False),
        ([{"published": "2020-01-01", "status": "used"}], True),
    ],
)
def test_availability_follows_partial_updates_in_any_order(updates, expected):
    messages = post_items(*updates).messages
    assert [merge_updates(order)["a"].is_available for order in (messages, messages[::-1])] == [expected] * 2


def test_unknown_stock_status_stops_a_file_until_it_is_mapped(tmp_path):
    (tmp_path / "feed.csv").write_text("id,Availability\na,in stock\nb,ausverkauft\n")
    with pytest.raises(UserError, match=r"availability 'ausverkauft'.*--item-column"):
        read_feed(tmp_path / "feed.csv")
    items = read_feed(tmp_path / "feed.csv", item_column={"available": "Availability != 'ausverkauft'"})
    assert [item.is_available for item in items.values()] == [True, False]
    assert "ausverkauft" in post_items({"availability": "ausverkauft"}).omitted.ambiguities["availability"]


def test_woocommerce_variations_take_their_parents_attributes(tmp_path):
    items = read_feed("woocommerce-products.csv")
    mug, apron, variation = (items[item_id].fields for item_id in ("101", "110", "111"))
    assert (mug["title"], mug["price"], mug["category"]) == ("Enamel mug", "9", ["Kitchen > Cups", "Gifts"])
    assert (apron["price"], variation["item_group_id"], variation["category"]) == ("24", "110", ["Kitchen > Textiles"])
    text = (INPUTS_DIRECTORY / "woocommerce-products.csv").read_text()
    (tmp_path / "draft.csv").write_text(
        text.replace('"Linen apron",1', '"Linen apron",-1').replace(",APR,S", ",id:110,S")
    )
    assert [item_id for item_id, item in read_feed(tmp_path / "draft.csv").items() if item.is_available] == ["101"]


def test_magento_variants_are_grouped_and_store_views_ignored():
    items = read_feed("magento-products.csv")
    assert items["RUG-1"].title == "Wool rug" and as_number(items["THROW"].fields["price"]) == 35
    assert items["THROW-R"].fields["item_group_id"] == items["THROW-B"].fields["item_group_id"] == "THROW"


def test_log_of_skus_names_the_column_and_variants_inherit_their_product():
    logs = [INPUTS_DIRECTORY / "shopify-sku-clicks.csv"]
    with pytest.raises(UserError, match="item_id=Variant SKU"):
        read_feed("shopify-sold-out.csv", logs)
    fields = read_feed("shopify-sold-out.csv", logs, item_column={"item_id": "Variant SKU"})["RJ-M"].fields
    assert (fields["title"], fields["item_group_id"], fields["option1 value"]) == ("Rain jacket", "rain-jacket", "M")


def test_merchant_feed_has_same_names_in_xml_and_with_spaces():
    tent, glove = read_feed("merchant-feed.xml")["tent"].fields, read_feed("merchant-spaced.tsv")["glove-s"].fields
    assert (tent["price"], tent["category"], tent["title"]) == ("149.00", "Camping > Tents", "Ridge tent")
    assert (glove["item_group_id"], glove["sale_price"]) == ("glove", "24.00")
    assert glove["image_link"] == glove["image_url"] == "https://shop.example/glove.jpg"


def test_translations_and_total_row_are_noted(caplog):
    read_feed("translations.csv")
    read_feed("total-row.csv")
    assert all(text in caplog.text for text in ("differ in lang", "--variant-field sku", "last row, 'Total'"))


def test_catalogue_reads_the_dates_that_a_log_does(tmp_path, caplog):
    march_14 = as_time("2026-03-14")
    days = {item.published // 86_400_000 * 86_400_000 for item in read_feed("catalogue-dates.csv").values()}
    assert days == {march_14}
    texts = ["14. März 2026", "14 de marzo de 2026", "2026年3月14日", "14 марта 2026 г.", "14/03/26"]
    assert {as_time(post_items({"release_date": text}).messages[0].fields["release_date"]) for text in texts} == {
        march_14
    }
    (tmp_path / "feed.csv").write_text("id,published\na,01/02/2026\nb,soon\n")
    with pytest.raises(UserError, match=r"published '01/02/2026'.*--date-order"):
        read_feed(tmp_path / "feed.csv")
    (tmp_path / "feed.csv").write_text("id,published\na,01/02/2026\nb,soon\nc,13/02/2026\n")
    assert read_feed(tmp_path / "feed.csv")["a"].fields["published"] == "2026-02-01" and "'soon'" in caplog.text


@pytest.mark.parametrize(
    ("name", "expected_prices"),
    [
        ("prices-dot-thousands.csv", [150000, 1299, 2199]),
        ("prices-regional.csv", [1299, 129999, 150000, 1299.9, 1299, 499, 12990]),
    ],
)
def test_regional_prices_are_numbers(name, expected_prices):
    assert [as_number(item.fields["price"]) for item in read_feed(name).values()] == expected_prices


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("$0.125", "price", "0.125"),
        ("1.250 KWD", "price", "1.250"),
        ("1.299", "price", "1.299"),
        ("1.299,90", "price", "1299.90"),
        ("1\u202f299,90\xa0€", "was", "1299.90"),
        ("-€5", "price", "-5"),
        ("R 1 299", "price", "1299"),
        ("1 299 руб.", "price", "1299"),
        ("12 Ft", "length", "12 Ft"),
        ("5 kg", "value", "5 kg"),
        ("$10 - $20", "price", "$10 - $20"),
    ],
)
def test_only_amounts_lose_their_currency(text, name, expected):
    assert strip_currency(text, name) == expected


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.integers(1, 10**9),
    st.sampled_from(
        [
            "en_US USD",
            "de_DE EUR",
            "fr_FR EUR",
            "de_CH CHF",
            "en_IN INR",
            "pt_BR BRL",
            "sv_SE SEK",
            "tr_TR TRY",
            "pl_PL PLN",
            "ru_RU RUB",
            "vi_VN VND",
            "ja_JP JPY",
            "es_CL CLP",
            "en_GB KWD",
        ]
    ),
)
def test_prices_that_cldr_formats_are_read_back(minor_units, market):
    from babel.numbers import format_currency, get_currency_precision

    locale, currency = market.split()
    amount = minor_units / 10 ** get_currency_precision(currency)
    assert as_number(strip_currency(format_currency(amount, currency, locale=locale), "price")) == amount


def test_sale_price_applies_only_in_its_period(tmp_path):
    (tmp_path / "feed.csv").write_text(
        "ID,Regular price,Sale price,Date sale price starts,Date sale price ends,sale_price_effective_date\n"
        "ended,10,5,,2024-01-31,\nfuture,10,5,2099-01-01,,\ncurrent,10,5,2024-01-01,2099-01-01,\n"
        "interval,10,5,,,2020-01-01T00:00-0800/2021-01-01T00:00-0800\n"
    )
    prices = {item_id: item.fields["price"] for item_id, item in read_feed(tmp_path / "feed.csv").items()}
    assert prices == {"ended": "10", "future": "10", "current": "5", "interval": "10"}


def test_variant_inherits_no_value_of_a_sibling(tmp_path):
    (tmp_path / "feed.csv").write_text(
        "Handle,Title,Variant SKU,Variant Price,Variant Compare At Price\nshirt,Shirt,S,49,59\nshirt,,M,52,\n"
    )
    variant = read_feed(tmp_path / "feed.csv", item_column={"item_id": "Variant SKU"})["M"]
    assert variant.title == "Shirt" and "variant compare at price" not in variant.fields


def test_date_with_an_impossible_offset_is_named():
    assert "+26" in post_items({"published": "14 March 2026 09:30 GMT+26"}).omitted.unparsed["published"]
