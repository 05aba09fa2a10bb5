"""The demo: streams a log through Kafka, Faust and Redis, trains DMR on it, and reads results from Kafka."""

import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from pathlib import Path
from threading import Thread
from typing import Any

import msgspec
import pyarrow as pa
from click import echo, style

from ..batch.dataset import Dataset
from ..batch.progress import show_progress
from ..batch.publish import send_events, send_items
from ..batch.readers.events import read_events
from ..batch.readers.items import read_items
from ..batch.simulated_shop import BRANDS, make_item_id, simulate_product_page_sessions, simulate_shop
from ..models.catalogue.entry import ItemUpdate
from ..models.config import IMPRESSION
from ..models.core.clock import HOUR_MS, SECOND_MS, get_wall_clock_ms
from ..models.errors import UserError
from ..streams.config import Settings
from ..streams.kafka.cluster import KafkaCluster
from ..streams.schema.event import Event
from ..streams.schema.item import validate_item
from ..streams.schema.messages import RECALL_ORDER, ResultMessage
from ..streams.schema.tables import to_event_table, to_events
from ..streams.schema.timestamps import serialize_timestamp
from .demo_shoppers import SCENARIO_NAME, ShopperSimulator
from .http.client import ApiClient
from .local.processes import find_free_port, wait_for_children
from .local.stack import LocalStack, handle_stop_signals

DISPLAYED_ITEM_COUNT = 5
WAIT_TIMEOUT_SECONDS = 60.0
EXAMPLE_SHOP_KEY = "demo"  # of examples/shop.html
EXAMPLE_SHOP_ORIGINS = ("http://127.0.0.1:8000", "http://localhost:8000")


def run_demo(settings: Settings, log_path: str | None, items_path: str | None, exit_when_done: bool) -> None:
    """Run the demo on a temporary local stack. If `log_path` is None, use a simulated shop."""
    started_at = time.monotonic()

    def print_step(step: str) -> None:
        echo(f"\n{style(step, bold=True)}  [{time.monotonic() - started_at:.0f} s]")

    if log_path:
        tables = list(read_events(log_path, settings))
        updates = read_items(items_path, settings, logs=[log_path]) if items_path else []
    else:
        shop = simulate_shop(get_wall_clock_ms())
        tables = [to_event_table(shop.events + simulate_product_page_sessions(get_wall_clock_ms()))]
        updates = [validate_item(item, [0, 0], None) for item in shop.items]
    if not sum(map(len, tables)):
        raise UserError(f"{log_path} holds no events")
    with handle_stop_signals(), tempfile.TemporaryDirectory(prefix="swingstream-demo-") as data_directory:
        print_step("Starting Kafka, Redis and the roles")
        # Always start a separate stack, whatever the settings say: simulated clicks must never reach production.
        isolation_settings: dict[str, Any] = {
            "kafka": None,
            "redis": None,
            "kafka_protocol": "PLAINTEXT",
            "source_topic": None,
        }
        with LocalStack(
            replace(
                settings,
                **isolation_settings,
                dir=Path(data_directory),
                port=find_free_port(settings.port),
                click_results=True,
                dashboard_events=True,
                public_key=settings.public_key or EXAMPLE_SHOP_KEY,
                allow_origin=settings.allow_origin or EXAMPLE_SHOP_ORIGINS,
            ),
            HOUR_MS,
        ) as stack:
            runner = DemoRunner(stack, updates)
            print_step(f"Streaming {sum(map(len, tables)):,} events of {log_path or 'a simulated shop'} through Kafka")
            runner.send_log(tables, updates)
            print_step("Training DMR")
            runner.train_model(Dataset.from_tables(tables, updates))
            print_step("A new visitor clicks; each list is read back from the results topic")
            runner.run_session(tables, log_path is None)
            if log_path is None:
                print_step("A product page and a cart")
                runner.print_shop_pages()
                print_step("A new item is launched, and then six shoppers click it")
                runner.add_new_item()
                if not exit_when_done:
                    print_step("Simulated shoppers keep coming to a home page that has two arms")
                    Thread(
                        target=ShopperSimulator(ApiClient(stack.settings, stack.url), updates).run_forever, daemon=True
                    ).start()
                    echo(
                        f"Watch {stack.url}/#scenarios, or run `swingstream report {SCENARIO_NAME} --url {stack.url}`."
                    )
            del tables
            if not exit_when_done:
                print_step(f"Dashboard: {stack.url}")
                echo(f"Kafka is at {stack.settings.kafka}. Try `swingstream status --url {stack.url}`. Ctrl-C stops.")
                stack.supervise_children()


class DemoRunner:
    """The steps of the demo, which run against `stack`."""

    def __init__(self, stack: LocalStack, updates: Iterable[ItemUpdate]) -> None:
        self._stack, self._settings = stack, stack.settings
        self._cluster = KafkaCluster(stack.settings)
        self._client = ApiClient(stack.settings, stack.url)
        self._producer = self._cluster.create_producer()
        self._model_version = RECALL_ORDER
        self._titles = {
            update.external_id: str(update.fields["title"]) for update in updates if update.fields.get("title")
        }

    def _get_title(self, external_id: str) -> str:
        return self._titles.get(external_id, external_id)

    def _wait_until(
        self, predicate: Callable[[], object], description: str, timeout_seconds: float = WAIT_TIMEOUT_SECONDS
    ) -> None:
        wait_for_children(predicate, self._stack.roles + self._stack.services, description, timeout_seconds)

    def _is_drained(self) -> bool:
        status = self._client.call_api("GET", "/v1/status")
        time.sleep(0.4)
        return status["lag"] == 0 and status["stale_rows"] == 0

    def send_log(self, tables: list[pa.Table], updates: list[ItemUpdate]) -> None:
        send_items(self._producer, self._settings.get_topic_name("items"), updates)
        send_events(self._producer, self._settings.get_topic_name("events"), tables)
        with show_progress("Waiting for the agents and the refresher", None):
            self._wait_until(self._is_drained, "draining the stream", 24 * 3600)
        status = self._client.call_api("GET", "/v1/status")
        echo(f"Redis holds {status['users']:,} visitors and {status['items']:,} items; no row is stale.")

    def train_model(self, dataset: Dataset) -> None:
        from ..batch.training.plan import InsufficientDataError
        from ..batch.training.promotion import train_on_log

        try:
            _, reason, report = train_on_log(dataset, self._settings)
        except InsufficientDataError as error:
            return echo(f"No model, because {error}. Results come in recall order.")
        self._model_version = report["version"]
        echo(f"Published {self._model_version}. {reason}.")

        def is_model_loaded() -> bool:
            return any(
                role.get("model") == self._model_version
                for role in self._client.call_api("GET", "/v1/status")["roles"].values()
            )

        self._wait_until(is_model_loaded, "loading the model")

    def run_session(self, tables: list[pa.Table], is_simulated: bool) -> None:
        """Send the clicks of a new session, and print the result and the latency of each."""
        consumer = self._cluster.create_assigned_consumer(
            self._cluster.fetch_offsets(self._cluster.list_partitions([self._settings.get_topic_name("results")]))
        )
        if is_simulated:
            clicks = [
                (make_item_id(product_name, BRANDS[3]), get_wall_clock_ms() + click_index)
                for click_index, product_name in enumerate(("Tent", "Sleeping Bag", "Espresso Machine"))
            ]
        else:
            clicks = _select_recent_clicks(pa.concat_tables(tables))
        for external_id, timestamp in clicks:
            sent_at = time.monotonic()
            self._send_message(
                "events",
                {"item_id": external_id, "session_id": "demo-visitor", "timestamp": serialize_timestamp(timestamp)},
            )
            result = _wait_for_result(consumer, "demo-visitor")
            latency_ms = 1000 * (time.monotonic() - sent_at)
            echo(
                f"\nClick on {style(self._get_title(external_id), bold=True)}: "
                f"ranked by {result.model} in {latency_ms:.0f} ms"
            )
            for result_item in (result.items or [])[:DISPLAYED_ITEM_COUNT]:
                reason = f", from {self._get_title(result_item.trigger)}" if result_item.trigger else ""
                echo(
                    f"  {result_item.score:7.3f}  {self._get_title(result_item.item_id):<28} "
                    f"{result_item.channel}{reason}"
                )
        consumer.close()

    def print_shop_pages(self) -> None:
        camera, tent, stove = (
            make_item_id(product_name, BRANDS[3]) for product_name in ("Camera", "Tent", "Camp Stove")
        )
        self._print_recommendations(f"Alternatives to {self._get_title(camera)}", strategy="similar", anchors=[camera])
        self._print_recommendations(
            f"Bought with {self._get_title(tent)} and {self._get_title(stove)}",
            strategy="together",
            anchors=[tent, stove],
        )

    def _print_recommendations(self, heading: str, **request: Any) -> None:
        echo(f"{heading}:")
        for item in self._client.call_api("POST", "/v1/recommend", {"n": DISPLAYED_ITEM_COUNT, **request})["items"]:
            echo(f"  {self._get_title(item['item_id']):<28} {item['channel']}")

    def add_new_item(self) -> None:
        """Add an item to the catalogue, send clicks on it, and print its rank among other items' Swing neighbours."""
        new_item_id = "solar-camp-shower"
        related_item_ids = [make_item_id(product_name, BRANDS[3]) for product_name in ("Tent", "Lantern")]
        self._titles[new_item_id] = "Solar Camp Shower"
        self._send_message(
            "items", {"item_id": new_item_id, "title": self._titles[new_item_id], "category": "camping", "price": 24.99}
        )
        self._wait_until(
            lambda: "error" not in self._client.send_request("GET", "/v1/items", item_id=new_item_id),
            "reading the new item",
        )
        self._print_recommendations(f"The page of {self._titles[new_item_id]}, before any click", anchors=[new_item_id])
        sent_at = time.monotonic()
        timestamps = count(get_wall_clock_ms() - SECOND_MS)
        self._send_message(
            "events",
            [
                Event(external_id, next(timestamps), None, f"early-bird-{shopper_index}")
                for shopper_index in range(6)
                for external_id in (*related_item_ids, new_item_id)
            ],
        )

        def get_neighbour_rank(related_item_id: str) -> int:
            """Return the 1-based rank of the new item among the neighbours of `related_item_id`, or 0 if absent."""
            neighbours = [
                neighbour["item_id"]
                for neighbour in self._client.call_api("GET", "/v1/similar", item_id=related_item_id, n=200)["items"]
            ]
            return neighbours.index(new_item_id) + 1 if new_item_id in neighbours else 0

        self._wait_until(lambda: all(map(get_neighbour_rank, related_item_ids)), "learning the new item")
        echo(f"{time.monotonic() - sent_at:.1f} s later, {style(self._titles[new_item_id], bold=True)} is")
        for related_item_id in related_item_ids:
            echo(
                f"  number {get_neighbour_rank(related_item_id)} "
                f"among the Swing neighbours of {self._get_title(related_item_id)}"
            )

    def _send_message(self, topic: str, message: object) -> None:
        self._producer.send(self._settings.get_topic_name(topic), msgspec.json.encode(message)).get()


def _select_recent_clicks(table: pa.Table) -> list[tuple[str, int]]:
    """Return up to 3 (item id, timestamp) clicks of one visitor near the end of `table`.

    The last 0.2% of the events are skipped, because their timestamps may be outliers.
    """
    time_order = table["timestamp"].to_numpy().argsort(kind="stable")
    clicks_by_visitor: dict[object, dict[str, int]] = {}
    for event in to_events(table.take(time_order[: len(time_order) - len(time_order) // 500][-2000:])):
        if event.type != IMPRESSION:
            clicks_by_visitor.setdefault(event.session_id or event.user_id, {})[event.item_id] = event.timestamp
    selected_clicks = max(reversed(clicks_by_visitor.values()), key=lambda clicks: min(len(clicks), 3), default={})
    return [
        (external_id, timestamp + click_index)
        for click_index, (external_id, timestamp) in enumerate(selected_clicks.items())
    ][:3]


def _wait_for_result(consumer: Any, session_id: str) -> ResultMessage:
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        for records in consumer.poll(timeout_ms=100).values():
            for record in records:
                if record.key == session_id.encode():
                    return msgspec.json.decode(record.value, type=ResultMessage)
    raise UserError(f"no result arrived on the results topic within {WAIT_TIMEOUT_SECONDS:.0f} s")
