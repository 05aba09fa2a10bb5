"""`POST /v1/events` and `POST /v1/items`, which respond after Kafka acknowledges the elements.

The validated bytes are forwarded unchanged, so `ingest` accepts exactly the same elements.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...models.core.clock import get_wall_clock_ms
from ...models.core.hashing import hash_session_id, hash_user_id
from ...models.errors import UserError
from ...streams import metrics
from ...streams.kafka.bounded_producer import BoundedProducer, OutgoingRecord, wait_for_delivery
from ...streams.kafka.topics import encode_rejection
from ...streams.schema.decode import DecodeResult, decode_events, decode_items
from ...streams.schema.event import Event
from ...streams.schema.messages import MAX_FIELDS, Accepted, Refused
from ...streams.state.admission import DIGEST_BYTES, FORGOTTEN, NO_DIGEST, resolve_event_times
from ...streams.state.client.redis_state import RedisState
from ...streams.state.client.retry import TRANSIENT_ERRORS
from .routes import build_json_response, read_body

ADMISSION_TIMEOUT_SECONDS = 2
MAX_INLINE_BYTES = 4000  # a larger body is decoded on a thread, so that it doesn't stall the event loop
FORGOTTEN_REASON = "the visitor was forgotten, so their events are discarded"


class IngestionRoutes:
    """The handlers that validate events and catalogue updates and produce them to Kafka."""

    def __init__(self, state: RedisState, producer: BoundedProducer) -> None:
        self._state, self._producer = state, producer
        self._decoder_executor = ThreadPoolExecutor(1, "decoder")
        self._redis_executor = ThreadPoolExecutor(1, "admission")

    def get_routes(self) -> list[Route]:
        return [
            Route("/v1/events", self.post_events, methods=["POST"]),
            Route("/v1/items", self.post_items, methods=["POST"]),
        ]

    async def post_events(self, request: Request) -> Response:
        return await _wait_and_respond(*await self._submit_events(await read_body(request)))

    async def accept_events(self, body: bytes, check_events: Callable[[Sequence[Event]], None]) -> Response:
        """Like `post_events`, but store nothing if `check_events` raises."""
        return await _wait_and_respond(*await self._submit_events(body, check_events))

    async def post_items(self, request: Request) -> Response:
        return await _wait_and_respond(*await self._submit_items(await read_body(request)))

    async def _decode_body[Element](
        self, body: bytes, decode: Callable[[], DecodeResult[Element]]
    ) -> DecodeResult[Element]:
        if len(body) <= MAX_INLINE_BYTES:
            return decode()
        return await asyncio.get_running_loop().run_in_executor(self._decoder_executor, decode)

    async def _submit_items(self, body: bytes) -> tuple[Future[None], Accepted]:
        date_order = self._state.settings.date_order
        decoded = await self._decode_body(body, lambda: decode_items(body, get_wall_clock_ms(), 0, date_order))
        # Use one partition: of two updates in the same millisecond, the one with the higher offset applies.
        records = (
            [OutgoingRecord("items", _join_elements(decoded.accepted_elements), 0)] if decoded.accepted_elements else []
        )
        return self._submit_records("items", records, decoded, [])

    async def _submit_events(
        self, body: bytes, check_events: Callable[[Sequence[Event]], None] | None = None
    ) -> tuple[Future[None], Accepted]:
        now = get_wall_clock_ms()
        decoded = await self._decode_body(body, lambda: decode_events(body, now, self._state.settings))
        if check_events:
            check_events(decoded.messages)
        visitor_ids = list(map(_get_visitor_id, decoded.messages))
        default_times = await self._fetch_default_times(_compute_digests(visitor_ids, decoded, now), now)
        elements_by_time: dict[int, list[Any]] = defaultdict(list)
        forgotten_rejections = []
        for visitor_id, index, element in zip(
            visitor_ids, decoded.accepted_indices, decoded.accepted_elements, strict=True
        ):
            timestamp = default_times.get(visitor_id, now)
            if timestamp == FORGOTTEN:  # `ingest` still reads the event, to forget its session too
                forgotten_rejections.append(Refused(index, FORGOTTEN_REASON))
            elements_by_time[now if timestamp == FORGOTTEN else timestamp].append(element)
        records = [
            OutgoingRecord("events", _join_elements(elements), timestamp=timestamp)
            for timestamp, elements in elements_by_time.items()
        ]
        return self._submit_records("events", records, decoded, forgotten_rejections)

    async def _fetch_default_times(self, digests: dict[int, bytes], now: int) -> dict[int, int]:
        """Return the result of `admit_events`, or an empty dict if Redis is unavailable: ingestion must continue."""
        with suppress(TimeoutError, UserError, *TRANSIENT_ERRORS):
            admission = asyncio.get_running_loop().run_in_executor(
                self._redis_executor, resolve_event_times, self._state, digests, now
            )
            return await asyncio.wait_for(admission, ADMISSION_TIMEOUT_SECONDS)
        return {}

    def _submit_records(
        self, topic: str, records: list[OutgoingRecord], decoded: DecodeResult[Any], forgotten_rejections: list[Refused]
    ) -> tuple[Future[None], Accepted]:
        """Submit `records`, and the invalid elements to the `rejected` topic. Return the delivery and the response.

        Neither references `decoded`, so it can be freed before Kafka acknowledges the records.
        """
        records += [
            OutgoingRecord("rejected", encode_rejection(rejected_element, f"POST /v1/{topic}"))
            for rejected_element in decoded.rejected
        ]
        rejections = [
            *(Refused(rejected_element.element, rejected_element.reason) for rejected_element in decoded.rejected),
            *forgotten_rejections,
        ]
        rejections.sort(key=lambda rejected_element: rejected_element.element or 0)
        accepted_count = len(decoded.messages) - len(forgotten_rejections)
        ignored_fields = sorted(decoded.omitted.fields)[:MAX_FIELDS] or None
        skipped_count = sum(decoded.omitted.skipped.values())
        if skipped_count:
            metrics.SKIPPED_EVENTS.inc(skipped_count)
        error = rejections[0].reason if rejections and not (accepted_count or skipped_count) else None
        warnings = [*decoded.omitted.ambiguities.values(), *decoded.omitted.unparsed.values()][:MAX_FIELDS] or None
        return self._producer.submit_records(records), Accepted(
            accepted_count, rejections, ignored_fields, skipped_count, warnings, error
        )


async def _wait_and_respond(delivery: Future[None], result: Accepted) -> Response:
    await wait_for_delivery(delivery)
    metrics.REJECTED_RECORDS.inc(
        sum(rejected_element.reason != FORGOTTEN_REASON for rejected_element in result.rejected)
    )
    return build_json_response(result, 400 if result.error else 202)


def _get_visitor_id(event: Event) -> int:
    return hash_user_id(event.user_id) or hash_session_id(event.session_id)


def _compute_digests(visitor_ids: Sequence[int], decoded: DecodeResult[Event], default_time: int) -> dict[int, bytes]:
    """Return, per visitor id, a digest of the elements whose timestamp is `default_time`."""
    digests = dict.fromkeys(visitor_ids, NO_DIGEST)
    for visitor_id, event, element in zip(visitor_ids, decoded.messages, decoded.accepted_elements, strict=True):
        if event.timestamp == default_time:
            digests[visitor_id] = blake2b(digests[visitor_id] + bytes(element), digest_size=DIGEST_BYTES).digest()
    return digests


def _join_elements(elements: Sequence[Any]) -> bytes:
    return b"[%b]" % b",".join(elements) if len(elements) > 1 else bytes(elements[0])
