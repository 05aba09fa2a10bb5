"""The request's `boost`: multiplies items' odds by a constant, by a power of an attribute, or by a decay with age."""

import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from ..catalogue.attribute_columns import AttributeColumn, ColumnReader
from ..catalogue.conditions import MAX_CONDITIONS, Conditions
from ..catalogue.matcher import ConditionMatcher
from ..catalogue.values import AttributeValue, parse_duration
from ..core.jit import Array
from ..core.ragged import Ragged
from ..errors import UserError
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.options import get_rule_time, group_rows_by_option
from ..pipeline.stage import Rescorer
from ..query import Option, Query
from ..store.base import FeatureStore
from ..store.column_cache import AttributeColumnCache
from ..store.rule_score_cache import RuleScoreCache
from .conditions import collect_filter_warnings
from .period import Period

MAX_BOOSTS, MAX_FIELD_BOOSTS = 100, 8
MAX_FACTOR = 1e6  # for one boost, and for the product of all constant boosts
MAX_LOG_ODDS = 30.0  # for all boosts together. Old items keep their order until their odds are this low
MAX_POWER = 10
# The k-th item that boosts recall has at least the odds of a result's last item, divided by k times this.
MIN_ENTRY_FACTOR = 10.0
MIN_FIELD_VALUE = 1e-3  # replaces smaller values, such as a negative margin
MAX_DESCRIPTION_LENGTH = 200


class Boost(NamedTuple):
    """Multiplies the odds of the items that match `conditions`, during `period`.

    The multiplier is `factor`, or is computed from `column`: its number to `power`, or its date's decay by `half_life`.
    """

    conditions: Conditions
    period: Period
    description: str
    factor: float = 1
    column: AttributeColumn | None = None
    power: float = 1
    half_life: float = 0  # in milliseconds

    def compute_field_log_factors(self, values: Ragged, query_indices: Array, now: int) -> Array:
        """Return each candidate's log factor, given its `values` of `column`, of which the first counts.

        A candidate without a value gets the mean of its request's others. The newest one of a request has no decay.
        """
        has_value = values.lengths > 0
        numbers, owners = values.get_first_values(), query_indices[has_value]
        if self.half_life:
            times, newest_times = np.minimum(numbers, now), np.full(query_indices.max(initial=0) + 1, -np.inf)
            np.maximum.at(newest_times, owners, times)
            known_logs = np.maximum(math.log(2) * (times - newest_times[owners]) / self.half_life, -MAX_LOG_ODDS)
        else:
            known_logs = self.power * np.log(np.maximum(numbers, MIN_FIELD_VALUE))
        return impute_log_factors(known_logs, has_value, query_indices)


def impute_log_factors(known_logs: Array, has_value: Array, query_indices: Array) -> Array:
    """Return `known_logs` for the candidates in `has_value`, and the mean of its request's for any other."""
    owners, query_count = query_indices[has_value], int(query_indices.max(initial=0)) + 1
    means = np.bincount(owners, known_logs, query_count) / np.bincount(owners, minlength=query_count).clip(min=1)
    log_factors = means[query_indices]
    log_factors[has_value] = known_logs
    return log_factors


def _is_number_between(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high


def _parse_boost(rule: Mapping[str, Any]) -> Boost:
    has_field = "field" in rule
    period = Period.from_rule(
        rule, "boost", "where", *(("field", "power", "half_life") if has_field else ("by", "field"))
    )
    where = rule.get("where")
    if not (isinstance(where, dict) and where) and not (has_field and where in (None, {})):
        raise UserError("boost: where must be a filter with at least one condition")
    description = json.dumps({name: rule[name] for name in ("field", "where") if rule.get(name)}, ensure_ascii=False)
    boost = Boost(Conditions.from_mapping(where or {}), period, description[:MAX_DESCRIPTION_LENGTH])
    if not has_field:
        if not _is_number_between(rule.get("by"), 1 / MAX_FACTOR, MAX_FACTOR):
            raise UserError("boost: by must be a number from a millionth to a million. To drop items, use a filter")
        return boost._replace(factor=rule["by"])
    if not (isinstance(rule["field"], str) and rule["field"]):
        raise UserError("boost: field must be the name of an attribute")
    if ("power" in rule) == ("half_life" in rule):
        raise UserError("boost: a field needs either power or half_life")
    if "power" in rule:
        if not _is_number_between(rule["power"], -MAX_POWER, MAX_POWER):
            raise UserError(f"boost: power must be a number from {-MAX_POWER} to {MAX_POWER}")
        return boost._replace(column=AttributeColumn("number", rule["field"].casefold()), power=rule["power"])
    if not (half_life := parse_duration(rule["half_life"])):
        raise UserError("boost: half_life must be a duration above 0, such as 90m, 6h or 30d")
    return boost._replace(column=AttributeColumn("date", rule["field"].casefold()), half_life=half_life)


class Boosts:
    """The boosts of one request, which are evaluated together."""

    def __init__(self, boosts: Sequence[Boost]) -> None:
        self.boosts = boosts
        self.constant_boosts = [boost for boost in boosts if not boost.column]
        self.field_boosts = [boost for boost in boosts if boost.column]
        self.conditions = Conditions([condition for boost in boosts for condition in boost.conditions.clauses])
        self.anchor_names = self.conditions.anchor_names
        self._starts, self._ends = map(sorted, zip(*(boost.period for boost in boosts), strict=True))

    @staticmethod
    def from_rules(rules: Sequence[Mapping[str, Any]]) -> "Boosts":
        boosts = Boosts(list(map(_parse_boost, rules)))
        if len(boosts.conditions.attribute_clauses) > MAX_CONDITIONS:
            raise UserError(f"the boosts together can have at most {MAX_CONDITIONS:,} conditions")
        if len(boosts.field_boosts) > MAX_FIELD_BOOSTS:
            raise UserError(f"at most {MAX_FIELD_BOOSTS} boosts can have a field")
        return boosts

    def __add__(self, other: "Boosts") -> "Boosts":
        return Boosts([*self.boosts, *other.boosts])

    def bind_anchor(self, anchor_fields: Mapping[str, AttributeValue]) -> "Boosts":
        if not self.anchor_names:
            return self
        return Boosts([boost._replace(conditions=boost.conditions.bind_anchor(anchor_fields)) for boost in self.boosts])

    @cached_property
    def _digest(self) -> bytes:
        rules = [(boost.conditions.digest, boost.factor, *boost.period) for boost in self.constant_boosts]
        return blake2b(repr(rules).encode(), digest_size=16).digest()

    @cached_property
    def _matcher(self) -> ConditionMatcher:
        return ConditionMatcher([boost.conditions.clauses for boost in self.constant_boosts])

    def get_cache_key(self, now: int) -> Hashable:
        """Return a key that is equal for two values of `now` only if the constant boosts have the same effects."""
        started_count, ended_count = bisect_right(self._starts, now), bisect_left(self._ends, now)
        return self._digest, started_count, ended_count, self.conditions.is_relative and now

    def compute_constant_log_factors(self, read_column: ColumnReader, item_count: int, now: int) -> Array:
        """Return an array of [item, constant boost]."""
        log_factors = [math.log(boost.factor) * boost.period.contains_time(now) for boost in self.constant_boosts]
        return self._matcher.match_items(read_column, item_count, now) * np.array(log_factors)

    def compute_field_log_factors(self, read_column: ColumnReader, query_indices: Array, now: int) -> Array:
        """Return an array of [candidate, field boost]. `query_indices` has the request of each candidate."""
        log_factors = np.zeros((len(query_indices), len(self.field_boosts)))
        for index, boost in enumerate(self.field_boosts):
            if boost.column and boost.period.contains_time(now):
                log_factors[:, index] = boost.compute_field_log_factors(read_column(boost.column), query_indices, now)
                if boost.conditions.clauses:
                    log_factors[:, index] *= boost.conditions.matcher.match_items(read_column, len(query_indices), now)[
                        :, 0
                    ]
        return log_factors


BOOST = Option(
    "boost",
    list[dict[str, Any]],
    "Each has where and by, or a field with power or half_life, and perhaps from and until.",
    Boosts.from_rules,
    MAX_BOOSTS,
    combine=Boosts.__add__,
    bind_anchor=Boosts.bind_anchor,
)


class BoostRescorer(Rescorer):
    """Applies the request's boosts."""

    name = "boost"
    option = BOOST

    def warnings(self, store: FeatureStore, query: Query) -> list[str]:
        boosts = BOOST.of(query)
        warnings = [
            warning for boost in boosts.boosts for warning in collect_filter_warnings(boost.conditions, store, query)
        ]
        has_attribute = store.attribute_cache.has_attribute
        for kind, name in (boost.column for boost in boosts.boosts if boost.column):
            if not (has_attribute(name, "number") or (kind == "date" and has_attribute(name, "date"))):
                warnings.append(f"no item has a {kind} in {name!r}")
        return sorted({f"boost: {warning}" for warning in warnings})

    def compute_min_logits(self, batch: Batch, shortlist: Shortlist, logits: Array) -> Array | None:
        """DMR can rate an unrelated item so low that no usual boost shows it, so recalled items have a floor."""
        ranks = shortlist.ranks[:, [channel.name for channel in shortlist.channels].index(self.name)]
        if not ranks.any():
            return None
        lengths = shortlist.items.lengths
        sorted_logits = np.sort(np.where(np.arange(logits.shape[1]) < lengths[:, None], -logits, np.inf), axis=1)
        last_indices = (np.minimum([query.n for query in batch.queries], lengths) - 1).clip(min=0)
        last_logits = -sorted_logits[np.arange(len(lengths)), last_indices].repeat(lengths)
        floors = last_logits - np.log(MIN_ENTRY_FACTOR * ranks.clip(min=1), dtype=np.float32)
        return np.where(ranks > 0, floors, np.float32(-np.inf))

    def odds(self, batch: Batch, shortlist: Shortlist) -> Array:
        log_odds = np.zeros(len(shortlist.slots))
        for boosts, now, row_indices in group_rows_by_option(batch, BOOST, shortlist.items.offsets):
            item_indices = shortlist.slots.take(row_indices)
            if boosts.constant_boosts:
                log_odds[row_indices] = _sum_constant_boosts(batch, boosts, item_indices, now)
            if boosts.field_boosts:
                read_column = batch.helper(AttributeColumnCache).create_column_reader(item_indices)
                query_indices = shortlist.items.compute_row_indices()[row_indices]
                log_odds[row_indices] += boosts.compute_field_log_factors(read_column, query_indices, now).sum(axis=1)
        return np.exp(log_odds.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS), dtype=np.float32)

    def describe_effects(self, batch: Batch, shortlist: Shortlist, query_index: int) -> list[list[str]]:
        query, item_indices = batch.queries[query_index], shortlist.item_indices.get_row(query_index)
        boosts, now = BOOST.of(query), get_rule_time(query)
        read_column = batch.helper(AttributeColumnCache).create_column_reader(item_indices)
        log_factors = np.hstack(
            [
                boosts.compute_constant_log_factors(read_column, len(item_indices), now),
                boosts.compute_field_log_factors(read_column, np.zeros(len(item_indices), np.int64), now),
            ]
        )
        return [
            [
                f"the boost {boost.description} multiplied its odds by {factor:.3g}"
                for boost, factor in zip((*boosts.constant_boosts, *boosts.field_boosts), factors, strict=True)
                if factor != 1
            ]
            for factors in np.exp(log_factors.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)).tolist()
        ]


def _sum_constant_boosts(batch: Batch, boosts: Boosts, item_indices: Array, now: int) -> Array:
    def compute_sums(new_indices: Array) -> Array:
        read_column = batch.helper(AttributeColumnCache).create_column_reader(new_indices)
        sums = boosts.compute_constant_log_factors(read_column, len(new_indices), now).sum(axis=1)
        return sums.clip(-math.log(MAX_FACTOR), math.log(MAX_FACTOR))

    if not boosts.conditions.is_cacheable:
        return compute_sums(item_indices)
    return batch.helper(RuleScoreCache).get_scores(boosts.get_cache_key(now), item_indices, compute_sums)
