"""The demo's A/B experiment: simulated shoppers who request a home page and prefer items of one category."""

import random
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from uuid import uuid4

from ..models.catalogue.entry import ItemUpdate
from ..models.errors import UserError
from .http.client import ApiClient

SCENARIO_NAME = "home"
ARMS = {"trending": {"share": 0.5, "strategy": "trending"}, "personal": {"share": 0.5}}
SCENARIOS: dict[str, dict[str, Any]] = {  # the last two are for examples/shop.html
    SCENARIO_NAME: {"n": 8, "arms": ARMS},
    "alternatives": {"n": 4, "strategy": "similar"},
    "bought-together": {"n": 4, "strategy": "together"},
}
SHOPPERS_PER_SECOND = 8
# Click probabilities of a listed item in and outside the shopper's category; purchase probability after a click.
SAME_CATEGORY_CLICK_RATE, OTHER_CATEGORY_CLICK_RATE, PURCHASE_RATE = 0.07, 0.035, 0.25


class ShopperSimulator:
    """Creates the demo's scenarios, and generates traffic for the experiment."""

    def __init__(self, client: ApiClient, updates: Iterable[ItemUpdate]) -> None:
        self._client = client
        self._item_attributes = {update.external_id: update.fields for update in updates}
        self._random = random.Random(0)
        for name, scenario in SCENARIOS.items():
            client.call_api("PUT", f"/v1/scenarios/{name}", scenario | {"fields": ["title", "price"]})

    def run_forever(self) -> None:
        while True:
            with suppress(UserError):  # the stack is restarting a process, or stopping
                self.simulate_visit()
            time.sleep(1 / SHOPPERS_PER_SECOND)

    def simulate_visit(self) -> None:
        session_id, first_item_id = f"visitor-{uuid4().hex[:8]}", self._random.choice(list(self._item_attributes))
        result = self._client.call_api(
            "POST", "/v1/recommend", {"scenario": SCENARIO_NAME, "session_id": session_id, "recent": [first_item_id]}
        )
        events: list[dict[str, Any]] = [{"item_id": first_item_id}]
        for item_id in (
            result_item["item_id"] for result_item in result["items"] if result_item["item_id"] in self._item_attributes
        ):
            is_same_category = (
                self._item_attributes[item_id]["category"] == self._item_attributes[first_item_id]["category"]
            )
            if self._random.random() < (SAME_CATEGORY_CLICK_RATE if is_same_category else OTHER_CATEGORY_CLICK_RATE):
                events.append({"item_id": item_id, "request_id": result["request_id"]})
                if self._random.random() < PURCHASE_RATE:
                    events.append(
                        {"item_id": item_id, "type": "purchase", "value": self._item_attributes[item_id]["price"]}
                    )
        self._client.call_api("POST", "/v1/events", [event | {"session_id": session_id} for event in events])
