"""The rules for items that a visitor was shown and did not click: `frequency_cap` and `impression_discount`."""

from typing import Any, NamedTuple

import numpy as np

from ..catalogue.values import parse_duration
from ..core.jit import Array
from ..core.ragged import Ragged, to_id_array
from ..errors import UserError
from ..pipeline.batch import Batch, Recalled, Shortlist
from ..pipeline.options import IMPRESSION_DISCOUNT, get_rule_time
from ..pipeline.stage import Filter, Rescorer
from ..query import Option, Query
from ..signals.unclicked_impressions import count_unclicked_impressions
from ..store.impression_index import MAX_IMPRESSIONS


class FrequencyCap(NamedTuple):
    """An item is left out once it has `max_count` unclicked impressions within `period_ms`."""

    max_count: int
    period_ms: int


def _parse_frequency_cap(fields: dict[str, Any]) -> FrequencyCap:
    if fields.keys() != {"count", "period"}:
        raise UserError('frequency_cap takes exactly a count and a period, such as {"count": 3, "period": "1d"}')
    if type(fields["count"]) is not int or not 1 <= fields["count"] <= MAX_IMPRESSIONS:
        raise UserError(f"frequency_cap: count must be a whole number from 1 to {MAX_IMPRESSIONS}")
    if not (period_ms := parse_duration(fields["period"])):
        raise UserError("frequency_cap: period must be a duration above 0, such as 90m, 6h or 7d")
    return FrequencyCap(fields["count"], int(min(period_ms, 1 << 53)))


FREQUENCY_CAP = Option(
    "frequency_cap",
    dict[str, Any],
    "Leaves out items shown `count` times within `period` without a click.",
    _parse_frequency_cap,
    narrows=True,
)
_NO_CAP = FrequencyCap(1 << 31, 0)


class FrequencyCapFilter(Filter):
    """Removes the items that have reached the request's `frequency_cap`."""

    name = "frequency_cap"
    option = FREQUENCY_CAP

    def apply(self, batch: Batch, recalled: Recalled) -> None:
        max_counts, periods_ms = np.array([query.options.get(FREQUENCY_CAP, _NO_CAP) for query in batch.queries]).T
        item_ids = Ragged(recalled.items, recalled.candidates.offsets)
        start_times = to_id_array(map(get_rule_time, batch.queries)) - periods_ms
        counts = count_unclicked_impressions(batch, item_ids, start_times).counts
        recalled.passed &= counts < max_counts.repeat(item_ids.lengths)


class ImpressionDiscountRescorer(Rescorer):
    """Divides an item's odds by one more than its number of unclicked impressions."""

    name = "impression_discount"
    option = IMPRESSION_DISCOUNT

    def applies(self, query: Query) -> bool:
        return query.options.get(IMPRESSION_DISCOUNT, False)

    def odds(self, batch: Batch, shortlist: Shortlist) -> Array:
        is_discounted = np.repeat(list(map(self.applies, batch.queries)), shortlist.items.lengths)
        return 1 / (1 + is_discounted * count_unclicked_impressions(batch, shortlist.items).counts.astype(np.float32))

    def describe_effects(self, batch: Batch, shortlist: Shortlist, query_index: int) -> list[list[str]]:
        counts = Ragged(count_unclicked_impressions(batch, shortlist.items).counts, shortlist.items.offsets)
        return [
            [f"impression_discount divided its odds by {count + 1}"] if count else []
            for count in counts.get_row(query_index).tolist()
        ]
