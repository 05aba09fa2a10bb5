"""The Faust agent that writes events, catalogue updates and erasure records to Redis, at least once."""

import asyncio
import logging
import math
import os
import tempfile
import time
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import aiokafka.errors
import faust
import tenacity
from faust.exceptions import ProducerSendError

from ...models.errors import UserError
from .. import metrics
from ..checkpoints import Checkpoints
from ..kafka import KafkaError, TopicPartition
from ..kafka.checkpointed_consumer import CheckpointedConsumer, FetchResult, RecordBatch
from ..kafka.cluster import KafkaCluster
from ..kafka.topics import get_ingested_topics
from ..monitoring.health import HealthReporter
from ..monitoring.watch import check_services
from ..state.client.redis_state import RedisState
from ..state.client.retry import TRANSIENT_ERRORS, call_with_retry
from ..state.recovery.checkpoint_store import CheckpointStore
from .faust_app import create_faust_app
from .faust_transport import RECORDS_PER_FETCH, BatchChannel, BatchConsumer
from .payloads import create_registry_client
from .processor import BatchProcessor

log = logging.getLogger(__name__)

# A Redis write has a fixed cost, so at a high record rate the agent lingers to collect a larger batch.
LINGER_MIN_RECORDS_PER_SECOND, LINGER_SECONDS = 250, 0.03
_SEND_ERRORS = (aiokafka.errors.KafkaError, ProducerSendError)


class IngestReader:
    """The `Reader` implementation of the ingest agent."""

    def __init__(self, state: RedisState, cluster: KafkaCluster, consumer: BatchConsumer) -> None:
        self._checkpoint_store = CheckpointStore(state)
        self._cluster = cluster
        self._consumer = consumer
        self._records_per_second = 0.0  # exponential moving average with a time constant of 1 s
        self._fetched_at = time.monotonic()
        self._is_lagging = False

    def get_assigned_partitions(self, partitions: Collection[TopicPartition]) -> Collection[TopicPartition]:
        return [partition for partition in self._consumer.get_assigned_partitions() if partition in partitions]

    def fetch_records(self, starts: Mapping[TopicPartition, int]) -> dict[TopicPartition, FetchResult]:
        should_linger = self._records_per_second > LINGER_MIN_RECORDS_PER_SECOND and not self._is_lagging
        if should_linger:
            time.sleep(max(self._fetched_at + LINGER_SECONDS - time.monotonic(), 0))
        fetch_results = self._consumer.fetch_records(starts, should_fetch_twice=should_linger)
        record_count = sum(len(result.records) for result in fetch_results.values())
        now = time.monotonic()
        self._records_per_second = self._records_per_second * math.exp(self._fetched_at - now) + record_count
        self._fetched_at = now
        self._is_lagging = record_count >= RECORDS_PER_FETCH
        return fetch_results

    def get_resume_checkpoints(self) -> Checkpoints:
        """Return Kafka's committed checkpoints, and Redis's for the streams that have none.

        Kafka's take precedence, because Redis's can be ahead of unsent rejections, or behind after data loss.
        """
        return self._checkpoint_store.get_applied_checkpoints() | self._cluster.fetch_ingest_checkpoints()

    def get_known_checkpoints(self) -> list[Checkpoints]:
        return [self._checkpoint_store.get_applied_checkpoints(), self._checkpoint_store.get_archived_checkpoints()]

    def handle_retention_gap(self, stream: str, count: int, known: bool) -> None:
        if self._checkpoint_store.get_directory_id():
            log.warning(
                "retention removed %s unread records of %s: restoring them from the event archive", count, stream
            )
            self._checkpoint_store.request_rebuild(stream)
        elif known:
            self._checkpoint_store.record_offset_gap(
                stream, count, "were removed by retention before `ingest` read them"
            )


class IngestAgent:
    """Consumes record batches, writes them to Redis, and produces their triggers and rejections."""

    def __init__(self, app: Any, state: RedisState, cluster: KafkaCluster, health: HealthReporter) -> None:
        self._app = app
        self._settings = state.settings
        self._health = health
        self._checkpointed_consumer = CheckpointedConsumer(
            cluster, IngestReader(state, cluster, app.consumer), get_ingested_topics(state.settings)
        )
        self._processor = BatchProcessor(state, cluster, health)

    async def consume_batches(self, stream: faust.StreamT[RecordBatch]) -> None:
        """Write each batch to Redis, send its triggers and rejections, and only then acknowledge its offsets."""
        try:
            async for batch in stream:
                pending_records = await asyncio.to_thread(self._processor.process_batch, batch)
                await self._send_triggers(pending_records.triggers)
                if pending_records.rejections:
                    await self._send_rejections(pending_records.rejections)
                self._app.consumer.acknowledge_offsets(batch.offset_ranges)
                if not self._app.rebalancing and self._app.consumer_generation_id is not None:
                    self._health.record_progress()
        except Exception as error:
            if not self._app.should_stop:
                _exit_process(error)

    def poll_batch(self) -> RecordBatch:
        return call_with_retry(self._poll_consumer, lambda: self._app.should_stop, (*TRANSIENT_ERRORS, KafkaError))

    def _poll_consumer(self) -> RecordBatch:
        with self._health.track_activity("reading"):
            return self._checkpointed_consumer.poll()

    async def _send_triggers(self, triggers: list[tuple[int, bytes]]) -> None:
        for partition, record in triggers:
            try:
                await self._app.producer.send(
                    self._settings.get_topic_name("triggers"), None, record, partition, None, None
                )
            except (*_SEND_ERRORS, AssertionError):  # aiokafka raises AssertionError for a missing partition
                metrics.CLICKS_DROPPED.labels("stale").inc()
                await asyncio.to_thread(self._processor.update_trigger_partition_count)

    @tenacity.retry(retry=tenacity.retry_if_exception_type(_SEND_ERRORS), wait=tenacity.wait_fixed(1))
    async def _send_rejections(self, rejections: list[bytes]) -> None:
        topic = self._settings.get_topic_name("rejected")
        with self._health.track_activity("rejecting"):
            futures = [await self._app.producer.send(topic, None, record, None, None, None) for record in rejections]
            await asyncio.gather(*futures)


def _exit_process(error: Exception) -> NoReturn:
    """Log `error` and exit the process. Otherwise Faust would restart the agent, which would skip the failed batch."""
    is_user_error = isinstance(error, UserError)
    log.error("stopping, with the batch unacknowledged: %s", error, exc_info=not is_user_error)
    os._exit(2 if is_user_error else 1)


def run_agents(state: RedisState, cluster: KafkaCluster) -> None:
    """Run the `ingest` role until SIGINT or SIGTERM."""
    create_registry_client(state.settings)  # validates its settings here, because Faust restarts an agent that raises
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        HealthReporter("ingest", state, lambda: check_services(state, cluster)) as health,
    ):
        app = create_faust_app(state.settings, "ingest", temporary_directory)
        app.topics.add(app.topic(*get_ingested_topics(state.settings)))  # subscribes the consumer group
        agent = IngestAgent(app, state, cluster, health)
        app.agent(BatchChannel(app, agent.poll_batch), name="ingest")(agent.consume_batches)
        faust.Worker(
            app, quiet=True, loglevel="warning", redirect_stdouts=False, override_logging=False
        ).execute_from_commandline()
