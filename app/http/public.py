"""The routes that the public key may use. They form an app of their own, so that any other route is closed to it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from ...models.catalogue.values import as_text
from ...models.config import IMPRESSION, PURCHASE
from ...streams.config import Settings
from ...streams.schema.decode import validate_record_size
from ...streams.schema.event import PRICED_TYPES, Event
from ...streams.schema.requests import RequestParser
from .admission import AdmissionMiddleware
from .errors import EXPECTED_ERRORS
from .ingestion import IngestionRoutes
from .rate_limits import EventRateLimiter
from .routes import RECOMMEND_PATH, RecommendationRoutes, convert_to_user_error, handle_error, parse_request, read_body
from .user_tokens import UserTokenVerifier

PUBLIC_LIST_FIELDS = frozenset(["scenario", "anchors", "recent", "exclude", "query"])
PUBLIC_REQUEST_FIELDS = PUBLIC_LIST_FIELDS | {"session_id", "user_token", "lists"}
PUBLIC_EVENT_FIELDS = frozenset(
    ["item_id", "session_id", "user_token", "timestamp", "type", "dwell", "request_id", "context", "user_agent"]
) | {"value", "order_id", "currency", "quantity", "price", "rating"}
MAX_PUBLIC_BODY_BYTES = 64 << 10  # what a browser can send while a page unloads
IMPRESSION_COST = 0.1  # of one event, since a page shows many items and an impression changes no similarity
PREFLIGHT_MAX_AGE_SECONDS = 7200


def build_public_app(settings: Settings, recommendation: RecommendationRoutes, ingestion: IngestionRoutes) -> ASGIApp:
    routes = PublicRoutes(settings, recommendation, ingestion).get_routes()
    app = Starlette(
        routes=routes,
        exception_handlers=dict.fromkeys(EXPECTED_ERRORS, handle_error) | {404: _refuse_route, 405: _refuse_route},
    )
    app.router.redirect_slashes = False
    cors_app = CORSMiddleware(
        AdmissionMiddleware(app),
        allow_origins=settings.allow_origin,
        allow_methods=["POST"],
        allow_headers=["Authorization"],
        expose_headers=["Retry-After"],
        max_age=PREFLIGHT_MAX_AGE_SECONDS,
    )
    return ProxyHeadersMiddleware(cors_app, list(settings.trusted_proxy))  # type: ignore[arg-type, return-value]


async def _refuse_route(request: Request, _: Exception) -> Response:
    reason = f"the public key can only POST to /v1/events and {RECOMMEND_PATH}"
    return await handle_error(request, HTTPException(403, reason))


class PublicRoutes:
    """Checks a page's message against the public fields, and passes it on as one with the API key."""

    def __init__(self, settings: Settings, recommendation: RecommendationRoutes, ingestion: IngestionRoutes) -> None:
        self._recommendation, self._ingestion = recommendation, ingestion
        self._parser = RequestParser(settings)
        self._token_verifier = UserTokenVerifier(settings.api_key)
        self._rate_limiter = EventRateLimiter(settings)
        self._allows_purchases = settings.public_purchases

    def get_routes(self) -> list[Route]:
        return [
            Route(RECOMMEND_PATH, self.post_recommend, methods=["POST"]),
            Route("/v1/events", self.post_events, methods=["POST"]),
        ]

    async def post_recommend(self, request: Request) -> Response:
        fields = await _read_json(request, dict[str, Any])
        _check_fields(fields, PUBLIC_REQUEST_FIELDS)
        with convert_to_user_error("lists: "):
            lists = msgspec.convert(fields.get("lists") or [{}], list[dict[str, Any]])
        for list_fields in lists:
            _check_fields(list_fields, PUBLIC_LIST_FIELDS)
            if not (list_fields.get("scenario") or fields.get("scenario")):
                raise HTTPException(403, "with the public key, a request must name a stored scenario")
        if token := fields.pop("user_token", None):
            fields["user_id"] = self._token_verifier.read_user_id(token)
        body = msgspec.json.encode(fields)
        return await self._recommendation.respond(
            parse_request(body, self._parser).replace_in_lists(is_public=True), len(body)
        )

    async def post_events(self, request: Request) -> Response:
        message = await _read_json(
            request, Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)] | dict[str, Any]
        )
        read_user_id = cache(self._token_verifier.read_user_id)
        costs_by_session: dict[int, float] = defaultdict(float)
        for event in message if isinstance(message, list) else [message]:
            _check_fields(event, PUBLIC_EVENT_FIELDS)
            if token := event.pop("user_token", None):
                event["user_id"] = read_user_id(str(token))
            visitor = hash(as_text(event.get("user_id") or event.get("session_id")))
            costs_by_session[visitor] += IMPRESSION_COST if event.get("type") == IMPRESSION else 1
        self._rate_limiter.consume_events(costs_by_session, request.client.host if request.client else "")
        return await self._ingestion.accept_events(msgspec.json.encode(message), self._check_orders)

    def _check_orders(self, events: Sequence[Event]) -> None:
        """Refuse refunds, which would apply to any visitor's order with that `order_id`."""
        for event in events:
            is_allowed = self._allows_purchases and event.type == PURCHASE and (event.value or 0) >= 0
            if event.type in PRICED_TYPES and not is_allowed:
                raise HTTPException(403, f"the public key does not allow this {event.type}: send it with the API key")


async def _read_json(request: Request, body_type: Any) -> Any:
    body = await read_body(request, MAX_PUBLIC_BODY_BYTES)
    with convert_to_user_error():
        return msgspec.json.decode(validate_record_size(body), type=body_type)


def _check_fields(fields: dict[str, Any], public_names: frozenset[str]) -> None:
    if names := [name for name, value in fields.items() if name not in public_names and value is not None]:
        advice = "send a user_token" if "user_id" in names else f"it allows {', '.join(sorted(public_names))}"
        raise HTTPException(403, f"the public key does not allow {min(names)[:60]!r}: {advice}")
