"""Defines the messages and their limits. Decoding, JSON Schema and OpenAPI are derived from these definitions."""

from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ...models.config import Strategy
from ...models.core.ids import MAX_ID_LENGTH
from ...models.errors import UserError

MAX_RECORD_BYTES = 1_000_000
MAX_ARRAY_LENGTH = 10_000
MAX_NESTING_DEPTH = 16
MAX_FIELDS = 256
MAX_RESULT_COUNT = 1000
MAX_CANDIDATES = 2000
MAX_TRIGGERS = 50
MAX_QUERY_LENGTH = 1024
MAX_EXPLAINED_ITEMS = 100
MAX_ERASURE_IDS = 1000
MAX_RESULT_FIELDS = 32
MAX_LISTS = 10

DEFAULT_RESULT_COUNT = 20
DEFAULT_PAGE_SIZE = 100
INTERNAL_ERROR = "internal error"  # the prefix of a result's `error` when the request did not cause the failure
RECALL_ORDER = "recall"  # the `model` of a result that no DMR ranked
_CONTAINER_TYPES = frozenset([dict, list])

Id = Annotated[str | int | float, Meta(description='Opaque text. The number 7 is the id "7".')]
Time = Annotated[
    str | int | float,
    Meta(description="Epoch seconds, milliseconds, microseconds or nanoseconds, or ISO 8601 (UTC without a zone)."),
]
Fields = Annotated[dict[str, Any], Meta(max_length=MAX_FIELDS)]
Scalar = str | int | float | bool
Name = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]


def make_nullable_type(wire_type: Any, **constraints: Any) -> Any:
    """Return the type `wire_type | None`, with msgspec `constraints` on `wire_type`."""
    constrained_type: Any = Annotated[wire_type, Meta(**constraints)]
    return constrained_type | None


def make_single_or_array_type(message_type: Any) -> Any:
    """Return the type of one `message_type` or an array of them."""
    return message_type | Annotated[list[message_type], Meta(max_length=MAX_ARRAY_LENGTH)]


class ItemMessage(Struct):
    """An update of an item. Any other field is an attribute (text, a number or a list); null removes one."""

    item_id: Id
    timestamp: Time | None = None
    title: Scalar | list[Scalar] | None = None
    category: Scalar | list[Scalar] | None = None
    available: bool | None = None
    deleted: bool | None = None


# Each stage's `Option` adds a field to these.
class RequestFields(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A request for a ranked list. Every field is optional."""

    request_id: Id | None = None
    user_id: Id | None = None
    session_id: Id | None = None
    n: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_RESULT_COUNT)] | None,
        Meta(description="20 by default; all with only_candidates."),
    ] = None
    scenario: Annotated[Name | None, Meta(description="A stored scenario. The request's fields override it.")] = None
    strategy: Strategy | None = None
    timestamp: Time | None = None
    context: Fields | None = None
    model: Annotated[Name | None, Meta(description="A model version, or recall for plain recall order.")] = None
    recent: Annotated[list[Id], Meta(max_length=MAX_TRIGGERS, description="Just clicked, oldest first.")] | None = None
    anchors: Annotated[list[Id], Meta(max_length=MAX_TRIGGERS, description="Triggers to use.")] | None = None
    query: Annotated[str, Meta(max_length=MAX_QUERY_LENGTH)] | None = None
    candidates: (
        Annotated[list[Id], Meta(max_length=MAX_CANDIDATES, description="Items supplied by the caller.")] | None
    ) = None
    only_candidates: bool | None = None
    allow_seen: bool | Annotated[list[Name], Meta(max_length=MAX_FIELDS)] | None = None
    explain: Annotated[
        Annotated[list[Id], Meta(max_length=MAX_EXPLAINED_ITEMS)] | bool | None,
        Meta(description="Items to trace through the pipeline, or true for those of the result."),
    ] = None
    fields: (
        Annotated[list[Name], Meta(max_length=MAX_RESULT_FIELDS, description="Attributes for each result item.")] | None
    ) = None


class ResultItem(Struct, omit_defaults=True, gc=False):
    item_id: str
    score: float
    channel: str
    trigger: str | None
    attributes: dict[str, Any] | None = None


class Explained(Struct):
    """The rank of an item, or the stage that dropped it. Positions and ranks start at 0."""

    item_id: str
    position: int | None
    dropped_by: str | None
    rank: Annotated[int | None, Meta(description="The item's rank in the ranker's order.")]
    score: float | None
    channels: Annotated[dict[str, int], Meta(description="The item's rank in each channel that recalled it.")]
    rules: Annotated[list[str], Meta(description="What each rule that moved the item did.")]
    sentence: Annotated[str, Meta(description="All of this, for a person to read.")]


class ResultMessage(Struct, omit_defaults=True):
    """A ranked list, the results of a request's `lists`, or an error."""

    request_id: str
    user_id: str | None
    session_id: str | None
    cause: Literal["request", "click"]
    model: str | None
    scenario: str | None = None
    arm: str | None = None
    items: list[ResultItem] | None = None
    lists: list[ResultMessage] | None = None
    explain: list[Explained] | None = None
    warnings: list[str] | None = None
    error: str | None = None


class EncodedResult(ResultMessage):
    """A result whose items are already JSON. It is encoded like a `ResultMessage`."""

    items: msgspec.Raw | None = None  # type: ignore[assignment]


class Origin(Struct, omit_defaults=True):
    """The location of a rejected record or element."""

    topic: str
    partition: int | None = None
    offset: int | None = None
    element: int | None = None


class RejectedMessage(Struct):
    """A rejected record, or a rejected element of a record."""

    input: Annotated[str, Meta(description="The first 10,000 bytes of the input.")]
    origin: Origin
    reason: str


class Refused(Struct):
    """A rejected element of a request body."""

    element: int | None
    reason: str


class Accepted(Struct, omit_defaults=True):
    """The number of elements written to Kafka, and the reasons why the others were rejected."""

    accepted: int
    rejected: list[Refused]
    ignored: Annotated[list[str] | None, Meta(description="Unknown fields and invalid optional fields.")] = None
    skipped: Annotated[int, Meta(description="Events of crawlers, and events that show no interest.")] = 0
    warnings: Annotated[list[str] | None, Meta(description="Attribute values that were kept as text.")] = None
    error: str | None = None


class Neighbour(Struct):
    item_id: str
    score: float


class Similar(Struct):
    """An item's Swing neighbours, best first."""

    item_id: str
    items: list[Neighbour]


class StoredEvent(Struct):
    item_id: Annotated[str | None, Meta(description="null once no catalogue item or interest has this id.")]
    timestamp: int
    type: str | None
    dwell: int | None
    session: Annotated[int | None, Meta(description="The session's number. The visitor's latest session is 1.")]


class StoredVisitor(Struct):
    """The stored events of a user or a session, newest first."""

    user_id: str | None
    session_id: str | None
    events: list[StoredEvent]


class StoredItem(Struct):
    """The stored state of an item."""

    item_id: str
    available: bool
    attributes: dict[str, Any]
    visitors: Annotated[int, Meta(description="The number of visitors with an interest in it in the window.")]


class ItemPage(Struct):
    """A page of the catalogue."""

    items: list[StoredItem]
    cursor: Annotated[str | None, Meta(description="The next page's cursor, or null on the last page.")]


class Forgotten(Struct, omit_defaults=True):
    """The result of an erasure. Every given id is erased permanently; the lists report what was stored for each."""

    forgotten: list[str]
    unknown: Annotated[list[str], Meta(description="Ids for which Redis had no data.")]
    logged_in: Annotated[list[str], Meta(description="Sessions whose events belong to a user and are kept.")]
    error: str | None = None


class FinishRequest(Struct, forbid_unknown_fields=True):
    """The arm whose fields become the scenario's."""

    arm: str | int


class RestoreRequest(Struct, forbid_unknown_fields=True):
    """The revision to save again."""

    revision: str | int


class ErasureRecord(Struct):
    """A record of the internal `forget` topic. It contains hashed ids only."""

    visitors: list[Annotated[int, Meta(ge=1, le=2**63 - 1)]] = msgspec.field(name="owners")
    version: Literal[1] = 1


NonNegativeInt64 = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class ServedList(Struct, array_like=True, gc=False):
    """A list that a scenario served to a visitor. It contains hashed ids only."""

    timestamp: NonNegativeInt64
    scenario: str
    arm: str | None
    user_key: NonNegativeInt64
    session_key: NonNegativeInt64
    request_key: NonNegativeInt64
    experiment: NonNegativeInt64 = 0  # `ExperimentDesign.id`; records of version 1 lack it


class ServedListsRecord(Struct):
    """A record of the internal `lists` topic."""

    lists: list[ServedList]
    version: Literal[1, 2] = 2


def check_nesting(value: Any, max_containers: int = MAX_RECORD_BYTES) -> None:
    """Limit the depth and size of the JSON `value`.

    Raise `RecursionError` above `MAX_NESTING_DEPTH` levels, and `UserError` above `max_containers` arrays and objects.
    """
    containers, container_count = [value], 0
    for _ in range(MAX_NESTING_DEPTH):
        container_count += len(containers)
        if container_count > max_containers:
            raise UserError(f"a field of a request can hold at most {max_containers:,} arrays and objects")
        children = list(chain.from_iterable(node.values() if type(node) is dict else node for node in containers))
        if _CONTAINER_TYPES.isdisjoint(map(type, children)):
            return
        containers = [child for child in children if type(child) in _CONTAINER_TYPES]
    raise RecursionError
