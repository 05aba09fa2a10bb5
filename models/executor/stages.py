"""The list of stages, in execution order."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from ..config import ModelComponent
from ..errors import UserError
from ..features.content import ContentFeatures
from ..features.history_match import HistoryMatchFeatures
from ..features.impressions import ImpressionFeatures
from ..features.popularity import PopularityFeatures
from ..features.position import PositionFeatures
from ..features.ranks import RankFeatures
from ..features.reverse_neighbours import ReverseNeighbourFeatures
from ..features.session import SessionFeatures
from ..features.task import TaskFeatures
from ..features.trigger_lists import TriggerListFeatures
from ..pipeline.stage import Channel, FeatureGroup, Filter, Reranker, Rescorer, Stage
from ..ranking.config import DMRConfig
from ..recall.attribute_index import AttributeIndexChannel
from ..recall.candidates import CallerCandidatesChannel
from ..recall.category import CategoryChannel
from ..recall.content import ContentChannel
from ..recall.embedding import EmbeddingChannel
from ..recall.neighbours import CoclickChannel, OrdersChannel, SwingChannel
from ..recall.newest import NewestItemsChannel
from ..recall.repurchase import RepurchaseChannel
from ..recall.seen import SeenItemsChannel
from ..recall.text import TextChannel
from ..recall.trending import TrendingChannel
from ..rules.anchor_relevance import AnchorRelevanceRescorer, SameOrderFilter
from ..rules.available import AvailabilityFilter
from ..rules.boost import BoostRescorer
from ..rules.boost_recall import BoostChannel
from ..rules.conditions import ConditionFilter
from ..rules.diversity import DiversityCapFilter, DiversityCapReranker
from ..rules.exclude import ExclusionFilter
from ..rules.explore import ExplorationChannel, ExplorationReranker
from ..rules.fallback_items import FallbackItemRescorer
from ..rules.fatigue import FrequencyCapFilter, ImpressionDiscountRescorer
from ..rules.objective import ObjectiveRescorer
from ..rules.pin import PinChannel, PinReranker
from ..rules.search import OnlyCandidatesFilter, QueryRelevanceReranker, QueryWordFilter
from ..rules.substitutes import SubstituteRescorer
from ..rules.variants import VariantFilter
from ..signals.reverse_neighbours import SWING_MATCH_FEATURES

BUILT_IN_STAGES: tuple[Stage, ...] = (
    # Channels
    SwingChannel(),
    CoclickChannel(),
    EmbeddingChannel(),
    TrendingChannel(),
    CategoryChannel(),
    SeenItemsChannel(),
    TextChannel(),
    CallerCandidatesChannel(),
    OrdersChannel(),
    ContentChannel(),
    RepurchaseChannel(),
    NewestItemsChannel(),
    ExplorationChannel(),
    AttributeIndexChannel(),
    PinChannel(),
    BoostChannel(),
    # Filters
    AvailabilityFilter(),
    ExclusionFilter(),
    OnlyCandidatesFilter(),
    QueryWordFilter(),
    ConditionFilter(),
    FrequencyCapFilter(),
    SameOrderFilter(),
    VariantFilter(),
    DiversityCapFilter(),
    # The ranker's features
    ContentFeatures(),
    HistoryMatchFeatures(),
    ReverseNeighbourFeatures(),
    PopularityFeatures(),
    PositionFeatures(),
    TaskFeatures(),
    RankFeatures(),
    TriggerListFeatures(),
    SessionFeatures(),
    ImpressionFeatures(),
    # Rescorers
    AnchorRelevanceRescorer(),
    SubstituteRescorer(),
    FallbackItemRescorer(),
    ObjectiveRescorer(),
    ImpressionDiscountRescorer(),
    BoostRescorer(),
    # Rerankers
    QueryRelevanceReranker(),
    ExplorationReranker(),
    DiversityCapReranker(),
    PinReranker(),
)


class StageRegistry:
    """The stages grouped by kind, with their options and feature names."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        def select_stages[StageType: Stage](stage_type: type[StageType]) -> list[StageType]:
            selected_stages = [stage for stage in stages if isinstance(stage, stage_type)]
            _reject_duplicate_names(f"{stage_type.__name__}s", [stage.name for stage in selected_stages])
            return selected_stages

        self.channels, self.filters = select_stages(Channel), select_stages(Filter)
        self.rescorers, self.rerankers = select_stages(Rescorer), select_stages(Reranker)
        self.stages_with_options = [stage for stage in stages if stage.option]
        for stage in self.channels:
            if not stage.name.isidentifier() or stage.name == "lists":  # reserved by the click-through counters
                raise UserError(f"--plugin: channel name {stage.name!r} must be an identifier other than 'lists'")
        self.channel_names = [channel.name for channel in self.channels]
        self.options = list(dict.fromkeys(stage.option for stage in stages if stage.option))
        # Each group's feature names, with the version suffix that model files use.
        self.feature_groups = {
            group: [f"{name}@{group.version}" for name in group.feature_names(self.channels)]
            for group in select_stages(FeatureGroup)
        }
        self.features = [name for names in self.feature_groups.values() for name in names]
        self.pre_ranking_features = tuple(
            name for group, names in self.feature_groups.items() if group.is_cheap for name in names
        )
        _reject_duplicate_names("features", self.features)
        _reject_duplicate_names("options", [option.name for option in self.options])

    def build_model_config(
        self, without: tuple[ModelComponent, ...] = (), has_impressions: bool = False, **sizes: Any
    ) -> DMRConfig:
        """Return the config of a new model, with every channel and every feature that `without` does not exclude."""
        excluded_features = SWING_MATCH_FEATURES if "swing-match" in without else ()
        if not has_impressions or "impressions" in without:
            excluded_features = *excluded_features, *ImpressionFeatures.features
        return DMRConfig(
            features=tuple(feature for feature in self.features if feature.partition("@")[0] not in excluded_features),
            channels={channel.name: channel.weight for channel in self.channels},
            without=without,
            **sizes,
        )

    def require_registered(self, channels: Iterable[str], features: Iterable[str]) -> None:
        """Raise `UserError` unless all of a model's `channels` and `features` are registered."""
        missing_names = [f"the channel {name}" for name in channels if name not in self.channel_names]
        missing_names += [f"the feature {name}" for name in features if name not in self.features]
        if missing_names:
            raise UserError(
                f"the model needs {', '.join(missing_names)}: give the --plugin that it was trained with, or retrain"
            )


def _reject_duplicate_names(plural_label: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(f"two {plural_label} are named {name}: check --plugin")


@cache
def load_stages(plugins: tuple[str, ...]) -> StageRegistry:
    """Return the built-in stages, followed by the `STAGES` of each module in `plugins`."""
    plugin_stages: list[Stage] = []
    for plugin in plugins:
        try:
            plugin_stages += import_module(plugin).STAGES
        except (ImportError, AttributeError) as error:
            raise UserError(f"--plugin {plugin} must be a module on Python's path, with STAGES: {error}") from error
    if invalid_stages := [
        stage for stage in plugin_stages if not isinstance(stage, Channel | Filter | FeatureGroup | Rescorer | Reranker)
    ]:
        raise UserError(
            f"--plugin: {invalid_stages[0]!r} in STAGES must be an instance of "
            "Channel, Filter, FeatureGroup, Rescorer or Reranker"
        )
    return StageRegistry([*BUILT_IN_STAGES, *plugin_stages])
