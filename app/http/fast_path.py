"""Handles `POST /v1/recommend` in the protocol class, because the ASGI stack would cost as much CPU as recall.

Any other request, such as an unauthorised or a pipelined one, goes through ASGI.
"""

import asyncio
import logging
import time
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from ...streams.schema.messages import INTERNAL_ERROR
from ...streams.schema.requests import RequestParser
from .auth import ACCESS_HEADERS, AuthMiddleware
from .batcher import MicroBatcher, ResultOrError
from .connections import BoundedProtocol
from .errors import EXPECTED_ERRORS, map_error_to_status
from .routes import HTTP_LATENCY, RECOMMEND_PATH, append_body_chunk, get_status_code, parse_request

log = logging.getLogger(__name__)

_RECOMMEND_PATH_BYTES = RECOMMEND_PATH.encode()
_RESPONSE_HEAD_FORMAT = b"%b%bcontent-length: %d\r\ncontent-type: application/json\r\n\r\n"


class _RequestCycle:
    """The attributes of uvicorn's `RequestResponseCycle` that it reads to queue the next request or to shut down."""

    response_started = response_complete = disconnected = False
    message_event = asyncio.Event()  # never awaited

    def __init__(self, keep_alive: bool) -> None:
        self.keep_alive = keep_alive
        self.started_at = time.perf_counter()


class FastPathProtocol(BoundedProtocol):
    """An HTTP protocol that submits recommendation requests directly to the micro-batcher."""

    parser: Any

    def __init__(
        self,
        auth_middleware: AuthMiddleware,
        request_parser: RequestParser,
        batcher: MicroBatcher,
        **protocol_options: Any,
    ) -> None:
        super().__init__(**protocol_options)
        self._auth_middleware = auth_middleware
        self._request_parser = request_parser
        self._batcher = batcher
        self._fast_path_cycle = _RequestCycle(keep_alive=True)
        self._authorized_headers: list[tuple[bytes, bytes]] | None = None
        self._body: bytearray | None = None  # None unless a fast-path body is being received

    def start_request(self) -> None:
        if not self._can_use_fast_path():
            return super().start_request()
        self._fast_path_cycle = _RequestCycle(
            self.parser.get_http_version() == "1.1" and self.parser.should_keep_alive()
        )
        self.cycle = self._fast_path_cycle  # type: ignore[assignment]
        self._body = bytearray()

    def _can_use_fast_path(self) -> bool:
        return (
            self.url == _RECOMMEND_PATH_BYTES
            and self.parser.get_method() == b"POST"
            and (self.cycle is None or self.cycle.response_complete)
            and not (self.expect_100_continue or self.flow.write_paused)
            and self._is_authorized()
        )

    def _is_authorized(self) -> bool:
        """Check access. A client repeats its headers, so the connection caches the last authorised ones."""
        headers = [header for header in self.headers if header[0] in ACCESS_HEADERS]
        if headers != self._authorized_headers and self._auth_middleware.has_full_access(RECOMMEND_PATH, headers):
            self._authorized_headers = headers
        return headers == self._authorized_headers

    def on_body(self, body: bytes) -> None:
        if self._body is None:
            return super().on_body(body)
        try:
            append_body_chunk(self._body, body)
        except EXPECTED_ERRORS as error:
            self._body = None
            self._send_response(error)

    def on_message_complete(self) -> None:
        body, self._body = self._body, None
        super().on_message_complete()
        if body is not None:
            try:
                self._batcher.submit_request(
                    parse_request(bytes(body), self._request_parser), len(body), self._send_response
                )
            except EXPECTED_ERRORS as error:
                self._send_response(error)

    def _send_response(self, outcome: ResultOrError) -> None:
        cycle = self._fast_path_cycle
        cycle.response_complete = True
        if self.transport.is_closing():
            return
        if isinstance(outcome, EXPECTED_ERRORS):
            status_code, reason = map_error_to_status(outcome)
            body = msgspec.json.encode({"error": reason})
        elif isinstance(outcome, Exception):
            log.error("a request failed", exc_info=outcome)
            status_code, body = 500, msgspec.json.encode({"error": INTERNAL_ERROR})
        else:
            status_code, body = get_status_code(outcome), msgspec.json.encode(outcome)
            HTTP_LATENCY.observe(time.perf_counter() - cycle.started_at)
        close_header = b"" if cycle.keep_alive else b"connection: close\r\n"
        self.transport.write(_RESPONSE_HEAD_FORMAT % (STATUS_LINE[status_code], close_header, len(body)) + body)
        if close_header:
            self.transport.close()
        if self.pipeline:
            return self.on_response_complete()
        self.flow.resume_reading()
