"""A simulated log ten times Globo's size: 25 M events, 1 M items, and one item in a fifth of all sessions."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ITEM_COUNT, USER_COUNT, ITEMS_PER_CATEGORY = 1_000_000, 3_000_000, 100
PART_COUNT, SESSIONS_PER_PART, SESSION_LENGTH = 25, 200_000, 5
WORD_COUNT, BRAND_COUNT = 5000, 200
START_TIME_MS, PART_DURATION_MS = 1_600_000_000_000, 86_400_000


def generate_log(work_directory: Path) -> tuple[Path, Path]:
    """Write the events and the catalogue unless they exist, and return their paths.

    Each session stays in one category. Both category and item popularity are long-tailed.
    """
    log_path, items_path = work_directory / "simulated.parquet", work_directory / "simulated-items.parquet"
    if items_path.exists():
        return log_path, items_path
    random, sessions = np.random.default_rng(0), np.arange(SESSIONS_PER_PART).repeat(SESSION_LENGTH)
    steps = np.tile(np.arange(SESSION_LENGTH), SESSIONS_PER_PART)
    column_names = ("user_id", "session_id", "item_id", "timestamp")
    with pq.ParquetWriter(log_path, pa.schema(dict.fromkeys(column_names, pa.int64()))) as writer:
        for part_index in range(PART_COUNT):
            users, categories = (
                (size * random.random(SESSIONS_PER_PART) ** 2).astype(int)
                for size in (USER_COUNT, ITEM_COUNT // ITEMS_PER_CATEGORY)
            )
            clicked_items = categories[sessions] * ITEMS_PER_CATEGORY + (
                ITEMS_PER_CATEGORY * random.random(len(sessions)) ** 2
            ).astype(int)
            clicked_items[(steps == 0) & (sessions % 5 == 0)] = 0
            timestamps = (
                START_TIME_MS
                + part_index * PART_DURATION_MS
                + sessions * (PART_DURATION_MS // SESSIONS_PER_PART)
                + steps * 20_000
            )
            writer.write_table(
                pa.table(
                    [users[sessions], sessions + part_index * SESSIONS_PER_PART, clicked_items, timestamps],
                    column_names,
                )
            )
    pq.write_table(
        pa.table({"item_id": np.arange(ITEM_COUNT), "category": np.arange(ITEM_COUNT) // ITEMS_PER_CATEGORY}),
        items_path,
    )
    return log_path, items_path


def generate_shop(work_directory: Path, item_count: int) -> tuple[Path, Path]:
    """Write a shop's events and catalogue unless they exist, and return their paths.

    It has `item_count` items with titles and attributes, and a week of sessions, of which a fifth end in an order.
    """
    log_path, items_path = (
        work_directory / f"shop-{item_count}.parquet",
        work_directory / f"shop-{item_count}-items.parquet",
    )
    if items_path.exists():
        return log_path, items_path
    random, session_count = np.random.default_rng(0), max(item_count // SESSION_LENGTH, 30_000)
    sessions, steps = np.arange(session_count).repeat(SESSION_LENGTH), np.tile(np.arange(SESSION_LENGTH), session_count)
    users, categories = (
        (size * random.random(session_count) ** 2).astype(int)
        for size in (session_count // 3, item_count // ITEMS_PER_CATEGORY)
    )
    events = {
        "user_id": users[sessions],
        "session_id": sessions,
        "item_id": categories[sessions] * ITEMS_PER_CATEGORY
        + (ITEMS_PER_CATEGORY * random.random(len(steps)) ** 2).astype(int),
        "timestamp": START_TIME_MS + sessions * (7 * PART_DURATION_MS // session_count) + steps * 20_000,
        "type": np.where((sessions % 5 == 0) & (steps >= SESSION_LENGTH - 2), "purchase", "click"),
    }
    pq.write_table(pa.table(events), log_path)
    item_ids, title_words = np.arange(item_count), (WORD_COUNT * random.random((item_count, 3)) ** 3).astype(int)
    catalogue = {
        "item_id": item_ids,
        "title": [" ".join(f"w{word_index}" for word_index in word_indices) for word_indices in title_words.tolist()],
        "category": item_ids // ITEMS_PER_CATEGORY,
        "brand": [f"b{brand}" for brand in random.integers(BRAND_COUNT, size=item_count).tolist()],
        "price": random.integers(1, 200, item_count),
        "url": [f"https://shop.example/products/{item_id}" for item_id in item_ids.tolist()],
    }
    pq.write_table(pa.table(catalogue), items_path)
    return log_path, items_path
