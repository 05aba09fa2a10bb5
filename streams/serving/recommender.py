"""Serves batches of requests from the state in Redis, for the scoring worker and the HTTP API."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec

from ...models.errors import UserError
from ...models.executor.threads import ThreadedPipeline
from .. import metrics
from ..monitoring.health import HealthReporter
from ..registry import ModelError
from ..schema.messages import INTERNAL_ERROR, RECALL_ORDER, EncodedResult, ResultMessage
from ..schema.requests import ParsedRequest
from ..state.client.redis_state import RedisState
from ..state.client.retry import TRANSIENT_ERRORS
from ..state.online_store import OnlineStore
from .explanations import rank_requests
from .impression_recorder import ImpressionRecorder
from .item_lookup import ItemLookup
from .model_loader import ModelLoader
from .pages import ServedResult, serve_pages
from .result_builder import ResultBuilder
from .scenarios import ScenarioResolver

log = logging.getLogger(__name__)


class Recommender:
    """Applies scenarios, runs the pipeline and builds results. It is not thread-safe."""

    def __init__(self, state: RedisState) -> None:
        self.store = OnlineStore(state)
        self._threaded_pipeline = ThreadedPipeline(self.store, state.settings, state.settings.threads)
        self.pipeline = self._threaded_pipeline.pipelines[0]
        self.models = ModelLoader(state.settings)
        self.scenarios = ScenarioResolver(state)
        self.items = ItemLookup(self.store)
        self.impressions = ImpressionRecorder(state, self.pipeline.stages.channel_names)
        self._result_builder = ResultBuilder(self.pipeline, self.items)

    def recommend_batch(self, requests: Sequence[ParsedRequest]) -> list[ResultMessage]:
        """Return the results of `serve_batch`, with their items decoded."""
        return msgspec.json.decode(msgspec.json.encode(self.serve_batch(requests)), type=list[ResultMessage])

    def serve_batch(self, requests: Sequence[ParsedRequest]) -> list[EncodedResult]:
        """Return one result per request. Raise only if Redis is unavailable or its state config does not match."""
        return serve_pages(requests, self.scenarios.apply_scenarios, self._serve_lists)

    def _serve_lists(self, requests: Sequence[ParsedRequest]) -> list[ServedResult]:
        requests_by_model: dict[str | None, dict[int, ParsedRequest]] = defaultdict(dict)
        results: dict[int, ServedResult] = {}
        for request_index, request in enumerate(requests):
            requests_by_model[request.model][request_index] = request
        for requested_model, group in requests_by_model.items():
            results.update(zip(group, self._recommend_with_model(requested_model, list(group.values())), strict=True))
        return [results[request_index] for request_index in range(len(requests))]

    def _recommend_with_model(self, requested_model: str | None, requests: list[ParsedRequest]) -> list[ServedResult]:
        """Rank `requests` with `requested_model`, or with the active model if it is None."""
        try:
            version, ranker = self.models.get_model(requested_model)
            rankings = rank_requests(requests, partial(self._threaded_pipeline.recommend_batch, ranker=ranker))
        except ModelError as error:
            return [ServedResult(request.build_result(error=str(error))) for request in requests]
        except (*TRANSIENT_ERRORS, UserError):
            raise
        except Exception as error:
            return self._recover_from_failure(requested_model, requests, error)
        if requested_model is None and ranker is None:
            metrics.FALLBACK_RESULTS.inc(len(requests))
        results = self._result_builder.build_results(requests, rankings, version, ranker)
        self.impressions.buffer_rankings(requests, rankings, [result.model or version for result in results])
        return list(map(ServedResult, results, rankings, strict=True))

    def _recover_from_failure(
        self, requested_model: str | None, requests: list[ParsedRequest], error: Exception
    ) -> list[ServedResult]:
        """Fall back to recall order after `error`. If recall order itself failed, retry the requests one by one."""
        if requested_model != RECALL_ORDER:
            version = requested_model or self.models.active_model[0]
            results = self._recommend_with_model(RECALL_ORDER, requests)
            metrics.FALLBACK_RESULTS.inc(len(requests))
            if version != RECALL_ORDER and not any(result.error for result, _ in results):
                self.models.handle_inference_error(version, error)
            return results
        if len(requests) > 1:  # isolate the request that fails
            return [self._recommend_with_model(requested_model, [request])[0] for request in requests]
        log.error("request %s failed", requests[0].request_id, exc_info=error)
        return [ServedResult(requests[0].build_result(error=f"{INTERNAL_ERROR}: {type(error).__name__}"))]

    def report_health(self, health: HealthReporter) -> None:
        """Report the model's health, synchronise the store and export stage metrics.

        Call this about every second, between batches.
        """
        self.models.report_health(health)
        with suppress(*TRANSIENT_ERRORS, UserError):  # an idle replica must apply invalidations to keep its cache
            self.store.sync_caches()
        for pipeline in self._threaded_pipeline.pipelines:
            for labels, totals in pipeline.meter.drain_totals().items():
                metrics.STAGE_SECONDS.labels(*labels).inc(totals.seconds)
                metrics.STAGE_ITEMS.labels(*labels).inc(totals.item_count)
