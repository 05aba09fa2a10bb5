"""The status of the whole system, read from Kafka, Redis and the data directory."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...models.core.clock import MINUTE_MS, get_wall_clock_ms
from ...models.errors import UserError
from ..checkpoints import Checkpoint, Checkpoints, Stream, count_unread_records, find_latest_generations
from ..config import Settings
from ..data_directory import DataDirectory
from ..errors import describe_error
from ..kafka import KafkaError
from ..kafka.cluster import KafkaCluster
from ..kafka.topics import get_archived_topics
from ..quarantine import list_quarantine_problems
from ..registry import ModelRegistry
from ..schema.messages import RECALL_ORDER
from ..state.client.redis_state import RedisState
from ..state.client.retry import StateError
from ..state.lookup import EventTypeNames
from ..state.recovery.checkpoint_store import CheckpointStore
from ..state.statistics.attribution import read_click_through_counts
from ..state.statistics.heartbeats import read_heartbeats
from ..state.statistics.memory import read_memory_usage
from ..state.statistics.sizes import count_stale_rows, read_state_sizes

GAP_REPORT_DURATION_MS = 15 * MINUTE_MS  # an offset gap can't be repaired, so it is a problem only for this long


class _KafkaOffsets(NamedTuple):
    """A snapshot of the partitions' offsets and the consumer groups' commits."""

    partition_logs: dict[Any, tuple[str, int, int]]  # each partition's topic id, earliest offset and end offset
    score_commits: dict[Any, Any]
    ingest_checkpoints: Checkpoints


def read_status(state: RedisState, cluster: KafkaCluster) -> dict[str, Any]:
    """Return the system status. For an unavailable service, the values are None and `problems` has the reason.

    Kafka is read before Redis, so if `lag` and `stale_rows` are both 0, the rows reflect every record sent earlier.
    """
    settings = state.settings
    registry = ModelRegistry(state.settings.dir)
    problems = _list_file_problems(settings, registry)
    status: dict[str, Any] = {"kafka": cluster.address, "model": RECALL_ORDER, "models": [], "pinned": None}
    with suppress(OSError, UserError):  # listed in `problems`
        status |= {
            "model": registry.get_active_version(),
            "models": registry.describe_versions(),
            "pinned": registry.get_pinned_version(),
        }
    status |= dict.fromkeys(("lag", "lags", "stale_rows", "stalest_seconds", "rebuilding", "users", "items", "memory"))
    status |= {"last_training": None, "roles": {}, "click_through": [], "gaps": [], "unknown_types": []}
    model_in_service = status["model"]
    kafka_offsets = None
    try:
        problems += [f"the topic {topic} does not exist" for topic in cluster.find_missing_topics()]
        kafka_offsets = _read_kafka_offsets(cluster)
        problems += cluster.check_topic_configs()
    except (KafkaError, UserError) as error:
        problems.append(f"Kafka does not answer ({describe_error(error)})")
    try:
        checkpoint_store = CheckpointStore(state)
        status["rebuilding"] = bool(
            checkpoint_store.detect_data_loss(
                kafka_offsets.ingest_checkpoints if kafka_offsets else {}, DataDirectory(settings.dir)
            )
        )
        if kafka_offsets:
            status["lags"] = _compute_lags(settings, kafka_offsets, checkpoint_store)
            status["lag"] = status["lags"]["ingest"] + status["lags"]["score"]
        memory, sizes = read_memory_usage(state), read_state_sizes(state)
        if memory and memory.is_full:
            problems.append("Redis is out of memory: raise maxmemory, add primaries, or shorten --window")
        status |= {"users": sizes.user_count, "items": sizes.item_count, "stalest_seconds": sizes.stalest_seconds}
        status["memory"] = memory._asdict() if memory else None
        # A rebuild will flag more rows as dirty, so report at least one.
        status["stale_rows"] = max(count_stale_rows(state), int(status["rebuilding"]))
        status |= {
            "roles": read_heartbeats(state),
            "click_through": read_click_through_counts(state),
            "unknown_types": EventTypeNames(state).read_unknown_names(),
            "gaps": checkpoint_store.list_offset_gaps(),
        }
        problems += [
            gap["what"] for gap in status["gaps"] if gap["time"] > get_wall_clock_ms() - GAP_REPORT_DURATION_MS
        ]
        role_problems = _list_role_problems(settings, status["roles"].values())
        duplicate = f"train: {'; '.join(list_quarantine_problems(settings.dir))}"
        problems += [problem for problem in role_problems if problem != duplicate]
    except (StateError, UserError) as error:
        problems.append(f"Redis: {error}")
    except OSError as error:
        problems.append(str(error))
    if status["rebuilding"]:
        problems.append("Redis has lost data; the `train --every` role rebuilds it from the history")
    for heartbeat in status["roles"].values():
        if heartbeat["alive"]:
            status["last_training"] = heartbeat.get("last_training") or status["last_training"]
            if heartbeat.get("model", status["model"]) != model_in_service:
                status["model"] = heartbeat.get("model", status["model"])  # report the model that the replica uses
    return status | {"problems": list(dict.fromkeys(problems)), "healthy": not problems}


def _list_file_problems(settings: Settings, registry: ModelRegistry) -> list[str]:
    """Return the problems of quarantined and unreadable files in the data directory.

    Parquet files and model weights are not read here: the trainer verifies them and quarantines the damaged ones.
    """
    problems = list_quarantine_problems(settings.dir)
    for read_file in (*DataDirectory(settings.dir).list_file_readers(), *registry.list_file_readers()):
        try:
            read_file()
        except (OSError, UserError) as error:
            problems.append(str(error))
    return problems


def _read_kafka_offsets(cluster: KafkaCluster) -> _KafkaOffsets:
    epochs = cluster.fetch_partition_epochs(
        [*get_archived_topics(cluster.settings), cluster.settings.get_topic_name("requests")]
    )
    end_offsets, earliest_offsets = cluster.fetch_offsets(epochs), cluster.fetch_offsets(epochs, latest=False)
    partition_logs = {
        partition: (epoch.topic_id, earliest_offsets[partition], end_offsets[partition])
        for partition, epoch in epochs.items()
    }
    return _KafkaOffsets(partition_logs, cluster.fetch_committed_offsets("score"), cluster.fetch_ingest_checkpoints())


def _compute_lags(
    settings: Settings, kafka_offsets: _KafkaOffsets, checkpoint_store: CheckpointStore
) -> dict[str, int]:
    """Return the number of unread records of each consumer."""
    topic_kinds = get_archived_topics(settings)
    checkpoints_by_consumer = {
        "ingest": checkpoint_store.get_applied_checkpoints(),
        "history": checkpoint_store.get_archived_checkpoints(),
    }
    latest_streams = find_latest_generations(
        name for checkpoints in checkpoints_by_consumer.values() for name in checkpoints
    )
    lags = {"ingest": 0, "score": 0, "history": 0}
    for partition, partition_log in kafka_offsets.partition_logs.items():
        if partition.topic in topic_kinds:
            stream = latest_streams.get(partition) or Stream(topic_kinds[partition.topic], *partition)
            for consumer, checkpoints in checkpoints_by_consumer.items():
                if consumer == "history" or stream.kind != "lists":
                    lags[consumer] += max(
                        count_unread_records(checkpoints.get(stream.name, Checkpoint()), *partition_log), 0
                    )
        else:
            commit = kafka_offsets.score_commits.get(partition)
            lags["score"] += max(partition_log[2] - max(commit.offset if commit else 0, partition_log[1]), 0)
    return lags


def _list_role_problems(settings: Settings, heartbeats: Iterable[dict[str, Any]]) -> list[str]:
    live_heartbeats = [heartbeat for heartbeat in heartbeats if heartbeat["alive"]]
    # A standby trainer does not archive events, so it does not count as running.
    running_roles = {
        heartbeat["role"] for heartbeat in live_heartbeats if heartbeat["role"] != "train" or heartbeat.get("archiving")
    }
    missing_role_problems = [f"{role}: not running" for role in settings.expected_roles if role not in running_roles]
    return missing_role_problems + [
        f"{heartbeat['role']}: {problem}" for heartbeat in live_heartbeats for problem in heartbeat["problems"]
    ]


def build_status_metrics(status: dict[str, Any]) -> Iterable[Metric]:
    """Yield the system-wide Prometheus metrics of `status`, a result of `read_status`."""
    model_created_at = next((model.get("created") for model in status["models"] if model["in_service"]), None)
    memory = status["memory"] or {}
    gauges = {
        "healthy": ("1 while /healthz reports no problem.", status["healthy"]),
        "rebuilding": ("1 from Redis's loss of data until it is rebuilt.", status["rebuilding"]),
        "stale_rows": ("Rows that wait for a refresher.", status["stale_rows"]),
        "stalest_row_seconds": ("Age of the oldest stale row.", status["stalest_seconds"]),
        "users": ("Users and anonymous sessions in the window.", status["users"]),
        "items": ("Items in the window or the catalogue.", status["items"]),
        "suspicious_items": (
            "Items whose traffic has jumped from visitors who touch nothing else.",
            len(status.get("suspicious_items", ())),
        ),
        "memory_used_bytes": ("Redis's memory, over all primaries.", memory.get("used")),
        "memory_limit_bytes": ("Redis's total memory when the first primary is full.", memory.get("limit")),
        "memory_needed_bytes": ("Redis's memory once the window is full.", memory.get("needed") or memory.get("used")),
        "model_age_seconds": (
            "Age of the model in service.",
            model_created_at and (get_wall_clock_ms() - model_created_at) / 1000,
        ),
    }
    for name, (description, value) in gauges.items():
        if value is not None:
            yield GaugeMetricFamily(f"swingstream_{name}", description, float(value))
    lag_metric = GaugeMetricFamily("swingstream_lag_records", "Unread Kafka records.", labels=["consumer"])
    for role, count in (status["lags"] or {}).items():
        lag_metric.add_metric([role], count)
    yield lag_metric
    for outcome in ("shown", "clicked"):
        list_metric = CounterMetricFamily(
            f"swingstream_lists_{outcome}", f"Requested results {outcome}.", labels=["model"]
        )
        item_metric = CounterMetricFamily(
            f"swingstream_items_{outcome}", f"Items of requested results {outcome}.", labels=["model", "channel"]
        )
        for row in status["click_through"]:
            if row["channel"]:
                item_metric.add_metric([row["model"], row["channel"]], row[outcome])
            else:
                list_metric.add_metric([row["model"]], row[outcome])
        yield from (list_metric, item_metric)
