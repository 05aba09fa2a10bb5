"""Finds the known users who are most likely to want some items, from the event archive."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import duckdb
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..models.catalogue.entry import EMPTY_ATTRIBUTES, compute_alias_term
from ..models.catalogue.known_fields import list_skus
from ..models.catalogue.values import as_text, to_value_list
from ..models.config import PURCHASE
from ..models.core.clock import DAY_MS, get_wall_clock_ms
from ..models.core.hashing import hash_item_id, hash_user_id
from ..models.core.ragged import to_id_array
from ..models.errors import UserError
from ..models.store.base import FeatureStore
from ..streams.schema.messages import RECALL_ORDER
from ..streams.schema.requests import RequestParser
from ..streams.serving.recommender import Recommender
from ..streams.state.client.redis_state import RedisState
from ..streams.state.lookup import check_visitors_erased
from ..streams.system import write_file_atomically
from .archive.sql import query_archive

MAX_ITEMS = 1000
NEIGHBOUR_COUNT = 100  # of each item, for each strategy
HALF_LIFE_MS = 30 * DAY_MS
USERS_PER_READ = 2000
_AUDIENCE_SQL = """
WITH related AS (
    SELECT user_key, session_key, item_id, timestamp, type, weight FROM events
    SEMI JOIN affinities USING (item_id) JOIN weights USING (type)
    WHERE weight != 0 AND (user_key != 0 OR session_key NOT IN (FROM forgotten))
), logins AS (
    -- What a session did before its user logged in counts as that user's.
    SELECT DISTINCT session_key, user_key FROM events
    WHERE user_key != 0 AND session_key IN (SELECT session_key FROM related WHERE user_key = 0)
), user_items AS (
    SELECT user_key, item_id,
        max(weight * pow(0.5, greatest($now - timestamp, 0) / $half_life)) FILTER (weight > 0) AS interest,
        bool_or(type = $purchase) AS is_bought,
        arg_max(weight, (timestamp, -weight)) < 0 AS is_disliked
    FROM (
        FROM related WHERE user_key != 0
        UNION ALL BY NAME SELECT * FROM (SELECT * EXCLUDE (user_key) FROM related WHERE user_key = 0)
        JOIN logins USING (session_key)
    ) GROUP BY ALL
), scores AS (
    SELECT user_key, sum(interest * affinity) FILTER (NOT is_disliked) AS score
    FROM user_items JOIN affinities USING (item_id) WHERE user_key NOT IN (FROM forgotten)
    GROUP BY ALL HAVING score > 0 AND NOT bool_or(is_target AND (is_bought OR is_disliked))
)
SELECT any_value(user_id) AS user_id, any_value(score) AS score FROM events JOIN scores USING (user_key)
GROUP BY user_key ORDER BY score DESC, user_id
"""


def write_audience(state: RedisState, item_ids: Sequence[str], user_count: int, output_path: Path) -> int:
    """Write the `user_id` and `score` of up to `user_count` users, best first. Return their number."""
    if len(item_ids) > MAX_ITEMS:
        raise UserError(f"an audience is for at most {MAX_ITEMS:,} items, not {len(item_ids):,}")
    affinities = _compute_affinities(state, item_ids)

    def rank_users(db: duckdb.DuckDBPyConnection) -> pa.Table:
        latest_times = dict(db.execute("SELECT type, max(timestamp) FROM events GROUP BY ALL").fetchall())
        if not latest_times:
            raise UserError(f"the history in {state.settings.dir} has no events: check --dir")
        weights = [float(state.settings.get_type_weight(name)) for name in latest_times]
        db.register("weights", pa.table({"type": list(latest_times), "weight": weights}))
        db.register("affinities", affinities)
        now = min(max(latest_times.values()), get_wall_clock_ms())
        return db.sql(
            _AUDIENCE_SQL, params={"now": now, "half_life": HALF_LIFE_MS, "purchase": PURCHASE}
        ).to_arrow_table()

    users = query_archive(state.settings.dir, rank_users)
    audience = users.slice(0, 0)
    for start in range(0, len(users), USERS_PER_READ):  # the archive may not have the latest `forget` records yet
        batch = users.slice(start, USERS_PER_READ)
        is_forgotten = check_visitors_erased(state, list(map(hash_user_id, batch["user_id"].to_pylist())))
        audience = pa.concat_tables([audience, batch.filter(pa.array(np.logical_not(is_forgotten)))])[:user_count]
        if len(audience) == user_count:
            break
    with write_file_atomically(output_path) as temporary_path:
        pq.write_table(audience, temporary_path)
    return len(audience)


def _compute_affinities(state: RedisState, item_ids: Sequence[str]) -> pa.Table:
    """Return how much an interest in each item suggests one in `item_ids`: 1 for those, and less by neighbour rank."""
    recommender, parser = Recommender(state), RequestParser(state.settings)
    for item_id, attributes in zip(item_ids, recommender.items.read_attributes(list(item_ids)), strict=True):
        if (
            attributes is None
            and recommender.store.entries(to_id_array([hash_item_id(item_id)]))[0] is EMPTY_ATTRIBUTES
        ):
            raise UserError(f"item {item_id[:60]!r} is neither in the catalogue nor in the window's events")
    affinities: Counter[str] = Counter()
    for item_id in dict.fromkeys(item_ids):
        fields = {"anchors": [item_id], "n": NEIGHBOUR_COUNT, "model": RECALL_ORDER}
        requests = [
            parser.parse_request(msgspec.json.encode(fields | {"strategy": strategy}))._replace(
                should_record_impressions=False
            )
            for strategy in ("similar", "together")
        ]
        for result in recommender.recommend_batch(requests):
            if result.error:
                raise UserError(result.error)
            affinities.update({item.item_id: 0.5 / rank for rank, item in enumerate(result.items or (), 1)})
    target_ids = {name for item_id in item_ids for name in _list_product_ids(recommender.store, item_id)}
    scores = {name: min(affinity, 1) for name, affinity in affinities.items()} | dict.fromkeys(target_ids, 1.0)
    return pa.table(
        {
            "item_id": list(scores),
            "affinity": list(scores.values()),
            "is_target": [name in target_ids for name in scores],
        }
    )


def _list_product_ids(store: FeatureStore, item_id: str) -> set[str]:
    """Return the ids under which events may name the product of `item_id`: its group's, variants' and SKUs."""
    hashed_ids = to_id_array([hash_item_id(item_id)])
    product_ids = np.append(hashed_ids, store.read_metadata(hashed_ids).variant_groups)
    member_ids = np.concatenate([product_ids, *store.catalogue.read_posting_lists(compute_alias_term(product_ids))])
    names = {item_id, *filter(None, store.read_metadata(member_ids).external_ids or ())}
    for attributes in store.read_attributes(member_ids):
        group_names = to_value_list(attributes.fields.get(store.catalogue.variant_field.casefold()))[:1]
        names.update(list_skus(attributes.fields), map(as_text, group_names))
    return names
