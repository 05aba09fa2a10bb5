"""Runs each kernel once, which compiles it on a new installation and loads it from the cache on later starts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .catalogue.entry import EMPTY_ATTRIBUTES, ItemAttributes, ItemUpdate
from .catalogue.tokenizer import SearchText
from .config import PURCHASE, GraphSettings, RecallSettings
from .core.clock import MAX_TIME_MS
from .core.hashing import hash_event_type, hash_item_id
from .core.jit import Array
from .core.ragged import Ragged, gather_spans, to_id_array
from .core.records import EVENT, NEIGHBOUR
from .graph.history_diff import diff_histories, find_hold_times
from .graph.interaction_index import InteractionIndex
from .graph.popularity import SKETCH_WIDTH
from .graph.rows import SimilarityRows
from .graph.stored_histories import compute_expiry_times
from .query import Query
from .store.base import FeatureStore
from .store.history_arena import HistoryArena
from .store.impression_index import ImpressionIndex
from .store.item_table import ItemMetadata
from .store.offline_catalogue import OfflineCatalogue
from .store.packed_events import pack_events, unpack_events


class _StubStore(FeatureStore):
    """A stub store, so that the serving kernels can be compiled in parallel with the state kernels."""

    def read_histories(self, queries: Sequence[Query], invalidate: bool = True) -> Ragged:
        events = np.zeros(2, EVENT)
        events["item"], events["type"] = (3, 4), (hash_event_type(PURCHASE), hash_event_type("dislike"))
        return Ragged.of([events[: 2 * query.user] for query in queries for _ in range(2)], EVENT)

    def read_impressions(self, visitor_ids: Array, cutoff_times: Array) -> Ragged:
        return ImpressionIndex(to_id_array([1]), np.zeros(1, EVENT)).read_latest(visitor_ids, cutoff_times)

    def count_items(self) -> int:
        return 1

    def get_trending_candidates(self, before: int) -> Array:
        return to_id_array([2])

    def popular(self, terms: Sequence[int], limit: int) -> list[Array]:
        return [to_id_array(())] * len(terms)

    def _read_rows(self, item_ids: Array) -> SimilarityRows:
        lists = Ragged.of([np.zeros(0, NEIGHBOUR)] * len(item_ids), NEIGHBOUR)
        return SimilarityRows(lists, lists, lists, np.ones((len(item_ids), SKETCH_WIDTH), np.int64), item_ids * 0)

    def _read_item_metadata(self, item_ids: Array) -> ItemMetadata:
        return ItemMetadata(item_ids > 0, item_ids > 0, item_ids < 0, item_ids, item_ids)

    def _read_item_attributes(self, item_ids: Array) -> list[ItemAttributes]:
        return [EMPTY_ATTRIBUTES] * len(item_ids)


def warm_up_state() -> None:
    """Compile the kernels that the ingest agents and the refresher use."""
    events = np.zeros(6, EVENT)
    events["time"], events["item"] = range(6), [1, 2, 3] * 2
    interactions = InteractionIndex(to_id_array([7, 7, 7, 8, 8, 8]), events, GraphSettings())
    histories = interactions.stored_histories.get_histories(interactions.visitor_ids, MAX_TIME_MS, 0)
    compute_expiry_times(interactions.visitor_ids, *histories, 0)
    diff_histories(interactions.visitor_ids, histories, histories)
    find_hold_times(*histories, to_id_array(()), to_id_array(()))
    unpack_events(pack_events(histories), 0)
    interactions.compute_rows(interactions.item_ids, 0)
    ImpressionIndex(interactions.visitor_ids, events[:2]).read_latest(interactions.visitor_ids)
    arena = HistoryArena()
    gather_spans(histories.values, arena.add_histories(interactions.visitor_ids, histories))


def warm_up() -> None:
    """Compile the kernels that serving uses."""
    import torch

    from .executor.pipeline import Pipeline
    from .pipeline.options import FILTER, IMPRESSION_DISCOUNT
    from .ranking.dmr import DMR
    from .ranking.ranker import Ranker, Vocabulary
    from .rules.diversity import MAX_PER

    ids = to_id_array([1])
    gather_spans(ids, np.array([[0, 1]]))
    unpack_events(Ragged(np.zeros(0, np.uint8), to_id_array([0])), 0)
    pipeline = Pipeline(_StubStore(OfflineCatalogue([ItemUpdate("a", [0], {"title": "a"})])), RecallSettings())
    stages = pipeline.stages
    config = stages.build_model_config(items=1, terms=1, finalists=1, first_pass_features=stages.pre_ranking_features)
    ranker = Ranker(DMR(config), Vocabulary(ids, ids, ids, ids, ids), torch.device("cpu"))
    query = Query(recent=[hash_item_id("a")], time=10)
    options = {FILTER: FILTER.parse({"a": {"ne": 1, "lt": 1}}), MAX_PER: {"a": 1}, IMPRESSION_DISCOUNT: True}
    variations: list[dict[str, Any]] = [
        {},
        {"options": options},
        {"anchors": [1]},
        {"search": SearchText((1,))},
        {"user": 1},
    ]
    pipeline.recommend_batch([replace(query, **fields) for fields in variations], ranker)
