"""The throughput of HTTP, ingest and `swing`. The HTTP load needs `wrk`."""

import random
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import urllib3

from swingstream.batch.metrics import compute_ranking_metrics, find_first_click_ranks
from swingstream.streams.refresh.refresher import drain_stale_rows
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import encode_events
from swingstream.streams.state.histories.writer import HistoryWriter

from .deployment import Deployment, compare_deployments, open_deployments
from .kinds import SCENARIO_RULES, SMALL_ITEM_COUNT, build_requests_by_kind
from .live import split_past_and_live
from .measure import format_median_range, run_command
from .simulated import generate_shop
from .traffic import run_wrk

IMPRESSIONS_PER_CLICK = 20


def measure_http(data_directory: Path, work_directory: Path) -> Iterator[str]:
    sessions: dict[int, list[str]] = {}
    for event in pq.read_table(data_directory / "diginetica/test.parquet").to_pylist():
        sessions.setdefault(event["session_id"], []).append(str(event["item_id"]))
    examples = [
        (items[:click_index][-50:], items[click_index])
        for items in sessions.values()
        for click_index in range(1, len(items))
    ]
    examples = random.Random(0).sample(examples, 4000)
    clicked_items = [[item] for _, item in examples]
    with open_deployments(work_directory) as deployments, ExitStack() as stack:
        for deployment in deployments:
            yield from deployment.train_and_backfill(
                work_directory / f"diginetica-{deployment.name}", data_directory / "diginetica/train.parquet"
            )
            stack.enter_context(deployment.run_roles("serve"))
        for model in ("dmr-1", "recall"):
            bodies = [{"recent": recent, "model": model, "allow_seen": True} for recent, _ in examples]
            for deployment in deployments:
                url = f"http://127.0.0.1:{deployment.settings.port}/v1/recommend"
                lists = [urllib3.request("POST", url, json=body).json()["items"] for body in bodies]
                ranks = find_first_click_ranks(
                    [np.array([item["item_id"] for item in result_items]) for result_items in lists], clicked_items
                )
                quality = compute_ranking_metrics(ranks, np.arange(len(ranks)), 20)
                yield f"{model}, {deployment.name}: HR@20 {quality['hr'].value:.1f}, MRR@20 {quality['mrr'].value:.1f}"
            yield compare_deployments(
                f"{model}, requests per CPU-second",
                deployments,
                lambda deployment, request_bodies=bodies: run_wrk(deployment, request_bodies, 64, 2)[0],
            )
            yield compare_deployments(
                f"{model}, a lone request's ms",
                deployments,
                lambda deployment, request_bodies=bodies: run_wrk(deployment, request_bodies, 1, 1)[1],
            )


def measure_request_kinds(data_directory: Path, work_directory: Path) -> Iterator[str]:
    log_path, items_path = generate_shop(work_directory, SMALL_ITEM_COUNT)
    requests_by_kind = build_requests_by_kind(log_path, items_path)
    with open_deployments(work_directory) as deployments, ExitStack() as stack:
        for deployment in deployments:
            model_cache = work_directory / f"shop-{deployment.name}"
            yield from deployment.train_and_backfill(model_cache, log_path, "--items", items_path)
            stack.enter_context(deployment.run_roles("serve"))
            deployment.send_http_request("PUT", "/v1/scenarios/rules", SCENARIO_RULES)
        for kind in ("plain", "filter on price", "filter on a brand", "scenario", "search"):
            for deployment in deployments:
                run_wrk(deployment, requests_by_kind[kind], 64, 3)  # fills its cache
            yield compare_deployments(
                f"simulated shop, {kind}, requests per CPU-second",
                deployments,
                lambda deployment, bodies=requests_by_kind[kind]: run_wrk(deployment, bodies, 64, 2)[0],
                3,
            )


def measure_pages(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Yield the CPU time of `fields` and of `lists`, relative to the requests that they extend or replace."""
    log_path, items_path = generate_shop(work_directory, SMALL_ITEM_COUNT)
    requests_by_kind = build_requests_by_kind(log_path, items_path)
    kinds = "plain", "similar", "together", "five fields", "three lists"
    with open_deployments(work_directory) as (*_, deployment):
        model_cache = work_directory / f"shop-{deployment.name}"
        yield from deployment.train_and_backfill(model_cache, log_path, "--items", items_path)
        with deployment.run_roles("serve"):
            rates = [[run_wrk(deployment, requests_by_kind[kind], 64, 2)[0] for kind in kinds] for _ in range(6)]
    plain, similar, together, with_fields, page = 1 / np.array(rates[1:]).T  # the first round fills the caches
    yield f"five fields / no fields: {format_median_range((with_fields / plain).tolist())}"
    yield f"three lists / three requests: {format_median_range((page / (plain + similar + together)).tolist())}"


def measure_ingest(data_directory: Path, work_directory: Path) -> Iterator[str]:
    events = split_past_and_live(data_directory, work_directory)[1]

    def measure_rate(deployment: Deployment, sent_events: list[Event], events_per_record: int) -> float:
        def wait_and_sample(min_event_count: float) -> tuple[float, float]:
            def read_event_count() -> float:
                text = new_deployment.fetch_path("ingest", "/metrics").data.decode()
                return float(re.findall(r"\nswingstream_events_total (\S+)", text)[0])

            while (ingested_count := read_event_count()) < min_event_count:
                time.sleep(0.05)
            return ingested_count, time.perf_counter()

        deployment_directory = deployment.settings.dir / str(time.time_ns())
        server_settings = {"kafka": deployment.settings.kafka, "redis": deployment.settings.redis}
        with Deployment(
            deployment.name,
            deployment.source_directory,
            directory=deployment_directory,
            click_results=False,
            **server_settings,
        ) as new_deployment:
            if events_per_record > 1:
                new_deployment.send_events(sent_events, events_per_record)
            else:
                new_deployment.send_records("events", *map(msgspec.json.encode, sent_events))
            with new_deployment.run_roles("ingest"):
                start, end = wait_and_sample(len(sent_events) / 10), wait_and_sample(len(sent_events))
        return (end[0] - start[0]) / (end[1] - start[1])

    with open_deployments(work_directory) as deployments:
        yield compare_deployments(
            "events/s in arrays of 100", deployments, lambda deployment: measure_rate(deployment, events, 100), 3
        )
        yield compare_deployments(
            "events/s, one a record", deployments, lambda deployment: measure_rate(deployment, events[:80_000], 1), 3
        )
        yield compare_deployments(
            f"events/s in arrays of 100, with {IMPRESSIONS_PER_CLICK} impressions a click",
            deployments,
            lambda deployment: measure_rate(deployment, add_impressions(events[:20_000]), 100),
            3,
        )


def add_impressions(clicks: list[Event]) -> list[Event]:
    """Precede each of `clicks` with a simulated list of other recently clicked items."""
    events = []
    for index, click in enumerate(clicks):
        shown_clicks = (clicks[index - 7 * offset] for offset in range(1, IMPRESSIONS_PER_CLICK + 1))
        events += [
            Event(other.item_id, click.timestamp - 1, click.user_id, click.session_id, "impression")
            for other in shown_clicks
        ]
        events.append(click)
    return events


def measure_impression_memory(data_directory: Path, work_directory: Path) -> Iterator[str]:
    clicks = split_past_and_live(data_directory, work_directory)[1][:100_000]
    with open_deployments(work_directory) as (*_, deployment):
        state, used_bytes = deployment.state, []
        for events in ([], clicks, add_impressions(clicks)):
            HistoryWriter(state).add_events(encode_events(events), is_live=False)
            drain_stale_rows(state)
            used_bytes.append(state.connection.client.info("memory")["used_memory"])
    click_bytes, impression_bytes = np.diff(used_bytes) / len(clicks)
    yield f"Redis bytes per click: {click_bytes:.0f}, and {impression_bytes:.0f} more for its impressions"


def measure_swing(data_directory: Path, work_directory: Path) -> Iterator[str]:
    pyarrow.csv.write_csv(pq.read_table(data_directory / "globo/events.parquet"), work_directory / "globo.csv")
    with open_deployments(work_directory) as deployments:
        for log_path in (data_directory / "globo/events.parquet", work_directory / "globo.csv"):

            def measure_seconds(deployment: Deployment, log_path: Path = log_path) -> float:
                return run_command(
                    "swing", log_path, "--out", work_directory / "pairs.parquet", env=deployment.build_environment()
                ).seconds

            yield compare_deployments(
                f"seconds of `swing` on Globo as {log_path.suffix}", deployments, measure_seconds, 3
            )


def run(data_directory: Path, work_directory: Path) -> Iterator[str]:
    for measure in (
        measure_http,
        measure_request_kinds,
        measure_pages,
        measure_ingest,
        measure_impression_memory,
        measure_swing,
    ):
        yield from measure(data_directory, work_directory)
