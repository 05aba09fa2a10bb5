"""Limits the events that each session and each client address may send with the public key."""

import ipaddress
import math
import time
from collections.abc import Hashable, Mapping

from cachetools import LRUCache
from starlette.exceptions import HTTPException

from ...streams import metrics
from ...streams.config import Settings

WINDOW_SECONDS = 60
MAX_TRACKED_KEYS = 200_000
IPV6_CLIENT_PREFIX_LENGTH = 64  # one subscriber has a whole network of this size


class EventRateLimiter:
    """A token bucket for each session and address, in this process. A full bucket holds one minute's events."""

    def __init__(self, settings: Settings) -> None:
        self._limits = {"session": settings.session_rate_limit, "address": settings.address_rate_limit}
        # The time at which each bucket is full again. Each kind has its own cache, so that sessions evict no address.
        self._full_times = {kind: LRUCache[Hashable, float](MAX_TRACKED_KEYS) for kind in self._limits}

    def consume_events(self, costs_by_session: Mapping[int, float], address: str) -> None:
        """Take the costs from their buckets, or take nothing and raise HTTP 429."""
        now = time.monotonic()
        costs: list[tuple[str, Hashable, float]] = [("session", *pair) for pair in costs_by_session.items()]
        costs.append(("address", _get_network(address), sum(costs_by_session.values())))
        full_times = [
            (kind, key, max(self._full_times[kind].get(key, now), now) + WINDOW_SECONDS * cost / self._limits[kind])
            for kind, key, cost in costs
        ]
        for kind, _, full_time in full_times:
            if (delay := round(full_time - now - WINDOW_SECONDS, 6)) > 0:
                metrics.RATE_LIMITED_REQUESTS.labels(kind).inc()
                reason = f"this {kind} may send {self._limits[kind]:,} events a minute, in one request or several"
                raise HTTPException(429, reason, {"Retry-After": str(min(math.ceil(delay), WINDOW_SECONDS))})
        for kind, key, full_time in full_times:
            self._full_times[kind][key] = full_time


def _get_network(address: str) -> Hashable:
    try:
        parsed_address = ipaddress.ip_address(address)
    except ValueError:  # a trusted proxy may forward any text
        return None
    if isinstance(parsed_address, ipaddress.IPv6Address):
        return parsed_address.ipv4_mapped or int(parsed_address) >> (128 - IPV6_CLIENT_PREFIX_LENGTH)
    return parsed_address
