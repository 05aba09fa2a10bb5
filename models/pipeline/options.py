"""The request options that several stages read."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..catalogue.conditions import Conditions
from ..core.clock import SECOND_MS, get_wall_clock_ms
from ..core.hashing import ITEM_NAMESPACE, hash_texts
from ..core.ids import parse_external_id
from ..core.jit import Array
from ..core.ragged import Ragged, to_id_array
from ..pipeline.batch import Batch
from ..query import Option, Query

FILTER = Option(
    "filter",
    dict[str, Any],
    "Conditions on attributes.",
    Conditions.from_mapping,
    max_length=256,
    narrows=True,
    combine=Conditions.__and__,
    bind_anchor=Conditions.bind_anchor,
)

EXCLUDE = Option(
    "exclude",
    list[str | int | float],
    "Items already shown.",
    lambda external_ids: hash_texts(
        [text for external_id in external_ids if (text := parse_external_id(external_id, "exclude"))], ITEM_NAMESPACE
    ),
    max_length=10_000,
    narrows=True,
    combine=np.append,
)

IMPRESSION_DISCOUNT = Option("impression_discount", bool, "Lowers items that were shown without a click.", bool)


def get_rule_time(query: Query) -> int:
    """Return the time at which rules are evaluated: `query.time`, or else the wall clock.

    The traffic time is unsuitable, because it stops on an idle site. The wall clock is truncated to seconds, so that
    requests share cached boost odds.
    """
    return get_wall_clock_ms() // SECOND_MS * SECOND_MS if query.time is None else query.time


def group_rows_by_option[Parsed](
    batch: Batch, option: Option[Parsed], offsets: Array
) -> Iterator[tuple[Parsed, int, Array]]:
    """Yield each value of `option` in the batch, its rule time, and the rows of its requests, which `offsets` delimits.

    Requests share one value if they have the same scenario, or the same JSON in that field.
    """
    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for query_index, query in enumerate(batch.queries):
        if option in query.options:
            groups[id(option.of(query)), get_rule_time(query)].append(query_index)
    bounds = offsets.tolist()
    for (_, now), query_indices in groups.items():
        row_indices = np.concatenate([np.arange(bounds[index], bounds[index + 1]) for index in query_indices])
        yield option.of(batch.queries[query_indices[0]]), now, row_indices


def collect_excluded_items(batch: Batch) -> Ragged:
    """Return each request's seen, anchor, already listed and `exclude` item ids. Call it through `batch.shared`."""
    if not any(
        query.anchors or query.listed_items or query.leading_results is not None or EXCLUDE in query.options
        for query in batch.queries
    ):
        return batch.users.seen
    excluded_lists = []
    for query, seen_ids in zip(batch.queries, batch.users.seen.lists(), strict=True):
        listed_ids = () if query.leading_results is None else query.leading_results["item"]
        excluded_lists.append(
            np.concatenate(
                [
                    seen_ids,
                    *map(to_id_array, (query.anchors, query.listed_items, listed_ids, query.options.get(EXCLUDE, ()))),
                ]
            )
        )
    return Ragged.of(excluded_lists, np.int64)
