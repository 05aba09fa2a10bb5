"""Serves requests that have several `lists`, so that no product is in two lists of a page."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...models.core.jit import Array
from ..schema.messages import EncodedResult, ResultMessage
from ..schema.requests import ParsedRequest


class ServedResult(NamedTuple):
    """A result, and its CANDIDATE records unless it is an error."""

    result: EncodedResult
    ranking: Array | None = None


type ServeLists = Callable[[Sequence[ParsedRequest]], list[ServedResult]]


def serve_pages(
    requests: Sequence[ParsedRequest],
    apply_scenarios: Callable[[Sequence[ParsedRequest]], Sequence[ParsedRequest | Exception]],
    serve_lists: ServeLists,
) -> list[EncodedResult]:
    """Return one result per request. Each round serves the next list of every request that has one."""
    list_requests = [request.lists or (request,) for request in requests]
    results: list[list[ResultMessage]] = [[] for _ in requests]
    listed_items: list[list[int]] = [[] for _ in requests]
    histories: list[list[Array]] = [[] for _ in requests]
    for list_index in range(max(map(len, list_requests), default=0)):
        indices = [index for index, lists in enumerate(list_requests) if list_index < len(lists)]
        round_requests: dict[int, ParsedRequest] = {}
        outcomes = apply_scenarios([list_requests[index][list_index] for index in indices])
        for index, outcome in zip(indices, outcomes, strict=True):
            if isinstance(outcome, Exception):
                results[index].append(list_requests[index][list_index].build_result(error=str(outcome)))
            elif requests[index].lists:
                query = replace(outcome.query, listed_items=tuple(listed_items[index]), page_history=histories[index])
                round_requests[index] = outcome._replace(query=query)
            else:
                round_requests[index] = outcome
        for index, (result, ranking) in zip(round_requests, serve_lists(list(round_requests.values())), strict=True):
            results[index].append(result)
            if requests[index].lists and ranking is not None:
                listed_items[index] += ranking["item"].tolist()
    return [
        _build_page_result(request, lists) if request.lists else lists[0]  # type: ignore[misc]
        for request, lists in zip(requests, results, strict=True)
    ]


def _build_page_result(page: ParsedRequest, lists: list[ResultMessage]) -> EncodedResult:
    """A list that fails has its own `error`. The page has one only if all of them fail."""
    result = page.build_result(error=lists[0].error if all(result.error for result in lists) else None)
    result.lists = lists
    return result
