"""The scoring worker, which consumes requests and clicks from Kafka and produces ranked results."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from threading import Event as Flag
from typing import Any

import msgspec

from ...models.core.clock import get_wall_clock_ms
from .. import metrics
from ..kafka import KafkaError
from ..kafka.cluster import KafkaCluster
from ..kafka.librdkafka import GroupConsumer, Producer
from ..kafka.topics import encode_rejection, encode_served_lists
from ..monitoring.health import HealthReporter
from ..monitoring.watch import check_services
from ..schema.decode import RejectedElement, decode_events, format_payload_excerpt, format_rejection_reason
from ..schema.messages import MAX_RECORD_BYTES, EncodedResult, ServedList
from ..schema.requests import ParsedRequest, RequestParser, build_click_request, build_error_result
from ..state.client.redis_state import RedisState
from ..state.client.retry import TRANSIENT_ERRORS, call_with_retry
from .click_queue import ClickQueue
from .recommender import Recommender

log = logging.getLogger(__name__)

REQUEST_BATCH_SIZES = {"cpu": 128, "cuda": 1024}
CLICK_BATCH_SIZES = {"cpu": 128, "cuda": 512}  # a request waits for at most one click batch
MAX_BATCH_BYTES = 2_000_000
COMMIT_INTERVAL_SECONDS, IDLE_COMMIT_INTERVAL_SECONDS = 0.5, 2.0
REDIS_OUTAGE_TIMEOUT_SECONDS = 60.0  # requests wait this long for Redis, and then get an error result


class ScoringWorker:
    """Runs the `score` role. Requests take priority over clicks."""

    def __init__(self, state: RedisState, cluster: KafkaCluster) -> None:
        self._state = state
        self._settings = state.settings
        self._recommender = Recommender(state)
        self._requests_topic, self._triggers_topic, self._results_topic = map(
            self._settings.get_topic_name, ("requests", "triggers", "results")
        )
        self._cluster = cluster
        self._parser = RequestParser(state.settings)
        self._consumer: GroupConsumer | None = None
        self._producer = Producer(state.settings)
        self._click_queue = ClickQueue()
        self._served_lists: list[ServedList] = []
        self._outage_started_at: float | None = None

    def check_services(self) -> None:
        """Check Kafka and Redis, and detect recreated topics. Another thread calls this every second."""
        check_services(self._state, self._cluster)
        if self._consumer:
            self._consumer.detect_recreated_topics()

    def run(self, health: HealthReporter, stop_event: Flag) -> None:
        consumer = self._consumer = GroupConsumer(
            self._cluster, self._settings.get_topic_name("score"), [self._requests_topic, self._triggers_topic]
        )
        commit_due_at, committed_at, has_uncommitted_records = 0.0, 0.0, False

        def should_stop() -> bool:
            health.record_progress()  # waiting for a rebuild is not a stall
            return stop_event.is_set()

        def poll_batch() -> list[Any]:
            """Poll one batch only, so that offsets are committed between batches however long they take."""
            batch_size = REQUEST_BATCH_SIZES[self._recommender.models.device] * self._settings.threads
            return consumer.poll(0 if self._click_queue else 0.1, batch_size)

        while not stop_event.is_set():
            records = call_with_retry(poll_batch, should_stop, (KafkaError,))
            for request_records in _split_by_size(
                record for record in records if record.topic() == self._requests_topic
            ):
                self._serve_requests(request_records, should_stop)
                health.record_progress()
            self._enqueue_clicks([record for record in records if record.topic() == self._triggers_topic])
            self._serve_clicks()
            has_uncommitted_records |= bool(records)
            if time.monotonic() > commit_due_at:
                # Commit when idle too, because transaction markers advance the position without any record.
                if has_uncommitted_records or time.monotonic() > committed_at + IDLE_COMMIT_INTERVAL_SECONDS:
                    self._flush_results()
                    consumer.commit()
                    committed_at = time.monotonic()
                commit_due_at = time.monotonic() + COMMIT_INTERVAL_SECONDS
                has_uncommitted_records = False
                self._recommender.report_health(health)
                if consumer.has_assignment:
                    health.record_progress()
        self._flush_results()
        consumer.commit()
        consumer.close()

    def _flush_results(self) -> None:
        """Send the served lists and wait for all deliveries, raising if any failed.

        This must precede every commit, so that a request's offset is committed only after Kafka has its result.
        """
        for record in encode_served_lists(self._served_lists):
            self._producer.send_record(self._settings.get_topic_name("lists"), record)
        self._served_lists = []
        self._producer.flush()

    def _serve_requests(self, records: list[Any], should_stop: Callable[[], bool]) -> None:
        requests: list[ParsedRequest] = []
        results: list[EncodedResult] = []
        for record in records:
            try:
                requests.append(self._parser.parse_request(record.value()))
            except Exception as error:
                rejected = RejectedElement(None, format_payload_excerpt(record.value()), format_rejection_reason(error))
                results.append(build_error_result(record.value(), rejected.reason))
                rejection_record = encode_rejection(rejected, record.topic(), record.partition(), record.offset())
                self._producer.send_record(self._settings.get_topic_name("rejected"), rejection_record)
                metrics.REJECTED_RECORDS.inc()
        started_at = self._outage_started_at or time.monotonic()
        try:
            results += call_with_retry(
                lambda: self._recommender.serve_batch(requests),
                lambda: should_stop() or time.monotonic() > started_at + REDIS_OUTAGE_TIMEOUT_SECONDS,
            )
            self._outage_started_at = None
        except TRANSIENT_ERRORS as error:
            self._outage_started_at = started_at
            results += [request.build_result(error=f"the state is unavailable: {error}") for request in requests]
        self._send_results(results)
        now = get_wall_clock_ms()
        latency = metrics.LATENCY.labels("kafka")
        for record in records:
            latency.observe(max(now - _get_record_time(record), 0) / 1000)

    def _enqueue_clicks(self, records: list[Any]) -> None:
        for record in records:
            decoded = decode_events(record.value(), _get_record_time(record), self._settings)
            for rejected in decoded.rejected[:1]:
                log.warning("skipping in %s: %s", record.topic(), rejected.reason)
            for click, encoded_click in zip(decoded.messages, decoded.accepted_elements, strict=True):
                self._click_queue.add_click(click, _get_record_time(record), len(encoded_click))

    def _serve_clicks(self) -> None:
        if not self._click_queue:
            return
        batch_size = CLICK_BATCH_SIZES[self._recommender.models.device] * self._settings.threads
        clicks = self._click_queue.take_clicks(batch_size, get_wall_clock_ms() - self._settings.click_deadline)
        try:
            results = self._recommender.serve_batch(list(map(build_click_request, clicks)))
        except TRANSIENT_ERRORS:
            metrics.CLICKS_DROPPED.labels("stale").inc(len(clicks))
        else:
            self._send_results(results)

    def _send_results(self, results: list[EncodedResult]) -> None:
        for result in results:
            value = msgspec.json.encode(result)
            if len(value) > MAX_RECORD_BYTES:
                size_error = "the result is too large for a Kafka record: ask for fewer items"
                omitted_fields = dict.fromkeys(("items", "lists", "explain", "warnings"))
                value = msgspec.json.encode(msgspec.structs.replace(result, **omitted_fields, error=size_error))
            key = result.user_id or result.session_id
            self._producer.send_record(self._results_topic, value, key.encode() if key else None)
        self._recommender.impressions.record_served_results(results)
        self._served_lists += self._recommender.impressions.take_served_lists()


def _split_by_size(records: Iterable[Any]) -> Iterator[list[Any]]:
    """Split `records` into batches of up to `MAX_BATCH_BYTES`. A parsed request can be 20 times its record's size."""
    batch: list[Any] = []
    byte_count = 0
    for record in records:
        byte_count += len(record)
        if batch and byte_count > MAX_BATCH_BYTES:
            yield batch
            batch, byte_count = [], len(record)
        batch.append(record)
    if batch:
        yield batch


def _get_record_time(record: Any) -> int:
    return record.timestamp()[1]
