"""Limits on connections and on partially received requests, which uvicorn lacks."""

import asyncio
import resource
from collections import OrderedDict
from typing import Any, ClassVar

from httptools import HttpParserError
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from .parser import UpgradeIgnoringParser

RECEIVE_TIMEOUT_SECONDS = 10.0  # for the complete request
# Longer than a load balancer keeps an idle connection: 60 s at AWS, 600 s at Google Cloud. If the server closed it
# first, a request sent at that moment would get 502.
IDLE_TIMEOUT_SECONDS = 620
MAX_HEAD_BYTES = 64_000  # the request line and the headers
MAX_INCOMPLETE_BYTES = 64_000_000  # over all connections
SMALL_REQUEST_BYTES = 16_000  # requests up to this size are exempt from `MAX_INCOMPLETE_BYTES`
MAX_CONNECTIONS = 10_000
RESERVED_DESCRIPTORS = 128  # for Kafka, Redis and files
_HEADER_OVERHEAD_BYTES = 100  # the objects of one header


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol with a receive timeout and limits on connections, head size and buffered bytes."""

    _total_incomplete_bytes = 0
    _open_connections: ClassVar[OrderedDict[BoundedProtocol, None]] = OrderedDict()  # the least recently used first

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self.parser = UpgradeIgnoringParser(self)
        self.url, self.headers = b"", []
        self._is_incomplete = self._is_rejected = False
        self._incomplete_bytes = 0
        self._buffered_head_bytes: int | None = None  # None unless a head is being received
        self._receive_timer: asyncio.TimerHandle | None = None
        self._last_received_at = self.loop.time()
        self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)
        self._open_connections[self] = None
        descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self._open_connections) > min(descriptor_limit - RESERVED_DESCRIPTORS, MAX_CONNECTIONS):
            self._open_connections.popitem(last=False)[0].shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.pop(self, None)
        self._idle_timer.cancel()
        self._finish_receiving()
        super().connection_lost(exc)

    def data_received(self, data: Any) -> None:
        if self._is_rejected:
            return
        if self in self._open_connections:
            self._open_connections.move_to_end(self)
        self._is_incomplete, self._last_received_at = True, self.loop.time()
        self._incomplete_bytes += len(data)
        BoundedProtocol._total_incomplete_bytes += len(data)
        if self._total_incomplete_bytes > MAX_INCOMPLETE_BYTES and self._incomplete_bytes > SMALL_REQUEST_BYTES:
            return self._reject_request(503, "too many large requests are arriving, try again")
        if self._buffered_head_bytes is not None:
            self._buffered_head_bytes += len(data)  # the parser buffers an incomplete header without a callback
        super().data_received(data)
        if self._is_incomplete:  # most requests arrive in one read and need no timer
            self._start_receive_timer()
            self._check_head_size()

    def on_message_begin(self) -> None:
        self._is_incomplete = True  # a pipelined request can start in the same packet as the previous one
        self._buffered_head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._buffered_head_bytes = None
        self._check_head_size()
        if self._is_rejected:
            raise HttpParserError  # stops the parser
        if not self.parser.should_upgrade():
            self.start_request()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._finish_receiving()
            super().on_message_complete()

    def start_request(self) -> None:
        """Start processing a request. Called once for each request whose head was accepted."""
        super().on_headers_complete()

    def send_400_response(self, msg: str) -> None:
        self._reject_request(400, "the request is not valid HTTP/1.1")

    def _close_if_idle(self) -> None:
        """Apply the idle timeout with one timer per connection, so that the fast path needs none per request."""
        remaining_seconds = self._last_received_at + self.timeout_keep_alive - self.loop.time()
        if remaining_seconds > 0:
            self._idle_timer = self.loop.call_later(remaining_seconds, self._close_if_idle)
        else:
            self.shutdown()

    def _check_head_size(self) -> None:
        head_bytes = len(self.url)
        for name, value in self.headers:
            head_bytes += len(name) + len(value) + _HEADER_OVERHEAD_BYTES
        if max(head_bytes, self._buffered_head_bytes or 0) > MAX_HEAD_BYTES:
            self._reject_request(431, f"the URL and the headers are larger than {MAX_HEAD_BYTES:,} bytes")

    def _start_receive_timer(self) -> None:
        if self._receive_timer is None:
            reason = f"the request did not arrive within {RECEIVE_TIMEOUT_SECONDS:.0f} s"
            self._receive_timer = self.loop.call_later(RECEIVE_TIMEOUT_SECONDS, self._reject_request, 408, reason)

    def _finish_receiving(self) -> None:
        self._is_incomplete = False
        if self._receive_timer is not None:
            self._receive_timer.cancel()
            self._receive_timer = None
        BoundedProtocol._total_incomplete_bytes -= self._incomplete_bytes
        self._incomplete_bytes = 0

    def _reject_request(self, status_code: int, reason: str) -> None:
        """Send an error response and discard further input.

        Closing immediately would reset the connection before the client reads the response.
        """
        if self._is_rejected or self.transport.is_closing():
            return
        cycle: Any = self.cycle
        is_in_progress = cycle is not None and not cycle.response_complete
        if cycle is None or cycle.response_complete or not cycle.response_started:
            body = b'{"error":"%b"}' % reason.encode()
            head = b"%bcontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            self.transport.write(head % (STATUS_LINE[status_code], len(body)) + body)
        self._finish_receiving()
        self._is_rejected = True
        self.parser, self.url, self.headers = UpgradeIgnoringParser(self), b"", []  # frees the buffers
        self.scope = None  # type: ignore[assignment]
        if is_in_progress:
            self.transport.close()
        else:
            self.transport.write_eof()
            self._receive_timer = self.loop.call_later(RECEIVE_TIMEOUT_SECONDS, self.transport.close)
