"""Validation of request rules, cost limits and scenarios."""

import json

import pytest
from harness import parse_request

from swingstream.streams.config import Settings
from swingstream.streams.schema.requests import RequestParser
from swingstream.streams.schema.scenario import validate_scenario


@pytest.mark.parametrize(
    ("request_json", "message"),
    [
        ('{"pin": [{"position": 1}]}', "item_id is missing"),
        ('{"pin": [{"item_id": "a", "position": -1}]}', "position"),
        ('{"pin": [{"item_id": "a", "untill": "2030-01-01"}]}', "'untill' is none of"),
        ('{"pin": [{"item_id": "a", "from": "soon"}]}', "ISO 8601"),
        ('{"pin": [{"item_id": "a", "from": "2030-01-02", "until": "2030-01-01"}]}', "after until"),
        ('{"boost": [{"where": {"a": 1}, "by": 0}]}', "use a filter"),
        ('{"boost": [{"by": 2}]}', "where"),
        ('{"boost": [{"where": {"a": {"like": 1}}, "by": 2}]}', "'like' is none of"),
    ],
)
def test_invalid_rule_is_rejected(request_json, message):
    with pytest.raises(ValueError, match=message):
        parse_request(request_json.encode())


@pytest.mark.parametrize(
    ("request_fields", "message"),
    [
        ({"filter": {f"a{index}": 1 for index in range(33)}}, "name 33 attributes"),
        ({"boost": [{"where": {f"a{index}": 1}, "by": 2} for index in range(100)]}, "name 100 attributes"),
        ({"filter": {"a": {"in": [1] * 1500}}, "boost": [{"where": {"a": [1] * 501}, "by": 2}]}, "2,001 values"),
        ({"max_per": {"a" * 1025: 1}}, "longer than 1,024"),
        ({"context": {"a": [[]] * 10_000}}, "at most 10,000 arrays"),
    ],
)
def test_request_over_cost_limit_is_rejected(request_fields, message):
    with pytest.raises(ValueError, match=message):
        parse_request(json.dumps(request_fields).encode())


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("a/b", {}, "can't name a scenario"),
        ("s", {"fliter": {}}, "unknown field `fliter`"),
        ("s", {"user_id": "u"}, "belongs to one request"),
        ("s", {"arms": {"a": {"share": 0.5}, "b": {"share": 0.4}}}, "add up to 1, not 0.9"),
        ("s", {"arms": {"a": {}}}, "arm a needs a share"),
        ("s", {"arms": {"a": {"share": 1, "n": 0}}}, "arm a: .* >= 1"),
        ("s", {"arms": {"a|b": {"share": 1}}}, "can't name an arm"),
        ("s", {"arms": [1]}, "arms must be an object"),
        ("s", {"exclude": ["x" * 2000]}, "longer than"),
        ("s", {"control": "b", "arms": {"a": {"share": 1}, "b": {"share": 0}}}, "control must name an arm"),
        ("s", {"primary_metric": "profit"}, "primary_metric must be one of click_through"),
        ("s", {"filter": {"$and": {"brand": "Elm"}}}, "takes an array of filters"),
    ],
)
def test_invalid_scenario_is_rejected(name, body, message):
    with pytest.raises(ValueError, match=message):
        validate_scenario(name, body, RequestParser(Settings()))
