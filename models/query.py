"""The pipeline's input: a validated request with hashed ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .catalogue.tokenizer import SearchText
from .catalogue.values import AttributeValue
from .config import Strategy
from .core.hashing import NO_ID
from .core.jit import Array

# A request's task is its strategy, except that `next` with anchors, outside a search, is the task `anchors`.
Task = Literal[Strategy, "anchors"]
ANCHOR_TASKS: frozenset[Task] = frozenset(["anchors", "similar", "together"])
NOT_RECALLED = "recall"


@dataclass(frozen=True, eq=False)
class Option[Parsed]:
    """A request field that belongs to one stage. The request message and its schema are generated from it."""

    name: str
    type: Any  # the JSON type, such as `dict[str, int]`
    about: str  # the field's description in the schema
    parse: Callable[[Any], Parsed]  # raises UserError. It is not called for null, or an empty list or object
    max_length: int | None = None
    narrows: bool = False  # whether it is a selective filter, for which channels recall at full depth
    # Joins a scenario's value with its arm's or a request's. Without it, the later value overrides the earlier.
    combine: Callable[[Parsed, Parsed], Parsed] | None = None
    # Resolves references to the first anchor, given its attributes. It applies if the value's `anchor_names` has any.
    bind_anchor: Callable[[Parsed, Mapping[str, AttributeValue]], Parsed] | None = None

    def of(self, query: "Query") -> Parsed:
        """Return this option's parsed value in `query`."""
        return query.options[self]


@dataclass(slots=True)
class ItemTrace:
    """Records an item's path through the pipeline, for `explain`."""

    position: int | None = None  # in the result, from 0
    dropped_by: str | None = NOT_RECALLED  # the stage that removed the item
    rank: int | None = None  # in the ranker's order, from 0
    score: float | None = None
    channels: dict[str, int] = field(default_factory=dict)  # its rank in each channel that recalled it, from 0
    effects: list[str] = field(default_factory=list)  # a phrase for each rule that moved it


@dataclass(slots=True, kw_only=True)
class Query:
    """A validated recommendation request. All ids are hashed ids."""

    user: int = NO_ID
    session: int = NO_ID
    time: int | None = None
    n: int = 20
    strategy: Strategy = "next"
    context: Mapping[str, AttributeValue] = field(default_factory=dict)
    recent: Sequence[int] = ()
    anchors: Sequence[int] = ()
    search: SearchText | None = None
    candidates: Sequence[int] = ()
    only_candidates: bool = False
    allow_seen: bool | frozenset[int] = False
    item_traces: dict[int, ItemTrace] = field(default_factory=dict)  # by item id; the pipeline fills them in
    options: Mapping[Option[Any], Any] = field(default_factory=dict)
    # In a page of several lists only: the items of the earlier lists, and the page's two stored event lists once read.
    listed_items: Sequence[int] = ()
    page_history: list[Array] | None = None
    # Set by the pipeline when it retries a query to fill a short result.
    is_fallback_query: bool = False
    extra_triggers: Sequence[int] = ()
    leading_results: Array | None = None  # of CANDIDATE: earlier results, which precede this query's
    # In logged impressions only: each candidate's position and attributes as it was shown.
    impression_attributes: Mapping[int, Mapping[str, AttributeValue]] | None = None
    is_replayed_click: bool = False  # whether `time` is that of a logged click, which is to be predicted
    task: Task = field(init=False)

    def __post_init__(self) -> None:
        is_search = self.search is not None or self.only_candidates
        self.task = "anchors" if self.strategy == "next" and self.anchors and not is_search else self.strategy
