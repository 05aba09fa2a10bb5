"""The types of requests and responses. Only the server validates a request."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TypedDict

from msgspec import Struct

type Id = str | int


class ListRequest(TypedDict, total=False):
    """The fields of a request for one list."""

    request_id: Id
    scenario: str
    n: int
    strategy: str
    model: str
    context: Mapping[str, Any]
    recent: Sequence[Id]
    anchors: Sequence[Id]
    query: str
    candidates: Sequence[Id]
    only_candidates: bool
    filter: Mapping[str, Any]
    max_per: Mapping[str, int]
    boost: Sequence[Mapping[str, Any]]
    pin: Sequence[Mapping[str, Any]]
    explore: float
    objective: str
    frequency_cap: Mapping[str, Any]
    impression_discount: bool
    exclude: Sequence[Id]
    allow_seen: bool | Sequence[str]
    explain: bool | Sequence[Id]
    fields: Sequence[str]


class Request(ListRequest, total=False):
    """The fields of a request for one list, or for the `lists` of a page."""

    user_id: Id | None
    session_id: Id | None
    timestamp: datetime | str | float
    lists: Sequence[ListRequest]


class ResultItem(Struct):
    item_id: str
    score: float
    channel: str
    trigger: str | None = None
    attributes: dict[str, Any] = {}


class Explanation(Struct):
    item_id: str
    position: int | None
    dropped_by: str | None
    rank: int | None
    score: float | None
    channels: dict[str, int]
    rules: list[str]
    sentence: str


class Result(Struct):
    """A ranked list, or the `lists` of a page. Only a list of a page can have an `error`."""

    request_id: str
    user_id: str | None = None
    session_id: str | None = None
    model: str | None = None
    scenario: str | None = None
    arm: str | None = None
    items: list[ResultItem] = []
    lists: list[Result] = []
    explain: list[Explanation] = []
    warnings: list[str] = []
    error: str | None = None


class Rejection(Struct):
    element: int | None
    reason: str


class Accepted(Struct):
    """What the server did with the events or items that were sent."""

    accepted: int
    rejected: list[Rejection]
    skipped: int = 0
    ignored: list[str] = []
    warnings: list[str] = []


class Neighbour(Struct):
    item_id: str
    score: float


class Similar(Struct):
    items: list[Neighbour]


class Forgotten(Struct):
    forgotten: list[str]
