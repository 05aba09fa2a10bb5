"""The cost of `swingstream items --replace` on a simulated Merchant feed of which 1% has changed."""

import csv
import json
import random
from collections.abc import Iterator
from pathlib import Path

from role_system import RoleSystem

from .measure import run_command
from .servers import start_servers

ITEM_COUNTS = (100_000, 1_000_000)
COLUMNS = (
    "id",
    "title",
    "description",
    "link",
    "price",
    "availability",
    "brand",
    "product_type",
    "item_group_id",
    "size",
)


def write_feed(path: Path, item_count: int, day: int) -> Path:
    """Each day, another 1% of the items has a different price."""
    generator = random.Random(0)
    words = ["".join(generator.choices("aeioubdfgklmnprstv", k=6)) for _ in range(20_000)]
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t")
        writer.writerow(COLUMNS)
        for index in range(item_count):
            price = generator.randrange(500, 30_000) / 100 + (index % 100 < day)
            writer.writerow(
                (
                    *(f"sku-{index}", " ".join(generator.choices(words, k=4)), " ".join(generator.choices(words, k=8))),
                    *(f"https://shop.example/products/{index}", f"{price:.2f} USD"),
                    "in_stock" if generator.random() < 0.9 else "out_of_stock",
                    *(words[generator.randrange(500)], f"Wear > {words[index // 4 % 200]}"),
                    *(f"style-{index // 4}", "SMLX"[index % 4]),
                )
            )
    return path


def run(data_directory: Path, work_directory: Path) -> Iterator[str]:
    for item_count in ITEM_COUNTS:
        path = work_directory / "feed.tsv"
        with start_servers() as settings, RoleSystem(**settings) as system:
            environment = system.start_roles("ingest").build_environment()
            results = [
                run_command("items", write_feed(path, item_count, day), "--replace", "--json", env=environment)
                for day in range(4)
            ]
            used_mb = system.state.connection.client.info("memory")["used_memory"] / 1e6
            assert all(json.loads(result.output)["changed"] == item_count // 100 for result in results[1:])
            yield f"{item_count:,} items, first load: {results[0]}; {used_mb:,.0f} MB in Redis"
            yield f"{item_count:,} items, 1% changed: {sorted(results[1:])[1]}"
