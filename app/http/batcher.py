"""Runs the pipeline for HTTP requests on one thread, in micro-batches of the queued requests."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ...streams.schema.messages import EncodedResult, ServedList
from ...streams.schema.requests import ParsedRequest
from ...streams.serving.recommender import Recommender
from .errors import OverloadedError

ResultOrError = EncodedResult | Exception
ResponseCallback = Callable[[ResultOrError], None]
BATCH_SIZE_PER_THREAD = 64
MAX_QUEUED_REQUESTS, MAX_QUEUED_BYTES = 2000, 8_000_000  # the second limit applies to request bodies
QUEUE_TIMEOUT_SECONDS = 10
# The delay after a response: one Redis write covers several results, and still precedes any click on them.
IMPRESSION_FLUSH_DELAY_SECONDS = 0.004
# The event loop waits this long for a batch, because two running threads would pass the GIL back and forth at every
# kernel. After that it serves other routes, so a stalled Redis doesn't block them.
MAX_BLOCKING_SECONDS = 0.02


class _QueuedRequest(NamedTuple):
    """A request, its body size, its deadline on the monotonic clock and its response callback."""

    request: ParsedRequest
    byte_count: int
    deadline: float
    on_response: ResponseCallback


class MicroBatcher:
    """A bounded request queue in front of the recommender, which only the pipeline thread uses."""

    def __init__(
        self, recommender: Recommender, on_served_lists: Callable[[list[ServedList]], None], thread_count: int
    ) -> None:
        """`on_served_lists` receives the lists served for scenarios. `thread_count` must match the pipeline's."""
        self._recommender, self._on_served_lists = recommender, on_served_lists
        self._batch_size = BATCH_SIZE_PER_THREAD * thread_count
        self._max_blocking_seconds = MAX_BLOCKING_SECONDS if thread_count == 1 else 0
        self._pending_batch_count = 0
        self._executor = ThreadPoolExecutor(1, "pipeline")
        self._new_requests: list[_QueuedRequest] = []
        self._queued_requests: deque[_QueuedRequest] = deque()
        self._queued_bytes = 0  # includes the batch in progress
        self._unrecorded_results: list[EncodedResult] = []

    async def call_recommender[Result](self, callback: Callable[[Recommender], Result]) -> Result:
        """Run `callback` with the recommender on the pipeline thread, between batches, and return its result."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, callback, self._recommender)

    def schedule_callback(self, callback: Callable[[], None]) -> None:
        """Run `callback` on the pipeline thread after the current batch. It never runs if the pipeline is stuck."""
        self._executor.submit(callback)

    def submit_request(self, request: ParsedRequest, byte_count: int, on_response: ResponseCallback) -> None:
        """Queue `request`, or raise `OverloadedError`. Both this method and `on_response` run on the event loop."""
        is_full = len(self._new_requests) + len(self._queued_requests) >= MAX_QUEUED_REQUESTS
        if is_full or self._queued_bytes + byte_count > MAX_QUEUED_BYTES:
            raise OverloadedError
        if not self._new_requests:
            loop = asyncio.get_running_loop()
            loop.call_soon(self._dispatch_new_requests, loop)
        self._queued_bytes += byte_count
        self._new_requests.append(
            _QueuedRequest(request, byte_count, time.monotonic() + QUEUE_TIMEOUT_SECONDS, on_response)
        )

    async def fetch_result(self, request: ParsedRequest, byte_count: int) -> EncodedResult:
        """Queue `request` and wait for its result."""
        future: asyncio.Future[ResultOrError] = asyncio.get_running_loop().create_future()
        self.submit_request(request, byte_count, lambda outcome: None if future.done() else future.set_result(outcome))
        outcome = await future
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _dispatch_new_requests(self, loop: asyncio.AbstractEventLoop) -> None:
        """Pass the new requests to the pipeline thread, once per event loop iteration.

        If every request woke the thread, it would process batches of one request.
        """
        new_requests, self._new_requests = self._new_requests, []
        self._queued_requests += new_requests
        for _ in range(0, len(new_requests), self._batch_size):
            is_idle = not self._pending_batch_count
            self._pending_batch_count += 1
            future = self._executor.submit(self._process_batch)
            try:
                batch, outcomes = future.result(self._max_blocking_seconds if is_idle else 0)
            except TimeoutError:
                future.add_done_callback(
                    lambda future: loop.call_soon_threadsafe(self._send_responses, loop, *future.result())
                )
            else:
                self._send_responses(loop, batch, outcomes)

    def _process_batch(self) -> tuple[Sequence[_QueuedRequest], Sequence[ResultOrError]]:
        batch = [self._queued_requests.popleft() for _ in range(min(len(self._queued_requests), self._batch_size))]
        if not batch:
            return (), ()
        try:
            if time.monotonic() > batch[-1].deadline:
                raise OverloadedError
            outcomes = self._recommender.serve_batch([queued_request.request for queued_request in batch])
        except Exception as error:
            outcomes = [error] * len(batch)
        self._on_served_lists(self._recommender.impressions.take_served_lists())
        return batch, outcomes

    def _send_responses(
        self, loop: asyncio.AbstractEventLoop, batch: Sequence[_QueuedRequest], outcomes: Sequence[ResultOrError]
    ) -> None:
        self._pending_batch_count -= 1
        for queued_request, outcome in zip(batch, outcomes, strict=True):
            self._queued_bytes -= queued_request.byte_count
            queued_request.on_response(outcome)
        results = [outcome for outcome in outcomes if not isinstance(outcome, Exception)]
        if results and not self._unrecorded_results:
            loop.call_later(IMPRESSION_FLUSH_DELAY_SECONDS, self._flush_impressions)
        self._unrecorded_results += results

    def _flush_impressions(self) -> None:
        self._executor.submit(self._recommender.impressions.record_served_results, self._unrecorded_results)
        self._unrecorded_results = []
