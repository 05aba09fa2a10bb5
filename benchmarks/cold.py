"""The scoring worker's cost on a simulated shop of a million items, just after it starts."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

from swingstream.streams.schema.event import Event

from . import traffic
from .deployment import Deployment, compare_deployments, open_deployments
from .kinds import LARGE_ITEM_COUNT, SMALL_ITEM_COUNT
from .simulated import SESSION_LENGTH, generate_shop

REQUEST_COUNT, RUN_COUNT = 10_000, 3


def read_requests(log_path: Path) -> list[bytes]:
    """Return one request for each of the log's last `REQUEST_COUNT` sessions."""
    clicks = pq.read_table(log_path)[::-SESSION_LENGTH][:REQUEST_COUNT].to_pylist()
    return traffic.build_requests([Event(**{name: str(value) for name, value in click.items()}) for click in clicks])


def measure_cold_rate(deployment: Deployment, requests: list[bytes]) -> float:
    """Return the requests per CPU-second of a new `score` process and Redis."""
    with deployment.run_roles("score"), traffic.collect_results(deployment) as received_results:
        return 1 / sum(traffic.measure_backlog_cost(deployment, requests, received_results))


def run(data_directory: Path, work_directory: Path) -> Iterator[str]:
    small_log_path, small_items_path = generate_shop(work_directory, SMALL_ITEM_COUNT)
    log_path, items_path = generate_shop(work_directory, LARGE_ITEM_COUNT)
    requests = read_requests(log_path)
    with open_deployments(work_directory) as deployments:
        for deployment in deployments:
            yield from deployment.install_model(
                work_directory / f"shop-{deployment.name}", small_log_path, "--items", small_items_path
            )
            yield deployment.run_backfill(log_path, "--items", items_path)
        yield compare_deployments(
            "requests per CPU-second",
            deployments,
            lambda deployment: measure_cold_rate(deployment, requests),
            RUN_COUNT,
        )
