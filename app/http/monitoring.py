"""The routes that report on the whole system: status, health and metrics."""

import asyncio
import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from cachetools import TTLCache, cached
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...models.errors import UserError
from ...streams.kafka.cluster import KafkaCluster
from ...streams.monitoring.health import HealthReporter
from ...streams.monitoring.status import build_status_metrics, read_status
from ...streams.state.client.redis_state import RedisState
from ...streams.state.client.retry import StateError
from ...streams.state.suspicious_items import find_suspicious_items
from .routes import build_json_response

SUSPICIOUS_ITEMS_TTL_SECONDS = 5


class _SystemCollector(Collector):
    """Collects the processes' Prometheus metrics and those derived from the system status."""

    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterable[Metric]:
        # Under `up`, the roles share a metrics directory, so that one endpoint exports the metrics of all roles.
        is_multiprocess = "PROMETHEUS_MULTIPROC_DIR" in os.environ
        yield from (MultiProcessCollector(CollectorRegistry()) if is_multiprocess else REGISTRY).collect()
        yield from build_status_metrics(self._status)


class MonitoringRoutes:
    """The handlers of `/v1/status`, `/healthz`, `/livez` and `/metrics`."""

    def __init__(self, state: RedisState, cluster: KafkaCluster, health: HealthReporter) -> None:
        self._state, self._cluster, self._health = state, cluster, health
        self._find_suspicious_items = cached(TTLCache(1, SUSPICIOUS_ITEMS_TTL_SECONDS))(
            lambda: find_suspicious_items(state)
        )
        self._status_lock = asyncio.Lock()
        self._status: dict[str, Any] = {}
        self._status_started_at = -math.inf

    def get_routes(self) -> list[Route]:
        return [
            Route("/v1/status", self.get_status),
            Route("/healthz", self.get_health),
            Route("/livez", self.get_liveness),
            Route("/metrics", self.get_metrics),
        ]

    def _build_status(self) -> dict[str, Any]:
        status = read_status(self._state, self._cluster) | {"suspicious_items": []}
        with suppress(StateError, UserError):  # listed in `problems`
            status["suspicious_items"] = self._find_suspicious_items() if status["stale_rows"] is not None else []
        return status

    async def _read_status(self) -> dict[str, Any]:
        """Return a status read that started after this call. Concurrent callers share one, as it can be slow.

        A read blocks until a timeout when Redis or Kafka is unavailable.
        """
        called_at = time.monotonic()
        async with self._status_lock:
            if self._status_started_at < called_at:
                started_at = time.monotonic()
                self._status = await asyncio.to_thread(self._build_status)
                self._status_started_at = started_at
            return self._status

    async def get_status(self, _: Request) -> Response:
        return build_json_response(await self._read_status())

    async def get_health(self, _: Request) -> Response:
        status = await self._read_status()
        return build_json_response(
            {"healthy": status["healthy"], "problems": status["problems"]}, 200 if status["healthy"] else 503
        )

    async def get_liveness(self, _: Request) -> Response:
        stalls = self._health.list_liveness_problems()
        return build_json_response({"alive": not stalls, "problems": stalls}, 503 if stalls else 200)

    async def get_metrics(self, _: Request) -> Response:
        text = await asyncio.to_thread(generate_latest, _SystemCollector(await self._read_status()))
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
