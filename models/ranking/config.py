"""The model configuration, which is stored in the model file."""

from dataclasses import dataclass, field, fields
from typing import Any

from ..catalogue.entry import VALUES_PER_FEATURE
from ..config import MAX_BEHAVIOURS, GraphSettings, ModelComponent, RecallSettings
from ..core.clock import MINUTE_MS
from ..query import Task
from .nearest import EMBEDDING_WIDTH


@dataclass(frozen=True, kw_only=True)
class DMRConfig:
    """Everything that a model's weights depend on. The field names are part of the model file format."""

    items: int  # item vocabulary size
    terms: int  # term vocabulary size
    features: tuple[str, ...]  # dense features as name@version, in column order
    channels: dict[str, float]  # default weight by channel name, in the order of the learnt weights
    tasks: tuple[Task, ...] = ("next",)  # the tasks that had enough training examples
    context_features: tuple[str, ...] = ()
    item_features: tuple[str, ...] = ()
    without: tuple[ModelComponent, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # the state and recall settings used in training
    shortlist: int | None = None  # shortlist size for a result of 20 items; None means --max-candidates
    finalists: int | None = None  # candidates that pre-ranking passes to DMR; None means all
    first_pass_features: tuple[str, ...] = ()
    pool_share: float = 1.0  # the fraction of the match pool to search

    # The kernels are compiled for these values, so a model with other values is rejected.
    width: int = EMBEDDING_WIDTH
    max_behaviours: int = MAX_BEHAVIOURS
    values_per_feature: int = VALUES_PER_FEATURE
    attention_width: int = 16
    hidden: tuple[int, int] = (64, 32)

    event_types: int = 32
    age_edges: tuple[int, ...] = tuple(MINUTE_MS * 4**exponent for exponent in range(9))
    dwell_edges: tuple[int, ...] = tuple(2**exponent for exponent in range(11))
    trait_width: int = 16
    first_pass_hidden: int = 32
    dropout: float = 0.2
    sharpness: float = 16.0  # the inverse temperature that scales a cosine to a logit
    # Scales the output embedding's residual. Most items have too few clicks for two independent embeddings.
    output_scale: float = 0.15
    # Scale r, r̂ and the pooled history's cosine to about the standard deviation of the head's other inputs.
    relevance_scales: tuple[float, float, float] = (8.0, 0.1, 4.0)

    def __post_init__(self) -> None:
        for name in ("width", "max_behaviours", "values_per_feature", "attention_width", "hidden"):
            if getattr(self, name) != getattr(DMRConfig, name):
                raise ValueError(
                    f"unsupported model config: {name}={getattr(self, name)}, expected {getattr(DMRConfig, name)}"
                )

    @property
    def supports_retrieval(self) -> bool:
        """Whether the user vector is trained for item retrieval."""
        return not {"user-to-item", "auxiliary-loss"} & set(self.without)

    @property
    def dense_width(self) -> int:
        return len(self.features) + len(self.context_features) + len(self.item_features)

    @property
    def trait_sizes(self) -> tuple[int, ...]:
        """The cardinalities of a behaviour's position, type, age, dwell and session flag, which share one table."""
        return self.max_behaviours, self.event_types, len(self.age_edges) + 1, len(self.dwell_edges) + 1, 2


def extract_pipeline_settings(settings: RecallSettings) -> dict[str, Any]:
    """Return the settings that affect the candidate lists and features that a model is trained on."""
    names = {
        setting.name for settings_class in (GraphSettings, RecallSettings) for setting in fields(settings_class)
    } - {"plugin"}
    values = {name: getattr(settings, name) for name in sorted(names) if hasattr(settings, name)}
    return values | {"type_weight": settings.type_weights}
