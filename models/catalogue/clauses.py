"""The kinds of condition of which a filter is a conjunction."""

import math
import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..core.jit import Array
from .entry import RangeKind
from .values import as_number, as_text

COMPARISONS = ("lt", "lte", "gt", "gte")
ITEM_ID_FIELD = "item_id"


class MembershipCondition(NamedTuple):
    """A condition that the attribute has one of `values` or, if not `is_required`, none of them."""

    name: str
    values: list[str | int | float]  # a number also matches equal numeric text, such as "49.90"
    is_required: bool

    @property
    def texts(self) -> list[str]:
        return sorted(set(map(as_text, self.values)))

    @property
    def numbers(self) -> list[float]:
        """The numeric `values` that a float represents exactly."""
        return [
            value + 0.0
            for value in self.values
            if type(value) is float or (type(value) is int and (abs(value) < 2**53 or as_number(value) == value))
        ]


class Comparison(NamedTuple):
    """A bound on a numeric or date attribute. If `is_relative`, `bound` is in milliseconds from `now`."""

    name: str
    operation: str
    kind: RangeKind
    bound: float
    is_relative: bool = False

    @property
    def is_lower_bound(self) -> bool:
        return self.operation in ("gt", "gte")

    def compute_pass_mask(self, numbers: Array, now: int) -> Array:
        low, high = self.compute_interval(now)
        return (low <= numbers) & (numbers <= high)

    def compute_interval(self, now: int) -> tuple[float, float]:
        """Return the closed interval of the values that pass."""
        bound = float(self.bound + now if self.is_relative else self.bound)
        if self.is_lower_bound:
            return _get_next_float(bound) if self.operation == "gt" else bound, math.inf
        return -math.inf, -_get_next_float(-bound) if self.operation == "lt" else bound


def _get_next_float(number: float) -> float:
    """Skip subnormal numbers, which equal 0 in a thread where `torch.set_flush_denormal` is on."""
    return math.nextafter(number, math.inf) if number else sys.float_info.min


class Existence(NamedTuple):
    """A condition that the attribute has a value or, if not `is_required`, has none."""

    name: str
    is_required: bool
    kind: Literal["presence"] = "presence"

    def compute_interval(self, now: int) -> tuple[float, float]:
        return -math.inf, math.inf


class Disjunction(NamedTuple):
    """A condition that all clauses of at least one of `alternatives` hold."""

    alternatives: "Sequence[Sequence[Clause]]"


class AnchorCondition(NamedTuple):
    """A condition whose operand is the first anchor's value of `anchor_name`. It must be bound before matching."""

    name: str
    operation: str
    anchor_name: str


AttributeClause = MembershipCondition | Comparison | Existence | AnchorCondition
Clause = AttributeClause | Disjunction
