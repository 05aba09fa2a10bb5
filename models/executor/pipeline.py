"""The pipeline that serving, training and evaluation share. `stages.py` lists the stages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..config import RecallSettings
from ..core.jit import Array
from ..core.ragged import to_id_array
from ..pipeline.batch import Batch, IndexedOffers, Offers, Recalled, Shortlist
from ..pipeline.stage import Stage
from ..pipeline.user_context import UserContextReader
from ..query import Query
from ..ranking.inputs import Behaviours, Candidates
from ..ranking.ranker import Ranker
from ..recall.fusion import RankFusion
from ..store.base import FeatureStore
from .anchor_binding import bind_anchors
from .grouping import group_queries
from .meter import StageMeter
from .model_inputs import ComputedFeatures, ModelInputBuilder
from .short_results import append_to_listed_items, fill_short_results
from .shortlist import select_finalists, select_shortlist, select_top_candidates
from .stages import load_stages
from .tracer import Tracer, finish_item_traces


class PreparedBatch(NamedTuple):
    """A batch that is ready to be scored."""

    batch: Batch
    recalled: Recalled
    shortlist: Shortlist
    tracer: Tracer
    # DMR's inputs, if there is a model.
    behaviours: Behaviours | None
    candidates: Candidates | None

    def get_channel_ranks(self, item_ids: Array) -> Array:
        """Return the [query, channel] ranks of `item_ids`, one id per query; 0 if not recalled or filtered out."""
        recalled = self.recalled
        query_indices = recalled.candidates.compute_row_indices()
        matching_rows = np.flatnonzero((recalled.items == item_ids[query_indices]) & recalled.passed)
        ranks = np.zeros((len(item_ids), recalled.ranks.shape[1]), np.int16)
        ranks[query_indices[matching_rows]] = recalled.ranks[matching_rows]
        return ranks

    def is_shortlisted(self, item_ids: Array) -> Array:
        """Return whether each of `item_ids`, one id per query, is in that query's shortlist."""
        query_indices = self.shortlist.items.compute_row_indices()
        return np.isin(np.arange(len(item_ids)), query_indices[self.shortlist.items.values == item_ids[query_indices]])


class Pipeline:
    """Runs recall, filters, features, ranking and reranking. Each thread needs its own instance."""

    def __init__(self, store: FeatureStore, settings: RecallSettings) -> None:
        self.store, self._settings = store, settings
        self.stages = load_stages(settings.plugin)
        self.meter = StageMeter()
        self._user_context_reader = UserContextReader(settings)
        self._fusion = RankFusion(self.stages.channels)
        self._model_inputs = ModelInputBuilder(self.stages, self.meter)
        self._helpers: dict[Any, Any] = {}

    def recommend_batch(
        self,
        queries: Sequence[Query],
        ranker: Ranker | None,
        prepared: PreparedBatch | None = None,
        invalidate: bool = True,
    ) -> list[Array]:
        """Return each query's CANDIDATE records, ranked by DMR, or by recall score if DMR has not learnt the task.

        Only the first call of `run_pass` may invalidate the store's caches, so every returned item is still cached.
        """

        def run_pass(pass_queries: Sequence[Query]) -> list[Array]:
            nonlocal invalidate
            prepared_pass = self.prepare_batch(pass_queries, ranker, invalidate)
            invalidate = False
            return self.rank_batch(prepared_pass)

        rankings_by_index: dict[int, Array] = {}
        for indices in [range(len(queries))] if prepared else group_queries(queries):
            group = [queries[index] for index in indices]
            rankings = self.rank_batch(prepared) if prepared else run_pass(group)
            fill_short_results(group, rankings, run_pass)
            for query, ranking in zip(group, rankings, strict=True):
                if query.item_traces:
                    finish_item_traces(
                        query,
                        ranking,
                        lambda trace_query: self.prepare_batch([trace_query], None, invalidate=False).tracer,
                    )
            rankings_by_index.update(zip(indices, rankings, strict=True))
        return [rankings_by_index[index] for index in range(len(queries))]

    def collect_warnings(self, query: Query) -> list[str]:
        """Return the stages' warnings about the options of `query`."""
        stages = (stage for stage in self.stages.stages_with_options if stage.option in query.options)
        return [warning for stage in stages for warning in stage.warnings(self.store, query)]

    def prepare_batch(self, queries: Sequence[Query], ranker: Ranker | None, invalidate: bool = True) -> PreparedBatch:
        """Run every step before ranking: recall, filters, pre-ranking and features. `queries` must share one task."""
        if ranker and not ranker.supports_task(queries[0].task):
            ranker = None
        self.meter.start_lap()
        users = self._user_context_reader.read_context(self.store, queries, invalidate)
        queries = bind_anchors(self.store, queries)
        batch = Batch(self.store, self._settings, queries, users, ranker, self._helpers)
        self.meter.record_lap("read", "histories", len(batch.users.behaviours.values))
        behaviours = candidates = None
        if ranker:
            behaviours = self._model_inputs.build_behaviours(batch, ranker)
            batch.encoding = ranker.engine.encode_user(behaviours)
            self.meter.record_lap("ranker", "user", len(queries))
        recalled = self._recall_candidates(batch)
        tracer = Tracer(queries)
        tracer.record_recall(recalled)
        for stage in _select_applicable_stages(self.stages.filters, batch):
            stage.apply(batch, recalled)
            tracer.record_stage(stage.name, lambda query_index: recalled.items[recalled.passing(query_index)])
            self.meter.record_lap("filter", stage.name, int(np.count_nonzero(recalled.passed)))
        shortlist = select_shortlist(batch, recalled)
        self.meter.record_lap("filter", "shortlist", len(shortlist.rows))
        if ranker:
            self.store.load_rows_by_index(np.concatenate([batch.users.interest_item_indices, shortlist.slots]))
            self.meter.record_lap("read", "rows", len(shortlist.rows))
            features: ComputedFeatures = {}
            if (batch.finalist_counts < batch.shortlist_sizes).any():
                shortlist, features = self._run_pre_ranking(batch, recalled, shortlist, ranker)
            candidates = self._model_inputs.build_candidates(batch, shortlist, ranker, features)
        tracer.record_stage("shortlist", shortlist.items.get_row)
        return PreparedBatch(batch, recalled, shortlist, tracer, behaviours, candidates)

    def _recall_candidates(self, batch: Batch) -> Recalled:
        weights = self._fusion.get_weights(
            batch.ranker.channel_weights if batch.ranker and batch.task == "next" else None
        )
        channel_outputs: dict[int, Offers | IndexedOffers] = {}
        for channel_index, channel in enumerate(self.stages.channels):
            if batch.task in channel.tasks and weights[channel_index] and any(map(channel.applies, batch.queries)):
                if channel_output := channel.recall(batch):
                    channel_outputs[channel_index] = channel_output
                self.meter.record_lap("channel", channel.name, len(channel_output[0].values) if channel_output else 0)
        recalled = self._fusion.fuse_channels(batch, channel_outputs, weights)
        self.meter.record_lap("channel", "fusion", len(recalled.items))
        return recalled

    def _run_pre_ranking(
        self, batch: Batch, recalled: Recalled, shortlist: Shortlist, ranker: Ranker
    ) -> tuple[Shortlist, ComputedFeatures]:
        """Return the finalists, and their features that were computed for pre-ranking."""
        feature_names = ranker.config.first_pass_features
        features: ComputedFeatures = {}
        dense_features = np.empty((len(shortlist.rows), len(feature_names)), np.float32)
        self._model_inputs.fill_features(batch, shortlist, feature_names, features, dense_features)
        scores = shortlist.items.to_padded(ranker.compute_pre_ranking_scores(dense_features))
        self.meter.record_lap("ranker", "first_pass", 0)
        # The rescorers also apply here, or they might later demote every finalist.
        shortlist, finalist_indices = select_finalists(
            batch, recalled, shortlist, self._apply_rescorers(batch, shortlist, scores)
        )
        features = {group: values.take(finalist_indices, axis=0) for group, values in features.items()}
        self.meter.record_lap("ranker", "first_pass", len(finalist_indices))
        return shortlist, features

    def rank_batch(self, prepared: PreparedBatch) -> list[Array]:
        """Score, sort and rerank `prepared`, and return each query's top `n` CANDIDATE records."""
        self.meter.start_lap()
        batch, shortlist = prepared.batch, prepared.shortlist
        candidates = prepared.recalled.candidates.values
        scores = self._compute_scores(prepared)
        rerankers = _select_applicable_stages(self.stages.rerankers, batch)
        lengths = [query.n for query in batch.queries]
        for query_index, query in enumerate(batch.queries):
            if query.item_traces or any(stage.needs_whole_list and stage.applies(query) for stage in rerankers):
                lengths[query_index] = scores.shape[1]
        rankings = select_top_candidates(candidates, shortlist, scores, to_id_array(lengths)).lists()
        self.meter.record_lap("ranker", "sort", sum(map(len, rankings)))
        rankings = list(map(append_to_listed_items, batch.queries, rankings))
        prepared.tracer.record_ranking(rankings)
        for stage in self.stages.rescorers:
            prepared.tracer.record_rescoring(stage, batch, shortlist)
        for stage in rerankers:
            stage.rerank(batch, prepared.recalled, rankings)
            prepared.tracer.record_reranking(stage.name, rankings)
            self.meter.record_lap("reranker", stage.name, sum(map(len, rankings)))
        prepared.tracer.merge_traces()
        return [ranking[: query.n] for ranking, query in zip(rankings, batch.queries, strict=True)]

    def _compute_scores(self, prepared: PreparedBatch) -> Array:
        """Return the scores as [request, shortlist index]."""
        batch, shortlist = prepared.batch, prepared.shortlist
        if batch.ranker and batch.encoding and prepared.candidates:
            scores = batch.ranker.engine.score_candidates(batch.encoding, prepared.candidates, shortlist.items.lengths)
            self.meter.record_lap("ranker", "dmr", len(shortlist.rows))
        else:
            scores = shortlist.items.to_padded(shortlist.recall_scores)
        return self._apply_rescorers(batch, shortlist, scores)

    def _apply_rescorers(self, batch: Batch, shortlist: Shortlist, scores: Array) -> Array:
        for stage in _select_applicable_stages(self.stages.rescorers, batch):
            if batch.ranker and (min_logits := stage.compute_min_logits(batch, shortlist, scores)) is not None:
                scores = np.maximum(scores, shortlist.items.to_padded(min_logits, scores.shape[1]))
            if (odds := stage.odds(batch, shortlist)) is not None:
                log_odds = shortlist.items.to_padded(np.log(odds, dtype=np.float32), scores.shape[1])
                scores = scores + log_odds if batch.ranker else scores * np.exp(log_odds)
            self.meter.record_lap("rescorer", stage.name, len(shortlist.rows))
        if not np.isfinite(scores).all():
            raise ArithmeticError("the model returned a score that is NaN or infinite")
        return scores


def _select_applicable_stages[StageType: Stage](stages: Sequence[StageType], batch: Batch) -> list[StageType]:
    return [stage for stage in stages if batch.task in stage.tasks and any(map(stage.applies, batch.queries))]
