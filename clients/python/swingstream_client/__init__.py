"""A client for swingstream's HTTP API."""

from .client import AsyncClient, Client, SwingstreamError
from .messages import Accepted, Explanation, ListRequest, Neighbour, Rejection, Request, Result, ResultItem

__all__ = [
    "Accepted",
    "AsyncClient",
    "Client",
    "Explanation",
    "ListRequest",
    "Neighbour",
    "Rejection",
    "Request",
    "Result",
    "ResultItem",
    "SwingstreamError",
]
