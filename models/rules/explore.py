"""The request's `explore`: fills a fraction of the result positions with new items, by weighted sampling."""

import numpy as np

from ..core.hashing import NO_ID
from ..core.hashmap import is_member
from ..core.jit import Array
from ..core.ragged import Ragged, get_column
from ..errors import UserError
from ..graph.popularity import USER_COUNT_COLUMN
from ..pipeline.batch import Batch, Offers, Recalled
from ..pipeline.stage import Channel, Reranker
from ..query import ANCHOR_TASKS, Option, Query
from ..signals.content_similarity import compute_content_similarity
from ..store.base import FeatureStore

POOL_SIZE = 500  # the number of newest items to sample from
MAX_EXPLORED_RESULTS, MAX_EXPLORED_USERS = 1000, 20  # an item leaves the pool at either limit
EQUAL_WEIGHT_ITEM_COUNT = 50  # this many of the newest items have equal weights, and older items have less
SIMILARITY_OFFSET = 0.1  # added to the content similarity, so that every new item can be sampled
RELOAD_AFTER_IMPRESSIONS = 200  # after this many local impressions, reload the counts of all processes


def _parse_fraction(fraction: float) -> float:
    if not 0 <= fraction <= 1:
        raise UserError(f"explore must lie between 0 and 1, not {fraction}")
    return fraction


EXPLORE = Option("explore", float, "Share of the list given to new items.", _parse_fraction)


class _ExplorationPool:
    """The new items that are below both exploration limits. Get it with `batch.helper`."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._version = -1
        self._impression_count = 0
        self.random = np.random.default_rng()

    def get_weighted_items(self) -> tuple[Array, Array]:
        """Return the ids of the eligible items, and their sampling weights."""
        if self._version != self._store.version or self._impression_count >= RELOAD_AFTER_IMPRESSIONS:
            self._version, self._impression_count = self._store.version, 0
            newest_items = self._store.catalogue.read_newest_items(POOL_SIZE)
            user_counts = self._store.get_sketches(get_column(newest_items, "item"))[:, USER_COUNT_COLUMN]
            self._items = newest_items[user_counts < MAX_EXPLORED_USERS]
        eligible_items = self._items[self._items["explored"] < MAX_EXPLORED_RESULTS]
        ages = -eligible_items["added"]
        ranks = (ages.searchsorted(ages) + ages.searchsorted(ages, "right")) / 2
        return get_column(eligible_items, "item"), np.maximum(ranks, EQUAL_WEIGHT_ITEM_COUNT) ** -2.0

    def record_impressions(self, item_ids: Array) -> None:
        self._items["explored"][is_member(self._items["item"], item_ids)] += 1
        self._impression_count += len(item_ids)


class ExplorationChannel(Channel):
    """Recalls new items in weighted random order. With anchors, it recalls only items with similar content."""

    name = "explore"
    option = EXPLORE
    tasks = ("next", "anchors", "similar", "trending")
    weight = 0.001
    min_weight = None

    def applies(self, query: Query) -> bool:
        return query.options.get(EXPLORE, 0) > 0

    def recall(self, batch: Batch) -> Offers:
        pool = batch.helper(_ExplorationPool)
        pool_ids, recency_weights = pool.get_weighted_items()
        candidates = Ragged.of([pool_ids if self.applies(query) else pool_ids[:0] for query in batch.queries], np.int64)
        item_indices = Ragged(batch.store.item_table.assign_indices(candidates.values), candidates.offsets)
        similarity_lists = Ragged(compute_content_similarity(batch, item_indices)[:, 0], candidates.offsets)
        item_id_lists = []
        for item_ids, similarities in zip(candidates.lists(), similarity_lists.lists(), strict=True):
            sampling_weights = (
                recency_weights[: len(item_ids)]
                * (similarities if batch.task in ANCHOR_TASKS else SIMILARITY_OFFSET + similarities) ** 2
            )
            sort_keys = sampling_weights / pool.random.exponential(size=len(item_ids))
            item_id_lists.append(item_ids[np.argsort(-sort_keys)[: np.count_nonzero(sampling_weights)]])
        return Offers(Ragged.of(item_id_lists, np.int64))


class ExplorationReranker(Reranker):
    """Inserts the sampled items at evenly spaced positions after the first."""

    name = "explore"
    option = EXPLORE
    tasks = ExplorationChannel.tasks

    def applies(self, query: Query) -> bool:
        return query.options.get(EXPLORE, 0) > 0

    def rerank(self, batch: Batch, recalled: Recalled, lists: list[Array]) -> None:
        pool, channel_index = batch.helper(_ExplorationPool), recalled.channel_number(ExplorationChannel.name)
        for query_index, query in enumerate(batch.queries):
            if not self.applies(query) or not len(lists[query_index]):
                continue
            row_indices = recalled.passing(query_index)
            is_in_result = is_member(recalled.items[row_indices], lists[query_index]["item"][: query.n])
            row_indices = row_indices[(recalled.ranks[row_indices, channel_index] > 0) & ~is_in_result]
            sample_count = int(EXPLORE.of(query) * query.n + pool.random.random())
            sampled_items = recalled.candidates.values.take(
                row_indices[np.argsort(recalled.ranks[row_indices, channel_index])[:sample_count]]
            )
            other_items = lists[query_index][~is_member(lists[query_index]["item"], sampled_items["item"])]
            other_count = min(query.n - len(sampled_items), len(other_items))
            insert_indices = np.ceil(np.linspace(0, other_count, len(sampled_items) + 2)[1:-1]).astype(int)
            sampled_items["channel"], sampled_items["trigger"] = channel_index, NO_ID
            sampled_items["score"] = lists[query_index]["score"][np.maximum(insert_indices - 1, 0)]
            lists[query_index] = np.insert(other_items, insert_indices, sampled_items)
            pool.record_impressions(sampled_items["item"])
