"""Settings of the algorithms. This module has no slow imports, because `--help` imports it."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from math import isfinite
from typing import Any, Literal

from .core.clock import DAY_MS, Millis
from .core.type_names import normalise_event_type
from .errors import UserError

ModelComponent = Literal["user-to-item", "item-to-item", "auxiliary-loss", "swing-match", "impressions"]

Strategy = Literal["next", "similar", "together", "again", "trending", "new"]

IMPRESSION, PURCHASE = "impression", "purchase"
DEFAULT_TYPE_WEIGHTS = {
    "cart": 2.0,
    PURCHASE: 3.0,
    "remove_from_cart": 0.0,
    **dict.fromkeys(("dislike", "not_interested", "hide", "return", "refund"), -1.0),
}


MAX_BEHAVIOURS = 50  # the length of the event sequence that DMR reads


def create_setting(default: Any, description: str, minimum: float | None = None) -> Any:
    """Return a dataclass field from which a CLI flag, an environment variable and their documentation are derived."""
    metadata = {"about": description, "least": minimum}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class ValidatedSettings:
    """Base class of settings. It checks each field against its declared minimum."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            minimum = setting.metadata.get("least")
            value = getattr(self, setting.name)
            if minimum is not None and not (isfinite(value) and value >= minimum):
                raise UserError(f"--{setting.name.replace('_', '-')} must be at least {minimum}, not {value}")


@dataclass(frozen=True, kw_only=True)
class EventSettings(ValidatedSettings):
    """The weights of event types."""

    type_weight: dict[str, float] = create_setting(
        {}, "TYPE=WEIGHT of an event: above 0 an interest, 0 ignored, below 0 hides the item from that visitor."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, weight in self.type_weight.items():
            if not abs(weight) <= 1e6:
                raise UserError(f"--type-weight {name} must be between -1,000,000 and 1,000,000, not {weight}")

    @cached_property
    def type_weights(self) -> dict[str, float]:
        """The weight of each event type, including the defaults. An unlisted type has the weight 1."""
        overrides = {normalise_event_type(name): weight for name, weight in self.type_weight.items()}
        return DEFAULT_TYPE_WEIGHTS | overrides | {IMPRESSION: 0.0}

    def get_type_weight(self, name: str) -> float:
        return self.type_weights.get(name, 1.0)


@dataclass(frozen=True, kw_only=True)
class GraphSettings(EventSettings):
    """The settings that determine stored state. All roles must use the same values."""

    alpha1: float = create_setting(5.0, "Swing: smooths a user's weight, (alpha1 + item count) ^ -beta.", 0)
    alpha2: float = create_setting(1.0, "Swing: smooths the overlap of a pair of users.", 0)
    beta: float = create_setting(0.3, "Swing: how much less a user with many items counts.", 0)
    max_items_per_user: int = create_setting(200, "How many of a user's latest distinct items count.", 1)
    max_users_per_item: int = create_setting(500, "An item's row is built from this many of its latest users.", 1)
    neighbours: int = create_setting(200, "Length of an item's Swing list. Its co-click list is half as long.", 1)
    window: Millis = create_setting(
        30 * DAY_MS, "Similarity and popularity count the events of this period, in event time.", 1
    )
    max_events_per_user: int = create_setting(300, "Latest events stored per user, besides each item's latest.", 0)
    memory: Millis = create_setting(
        365 * DAY_MS, "How long a known user's latest events, purchases and negatives are kept.", 0
    )
    language: str = create_setting("english", "The stemming language of search and content, or none.")
    variant_field: str = create_setting("item_group_id", "Items that share this attribute are one product.")
    clock_users: int = create_setting(
        500, "N: the window ends at the last event of the Nth most recently active user.", 1
    )

    @property
    def retention_past_window_ms(self) -> int:
        return max(self.memory - self.window, 0)


@dataclass(frozen=True, kw_only=True)
class RecallSettings(EventSettings):
    """Settings of candidate generation."""

    max_triggers: int = create_setting(20, "Items of a history from which neighbours are recalled.", 1)
    max_candidates: int = create_setting(200, "Maximum number of candidates ranked per request.", 1)
    plugin: tuple[str, ...] = create_setting((), "A Python module whose STAGES join the pipeline.")
    query_filters: Literal["results", "triggers"] = create_setting(
        "results", "What must share a word with a request's query."
    )


@dataclass(frozen=True, kw_only=True)
class TrainSettings(ValidatedSettings):
    """Settings of model training."""

    context_feature: tuple[str, ...] = create_setting((), "A context field or extra log column that DMR reads.")
    item_feature: tuple[str, ...] = create_setting((), "An item attribute, or impressions column, that DMR reads.")
    train_cases: int = create_setting(80_000, "Maximum number of training lists. Each takes about 10 kB.", 100)
    max_vocabulary: int = create_setting(100_000, "Maximum number of items with an embedding.", 1)
    match_pool: int = create_setting(50_000, "How many recently active items the match channel searches.", 1)
    auxiliary_weight: float = create_setting(0.1, "Weight of the match loss beside the ranking loss.", 0)
    without: tuple[ModelComponent, ...] = create_setting((), "Leave a part of DMR out, to measure what it adds.")
    seed: int = create_setting(0, "Seed of sampling and initial weights.", 0)
