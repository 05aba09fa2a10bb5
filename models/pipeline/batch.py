"""The inputs of a stage: a batch of requests and its candidates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..config import RecallSettings
from ..core.jit import Array, compile_with_gil
from ..core.ragged import Ragged
from ..query import Query, Task
from ..store.base import FeatureStore
from .user_context import UserContext

if TYPE_CHECKING:
    from ..ranking.ranker import Ranker
    from .stage import Channel

MAX_SHALLOW_N = 50  # a larger `n` requires deep recall
REFERENCE_N = 20  # the `n` at which a model's candidate limits were tuned
RECALL_SHORTLIST_SIZE = 64  # without a model. It leaves room for the items that filters drop or rescorers demote
_NO_LIMIT = 2**31


class Batch:
    """Requests of one task that pass through the stages together. Lists are in the order of `queries`."""

    def __init__(
        self,
        store: FeatureStore,
        settings: RecallSettings,
        queries: Sequence[Query],
        users: UserContext,
        ranker: "Ranker | None",
        helpers: dict[Any, Any],
    ) -> None:
        self.store = store
        self.settings = settings
        self.queries = queries
        self.users = users
        self.ranker = ranker
        self.task: Task = queries[0].task if queries else "next"
        self.encoding: Any = None  # DMR's user encoding, if there is a model
        tuned_limits = (ranker.config.shortlist, ranker.config.finalists) if ranker else (RECALL_SHORTLIST_SIZE, None)
        limits = [_compute_limits(query, *tuned_limits, settings.max_candidates) for query in queries]
        # `deep` is 1 for a query that needs deep recall: channels return all candidates, as filters may drop many.
        self.deep, depths, self.shortlist_sizes, self.finalist_counts = np.array(limits, np.int64).T.copy()
        self._required_depths = depths + users.seen.lengths
        if queries and queries[0].page_history is not None:
            self._required_depths += [len(query.listed_items) for query in queries]
        self._helpers = helpers
        self._shared_results: dict[Any, Any] = {}

    def depths(self, default_depth: int, deep_depth: int) -> Array:
        """Return how many items a channel should recall for each request.

        That is `deep_depth` for deep recall. Otherwise it is `default_depth`, or fewer for a reduced shortlist.
        """
        return _select_depths(self.deep, self._required_depths, default_depth, deep_depth)

    def shared[Result](self, compute: "Callable[[Batch], Result]") -> Result:
        """Return `compute(batch)`, which is computed once per batch and shared by all stages."""
        if compute not in self._shared_results:
            self._shared_results[compute] = compute(self)
        return self._shared_results[compute]

    def helper[Result](self, factory: Callable[[FeatureStore], Result]) -> Result:
        """Return `factory(store)`, which is created once per thread and reused across batches: a per-thread cache."""
        if factory not in self._helpers:
            self._helpers[factory] = factory(self.store)
        return self._helpers[factory]


def _compute_limits(
    query: Query, tuned_shortlist_size: int | None, tuned_finalist_count: int | None, max_candidates: int
) -> tuple[bool, int, int, int]:
    """Return whether `query` needs deep recall, the depth that it needs, its shortlist size and its finalist count.

    The tuned limits apply only to the task "next" without search words.
    """
    is_deep = query.search is not None or query.is_fallback_query or query.n > MAX_SHALLOW_N
    is_tuned = query.task == "next" and query.search is None
    shortlist_size = _scale_limit(is_tuned and tuned_shortlist_size, query.n, max_candidates)
    finalist_count = _scale_limit(is_tuned and tuned_finalist_count, query.n, shortlist_size)
    depth = shortlist_size if shortlist_size < max_candidates else _NO_LIMIT
    for option in query.options:
        if option.narrows:
            is_deep = True
        else:  # such as a boost, which may promote any candidate
            shortlist_size = finalist_count = max(shortlist_size, max_candidates)
    return is_deep, depth, shortlist_size, finalist_count


@lru_cache(1024)
def _scale_limit(tuned_limit: int | None, result_count: int, max_limit: int) -> int:
    """Scale `tuned_limit` from REFERENCE_N to `result_count`, up to `max_limit`. Without one, use `max_limit`."""
    limit = tuned_limit * max(result_count, REFERENCE_N) // REFERENCE_N if tuned_limit else max_limit
    return max(min(limit, max_limit), result_count)


@compile_with_gil
def _select_depths(is_deep: Array, required_depths: Array, default_depth: int, deep_depth: int) -> Array:
    depths = np.empty(len(is_deep), np.int64)
    for query_index in range(len(depths)):
        depths[query_index] = deep_depth if is_deep[query_index] else min(required_depths[query_index], default_depth)
    return depths


class Offers(NamedTuple):
    """The output of one recall channel."""

    items: Ragged  # hashed ids for each request, best first
    triggers: Array | None = None  # for each item, the hashed id of the trigger that recalled it


class IndexedOffers(NamedTuple):
    """Like `Offers`, for a channel that already has the items' indices in the item table."""

    item_indices: Ragged
    triggers: Array | None = None


@dataclass(slots=True)
class Recalled:
    """The merged candidates of all channels, best first. Each array has one row per candidate."""

    candidates: Ragged  # CANDIDATE records for each request
    items: Array
    slots: Array  # item indices, with metadata loaded
    ranks: Array  # [candidate, channel], from 1; 0 if the channel did not recall the item
    channels: "Sequence[Channel]"  # one for each column of `ranks`
    from_caller: Array
    passed: Array  # whether the candidate has passed every filter so far

    def channel_number(self, name: str) -> int:
        """Return the column of `ranks` that belongs to the channel `name`."""
        return [channel.name for channel in self.channels].index(name)

    def passing(self, query_index: int) -> Array:
        """Return the row indices of one request's candidates that have passed every filter so far."""
        start, stop = self.candidates.offsets[query_index : query_index + 2]
        return start + np.flatnonzero(self.passed[start:stop])


class Shortlist(NamedTuple):
    """The ranking candidates. Each array has one row per candidate."""

    items: Ragged  # hashed ids for each request
    slots: Array  # item indices; similarity rows are loaded before features are computed
    ranks: Array  # as in `Recalled`
    channels: "Sequence[Channel]"  # one for each column of `ranks`
    recall_scores: Array
    rows: Array  # row indices in `Recalled`

    @property
    def item_indices(self) -> Ragged:
        return Ragged(self.slots, self.items.offsets)
