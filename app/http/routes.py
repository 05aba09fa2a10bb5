"""The recommendation routes, and the request and response helpers that all routes use."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...models.core.ids import parse_external_id
from ...models.errors import UserError
from ...streams import metrics
from ...streams.config import Settings
from ...streams.schema.decode import format_rejection_reason
from ...streams.schema.messages import (
    DEFAULT_RESULT_COUNT,
    INTERNAL_ERROR,
    MAX_RECORD_BYTES,
    MAX_RESULT_COUNT,
    Neighbour,
    ResultMessage,
    Similar,
)
from ...streams.schema.requests import ParsedRequest, RequestParser
from .batcher import MicroBatcher
from .errors import map_error_to_status

RECOMMEND_PATH = "/v1/recommend"
HTTP_LATENCY = metrics.LATENCY.labels("http")


def build_json_response(value: Any, status_code: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status_code, media_type="application/json")


async def handle_error(_: Request, error: Exception) -> Response:
    status_code, reason = map_error_to_status(error)
    response = build_json_response({"error": reason}, status_code)
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def get_required_id(request: Request, parameter_name: str) -> str:
    """Return the external id in the query parameter `parameter_name`. Raise `UserError` if it is missing."""
    external_id = parse_external_id(request.query_params.get(parameter_name), parameter_name)
    if external_id is None:
        raise UserError(f"the query parameter {parameter_name} is missing")
    return external_id


def parse_count_parameter(request: Request, default: int = DEFAULT_RESULT_COUNT) -> int:
    """Return the query parameter `n`, or `default` if it is absent."""
    text = request.query_params.get("n") or str(default)
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_RESULT_COUNT):
        raise UserError(f"n must be a whole number from 1 to {MAX_RESULT_COUNT}")
    return int(text)


def append_body_chunk(body: bytearray, chunk: bytes, max_bytes: int = MAX_RECORD_BYTES) -> None:
    """Append `chunk` to `body`. Raise HTTP 413 if `body` then exceeds `max_bytes`."""
    body += chunk
    if len(body) > max_bytes:
        raise HTTPException(413, f"the body is larger than {max_bytes:,} bytes")


async def read_body(request: Request, max_bytes: int = MAX_RECORD_BYTES) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        append_body_chunk(body, chunk, max_bytes)
    return bytes(body)


@contextmanager
def convert_to_user_error(prefix: str = "") -> Iterator[None]:
    """Re-raise any exception of the block as a `UserError`."""
    try:
        yield
    except Exception as error:
        raise UserError(prefix + format_rejection_reason(error)) from error


def parse_request(body: bytes, parser: RequestParser) -> ParsedRequest:
    try:
        return parser.parse_request(body or b"{}")
    except Exception as error:  # as `convert_to_user_error` does, at a fraction of its cost
        raise UserError(format_rejection_reason(error)) from error


def get_status_code(result: ResultMessage) -> int:
    return 200 if result.error is None else 500 if result.error.startswith(INTERNAL_ERROR) else 400


class RecommendationRoutes:
    """The handlers of `/v1/recommend` and `/v1/similar`."""

    def __init__(self, settings: Settings, batcher: MicroBatcher) -> None:
        self._batcher = batcher
        self._parser = RequestParser(settings)

    def get_routes(self) -> list[Route]:
        return [
            Route(RECOMMEND_PATH, self.post_recommend, methods=["POST"]),
            Route("/v1/similar", self.get_similar_items),
        ]

    async def post_recommend(self, request: Request) -> Response:
        """Handle a request through ASGI. Most requests are handled by `fast_path.py` instead."""
        body = await read_body(request)
        return await self.respond(parse_request(body, self._parser), len(body))

    async def respond(self, request: ParsedRequest, byte_count: int) -> Response:
        started_at = time.perf_counter()
        result = await self._batcher.fetch_result(request, byte_count)
        HTTP_LATENCY.observe(time.perf_counter() - started_at)
        return build_json_response(result, get_status_code(result))

    async def get_similar_items(self, request: Request) -> Response:
        external_id = get_required_id(request, "item_id")
        neighbour_count = parse_count_parameter(request)
        neighbours = await self._batcher.call_recommender(
            lambda recommender: recommender.items.read_similar_items(external_id, neighbour_count)
        )
        return build_json_response(Similar(external_id, [Neighbour(*neighbour) for neighbour in neighbours]))
