"""The compiled matcher and its item_table, compared with a pure Python reference on seeded random conditions."""

import operator
from random import Random

import numpy as np
import pytest
import torch

from swingstream.models.catalogue.attribute_columns import AttributeColumn
from swingstream.models.catalogue.conditions import Conditions
from swingstream.models.catalogue.entry import ItemAttributes, merge_update
from swingstream.models.catalogue.matcher import ConditionMatcher
from swingstream.models.catalogue.values import as_number, as_text, to_value_list
from swingstream.models.store.derived_cache import DerivedCache
from swingstream.models.store.item_table import ItemTable

VALUES = [0, -0.0, 1, 1.0, -1, "1", "1.0", "01", 2.5, "2.50", "red", "", True, 2**53 + 1, 10**400]
COMPARISONS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}


def make_item_attributes(fields, byte_count=0):
    return ItemAttributes(merge_update({}, [0], fields), byte_count=byte_count)


def evaluate_condition(attribute, operation, operand):
    values = to_value_list(attribute)
    numbers = [number for number in map(as_number, values) if number is not None]
    if operation in COMPARISONS:
        return any(COMPARISONS[operation](number, operand) for number in numbers)
    matches = [
        as_text(expected) in map(as_text, values) or (type(expected) in (int, float) and expected in numbers)
        for expected in operand
    ]
    return {"in": any(matches), "not_in": not any(matches), "all": all(matches)}[operation]


@pytest.mark.parametrize("flush_denormal", [True, False])
def test_matcher_equals_reference_implementation(flush_denormal):
    torch.set_flush_denormal(flush_denormal)
    rng = Random(0)

    def make_condition():
        operation = rng.choice(["in", "not_in", "all", *COMPARISONS])
        return {operation: rng.choice([0, 1, 2.5]) if operation in COMPARISONS else rng.sample(VALUES, 2)}

    def make_attribute():
        return rng.choice([None, rng.choice(VALUES), rng.sample(VALUES, 6)])

    items = [make_item_attributes({name: make_attribute() for name in "abc"}) for _ in range(60)]
    filters = [{name: make_condition() for name in rng.sample("abc", rng.randint(1, 2))} for _ in range(150)]
    matcher = ConditionMatcher([Conditions.from_mapping(conditions).clauses for conditions in filters])
    expected = [
        [
            all(
                evaluate_condition(item.fields.get(name), *next(iter(condition.items())))
                for name, condition in where.items()
            )
            for where in filters
        ]
        for item in items
    ]
    assert matcher.match_items(lambda column: column.extract_values(items), len(items), 0).tolist() == expected
    assert 0.1 < np.mean(expected) < 0.9


def test_cached_attributes_and_derived_values_stay_current_and_within_budgets():
    rng, item_table = np.random.default_rng(0), ItemTable.from_megabytes(1)
    columns, prices = DerivedCache(item_table, 20_000), np.zeros(300)
    for _ in range(300):
        item_table.limit_memory()
        assert sum(attributes.byte_count for attributes in item_table.attributes if attributes) <= 1 << 19
        changed_items = rng.integers(1, 300, 5)
        prices[changed_items] += 1
        item_table.invalidate_items(changed_items)
        items = rng.integers(1, 300, 20)
        item_indices = item_table.assign_indices(items)
        missing = np.unique(item_indices[~item_table.has_attributes[item_indices]])
        item_table.put_attributes(
            missing, [make_item_attributes({"price": prices[item]}, 5000) for item in item_table.item_ids[missing]]
        )
        read_prices = lambda indices: AttributeColumn("number", "price").extract_values(item_table.attributes[indices])  # noqa: E731
        assert (
            columns.read_values(rng.integers(6), np.float64, item_indices, read_prices).values == prices[items]
        ).all()
        assert columns._byte_count <= 20_000
    assert item_table.attribute_generation > 10
