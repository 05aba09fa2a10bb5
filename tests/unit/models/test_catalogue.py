from itertools import permutations

import pytest

from swingstream.models.catalogue.conditions import Conditions
from swingstream.models.catalogue.entry import MAX_ATTRIBUTES, ItemAttributes, ItemUpdate, merge_update
from swingstream.models.catalogue.tokenizer import compute_title_terms, parse_search_text, tokenize_text
from swingstream.models.core.hashing import hash_item_id, term_key
from swingstream.models.errors import UserError
from swingstream.models.store.offline_catalogue import OfflineCatalogue


def test_updates_merge_by_field_in_any_order():
    updates = [
        ([1], {"title": "old", "price": 5, "colour": "red"}),
        ([3], {"title": "new"}),
        ([2], {"title": "late", "colour": None}),
    ]
    for order in permutations(updates * 2, 6):
        versioned_fields = {}
        for version, fields in order:
            versioned_fields = merge_update(versioned_fields, version, fields)
        assert ItemAttributes(versioned_fields).fields == {"title": "new", "price": 5}


def test_offline_catalogue_copies_advance_independently():
    original = OfflineCatalogue(
        [ItemUpdate("a", [9], {"colour": "blue"}), ItemUpdate("a", [5], {"colour": "red", "size": 1})]
    )
    advanced, item = original.copy_for_replay(), hash_item_id("a")
    assert not len(advanced.advance_to(9)[0])
    items, terms = advanced.advance_to(10)
    assert (items.tolist(), terms) == ([item], {term_key("colour", "red"), term_key("colour", "blue")})
    for catalogue, colour, other in ((original, "red", "blue"), (advanced, "blue", "red")):
        assert catalogue.item_attributes[item].fields == {"colour": colour, "size": 1}
        assert [catalogue.get_posting_list(term_key("colour", value)).tolist() for value in (colour, other)] == [
            [item],
            [],
        ]


def test_attribute_limit_keeps_newest_attributes_and_availability():
    updates = [([day], {f"price {day}-{index}": index for index in range(MAX_ATTRIBUTES // 2)}) for day in (1, 2, 3)]
    for order in permutations([([0], {"available": False}), *updates]):
        versioned_fields = {}
        for version, fields in order:
            versioned_fields = merge_update(versioned_fields, version, fields)
        assert ItemAttributes(versioned_fields).fields == {"available": False} | updates[1][1] | updates[2][1]


@pytest.mark.parametrize(
    ("title", "query", "should_match"),
    [
        ("WHITE HANGING HEART T-LIGHT", "heart", True),
        ("HEARTS WRAPPING TAPE", "art", False),
        ("Café crème", "CAFE", True),
        ("POPPY'S PLAYHOUSE", "poppy’s", True),
        ("Straße", "STRASSE", True),
        ("ＵＳＢ线", "usb", True),
        ("夏季红色连衣裙女", "连衣裙", True),
        ("夏季红色连衣裙女", "裙", True),
        ("蓝色牛仔裤", "红色", False),
        ("ガラスのコップ", "コップ", True),
        ("Красное платье", "ПЛАТЬЕ", True),
        ("हिन्दी किताब", "किताब", True),
        ("हिन्दी किताब", "क", False),
    ],
)
def test_query_matches_title_on_shared_token(title, query, should_match):
    assert bool(compute_title_terms(title) & set(parse_search_text(query).words)) == should_match


def test_tokenizer_normalises_deduplicates_and_splits_cjk_into_bigrams():
    assert tokenize_text("Café 连衣裙, café!") == ["cafe", "连衣", "衣裙"]


@pytest.mark.parametrize(
    ("conditions", "should_match"),
    [
        ({"category": "shoes", "price": {"lte": 50}}, True),
        ({"price": {"gt": 10, "lt": 49.9}}, False),
        ({"price": 49.9}, True),
        ({"sizes": 42}, True),
        ({"sizes": ["40", "41"]}, True),
        ({"category": {"not_in": ["shoes"]}}, False),
        ({"brand": {"ne": "x"}}, True),
        ({"weight": {"gte": 0}}, False),
        ({"code": "7"}, False),
        ({"sizes": {"all": [41, 42]}}, True),
        ({"sizes": {"all": [41, 43]}}, False),
        ({"sold": {"gte": "2021-01-29", "lte": "2021-01-29"}, "epoch": {"gt": "2021-01-29T06:59"}}, True),
        ({"sold": {"gt": "2021-01-29"}}, False),
        ({"sold": {"gte": "now-1h", "lt": "now"}}, True),
        ({"epoch": {"gte": "now - 59m"}}, False),
        ({"compact": {"gte": "2021-01-29", "lt": "now"}}, True),
        ({"compact": {"lt": "2021-01-29"}}, False),
    ],
)
def test_conditions_match_item_attributes(conditions, should_match):
    fields = {"category": "shoes", "price": "49.90", "sizes": [41, 42], "code": "007"}
    fields |= {"sold": "2021-01-29T07:00Z", "epoch": 1611903600, "compact": 20210129}
    item_attributes = [ItemAttributes(merge_update({}, [0], fields))]
    matcher = Conditions.from_mapping(conditions).matcher
    assert matcher.match_items(
        lambda column: column.extract_values(item_attributes), 1, now=1611907200000
    ).tolist() == [[should_match]]


@pytest.mark.parametrize(
    "conditions", [{"price": {"below": 5}}, {"price": {"lte": "cheap"}}, {"a": [[1]]}, {"a": None}]
)
def test_invalid_condition_is_rejected(conditions):
    with pytest.raises(UserError, match="filter on"):
        Conditions.from_mapping(conditions)
