"""The roles' Prometheus metrics. They are updated once per batch, because an update per record is too slow."""

from typing import Any

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()
_LATENCY_BUCKETS_SECONDS = (
    0.001,
    0.002,
    0.003,
    0.005,
    0.007,
    0.01,
    0.015,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    15,
    60,
)
_DELAY_BUCKETS_SECONDS = (0.05, 0.1, 0.25, 0.5, 0.75, 1, 2, 5, 10, 20, 30, 60, 300)

EVENTS = Counter("swingstream_events", "Events ingested.")
ITEM_UPDATES = Counter("swingstream_item_updates", "Catalogue updates ingested.")
OUTDATED_UPDATES = Counter("swingstream_outdated_item_updates", "Updates with a field older than the stored one.")
MISSED_RECORDS = Counter("swingstream_missed_records", "Records that Kafka dropped before they were read.")
REJECTED_RECORDS = Counter("swingstream_rejected", "Records and array elements sent to the rejected topic.")
SKIPPED_EVENTS = Counter(
    "swingstream_skipped", "Crawlers' events, and events whose names show no interest or are unmapped."
)
RATE_LIMITED_REQUESTS = Counter("swingstream_rate_limited", "Public requests refused with 429.", ["limit"])
IGNORED_FIELDS = Counter("swingstream_ignored_fields", "Unknown fields, and optional ones with bad values.")
ROWS_REFRESHED = Counter("swingstream_rows_refreshed", "Rows written by refreshers.")
ROW_DELAY = Histogram(
    "swingstream_row_delay_seconds",
    "Time from dirty flag to write, for the slowest row of each batch.",
    ["queue"],
    buckets=_DELAY_BUCKETS_SECONDS,
)
RESULTS = Counter(
    "swingstream_results", "Results, by cause and by what ranked them: dmr, recall or error.", ["cause", "ranking"]
)
_ARM_LABELS = ["scenario", "arm"]
SCENARIO_RESULTS = Counter("swingstream_scenario_results", "Results served by scenarios.", _ARM_LABELS)
SCENARIO_LISTS = Counter(
    "swingstream_scenario_lists_shown", "Scenario results tracked for click attribution.", _ARM_LABELS
)
SCENARIO_CLICKS = Counter(
    "swingstream_scenario_items_clicked", "Clicked items of tracked scenario results.", _ARM_LABELS
)
FALLBACK_RESULTS = Counter(
    "swingstream_fallback_results", "Results in recall order because no working model was available."
)
LATENCY = Histogram(
    "swingstream_request_seconds",
    "From a request's arrival, or its record's time, to its result.",
    ["interface"],
    buckets=_LATENCY_BUCKETS_SECONDS,
)
STAGE_SECONDS = Counter("swingstream_stage_seconds", "Time in each stage of the pipeline.", ["kind", "stage"])
STAGE_ITEMS = Counter("swingstream_stage_items", "Items that each stage passed on.", ["kind", "stage"])
CLICKS_DROPPED = Counter(
    "swingstream_clicks_dropped", "Clicks that got no result: superseded, stale or too large.", ["reason"]
)
MODEL_ERRORS = Counter("swingstream_model_errors", "Times that a model failed to load or to score.")
TRAININGS = Counter(
    "swingstream_trainings", "Periodic trainings: published, held, refused, skipped or failed.", ["outcome"]
)
REBUILDS = Counter("swingstream_rebuilds", "Rebuilds of Redis from the event archive.")
ROLE_HEALTHY = Gauge(
    "swingstream_role_healthy", "1 while this process can do its work.", ["role"], multiprocess_mode="livemostrecent"
)


def collect_totals() -> dict[str, Any]:
    """Return this process's cumulative counts and histogram buckets, for the dashboard's plots."""

    def collect_buckets(histogram: Histogram, **labels: str) -> dict[str, float]:
        bucket_counts: dict[str, float] = {}
        for sample in next(iter(histogram.collect())).samples:
            if "le" in sample.labels and labels.items() <= sample.labels.items():
                bucket_counts[sample.labels["le"]] = bucket_counts.get(sample.labels["le"], 0) + sample.value
        return bucket_counts

    counters = {"events": EVENTS, "rejected": REJECTED_RECORDS, "results": RESULTS, "rows": ROWS_REFRESHED}
    counts = {
        name: sum(sample.value for sample in next(iter(counter.collect())).samples)
        for name, counter in counters.items()
    }
    return counts | {"latency": collect_buckets(LATENCY), "freshness": collect_buckets(ROW_DELAY, queue="urgent")}
