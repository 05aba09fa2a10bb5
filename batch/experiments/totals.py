"""Aggregates each arm's visitors, clicks, orders and revenue from the event archive, with the queries in `sql/`."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...models.core.clock import DAY_MS, MAX_TIME_MS, MIN_TIME_MS
from ...models.core.hashing import ITEM_NAMESPACE, REQUEST_NAMESPACE
from ...models.core.jit import Array
from ...models.graph.orders import ORDER_GAP_MS
from ...streams.config import Settings
from ...streams.schema.tables import hash_column
from ..archive.sql import query_archive
from .statistics import COLUMNS, OUTCOME_COLUMNS, ArmMoments

MAX_CLOCK_SKEW_MS = DAY_MS  # a click is joined by its request_id, even if its sender's clock is behind
PRIOR_PERIOD_MS = 28 * DAY_MS  # the activity from which CUPED's covariates are computed
COVARIATE_QUANTILE = 0.99  # covariates are clipped here, so that a crawler does not determine their coefficients

_SERVED_LISTS_SQL = """
CREATE VIEW served AS
SELECT user_key, session_key, timestamp, request_key,
    if(getvariable('experiment') IS NULL, 1, list_position(getvariable('arms'), arm))::TINYINT - 1 AS arm
FROM lists
WHERE scenario = getvariable('scenario') AND timestamp >= getvariable('start') AND timestamp < getvariable('stop')
    AND (
        getvariable('experiment') IS NULL
        OR (coalesce(experiment, 0) = getvariable('experiment') AND list_contains(getvariable('arms'), arm))
    )
"""
_CLICKS_SQL = """
SELECT request_id, item_id FROM events
WHERE request_id IS NOT NULL AND NOT list_contains($non_interest_types, type)
    AND timestamp >= $start AND timestamp < getvariable('stop')
"""
_COMPARED_VISITORS_SQL = """
CREATE VIEW compared_visitors AS
FROM visitors WHERE NOT is_in_two_arms AND NOT (is_reassigned AND getvariable('is_split_uneven'))
"""
_EXCLUSIONS_SQL = """
SELECT count(*) FILTER (is_in_two_arms),
    count(*) FILTER (NOT is_in_two_arms AND is_reassigned AND getvariable('is_split_uneven'))
FROM visitors
"""
_CURRENCIES_SQL = """
SELECT currency, arm, sum(revenue) FROM orders JOIN compared_visitors USING (visitor) WHERE revenue > 0
GROUP BY currency, arm ORDER BY sum(count(*)) OVER (PARTITION BY currency) DESC, currency = '', currency
"""


class ListSelection(NamedTuple):
    """The served lists that a report covers. Times are epoch milliseconds, and `stop` is exclusive."""

    scenario: str
    arms: Sequence[str]
    experiment: int | None = None  # `ExperimentDesign.id`; None puts all of the scenario's lists in the one arm
    start: int = MIN_TIME_MS
    stop: int = MAX_TIME_MS
    # With unequal shares, visitors who were assigned twice stay in a large arm more often, so all are left out.
    is_split_uneven: bool = False


class ScenarioTotals(NamedTuple):
    """The aggregated outcomes of a `ListSelection`."""

    arms: dict[str, ArmMoments]
    currency: str  # of the revenue in `arms`; empty for purchases that name none
    revenues: dict[str, dict[str, float]]  # by currency and arm, starting with the currency of the most orders
    two_arm_count: int  # visitors who were left out because they were served by several arms
    reassigned_count: int  # further visitors who were left out because of `is_split_uneven`


def query_totals(
    settings: Settings, selection: ListSelection, experiment_start: int, currency: str | None
) -> ScenarioTotals:
    """Aggregate `selection`. Revenue is in `currency`, which defaults to that of the most orders."""
    non_interest_types = [name for name, weight in settings.type_weights.items() if weight <= 0]

    def run_query(db: Any) -> ScenarioTotals:
        for name, value in (selection._asdict() | {"order_gap": ORDER_GAP_MS}).items():
            db.execute(f"SET VARIABLE {name} = ?", [value])
        db.execute(_SERVED_LISTS_SQL)
        ((first_list_time,),) = db.execute(
            "SELECT coalesce(min(timestamp), getvariable('stop')) FROM served"
        ).fetchall()
        _create_units(db, non_interest_types, first_list_time)
        for sql in (_read_sql("visitors"), _read_sql("orders"), _COMPARED_VISITORS_SQL):
            db.execute(sql)
        revenues: dict[str, dict[str, float]] = {}
        revenue_rows: list[tuple[str, int, float]] = db.execute(_CURRENCIES_SQL).fetchall()
        for order_currency, arm_index, revenue in revenue_rows:
            revenues.setdefault(order_currency, {})[selection.arms[arm_index]] = revenue
        report_currency = next(iter(revenues), "") if currency is None else currency
        prior_stop = min(experiment_start, first_list_time)  # requests can carry earlier timestamps
        parameters = {
            "currency": report_currency,
            "non_interest_types": non_interest_types,
            "prior_start": prior_stop - PRIOR_PERIOD_MS,
            "prior_stop": prior_stop,
        }
        arms = _compute_moments(db.execute(_read_sql("outcomes"), parameters).fetchnumpy(), selection.arms)
        return ScenarioTotals(arms, report_currency, revenues, *db.execute(_EXCLUSIONS_SQL).fetchall()[0])

    return query_archive(settings.dir, run_query)


def _read_sql(name: str) -> str:
    return (files("swingstream.batch.experiments") / "sql" / f"{name}.sql").read_text()


def _create_units(db: Any, non_interest_types: list[str], first_list_time: int) -> None:
    # Few lists are duplicates. Finding them by sorting is several times faster than DISTINCT over all rows.
    request_ids = np.sort(db.sql("SELECT request_key FROM served").fetchnumpy()["request_key"])
    db.register("repeated", pa.table({"request_key": request_ids[1:][request_ids[1:] == request_ids[:-1]]}))
    del request_ids
    parameters = {"non_interest_types": non_interest_types, "start": first_list_time - MAX_CLOCK_SKEW_MS}
    clicks = db.sql(_CLICKS_SQL, params=parameters).to_arrow_table()
    hashed_ids = {
        "request_key": hash_column(clicks["request_id"], REQUEST_NAMESPACE),
        "item": hash_column(clicks["item_id"], ITEM_NAMESPACE),
    }
    db.register("clicked", pa.table(hashed_ids))
    db.execute(_read_sql("units"))


def _compute_moments(outcomes: dict[str, Array], arm_names: Sequence[str]) -> dict[str, ArmMoments]:
    columns = np.stack([outcomes.pop(name) for name in COLUMNS])
    clip_covariates(columns)
    return {name: ArmMoments.from_columns(columns[:, outcomes["arm"] == index]) for index, name in enumerate(arm_names)}


def clip_covariates(columns: Array) -> None:
    """Clip each covariate in `columns`, in place, to the `COVARIATE_QUANTILE` of its positive values."""
    for covariate in columns[len(OUTCOME_COLUMNS) :]:
        positive_values = covariate[covariate > 0]
        covariate.clip(0, np.quantile(positive_values, COVARIATE_QUANTILE) if len(positive_values) else 0, covariate)
