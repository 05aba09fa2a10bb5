"""Stored impressions, the rules that read them, and the objectives."""

import random

import numpy as np
import pytest
from harness import T0, parse_request
from live_site import InProcessSite

from swingstream.models.core.clock import HOUR_MS, MAX_TIME_MS
from swingstream.models.core.hashing import hash_item_id, hash_user_id
from swingstream.models.errors import UserError
from swingstream.models.store.impression_index import MAX_IMPRESSIONS
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import encode_events
from swingstream.streams.state.histories.impressions import MAX_STORED_BYTES, read_impressions
from swingstream.streams.state.histories.writer import HistoryWriter

USER_IDS = np.array([hash_user_id("ann")])


def read_stored_impressions(state):
    return read_impressions(state, USER_IDS, np.array([MAX_TIME_MS])).values.tolist()


def test_latest_impressions_are_kept_in_any_order_and_erased(new_state):
    rng, state = random.Random(0), new_state(shards=3)
    events = [Event(str(rng.randrange(50)), T0 + rng.randrange(40), "ann", "s", "impression") for _ in range(3000)]
    writer = HistoryWriter(state)
    for start in range(0, len(events), 70):
        writer.add_events(encode_events(events[start : start + 100]))  # the overlap is redelivered
    expected = sorted({(event.timestamp, hash_item_id(event.item_id)) for event in events})[-MAX_IMPRESSIONS:]
    assert read_stored_impressions(state) == expected
    assert len(state.read_values("i:", USER_IDS)[0]) <= MAX_STORED_BYTES
    writer.erase_visitors(USER_IDS)
    writer.add_events(encode_events(events[:1]))
    assert state.read_values("i:", USER_IDS) == [None]


def test_cap_and_discount_count_unclicked_impressions(site, shop):
    now = shop.events[-1].timestamp + 3 * HOUR_MS
    request = {"user_id": "ann", "session_id": "s", "recent": ["elm-tent"], "n": 5, "timestamp": now}
    first, second, third = site.recommend_item_ids(**request)[:3]
    site.ingest_events(
        [Event(first, now - age, user, "s", "impression") for age, user in ((1, "ann"), (2, "ann"), (3, None))]
        + [Event(second, now - age, "ann", None, "impression") for age in (1, 2, 2 * HOUR_MS)]
        + [Event(third, now - age, "bob", None, "impression") for age in (1, 2, 3)]
    )
    capped_ids = site.recommend_item_ids(**request, frequency_cap={"count": 3, "period": "1h"})
    assert {first, second, third}.intersection(capped_ids) == {second, third} and len(capped_ids) == 5
    assert site.recommend_item_ids(**request, impression_discount=False)[0] == first
    result = site.get_result(**request, impression_discount=True, explain=[first, third])
    assert ["divided its odds by 4" in explanation.sentence for explanation in result.explain] == [True, False]
    assert result.explain[0].score < site.get_result(**request).items[0].score
    site.ingest_events([Event(first, now - 1, "ann", "s")])
    request |= {"candidates": [first, second], "only_candidates": True}
    assert site.recommend_item_ids(**request, frequency_cap={"count": 1, "period": "1d"}) == [first]
    site.upsert_items(*({"item_id": item, "item_group_id": "product"} for item in (second, third)))
    assert (
        site.recommend_item_ids(**request | {"candidates": [third]}, frequency_cap={"count": 1, "period": "1d"}) == []
    )


@pytest.mark.parametrize("cap", ['{"count": 3}', '{"count": 0, "period": "1d"}', '{"count": 3, "period": 60}'])
def test_invalid_cap_is_refused(cap):
    with pytest.raises(UserError, match="frequency_cap"):
        parse_request(f'{{"frequency_cap": {cap}}}'.encode())


def test_objectives_rank_by_conversion_rate_and_price(new_state):
    # Simulated: `viewed` has the most clicks, `bought` the highest rate, and `costly` the highest revenue per click.
    events = []
    for item, user_count, buyer_count in (("viewed", 100, 1), ("bought", 80, 40), ("costly", 60, 12)):
        for index in range(user_count):
            user = f"{item}-{index}"
            events += [Event("tent", T0, user), Event(item, T0 + 1, user)]
            events += [Event(item, T0 + 2, user, None, "purchase")] * (index < buyer_count)
    items = [{"item_id": item, "price": price} for item, price in (("viewed", 20), ("bought", 10), ("costly", 200))]
    site = InProcessSite(new_state(), items, events)
    lists = [site.recommend_item_ids(recent=["tent"], objective=name) for name in ("click", "purchase", "revenue")]
    assert lists[0] == site.recommend_item_ids(recent=["tent"])
    assert lists[1:] == [["bought", "costly", "viewed"], ["costly", "bought", "viewed"]]
