"""The cost of each kind of request relative to a plain one, in simulated shops. All use the small shop's model."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from local_servers import KafkaServer, RedisCluster, RedisServer
from role_system import RoleSystem

from . import traffic
from .live import install_model
from .measure import format_median_range, run_command
from .simulated import generate_shop

SMALL_ITEM_COUNT, LARGE_ITEM_COUNT = 5000, 1_000_000
REQUEST_COUNT, RUN_COUNT = 1000, 3
SCENARIO_RULES = {
    "boost": [{"where": {"brand": f"b{brand_index}"}, "by": 2} for brand_index in range(16)],
    "pin": [{"item_id": str(pin_index), "position": 4 * pin_index} for pin_index in range(4)],
}


def build_requests_by_kind(log_path: Path, items_path: Path) -> dict[str, list[dict[str, Any]]]:
    """Return request bodies by kind. Each is for a different recent session, and refers to its last item."""
    clicks = pq.read_table(log_path)[::-5][:REQUEST_COUNT].to_pylist()
    catalogue = pq.read_table(items_path).take([click["item_id"] for click in clicks]).to_pylist()
    requests_by_kind: dict[str, list[dict[str, Any]]] = {}
    for click, item in zip(clicks, catalogue, strict=True):
        anchors = [item["item_id"]]
        for kind, fields in {
            "plain": {},
            "anchors": {"anchors": anchors},
            **{name: {"strategy": name, "anchors": anchors} for name in ("similar", "together")},
            **{name: {"strategy": name} for name in ("again", "trending", "new")},
            "filter on price": {"filter": {"price": {"lte": 50}}},
            "filter on a brand": {"filter": {"brand": item["brand"]}},
            "max_per": {"max_per": {"category": 3}},
            "explore": {"explore": 0.1},
            "search": {"query": " ".join(item["title"].split()[:2])},
            "scenario": {"scenario": "rules"},
            "five fields": {"fields": ["title", "price", "brand", "category", "url"]},
            "three lists": {
                "lists": [{}, *({"strategy": name, "anchors": anchors} for name in ("similar", "together"))]
            },
        }.items():
            requests_by_kind.setdefault(kind, []).append(
                {"user_id": click["user_id"], "session_id": click["session_id"], **fields}
            )
    return requests_by_kind


def measure_request_costs(system: RoleSystem, requests_by_kind: dict[str, list[dict[str, Any]]]) -> Iterator[str]:
    """Yield the CPU milliseconds per request of the role and Redis, with the similarity rows cached."""
    system.start_roles("score", "serve").send_http_request("PUT", "/v1/scenarios/rules", SCENARIO_RULES)
    with traffic.collect_results(system) as received_results:
        baseline_costs_ms: list[float] = []
        for kind, bodies in requests_by_kind.items():
            records = [json.dumps(body).encode() for body in bodies]
            kafka_costs_ms = [
                1000 * sum(traffic.measure_backlog_cost(system, records, received_results))
                for _ in range(RUN_COUNT + 1)
            ][1:]
            traffic.measure_http_latencies(system, records, 1000)
            http_costs_ms = [1000 / traffic.run_wrk(system, bodies, 64, 1)[0] for _ in range(RUN_COUNT)]
            medians = np.median([kafka_costs_ms, http_costs_ms], axis=1)
            baseline_costs_ms = baseline_costs_ms or medians.tolist()
            ratios = medians / baseline_costs_ms
            yield (
                f"{kind}: Kafka {format_median_range(kafka_costs_ms)}, {ratios[0]:.1f}x; "
                f"HTTP {format_median_range(http_costs_ms)}, {ratios[1]:.1f}x"
            )


def run(data_directory: Path, work_directory: Path) -> Iterator[str]:
    for item_count, primary_count in (
        (SMALL_ITEM_COUNT, 1),
        (SMALL_ITEM_COUNT, 3),
        (LARGE_ITEM_COUNT, 1),
        (LARGE_ITEM_COUNT, 3),
    ):
        yield from measure_shop(work_directory, item_count, primary_count)


def measure_shop(work_directory: Path, item_count: int, primary_count: int) -> Iterator[str]:
    log_path, items_path = generate_shop(work_directory, item_count)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(
            RedisServer(directory) if primary_count == 1 else RedisCluster(directory, primary_count, False)
        )
        kafka = stack.enter_context(KafkaServer(directory))
        system = stack.enter_context(RoleSystem(directory, kafka=kafka.address, redis=redis.url))
        yield from install_model(*generate_shop(work_directory, SMALL_ITEM_COUNT), work_directory / "shop", system)
        backfill_result = run_command("backfill", log_path, "--items", items_path, env=system.build_environment())
        yield f"{item_count:,} items on {primary_count} primaries; backfill {backfill_result}"
        yield from measure_request_costs(system, build_requests_by_kind(log_path, items_path))
