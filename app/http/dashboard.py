"""The dashboard's static files and its private routes, which are not part of the public API."""

import json
import re
import time
from contextlib import closing, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from ...models.catalogue.tokenizer import UNAVAILABLE_TITLE_FIELD, parse_search_text
from ...models.core.clock import get_wall_clock_ms
from ...models.core.hashing import hash_session_id, hash_user_id
from ...models.errors import UserError
from ...streams.kafka.cluster import KafkaCluster
from ...streams.schema.experiments import build_revision
from ...streams.schema.messages import MAX_QUERY_LENGTH, MAX_RESULT_COUNT, RejectedMessage
from ...streams.schema.requests import ParsedRequest, RequestParser
from ...streams.schema.scenario import Scenario, validate_scenario
from ...streams.serving.arm_assigner import assign_arms
from ...streams.serving.diagnostics import trace_request
from ...streams.serving.recommender import Recommender
from ...streams.state.client.redis_state import RedisState
from ...streams.state.lookup import check_visitors_erased
from ...streams.state.scenarios import read_scenario
from .batcher import MicroBatcher
from .routes import build_json_response, convert_to_user_error, parse_request, read_body
from .sampler import MetricsSampler

STATIC_DIRECTORY = Path(__file__).parent / "static"
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: http: https:; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
}
MAX_REJECTED_RECORDS = 10


@lru_cache(MAX_REJECTED_RECORDS)
def _extract_possible_visitor_ids(text: str) -> list[int]:
    """Return the hashed user and session ids of every token and string literal in `text`.

    A rejected record may be invalid JSON or have unknown fields, so any part of it may be a visitor's id.
    """
    external_ids = set(re.findall(r"[^\s\"',;:=\[\]{}]+", text))
    for string_literal in re.findall(r'"(?:[^"\\]|\\.)*"', text):
        with suppress(ValueError):
            external_ids.add(json.loads(string_literal).encode(errors="replace").decode())
    return [hash_id(external_id) for external_id in external_ids for hash_id in (hash_user_id, hash_session_id)]


class PreviewRequest(msgspec.Struct):
    """The body of `POST /dashboard/preview`."""

    request: msgspec.Raw
    scenario: dict[str, Any] | None = None  # a scenario body, which may be unsaved
    arm: str | None = None  # by default, the visitor's


class DashboardRoutes:
    """The handlers of `/`, `/static` and `/dashboard`."""

    def __init__(self, state: RedisState, cluster: KafkaCluster, batcher: MicroBatcher) -> None:
        self._settings = state.settings
        self._cluster = cluster
        self._batcher = batcher
        self._sampler = MetricsSampler(state, cluster)
        self._state = state
        self._parser = RequestParser(state.settings)
        self._rejected_cache: tuple[Any, list[dict[str, Any]]] = None, []

    def get_routes(self) -> list[BaseRoute]:
        return [
            Route("/", lambda _: FileResponse(STATIC_DIRECTORY / "index.html", headers=SECURITY_HEADERS)),
            Mount("/static", StaticFiles(directory=STATIC_DIRECTORY)),
            Route("/dashboard/items", self.get_item_attributes, methods=["POST"]),
            Route("/dashboard/session", self.get_session_trace, methods=["POST"]),
            Route("/dashboard/preview", self.get_preview, methods=["POST"]),
            Route("/dashboard/unavailable", self.search_unavailable_items),
            Route("/dashboard/settings", build_json_response({"events": self._settings.dashboard_events})),
            Route("/dashboard/pulse", self.get_metric_samples),
            Route("/dashboard/rejected", self.get_rejected_records),
        ]

    async def get_item_attributes(self, request: Request) -> Response:
        body = await read_body(request)
        with convert_to_user_error():
            external_ids = msgspec.json.decode(
                body, type=Annotated[list[str], msgspec.Meta(max_length=MAX_RESULT_COUNT)]
            )
        return build_json_response(
            await self._batcher.call_recommender(lambda recommender: recommender.items.read_attributes(external_ids))
        )

    async def get_session_trace(self, request: Request) -> Response:
        parsed = parse_request(await read_body(request), self._parser)
        return build_json_response(
            await self._batcher.call_recommender(
                lambda recommender: trace_request(recommender, parsed, self._settings.max_triggers)
            )
        )

    async def get_preview(self, request: Request) -> Response:
        """Return a result without recording impressions. The page displays any `error`, so the status is 200."""
        body = await read_body(request)
        try:
            with convert_to_user_error():
                preview = msgspec.json.decode(body, type=PreviewRequest)
                parsed = self._parser.parse_request(bytes(preview.request)).replace_in_lists(
                    should_record_impressions=False
                )
                if preview.scenario is not None:
                    validate_scenario(parsed.scenario or "", preview.scenario, self._parser)
        except UserError as error:
            return build_json_response({"error": str(error)})
        return build_json_response(await self._batcher.call_recommender(partial(self._serve_preview, preview, parsed)))

    def _serve_preview(self, preview: PreviewRequest, parsed: ParsedRequest, recommender: Recommender) -> Any:
        """Serve `parsed` as if the preview's scenario were saved now."""
        if preview.scenario is not None and parsed.scenario:
            current = read_scenario(self._state, parsed.scenario)
            record = build_revision(parsed.scenario, preview.scenario, current, get_wall_clock_ms())
            scenario = Scenario(record, self._parser)
            arm = scenario.arms.get(preview.arm or "") or assign_arms(self._state, scenario, [parsed])[0]
            outcome = recommender.scenarios.apply_arm(parsed, scenario, arm)
            if isinstance(outcome, UserError):
                return {"error": str(outcome)}
            parsed = outcome
        return recommender.recommend_batch([parsed])[0]

    async def search_unavailable_items(self, request: Request) -> Response:
        text = request.query_params.get("text", "")[:MAX_QUERY_LENGTH]
        terms = parse_search_text(text, self._state.stem, field=UNAVAILABLE_TITLE_FIELD).words
        return build_json_response(
            await self._batcher.call_recommender(lambda recommender: recommender.items.find_items_with_terms(terms))
        )

    async def get_metric_samples(self, _: Request) -> Response:
        return build_json_response(list(self._sampler.samples))

    def get_rejected_records(self, _: Request) -> Response:
        """Return the latest rejected records, except those that may contain a forgotten visitor's id."""
        end_offsets = self._cluster.fetch_offsets(
            self._cluster.list_partitions([self._settings.get_topic_name("rejected")])
        )
        if end_offsets != self._rejected_cache[0]:
            self._rejected_cache = end_offsets, self._read_rejected_records(end_offsets)
        return build_json_response(
            [
                record
                for record in self._rejected_cache[1]
                if not any(check_visitors_erased(self._state, _extract_possible_visitor_ids(record["input"])))
            ]
        )

    def _read_rejected_records(self, end_offsets: dict[Any, int]) -> list[dict[str, Any]]:
        earliest_offsets = self._cluster.fetch_offsets(end_offsets, latest=False)
        records = []
        start_offsets = {
            partition: max(earliest_offsets[partition], end_offset - MAX_REJECTED_RECORDS)
            for partition, end_offset in end_offsets.items()
        }
        expected_count = sum(end_offsets.values()) - sum(start_offsets.values())
        deadline = time.monotonic() + 3
        with closing(self._cluster.create_assigned_consumer(start_offsets, fetch_max_wait_ms=50)) as consumer:
            while len(records) < expected_count and time.monotonic() < deadline:
                records += [record for partition_records in consumer.poll(100).values() for record in partition_records]
        rejected_records = []
        for record in sorted(records, key=lambda record: -record.timestamp)[:MAX_REJECTED_RECORDS]:
            try:
                rejected_records.append(
                    {
                        "time": record.timestamp,
                        **msgspec.to_builtins(msgspec.json.decode(record.value or b"", type=RejectedMessage)),
                    }
                )
            except Exception:
                continue  # another producer wrote a record of an unknown format to this topic
        return rejected_records
