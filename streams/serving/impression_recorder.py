"""Records which lists were served, for metrics, click-through and experiments."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

from ...models.core.clock import get_wall_clock_ms
from ...models.core.hashing import hash_request_id
from ...models.core.jit import Array
from ...models.core.ragged import to_id_array
from ...models.rules.explore import EXPLORE, ExplorationChannel
from .. import metrics
from ..schema.messages import ResultMessage, ServedList
from ..schema.requests import ParsedRequest
from ..state.client.redis_state import RedisState
from ..state.client.retry import TRANSIENT_ERRORS
from ..state.items.online_catalogue import record_explored_items
from ..state.statistics.attribution import ServedResults, record_impressions

_get_result_labels = attrgetter("cause", "model", "scenario", "arm", "error")


class ImpressionRecorder:
    """Buffers impressions while a batch is ranked, and writes them after its results are sent."""

    def __init__(self, state: RedisState, channel_names: list[str]) -> None:
        self._state = state
        self._channel_names = channel_names
        self._explore_channel_index = channel_names.index(ExplorationChannel.name)
        self._served_results: ServedResults = defaultdict(list)
        self._served_lists: list[ServedList] = []
        self._explored_item_ids: list[int] = []

    def buffer_rankings(
        self, requests: Sequence[ParsedRequest], rankings: Sequence[Array], model_versions: Sequence[str]
    ) -> None:
        for request, ranking, model_version in zip(requests, rankings, model_versions, strict=True):
            if not request.should_record_impressions:
                continue
            query = request.query
            if EXPLORE in query.options:
                self._explored_item_ids += ranking["item"][ranking["channel"] == self._explore_channel_index].tolist()
            if request.cause == "request" or request.scenario:
                self._served_results[model_version, request.scenario, request.arm].append((request.request_id, ranking))
            if request.scenario and (query.user or query.session):
                time = get_wall_clock_ms() if query.time is None else query.time
                request_id = hash_request_id(request.request_id)
                self._served_lists.append(
                    ServedList(
                        time,
                        request.scenario,
                        request.arm,
                        query.user,
                        query.session,
                        request_id,
                        request.experiment_id,
                    )
                )

    def take_served_lists(self) -> list[ServedList]:
        """Return and clear the lists that scenarios have served, which go to the event archive."""
        served_lists, self._served_lists = self._served_lists, []
        return served_lists

    def record_served_results(self, results: Sequence[ResultMessage]) -> None:
        """Update the metrics and write the buffered impressions to Redis. Call this after the results were sent."""
        result_counts = Counter(_get_result_labels(part) for result in results for part in result.lists or (result,))
        for (cause, model, scenario, arm, error), count in result_counts.items():
            metrics.RESULTS.labels(cause, "error" if error else (model or "").split("-")[0]).inc(count)
            if model and scenario:
                metrics.SCENARIO_RESULTS.labels(scenario, arm or "").inc(count)
        served_results, explored_item_ids = self._served_results, self._explored_item_ids
        self._served_results, self._explored_item_ids = defaultdict(list), []
        with suppress(*TRANSIENT_ERRORS):  # a failure to write statistics must not delay results
            for labels, count in record_impressions(self._state, served_results, self._channel_names).items():
                metrics.SCENARIO_LISTS.labels(*labels).inc(count)
            if explored_item_ids:
                record_explored_items(self._state, to_id_array(explored_item_ids))
