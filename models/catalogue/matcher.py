"""Evaluates conditions on many items, reading each attribute once regardless of how many conditions use it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ..core.hashing import ITEM_NAMESPACE, compute_term_keys, hash_texts
from ..core.hashmap import compute_table_size, probe_slot
from ..core.jit import Array, kernel
from ..core.ragged import compute_offsets, to_id_array
from .attribute_columns import ITEM_ID_COLUMN, AttributeColumn, ColumnReader
from .clauses import ITEM_ID_FIELD, AnchorCondition, Clause, Comparison, Disjunction, Existence


class ConditionMatcher:
    """Tests items against groups of conditions. An item matches a group if all its conditions hold."""

    def __init__(self, groups: Sequence[Sequence[Clause]]) -> None:
        simple_groups = [
            [clause for clause in group if not isinstance(clause, Disjunction | AnchorCondition)] for group in groups
        ]
        conditions = list(chain.from_iterable(simple_groups))
        self._group_offsets = compute_offsets(list(map(len, simple_groups)))
        self._expected_bits = to_id_array(isinstance(part, Comparison) or part.is_required for part in conditions)
        self._comparisons: dict[AttributeColumn, dict[int, Comparison | Existence]] = defaultdict(dict)
        operand_lists: dict[AttributeColumn, dict[int, list[Any]]] = defaultdict(dict)
        for index, condition in enumerate(conditions):
            if isinstance(condition, Comparison | Existence):
                self._comparisons[AttributeColumn(condition.kind, condition.name)][index] = condition
            elif condition.name == ITEM_ID_FIELD:
                operand_lists[ITEM_ID_COLUMN][index] = list(filter(None, condition.texts))
            else:
                operand_lists[AttributeColumn("term", condition.name)][index] = condition.texts
                if numbers := condition.numbers:
                    operand_lists[AttributeColumn("number", condition.name)][index] = list(set(numbers))
        self._operand_tables = {column: _index_operands(column, lists) for column, lists in operand_lists.items()}
        # The alternatives of all disjunctions are the groups of one nested matcher.
        disjunctions = [
            (group_index, clause.alternatives)
            for group_index, group in enumerate(groups)
            for clause in group
            if isinstance(clause, Disjunction)
        ]
        self._disjunction_groups = [group_index for group_index, _ in disjunctions]
        self._alternative_offsets = compute_offsets([len(alternatives) for _, alternatives in disjunctions])
        alternatives = [alternative for _, alternatives in disjunctions for alternative in alternatives]
        self._alternative_matcher = ConditionMatcher(alternatives) if alternatives else None

    def match_items(self, read_column: ColumnReader, item_count: int, now: int) -> Array:
        """Return a boolean [item, group] array of matches."""
        # Bit c of an item is set if any of its values meets condition c.
        bits = np.zeros((item_count, len(self._expected_bits) // 64 + 1), np.int64)
        for column in self._operand_tables.keys() | self._comparisons.keys():
            values, offsets = read_column(column)
            if table := self._operand_tables.get(column):
                _set_equality_bits(_to_keys(values), offsets, *table, bits)
            if comparisons := self._comparisons.get(column):
                intervals = np.array([comparison.compute_interval(now) for comparison in comparisons.values()])
                _set_interval_bits(values, offsets, intervals, to_id_array(comparisons), bits)
        matches = _match_groups(bits, self._expected_bits, self._group_offsets)
        if self._alternative_matcher:
            alternative_matches = self._alternative_matcher.match_items(read_column, item_count, now)
            disjunction_matches = np.logical_or.reduceat(alternative_matches, self._alternative_offsets[:-1], axis=1)
            for disjunction_index, group_index in enumerate(self._disjunction_groups):
                matches[:, group_index] &= disjunction_matches[:, disjunction_index]
        return matches


def _index_operands(column: AttributeColumn, lists: Mapping[int, list[Any]]) -> tuple[Array, Array, Array, Array]:
    """Return a hash table of the operands, given by condition index: see `_build_operand_table`."""
    operands = list(chain.from_iterable(lists.values()))
    if column == ITEM_ID_COLUMN:
        keys = hash_texts(operands, ITEM_NAMESPACE)
    else:
        keys = compute_term_keys(column.name, operands) if column.kind == "term" else _to_keys(np.array(operands))
    return *_build_operand_table(keys), to_id_array(lists).repeat(list(map(len, lists.values())))


def _to_keys(values: Array) -> Array:
    """Return hash table keys, which are never 0. Terms are keys already."""
    return values if values.dtype == np.int64 else _convert_numbers(values)


@kernel
def _convert_numbers(numbers: Array) -> Array:
    keys = numbers.copy().view(np.int64)
    for index, number in enumerate(numbers):
        # The low bits of an integral float are all 0, so its high bits are folded in. Only a NaN would give 0.
        keys[index] = ~(keys[index] ^ (keys[index] >> 32 & 0xFFFFFFFF)) if number else ~0
    return keys


@kernel
def _build_operand_table(operands: Array) -> tuple[Array, Array, Array]:
    """Return the table's keys, each slot's first operand index, and each operand's next equal one (-1 for none)."""
    table = np.zeros(compute_table_size(4 * len(operands)), np.int64)
    first_operands, next_operands = np.full(len(table), -1, np.int32), np.empty(len(operands), np.int32)
    for index, operand in enumerate(operands):
        slot = probe_slot(table, operand)
        table[slot], next_operands[index] = operand, first_operands[slot]
        first_operands[slot] = index
    return table, first_operands, next_operands


@kernel
def _set_equality_bits(
    keys: Array,
    offsets: Array,
    table: Array,
    first_operands: Array,
    next_operands: Array,
    conditions: Array,
    bits: Array,
) -> None:
    for item_index in range(len(bits)):
        for key_index in range(offsets[item_index], offsets[item_index + 1]):
            index = first_operands[probe_slot(table, keys[key_index])]
            while index >= 0:
                bits[item_index, conditions[index] >> 6] |= 1 << (conditions[index] & 63)
                index = next_operands[index]


@kernel
def _set_interval_bits(values: Array, offsets: Array, intervals: Array, conditions: Array, bits: Array) -> None:
    for item_index in range(len(bits)):
        for value_index in range(offsets[item_index], offsets[item_index + 1]):
            value = values[value_index]
            for index, condition in enumerate(conditions):
                is_inside = (intervals[index, 0] <= value) & (value <= intervals[index, 1])
                bits[item_index, condition >> 6] |= np.int64(is_inside) << (condition & 63)


@kernel
def _match_groups(bits: Array, expected_bits: Array, group_offsets: Array) -> Array:
    matches = np.ones((len(bits), len(group_offsets) - 1), np.bool_)
    for item_index in range(len(bits)):
        for group in range(len(group_offsets) - 1):
            for condition in range(group_offsets[group], group_offsets[group + 1]):
                if bits[item_index, condition >> 6] >> (condition & 63) & 1 != expected_bits[condition]:
                    matches[item_index, group] = False
                    break
    return matches
