"""The HTTP server: the API, health and metrics routes behind the authentication middleware."""

import logging
import signal
import socket
from contextlib import closing
from functools import partial

import uvicorn
from starlette.applications import Starlette
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp

from ...models.errors import UserError
from ...streams.kafka.bounded_producer import BoundedProducer
from ...streams.kafka.cluster import KafkaCluster
from ...streams.monitoring.health import HealthReporter
from ...streams.schema.requests import RequestParser
from ...streams.serving.recommender import Recommender
from ...streams.state.client.redis_state import RedisState
from .admission import AdmissionMiddleware
from .auth import AuthMiddleware
from .batcher import MicroBatcher
from .client import format_base_url
from .connections import IDLE_TIMEOUT_SECONDS
from .dashboard import DashboardRoutes
from .errors import EXPECTED_ERRORS
from .fast_path import FastPathProtocol
from .ingestion import IngestionRoutes
from .items import ItemRoutes
from .list_sender import ListSender
from .monitoring import MonitoringRoutes
from .openapi import build_json_schema, build_openapi_document, get_topic_message_types
from .public import build_public_app
from .reports import ReportRoutes
from .routes import RecommendationRoutes, build_json_response, handle_error
from .scenarios import ScenarioRoutes
from .visitors import VisitorRoutes

log = logging.getLogger(__name__)


def build_routes(
    state: RedisState, cluster: KafkaCluster, producer: BoundedProducer, batcher: MicroBatcher, health: HealthReporter
) -> tuple[list[BaseRoute], ASGIApp]:
    """Return the routes of the API key, and the app of the public key."""
    message_types = get_topic_message_types(state.settings)
    recommendation, ingestion = RecommendationRoutes(state.settings, batcher), IngestionRoutes(state, producer)
    routes = [
        *recommendation.get_routes(),
        *ingestion.get_routes(),
        *MonitoringRoutes(state, cluster, health).get_routes(),
        *ItemRoutes(state).get_routes(),
        *VisitorRoutes(state, producer).get_routes(),
        *ScenarioRoutes(state, batcher, producer).get_routes(),
        *ReportRoutes(state).get_routes(),
        *DashboardRoutes(state, cluster, batcher).get_routes(),
        Route("/openapi.json", build_json_response(build_openapi_document(message_types))),
        *(
            Route(f"/schemas/{topic}.json", build_json_response(build_json_schema(message_type)))
            for topic, message_type in message_types.items()
        ),
    ]
    return routes, build_public_app(state.settings, recommendation, ingestion)


def run_server(state: RedisState, cluster: KafkaCluster) -> None:
    """Run the `serve` role until SIGINT or SIGTERM."""
    settings = state.settings
    recommender = Recommender(state)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise UserError(
            f"can't listen on {settings.host}:{settings.port} ({error.strerror}): choose another --port"
        ) from error
    producer = BoundedProducer(settings)
    list_sender = ListSender(producer)
    batcher = MicroBatcher(recommender, list_sender.enqueue_lists, settings.threads)

    def report_health() -> None:
        recommender.report_health(health)
        health.faults["lists"] = list_sender.error_message
        health.record_progress()

    health = HealthReporter("serve", state, lambda: batcher.schedule_callback(report_health), listen=False)
    routes, public_app = build_routes(state, cluster, producer, batcher, health)
    api_app = Starlette(routes=routes, exception_handlers=dict.fromkeys(EXPECTED_ERRORS, handle_error))
    app = AuthMiddleware(AdmissionMiddleware(api_app), public_app, settings)
    config = uvicorn.Config(
        app,
        http=partial(FastPathProtocol, app, RequestParser(settings), batcher),  # type: ignore[arg-type]
        access_log=False,
        log_config=None,
        lifespan="off",
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=IDLE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=5,
    )
    log.info("listening at %s", format_base_url(settings.host, listener.getsockname()[1]))
    # uvicorn re-raises the signal after it stops, which would skip the role's deregistration in Redis.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: None)
    with health, closing(producer), closing(list_sender):
        uvicorn.Server(config).run([listener])
