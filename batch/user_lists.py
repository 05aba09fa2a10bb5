"""Writes recommendations for many users to one Parquet file."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ..models.core.hashing import hash_item_id, hash_user_id
from ..models.core.ragged import to_id_array
from ..models.errors import UserError
from ..streams.config import Settings
from ..streams.kafka import KafkaError
from ..streams.kafka.bounded_producer import DELIVERY_TIMEOUT_SECONDS, BoundedProducer, OutgoingRecord
from ..streams.kafka.topics import encode_served_lists
from ..streams.schema.decode import format_rejection_reason
from ..streams.schema.messages import ResultMessage, ServedList
from ..streams.schema.requests import RequestParser, generate_request_id
from ..streams.serving.recommender import Recommender
from ..streams.state.client.redis_state import RedisState
from ..streams.state.lookup import check_visitors_erased
from ..streams.system import write_file_atomically
from .archive.sql import query_archive
from .progress import show_progress

BATCH_SIZE = 128
RECORDS_PER_SEND = 20
ROW_GROUP_SIZE = 1 << 18
_TEXT = pa.string()
OUTPUT_SCHEMA = pa.schema(
    {"user_id": _TEXT, "position": pa.int32(), "item_id": _TEXT, "title": _TEXT, "score": pa.float64()}
    | dict.fromkeys(("channel", "model", "arm", "request_id"), _TEXT)
)
_USERS_SQL = """
SELECT DISTINCT user_id FROM events ANTI JOIN forgotten ON user_key = owner WHERE user_id IS NOT NULL ORDER BY user_id
"""


def list_archived_users(data_directory: Path) -> list[str]:
    """Return the external id of every user in the event archive. Redis has only hashed ids."""
    users = query_archive(data_directory, lambda db: [user for (user,) in db.execute(_USERS_SQL).fetchall()])
    if not users:
        raise UserError(f"the history in {data_directory} has no event with a user_id: check --dir")
    return users


def drop_forgotten_users(state: RedisState, users: Sequence[str]) -> list[str]:
    return [
        user
        for batch in batched(users, BATCH_SIZE, strict=False)
        for user, is_forgotten in zip(batch, check_visitors_erased(state, list(map(hash_user_id, batch))), strict=True)
        if not is_forgotten
    ]


def write_user_lists(
    state: RedisState, users: Sequence[str], request_fields: Mapping[str, Any], output_path: Path, is_preview: bool
) -> tuple[int, list[str]]:
    """Write a list for each of `users`, with `request_fields` in every request. Return the row count and warnings.

    Unless `is_preview`, the lists count as shown. Kafka gets them last, so that a failed export is in no report.
    """
    parser = RequestParser(state.settings)
    try:
        template = parser.parse_request(msgspec.json.encode(request_fields))._replace(
            should_record_impressions=not is_preview
        )
    except Exception as error:
        raise UserError(format_rejection_reason(error)) from error
    recommender = Recommender(state)
    rows: list[tuple[Any, ...]] = []
    row_count = 0
    warnings: dict[str, None] = {}
    with (
        write_file_atomically(output_path) as temporary_path,
        pq.ParquetWriter(temporary_path, OUTPUT_SCHEMA) as writer,
        show_progress("Ranking", len(users)) as advance,
    ):
        for start in range(0, len(users), BATCH_SIZE):
            user_batch = users[start : start + BATCH_SIZE]
            results = recommender.recommend_batch(
                [
                    template._replace(
                        request_id=generate_request_id(),
                        user_id=user,
                        query=replace(template.query, user=hash_user_id(user)),
                    )
                    for user in user_batch
                ]
            )
            recommender.impressions.record_served_results(results)
            rows += _build_rows(results, recommender)
            warnings |= dict.fromkeys(warning for result in results for warning in result.warnings or ())
            if rows and (len(rows) >= ROW_GROUP_SIZE or start + BATCH_SIZE >= len(users)):
                writer.write_table(pa.table(list(zip(*rows, strict=True)), schema=OUTPUT_SCHEMA))
                row_count += len(rows)
                rows = []
            advance(len(user_batch))
        _send_served_lists(state.settings, recommender.impressions.take_served_lists())
    return row_count, list(warnings)


def _send_served_lists(settings: Settings, served_lists: Sequence[ServedList]) -> None:
    if not served_lists:
        return
    with closing(BoundedProducer(settings)) as producer:
        try:
            for values in batched(encode_served_lists(served_lists), RECORDS_PER_SEND, strict=False):
                records = [OutgoingRecord("lists", value) for value in values]
                producer.submit_records(records).result(DELIVERY_TIMEOUT_SECONDS)
        except (KafkaError, TimeoutError) as error:
            raise UserError(
                f"Kafka at {settings.kafka_address} did not accept the lists for the report, so no file was written"
            ) from error


def _build_rows(results: Sequence[ResultMessage], recommender: Recommender) -> list[tuple[Any, ...]]:
    for result in results:
        if result.error:
            raise UserError(result.error)
    external_ids = list({item.item_id for result in results for item in result.items or ()})
    item_attributes = recommender.store.entries(to_id_array(map(hash_item_id, external_ids)))
    titles = {
        external_id: attributes.title or None
        for external_id, attributes in zip(external_ids, item_attributes, strict=True)
    }
    return [
        (
            result.user_id,
            position,
            item.item_id,
            titles[item.item_id],
            item.score,
            item.channel,
            result.model,
            result.arm,
            result.request_id,
        )
        for result in results
        for position, item in enumerate(result.items or ())
    ]
