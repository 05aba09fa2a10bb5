"""The request's `filter`."""

from ..catalogue.clauses import ITEM_ID_FIELD, Comparison
from ..catalogue.conditions import Conditions
from ..core.jit import Array
from ..pipeline.batch import Batch, Recalled
from ..pipeline.options import FILTER, get_rule_time, group_rows_by_option
from ..pipeline.stage import Filter
from ..query import Query
from ..store.base import FeatureStore
from ..store.column_cache import AttributeColumnCache
from ..store.position_maps import PositionMaps
from ..store.rule_score_cache import RuleScoreCache

MIN_CACHED_CONDITIONS = 16  # fewer conditions are cheaper to re-evaluate than to cache


class ConditionFilter(Filter):
    """Removes the candidates that do not match the request's `filter`."""

    name = "filter"
    option = FILTER

    def apply(self, batch: Batch, recalled: Recalled) -> None:
        for conditions, now, row_indices in group_rows_by_option(batch, FILTER, recalled.candidates.offsets):
            row_indices = row_indices[recalled.passed.take(row_indices)]
            item_indices, offsets = batch.helper(PositionMaps).find_distinct_items(recalled.slots.take(row_indices))
            recalled.passed[row_indices] = _evaluate_conditions(batch, conditions, item_indices, now).take(offsets)

    def warnings(self, store: FeatureStore, query: Query) -> list[str]:
        return [f"filter: {warning}" for warning in collect_filter_warnings(FILTER.of(query), store, query)]


def _evaluate_conditions(batch: Batch, conditions: Conditions, item_indices: Array, now: int) -> Array:
    def match_items(new_indices: Array) -> Array:
        return conditions.matcher.match_items(
            batch.helper(AttributeColumnCache).create_column_reader(new_indices), len(new_indices), now
        )[:, 0]

    if len(conditions.attribute_clauses) < MIN_CACHED_CONDITIONS or not conditions.is_cacheable:
        return match_items(item_indices)
    return (
        batch.helper(RuleScoreCache).get_scores(
            (conditions.digest, conditions.is_relative and now), item_indices, match_items
        )
        > 0
    )


def collect_filter_warnings(conditions: Conditions, store: FeatureStore, query: Query) -> list[str]:
    """Return warnings about contradictory bounds, unknown attributes and mismatched types in `conditions`."""
    has_attribute = store.attribute_cache.has_attribute
    warnings = [
        f"the bounds on {name!r} exclude each other" for name in conditions.find_empty_ranges(get_rule_time(query))
    ]
    if conditions.anchor_names and not query.anchors:
        warnings.append("a condition refers to the anchor, but the request has no anchors")
    warnings += [f"no item has {name!r}" for name in conditions.anchor_names if not has_attribute(name)]
    for condition in (
        clause for clause in conditions.attribute_clauses if clause.name not in (ITEM_ID_FIELD, "available")
    ):
        if not has_attribute(condition.name):
            warnings.append(f"no item has {condition.name!r}")
        elif isinstance(condition, Comparison) and not (
            has_attribute(condition.name, condition.kind) or has_attribute(condition.name, "number")
        ):
            warnings.append(f"{condition.name!r} is compared with a {condition.kind}, but is never one")
    return list(dict.fromkeys(warnings))
