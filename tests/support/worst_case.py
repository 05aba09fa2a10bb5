"""A simulated catalogue and a seeded generator of requests that reach the documented limits."""

import json
from random import Random

from harness import T0
from reference_dmr import create_random_ranker

from swingstream.models.core.hashing import hash_item_id
from swingstream.models.core.ragged import to_id_array
from swingstream.models.rules.boost import MAX_BOOSTS
from swingstream.models.rules.pin import MAX_PINS
from swingstream.streams.refresh.refresher import drain_stale_rows
from swingstream.streams.registry import ModelRegistry
from swingstream.streams.schema import messages
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.item import validate_item
from swingstream.streams.schema.rule_limits import MAX_RULE_ATTRIBUTES, MAX_RULE_VALUES
from swingstream.streams.schema.scenario_record import ScenarioRecord
from swingstream.streams.schema.tables import encode_events
from swingstream.streams.state.histories.writer import HistoryWriter
from swingstream.streams.state.items.catalogue_writer import update_items
from swingstream.streams.state.scenarios import store_scenarios

WORDS = [f"{first}{second}x" for first in "bcdfghjklmnpqrst" for second in "bcdfghjklmnpqrst"]
USER_COUNT, EVENTS_PER_USER = 200, 300


class WorstCaseGenerator:
    """Generates state and requests. Items have `attribute_count` attributes, and users have full histories.

    The attributes alternate between text and numbers.
    """

    def __init__(self, seed, item_count, attribute_count):
        self._random = Random(seed)
        self._items = [f"item-{index}" for index in range(item_count)]
        self.attributes = [f"a{index}" for index in range(attribute_count)]
        self._rule_attributes = self.attributes[:MAX_RULE_ATTRIBUTES]

    def load_state(self, state):
        """Store the catalogue, the events, the scenario `worst`, and a model that scores every candidate."""
        random = self._random
        update_items(state, [validate_item(self._make_item(item), [T0, 0], None) for item in self._items])
        events = [
            Event(item, T0 - 1000 * step, f"user-{user}", f"session-{user}", random.choice(["click", "purchase"]))
            for user in range(USER_COUNT)
            for step, item in enumerate(random.sample(self._items, EVENTS_PER_USER))
        ]
        HistoryWriter(state).add_events(encode_events(events))
        drain_stale_rows(state)
        rules = {
            "filter": self._make_filter(MAX_RULE_VALUES // 2, is_selective=False),
            "boost": self._make_boosts(MAX_RULE_VALUES // 2),
            "pin": self._make_pins(),
        }
        store_scenarios(state, [ScenarioRecord("worst", 1, rules)])
        ranker = create_random_ranker(len(self._items), tasks=("next", "anchors", "similar", "together"))
        item_ids = to_id_array(map(hash_item_id, self._items))
        ranker.set_vocabulary(ranker.vocabulary._replace(items=item_ids, pool=item_ids))
        ModelRegistry(state.settings.dir).publish_model(ranker, {})

    def make_request(self):
        """Return a JSON body in which each field is either absent or at its limit."""
        random = self._random
        self._rule_attributes = random.sample(self.attributes, MAX_RULE_ATTRIBUTES)
        field_makers = {
            "n": lambda: messages.MAX_RESULT_COUNT,
            "scenario": lambda: "worst",
            "strategy": lambda: random.choice(["next", "similar", "together", "again", "trending", "new"]),
            "timestamp": lambda: T0 - random.randrange(10**9),
            "context": self._make_context,
            "recent": lambda: self._sample_ids(messages.MAX_TRIGGERS),
            "anchors": lambda: self._sample_ids(messages.MAX_TRIGGERS),
            "query": lambda: " ".join(random.sample(WORDS, messages.MAX_QUERY_LENGTH // 4)),
            "candidates": lambda: self._sample_ids(messages.MAX_CANDIDATES),
            "filter": lambda: self._make_filter(MAX_RULE_VALUES // 2, random.random() < 0.4),
            "boost": lambda: self._make_boosts(MAX_RULE_VALUES // 2),
            "max_per": lambda: dict.fromkeys(self._rule_attributes, random.choice([1, 30, 1000])),
            "pin": self._make_pins,
            "explain": lambda: self._sample_ids(messages.MAX_EXPLAINED_ITEMS),
            "explore": lambda: 1,
            "exclude": lambda: self._sample_ids(messages.MAX_ARRAY_LENGTH, known_share=0.1),
            "allow_seen": lambda: [f"type-{index}" for index in range(messages.MAX_FIELDS)],
        }
        share = random.choice([0.2, 0.5, 0.9])
        request = {name: make_field() for name, make_field in field_makers.items() if random.random() < share}
        request["user_id"] = f"user-{random.randrange(USER_COUNT)}"
        if request.get("strategy") in ("similar", "together"):
            request["anchors"] = self._sample_ids(messages.MAX_TRIGGERS)
        if "candidates" in request and random.random() < 0.3:
            request["only_candidates"] = True
        return json.dumps(request, separators=(",", ":")).encode()

    def _make_item(self, item):
        random = self._random
        fields = {name: self._make_value(name, random.randrange(50)) for name in self.attributes}
        title, group = " ".join(random.sample(WORDS, 8)), random.randrange(10 * len(self._items))
        return {"item_id": item, "title": title, "category": random.randrange(20), "item_group_id": group} | fields

    def _make_value(self, attribute, number):
        return number if int(attribute[1:]) % 2 else f"v{number}"

    def _sample_ids(self, count, known_share=0.95):
        known_ids = self._random.sample(self._items, min(int(count * known_share), len(self._items)))
        return known_ids + [f"unknown-{self._random.getrandbits(48)}" for _ in range(count - len(known_ids))]

    def _make_condition(self, attribute, value_count):
        """Return a condition that nearly every item meets, so that evaluation cannot short-circuit."""
        values = [self._make_value(attribute, self._random.randrange(50, 10**6)) for _ in range(value_count - 4)]
        bounds = {"gt": -2, "gte": -1, "lt": 99, "lte": "98"} if int(attribute[1:]) % 2 else {}
        return {"not_in": values} | bounds

    def _make_filter(self, value_count, is_selective):
        attributes = self._rule_attributes
        values_per_condition = 5 if is_selective else value_count // len(attributes) - 1
        conditions = {name: self._make_condition(name, values_per_condition) for name in attributes}
        if is_selective:  # few items pass, so the result is short and the indexes are searched
            for name in attributes[:8]:
                conditions[name] = [self._make_value(name, number) for number in self._random.sample(range(200), 100)]
        return conditions

    def _make_boosts(self, value_count):
        pairs = (self._random.sample(self._rule_attributes, 2) for _ in range(MAX_BOOSTS))
        size = value_count // MAX_BOOSTS // 2
        return [{"where": {name: self._make_condition(name, size) for name in pair}, "by": 1.1} for pair in pairs]

    def _make_pins(self):
        return [{"item_id": item, "position": index} for index, item in enumerate(self._sample_ids(MAX_PINS))]

    def _make_context(self):
        """Return a context whose values are long text, many numbers, or many lists."""
        value = self._random.choice(["x" * 2200, [1] * 1100, [[1] * 28] * 38])
        return {f"c{index}": value for index in range(messages.MAX_FIELDS)}
