"""The stage interfaces. A stage processes a whole batch in one call, and keeps no state between calls."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, get_args

from ..core.jit import Array
from ..query import Option, Query, Task
from ..store.base import FeatureStore
from .batch import Batch, IndexedOffers, Offers, Recalled, Shortlist


class Stage:
    """The base class of all stages."""

    name: ClassVar[str]
    option: ClassVar[Option[Any] | None] = None
    tasks: ClassVar[Collection[Task]] = frozenset(get_args(Task))  # the tasks in which the stage runs

    def applies(self, query: Query) -> bool:
        """Return whether the stage applies to `query`.

        A stage that applies to no query of a batch is skipped, unless it is a feature group.
        """
        return self.option is None or self.option in query.options

    def warnings(self, store: FeatureStore, query: Query) -> list[str]:
        """Return warnings for the caller about the value of the stage's option in `query`."""
        return []


class Channel(Stage, ABC):
    """A recall channel: a candidate generator."""

    tasks = ("next", "anchors")
    weight: ClassVar[float] = 1.0  # the rank fusion weight, until a model has learnt one
    # The lowest weight that training may set, to protect requests unlike the log's. None: the weight is not learnt.
    min_weight: ClassVar[float | None] = 0.1
    is_supplement: ClassVar[bool] = False  # if True, it adds nothing to the score of an earlier channel's item
    from_caller: ClassVar[bool] = False  # if True, its items are ranked even if unknown, without a limit

    @abstractmethod
    def recall(self, batch: Batch) -> Offers | IndexedOffers | None: ...


class Filter(Stage, ABC):
    """Removes candidates before ranking."""

    @abstractmethod
    def apply(self, batch: Batch, recalled: Recalled) -> None:
        """Set `recalled.passed` to False for the candidates to remove."""


class FeatureGroup(Stage, ABC):
    """Dense features that DMR reads for each candidate. Values are raw: the model takes their logarithms."""

    features: ClassVar[tuple[str, ...]]
    is_cheap: ClassVar[bool] = False  # if True, it is a pre-ranking feature, computed for the whole shortlist
    version: ClassVar[int] = 1  # increment when a value changes its meaning, so that older models are rejected

    def feature_names(self, channels: Sequence[Channel]) -> tuple[str, ...]:
        return self.features

    @abstractmethod
    def compute(self, batch: Batch, shortlist: Shortlist) -> Array:
        """Return a [candidate, feature] array, or records with one float32 field per feature."""


class Rescorer(Stage, ABC):
    """Adjusts the ranker's scores."""

    @abstractmethod
    def odds(self, batch: Batch, shortlist: Shortlist) -> Array | None:
        """Return, for each candidate, a positive factor that multiplies its odds, or None for no change."""

    def compute_min_logits(self, batch: Batch, shortlist: Shortlist, logits: Array) -> Array | None:
        """Return a lower bound for each candidate's DMR logit, which applies before `odds`, or None.

        `logits` is [request, shortlist index].
        """
        return None

    def describe_effects(self, batch: Batch, shortlist: Shortlist, query_index: int) -> list[list[str]]:
        """Return, for `explain`, phrases that say what the stage did to each of one request's candidates."""
        return []


class Reranker(Stage, ABC):
    """Reorders the ranked lists, or removes items from them."""

    needs_whole_list: ClassVar[bool] = True  # if False, the first `n` items are sufficient

    @abstractmethod
    def rerank(self, batch: Batch, recalled: Recalled, lists: list[Array]) -> None:
        """Replace the entries of `lists` whose queries the stage applies to.

        Each holds CANDIDATE records, best first.
        """
