"""Conditions on an item's attributes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from hashlib import blake2b
from itertools import chain
from operator import attrgetter
from typing import Any

from ..core.hashing import term_key
from ..errors import UserError
from .clauses import (
    COMPARISONS,
    ITEM_ID_FIELD,
    AnchorCondition,
    AttributeClause,
    Clause,
    Comparison,
    Disjunction,
    Existence,
    MembershipCondition,
)
from .matcher import ConditionMatcher
from .values import AttributeValue, as_date, as_number, as_time, extend_to_end_of_day, parse_duration, to_value_list

AND_KEY, OR_KEY, ANCHOR_KEY = "$and", "$or", "anchor"
_OPERATORS = ("eq", "in", "all", "ne", "not_in", *COMPARISONS, "exists")
_RELATIVE_TIME_PATTERN = re.compile(r"now(?:\s*([+-])(.+))?")
_SCALAR_TYPES = frozenset([str, int, float, bool])
MAX_CONDITIONS = 1000
MAX_TERMS_PER_CONDITION = 100  # a longer value list is not selective enough for an index search
MAX_ANCHOR_VALUES = 20
MAX_CACHED_BINDINGS = 32


class Conditions:
    """A conjunction of conditions, such as `{"category": "shoes", "size": [41, 42], "price": {"lte": 50}}`.

    Any value of a list attribute may satisfy a condition.
    """

    def __init__(self, clauses: Sequence[Clause]) -> None:
        self.clauses = clauses
        self.attribute_clauses = list(_iter_attribute_clauses(clauses))  # including those within disjunctions
        self.is_relative = any(
            isinstance(clause, Comparison) and clause.is_relative for clause in self.attribute_clauses
        )
        self.anchor_names = [
            clause.anchor_name for clause in self.attribute_clauses if isinstance(clause, AnchorCondition)
        ]
        # Whether the result depends on the attributes alone, and so can be cached by them.
        self.is_cacheable = all(clause.name != ITEM_ID_FIELD for clause in self.attribute_clauses)
        self._bindings: dict[int, Conditions] = {}

    @staticmethod
    def from_mapping(conditions: Mapping[str, Any]) -> "Conditions":
        parsed = Conditions(_parse_filter(conditions))
        if (clause_count := len(parsed.attribute_clauses)) > MAX_CONDITIONS:
            raise UserError(f"a filter can have at most {MAX_CONDITIONS:,} conditions, not {clause_count:,}")
        return parsed

    def __and__(self, other: "Conditions") -> "Conditions":
        return Conditions([*self.clauses, *other.clauses])

    def bind_anchor(self, anchor_fields: Mapping[str, AttributeValue]) -> "Conditions":
        """Replace the anchor operands with the values in `anchor_fields`. Equal values share one result."""
        if not self.anchor_names:
            return self
        key = hash(repr([anchor_fields.get(name) for name in self.anchor_names]))
        if (bound := self._bindings.get(key)) is None:
            if len(self._bindings) >= MAX_CACHED_BINDINGS:
                self._bindings = {}
            bound = self._bindings[key] = Conditions(_bind_clauses(self.clauses, anchor_fields))
        return bound

    @cached_property
    def terms(self) -> list[int]:
        """The index terms whose posting lists contain matching items."""
        clauses = (
            clause
            for clause in self.attribute_clauses
            if isinstance(clause, MembershipCondition) and clause.is_required and clause.name != ITEM_ID_FIELD
        )
        return [term_key(clause.name, text) for clause in clauses for text in clause.texts[:MAX_TERMS_PER_CONDITION]]

    @cached_property
    def digest(self) -> bytes:
        """A hash that is equal for equal conditions."""
        return blake2b(repr(list(map(tuple, self.clauses))).encode(), digest_size=16).digest()

    @cached_property
    def matcher(self) -> ConditionMatcher:
        return ConditionMatcher([self.clauses])

    def find_empty_ranges(self, now: int) -> list[str]:
        """Return the names of the attributes whose lower bound exceeds their upper bound."""
        intervals: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
        for clause in self.clauses:
            if isinstance(clause, Comparison):
                intervals[clause.name, clause.kind].append(clause.compute_interval(now))
        return [
            name
            for (name, _), bounds in intervals.items()
            if max(low for low, _ in bounds) > min(high for _, high in bounds)
        ]


def iter_attribute_conditions(conditions: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the (attribute name, condition) pairs of a filter, including those of nested filters."""
    for name, condition in conditions.items():
        if name in (AND_KEY, OR_KEY):
            yield from chain.from_iterable(map(iter_attribute_conditions, _check_filter_list(name, condition)))
        else:
            yield name, condition


def _iter_attribute_clauses(clauses: Iterable[Clause]) -> Iterator[AttributeClause]:
    for clause in clauses:
        if isinstance(clause, Disjunction):
            yield from _iter_attribute_clauses(chain.from_iterable(clause.alternatives))
        else:
            yield clause


def _check_filter_list(name: str, filters: Any) -> list[dict[str, Any]]:
    if not (isinstance(filters, list) and all(isinstance(part, dict) for part in filters)):
        raise UserError(f"{name} takes an array of filters")
    if name == OR_KEY and not (filters and all(filters)):
        raise UserError(f"{OR_KEY} needs at least one filter, and each needs a condition")
    return filters


def _parse_filter(conditions: Mapping[str, Any]) -> list[Clause]:
    clauses: list[Clause] = []
    for name, condition in conditions.items():
        if name in (AND_KEY, OR_KEY):
            parts = list(map(_parse_filter, _check_filter_list(name, condition)))
            clauses += chain.from_iterable(parts) if name == AND_KEY else [Disjunction(parts)]
        elif name.casefold() in (AND_KEY, OR_KEY, "$not", "$nor"):
            raise UserError(f"a filter has no {name}: use {AND_KEY}, {OR_KEY}, or the operators ne and not_in")
        else:
            has_operators = isinstance(condition, dict) and ANCHOR_KEY not in condition
            for operation, operand in (condition if has_operators else {"in": condition}).items():
                clauses += _parse_clauses(name.casefold(), operation, operand)
    return clauses


def _parse_clauses(name: str, operation: str, operand: Any) -> Sequence[AttributeClause]:
    if operation not in _OPERATORS:
        raise UserError(f"filter on {name!r}: {operation!r} is none of {', '.join(_OPERATORS)}")
    if name == ITEM_ID_FIELD and operation in (*COMPARISONS, "exists"):
        raise UserError(f"filter on {name!r}: ids are opaque, so {operation!r} does not apply")
    if operation == "exists":
        if not isinstance(operand, bool):
            raise UserError(f"filter on {name!r}: 'exists' takes true or false")
        return [Existence(name, operand)]
    if isinstance(operand, dict):
        if operand.keys() != {ANCHOR_KEY} or not (isinstance(operand[ANCHOR_KEY], str) and operand[ANCHOR_KEY]):
            raise UserError(f"""filter on {name!r}: an object as the operand must be {{"anchor": "ATTRIBUTE"}}""")
        return [AnchorCondition(name, operation, operand[ANCHOR_KEY].casefold())]
    if operation in COMPARISONS:
        return [_parse_comparison(name, operation, operand)]
    values = operand if isinstance(operand, list) else [operand]
    if not _SCALAR_TYPES.issuperset(map(type, values)):
        raise UserError(f"filter on {name!r}: {operation!r} takes text, numbers or booleans")
    is_required = operation not in ("ne", "not_in")
    value_lists = [[value] for value in values] if operation == "all" else [values]
    return [MembershipCondition(name, value_list, is_required) for value_list in value_lists]


def _bind_clauses(clauses: Iterable[Clause], anchor_fields: Mapping[str, AttributeValue]) -> list[Clause]:
    bound_clauses: list[Clause] = []
    for clause in clauses:
        if isinstance(clause, Disjunction):
            bound_clauses.append(Disjunction([_bind_clauses(part, anchor_fields) for part in clause.alternatives]))
        elif isinstance(clause, AnchorCondition):
            bound_clauses += _bind_clause(clause, to_value_list(anchor_fields.get(clause.anchor_name)))
        else:
            bound_clauses.append(clause)
    return bound_clauses


def _bind_clause(clause: AnchorCondition, values: list[Any]) -> Sequence[Clause]:
    """Without a value, only `ne` and `not_in` hold. A bound must hold for all of several values."""
    name, operation, _ = clause
    values = [value for value in values[:MAX_ANCHOR_VALUES] if value != ""]
    if operation in COMPARISONS:
        bounds = [_parse_comparison(name, operation, value) for value in values if as_time(value) is not None]
        select_strictest = max if operation in ("gt", "gte") else min
        return [select_strictest(bounds, key=attrgetter("bound")) if bounds else MembershipCondition(name, [], True)]
    return _parse_clauses(name, "in" if operation == "all" and not values else operation, values)


def _parse_comparison(name: str, operation: str, operand: Any) -> Comparison:
    if (number := as_number(operand)) is not None:
        return Comparison(name, operation, "number", number)
    if (date := as_date(operand)) is not None:
        if operation in ("lte", "gt"):
            date = extend_to_end_of_day(operand, date)
        return Comparison(name, operation, "date", date)
    if isinstance(operand, str) and (relative := _RELATIVE_TIME_PATTERN.fullmatch(operand.strip())):
        sign, duration = relative.groups()
        if (offset := parse_duration(duration) if sign else 0) is not None:
            return Comparison(name, operation, "date", -offset if sign == "-" else offset, is_relative=True)
    raise UserError(
        f"filter on {name!r}: {operation!r} takes a number, a date or a time such as now-2h, not {operand!r}"
    )
