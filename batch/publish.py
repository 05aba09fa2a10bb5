"""Sends a log and a catalogue to Kafka."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from ..models.catalogue.entry import ItemUpdate
from ..streams.kafka.topics import encode_json_arrays
from ..streams.schema.event import serialize_event
from ..streams.schema.item import serialize_update
from ..streams.schema.tables import to_events
from .progress import show_progress

MAX_MESSAGES_PER_RECORD = 100
MAX_PENDING_RECORDS = 500
SENDS_PER_SECOND = 50  # under a rate limit, records shrink so that events don't arrive in bursts


def send_items(producer: Any, topic: str, updates: Sequence[ItemUpdate]) -> None:
    send_item_messages(producer, topic, map(serialize_update, updates))


def send_item_messages(producer: Any, topic: str, messages: Iterable[dict[str, Any]]) -> None:
    # Use one partition, because the offset orders updates that have the same timestamp.
    records = encode_json_arrays(messages, MAX_MESSAGES_PER_RECORD)
    _wait_for_deliveries(producer.send(topic, record, partition=0) for record in records)


def _wait_for_deliveries(futures: Iterable[Any]) -> None:
    """Consume the lazy `futures`, with a bounded number pending. That bounds memory use, and raises a failure early."""
    pending_futures: deque[Any] = deque()
    for future in futures:
        pending_futures.append(future)
        if len(pending_futures) > MAX_PENDING_RECORDS:
            pending_futures.popleft().get()
    for future in pending_futures:
        future.get()


def send_events(producer: Any, topic: str, tables: Iterable[pa.Table], rate: float | None = None) -> int:
    """Send events in log order, at `rate` per second or unthrottled if it is None. Return the number sent."""
    batch_size = (
        MAX_MESSAGES_PER_RECORD if rate is None else max(1, min(MAX_MESSAGES_PER_RECORD, int(rate / SENDS_PER_SECOND)))
    )
    events = _iter_serialized_events(tables)
    sent_count = 0

    def iter_records() -> Iterator[bytes]:
        nonlocal sent_count
        start_time = None
        while event_batch := list(islice(events, batch_size)):
            start_time = start_time or time.monotonic()
            if rate:
                time.sleep(max(start_time + sent_count / rate - time.monotonic(), 0))
            yield from encode_json_arrays(event_batch, batch_size)
            sent_count += len(event_batch)
            advance(len(event_batch))

    with show_progress("Sending", None) as advance:
        _wait_for_deliveries(producer.send(topic, record) for record in iter_records())
    return sent_count


def _iter_serialized_events(tables: Iterable[pa.Table]) -> Iterator[Any]:
    for table in tables:
        for start in range(0, len(table), 10_000):
            yield from map(serialize_event, to_events(table.slice(start, 10_000)))
