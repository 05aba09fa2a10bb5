"""Limits on a request's `filter`, `boost` and `max_per` together, which bound the cost of applying them."""

from collections.abc import Iterable, Mapping
from typing import Any

from ...models.catalogue.conditions import iter_attribute_conditions
from ...models.core.ids import MAX_ID_LENGTH
from ...models.errors import UserError

MAX_RULE_ATTRIBUTES, MAX_RULE_VALUES = 32, 2000


def check_rule_limits(requests: Iterable[Mapping[str, Any]]) -> None:
    """Raise `UserError` if the rules of all `requests` together exceed a limit."""
    filters: list[dict[str, Any]] = []
    for fields in requests:
        filters += filter(None, (fields.get("filter"), fields.get("max_per")))
        filters += (rule["where"] for rule in fields.get("boost") or () if isinstance(rule.get("where"), dict))
        filters += ({rule["field"]: None} for rule in fields.get("boost") or () if isinstance(rule.get("field"), str))
    conditions = [pair for rule_filter in filters for pair in iter_attribute_conditions(rule_filter)]
    attribute_names = {name for name, _ in conditions}
    if len(attribute_names) > MAX_RULE_ATTRIBUTES:
        raise UserError(
            f"filter, boost and max_per name {len(attribute_names):,} attributes; the limit is {MAX_RULE_ATTRIBUTES}"
        )
    if max(map(len, attribute_names), default=0) > MAX_ID_LENGTH:
        raise UserError(f"filter, boost or max_per names an attribute longer than {MAX_ID_LENGTH:,} characters")
    value_count = sum(_count_values(condition) for _, condition in conditions)
    if value_count > MAX_RULE_VALUES:
        raise UserError(f"filter, boost and max_per have {value_count:,} values; the limit is {MAX_RULE_VALUES:,}")


def _count_values(condition: Any) -> int:
    operands = condition.values() if isinstance(condition, dict) else [condition]
    return sum(len(operand) if isinstance(operand, list) else 1 for operand in operands)
